"""A process for tests to kill: `python -m tests.crash_victim FOLDER busy|hang|poison [NAME]`."""

import asyncio
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from pydantic import BaseModel

from agent_fsm import Agent, AgentHost, Branch, Context, History, SQLiteStore, State, Transition, Workflow, tool
from agent_fsm.testing import ScriptedModel, call

PLAIN, CHARTED = "abcd", "ef"


async def start_victim(folder, *arguments):
    command = [sys.executable, "-m", "tests.crash_victim", folder, *arguments]
    return await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[1])


async def take_effect(ledger, line):
    """The pause lets a kill fall between an effect and its event."""
    with ledger.open("a") as file:
        file.write(f"{line}\n")
    await asyncio.sleep(0.002)


def victim_agent(folder):
    async def charge(context: Context):
        await take_effect(folder / "charges", context.idempotency_key)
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


class Job(BaseModel):
    number: int = 0
    done: list[str] = []


def tasks_of(number):
    return [f"{number}{part}" for part in "xyz"]


def chart_agent(folder):
    """Each message leaves one parent for another, runs branches there, and comes back by a history."""

    async def pay(context: Context):
        await take_effect(folder / "payments", context.conversation_id)

    @tool(idempotent=True)
    async def open_job(context: Context):
        context.data.number += 1
        await take_effect(folder / "entries", context.idempotency_key)

    async def close_job(context: Context):
        await take_effect(folder / "exits", f"{context.conversation_id}:{context.data.number}")

    @tool(idempotent=True)
    async def report(context: Context):
        return json.dumps([context.data.number, context.data.done])

    def work(request):
        """It never asks twice, so a second payment in one child is the engine's."""
        task, *since = request.messages
        return task.text if any(message.role == "tool" for message in since) else call("pay")

    def move(request):
        return call(request.tools[0].name)

    worker = Agent(ScriptedModel([work], repeat=True), tools=[pay])
    branch = Branch(worker, each=lambda job: tasks_of(job.number), into="done")
    steps = [State("Fan", branches=[branch], concurrency=2), State("Report", run=report, final=True)]
    desk = State("Desk", states=[State("Greeting"), State("Ready")])
    job = State("Job", states=steps, on_enter=open_job, on_exit=close_job)
    moves = [
        Transition("greet", "Greeting", "Ready"),
        Transition("begin", "Ready", "Job"),
        Transition("joined", "Fan", "Report", by="auto"),
        Transition("finish", "Job", History("Desk"), by="auto"),
    ]
    workflow = Workflow([State("Session", states=[desk, job])], moves, data=Job)
    return Agent(ScriptedModel([move], repeat=True), name="chart", workflow=workflow)


def host_for(make_agent, folder):
    return AgentHost(make_agent(folder), store=SQLiteStore(folder / "store.db"))


async def send_for_ever(host, id, name):
    machine = await host.open(id)
    for number in itertools.count():
        ticket = await machine.submit(text := f"{name}-{number}")
        print(json.dumps([id, text]), flush=True)
        if number % 3 == 2:
            await asyncio.gather(ticket, return_exceptions=True)


async def keep_busy(host, ids, name):
    await asyncio.gather(host.recover(), *(send_for_ever(host, id, name) for id in ids))


async def main(folder, mode, name=""):
    async with host_for(victim_agent, Path(folder)) as host:
        if mode == "busy":
            async with host_for(chart_agent, Path(folder)) as charts:
                await asyncio.gather(keep_busy(host, PLAIN, name), keep_busy(charts, CHARTED, name))
        machine = await host.open("c")
        texts = ["poison", "fine"] if mode == "poison" else [mode]
        await asyncio.gather(*(machine.submit(text, message_id=text) for text in texts))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
