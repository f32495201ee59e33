"""Every reply reaches its callback: at least once, in order, whatever becomes of the host."""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel

from agent_fsm import (
    AgentHost,
    Archive,
    MemoryStore,
    ModelError,
    PostgresStore,
    Query,
    SQLiteStore,
    State,
    Transition,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.core.deliveries import DELIVERY_EVENTS
from agent_fsm.runtime import courier
from agent_fsm.testing import FakeClock, call
from tests.support import FailingStore, Gate, agent_for, assert_sound, echo, texts, until

PAY = tool(lambda: "paid", name="pay", needs_approval=True)


@pytest.fixture(autouse=True)
def look_often(monkeypatch):
    monkeypatch.setattr(courier, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(courier, "_LOOK_SOON", 0.01)


class Inbox:
    """A callback that raises for the conversations in `down`."""

    def __init__(self, *down):
        self.down, self.refused, self.heard = set(down), 0, []

    async def receive(self, id, reply):
        if id in self.down:
            self.refused += 1
            raise ConnectionError("a secret")
        self.heard.append((id, reply.text or reply.status))


def host_on(store, inbox=None, agent=None, **settings):
    on_reply = inbox.receive if isinstance(inbox, Inbox) else inbox
    return AgentHost(agent or agent_for(echo, repeat=True), store=store, on_reply=on_reply, **settings)


async def say(host, id, *messages):
    for text in messages:
        await (await host.open(id)).process_message(text)


async def owing(store):
    return [info.id for info in await store.list(Query(owing=True))]


async def stored(store, kind, id="c"):
    return [event for event in await store.read(id) if isinstance(event, kind)]


async def leave_owed(store, *messages):
    async with host_on(store, Inbox("c")) as host:
        await say(host, "c", *messages)


@asynccontextmanager
async def victim(*arguments):
    command = [sys.executable, "-m", "tests.delivery_victim", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_the_callback_hears_of_answers_failures_pauses_and_cancels_and_not_of_children(store):
    child = agent_for("From the child.").as_tool("child", "Helps.")
    agent = agent_for(call("child", task="Go."), "One.", ModelError("no"), call("pay"), "Paid.", tools=[PAY, child])
    inbox = Inbox()
    async with host_on(store, inbox, agent) as host:
        machine = await host.open("c")
        for text in "abc":
            await machine.submit(text)
        await until(lambda: ("c", "paused") in inbox.heard)
        await (await machine.submit("withdrawn")).cancel()
        await machine.submit("joins", when_busy="steer")
        await machine.approve(machine.pending_approvals[0].id)
    assert inbox.heard == [("c", each) for each in ("One.", "failed", "paused", "cancelled", "Paid.")]
    assert await owing(store) == []
    assert_sound(await store.read("c"))


async def test_no_callback_stores_nothing_and_a_new_one_gets_no_old_answers():
    store, inbox = MemoryStore(), Inbox()
    async with host_on(store) as host:
        await say(host, "c", "old")
    assert await stored(store, tuple(DELIVERY_EVENTS)) == []
    async with host_on(store, inbox) as host:
        assert await host.recover() == []
        await say(host, "c", "new")
    assert inbox.heard == [("c", "re: new")]


async def test_a_callback_that_raises_is_retried_in_order_and_holds_up_nothing_else(caplog):
    store, inbox, clock = MemoryStore(), Inbox("c"), FakeClock()
    async with host_on(store, inbox, clock=clock, max_idle=0) as host:
        await say(host, "c", "1", "2")
        await say(host, "other", "3")
        await until(lambda: inbox.heard)
        for seconds, refused in [(0.25, 2), (0.25, 2), (0.25, 3)]:
            await clock.advance(seconds)
            await say(host, "other", "4")
            assert inbox.refused == refused
        assert "c" in await owing(store) and "ConnectionError" in caplog.text
        inbox.down.clear()
        await clock.advance(1)
        await until(lambda: ("c", "re: 2") in inbox.heard)
    assert [text for id, text in inbox.heard if id == "c"] == ["re: 1", "re: 2"]
    (failed,) = await stored(store, events.DeliveryFailed)
    assert failed.error.message == "on_reply raised ConnectionError."


async def test_a_sync_callback_that_hangs_blocks_nobody_and_is_called_again(monkeypatch):
    monkeypatch.setattr(courier, "CALL_SECONDS", 0.05)
    release, calls = threading.Event(), []

    def on_reply(id, reply):
        calls.append(id)
        if calls == ["c"]:
            release.wait(20)

    async with host_on(MemoryStore(), on_reply) as host:
        await say(host, "c", "1")
        await until(lambda: calls)
        await say(host, "other", "2")
        await until(lambda: calls.count("c") > 1 and "other" in calls)
        release.set()


async def test_closes_that_cut_the_callback_off_leave_the_reply_owed_however_many_there_are(store):
    await leave_owed(store, "1", "2")
    for _ in range(5):
        gate = Gate()
        host = host_on(store, lambda id, reply, gate=gate: gate())
        await host.open("other")
        await gate.reached.wait()
        await host.aclose(grace=0)
    inbox = Inbox()
    async with host_on(store, inbox) as host:
        assert await host.recover() == ["c"]
        assert inbox.heard == [("c", "re: 1"), ("c", "re: 2")]


async def test_a_failed_write_is_repeated_and_the_callback_is_not():
    store, inbox, clock = FailingStore(), Inbox(), FakeClock()
    store.kind, store.times = events.DeliveryEnded, 1
    async with host_on(store, inbox, clock=clock) as host:
        await say(host, "c", "1")
        await until(lambda: not store.times)
    assert (inbox.heard, await owing(store)) == ([("c", "re: 1")], [])


async def test_of_two_hosts_one_delivers_and_the_other_takes_over_when_it_is_gone():
    store, first, second = MemoryStore(), Inbox("c"), Inbox()
    async with host_on(store, second) as other:
        async with host_on(store, first) as one:
            await say(one, "c", "1")
            await say(other, "c", "2")
            assert await other.recover() in ([], ["c"]) and second.heard == []
        await until(lambda: len(second.heard) == 2)
    assert second.heard == [("c", "re: 1"), ("c", "re: 2")]


async def test_a_host_with_no_callback_leaves_answers_to_one_that_has_even_those_to_a_deadline(store):
    inbox, clock = Inbox(), FakeClock()
    states = [State("Open"), State("Late", run=lambda _: "Too late.", final=True)]
    agent = agent_for(echo, repeat=True, workflow=Workflow(states, [Transition("expire", "Open", "Late", after=60)]))
    async with host_on(store, inbox, agent, clock=clock) as host:
        await say(host, "c", "1")
    async with host_on(store, None, agent, clock=clock) as host:
        await say(host, "c", "2")
        machine = await host.open("c")
        await clock.advance(60)
        await until(lambda: machine.workflow_state == "Late")
    async with host_on(store, inbox, agent.replace(name="another")) as host:
        assert await host.recover() == []
    async with host_on(store, inbox, agent, clock=clock):
        await until(lambda: len(inbox.heard) == 3)
    assert [text for _, text in inbox.heard] == ["re: 1", "re: 2", "Too late."]


async def test_a_pause_that_is_over_is_not_delivered():
    store, inbox = MemoryStore(), Inbox("c")
    async with host_on(store, inbox, agent_for(call("pay"), call("pay"), tools=[PAY]), clock=FakeClock()) as host:
        machine = await host.open("c")
        await machine.process_message("pay twice")
        await machine.approve(machine.pending_approvals[0].id)
        inbox.down.clear()
    assert inbox.heard == [("c", "paused")]


async def test_prune_keeps_what_is_owed_and_only_a_resumed_copy_owes_it(store):
    await leave_owed(store, "1")
    archive, inbox = Archive(store), Inbox()
    await archive.fork("c", "plain")
    await archive.fork("c", "resumed", resume=True)
    assert await owing(store) == ["c", "resumed"]
    await archive.drop_deliveries("c")
    async with host_on(store) as host:
        await say(host, "c", "2")
        await say(host, "plain", "2")
    assert await archive.prune(timedelta(0)) == 2
    async with host_on(store, inbox) as host:
        await host.recover()
    assert inbox.heard == [("resumed", "re: 1")]


async def test_what_a_deleted_conversation_owed_is_not_delivered():
    inbox = Inbox("c")
    async with host_on(MemoryStore(), inbox, clock=FakeClock()) as host:
        await say(host, "c", "1")
        await until(lambda: inbox.refused)
        await host.archive.delete("c")
        inbox.down.clear()
        await say(host, "c", "2")
    assert inbox.heard == [("c", "re: 2")]


async def test_the_callback_may_use_and_close_its_own_machine_but_not_close_its_host():
    heard = []

    async def on_reply(id, reply):
        heard.append(reply.text)
        if reply.text == "re: 1":
            await say(host, id, "2")
            await (await host.open(id)).aclose()
            with pytest.raises(errors.DeadlockError):
                await host.aclose()

    async with host_on(MemoryStore(), on_reply) as host:
        await say(host, "c", "1")
        await until(lambda: len(heard) == 2)
    assert heard == ["re: 1", "re: 2"]


@pytest.mark.parametrize("wrong", ["send", lambda reply: None])
def test_a_callback_of_the_wrong_shape_is_refused(wrong):
    with pytest.raises(errors.ConfigurationError, match="conversation_id, reply"):
        host_on(MemoryStore(), wrong)


async def test_a_machines_callback_gets_what_a_close_or_a_recovery_without_it_left(store):
    gate, heard, host = Gate(), [], host_on(store)
    (machine := await host.open("c")).set_response_callback(gate)
    await machine.submit("1")
    await machine.submit("2")
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with host_on(store) as host:
        await host.recover()
        (await host.open("c")).set_response_callback(heard.append)
        await say(host, "c", "3")
    assert (texts(heard), await owing(store)) == (["re: 1", "re: 2", "re: 3"], [])


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def test_a_live_host_takes_over_from_one_that_is_killed_in_its_callback(kind, tmp_path, request):
    where = request.getfixturevalue("postgres_url") if kind == "postgres" else tmp_path / "store.db"
    store, inbox = (PostgresStore if kind == "postgres" else SQLiteStore)(where), Inbox()
    async with victim(where, "", "first", "hang", "last") as process:
        assert [await process.stdout.readline() for _ in "12"] == [b"re: first\n", b"re: hang\n"]
        async with host_on(store, inbox) as host:
            assert await host.recover() == []
            process.kill()
            await until(lambda: len(inbox.heard) == 2)
    assert inbox.heard == [("c", "re: hang"), ("c", "re: last")]


@pytest.mark.slow
async def test_a_reply_that_kills_its_process_is_given_up_and_the_next_is_delivered(tmp_path):
    path, runs = tmp_path / "store.db", []
    for messages in [("poison", "next"), (), (), ()]:
        async with victim(path, "", *messages) as process:
            runs.append((await process.stdout.read(), await process.wait()))
    assert runs == [(b"", -signal.SIGKILL)] * 3 + [(b"re: next\n", 0)]
    store = SQLiteStore(path)
    given_up, delivered = await stored(store, events.DeliveryEnded)
    await store.aclose()
    assert "died 3 times" in given_up.error.message and delivered.error is None


async def test_an_answer_that_went_into_the_data_is_delivered():
    class Data(BaseModel):
        total: int = 0

    heard = []
    states = [State("Count", output_type=int, into="total"), State("Done", final=True)]
    workflow = Workflow(states, [Transition("counted", "Count", "Done", by="auto")], data=Data)
    agent = agent_for('{"value": 3}', workflow=workflow)
    async with AgentHost(agent, on_reply=lambda _, reply: heard.append(reply.output)) as host:
        machine = await host.open("c")
        machine.set_response_callback(lambda reply: heard.append(reply.output))
        await machine.process_message("Count.")
    assert heard == [3, 3]
