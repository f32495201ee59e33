"""The drill's agent and, as a script, its worker: `drill_agent.py POSTGRES_URL TEMPORAL_ADDRESS`.

Its model answers at once. Its tool and its `on_reply` keep records of their own in the working directory.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from pydantic import BaseModel

from agent_fsm import Agent, AssistantMessage, Branch, PostgresStore, State, Transition, Usage, Workflow, tool
from agent_fsm.integrations.temporal import TemporalWorker
from agent_fsm.models.base import Completion
from agent_fsm.testing import call

CHARGES, DELIVERIES = "charges", "deliveries"
BULK = "-bulk"
"""An order that ends in this is split into parts, which branches charge side by side."""


def record(name, *values):
    with Path(name).open("a") as file:
        file.write(json.dumps([*values, os.getpid()]) + "\n")


def records(path):
    """Each ends with the process that made it. A line that is still being written is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


async def charge(order: str) -> str:
    """Take payment for an order. It is not idempotent."""
    record(CHARGES, order)
    await asyncio.sleep(0.5)  # So that every fault catches calls that have taken effect and not yet been journalled.
    return order


async def deliver(conversation_id, reply):
    record(DELIVERIES, conversation_id, reply.message_id, reply.text)
    await asyncio.sleep(0.1)  # Likewise.


def parts_of(order):
    return [f"{order}.{part}" for part in range(3)] if order.endswith(BULK) else [order]


class Cashier:
    """It answers an order with its name."""

    name = "cashier"

    async def complete(self, request, sink):
        order = next(message.text for message in reversed(request.messages) if message.role == "user")
        if request.messages[-1].role == "user" and order != "hello":
            step = call("split" if order.endswith(BULK) else "charge", order=order)
            return Completion(AssistantMessage("", (step,)), Usage(1, 1))
        sink.text(order)
        return Completion(AssistantMessage(order), Usage(1, 1))


class Order(BaseModel):
    order: str = ""


class Till(Order):
    charged: list[str] = []


clerk = Agent(Cashier(), tools=[charge])
states = [
    State("Open"),
    State("Split", branches=[Branch(clerk, each=lambda till: parts_of(till.order), into="charged")]),
    State("Receipt", run=tool(lambda context: " ".join(context.data.charged), name="receipt", idempotent=True)),
]
moves = [
    Transition("split", "Open", "Split", payload=Order),
    Transition("joined", "Split", "Receipt", by="auto"),
    Transition("reopen", "Receipt", "Open", by="auto"),
]
agent = clerk.replace(workflow=Workflow(states, moves, data=Till))


async def work(url, address):
    async with TemporalWorker(agent, store=PostgresStore(url), temporal=address, on_reply=deliver):
        print("Working", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
