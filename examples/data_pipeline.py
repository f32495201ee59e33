"""Label the sentiment of each row of a CSV file. If it stops for any reason, the same command goes on from there.

python examples/data_pipeline.py examples/reviews.csv --column review -o out/labelled.csv
"""

import argparse
import asyncio
import csv
import hashlib
import io
import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from bs4 import UnicodeDammit
from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AgentError,
    AgentHost,
    ChatAgentStateMachine,
    Context,
    Model,
    SQLiteStore,
    State,
    ToolError,
    Transition,
    Workflow,
    errors,
    tool,
)
from agent_fsm.cli.terminal import plain_errors, printable

BATCH = 100
INSTRUCTIONS = "You read customer reviews, and say whether each is positive, negative or neutral."


class Verdict(BaseModel):
    sentiment: Literal["positive", "negative", "neutral"]


class Progress(BaseModel):
    """Each action gets a copy of this, so it holds only totals. The rows are in the job's database."""

    rows: int = 0
    done: int = 0
    counts: dict[str, int] = {}


@dataclass
class Job:
    source: Path
    output: Path
    column: str = "review"
    concurrency: int = 4
    header_line: int | None = None

    @cached_property
    def folder(self) -> Path:
        """Work in progress. It is named for the input, so that a changed file never resumes another's run."""
        settings = os.fsencode(f"{self.column}{self.header_line or ''}")
        with self.source.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(settings)).hexdigest()
        return self.output.with_name(f"{self.output.name}.{digest[:12]}.work")

    @cached_property
    def database(self) -> sqlite3.Connection:
        """Opened on use and not in `on_enter`, which a process that resumes a state does not run again."""
        self.folder.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self.folder / "rows.db")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE IF NOT EXISTS rows (n INTEGER PRIMARY KEY, cells, text, sentiment, problem)")
        return database


JobContext = Context[tuple[Job, Agent[Verdict]], Progress]


def read_table(job: Job) -> Iterator[tuple[list[str], str]]:
    """The header and then each row, as its cells and its text."""
    text = UnicodeDammit(job.source.read_bytes(), user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup
    if "\0" in text[:16]:  # As in an xlsx or xls file.
        raise ToolError(f"{job.source} is not a text file. Save it as CSV.")
    lines = io.StringIO(text, newline="").readlines()
    header = find_header(lines, job)
    reader = csv.reader(lines[header.line - 1 :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = header.width
    try:
        for cells in filter(filled, reader):
            if filled(cells) > width:
                raise csv.Error("it has more cells than the header")
            cells = (cells + [""] * width)[:width]
            yield cells, cells[header.column].strip()
    except csv.Error as error:
        line = header.line - 1 + reader.line_num
        advice = f"Check its quotes, and that line {header.line} is the header."
        raise ToolError(f"{job.source}, line {line}: {error}. {advice}") from None


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    column: int
    width: int
    rank: tuple[bool, int, bool]
    """A title or a row can hold the column's name too. The header fits the rows, is the widest, and has no numbers."""


def find_header(lines: list[str], job: Job) -> Header:
    numbers = [job.header_line] if job.header_line else range(1, 21)
    found = [h for n in numbers for delimiter in ",;\t|" if (h := header_at(lines, n, delimiter, job.column))]
    if not found:
        raise ToolError(
            f"{job.source} has no header with exactly one column named {job.column!r}. Name one with --column."
        )
    best = max(found, key=lambda header: header.rank)
    for other in (header for header in found if header.rank == best.rank and header.line > best.line):
        if filled(best.names) == 1 and not "".join(lines[best.line : other.line - 1]).strip(',;|" \t\r\n'):
            best = other  # A title directly above a table of one column.
        elif filled(best.names) == 1 or other.names != best.names:
            raise ToolError(
                f"In {job.source}, line {best.line} or line {other.line} could be the header. "
                "Choose one with --header-line."
            )
    return best


def header_at(lines: list[str], line: int, delimiter: str, column: str) -> Header | None:
    """A line as a header, if it names the column once."""
    sample = [text[: csv.field_size_limit()] for text in lines[line - 1 : line + 20]]
    try:
        cells, *rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True)) or [[]]
    except csv.Error:
        return None
    names, column = [cell.strip().casefold() for cell in cells], column.strip().casefold()
    if names.count(column) != 1:
        return None
    fits = filled(names) <= max(map(len, filter(filled, rows)), default=len(names))
    has_numbers = any(re.search(r"\b\d+\b", name) for name in names if name != column)
    # Excel pads a title with empty cells. Those of a real header are columns that have no name.
    width = len(names) if sum(map(bool, names)) > 1 else filled(names)
    return Header(line, delimiter, names, names.index(column), width, (fits, filled(names), not has_numbers))


def filled(cells: list[str]) -> int:
    """The number of cells, up to the last that is not blank."""
    return max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)


def as_text(cell: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{cell}" if re.match(r"\s*[-+=@]", cell) and not re.fullmatch(r"[-+][\d.,]+", cell) else cell


@tool(idempotent=True)
async def load(context: JobContext) -> None:
    job, _ = context.deps
    with job.database:
        for n, (cells, text) in enumerate(read_table(job)):
            job.database.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, NULL, '')", (n, json.dumps(cells), text))
    context.data.rows, context.data.done = n, 0  # Row 0 is the header.


async def judge(labeller: Agent[Verdict], text: str) -> tuple[str, str]:
    """A sentiment, or the problem with this row. Each row has its own conversation, so none can sway another."""
    try:
        return (await ChatAgentStateMachine(labeller).process_message(text)).output.sentiment, ""
    except (errors.InputError, errors.OutputError, errors.IncompleteAnswerError, errors.ContextOverflowError) as error:
        return "", str(error)


@tool(idempotent=True)
async def label_batch(context: JobContext) -> None:
    (job, labeller), progress = context.deps, context.data
    query, end = "SELECT n, text FROM rows WHERE n > ? AND n <= ? AND sentiment IS NULL", progress.done + BATCH
    pending = iter(job.database.execute(query, (progress.done, end)).fetchall())

    async def lane() -> None:
        for n, text in pending:
            result = await judge(labeller, text)
            with job.database:  # Each row is committed alone, so a crash loses only those in flight.
                job.database.execute("UPDATE rows SET sentiment = ?, problem = ? WHERE n = ?", (*result, n))

    try:
        async with asyncio.TaskGroup() as lanes:
            for _ in range(min(job.concurrency, BATCH)):
                lanes.create_task(lane())
    except* AgentError as failures:  # Only a ToolError's words reach `context.error`.
        raise ToolError(str(failures.exceptions[0])) from None
    progress.done = min(end, progress.rows)


@tool(idempotent=True)
async def write(context: JobContext) -> None:
    job, _ = context.deps
    with (draft := job.folder / "draft.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        for n, cells, *result in job.database.execute("SELECT n, cells, sentiment, problem FROM rows ORDER BY n"):
            writer.writerow(map(as_text, json.loads(cells) + (result if n else ["sentiment", "problem"])))
    draft.replace(job.output)
    query = "SELECT iif(problem = '', sentiment, 'not labelled'), count(*) FROM rows WHERE n > 0 GROUP BY 1"
    context.data.counts = dict(job.database.execute(query))


@tool(idempotent=True)
async def release(context: JobContext) -> None:
    if database := vars(context.deps[0]).pop("database", None):
        database.close()


def all_done(progress: Progress) -> bool:
    return progress.done == progress.rows


WORKFLOW = Workflow(
    states=[
        State("Load", run=load, on_exit=release),
        State("Label", run=label_batch, on_exit=release),
        State("Write", run=write, on_exit=release),
        State("Summarise", prompt=lambda context: f"Sum up these counts in one sentence: {context.data.counts}"),
        State("Done", final=True),
        State("Failed", run=lambda context: context.error.message),
    ],
    transitions=[
        Transition("loaded", "Load", "Label", by="auto"),
        Transition("labelled", "Label", "Write", by="auto", guard=all_done),
        Transition("next_batch", "Label", "Label", by="auto"),
        Transition("written", "Write", "Summarise", by="auto"),
        Transition("summarised", "Summarise", "Done", by="auto"),
        Transition("failed", "*", "Failed", by="failure"),
        Transition("retry", "Failed", "Load", by="app"),
    ],
    data=Progress,
    max_laps=None,
)


def make_agent(model: Model | str, job: Job) -> Agent:
    labeller = Agent(model, instructions=INSTRUCTIONS, output_type=Verdict)
    return Agent(labeller.model, workflow=WORKFLOW, deps=(job, labeller))


MODEL = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = Job(Path(__file__).with_name("reviews.csv"), Path("out/labelled.csv"))
agent = make_agent(MODEL, SAMPLE)


async def run(model: Model | str, job: Job) -> None:
    async with AgentHost(make_agent(model, job), store=SQLiteStore(job.folder / "journal.db")) as host:
        machine = await host.open("job")
        await host.recover()
        if machine.workflow_state == "Failed":
            await machine.fire("retry")
        else:
            await machine.start()
    if machine.workflow_state == "Failed":
        raise AgentError(machine.history[-1].text)
    shutil.rmtree(job.folder)
    progress = machine.workflow_data
    print(printable(f"Wrote {progress.rows} rows to {job.output}: {progress.counts}\n{machine.history[-1].text}"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", type=Path, default=SAMPLE.source, help="default: the sample reviews")
    parser.add_argument("--output", "-o", type=Path, default=SAMPLE.output, help="default: %(default)s")
    parser.add_argument("--column", default=SAMPLE.column, help="the column of text (default: %(default)s)")
    parser.add_argument("--header-line", type=int, metavar="N", help="the header's line (default: it is found)")
    parser.add_argument("--concurrency", type=int, default=SAMPLE.concurrency, help="default: %(default)s")
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    options = parser.parse_args()
    if options.concurrency < 1:
        parser.error("--concurrency must be at least 1")
    if options.header_line is not None and options.header_line < 1:
        parser.error("--header-line must be at least 1")
    if options.output.is_dir() or options.output.resolve() == options.source.resolve():
        parser.error("--output must be a file, and not the source")
    job = Job(options.source, options.output, options.column, options.concurrency, options.header_line)
    with plain_errors():
        asyncio.run(run(options.model, job))
