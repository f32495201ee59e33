"""Find papers, summarise each one, write a Markdown report, and answer questions about them.

python examples/research_assistant.py --query "state machines" --count 5
python examples/research_assistant.py --folder notes/ --ask "Which of these is about testing?"
"""

import argparse
import asyncio
import os
import re
import sys
from pathlib import Path

from papers import ARXIV_URL, MAX_CHARS, Arxiv, Folder, Paper

from agent_fsm import Agent, AgentError, ChatAgentStateMachine, Reply, Window, errors, events, tool
from agent_fsm.cli.keyboard import Keyboard
from agent_fsm.cli.terminal import Screen, count, one_line, plain_errors, printable
from agent_fsm.cli.view import View

SMALL_MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
SUMMARISE = "You summarise research papers. Use only what the text says, and write two plain sentences."
ASSIST = "You are a research assistant. Answer briefly, from the papers below, or search for more."
EXCERPT = 1500


def make_agent(model: str, source: Arxiv | Folder) -> Agent:
    @tool(idempotent=True)
    def search_papers(query: str) -> str:
        """Search for papers on a topic."""
        found = source.search(query, 3)
        return "\n".join(f"{p.title} ({p.link}): {p.fault or p.text[:300]}" for p in found) or "No papers were found."

    # With no earlier turns in view, one paper can't leak into the summary of the next.
    return Agent(model, instructions=SUMMARISE, tools=[search_papers], memory=Window(turns=0))


async def summarise(
    machine: ChatAgentStateMachine, papers: list[Paper], results: dict[Paper, Reply | str], screen: Screen
) -> None:
    """Queue every paper, and put each one's reply, or the reason that it has none, in `results`."""
    happenings, view, queued = machine.subscribe(deltas=True), View(screen, screen), {}
    for paper in papers:
        if paper.fault:
            results[paper] = paper.fault
            Screen(sys.stderr).error(f"{one_line(paper.title)}: {paper.fault}")
        else:
            text = f"Title: {paper.title}\n\n{paper.text}\n\nSummarise this paper in two sentences."
            ticket = await machine.submit(text, tools=False)
            queued[ticket.message_id] = paper, ticket
    if not queued:
        return
    async for event in happenings:
        view.show(event)
        paper, ticket = queued[event.message_id]
        if isinstance(event, events.TurnStarted):
            screen.say((f"\n[{len(results) + 1}/{len(papers)}] ", "green"), (one_line(paper.title), "bold"))
        elif isinstance(event, events.TurnEnded):
            try:
                results[paper] = await ticket
            except (errors.AuthenticationError, errors.ConfigurationError):
                await machine.aclose(cancel=True)  # That is no fault of this paper's: the rest would fail too.
                raise
            except AgentError as error:  # The machine has recovered, and the queue carries on.
                results[paper] = str(error)
                Screen(sys.stderr).error(error)
        elif isinstance(event, events.StateChanged) and event.target == "Ready" and len(results) == len(papers):
            return


async def answer(machine: ChatAgentStateMachine, question: str, screen: Screen) -> bool:
    view = View(screen, screen)
    try:
        async with machine.stream(question) as happenings:
            async for event in happenings:
                view.show(event)
    except AgentError as error:
        Screen(sys.stderr).error(error)
        return False
    return True


def as_text(text: str) -> str:
    """One line of Markdown that shows exactly these words: no markup, HTML, maths or link of theirs takes effect."""
    line = re.sub(r"[\\`*_\[\]<>#|~&$]", r"\\\g<0>", printable(" ".join(text.split())))
    return re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", line)


def report(topic: str, model: str, papers: list[Paper], results: dict[Paper, Reply | str]) -> str:
    done = sum(isinstance(result, Reply) for result in results.values())
    blocks = [
        f"# Research report: {as_text(topic)}",
        f"{done} of {count(len(papers), 'paper')} summarised by {as_text(model)}. "
        "A model can be wrong, so each summary is followed by its source's own words.",
    ]
    for number, paper in enumerate(papers, 1):
        result = results.get(paper, "The run ended first.")
        label = "Summary" if isinstance(result, Reply) else "Not summarised"
        quoted = paper.text if len(paper.text) <= 2 * EXCERPT else f"{paper.text[:EXCERPT]}…"
        blocks += [
            f"## {number}. [{as_text(paper.title)}]({paper.link})",
            as_text(paper.note),
            f"**{label}:** {as_text(str(result))}",
            quoted and f"> {as_text(quoted)}",
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    model = os.environ.get("AGENT_FSM_MODEL") or SMALL_MODEL
    parser.add_argument("--query", default="", help="what to search for")
    parser.add_argument("--count", type=int, help="how many papers (default: 5 from arXiv, or a whole folder)")
    parser.add_argument("--model", default=model, help="default: %(default)s")
    parser.add_argument("--api-url", default=ARXIV_URL, help="default: %(default)s")
    parser.add_argument("--folder", type=Path, help="read .txt and .md files from here, in place of arXiv")
    parser.add_argument("--output", "-o", type=Path, default=Path("out/report.md"), help="default: %(default)s")
    parser.add_argument("--ask", action="append", metavar="QUESTION", help="a follow-up question; may be repeated")
    options = parser.parse_args()
    if not (options.query.strip() or options.folder):
        parser.error("pass --query to search arXiv, or --folder to read files")
    if options.count is not None and options.count < 1:
        parser.error("--count must be at least 1")
    if options.output.is_dir():
        parser.error(f"--output needs a file, and {options.output} is a folder")
    return options


def main(options: argparse.Namespace) -> bool:
    screen, output = Screen(sys.stdout), options.output
    source = Folder(options.folder, output) if options.folder else Arxiv(options.api_url)
    agent, topic = make_agent(options.model, source), options.query or options.folder.resolve().name
    screen.say("Searching ", (str(options.folder or options.api_url), "bold"))
    if not (papers := source.search(options.query, options.count or (None if options.folder else 5))):
        raise errors.InputError("No papers were found. Try another --query, or a --folder with .txt or .md files.")
    output.parent.mkdir(parents=True, exist_ok=True)
    screen.say(f"Found {count(len(papers), 'paper')}. Summarising with {options.model}.\n")

    machine, results = ChatAgentStateMachine(agent, max_queue=len(papers)), {}
    try:
        asyncio.run(summarise(machine, papers, results, screen))
    finally:  # Ctrl-C keeps what is done, and a run with nothing to show leaves an earlier report alone.
        if done := sum(isinstance(result, Reply) for result in results.values()):
            output.write_text(report(topic, options.model, papers, results), encoding="utf-8")
            screen.say(f"\nSummarised {done} of {len(papers)}. The report is in ", (str(output), "bold"))
    if not done:
        raise AgentError("No paper could be summarised, so no report was written.")

    if options.model == SMALL_MODEL:
        screen.say(("This tiny model invents papers and links when questioned. Pass --model for a better one.", "dim"))
    return discuss(agent, results, options.ask, screen)


def discuss(agent: Agent, results: dict[Paper, Reply | str], questions: list[str] | None, screen: Screen) -> bool:
    """Answer the given questions, or a person's, in a conversation that knows the summaries and remembers its turns."""
    digest = "\n".join(f"- {paper.title}: {reply}" for paper, reply in results.items() if isinstance(reply, Reply))
    instructions = f"{ASSIST}\n\nThe papers so far:\n{digest[:MAX_CHARS]}"
    machine = ChatAgentStateMachine(agent.replace(instructions=instructions, memory=Window(turns=10)))
    succeeded, keyboard = True, Keyboard()
    for question in questions or ():
        screen.say(("\nQuestion: ", "green"), (question, "bold"))
        succeeded &= asyncio.run(answer(machine, question, screen))
    while keyboard.is_terminal and not questions and (question := keyboard.ask("\nAsk, or Enter to leave> ")):
        asyncio.run(answer(machine, question, screen))
    return succeeded


if __name__ == "__main__":
    with plain_errors():
        sys.exit(0 if main(parse_arguments()) else 1)
