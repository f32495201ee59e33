import ast
import asyncio
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowExecutionStatus

from agent_fsm import (
    AgentHost,
    Branch,
    Hooks,
    MemoryStore,
    SQLiteStore,
    State,
    Transition,
    TurnCancelledError,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.integrations.temporal import TemporalHost, TemporalWorker, dispatch, heartbeats, polls, worker, workflows
from agent_fsm.stores.postgres import PostgresStore, pool
from agent_fsm.testing import ScriptedModel, call
from tests import services
from tests.runtime.test_branches import Worker, fan, topics
from tests.runtime.test_children import payer
from tests.support import Gate, agent_for, assert_sound, echo, texts, until

ROOT = Path(__file__).parents[2]


class Cluster:
    def __init__(self, url, address):
        self.url, self.address = url, address

    def client(self, agent):
        """Its model has no lines, so a turn that ran here would fail."""
        silent = agent.replace(model=ScriptedModel([]))
        return TemporalHost(silent, store=PostgresStore(self.url), temporal=self.address)

    def worker(self, agent, **settings):
        return TemporalWorker(agent, store=PostgresStore(self.url), temporal=self.address, **{"grace": 0, **settings})

    @asynccontextmanager
    async def both(self, agent):
        async with self.worker(agent), self.client(agent) as host:
            yield host

    @asynccontextmanager
    async def process(self, folder, *options):
        command = ["worker", "bot:agent", "--temporal", self.address, "--store", self.url, *options]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "agent_fsm.cli", *command, cwd=folder, stderr=subprocess.PIPE
        )
        try:
            assert b"Working for bot:agent" in await process.stderr.readline()
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.communicate()


@pytest.fixture
def cluster(postgres_url, temporal):
    return Cluster(postgres_url, temporal)


def workflow_of(host, id, **which):
    return host._dispatcher.client.get_workflow_handle(host._dispatcher.workflow_id(id), **which)


async def resumptions(host, id):
    journal = await host.store.read(id)
    assert_sound(journal)
    return sum(isinstance(event, events.TurnResumed) for event in journal)


async def test_conversations_under_any_id_run_in_order_on_workers_and_temporal_sees_none_of_their_text(cluster):
    ids = ["a", "A", " a\n", "a/b", "sweeper", "🙂" * 511 + "1", "🙂" * 511 + "2"]
    agent = agent_for(echo, repeat=True)

    async def talk(machine):
        return texts([await ticket for ticket in [await machine.submit(f"secret {n}") for n in range(4)]])

    async with cluster.both(agent) as host, cluster.worker(agent):
        replies = await asyncio.gather(*[talk(await host.open(id)) for id in ids])
        assert replies == [[f"re: secret {n}" for n in range(4)]] * len(ids)
        assert [await resumptions(host, id) for id in ids] == [0] * len(ids)
        history = await workflow_of(host, "a").fetch_history()
    assert len(agent.model.requests) == 4 * len(ids)
    assert sum(event.HasField("activity_task_scheduled_event_attributes") for event in history.events) >= 4
    assert not any(b"secret" in event.SerializeToString() for event in history.events)


async def test_a_client_streams_steers_and_cancels(cluster):
    speaking, working = Gate(), Gate()
    script = [["Once upon", speaking, " a time"], call("work"), echo, Gate()]
    agent = agent_for(*script, tools=[tool(working.__call__, name="work")])
    async with cluster.both(agent) as host:
        machine, said = await host.open("c"), ""
        async with machine.stream("story") as stream:
            async for event in stream:
                said += event.text if isinstance(event, events.TextDelta) else ""
                if said == "Once upon":
                    speaking.open()
        assert said == stream.reply.text == "Once upon a time"

        first = await machine.submit("go")
        await working.reached.wait()
        steer = await machine.submit("left", when_busy="steer")
        working.open()
        assert texts([await first, await steer]) == ["re: left"] * 2

        stuck = await machine.submit("hang")
        await script[-1].reached.wait()
        assert await host.cancel("c", "Enough.")
        with pytest.raises(TurnCancelledError, match="Enough"):
            await stuck
        assert await resumptions(host, "c") == 0


async def test_the_response_callback_runs_in_the_client_before_the_sender_goes_on(cluster):
    heard = []

    async def callback(reply):
        await asyncio.sleep(0.05)
        heard.append(reply.text)
        raise RuntimeError("only logged")

    async with cluster.both(agent_for(echo, repeat=True)) as host:
        machine = await host.open("c")
        machine.set_response_callback(callback)
        await machine.submit("one")
        await machine.process_message("two")
        assert heard == ["re: one", "re: two"]
        await machine.submit("three")
        await machine.wait_until_idle()
        assert heard[2:] == ["re: three"]


async def test_what_cannot_travel_is_refused_and_closing_leaves_or_cancels_what_was_sent(cluster):
    agent = agent_for(echo, repeat=True)
    async with cluster.client(agent) as host:
        machine = await host.open("c")
        with pytest.raises(errors.InputError, match="Give them to the Agent"):
            await machine.submit("hi", hooks=Hooks(turn_start=print))
        with pytest.raises(errors.ConfigurationError, match="Change it there"):
            machine.agent = agent
        assert await host.store.list() == []
        await machine.submit("withdrawn")
        await machine.aclose(cancel=True)
        await (await host.open("c")).submit("left")
    async with cluster.both(agent) as host:
        await (machine := await host.open("c")).wait_until_idle()
        assert texts(machine.history) == ["left", "re: left"]


async def test_a_pause_in_a_called_agent_holds_no_workflow_and_goes_on_under_another_worker(cluster, monkeypatch):
    monkeypatch.setattr(workflows, "_LINGER", 0.1)
    ran = []
    pay = tool(lambda: ran.append(1), name="pay", needs_approval=True)
    agent = agent_for(
        call("clerk", task="pay"), echo, tools=[agent_for(call("pay"), "Paid.", tools=[pay]).as_tool("clerk", "Pays.")]
    )
    async with cluster.client(agent) as host:
        machine = await host.open("c")
        async with cluster.worker(agent):
            (approval,) = (await machine.process_message("go")).pending_approvals
            await workflow_of(host, "c").result()
        async with cluster.worker(agent):
            assert ((await machine.approve(approval.id)).text, ran) == ("re: Paid.", [1])
        for info in await host.store.list():
            assert_sound(await host.store.read(info.id))


async def test_agents_with_different_names_share_a_store_and_a_renamed_one_finds_its_work(cluster, monkeypatch):
    monkeypatch.setattr(worker, "SWEEP_SECONDS", 0.3)
    public, staff = (agent_for(name, repeat=True, name=name) for name in ("public", "staff"))
    async with cluster.client(public) as visitors, cluster.both(staff) as office:
        waiting = await (await visitors.open("visitor")).submit("What are the salaries?")
        assert (await (await office.open("clerk")).process_message("Hi")).text == "staff"
        assert await office.recover() == []
        with pytest.raises(errors.WrongAgentError):
            await (await office.open("visitor")).submit("Hi")
        with pytest.raises(errors.ConfigurationError, match="name"):
            office.agent = public
        async with cluster.worker(public.replace(name="front desk", former_names=["public"])):
            assert (await waiting).text == "public"
    assert len(staff.model.requests) == 1


def timed(after):
    moves = [Transition("wait", "Open", "Waiting", by="app"), Transition("expire", "Waiting", "Late", after=after)]
    return Workflow([State("Open"), State("Waiting"), State("Late", final=True)], moves)


async def test_a_deadline_is_a_temporal_timer_and_needs_no_client(cluster, monkeypatch):
    monkeypatch.setattr(polls, "_LULL", 1000)  # Or a spare dispatch might come before the timer.
    agent = agent_for(workflow=timed(1.5))
    async with cluster.worker(agent):
        async with cluster.client(agent) as host:
            assert (await (await host.open("c")).fire("wait")).workflow_state == "Waiting"
        async with cluster.client(agent) as host:
            machine = await host.open("c")
            await until(lambda: machine.workflow_state == "Late")
            history = await workflow_of(host, "c").fetch_history()
    assert any(event.HasField("timer_fired_event_attributes") for event in history.events)


async def test_branches_outlive_their_worker_and_a_paused_ones_deadline_fires(cluster):
    helper, paid = Worker(held="c"), []
    agent = fan(
        Branch(helper.agent, each=topics, into="found"), Branch(payer(paid, seconds=1.5), into="one"), concurrency=1
    )
    async with cluster.client(agent) as host:
        machine = await host.open("c")
        async with cluster.worker(agent):
            ticket = await machine.submit("Go.")
            await helper.reached()
        helper.gates.clear()
        async with cluster.worker(agent):
            assert (await ticket).pending_approvals
            await until(lambda: machine.workflow_state == "Done")
    assert (machine.workflow_data.found, machine.workflow_data.one) == (["A", "B", "C", "D"], "Too late.")
    assert helper.asked == {"a": 1, "b": 1, "c": 2, "d": 1} and not paid


async def test_a_deadline_cancels_branches_that_are_running(cluster):
    async with cluster.both(fan(Branch(Worker(held="a").agent, each=topics), after=0.5)) as host:
        assert (await (await host.open("c")).process_message("Go.")).text == "Left."


async def test_the_deadlines_of_a_state_and_of_its_parent_fire_in_order(cluster):
    states = [State("Session", states=[State("A"), State("B")]), State("Late", final=True)]
    moves = [Transition("nudge", "A", "B", after=0.5), Transition("expire", "Session", "Late", after=1.5)]
    async with cluster.both(agent_for(workflow=Workflow(states, moves))) as host:
        machine = await host.open("c")
        await machine.start()
        await until(lambda: machine.workflow_state == "Late")
    assert [move.trigger for move in machine.state_history if move.chart == "workflow"] == ["nudge", "expire"]


async def test_a_deadline_that_passes_during_a_turn_is_queued_in_it_and_a_distant_one_waits(cluster):
    gate = Gate()
    agent = agent_for(call("work"), "ok", tools=[tool(gate.__call__, name="work")], workflow=timed(1.5))
    async with cluster.both(agent) as host:
        machine = await host.open("c")
        await machine.fire("wait")
        ticket = await machine.submit("go")
        await gate.reached.wait()
        await until(lambda: machine.history and machine.queue_size == 1)
        gate.open()
        assert (await ticket).workflow_state == "Late"
    async with cluster.both(agent_for(echo, workflow=timed(10**11))) as host:
        machine = await host.open("distant")
        await machine.fire("wait")
        async for event in workflow_of(host, "distant").fetch_history_events(wait_new_event=True):
            if event.HasField("timer_started_event_attributes"):
                break
        assert (await machine.process_message("hi")).text == "re: hi"


async def test_a_client_edits_a_conversation_that_workers_run(cluster):
    async with cluster.both(agent_for(echo, repeat=True)) as host:
        machine = await host.open("c")
        await machine.process_message("hi", message_id="1")
        await machine.rewind("1")
        await machine.add_message("hello")
        await machine.regenerate()
        assert texts(machine.history) == ["hello", "re: hello"]


@pytest.mark.parametrize("found_by", ["the sweeper", "sending again", "recover"])
async def test_a_message_whose_client_died_before_telling_temporal_still_runs(cluster, monkeypatch, found_by):
    async def die(*_):
        raise ConnectionError

    agent = agent_for(echo)
    async with cluster.client(agent) as host:
        with monkeypatch.context() as patch, pytest.raises(ConnectionError):
            patch.setattr(dispatch.TemporalDispatcher, "dispatch", die)
            await (await host.open("c")).submit("hi", message_id="1")
    monkeypatch.setattr(worker, "SWEEP_SECONDS", 0.3 if found_by == "the sweeper" else 1000)
    async with cluster.both(agent) as host:
        machine = await host.open("c")
        if found_by == "sending again":
            await machine.submit("hi", message_id="1")
        elif found_by == "recover":
            assert await host.recover() == ["c"]
        await until(lambda: texts(machine.history) == ["hi", "re: hi"])


async def test_a_message_stored_while_temporal_is_down_runs_though_temporal_forgot_all(postgres_url, monkeypatch):
    monkeypatch.setattr(worker, "SWEEP_SECONDS", 0.5)
    with services.Temporal() as server:
        async with Cluster(postgres_url, server.address).both(agent_for(echo)) as host:
            machine = await host.open("c")
            await asyncio.to_thread(server.stop)
            with pytest.raises(errors.StoreError, match=r"once Temporal is back.*message_id='\w+'"):
                await machine.submit("hi")
            await asyncio.to_thread(server.start)
            async with asyncio.timeout(120):
                await machine.wait_until_idle()
            assert texts(machine.history) == ["hi", "re: hi"]


async def test_a_long_conversation_continues_as_new(cluster):
    async with cluster.both(agent_for(echo, repeat=True)) as host:
        machine = await host.open("c")
        await machine.submit("first")
        run = (await workflow_of(host, "c").describe()).run_id
        tickets = [await machine.submit(str(n)) for n in range(30)]
        assert texts([await ticket for ticket in tickets]) == [f"re: {n}" for n in range(30)]
        assert (await workflow_of(host, "c", run_id=run).describe()).status is WorkflowExecutionStatus.CONTINUED_AS_NEW


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_stopping_worker_finishes_its_turn_or_hands_it_on_and_takes_no_more(cluster, in_time):
    gate = Gate()
    async with cluster.client(agent_for()) as host:
        machine = await host.open("c")
        async with cluster.worker(agent_for([gate, "old"]), grace=20 if in_time else 0.1):
            tickets = [await machine.submit(text) for text in ("one", "two")]
            await gate.reached.wait()
            if in_time:
                asyncio.get_running_loop().call_later(0.5, gate.open)
        async with cluster.worker(agent_for("new", repeat=True)):
            assert texts([await ticket for ticket in tickets]) == ["old" if in_time else "new", "new"]
        assert await resumptions(host, "c") == (not in_time)


async def test_a_database_restart_costs_no_turn_its_owner(own_postgres, temporal, monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE", 0.3)
    monkeypatch.setattr(heartbeats, "SLACK", timedelta(seconds=2))
    gate = Gate()
    agent = agent_for(call("pay"), echo, repeat=True, tools=[tool(gate.__call__, name="pay")])
    async with Cluster(own_postgres.url(), temporal).both(agent) as host:
        running = await (await host.open("running")).submit("go")
        await gate.reached.wait()
        await asyncio.to_thread(own_postgres.stop)
        gate.open()
        await host._dispatcher.dispatch("starting")
        await asyncio.to_thread(own_postgres.restart, 4)
        assert (await running).text == "re: null"
        assert (await (await host.open("starting")).process_message("hi")).text == "re: hi"
        assert [await resumptions(host, id) for id in ("running", "starting")] == [0, 0]


async def test_an_attempt_that_temporal_has_given_up_on_takes_nothing(cluster, monkeypatch):
    """It sleeps from before it reads the journal until the next attempt, on another worker, is inside a tool."""
    attempts, gate = [], Gate()

    async def swallow(self, id, may_take):
        attempts.append(may_take)
        raise errors.StoreError("frozen")

    agent = agent_for(call("pay"), "Paid.", tools=[tool(gate.__call__, name="pay")])
    async with cluster.client(agent) as host:
        with monkeypatch.context() as patch:
            patch.setattr(AgentHost, "run_turn", swallow)
            async with cluster.worker(agent):
                ticket = await (await host.open("c")).submit("go")
                await until(lambda: attempts)
        async with cluster.worker(agent):
            await gate.reached.wait()
            async with cluster.worker(agent_for("stolen")) as stale:
                await stale._host.run_turn("c", attempts[0])
            gate.open()
            assert (await ticket).text == "Paid."
        assert await resumptions(host, "c") == 0


BOT = """
import asyncio, os
from agent_fsm import Agent
from agent_fsm.testing import ScriptedModel, call

async def pay():
    with open("payments", "a") as file:
        print(os.getpid(), file=file)
    await asyncio.sleep(2)
    return "paid"

def decide(request):
    last = request.messages[-1]
    if last.role == "tool":
        return f"{os.getpid()}: {last.text}"
    return call("clerk", task="pay") if last.text == "clerk" else call("pay")

clerk = Agent(ScriptedModel([decide], repeat=True), tools=[pay])
agent = clerk.replace(tools=[pay, clerk.as_tool("clerk", "Pays.")])
"""


@pytest.mark.parametrize(
    ("blow", "task"), [(signal.SIGKILL, "pay"), (signal.SIGSTOP, "clerk"), (signal.SIGTERM, "pay")], ids=str
)
async def test_a_worker_process_that_is_killed_frozen_or_stopped_pays_once(cluster, tmp_path, blow, task):
    (tmp_path / "bot.py").write_text(BOT)
    payments = tmp_path / "payments"
    async with cluster.client(agent_for()) as host, cluster.process(tmp_path) as first:
        machine = await host.open("c")
        ticket = await machine.submit(task)
        await until(lambda: payments.exists() and payments.read_text())
        first.send_signal(blow)
        async with cluster.process(tmp_path) as second:
            reply = await ticket
            if blow == signal.SIGSTOP:
                first.send_signal(signal.SIGCONT)
                await first.stderr.readuntil(b"turn_taken_over")
                first.terminate()
            assert await first.wait() == (-blow if blow == signal.SIGKILL else 0)
        if blow == signal.SIGTERM:
            assert reply.text == f"{first.pid}: paid"
        else:
            assert reply.text.startswith(f"{second.pid}: ") and "Outcome unknown" in reply.text
        assert payments.read_text().split() == [str(first.pid)]
        for info in await host.store.list():
            assert await resumptions(host, info.id) == (blow != signal.SIGTERM)


async def test_a_wrong_store_address_or_namespace_is_named(cluster):
    agent = agent_for()
    with pytest.raises(errors.ConfigurationError, match="PostgresStore"):
        TemporalHost(agent, store=MemoryStore(), temporal=cluster.address)
    absent = Cluster(cluster.url, f"127.0.0.1:{services.free_port()}")
    misplaced = Cluster(cluster.url, await Client.connect(cluster.address, namespace="nowhere"))
    for start, cause in [
        (absent.client(agent), "can't be reached at"),
        (absent.worker(agent), "can't be reached at"),
        (misplaced.worker(agent), "no namespace 'nowhere'"),
        (misplaced.client(agent), "no namespace 'nowhere'"),
    ]:
        with pytest.raises(errors.ConfigurationError, match=cause):
            await start.__aenter__()


async def test_the_docs_move_conversations_from_sqlite_with_their_deadlines_and_unfinished_work(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AGENT_FSM_STORE", cluster.url)
    monkeypatch.setattr(worker, "SWEEP_SECONDS", 0.3)
    gate = Gate()
    old = AgentHost(agent_for(gate, workflow=timed(2)), store=SQLiteStore("chats.db"))
    await (await old.open("unfinished")).submit("go")
    await gate.reached.wait()
    await (await old.open("timed")).fire("wait")
    await old.aclose(grace=0)

    page = (ROOT / "docs/scaling.md").read_text(encoding="utf-8").replace("temporal.internal:7233", cluster.address)
    client, move = re.findall(r'^```python title="needs servers"\n(.*?)^```', page, re.MULTILINE | re.DOTALL)
    names = {"agent": agent_for(echo, repeat=True, workflow=timed(2))}

    async def run(block):
        await eval(compile(block, "scaling.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)

    for _ in range(2):
        await run(move)
    async with cluster.both(names["agent"]) as host:
        await run(client)
        assert names["reply"].text == "re: Hello!"
        unfinished, waiting = await host.open("unfinished"), await host.open("timed")
        await until(lambda: texts(unfinished.history) == ["go", "re: go"] and waiting.workflow_state == "Late")
