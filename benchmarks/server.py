"""What the HTTP server adds to the library, and whether 1,000 open event streams lose anything.

    python benchmarks/server.py [--turns N] [--streams N]

The server is `agent-fsm serve` on this file's agent, in its own process. Its model answers at once, and reports
that process's CPU time when it is asked to.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager

import aiohttp

from agent_fsm import Agent, AgentHost, AssistantMessage, SQLiteStore, Usage
from agent_fsm.models.base import Completion

WORDS = [f" word{number}" for number in range(20)]
ANSWER = "".join(WORDS)
TURNS_EACH = 5
ROUNDS = 5


class InstantModel:
    name = "instant"

    async def complete(self, request, sink):
        if request.messages[-1].text == "cpu":
            return Completion(AssistantMessage(str(time.process_time())))
        for word in WORDS:
            sink.text(word)
        return Completion(AssistantMessage(ANSWER), Usage(1, len(WORDS)))


agent = Agent(InstantModel())


@asynccontextmanager
async def served(path):
    store = ["--store", path] if path else []
    command = ["-m", "agent_fsm.cli", "serve", f"{__file__}:agent", "--port", "0", *store]
    env = {name: value for name, value in os.environ.items() if not name.startswith("AGENT_FSM_")}
    server = await asyncio.create_subprocess_exec(sys.executable, *command, stderr=asyncio.subprocess.PIPE, env=env)
    try:
        url = re.search(r"http://\S+", (await server.stderr.readline()).decode())[0]
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as client:
            yield client
    finally:
        server.terminate()
        await server.communicate()


async def post(client, id, text):
    async with client.post(f"/conversations/{id}/messages", json={"text": text}) as response:
        return (await response.json())["text"]


async def cpu_per_turn(say, round, turns):
    """Milliseconds of CPU for each turn, in the process that runs the agent. One turn runs at a time."""
    before = float(await say("clock", "cpu"))
    for turn in range(turns):
        assert await say(f"{round}-{turn // TURNS_EACH}", "Hello") == ANSWER
    return (float(await say("clock", "cpu")) - before) / turns * 1000


async def overhead(name, folder, turns):
    store = SQLiteStore(f"{folder}/library.db") if folder else None
    async with AgentHost(agent, store=store) as host, served(folder and f"{folder}/http.db") as client:

        async def directly(id, text):
            return (await (await host.open(id)).process_message(text)).text

        async def by_http(id, text):
            return await post(client, id, text)

        rounds = [[await cpu_per_turn(say, n, turns) for say in (directly, by_http)] for n in range(ROUNDS + 1)][1:]
    library, http = map(statistics.median, zip(*rounds, strict=True))
    added = sorted(b - a for a, b in rounds)
    print(
        f"{name}: library {library:.2f} ms, HTTP {http:.2f} ms, "
        f"added {statistics.median(added):.2f} ms ({added[0]:.2f} to {added[-1]:.2f})"
    )


async def read(response):
    """A stream's event ids and streamed text, up to the end of its last turn."""
    ids, text, finished = [], "", 0
    async with response:
        async for line in response.content:
            if line.startswith(b"id: "):
                ids.append(int(line[4:]))
            elif line.startswith(b"data: "):
                event = json.loads(line[6:])
                text += event["text"] if event["type"] == "TextDelta" else ""
                finished += event.get("trigger") == "finish"
                if finished == TURNS_EACH:
                    break
    return ids, text


async def streams(folder, count, conversations):
    ids = [str(number % conversations) for number in range(count)]
    async with served(f"{folder}/streams-{conversations}.db") as client:

        async def talk(id):
            for _ in range(TURNS_EACH):
                await post(client, id, "Hello")
            async with client.get(f"/conversations/{id}") as response:
                return id, (await response.json())["seq"]

        responses = await asyncio.gather(*(client.get(f"/conversations/{id}/events") for id in ids))
        cpu = float(await post(client, "clock", "cpu"))
        started, readers = time.perf_counter(), asyncio.gather(*map(read, responses))
        ends = dict(await asyncio.gather(*map(talk, set(ids))))
        heard, seconds = await readers, time.perf_counter() - started
        cpu = float(await post(client, "clock", "cpu")) - cpu
    whole = sum(got == (list(range(1, ends[id] + 1)), ANSWER * TURNS_EACH) for id, got in zip(ids, heard, strict=True))
    events = sum(len(seqs) for seqs, _ in heard)
    print(f"{count} streams on {conversations} conversations: {whole} whole, {events} events, {seconds:.1f} s")
    print(f"    the server used {cpu:.1f} s of CPU")
    return whole == count


async def main(turns, count):
    soft, _ = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 3 * count + 100), limits[1]))
    with tempfile.TemporaryDirectory() as folder:
        await overhead("Memory", None, turns)
        await overhead("SQLite", folder, turns)
        return all([await streams(folder, count, count), await streams(folder, count, 1)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=500, help="in each round")
    parser.add_argument("--streams", type=int, default=1000)
    options = parser.parse_args()
    sys.exit(0 if asyncio.run(main(options.turns, options.streams)) else 1)
