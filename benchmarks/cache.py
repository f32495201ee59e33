"""What memory policies and workflow moves cost on a server with a prefix cache: `python benchmarks/cache.py`.

A request is its tools, its instructions and its messages, in that order. The parts with which an earlier request began
cost a tenth, and the cache never expires. No server is called.
"""

import asyncio
from collections.abc import Sequence

from agent_fsm import (
    Agent,
    AssistantMessage,
    ChatAgentStateMachine,
    Message,
    State,
    Summary,
    Transition,
    Window,
    Workflow,
)
from agent_fsm.models.base import Completion, Request, Sink
from agent_fsm.testing import call

INSTRUCTIONS = "Policy. " * 400
TURNS = 60
STEPS = 150


class Meter:
    """A model that makes `steps` tool calls and then answers, and adds up the bytes that it would charge for."""

    name = "meter"

    def __init__(self, steps: int = 0) -> None:
        self.steps = steps
        self.replies = 0
        self.paid = 0.0
        self._cache: dict[str, dict] = {}

    async def complete(self, request: Request, sink: Sink) -> Completion:
        known = self._cache
        for part in [*(tool.name for tool in request.tools), request.instructions, *map(repr, request.messages)]:
            self.paid += len(part) * (0.1 if part in known else 1)
            known = known.setdefault(part, {})
        self.replies += 1
        if request.tools and self.steps:
            self.steps -= 1
            return Completion(AssistantMessage("", (call("read", page=self.steps),)))
        return Completion(AssistantMessage(f"Answer {self.replies}. " + "word " * 200))


async def read(page: int) -> str:
    return "text " * 800


def sliding(messages: Sequence[Message]) -> Sequence[Message]:
    return messages[-21:]


def two_states(**settings: dict[str, str]) -> Workflow:
    states = [State(name, **setting) for name, setting in settings.items()]
    return Workflow(states, [Transition("go", "A", "B", by="app"), Transition("back", "B", "A", by="app")])


async def chat(*, move_after: int | None = None, **settings: object) -> list[float]:
    """What has been paid after each turn."""
    meter, paid = Meter(), []
    machine = ChatAgentStateMachine(Agent(meter, instructions=INSTRUCTIONS, **settings))
    for turn in range(TURNS):
        if turn == move_after:
            await machine.fire("go")
        await machine.process_message(f"Question {turn}. " + "text " * 40)
        paid.append(meter.paid)
    return paid


async def long_turn(memory: object) -> float:
    meter = Meter(STEPS)
    agent = Agent(meter, instructions=INSTRUCTIONS, tools=[read], memory=memory, max_steps=None)
    await ChatAgentStateMachine(agent).process_message("Read it all.")
    return meter.paid


async def main() -> None:
    plain = await chat()
    print(f"{TURNS} turns, against memory=None")
    for name, memory in {
        "the last 10 turns, sliding": sliding,
        "Window(turns=10)": Window(turns=10),
        "Window(tokens=8000)": Window(tokens=8000),
        "Summary(after_tokens=8000)": Summary(after_tokens=8000),
    }.items():
        print(f"  {name}: {(await chat(memory=memory))[-1] / plain[-1]:.2f}")

    whole = await long_turn(None)
    print(f"One turn of {STEPS} steps, against memory=None")
    for memory in (Window(tokens=24_000), Summary(after_tokens=24_000)):
        print(f"  {type(memory).__name__}, 24,000 tokens: {await long_turn(memory) / whole:.2f}")

    print("The turn after a move at turn 30, against that turn with no move")
    for name, workflow in {
        "other instructions": two_states(A={"instructions": "Be A."}, B={"instructions": "Be B."}),
        "a prompt, and the same instructions": two_states(A={}, B={"prompt": "Be B."}),
    }.items():
        paid = await chat(workflow=workflow, move_after=30)
        print(f"  {name}: {(paid[30] - paid[29]) / (plain[30] - plain[29]):.1f}")


if __name__ == "__main__":
    asyncio.run(main())
