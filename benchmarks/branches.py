"""What a branch costs as a fan-out grows, with a model that answers at once: `python benchmarks/branches.py`."""

import asyncio
import tempfile
import time
from itertools import product

from pydantic import BaseModel

from agent_fsm import Agent, AgentHost, AssistantMessage, Branch, Limits, SQLiteStore, State, Usage, Workflow
from agent_fsm.models.base import Completion


class Answers(BaseModel):
    texts: list[str] = []


class Echo:
    name = "echo"

    async def complete(self, request, sink):
        await asyncio.sleep(0)
        return Completion(AssistantMessage(request.messages[-1].text), Usage(1, 1))


async def measure(size, stored, concurrency):
    branch = Branch(Agent(Echo()), each=lambda _: range(size), into="texts")
    workflow = Workflow([State("Work", branches=[branch], concurrency=concurrency)], data=Answers)
    agent = Agent(Echo(), workflow=workflow, limits=Limits(tokens=10**9))
    with tempfile.TemporaryDirectory() as folder:
        async with AgentHost(agent, store=SQLiteStore(f"{folder}/chats.db") if stored else None) as host:
            machine = await host.open("fan")
            started = time.process_time()
            await machine.start()
            seconds = time.process_time() - started
    assert machine.workflow_data.texts == [str(number) for number in range(size)]
    return seconds


async def main():
    for stored, concurrency in product((False, True), (32, None)):
        times = [min([await measure(size, stored, concurrency) for _ in range(3)]) for size in (100, 1000)]
        where = "SQLite" if stored else "memory"
        print(f"{where}, concurrency={concurrency}: 100 in {times[0] * 1e3:.0f} ms, 1,000 in {times[1] * 1e3:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main())
