"""Cancels, closes and crashes at the moments where they are easiest to get wrong."""

import asyncio
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from agent_fsm import (
    AgentHost,
    Cancel,
    Hooks,
    LimitError,
    MemoryStore,
    SQLiteStore,
    State,
    TextDelta,
    TurnCancelledError,
    Workflow,
    errors,
    events,
    only_after,
    tool,
)
from agent_fsm.runtime import subscriptions
from agent_fsm.testing import call, fault_sweep
from agent_fsm.turn import interrupts
from tests.support import Gate, agent_for, assert_sound, echo, journal, machine_for, requests, texts, until


async def test_callers_that_are_cancelled_together_each_cancel_their_message():
    machine = machine_for(Gate())
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05):
            await asyncio.gather(*(machine.process_message(text) for text in "abc"))
    await machine.wait_until_idle()
    assert [event.status for event in await journal(machine, events.TurnEnded)] == ["cancelled"] * 3


@pytest.mark.parametrize("timeout", [None, 0.02])
@pytest.mark.parametrize("concurrency", [1, 2])
async def test_an_async_tool_gets_to_clean_up(timeout, concurrency):
    gate, cleaned = Gate(), []

    @tool(timeout=timeout)
    async def transact():
        try:
            await gate()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(1)

    machine = machine_for([call("transact")] * concurrency, "ok", tools=[transact], tool_concurrency=concurrency)
    await machine.submit("go")
    await gate.reached.wait()
    await (machine.wait_until_idle() if timeout else machine.cancel())
    assert len(cleaned) == concurrency


async def test_a_tool_that_goes_on_after_a_cancel_is_cancelled_again(monkeypatch):
    monkeypatch.setattr(interrupts, "CLEANUP_SECONDS", 0.01)
    gate = Gate()

    async def stubborn():
        with suppress(asyncio.CancelledError):
            await gate()
        await gate()

    machine = machine_for(call("stubborn"), tools=[stubborn])
    await machine.submit("go")
    await gate.reached.wait()
    assert await machine.cancel() and machine.history[-1].text.startswith("Outcome unknown")


async def test_a_tool_object_is_never_taken_for_an_agent_whatever_its_attributes():
    gate = Gate()

    class Memory:
        tools = agent = function = 7

        def recall(self, query):
            raise AssertionError

        async def __call__(self, query: str):
            await gate()

    workflow = Workflow([State("A", tools=[tool(Memory(), name="memory")])], rules=[only_after("memory", "A")])
    machine = machine_for(call("memory", query="x"), "Next.", workflow=workflow)
    await machine.submit("Hi")
    await gate.reached.wait()
    assert await machine.cancel() and (await machine.process_message("And now?")).text == "Next."


async def test_a_stopped_host_starts_nothing_more_even_if_a_tool_swallows_the_stop():
    gate, ran = Gate(), []

    async def stubborn():
        ran.append(1)
        with suppress(asyncio.CancelledError):
            await gate()

    host = AgentHost(agent_for([call("stubborn"), call("stubborn")], tools=[stubborn]))
    await (await host.open("c")).submit("go")
    await gate.reached.wait()
    await host.aclose(grace=0)
    assert ran == [1]


async def test_a_host_stops_although_its_store_is_down():
    class Down(MemoryStore):
        refused = 0

        def add(self, id, appended):
            if isinstance(appended[0], events.ToolFinished):
                self.refused += 1
                raise errors.StoreError("Down.")
            super().add(id, appended)

    agent = agent_for([call("noop")] * 2, tools=[tool(lambda: 0, name="noop")], tool_concurrency=2)
    host, before = AgentHost(agent, store=Down()), asyncio.all_tasks()
    await (await host.open("c")).submit("go")
    await until(lambda: host.store.refused > 2)
    await host.aclose(grace=0)
    assert asyncio.all_tasks() == before


async def test_a_callback_that_hangs_holds_up_neither_a_timeout_nor_a_cancelling_close():
    machine = machine_for("ok")
    machine.set_response_callback(Gate())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(machine.process_message("go"), 0.05)
    await machine.aclose(cancel=True)
    assert machine.current_state == "Closed"


async def test_a_lone_machine_whose_close_is_interrupted_cancels_what_is_left():
    machine = machine_for(call("wait"), tools=[tool(Gate().__call__, name="wait")])
    await machine.submit("go")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(machine.aclose(), 0.05)
    assert machine.current_state == "Closed"
    assert_sound(await journal(machine))


async def test_a_hosted_machine_whose_close_is_interrupted_leaves_its_turn_to_other_hosts(store):
    async with AgentHost(agent_for(Gate()), store=store) as one, AgentHost(agent_for("ok"), store=store) as other:
        await (machine := await one.open("c")).submit("go")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(machine.aclose(), 0.2)
        assert await other.recover() == ["c"]


async def test_no_crash_lets_a_call_run_that_a_hook_stopped():
    def make(model):
        paid = []
        hooks = Hooks(after_model=lambda _, message: Cancel("No.") if message.tool_calls else None)
        return agent_for(tools=[tool(lambda: paid.append(1), name="pay")], hooks=hooks, deps=paid).replace(model=model)

    async def send(machine):
        with suppress(TurnCancelledError):
            await machine.process_message("Pay", message_id="1")

    assert await fault_sweep(make, [send], {"Pay": [call("pay")]}, lambda machine: machine.agent.deps == []) > 1


async def test_places_bound_what_tools_submit_and_never_deadlock_an_agent_that_is_resumed():
    running, most = [], []

    async def answer(request):
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.002)
        running.pop()
        return call("spread") if request.messages[-1].text == "spread" else "ok"

    async def spread():
        for id in "abcdef":
            await (await host.open(id)).submit("go")
        await until(lambda: len(most) == 7 and not running)

    async with AgentHost(agent_for(answer, repeat=True, tools=[spread]), max_turns=2) as host:
        await (await host.open("first")).process_message("spread")
    assert max(most) == 1  # The tool that submits them holds the other place.
    clerk = agent_for(call("pay"), "Paid.", tools=[tool(lambda: 0, name="pay", needs_approval=True)])
    async with AgentHost(agent_for(call("c", task="x"), echo, tools=[clerk.as_tool("c", "")]), max_turns=1) as host:
        machine = await host.open("c")
        assert (
            await machine.approve((await machine.process_message("go")).pending_approvals[0].id)
        ).text == "re: Paid."


async def steered(text, options, **settings):
    gate = Gate()
    machine = machine_for([gate, call("missing")], echo, repeat=True, **settings)
    first = await machine.submit("first", metadata={"role": "admin"})
    await gate.reached.wait()
    second = await machine.submit(text, when_busy="steer", **{"metadata": {"role": "admin"}, **options})
    gate.open()
    return machine, *await asyncio.gather(first, second, return_exceptions=True)


async def test_a_steering_message_meets_the_hooks_and_never_borrows_another_senders_metadata():
    hooks = Hooks(turn_start=lambda _, text: Cancel("No.") if text == "bad" else None)
    machine, first, second = await steered("bad", {}, hooks=hooks)
    assert first.status == "answered" and isinstance(second, TurnCancelledError) and "bad" not in texts(machine.history)
    machine, first, second = await steered("guest", {"metadata": {"role": "guest"}})
    assert "guest" not in texts(first.messages) and second.text == "re: guest"


async def test_a_steering_message_outlives_a_turn_that_has_no_step_left():
    _, first, second = await steered("steer", {}, max_steps=1)
    assert isinstance(first, LimitError) and second.text == "re: steer"


async def test_an_interrupt_cancels_a_message_that_has_yet_to_start():
    machine = machine_for(echo)
    await machine.submit("pay 500")
    await machine.process_message("no, stop", when_busy="interrupt")
    await machine.wait_until_idle()
    assert texts(machine.history) == ["no, stop", "re: no, stop"]
    assert_sound(await journal(machine))


async def test_a_message_that_was_stopped_or_refused_does_not_spoil_the_next():
    hooks = Hooks(turn_start=lambda _, text: Cancel("No.") if text == "password" else None)
    machine = machine_for(errors.ContentFilterError("no"), "ok", hooks=hooks)
    for text in ("password", "filtered"):
        with pytest.raises(errors.AgentError):
            await machine.process_message(text)
    await machine.process_message("next")
    assert texts(requests(machine)[-1].messages) == ["next"] and len(machine.history) == 4


@pytest.mark.parametrize("how", ["lagging", "sent again"])
async def test_a_stream_that_misses_the_start_of_a_reply_still_gets_all_of_it(how, monkeypatch):
    monkeypatch.setattr(subscriptions, "_BUFFERED", 2)
    gate = Gate()
    machine, deltas = machine_for(["Do NOT", gate, " pay."]), []
    if how == "sent again":
        await machine.submit("go", message_id="1")
        await gate.reached.wait()
    async with machine.stream("go", message_id="1") as stream:
        await gate.reached.wait()
        asyncio.get_running_loop().call_later(0.02, gate.open)
        deltas = [event.text async for event in stream if isinstance(event, TextDelta)]
    assert "".join(deltas) == "Do NOT pay."


async def test_a_stream_goes_on_if_its_reader_approves():
    machine, deltas = (machine_for(call("pay"), "Paid.", tools=[tool(lambda: 0, name="pay", needs_approval=True)]), [])
    async with machine.stream("go") as stream:
        async for event in stream:
            if isinstance(event, events.ApprovalRequested):
                await machine.approve(event.approval.id)
            deltas += [event.text] if isinstance(event, TextDelta) else []
    assert "".join(deltas) == stream.reply.text == "Paid."


async def test_a_deletion_costs_a_hosts_subscriber_only_that_conversation(store, monkeypatch):
    monkeypatch.setattr(subscriptions, "_BUFFERED", 1)
    async with AgentHost(agent_for(echo, repeat=True), store=store) as host:
        updates = host.subscribe()
        for id in "ab":
            await (await host.open(id)).process_message(id)
        await host.archive.delete("a")
    assert [update.reply.text async for update in updates if update.reply] == ["re: b"]


async def test_deleting_says_so_if_a_reader_keeps_the_text_in_the_log(tmp_path):
    async with AgentHost(agent_for("ok", repeat=True), store=SQLiteStore(tmp_path / "db")) as host:
        await (await host.open("c")).process_message("secret")
        with closing(sqlite3.connect(tmp_path / "db")) as reader:
            reader.executescript("BEGIN; SELECT * FROM appends")
            deleting = asyncio.create_task(host.archive.delete("c"))
            await (await host.open("other")).process_message("not held up")
            assert not deleting.done()
            with pytest.raises(errors.StoreError, match="is deleted, but"):
                await deleting


def test_threads_may_ask_one_machine():
    machine = machine_for(echo, repeat=True)
    with ThreadPoolExecutor(4) as pool:
        assert texts(pool.map(machine.ask, "abcdefgh")) == [f"re: {text}" for text in "abcdefgh"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_store_works_in_a_forked_child(tmp_path):
    store = SQLiteStore(tmp_path / "db")
    asyncio.run(store.list())
    if (child := os.fork()) == 0:
        try:
            os._exit(len(asyncio.run(asyncio.wait_for(store.list(), 10))))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    asyncio.run(store.aclose())


async def test_a_tool_that_exits_is_only_a_failed_tool():
    async def leave():
        sys.exit(2)

    machine = machine_for([call("leave"), call("quit")], "ok", tools=[leave, tool(lambda: sys.exit(2), name="quit")])
    assert [result.is_error for result in (await machine.process_message("go")).tool_results] == [True, True]
