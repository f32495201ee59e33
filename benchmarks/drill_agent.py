"""The drill's agent. Its model answers at once, and its tool keeps a record of its own in the working directory."""

import asyncio
from pathlib import Path

from agent_fsm import Agent, AssistantMessage, Usage
from agent_fsm.models.base import Completion
from agent_fsm.testing import call

LEDGER = "charges"


async def charge(order: str) -> str:
    """Take payment for an order. It is not idempotent."""
    with Path(LEDGER).open("a") as ledger:
        ledger.write(f"{order}\n")
    await asyncio.sleep(0.5)  # So that every fault catches calls that have taken effect and not yet been journalled.
    return order


class Cashier:
    name = "cashier"

    async def complete(self, request, sink):
        last = request.messages[-1]
        if last.role == "user" and last.text != "hello":
            return Completion(AssistantMessage("", (call("charge", order=last.text),)), Usage(1, 1))
        sink.text("Done.")
        return Completion(AssistantMessage("Done."), Usage(1, 1))


agent = Agent(Cashier(), tools=[charge])
