"""Plan a search, read papers side by side, and write, critique and revise a report that cites only those papers.

python examples/research_assistant.py --query "state machines" --count 5
python examples/research_assistant.py --folder notes/ --ask "Which of these is about testing?"
"""

import argparse
import asyncio
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

from console import discuss, prompt, say, watch
from papers import ARXIV_URL, MAX_CHARS, Arxiv, Folder, Paper, words
from pydantic import BaseModel, Field
from report import write_report

from agent_fsm import (
    Agent,
    AgentError,
    AgentHost,
    Branch,
    ChatAgentStateMachine,
    Context,
    Model,
    SQLiteStore,
    State,
    ToolError,
    Transition,
    Window,
    Workflow,
    errors,
    tool,
)
from agent_fsm.cli.terminal import plain_errors

MODEL = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
SUMMARISE = "You summarise research papers. Use only what the text says, and write two plain sentences."
CITE = "Use only these papers. Cite them by number, as in [1]. Write plain paragraphs, with no list of references."
EVERYTHING = "What do these papers say?"
MAX_REVISIONS = 2

# What the chart works with


@dataclass(frozen=True)
class Job:
    source: Arxiv | Folder
    count: int | None = 5
    output: Path = Path("out/report.md")


class Plan(BaseModel):  # The lengths are bounded, or a small model would run on.
    queries: list[Annotated[str, Field(min_length=1, max_length=100)]] = Field(max_length=2)
    is_clear: bool
    question_for_user: str = Field(max_length=300)


class Critique(BaseModel):
    is_good: bool
    problems: str = Field(max_length=600)


class Research(BaseModel):
    said: list[str] = []
    """The user's question, and then their reply to ours."""
    plan: Plan = Plan(queries=[], is_clear=True, question_for_user="")
    found: list[list[Paper]] = []
    papers: list[Paper] = []
    draft: str = ""
    critique: Critique | None = None
    revisions: int = 0


ResearchContext = Context[Job, Research]

# What its states do. Each action is safe to repeat, so one that a crash cut off runs again.


@tool(idempotent=True)
def listen(context: ResearchContext) -> str | None:
    context.data.said = [message.text for message in context.history if message.role == "user" and not message.source]
    return None if context.data.said else "What shall I research?"


def plan(context: ResearchContext) -> str:
    return (
        f"Topic: {' '.join(context.data.said)}\n\nGive two short keyword queries that would find papers on this topic. "
        "Say whether it is clear. Only if it is not, give one question for the user."
    )


def needs_asking(research: Research) -> bool:
    return len(research.said) == 1 and not research.plan.is_clear and bool(research.plan.question_for_user.strip())


@tool(idempotent=True)
def ask(context: ResearchContext) -> str:
    return context.data.plan.question_for_user


@tool(idempotent=True)
def search(context: Context[Job]) -> str:
    """A branch. Its message is a query."""
    job, query = context.deps, context.history[-1].text
    papers = job.source.search("" if query == EVERYTHING else query, job.count)
    return json.dumps([asdict(paper) for paper in papers])


@tool(idempotent=True)
def select(context: ResearchContext) -> None:
    """Take each search's best paper, then each one's second, and so on."""
    ranked = (paper for rank in zip_longest(*context.data.found) for paper in rank if paper)
    context.data.papers = list({paper.link: paper for paper in ranked}.values())[: context.deps.count]
    context.data.found = []


@tool(idempotent=True)
async def read(context: Context[Agent]) -> str:
    """A branch. Its message is a paper, which it gives back with a summary or the reason that it has none."""
    paper = Paper(**json.loads(context.history[-1].text))
    request = f"Title: {paper.title}\n\n{paper.text}\n\nSummarise this paper in two sentences."
    try:
        if not paper.fault:
            summary = (await context.deps.run(request)).text.strip()
            paper = replace(paper, summary=summary, fault="" if summary else "The model said nothing.")
    except (errors.AuthenticationError, errors.QuotaError, errors.ConfigurationError) as error:
        raise ToolError(str(error)) from error  # The rest would fail too, so stop where the run can be resumed.
    except AgentError as error:
        paper = replace(paper, fault=str(error))
    return json.dumps(asdict(paper))


def notes(research: Research) -> str:
    lines = [f"[{n}] {paper.title}: {paper.summary}" for n, paper in enumerate(research.papers, 1) if paper.summary]
    return "Papers:\n" + "\n".join(lines)[:MAX_CHARS] + f"\n\nTopic: {' '.join(research.said)}"


def write(context: ResearchContext) -> str:
    return f"{notes(context.data)}\n\nWrite a short report on the topic. {CITE}"


def critique(context: ResearchContext) -> str:
    question = "Is the report good: on the topic, with each claim supported by a paper that it cites? If not, say why."
    return f"{notes(context.data)}\n\nReport:\n{context.data.draft}\n\n{question}"


def revise(context: ResearchContext) -> str:
    request = f"Problems: {context.data.critique.problems}\n\nRewrite the report. {CITE}"
    return f"{notes(context.data)}\n\nReport:\n{context.data.draft}\n\n{request}"


@tool(idempotent=True)
def count_revision(context: ResearchContext) -> None:
    context.data.revisions += 1


@tool(idempotent=True)
def give_up(context: ResearchContext) -> str:
    if papers := context.data.papers:
        return f"No paper could be summarised, so no report was written. {papers[0].title}: {papers[0].fault}"
    return "No papers were found. Try another --query, or a --folder with .txt or .md files."


# The chart


def make_agent(model: Model | str, job: Job) -> Agent:
    summariser = Agent(model, instructions=SUMMARISE)
    model = summariser.model

    def worker(name: str, code: Callable, deps: object, output_type: type) -> Agent:
        """An agent that answers its one message with code."""
        workflow = Workflow([State("Work", run=code)])
        return Agent(model, name=name, deps=deps, output_type=output_type, workflow=workflow)

    def more_queries(research: Research) -> list[str]:
        """Those that share a word with the user's, as a small model's are often about nothing."""
        question, asked = research.said[0], words(" ".join(research.said))
        planned = dict.fromkeys(research.plan.queries) if job.source.may_widen(question) else ()
        return [query for query in planned if query != question and words(query) & asked]

    @tool(idempotent=True)
    def report(context: ResearchContext) -> str:
        remark = (
            f"The model could not finish writing and checking this. {context.error.message}" if context.error else ""
        )
        write_report(job.output, context.data.said[0], model.name, context.data.papers, context.data.draft, remark)
        return f"The report is in {job.output}"

    searcher, reader = worker("searcher", search, job, list[Paper]), worker("reader", read, summariser, Paper)
    searches = [
        Branch(searcher, task=lambda research: research.said[0], into="found"),
        Branch(searcher, each=more_queries, into="found", optional=True),
    ]
    readers = [Branch(reader, each=lambda research: research.papers, into="papers")]
    drafting = [
        State("Write", prompt=write, into="draft"),
        State("Critique", prompt=critique, output_type=Critique, into="critique"),
        State("Revise", prompt=revise, into="draft", on_enter=count_revision),
    ]
    workflow = Workflow(
        [
            State("Listen", run=listen),
            State("Plan", prompt=plan, output_type=Plan, into="plan"),
            State("Ask", run=ask),
            State("Search", branches=searches),
            State("Select", run=select),
            State("Read", branches=readers, concurrency=4),
            State("Drafting", states=drafting),
            State("Report", run=report),
            State("Done", final=True),
            State("GiveUp", run=give_up, final=True),
        ],
        [
            Transition("whole_folder", "Listen", "Search", by="auto", guard=lambda r: r.said == [EVERYTHING]),
            Transition("heard", "Listen", "Plan", by="auto", guard=lambda r: r.said),
            Transition("unclear", "Plan", "Ask", by="auto", guard=needs_asking),
            Transition("replied", "Ask", "Listen", by="user"),
            Transition("planned", "Plan", "Search", by="auto"),
            Transition("no_plan", "Plan", "Search", by="failure"),
            Transition("searched", "Search", "Select", by="auto"),
            Transition("selected", "Select", "Read", by="auto"),
            Transition("read", "Read", "Drafting", by="auto", guard=lambda r: any(p.summary for p in r.papers)),
            Transition("nothing_read", "Read", "GiveUp", by="auto"),
            Transition("written", "Write", "Critique", by="auto"),
            Transition("accepted", "Critique", "Report", by="auto", guard=lambda r: r.critique.is_good),
            Transition("rejected", "Critique", "Revise", by="auto"),
            Transition("revised", "Revise", "Critique", by="auto", guard=lambda r: r.revisions < MAX_REVISIONS),
            Transition("last_revision", "Revise", "Report", by="auto"),
            Transition("failed", "Drafting", "Report", by="failure"),
            Transition("saved", "Report", "Done", by="auto"),
        ],
        data=Research,
    )
    # Each prompt has all that its state needs, so the model is shown no earlier ones.
    return Agent(
        model, instructions="You are a research assistant.", workflow=workflow, deps=job, memory=Window(turns=0)
    )


agent = make_agent(MODEL, Job(Arxiv()))

# Running it


async def advance(agent: Agent, folder: Path, question: str, reply: str = "") -> ChatAgentStateMachine:
    """Take the stored run as far as it can go: to its end, or to its question for the user."""
    host = AgentHost(agent, store=SQLiteStore(folder / "journal.db"))
    machine = await host.open("research")
    watching = asyncio.create_task(watch(machine.subscribe(after=0), since=time.time()))
    try:
        async with host:
            await host.recover()  # After `kill -9`
            if not machine.history:
                await machine.process_message(question)
            elif reply:
                await machine.process_message(reply)
            else:
                await machine.start()  # After Ctrl-C or an error
    except (asyncio.CancelledError, AgentError) as error:
        finished, research = await watching, machine.workflow_data
        papers = [finished.get(paper.link, paper) for paper in research.papers]
        if any(paper.summary for paper in papers):  # A run with nothing to show leaves an earlier report alone.
            remark = "This run was stopped. The same command goes on with it."
            write_report(agent.deps.output, question, agent.model.name, papers, research.draft, remark)
            say(f"{remark} The report so far is in {agent.deps.output}")
        elif isinstance(error, AgentError) and research.plan == Research().plan:
            shutil.rmtree(folder)  # As with a wrong key: once that is put right, the model should get to plan.
        raise
    await watching
    return machine


def research(model: str, job: Job, question: str) -> Research:
    # Whatever decides the result names the journal, so only the same job resumes it.
    key = hashlib.sha256(ascii((question, model, job.count, job.source.identity)).encode()).hexdigest()
    folder = job.output.with_name(f".{job.output.name}.{key[:16]}")
    say(f"{'Resuming' if folder.exists() else 'Starting'} with {model}.")
    agent = make_agent(model, job)
    machine = asyncio.run(advance(agent, folder, question))
    if machine.workflow_state == "Ask":
        say(machine.history[-1].text)
        reply = prompt("Answer, or Enter to skip> ") or "(Use your own judgement.)"
        machine = asyncio.run(advance(agent, folder, question, reply))
    shutil.rmtree(folder, ignore_errors=True)  # So the same command now starts anew.
    if machine.workflow_state == "GiveUp":
        raise AgentError(machine.history[-1].text)
    chart = job.output.with_name(f"{job.output.stem}-chart.svg")
    try:
        machine.diagram().save(chart)
    except errors.MissingExtraError:
        chart = machine.diagram().save(chart.with_suffix(".mmd"))
    say(f"The report is in {job.output}, and the path that it took in {chart}")
    return machine.workflow_data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--query", default="", help="a question, or what to search for")
    parser.add_argument("--count", type=int, help="how many papers (default: 5 from arXiv, or a whole folder)")
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--api-url", default=ARXIV_URL, help="default: %(default)s")
    parser.add_argument("--folder", type=Path, help="read .txt and .md files from here, in place of arXiv")
    parser.add_argument("--output", "-o", type=Path, default=Job.output, help="default: %(default)s")
    parser.add_argument("--ask", action="append", metavar="QUESTION", help="a follow-up question; may be repeated")
    options = parser.parse_args()
    if not (options.query.strip() or options.folder):
        parser.error("pass --query to search arXiv, or --folder to read files")
    if options.count is not None and options.count < 1:
        parser.error("--count must be at least 1")
    if options.output.is_dir():
        parser.error(f"--output needs a file, and {options.output} is a folder")
    with plain_errors():
        if options.folder:
            job = Job(Folder(options.folder, options.output), options.count, options.output)
        else:
            job = Job(Arxiv(options.api_url), options.count or Job.count, options.output)
        result = research(options.model, job, options.query.strip() or EVERYTHING)
        sys.exit(0 if discuss(options.model, job.source, notes(result), options.ask) else 1)
