"""Reading lines from a person or from a pipe."""

import io
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote

from agent_fsm.cli.terminal import Screen
from agent_fsm.core.errors import InputError
from agent_fsm.runtime.inputs import MAX_MESSAGE_CHARS


def pasted_paths(text: str) -> list[Path]:
    """The paths in a line: one as it is, or any number as terminals paste them, quoted, escaped or as file URLs."""
    words = [text]
    if not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 - Path's own raise on odd names.
        with suppress(ValueError):  # A quote is not closed.
            words = shlex.split(text.replace("\\", "/") if sys.platform == "win32" else text)
    paths = (unquote(word.removeprefix("file://")) if word.startswith("file://") else word for word in words)
    return [Path(os.path.expanduser(path)) for path in paths]  # noqa: PTH111


class Keyboard:
    """Standard input. It blocks, and Ctrl-C raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        self.prompt: str | None = None
        """What it is asking at this moment, if it is waiting for a person."""
        self._screen = Screen(sys.stderr)
        self._readline: ModuleType | None = None
        if isinstance(sys.stdin, io.TextIOWrapper) and not self.is_terminal:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        elif sys.stdout.isatty():
            with suppress(ImportError):  # Windows has none, and edits lines by itself.
                import readline

                self._readline = readline

    def ask(self, prompt: str, draft: str = "") -> str | None:
        """The next line, or None at the end of the input. A person sees the prompt, and a draft to edit."""
        try:
            return self._typed(prompt, draft) if self.is_terminal else self._piped()
        except UnicodeError as error:
            raise InputError("Standard input is not UTF-8 text. Convert it to UTF-8.") from error

    def _piped(self) -> str | None:
        line = sys.stdin.readline(MAX_MESSAGE_CHARS + 1)
        if len(text := line.removesuffix("\n")) > MAX_MESSAGE_CHARS:
            raise InputError(f"A line of standard input is longer than the limit of {MAX_MESSAGE_CHARS:,} characters.")
        return text if line else None

    def _typed(self, prompt: str, draft: str) -> str | None:
        if readline := self._readline:
            readline.set_startup_hook(lambda: readline.insert_text(draft))
            if draft and readline.backend == "editline":  # It can't begin a line with text.
                readline.add_history(draft)
                self._screen.say(("  The Up key gives you the present text to edit.", "dim"))
        else:
            self._screen.write(prompt)  # input() would put it among the answers on standard output.
        self.prompt = prompt
        try:
            return input(prompt if readline else "")
        except EOFError:
            self._screen.say()
            return None
        except KeyboardInterrupt:
            self._screen.say()
            raise
        finally:
            self.prompt = None

    def repeat_prompt(self) -> None:
        """Show the prompt again, with what has been typed, after other output has pushed it away."""
        if prompt := self.prompt:
            self._screen.write(prompt + (self._readline.get_line_buffer() if self._readline else ""))

    def discard_typed(self) -> None:
        """Drop what was typed or pasted ahead, so that it can't answer a question that nobody has seen."""
        if self.is_terminal and sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)
