"""A process that forks, for tests to drive: `python -m tests.stores.forking SCENARIO STORE`.

Each process prints one JSON value for each step, and a scenario that waits does so for a line of input.
"""

import asyncio
import json
import os
import sys

from agent_fsm import AgentHost, MemoryStore, PostgresStore, SQLiteStore
from agent_fsm.loop_thread import LoopThread
from agent_fsm.stores.postgres import database, lease
from tests.stores.test_conformance import notes
from tests.support import agent_for, echo, until

run = asyncio.run


def say(value):
    os.write(1, json.dumps(value).encode() + b"\n")


async def append(store, id):
    await store.append(id, notes(len(await store.read(id)), 1))


def workers(store):
    """As gunicorn --preload does, with a host that has not been used."""
    host = AgentHost(agent_for(echo), store=store)

    async def serve(id):
        say((await (await host.open(id)).process_message(id)).text)
        await asyncio.to_thread(sys.stdin.read)  # All are alive at once.

    for id in "abc":
        if os.fork() == 0:
            run(serve(id))
            os._exit(0)
    for _ in "abc":
        os.wait()


def child_exits(store):
    """The child uses and closes all that it inherited, and then ends as a program does."""
    thread = LoopThread("parent")
    ownership, notices = store.ownership(), []
    parent = thread.submit(ownership.name()).result()
    stop = thread.submit(store.watch(notices.append)).result()
    thread.submit(append(store, "c")).result()
    if os.fork() == 0:
        stop()
        run(ownership.aclose())
        say({"new name": run(ownership.name()) != parent, "may take": run(ownership.may_take("c", parent))})
        run(append(store, "c"))
        run(ownership.aclose())
        run(store.aclose())
        sys.exit()
    os.wait()
    thread.submit(append(store, "last")).result()
    thread.submit(until(lambda: notices and notices[-1] and notices[-1].id == "last")).result()
    say(
        {
            "same name": run(ownership.name()) == parent,
            "alive": not run(store.ownership().may_take("c", parent)),
            "missed notices": None in notices,
            "events": len(run(store.read("c"))),
        }
    )
    stop()
    run(ownership.aclose())
    run(store.aclose())


def outlive_parent(store, ownership, parent):
    say(run(ownership.may_take("c", parent)))
    sys.stdin.readline()

    async def wait_for_the_lock():
        async with asyncio.timeout(20):
            while not await ownership.may_take("c", parent):
                await asyncio.sleep(0.01)

    run(wait_for_the_lock())
    say(True)
    os._exit(0)


def parent_dies(store):
    ownership = store.ownership()
    parent = run(ownership.name())
    if os.fork() == 0:
        outlive_parent(store, ownership, parent)
    os.wait()


def fork_while_connecting(store):
    """The fork comes when the lock's socket is open, and before the store has been given its connection."""
    connect = database.psycopg.AsyncConnection.connect
    names, sink = os.pipe()

    async def connect_and_fork(**settings):
        database.psycopg.AsyncConnection.connect = connect
        db = await connect(**settings)
        if os.fork() == 0:
            outlive_parent(store, ownership, os.read(names, 100).decode())
        return db

    ownership = store.ownership()
    run(store.list())
    database.psycopg.AsyncConnection.connect = connect_and_fork
    os.write(sink, run(ownership.name()).encode())
    os.wait()


def parent_closes(store):
    """The last connection to close deletes SQLite's log. The parent must see that the child is using it."""
    run(append(store, "c"))
    from_child, to_parent = os.pipe()
    from_parent, to_child = os.pipe()
    if os.fork() == 0:
        run(append(store, "c"))
        os.write(to_parent, b".")
        os.read(from_parent, 1)
        run(append(store, "c"))
        os._exit(0)
    os.read(from_child, 1)
    run(store.read("c"))
    run(store.aclose())
    os.write(to_child, b".")
    os.wait()
    say(len(run(store.read("c"))))
    run(store.aclose())


if __name__ == "__main__":
    scenario, location = sys.argv[1:]
    lease.GRACE = 0.1
    kind = PostgresStore if "://" in location else SQLiteStore
    globals()[scenario](MemoryStore() if location == "memory" else kind(location))
