"""Send three messages at once, and watch the state machine work through them.

python examples/demo.py [--model openai:gpt-5-mini]
"""

import argparse
import asyncio
import os
import shlex
import sys
from pathlib import Path

from agent_fsm import Agent, AgentState, ChatAgentStateMachine, StateChanged, TextDelta, errors, events
from agent_fsm.cli.terminal import plain_errors, printable

SMALL_MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [
    "What is the capital of France?",
    "Multiply 1234 by 5678.",
    "Write one sentence about the moon.",
]
STATES = {
    "Ready": "idle, with nothing in the queue",
    "ProcessingQueue": "taking the next message",
    "Processing": "calling the model, and any tools that it asks for",
}


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def show(text: str = "", end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


async def demo(model: str) -> bool:
    agent = Agent(model, instructions="You are a helpful assistant. Answer in one sentence.", tools=[multiply])
    introduce(model)
    async with ChatAgentStateMachine(agent) as machine:
        happenings = machine.subscribe(deltas=True)
        tickets = [await machine.submit(text) for text in MESSAGES]  # Each returns as soon as it is queued.
        numbers = {ticket.message_id: number for number, ticket in enumerate(tickets, 1)}

        answered, calls = 0, 0
        async for event in happenings:
            match event:
                case StateChanged():
                    show(f"  ○ {event.source} ─{event.trigger}→ {event.target}")
                    if event.target == AgentState.READY and event.message_id == tickets[-1].message_id:
                        break
                case events.TurnStarted():
                    number = numbers[event.message_id]
                    show(f"\nMessage {number} of {len(MESSAGES)}: {MESSAGES[number - 1]}")
                case TextDelta():
                    show(event.text, end="")
                case events.ModelResponded() if event.message.text:
                    show()
                case events.ModelFailed() if event.retry_in is not None:
                    show(f"\n  That attempt failed, and is made again: {event.error.message}")
                case events.ToolStarted():
                    calls += 1
                    show(f"  ▸ {event.name} {event.arguments}")
                case events.ToolFinished():
                    show(f"  ◂ {event.result.name} {event.result.text}")
                case events.TurnEnded():
                    try:
                        await tickets[numbers[event.message_id] - 1]
                        answered += 1
                    except errors.AgentError as error:
                        if not answered and not isinstance(error, errors.IncompleteAnswerError):
                            await machine.aclose(cancel=True)  # The model can't be reached, so the rest would fail too.
                            raise
                        print(printable(f"error: {error}"), file=sys.stderr)

        tools, moves = f"{calls} tool call{'' if calls == 1 else 's'}", len(machine.state_history)
        show(f"\n{answered} of {len(MESSAGES)} answered, with {tools} and {moves} state changes.")
        show(f"The chart, with the path that this run took: {save_diagram(machine)}")
    show(f"To talk to the model yourself: {chat_command(model)}")
    return answered == len(MESSAGES)


def introduce(model: str) -> None:
    show("agent_fsm runs an LLM agent as a state machine.")
    show(f"Model: {model}")
    if model == SMALL_MODEL:
        show("       It runs on this computer, after one 270 MB download. It is tiny, so expect clumsy answers.")
    show("Tool:  multiply(a, b), a plain Python function")
    show(f"\nWe send {len(MESSAGES)} messages at once. The machine queues them and answers in order.")
    show("Lines with ○ are its moves between states, and lines with ▸ are tool calls.")
    for state, meaning in STATES.items():
        show(f"  {state:<17}{meaning}")
    show()


def chat_command(model: str) -> str:
    """It names this interpreter, as `make demo` installs into an environment that is not on the PATH."""
    return shlex.join([sys.executable, "-m", "agent_fsm.cli", "chat", "--model", model])


def save_diagram(machine: ChatAgentStateMachine) -> Path:
    try:
        return machine.diagram().save("out/demo.svg")
    except errors.MissingExtraError:
        return machine.diagram().save("out/demo.md")  # Mermaid needs no extra.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=os.environ.get("AGENT_FSM_MODEL") or SMALL_MODEL)
    with plain_errors():
        sys.exit(0 if asyncio.run(demo(parser.parse_args().model)) else 1)
