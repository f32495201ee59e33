"""Agents for `agent-fsm serve` and the inspector to run."""

import asyncio
from pathlib import Path

from pydantic import BaseModel

from agent_fsm import Agent, Context, State, Transition, Workflow, tool
from agent_fsm.testing import ScriptedModel, call


async def _answer(request):
    text = request.messages[-1].text
    while text == "slow" and not Path("go").exists():
        await asyncio.sleep(0.01)
    return f"re: {text}"


agent = Agent(ScriptedModel([_answer], repeat=True))


class Case(BaseModel):
    refunded: int = 0
    note: str = ""


class Note(BaseModel):
    note: str


@tool(needs_approval=True)
async def refund(context: Context, amount: int):
    context.data.refunded += amount
    return f"refunded {amount}"


def _work(request):
    last = request.messages[-1]
    if last.role == "tool":
        return f"done: {last.text}"
    return call("refund", amount=5) if last.text == "refund" else "Noted."


shop = Agent(
    ScriptedModel([_work], repeat=True),
    tools=[refund],
    workflow=Workflow(
        [State("Open"), State("Held"), State("Done", final=True)],
        [
            Transition("hold", "Open", "Held", by="app", payload=Note),
            Transition("close", "Open", "Done", by="app", guard=lambda case: case.refunded > 0),
            Transition("release", "Held", "Open", after=3600),
        ],
        data=Case,
    ),
)


async def _note_and_wait(name):
    with Path(name).open("a") as file:
        file.write("once\n")
    while not Path("go").exists():
        await asyncio.sleep(0.01)


async def _charge(context: Context):
    if context.data.note:
        await _note_and_wait("charges")


till = Agent(
    ScriptedModel([]),
    workflow=Workflow(
        [State("Open", on_enter=_charge)], [Transition("charge", "Open", "Open", by="app", payload=Note)], data=Case
    ),
)


async def _run(context: Context):
    await _note_and_wait("runs")
    return "Worked."


job = Agent(
    ScriptedModel([]),
    workflow=Workflow(
        [State("Work", run=_run), State("Done", final=True)], [Transition("done", "Work", "Done", by="auto")]
    ),
)
desk = Agent(ScriptedModel([]), workflow=Workflow([State("Work", run=_run)], []))
