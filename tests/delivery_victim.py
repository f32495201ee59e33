"""A host whose callback kills its process at the reply "re: poison", or prints a reply and hangs.

Arguments: a store's path or URL, a Temporal address or "", and the messages to send to the conversation "c".
"""

import asyncio
import os
import signal
import sys

from agent_fsm import AgentHost, PostgresStore, SQLiteStore
from tests.support import agent_for, echo


async def main(where, temporal, *messages):
    sent = asyncio.Event()

    async def on_reply(id, reply):
        await sent.wait()
        if reply.text == "re: poison":
            os.kill(os.getpid(), signal.SIGKILL)
        print(reply.text, flush=True)
        if reply.text == "re: hang":
            await asyncio.Event().wait()

    agent = agent_for(echo, repeat=True)
    store = PostgresStore(where) if "://" in where else SQLiteStore(where)
    if temporal:
        from agent_fsm.integrations.temporal import TemporalWorker

        sent.set()
        async with TemporalWorker(agent, store=store, temporal=temporal, on_reply=on_reply):
            await asyncio.Event().wait()
    async with AgentHost(agent, store=store, on_reply=on_reply) as host:
        for text in messages:
            await (await host.open("c")).process_message(text)
        sent.set()
        await host.recover()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
