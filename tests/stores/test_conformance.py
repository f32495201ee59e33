"""What every Store must do. The `store` fixture gives each kind."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from agent_fsm import AgentHost, MemoryStore, Query, errors, events
from agent_fsm.stores import codec
from agent_fsm.stores.base import ConversationInfo, Notice
from tests import rich
from tests.support import until


def numbered(after, *batch, time=1.5):
    for seq, event in enumerate(batch, after + 1):
        events.stamp(event, seq, time)
    return batch


def notes(after, count, text="x", time=1.5):
    return numbered(after, *(events.CancelRequested(text) for _ in range(count)), time=time)


def assignment(after, name):
    return numbered(after, events.AgentAssigned(agent=events.Assignment(name)))


async def test_every_kind_of_event_comes_back_as_it_went_in(store):
    source = MemoryStore()
    await rich.play(lambda agent: AgentHost(agent, store=source), [])
    await rich.lose_a_child(lambda agent: AgentHost(agent, store=source))
    kinds = set()
    for info in await source.list():
        journal = await source.read(info.id)
        await store.append(info.id, journal)
        read = await store.read(info.id)
        assert read == journal and [(e.seq, e.time) for e in read] == [(e.seq, e.time) for e in journal]
        kinds |= {type(event).__name__ for event in journal}
    assert kinds == codec._TYPES.keys()
    assert await store.list() == await source.list()


async def test_any_range_can_be_read_across_appends(store):
    for after, count in [(0, 3), (3, 1), (4, 4)]:
        await store.append("c", notes(after, count, "\0 \\u0000 é 🙂"))
    for after in range(10):
        for limit in (None, 1, 2, 5, 20):
            assert [event.seq for event in await store.read("c", after, limit)] == [*range(1, 9)][after:][:limit]
    assert (await store.read("c"))[0].reason == "\0 \\u0000 é 🙂"
    assert await store.read("unknown") == []


@pytest.mark.parametrize("count", [64, 65, 128, 200])
async def test_a_long_append_can_be_read_from_anywhere(store, count):
    await store.append("c", notes(0, 3))
    await store.append("c", notes(3, count, "é\n\\"))
    for after in range(2, count + 4, 31):
        assert [event.seq for event in await store.read("c", after, 70)] == [*range(after + 1, count + 4)][:70]
    assert (await store.read("c"))[-1].reason == "é\n\\"


@pytest.mark.parametrize(("id", "after"), [("c", 0), ("c", 1), ("c", 3), ("unknown", 2)])
async def test_an_append_from_the_wrong_place_stores_nothing(store, id, after):
    await store.append("c", notes(0, 2))
    with pytest.raises(errors.ConflictError):
        await store.append(id, notes(after, 3))
    assert [(info.id, info.seq) for info in await store.list()] == [("c", 2)]
    assert len(await store.read("c")) == 2


async def test_of_racing_appends_exactly_one_wins_and_others_are_unharmed(store):
    async def append(id, after, text):
        await store.append(id, notes(after, 2, text))

    for after in (0, 2):
        racing = [append(id, after, str(n)) for n in range(5) for id in "ab"]
        results = await asyncio.gather(*racing, return_exceptions=True)
        assert sorted(type(result).__name__ for result in results) == ["ConflictError"] * 8 + ["NoneType"] * 2
    for id in "ab":
        reasons = [event.reason for event in await store.read(id)]
        assert len(reasons) == 4 and reasons[::2] == reasons[1::2]


async def test_listing_is_paged_and_filtered(store):
    ids = ["B", "a", "a b", "c", "é"]
    for number, id in enumerate(ids):
        batch = [
            events.StateChanged("Ready", "t", "Processing" if number % 2 else "Ready"),
            events.WorkflowStarted(f"W{number}", {}),
        ]
        await store.append(
            id, numbered(0, *batch, *([events.ConversationLinked("a")] if id == "c" else []), time=number)
        )

    async def listed(*query, **paging):
        return [info.id for info in await store.list(*query, **paging)]

    assert [await listed(limit=2), await listed(after="a", limit=2), await listed(after="c")] == [
        ids[:2],
        ids[2:4],
        ids[4:],
    ]
    assert await listed(Query(states=["Processing", "Error"])) == ["a", "c"]
    assert await listed(Query(states=["Ready"], updated_before=3)) == ["B", "a b"]
    assert await listed(Query(workflow_state="W2")) == ["a b"]
    assert await listed(Query(states=[])) == [] == await listed(Query(id="b"))
    assert await listed(Query(id="a")) == ["a"]
    assert await store.list(Query(parent="a")) == [ConversationInfo("c", 3, 3, "Processing", "W3", None, "a")]


async def test_conversations_are_listed_by_their_latest_agent(store):
    async def listed(agent, **paging):
        return [info.id for info in await store.list(Query(agent=agent), **paging)]

    await store.append("never", notes(0, 1))
    for id, name in [("unnamed", ""), ("a", "clerk"), ("b", "clerk"), ("c", "clerk")]:
        await store.append(id, assignment(0, name))
        await store.append(id, notes(1, 1))
    assert [info.agent for info in await store.list()] == ["clerk", "clerk", "clerk", None, ""]
    assert [await listed(""), await listed("Clerk"), await listed("clerk", after="a", limit=1)] == [
        ["unnamed"],
        [],
        ["b"],
    ]
    await store.append("a", assignment(2, "judge"))
    await store.delete("b")
    assert [await listed("clerk"), await listed("judge")] == [["c"], ["a"]]


async def test_the_fields_that_every_event_has_are_kept(store):
    first = events.TurnResumed("owner", alone=True, agent=events.Assignment("", swapped=True))
    await store.append(
        "c", numbered(0, first, events.CancelRequested("x", continues=True), events.CancelRequested("y"))
    )
    read = await store.read("c")
    assert (read[0], read[0].agent) == (first, first.agent)
    assert [event.continues for event in read] == [None, True, None]


async def test_deadlines_are_listed_earliest_first_and_lapse(store):
    for id, at in [("late", 30), ("soon", 10), ("left", 20)]:
        await store.append(id, numbered(0, events.DeadlineSet("t", at)))
    await store.append("child", numbered(0, events.ConversationLinked("late"), events.DeadlineSet("t", 1)))
    await store.append("left", numbered(1, events.StateChanged("A", "t", "B", chart="workflow")))
    await store.append("soon", notes(1, 1))
    assert [(info.id, info.deadline) for info in await store.deadlines()] == [("soon", 10), ("late", 30)]
    assert len(await store.deadlines(1)) == 1


async def test_deleting_can_be_conditional_and_frees_the_id(store):
    await store.append("c", notes(0, 2))
    assert [await store.delete("c", seq=1), await store.delete("c", seq=2), await store.delete("c")] == [
        False,
        True,
        False,
    ]
    assert await store.read("c") == [] == await store.list()
    await store.append("c", notes(0, 1, "new"))
    assert [event.reason for event in await store.read("c")] == ["new"]


async def test_a_watcher_is_told_of_appends_and_deletions_until_it_stops(store):
    first, second = [], []
    stop_first = await store.watch(first.append)
    stop_second = await store.watch(second.append)
    await store.append("c", numbered(0, events.DeadlineSet("t", 9)))
    await until(lambda: first)
    await store.delete("c")
    await until(lambda: len(first) == 2)
    stop_first()
    await store.append("c", notes(0, 2))
    await until(lambda: len(second) == 3)
    stop_second()
    assert first == second[:2] == [Notice("c", 1, 9), Notice("c", 0)]


async def test_a_host_is_alive_until_it_closes(store):
    one, other = store.ownership(), store.ownership()
    name = await one.name()
    assert name != await other.name()
    assert [await one.may_take("c", name), await other.may_take("c", None), await other.may_take("c", "../gone")] == [
        True
    ] * 3
    assert not await other.may_take("c", name)
    await one.aclose()
    assert await other.may_take("c", name)
    await other.aclose()


def test_one_store_serves_the_loops_of_several_threads_at_once(new_store):
    async def count_to_40():
        loop, wrong_loops, notices = asyncio.get_running_loop(), [], []

        def listener(notice):
            notices.append(notice)
            if asyncio.get_running_loop() is not loop:
                wrong_loops.append(notice)

        stop = await new_store.watch(listener)
        everyone_watches.wait()
        won = 0
        while (end := len(await new_store.read("c"))) < 40:
            with suppress(errors.ConflictError):
                await new_store.append("c", notes(end, 1))
                won += 1
            await new_store.list(Query(agent=""))
        await until(lambda: Notice("c", 40) in notices)
        stop()
        await new_store.aclose()
        assert wrong_loops == []
        return won

    everyone_watches = threading.Barrier(4, timeout=20)
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda _: asyncio.run(count_to_40()), range(4))) == 40


def test_a_lock_outlasts_its_loop_and_a_watch_can_be_stopped_after_its_loop(new_store):
    one, other = new_store.ownership(), new_store.ownership()
    name = asyncio.run(one.name())
    stop = asyncio.run(new_store.watch(print))

    async def write():
        await new_store.append("c", notes(0, 1))

    asyncio.run(write())
    stop()
    stop()
    assert not asyncio.run(other.may_take("c", name))
    assert asyncio.run(one.name()) == name
    asyncio.run(one.aclose())
    assert asyncio.run(other.may_take("c", name))
    asyncio.run(new_store.aclose())


async def test_a_closed_store_reopens_on_use(store):
    await store.append("c", notes(0, 1))
    await store.aclose()
    assert len(await store.read("c")) == 1
