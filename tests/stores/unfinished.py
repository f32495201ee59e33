"""Conversations that stop in each way that one can, for the `formats/N-unfinished.*` files.

To write those of a new format, run this with an empty SQLite path, and with an empty database's URL:
`python -m tests.stores.unfinished STORE [PREFIX_OF_EXPORTS]`. Dump the database with `pg_dump --inserts --no-owner`.
"""

import asyncio
import os
import sys
from pathlib import Path

from agent_fsm import Agent, AgentHost, Context, PostgresStore, SQLiteStore, State, Transition, Workflow, tool
from agent_fsm.testing import ScriptedModel, call

IDS = ["approval", "child", "deadline", "tool"]
"""Each conversation's one message is its id."""


def unfinished_agent(running=None):
    """With a queue, `lookup` puts its key there and never returns."""

    async def lookup(context: Context):
        if running:
            running.put_nowait(context.idempotency_key)
            await asyncio.Event().wait()
        return context.idempotency_key

    def decide(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.text
        calls = {"approval": call("refund"), "child": call("expert", task="tool"), "deadline": call("hold")}
        return calls.get(last.text) or call("lookup")

    tools = [tool(lookup, idempotent=True), tool(lambda: "refunded", name="refund", needs_approval=True)]
    expert = Agent(ScriptedModel([decide], repeat=True), tools=tools).as_tool("expert", "Ask.")
    workflow = Workflow(
        [State("Open"), State("Held"), State("Expired", final=True)],
        [Transition("hold", "Open", "Held"), Transition("expire", "Held", "Expired", by="app", after=3600)],
    )
    return Agent(ScriptedModel([decide], repeat=True), tools=[*tools, expert], workflow=workflow)


async def write(location, exports=None):
    running = asyncio.Queue()
    store = PostgresStore(location) if "://" in location else SQLiteStore(location)
    host = AgentHost(unfinished_agent(running), store=store)
    for id in ("approval", "deadline"):
        await (await host.open(id)).process_message(id, message_id=id)
    for id in ("child", "tool"):
        await (await host.open(id)).submit(id, message_id=id)
        print(id, await running.get(), flush=True)
    for id in IDS if exports else ():
        with Path(f"{exports}-{id}.jsonl").open("wb") as file:
            await host.archive.export(id, file)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(write(*sys.argv[1:]))
