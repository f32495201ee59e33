"""The model sets itself a number to reach, and advances to it over a network that keeps failing.

python examples/autonomous_goal.py --failure-rate 0.3 --store out/goal.db
"""

import argparse
import asyncio
import json
import os
import random
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import RawTestServer
from pydantic import BaseModel, Field

from agent_fsm import Agent, AgentHost, Event, Limits, Model, OpenAIChat, RetryPolicy, SQLiteStore, events, goal
from agent_fsm.cli.terminal import plain_errors, printable
from agent_fsm.models.base import Completion, Request, Sink


class Progress(BaseModel):
    target: int | None = None
    total: int = 0


class Step(BaseModel):
    target: int = Field(ge=10, le=40)
    add: int = Field(ge=1, le=9)


def prompt(progress: Progress) -> str:
    if progress.target is None:
        return "Choose a target from 10 to 40 to count up to, and add a first step from 1 to 9."
    return f"The target is {progress.target} and the total is {progress.total}. Add a step from 1 to 9."


def apply(progress: Progress, step: Step) -> None:
    progress.target = progress.target or step.target  # The model can't move the target once it is set.
    progress.total += step.add


def reached(progress: Progress) -> bool:
    return progress.target is not None and progress.total >= progress.target


def make_agent(model: Model | str, faults: Iterable[str | None] = ()) -> Agent:
    return Agent(
        FlakyNetwork(Agent(model).model, faults),
        workflow=goal(Progress, Step, prompt=prompt, apply=apply, until=reached),
        retry=RetryPolicy(attempts=8, first_wait=0.2),
        max_steps=50,
        limits=Limits(tokens=200_000, seconds=600),
    )


class FlakyNetwork:
    """Carries a model's replies to a real HTTP client over a loopback socket, with one of `faults` for each call.

    It raises nothing itself: the errors that the machine retries are the client's own.
    """

    def __init__(self, model: Model, faults: Iterable[str | None]) -> None:
        self.name, self._model, self._faults = model.name, model, iter(faults)

    async def complete(self, request: Request, sink: Sink) -> Completion:
        sent = await self._model.complete(request, SimpleNamespace(text=len, reasoning=len))  # A sink that is deaf.
        fault, text = next(self._faults, None), sent.message.text

        async def deliver(incoming: web.BaseRequest) -> web.StreamResponse:
            await incoming.read()
            if fault == "overload":
                return web.Response(status=503, text="Overloaded.")
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            if fault != "drop":
                await response.prepare(incoming)
                choice = {"delta": {"content": text[:9] if fault else text}, "finish_reason": None if fault else "stop"}
                await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            if fault:
                incoming.transport.abort()
            return response

        async with RawTestServer(deliver) as server:
            client = OpenAIChat(self.name, base_url=str(server.make_url("/v1")))
            client.endpoint.direct = True  # No proxy.
            return Completion((await client.complete(request, sink)).message, sent.usage)


def random_faults(rate: float, seed: int | None = None) -> Iterator[str | None]:
    chance = random.Random(seed)
    while True:
        yield chance.choice(["drop", "overload", "cut"]) if chance.random() < rate else None


MODEL = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
agent = make_agent(MODEL, random_faults(0.3))


async def show(happenings: AsyncIterator[Event]) -> None:
    async for event in happenings:
        if isinstance(event, events.DataChanged):
            print(", ".join(f"{field} = {value}" for _, (field,), value in event.patch), flush=True)
        elif isinstance(event, events.ModelFailed) and event.retry_in is not None:
            print(printable(f"  retrying in {event.retry_in:.1f} s: {event.error.message}"), flush=True)


async def run(agent: Agent, store: Path | None) -> None:
    async with AgentHost(agent, store=store and SQLiteStore(store)) as host:
        machine = await host.open("goal")
        showing = asyncio.create_task(show(machine.subscribe()))
        await machine.start()  # After a crash, this goes on from the last step that was stored.
    await showing
    print(f"Reached {machine.workflow_data.total}, for a target of {machine.workflow_data.target}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--failure-rate", type=float, default=0.3, help="from 0 to 1 (default: %(default)s)")
    parser.add_argument("--seed", type=int, help="makes the failures repeatable")
    parser.add_argument("--store", type=Path, help="a SQLite file, so that a run that is killed can go on")
    options = parser.parse_args()
    if not 0 <= options.failure_rate <= 1:
        parser.error("--failure-rate must be from 0 to 1")
    with plain_errors():
        asyncio.run(run(make_agent(options.model, random_faults(options.failure_rate, options.seed)), options.store))
