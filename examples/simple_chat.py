"""A streaming chat with one tool.

AGENT_FSM_MODEL=openai:gpt-5-mini python examples/simple_chat.py
"""

import asyncio
import os
from contextlib import suppress
from datetime import datetime

from agent_fsm import Agent, AgentError, ChatAgentStateMachine, StateChanged, TextDelta
from agent_fsm.cli.terminal import plain_errors, printable  # A model's text can hold terminal escape sequences.


def current_time() -> str:
    """Get the current date and time."""
    return f"{datetime.now():%A %d %B %Y, %H:%M}"


async def answer(machine: ChatAgentStateMachine, text: str) -> None:
    async with machine.stream(text) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                print(printable(event.text), end="", flush=True)
            elif isinstance(event, StateChanged) and event.trigger == "retry":
                print("\n[That attempt failed. Trying again.]")
    print()


def main() -> None:
    model = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    machine = ChatAgentStateMachine(Agent(model, instructions="You are a helpful assistant.", tools=[current_time]))
    with suppress(EOFError):
        while True:
            try:
                asyncio.run(answer(machine, input("you> ")))
            except AgentError as error:  # The machine is Ready again, and the conversation goes on.
                print(f"\n[{printable(str(error))}]")


if __name__ == "__main__":
    with plain_errors():
        main()
