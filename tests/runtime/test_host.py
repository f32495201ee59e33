import asyncio
import gc
import weakref

import pytest

from agent_fsm import (
    AgentHost,
    AgentState,
    Hooks,
    MemoryStore,
    ModelError,
    SQLiteStore,
    State,
    Transition,
    TurnCancelledError,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.runtime import delivery
from agent_fsm.testing import call
from tests.support import FailingStore, Gate, Ranked, Watched, agent_for, assert_sound, echo, texts, until


async def say(host, id, text, **options):
    return await (await host.open(id)).process_message(text, **options)


async def test_conversations_run_side_by_side_each_in_order_under_any_id(store):
    ids = ["slack:C1", "a/b", "../x", "'; DROP TABLE appends;--", "日本語", "A", "a", " a", "1", "1.0"]
    barrier = asyncio.Barrier(len(ids))

    async def together(request):
        await barrier.wait()
        return echo(request)

    async with AgentHost(agent_for(together, repeat=True), store=store) as host:
        await asyncio.gather(*(say(host, id, f"{id} {n}") for n in range(3) for id in ids))
    async with AgentHost(agent_for(), store=store) as host:
        for id in ids:
            assert texts((await host.open(id)).history[::2]) == [f"{id} {n}" for n in range(3)]


@pytest.mark.parametrize("id", ["", None, 7, "x" * 513, "a\0b", "\ud83d"])
async def test_an_id_that_cannot_be_stored_is_refused(id):
    with pytest.raises(errors.InputError, match="conversation id"):
        await AgentHost(agent_for()).open(id)


async def test_one_id_gives_one_machine_and_opening_only_reads(store):
    async with AgentHost(agent_for(), store=store, max_idle=0) as host:
        first, second = await asyncio.gather(host.open("c"), host.open("c"))
        await host.open("other")
        gc.collect()
        assert first is second is await host.open("c")
    assert await store.list() == []


async def test_idle_conversations_leave_memory_and_come_back_unless_something_would_be_lost(store):
    heard = []
    async with AgentHost(agent_for(echo, repeat=True), store=store, max_idle=2) as host:
        await say(host, "old", "one")
        old = weakref.ref(await host.open("old"))
        (await host.open("called back")).set_response_callback(heard.append)
        changes = (await host.open("watched")).subscribe_to_state_changes()
        for id in "abc":
            await say(host, id, "x")
        gc.collect()
        assert old() is None
        for id in ("old", "called back", "watched"):
            await say(host, id, "two")
        assert texts((await host.open("old")).history) == ["one", "re: one", "two", "re: two"]
        assert texts(heard) == ["re: two"] and (await anext(changes)).trigger == "enqueue"


async def test_closing_a_machine_ends_the_object_and_not_the_conversation(store):
    async with AgentHost(agent_for(echo, repeat=True), store=store) as host:
        async with await host.open("c") as machine:
            await machine.process_message("one")
        again = await host.open("c")
        assert (machine.current_state, again.current_state, len(again.history)) == ("Closed", "Ready", 2)
    assert "Closed" not in repr(await store.read("c"))


async def test_turns_are_bounded_and_conversations_take_turns():
    order, running = [], []

    async def answer(request):
        running.append(1)
        order.append((request.messages[-1].text, len(running)))
        await asyncio.sleep(0.001)
        running.pop()
        return "ok"

    async with AgentHost(agent_for(answer, repeat=True), max_turns=1) as host:
        for id in "aaaabc":
            await (await host.open(id)).submit(id)
    assert order == [(id, 1) for id in "abcaaa"]


async def test_a_conversation_that_waits_for_a_place_can_be_cancelled_and_a_tool_may_wait_for_another():
    gate = Gate()

    async def consult():
        await gate()
        return (await say(host, "expert", "help")).text

    async with AgentHost(agent_for(call("consult"), "advice", echo, tools=[consult]), max_turns=1) as host:
        first = await (await host.open("a")).submit("go")
        await gate.reached.wait()
        await (await host.open("b")).submit("go")
        await asyncio.sleep(0)  # Its task starts, and finds no place.
        assert await host.cancel("b")
        gate.open()
        assert (await first).text == "re: advice"


async def test_one_subscription_has_every_conversations_events_and_replies_however_late_it_is_read(store):
    def answer(request):
        return ModelError("no") if request.messages[-1].text == "c3 0" else echo(request)

    async with AgentHost(agent_for(answer, repeat=True), store=store, max_idle=1) as host:
        updates = host.subscribe()
        await asyncio.gather(
            *(say(host, f"c{c}", f"c{c} {n}") for c in range(20) for n in range(6)), return_exceptions=True
        )
    seen = [update async for update in updates]
    for id in (f"c{c}" for c in range(20)):
        own = [update for update in seen if update.conversation_id == id]
        assert [update.event for update in own] == await store.read(id)
        expected = [f"re: {id} {n}" if (id, n) != ("c3", 0) else "failed" for n in range(6)]
        assert [update.reply.text or update.reply.status for update in own if update.reply] == expected


async def test_a_swap_takes_effect_from_the_next_step():
    gate, ran = Gate(), []
    old, new = (tool(lambda name=name: ran.append(name), name=name) for name in ("old", "new"))
    agent = agent_for([gate, call("old")], [call("old"), call("new")], "done", tools=[old])
    async with AgentHost(agent) as host:
        ticket = await (await host.open("c")).submit("go")
        await gate.reached.wait()
        host.agent = agent.replace(tools=[new], instructions="New.")
        gate.open()
        await ticket
    assert ran == ["old", "new"] and agent.model.requests[1].instructions == "New."


async def test_redelivery_gets_the_first_outcome_and_runs_nothing(store):
    gate = Gate()
    async with AgentHost(agent_for([gate, "first"], errors.QuotaError("broke")), store=store) as host:
        twins = [asyncio.create_task(say(host, "c", "hello", message_id="1")) for _ in range(3)]
        await gate.reached.wait()
        twins[-1].cancel()
        await asyncio.wait([twins.pop()])
        gate.open()
        assert texts(await asyncio.gather(*twins)) == ["first", "first"]
        await (await host.open("c")).submit("again", message_id="2")
    async with AgentHost(agent_for(), store=store) as host:
        assert (await say(host, "c", "hello", message_id="1")).text == "first"
        with pytest.raises(errors.QuotaError, match="broke"):
            await say(host, "c", "again", message_id="2")


async def test_stopping_finishes_accepted_messages_or_leaves_them_stored_when_the_grace_runs_out(store):
    before, gate = asyncio.all_tasks(), Gate()
    host = AgentHost(
        agent_for(lambda request: gate if request.messages[-1].text == "slow" else "ok", repeat=True), store=store
    )
    quick, slow = [await (await host.open(text)).submit(text) for text in ("quick", "slow")]
    await host.aclose(grace=0.5)
    assert (await quick).text == "ok" and asyncio.all_tasks() == before
    with pytest.raises(errors.MachineClosedError):
        await slow
    with pytest.raises(errors.MachineClosedError):
        await host.open("quick")
    async with AgentHost(agent_for("at last"), store=store) as host:
        assert (await host.open("slow")).current_state is AgentState.PROCESSING
        assert await host.recover() == ["slow"]
        assert texts((await host.open("slow")).history) == ["slow", "at last"]


async def test_a_live_owner_keeps_its_turn_and_takes_other_hosts_inputs(store):
    gate, watched = Gate(), Watched(store)
    async with (
        AgentHost(agent_for(gate, echo), store=store) as owner,
        AgentHost(agent_for(echo), store=store, ownership=watched) as other,
    ):
        first = await (await owner.open("c")).submit("one")
        await gate.reached.wait()
        assert await other.recover() == []
        second = await (await other.open("c")).submit("two")
        await until(lambda: watched.refusals >= 3)
        assert other.agent.model.requests == []
        assert await other.cancel("c", "From afar.")
        with pytest.raises(TurnCancelledError, match="From afar"):
            await first
        assert (await second).text == "re: two"
    assert_sound(await store.read("c"))


async def test_messages_that_wait_for_one_host_share_one_poll_and_all_go_on_when_it_dies():
    store, asked, gate = MemoryStore(), [], Gate()
    owner, watched = AgentHost(agent_for(gate, repeat=True), store=store), Watched(store)
    may_take = watched.may_take
    watched.may_take = lambda *question: asked.append(asyncio.current_task()) or may_take(*question)
    async with AgentHost(agent_for(echo, repeat=True), store=store, ownership=watched) as other:
        for id in map(str, range(50)):
            await (await owner.open(id)).submit("one")
        await until(lambda: len(owner.agent.model.requests) == 50)
        tickets = [await (await other.open(str(id))).submit("two") for id in range(50)]
        await until(lambda: watched.refusals >= 53)
        assert len(set(asked[50:])) == 1
        await owner.aclose(grace=0)
        assert texts([await ticket for ticket in tickets]) == ["re: two"] * 50


@pytest.mark.parametrize("method", ["name", "may_take"])
async def test_a_message_is_not_stranded_by_a_lock_that_fails_at_first(method):
    store, failures = MemoryStore(), [errors.StoreError("Too many connections.")] * 2
    ownership = Watched(store)
    works = getattr(ownership, method)

    async def flaky(*arguments):
        if failures:
            raise failures.pop()
        return await works(*arguments)

    setattr(ownership, method, flaky)
    async with AgentHost(agent_for(echo), store=store, ownership=ownership) as host:
        await (machine := await host.open("c")).submit("go")
        await until(lambda: texts(machine.history) == ["go", "re: go"])


async def test_what_happened_shares_a_commit_with_what_begins_next_unless_code_runs_between():
    class Counting(MemoryStore):
        def add(self, id, appended):
            commits.append(
                " ".join(type(event).__name__ for event in appended if type(event) is not events.StateChanged)
            )
            super().add(id, appended)

    async def commits_of(agent):
        commits.clear()
        async with AgentHost(agent, store=Counting()) as host:
            await say(host, "c", "go")
        return commits[2:]

    commits, pay = [], tool(lambda: 0, name="pay")
    assert await commits_of(agent_for([call("pay"), call("pay")], "ok", tools=[pay])) == [
        "ModelResponded ToolStarted",
        "ToolFinished ToolStarted",
        "ToolFinished",
        "ModelResponded TurnEnded",
    ]
    hooks = Hooks(before_tool=lambda *_: commits.append("hook"), after_tool=lambda *_: commits.append("hook"))
    assert await commits_of(agent_for(call("pay"), "ok", tools=[pay], hooks=hooks)) == [
        *("ModelResponded", "hook", "ToolStarted", "hook", "ToolFinished", "ModelResponded TurnEnded")
    ]
    states = [State("A", run=lambda _: None), State("B", run=lambda _: None, final=True)]
    assert await commits_of(agent_for(workflow=Workflow(states, [Transition("on", "A", "B", by="auto")]))) == [
        "WorkflowStarted ActionStarted",
        "ActionFinished ActionStarted",
        "ActionFinished TurnEnded",
    ]


async def test_hosts_that_race_lose_and_repeat_nothing(store):
    agent = agent_for(echo, repeat=True)
    async with AgentHost(agent, store=store) as one, AgentHost(agent, store=store) as other:
        replies = await asyncio.gather(*(say((one, other)[n % 2], "c", f"m{n}") for n in range(40)))
    assert texts(replies) == [f"re: m{n}" for n in range(40)] and len(agent.model.requests) == 40
    assert_sound(await store.read("c"))


@pytest.mark.parametrize("hears_first", [False, True])
async def test_a_new_epoch_fences_the_earlier_owner(store, hears_first):
    gate, ran = Gate(), []
    pay = tool(lambda: ran.append(1), name="pay")
    async with AgentHost(agent_for([gate, call("pay")], tools=[pay]), store=store, ownership=Ranked(1)) as stale:
        machine = await stale.open("c")
        heard = machine.subscribe()
        ticket = await machine.submit("go")
        await gate.reached.wait()

        async def answer(_):
            while hears_first and not isinstance(await anext(heard), events.TurnResumed):
                pass
            gate.open()
            return "mine"

        async with AgentHost(agent_for(answer), store=store, ownership=Ranked(2)) as new:
            await new.recover()
        assert (await ticket).text == "mine"
    assert ran == []
    assert_sound(await store.read("c"))


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("kind", [events.TurnStarted, events.ToolStarted, events.ToolFinished, events.TurnEnded])
async def test_a_failed_write_is_retried_and_the_tool_is_not(kind, lands):
    store, ran = FailingStore(), []
    store.kind, store.times, store.lands = kind, 2, lands
    async with AgentHost(
        agent_for(call("pay"), echo, tools=[tool(lambda: ran.append(1), name="pay")]), store=store
    ) as host:
        assert (await say(host, "c", "go")).text == "re: null"
    assert ran == [1]
    assert_sound(await store.read("c"))


async def test_state_waits_for_the_write_and_senders_are_told_of_a_long_wait(monkeypatch):
    monkeypatch.setattr(delivery, "STORE_PATIENCE", 0.05)
    store = FailingStore()
    store.kind, store.times = events.ToolFinished, 1000
    async with AgentHost(agent_for(call("pay"), echo, tools=[tool(lambda: "paid", name="pay")]), store=store) as host:
        machine = await host.open("c")
        ticket = await machine.submit("go")
        with pytest.raises(errors.StoreError, match=r"disk is full.*message is stored"):
            await ticket
        assert len(machine.history) == 2 and len(host.agent.model.requests) == 1
        store.times = 0
        await until(lambda: machine.current_state is AgentState.READY)
        assert (await ticket).text == "re: paid"


async def test_a_message_that_cannot_be_stored_is_not_accepted():
    store = FailingStore()
    store.kind, store.times = events.MessageAccepted, 1
    async with AgentHost(agent_for(echo), store=store) as host:
        machine = await host.open("c")
        with pytest.raises(errors.StoreError):
            await machine.submit("lost?")
        assert (machine.current_state, machine.queue_size) == ("Ready", 0)
        assert (await machine.process_message("again")).text == "re: again"


def test_a_host_outlives_event_loops(tmp_path):
    host = AgentHost(agent_for(echo, repeat=True), store=SQLiteStore(tmp_path / "store.db"))

    async def crowd():
        return texts(await asyncio.gather(*(say(host, "c", text) for text in "abc")))

    assert asyncio.run(crowd()) == asyncio.run(crowd()) == ["re: a", "re: b", "re: c"]
    asyncio.run(host.aclose())


async def test_a_stored_conversation_can_begin_with_a_history(store):
    async with AgentHost(agent_for(), store=store) as host:
        machine = await host.open("c")
        await machine.import_history([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        with pytest.raises(errors.InputError, match="already begun"):
            await machine.import_history([])
    async with AgentHost(agent_for(), store=store) as host:
        assert (await host.open("c")).history == machine.history
