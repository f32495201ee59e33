"""A coding agent for the current folder. It reads and searches freely, and asks before each edit.

cd my-project && python path/to/coding_agent.py --model anthropic:claude-sonnet-4-5 --conversation fix-tests
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from agent_fsm import Agent, Context, Limits, Model, Summary, ToolError, cli, tool

MAX_FILE_BYTES = 10_000_000
MAX_MATCHES = 100
LINE_CHARS = 2_000
PAGE_CHARS = 12_000
INSTRUCTIONS = """You work on the code in one folder. Search and read before you edit, and make small edits.
Go on until the task is done, then say what you changed."""


def locate(folder: Path, path: str) -> Path:
    """Where a path really leads, after any links. Hidden files, such as .env and .git, are out of reach."""
    file = Path(os.path.realpath(folder / path))
    if not file.is_relative_to(folder) or any(part.startswith(".") for part in file.relative_to(folder).parts):
        raise ToolError(f"{path} is hidden, or outside the folder.")
    return file


def load(file: Path) -> str:
    """A file's text. Bytes that are not UTF-8 are carried along, so that an edit leaves them as they were."""
    if not file.is_file():
        raise ToolError(f"There is no file {file.name}. Use search to list files.")
    if file.stat().st_size > MAX_FILE_BYTES or b"\0" in (data := file.read_bytes()):
        raise ToolError(f"{file.name} is not UTF-8 text of at most {MAX_FILE_BYTES:,} bytes.")
    return data.decode(errors="surrogateescape")


def numbered(text: str) -> Iterator[str]:
    for number, line in enumerate(text.removeprefix("\ufeff").removesuffix("\n").split("\n"), 1):
        yield f"{number}: {line.rstrip(chr(13))}"


@tool(idempotent=True)
def read(path: str, context: Context[Path], first_line: int = 1) -> str:
    """Read a file, a page at a time, with line numbers."""
    page, size = [], 0
    for line in islice(numbered(load(locate(context.deps, path))), max(first_line - 1, 0), None):
        if len(line) > LINE_CHARS:
            line = f"{line[:LINE_CHARS]} [The line goes on. Use search to see parts of it.]"
        size += len(line)
        if page and size > PAGE_CHARS:
            return "\n".join([*page, f"[There is more, from line {line.partition(':')[0]}.]"])
        page.append(line)
    return "\n".join(page) or "The file ends before that line."


@tool(idempotent=True)
def search(context: Context[Path], text: str = "", path: str = "") -> str:
    """Find the lines that hold some text, in any case. With no text, list the files.

    Args:
        path: A file or a folder to keep to.
    """
    found = list(islice(matches(context.deps, locate(context.deps, path), text.casefold()), MAX_MATCHES + 1))
    if len(found) > MAX_MATCHES:
        found[-1] = "[There are more. Narrow the search.]"
    return "\n".join(found) or "Nothing was found."


def matches(folder: Path, place: Path, text: str) -> Iterator[str]:
    name = place.relative_to(folder).as_posix()
    with suppress(ToolError, OSError):  # What can't be read has no matches.
        if place.is_dir():
            for entry in sorted(place.iterdir()):
                if not (entry.name.startswith(".") or entry.is_symlink()):
                    yield from matches(folder, entry, text)
        elif text:
            for line in numbered(load(place)):
                number, _, rest = line.partition(" ")
                if (at := rest.casefold().find(text)) >= 0:
                    yield f"{name}:{number} {rest[max(at - 100, 0) : at + 100]}"
        elif place.exists():
            yield name


@tool(needs_approval=True)
def edit(path: str, old: str, new: str, context: Context[Path]) -> str:
    """Replace some text that is in a file exactly once. To make a new file, leave `old` empty."""
    file = locate(context.deps, path)
    text = load(file) if old or file.exists() else ""
    if old not in text or ("\n" not in old and "\r\n" in text):  # The file may end its lines as Windows does.
        old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
    if text.count(old) != 1:
        raise ToolError(f"That text is in {path} {text.count(old)} times, and must be there once.")
    # Write beside the file and then rename, so that a crash never leaves half of it.
    draft = file.with_name(f".{context.idempotency_key}")
    draft.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(text.replace(old, new).encode(errors="surrogateescape"))
    if file.exists():
        shutil.copymode(file, draft)
    draft.replace(file)
    return f"Edited {path}."


def make_agent(model: Model | str, folder: Path, dollars: float = 5) -> Agent:
    return Agent(
        model,
        name="coding_agent",
        instructions=INSTRUCTIONS,
        tools=[read, search, edit],
        deps=folder.resolve(),
        memory=Summary(after_tokens=24_000),
        max_steps=None,
        limits=Limits(cost=dollars, result_chars=2 * PAGE_CHARS),
    )


MODEL = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
agent = make_agent(MODEL, Path.cwd())

if __name__ == "__main__":
    sys.argv[1:1] = ["chat", f"{__file__}:agent"]  # The rest are `agent-fsm chat` options.
    cli.main()
