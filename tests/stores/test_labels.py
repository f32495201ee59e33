"""Labels, in every store."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from agent_fsm import AgentHost, Archive, Context, MemoryStore, Query, errors, events
from agent_fsm.testing import FakeClock, call
from tests.stores.test_formats import old  # noqa: F401
from tests.support import Gate, agent_for, assert_sound, echo, machine_for

ADA = Query(labels={"owner": "ada"}, newest_first=True)


async def put(store, id, time, **labels):
    """Set the labels or, with none, only update the conversation."""
    event = events.LabelsChanged(labels) if labels else events.AgentAssigned(agent=events.Assignment(""))
    events.stamp(event, len(await store.read(id)) + 1, time)
    await store.append(id, [event])


async def ids(store, query=Query(), **options):
    return [info.id async for info in Archive(store).scan(query, **options)]


def delegating_agent(seen):
    def look(context: Context):
        seen.append(context.labels)

    async def consult():
        return (await child.run("Look.")).text

    child = agent_for(call("look"), "Seen.", call("look"), "Seen.", tools=[look])
    calls = [call("look"), call("child", task="Look."), call("consult")]
    return agent_for(calls, "Done.", tools=[look, consult, child.as_tool("child", "Looks.")])


async def test_any_host_sets_and_removes_labels_before_and_during_a_turn(store):
    gate, seen = Gate(), []
    agent = delegating_agent(seen)
    agent = agent.replace(instructions=gate.__call__)
    async with AgentHost(agent, store=store) as first, AgentHost(agent, store=store) as second:
        machine = await first.open("c")
        await machine.label(owner="ada", draft="yes")
        await machine.import_history([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}])
        ticket = await machine.submit("Go.")
        await gate.reached.wait()
        await (await second.open("c")).label(title="é = '%'", draft=None)
        gate.open()
        await ticket
        labels = {"owner": "ada", "title": "é = '%'"}
        assert seen == [labels] * 3 and machine.labels == labels
        assert [info.labels for info in await store.list(Query(labels=labels))] == [labels]
        assert await ids(store, Query(labels={"draft": "yes"})) == []
        assert await ids(store, ADA) == ["c"]
        assert await ids(store, ADA, children=True) == await ids(store) != ["c"]
        assert_sound(await store.read("c"))


async def test_pages_hold_through_ties_updates_and_deletions(store):
    for n in range(9):
        await put(store, f"c_{n}", 1.1 + n // 4, owner="ada", odd=str(n % 2))
    await put(store, "other", 2.1, owner="bob", odd="1")
    archive = Archive(store)
    first = await archive.page(ADA, limit=3)
    assert [info.id for info in first.conversations] == ["c_8", "c_7", "c_6"]
    await put(store, "c_7", 9)
    await store.delete("c_6")
    second = await archive.page(ADA, after=first.next, limit=6)
    assert ([info.id[2] for info in second.conversations], second.next) == ([*"543210"], None)
    both = replace(ADA, labels={"owner": "ada", "odd": "1"}, states=["Ready"])
    assert await ids(store, both) == ["c_7", "c_5", "c_3", "c_1"]
    assert await ids(store, replace(both, newest_first=False)) == ["c_1", "c_3", "c_5", "c_7"]
    assert await ids(store, replace(both, states=["Error"])) == []
    assert (await ids(store, Query(newest_first=True)))[:4] == ["c_7", "c_8", "other", "c_5"]
    with pytest.raises(errors.InputError, match="cursor"):
        await archive.page(ADA, after="c_7")


async def test_the_longest_labels_fit_with_the_longest_id(store):
    text = "".join(chr(0x10000 + n * 7919 % 0xF0000) for n in range(512))
    labels = {f"{n:064}": text for n in range(16)}
    await put(store, text, 1, **labels)
    assert await ids(store, replace(ADA, labels=labels)) == [text]


async def test_copies_keep_labels_and_one_call_erases_them_all(store, tmp_path):
    async with AgentHost(delegating_agent([]), store=store) as host:
        machine, archive = await host.open("c"), host.archive
        await machine.process_message("Go.", files=[b"GIF89a"])
        await machine.label(owner="ada")
        await put(store, "other", 1, owner="bob")
        await archive.fork("c", "early", at=2)
        with (tmp_path / "c.jsonl").open("wb") as file:
            await archive.export("c", file)
        await archive.import_file(tmp_path / "c.jsonl", "copy")
        (attachment,) = (await store.read("c"))[0].files
        for empty in ({}, None, {"owner": None}, {"owner": ""}):
            with pytest.raises(errors.InputError):
                await archive.delete_labelled(empty)
        assert await archive.delete_labelled({"owner": "ada"}) == 3
        assert await ids(store) == ["other"]
        with pytest.raises(errors.StoreError):
            await attachment.read()
        await put(store, "c", 1)
        assert await ids(store, ADA) == []


@pytest.mark.parametrize(
    "labels", [{"a": 1}, {"a": ""}, {"a": "\0"}, {"a": "x" * 513}, {"a=b": "c"}, {str(n): "x" for n in range(17)}]
)
async def test_labels_that_break_a_limit_are_refused(labels):
    async with machine_for() as machine:
        with pytest.raises(errors.InputError, match="label"):
            await machine.label(**labels)
        assert machine.labels == {}


async def test_a_store_that_ignores_labels_is_never_believed():
    class Released(MemoryStore):
        indexes_labels = None

        async def list(self, query=Query(), **options):
            return await super().list(replace(query, labels=None), **options)

    async with AgentHost(agent_for(echo), store=(store := Released()), clock=FakeClock()) as host:
        machine = await host.open("c")
        await machine.process_message("Hi")
        calls = machine.label(owner="ada"), host.archive.page(ADA), host.archive.delete_labelled(ADA.labels)
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert "does not index labels" in str(error)
        Released.indexes_labels = True
        with pytest.raises(errors.StoreError, match="ignored"):
            await host.archive.delete_labelled(ADA.labels)
        assert await ids(store) == ["c"]


async def test_a_store_in_format_1_has_no_labels_until_it_is_upgraded(old):  # noqa: F811
    async with aclosing(old.store(read_only=True)) as reader, aclosing(old.store()) as writer:
        assert await ids(reader, ADA) == []
        assert "tool" in await ids(reader, Query(newest_first=True))
        await put(writer, "tool", 1, owner="ada")
        assert await ids(reader, ADA) == ["tool"]
