"""How cost grows with size: each case at a usual size and at ten times that, in a process of its own.

    python benchmarks/scale.py [CASE ...]

The model answers at once, in process, so these figures are the runtime's alone.
"""

import asyncio
import gc
import json
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AgentHost,
    AssistantMessage,
    ChatAgentStateMachine,
    Context,
    Limits,
    SQLiteStore,
    State,
    ToolCall,
    Transition,
    Usage,
    Workflow,
    only_after,
    tool,
)
from agent_fsm.models.base import Completion

TEXT = "x" * 200
CASES = {}


def case(size, about):
    def register(function):
        CASES[function.__name__] = function, size, about
        return function

    return register


class Instant:
    """Answers a user's message with the given calls, if there are any, and anything else with text."""

    name = "instant"

    def __init__(self, *calls, text=TEXT, wait=0):
        self.calls, self.text, self.wait = calls, text, wait

    async def complete(self, request, sink):
        await asyncio.sleep(self.wait)
        if self.calls and request.messages[-1].role == "user":
            return Completion(AssistantMessage("", self.calls), Usage(100, 10))
        sink.text(self.text)
        return Completion(AssistantMessage(self.text), Usage(100, 50))


@contextmanager
def cpu(figures, name, per=1):
    started = time.process_time()
    yield
    figures[name] = (time.process_time() - started) * 1000 / per


async def turns(figures, agent, count):
    machine = ChatAgentStateMachine(agent)
    await machine.process_message(TEXT)
    with cpu(figures, "CPU ms a turn", count):
        for _ in range(count):
            await machine.process_message(TEXT)


async def say(host, id):
    await (await host.open(id)).process_message(TEXT)


@case(10_000, "conversations at once, on a model that takes 200 ms")
async def crowd(figures, size, folder):
    async with AgentHost(Agent(Instant(wait=0.2))) as host:
        with cpu(figures, "CPU ms a turn", size):
            await asyncio.gather(*(say(host, str(n)) for n in range(size)))


@case(1000, "idle conversations kept in memory, after one short turn each")
async def idle(figures, size, folder):
    async with AgentHost(Agent(Instant()), store=SQLiteStore(folder / "db"), max_idle=size + 1) as host:
        await say(host, "first")
        gc.collect()
        tracemalloc.start()
        for start in range(0, size, 100):
            await asyncio.gather(*(say(host, str(n)) for n in range(start, start + 100)))
        await asyncio.sleep(0.2)
        gc.collect()
        figures["KB each"] = tracemalloc.get_traced_memory()[0] / size / 1000


@case(1000, "subscribers to one conversation")
async def subscribers(figures, size, folder):
    async def count(subscription):
        return len([event async for event in subscription])

    machine = ChatAgentStateMachine(Agent(Instant()))
    readers = asyncio.gather(*(count(machine.subscribe()) for _ in range(size)))
    with cpu(figures, "CPU µs an event delivered", size * 141 / 1000):
        for _ in range(20):
            await machine.process_message(TEXT)
        await machine.aclose()
        assert set(await readers) == {141}


@case(5000, "turns in one conversation")
async def long(figures, size, folder):
    await turns(figures, Agent(Instant()), size)


@case(200, "tools on offer, one of them called")
async def tools(figures, size, folder):
    async def look_up(query: str, limit: int = 5) -> str:
        """Find records."""
        return query

    with cpu(figures, "CPU ms to build, each", size):
        offered = [tool(look_up, name=f"tool_{n}") for n in range(size)]
        agent = Agent(Instant(ToolCall("tool_0", '{"query": "a"}')), tools=offered)
    await turns(figures, agent, 500)


@case(10, "MB in one tool result, uncapped, stored in SQLite")
async def result(figures, size, folder):
    async def dump() -> str:
        return 'é "quoted"\n' * (size * 1_000_000 // 12)

    agent = Agent(Instant(ToolCall("dump")), tools=[dump], limits=Limits(result_chars=None))
    async with AgentHost(agent, store=SQLiteStore(folder / "db")) as host:
        with cpu(figures, "CPU ms a MB", size):
            await say(host, "c")


class Tally(BaseModel):
    count: int = 0
    names: list[str] = []


def ring(size):
    async def count(context: Context) -> None:
        context.data.count += 1

    states = [State(f"s{n}", instructions="Count.", tools=[count] if n else []) for n in range(size)]
    moves = [Transition("next", f"s{n}", f"s{(n + 1) % size}", guard=lambda data: data.count >= 0) for n in range(size)]
    return Workflow(states, moves, data=Tally, rules=[only_after(count, "s1")])


@case(100, "workflow states; each turn writes the data and makes a guarded move")
async def workflow(figures, size, folder):
    with cpu(figures, "CPU ms to check and prove"):
        chart = ring(size)
    with cpu(figures, "CPU ms to build the agent"):
        agent = Agent(Instant(ToolCall("count"), ToolCall("next")), workflow=chart)
    await turns(figures, agent, 500)


@case(100, "items in a structured answer")
async def structured(figures, size, folder):
    text = Tally(names=["a name"] * size).model_dump_json()
    await turns(figures, Agent(Instant(text=text), output_type=Tally), 500)


@case(200, "turns of 200 bytes each way, in SQLite")
async def disk(figures, size, folder):
    async with AgentHost(Agent(Instant()), store=SQLiteStore(folder / "db")) as host:
        with cpu(figures, "CPU ms a turn", size):
            for _ in range(size):
                await say(host, "c")
    figures["KB on disk"] = (folder / "db").stat().st_size / 1000


@case(1000, "turns in a stored conversation that is opened")
async def opening(figures, size, folder):
    async with AgentHost(Agent(Instant()), store=SQLiteStore(folder / "db")) as host:
        for _ in range(size):
            await say(host, "c")
    del host
    gc.collect()
    async with AgentHost(Agent(Instant()), store=SQLiteStore(folder / "db")) as host:
        started = time.perf_counter()
        assert len((await host.open("c")).history) == 2 * size
        figures["wall ms to open"] = (time.perf_counter() - started) * 1000


@case(10_000, "turns, each in a new stored conversation; then a start-up with recover()")
async def soak(figures, size, folder):
    async with AgentHost(Agent(Instant()), store=SQLiteStore(folder / "db")) as host:
        with cpu(figures, "CPU ms a turn", size):
            for start in range(0, size, 100):
                await asyncio.gather(*(say(host, str(n)) for n in range(start, start + 100)))
                if start == size // 2:
                    figures["peak MB at half way"] = peak_mb()
        figures["peak MB at the end"] = peak_mb()
    started = time.perf_counter()
    async with AgentHost(Agent(Instant()), store=SQLiteStore(folder / "db")) as host:
        assert await host.recover() == []
        figures["wall ms to start"] = (time.perf_counter() - started) * 1000


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


def start_up():
    commands = {
        "import agent_fsm": ["-c", "import agent_fsm"],
        "from agent_fsm import Agent": ["-c", "from agent_fsm import Agent"],
        "agent-fsm --help": ["-m", "agent_fsm.cli", "--help"],
    }
    print("start_up: wall seconds for a whole process, the median of 7")
    for name, arguments in commands.items():
        seconds = []
        for _ in range(7):
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            seconds.append(time.perf_counter() - started)
        print(f"  {sorted(seconds)[3]:.2f}  {name}")


def main(names):
    if unknown := set(names) - {*CASES, "start_up"}:
        sys.exit(f"No case {unknown.pop()!r}. The cases are: {', '.join(CASES)}, start_up.")
    for name in names or [*CASES, "start_up"]:
        if name == "start_up":
            start_up()
            continue
        _, size, about = CASES[name]
        print(f"{name}: {about}", flush=True)
        for count in (size, size * 10):
            figures = json.loads(subprocess.check_output([sys.executable, __file__, "--one", name, str(count)]))
            print(f"  {count:>7,}  " + ", ".join(f"{value:.4g} {unit}" for unit, value in figures.items()), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(CASES[sys.argv[2]][0](measured := {}, int(sys.argv[3]), Path(scratch)))
        print(json.dumps(measured))
    else:
        main(sys.argv[1:])
