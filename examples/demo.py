"""Send three messages at once, and watch the state machine work through them.

python examples/demo.py [--model openai:gpt-5-mini]
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

from agent_fsm import Agent, AgentState, ChatAgentStateMachine, StateChanged, errors, events
from agent_fsm.cli.terminal import Screen, count, plain_errors
from agent_fsm.cli.view import View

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


async def demo(model: str, screen: Screen) -> bool:
    agent = Agent(model, instructions="You are a helpful assistant. Answer in one sentence.", tools=[multiply])
    introduce(model, screen)
    async with ChatAgentStateMachine(agent) as machine:
        happenings = machine.subscribe(deltas=True)
        tickets = [await machine.submit(text) for text in MESSAGES]  # Each returns as soon as it is queued.
        numbers = {ticket.message_id: number for number, ticket in enumerate(tickets, 1)}

        view, answered, calls = View(screen, screen), 0, 0
        async for event in happenings:
            view.show(event)
            match event:
                case events.TurnStarted():
                    number = numbers[event.message_id]
                    screen.say((f"\nMessage {number} of {len(MESSAGES)}: ", "green"), (MESSAGES[number - 1], "bold"))
                case events.ToolStarted():
                    calls += 1
                case events.TurnEnded(error=None):
                    answered += 1
                case events.TurnEnded(error=failure):
                    if not answered and not isinstance(failure.to_error(), errors.IncompleteAnswerError):
                        await machine.aclose(cancel=True)  # The model can't be reached, so the rest would fail too.
                        raise failure.to_error()
                    Screen(sys.stderr).error(failure.message)
                case StateChanged(target=AgentState.READY) if event.message_id == tickets[-1].message_id:
                    break

        moves = count(len(machine.state_history), "state change")
        screen.say(
            (f"\n{answered} of {len(MESSAGES)} answered", "bold"), f", with {count(calls, 'tool call')} and {moves}."
        )
        screen.say("The chart, with the path that this run took: ", (str(save_diagram(machine)), "bold"))
    screen.say("To talk to the model yourself: ", (f"agent-fsm chat --model {model}", "bold"))
    return answered == len(MESSAGES)


def introduce(model: str, screen: Screen) -> None:
    screen.say(("agent_fsm runs an LLM agent as a state machine.", "bold"))
    screen.say(model, lead=("Model: ", "dim"))
    if model == SMALL_MODEL:
        note = "It runs on this computer, after one 270 MB download. It is tiny, so expect clumsy answers."
        screen.say((note, "dim"), lead="       ")
    screen.say("multiply(a, b), a plain Python function", lead=("Tool:  ", "dim"))
    screen.say(f"\nWe send {len(MESSAGES)} messages at once. The machine queues them and answers in order.")
    screen.say("Lines with ○ are its moves between states, and lines with ▸ are tool calls.")
    for state, meaning in STATES.items():
        screen.say(meaning, lead=(f"  {state:<17}", "cyan"))
    screen.say()


def save_diagram(machine: ChatAgentStateMachine) -> Path:
    try:
        return machine.diagram().save("out/demo.svg")
    except errors.MissingExtraError:
        return machine.diagram().save("out/demo.md")  # Mermaid needs no extra.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=os.environ.get("AGENT_FSM_MODEL") or SMALL_MODEL)
    with plain_errors():
        sys.exit(0 if asyncio.run(demo(parser.parse_args().model, Screen(sys.stdout))) else 1)
