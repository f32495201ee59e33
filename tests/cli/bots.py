"""Agents for the command line to load. Each test gets a copy in its working folder."""

import time
from pathlib import Path

from pydantic import BaseModel

from agent_fsm import Agent, Cancel, Context, Hooks, RetryPolicy, State, Transition, Workflow, only_after, tool
from agent_fsm.agents.content import File


def add(a: int, b: int) -> int:
    """Add two numbers."""
    print("a tool's own output")
    return a + b


@tool(needs_approval=True)
def pay(amount: int) -> str:
    """Pay."""
    with Path("paid.txt").open("a") as file:
        file.write(f"{amount}\n")
    return f"Paid {amount}."


def stall() -> None:
    """Block its thread."""
    time.sleep(600)


def crash() -> None:
    """Raise."""
    raise KeyError("oops")


def survey(context: Context) -> File:
    """Report progress, and return a file."""
    context.progress("a \x1b[2J \u202eb")
    return File(b"%PDF-1.4" + b" " * 2000, name="survey.pdf")


def _no_secrets(context, said):
    return Cancel("No secrets.") if "secret" in getattr(said, "text", said) else None


class Ticket(BaseModel):
    reason: str = ""


agent = Agent("openai:own", tools=[add, pay, stall, crash], retry=RetryPolicy(first_wait=0.01))
desk = Agent(
    "openai:own",
    workflow=Workflow(
        [State("Open"), State("Verified", tools=[pay]), State("Done", final=True)],
        [Transition("verify", "Open", "Verified"), Transition("close", "*", "Done", by="app", payload=Ticket)],
        data=Ticket,
        rules=[only_after(pay, "Verified")],
    ),
)


def _desk(first, second, **options):
    moves = [Transition("verify", first, second), Transition("back", second, first)]
    return Agent("openai:own", workflow=Workflow([State(first), State(second)], moves, **options))


changed = _desk("Open", "Verifed")
renamed = _desk("Open", "Known", renamed={"Verified": "Known"})
impatient = Agent(
    "openai:own",
    workflow=Workflow(
        [
            State("Waiting", instructions="Wait."),
            State("Late", run=lambda context: "Too late."),
            State("End", final=True),
        ],
        [Transition("expire", "Waiting", "Late", after=2), Transition("end", "Late", "End", by="app")],
    ),
)
priced = agent.replace(prices={"own": "openai:gpt-4o-mini"})
guarded = Agent("openai:own", tools=[survey], hooks=Hooks(turn_start=_no_secrets, after_model=_no_secrets))
