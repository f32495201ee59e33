"""A process for tests to kill: `python -m tests.crash_victim FOLDER busy|hang|poison [NAME]`."""

import asyncio
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from agent_fsm import Agent, AgentHost, Context, SQLiteStore
from agent_fsm.testing import ScriptedModel, call


def victim_agent(folder):
    async def charge(context: Context):
        with (folder / "charges").open("a") as ledger:
            ledger.write(f"{context.idempotency_key}\n")
        await asyncio.sleep(0.002)
        return context.idempotency_key

    async def hang():
        print("hanging", flush=True)
        await asyncio.sleep(120)

    def decide(request):
        question = next(message.text for message in reversed(request.messages) if message.role == "user")
        if question == "poison":
            os.kill(os.getpid(), signal.SIGKILL)
        if request.messages[-1].role == "tool":
            return "Charged."
        return call("hang") if question == "hang" else [call("charge"), call("charge")]

    return Agent(ScriptedModel([decide], repeat=True), tools=[charge, hang])


async def send_for_ever(host, id, name):
    machine = await host.open(id)
    for number in itertools.count():
        ticket = await machine.submit(text := f"{name}-{number}")
        print(json.dumps([id, text]), flush=True)
        if number % 3 == 2:
            await asyncio.gather(ticket, return_exceptions=True)


async def main(folder, mode, name=""):
    async with AgentHost(victim_agent(Path(folder)), store=SQLiteStore(Path(folder, "store.db"))) as host:
        if mode == "busy":
            await asyncio.gather(host.recover(), *(send_for_ever(host, id, name) for id in "abcd"))
        machine = await host.open("c")
        texts = ["poison", "fine"] if mode == "poison" else [mode]
        await asyncio.gather(*(machine.submit(text, message_id=text) for text in texts))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
