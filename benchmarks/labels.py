"""How long a page of a label query takes among 100,000 conversations: python benchmarks/labels.py [POSTGRES_URL]

It fills a temporary SQLite file, or the empty Postgres database that it is given.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import aclosing

from agent_fsm import Archive, PostgresStore, Query, SQLiteStore, events

COUNT = 100_000
FILTERS = {
    "an owner of 10": {"owner": "user7"},
    "an owner of 90,000": {"owner": "ada"},
    "that owner and one title": {"owner": "ada", "title": "Chat 11"},
    "that owner and a label of 50,000": {"owner": "ada", "even": "yes"},
    "two labels of 50,000 that none shares": {"even": "yes", "odd": "yes"},
    "no label": None,
}


def journal(n):
    owner = "ada" if n % 10 else f"user{n // 10 % 1000}"
    event = events.LabelsChanged({"owner": owner, "title": f"Chat {n}", "odd" if n % 2 else "even": "yes"})
    events.stamp(event, 1, 1e9 + n // 7)
    return [event]


async def fill(store):
    for start in range(0, COUNT, 2000):
        await asyncio.gather(*(store.append(f"chat-{n}", journal(n)) for n in range(start, start + 2000)))


async def measure(store):
    archive = Archive(store)
    (middle,) = await store.list(Query(id=f"chat-{COUNT // 2}"))
    for name, labels in FILTERS.items():
        newest, by_id = Query(labels=labels, newest_first=True), Query(labels=labels)
        medians = []
        for query, after in (newest, None), (newest, newest.cursor(middle)), (by_id, None):
            times = []
            for _ in range(7):
                started = time.perf_counter()
                await archive.page(query, after=after)
                times.append(time.perf_counter() - started)
            medians.append(statistics.median(times) * 1000)
        print("{:40} newest {:6.1f} ms, from the middle {:6.1f} ms, by id {:6.1f} ms".format(name, *medians))


async def main(url=None):
    with tempfile.TemporaryDirectory() as folder:
        async with aclosing(PostgresStore(url) if url else SQLiteStore(f"{folder}/labels.db")) as store:
            await fill(store)
            await measure(store)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
