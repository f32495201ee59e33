"""The research assistant's terminal: its progress, and the questions that follow a report."""

import sys
from collections.abc import AsyncIterator
from typing import TextIO

from papers import Arxiv, Folder, Paper

from agent_fsm import Agent, AgentError, ChatAgentStateMachine, Event, Window, events, tool
from agent_fsm.cli.terminal import printable


def say(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file, flush=True)


def prompt(text: str) -> str:
    """What a person types. With no terminal there is nobody to wait for."""
    try:
        return input(text).strip() if sys.stdin.isatty() else ""
    except EOFError:
        return ""


async def watch(journal: AsyncIterator[Event], since: float) -> dict[str, Paper]:
    """Show what is new, and return the papers that were read, by link: the data gets them only once all are."""
    finished = {}
    async for event in journal:
        line, file = "", sys.stdout
        match event:
            case events.StateChanged(chart="workflow"):
                line = f"{event.source} ─{event.trigger}→ {event.target}"
            case events.ModelFailed(retry_in=float()):
                line = f"  Trying again: {event.error.message}"
            case events.BranchesStarted():
                total = len(event.tasks)
            case events.BranchFinished(output=list(found)):
                line = f"  Search {event.index + 1} of {total} found {len(found)}"
            case events.BranchFinished(output=dict(fields)):
                paper = Paper(**fields)
                finished[paper.link] = paper
                line = " ".join(f"[{len(finished)}/{total}] {paper.title}: {paper.summary or paper.fault}".split())
                line, file = f"  {line}", sys.stdout if paper.summary else sys.stderr
        if line and event.time >= since:
            say(line, file)
    return finished


def discuss(model: str, source: Arxiv | Folder, notes: str, questions: list[str] | None) -> bool:
    """Answer the given questions, or a person's, from the summaries. Say whether all were answered."""

    @tool(idempotent=True)
    def search_papers(query: str) -> str:
        """Search for papers on a topic."""
        found = source.search(query, 3)
        return "\n".join(f"{p.title} ({p.link}): {p.fault or p.text[:300]}" for p in found) or "No papers were found."

    instructions = f"You are a research assistant. Answer briefly, from these papers, or search for more.\n\n{notes}"
    machine = ChatAgentStateMachine(
        Agent(model, instructions=instructions, tools=[search_papers], memory=Window(turns=10))
    )
    succeeded = True
    if questions or sys.stdin.isatty():
        say("\nUnlike the report, answers to questions are not checked for invented papers and links.")
    for question in questions or iter(lambda: prompt("\nAsk, or Enter to leave> "), ""):
        if questions:
            say(f"\nQuestion: {question}")
        try:
            say(machine.ask(question).text)
        except AgentError as error:
            say(f"error: {error}", sys.stderr)
            succeeded = False
    return succeeded
