import asyncio
import base64
import io
import re
from datetime import timedelta

import pytest

from agent_fsm import AgentHost, Archive, MemoryStore, Query, errors, events, tool
from agent_fsm.core.messages import AssistantMessage, UserMessage
from agent_fsm.testing import FakeClock, call
from tests import rich
from tests.stores.test_conformance import numbered
from tests.stores.test_content import PICTURE, TEXT, OwnStore, bytes_of, picture, text
from tests.support import Gate, agent_for, assert_sound, echo, texts, until


@pytest.fixture
async def exported(tmp_path):
    store, file = MemoryStore(), io.BytesIO()
    await rich.play(lambda agent: AgentHost(agent, store=store), [])
    await Archive(store).export("rich", file)
    return store, file.getvalue()


@pytest.mark.parametrize(
    "saved",
    [
        bytes,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        bytes.strip,
        lambda data: data.replace(b"\n", b"\n\n"),
    ],
)
async def test_an_export_comes_back_whole_with_its_linked_conversations(exported, saved, store, tmp_path):
    original, data = exported
    (tmp_path / "rich.jsonl").write_bytes(saved(data))
    assert await Archive(store).import_file(tmp_path / "rich.jsonl", "copy") == "copy"
    parent, *children = await store.list()
    assert [parent.id, *(child.parent for child in children)] == ["copy"] * 4
    for info in (parent, *children):
        assert (await store.read(info.id))[:-1] == await original.read(info.id.replace("copy", "rich"))
    with pytest.raises(errors.ConflictError, match="already a conversation 'copy'"):
        await Archive(store).import_file(tmp_path / "rich.jsonl", "copy")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: [], "is empty"),
        (lambda lines: lines[1:], "Line 1 .* not the header"),
        (lambda lines: lines[:-1], "cut short"),
        (lambda lines: [*lines[:5], lines[5][:30], *lines[6:]], "Line 6 "),
        (lambda lines: [*lines[:5], lines[6], lines[5], *lines[7:]], "damaged"),
        (lambda lines: [line.replace(b'"target":"Processing"', b'"target":"Elsewhere"') for line in lines], "damaged"),
        (lambda lines: [lines[0].replace(b'"agent_fsm":2', b'"agent_fsm":99'), *lines[1:]], "format 99"),
        (lambda lines: [re.sub(rb'"seconds":[^,}]+', b'"seconds":NaN', line) for line in lines], "Line .*seconds"),
        (lambda lines: [re.sub(rb'"time":[^,}]+', b'"time":1.8e12', line) for line in lines], "Line 2 .*a time"),
        (lambda lines: lines + lines, "second conversation"),
        (lambda lines: [b"\xff\xfe"], "UTF-8"),
    ],
)
async def test_a_bad_file_is_refused_by_cause_and_nothing_is_stored(exported, damage, cause, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(b"\n".join(damage(exported[1].splitlines())))
    store = MemoryStore()
    with pytest.raises(errors.AgentError, match=cause):
        await Archive(store).import_file(tmp_path / "bad.jsonl")
    assert await store.list() == []


@pytest.mark.parametrize("resume", [False, True])
async def test_an_import_of_a_running_conversation_owes_nothing_unless_it_is_resumed(resume, store, tmp_path):
    gate = Gate()
    async with AgentHost(agent_for([gate, "original"], echo, repeat=True), store=store) as host:
        machine = await host.open("c")
        await machine.submit("one")
        await machine.submit("two")
        await gate.reached.wait()
        with (tmp_path / "c.jsonl").open("wb") as file:
            await host.archive.export("c", file)
        await host.archive.import_file(tmp_path / "c.jsonl", "copy", resume=resume)
        async with AgentHost(host.agent, store=store) as other:
            assert await other.recover() == (["copy"] if resume else [])
        gate.open()
    conversation = assert_sound(await store.read("copy"))
    assert {outcome.status for outcome in conversation.outcomes.values()} == {"answered" if resume else "cancelled"}


async def test_a_fork_goes_its_own_way(store):
    async with AgentHost(agent_for(echo, repeat=True), store=store) as host:
        machine = await host.open("c")
        await machine.process_message("one")
        await machine.process_message("two")
        fork = await host.open("fork")
        await host.archive.fork("c", "fork", at=7)
        await fork.process_message("other")
        assert (texts(fork.history[::2]), texts(machine.history[::2])) == (["one", "other"], ["one", "two"])
        with pytest.raises(errors.InputError, match="1 to 14"):
            await host.archive.fork("c", "far", at=15)
        with pytest.raises(errors.UnknownConversationError):
            await host.archive.fork("nobody", "x")


async def test_deleting_takes_linked_conversations_too(store):
    await rich.play(lambda agent: AgentHost(agent, store=store), [])
    await Archive(store).delete("rich")
    assert [info.id for info in await store.list()] == ["fork", "left"]


async def test_deleting_stops_a_running_turn_and_frees_the_id(store):
    gate = Gate()
    async with AgentHost(agent_for(gate, echo), store=store) as host:
        machine = await host.open("c")
        ticket = await machine.submit("secret")
        await gate.reached.wait()
        await host.archive.delete("c")
        with pytest.raises(errors.UnknownConversationError):
            await ticket
        fresh = await host.open("c")
        await fresh.process_message("new")
        assert texts(fresh.history) == ["new", "re: new"]


async def test_a_machine_never_writes_into_a_conversation_that_replaced_its_own(store):
    agent = agent_for(echo, repeat=True)
    async with AgentHost(agent, store=store) as one, AgentHost(agent, store=store) as other:
        stale = await one.open("c")
        await stale.process_message("secret")
        await other.archive.delete("c")
        await (await other.open("c")).process_message("new")
        await until(lambda: stale.current_state == "Closed")
        with pytest.raises(errors.UnknownConversationError):
            await stale.submit("again")
        assert texts((await one.open("c")).history) == ["new", "re: new"]


async def test_pruning_takes_only_what_is_old_and_finished(store):
    clock, risky = FakeClock(), tool(lambda: 0, name="risky", needs_approval=True)
    async with AgentHost(agent_for("ok", call("risky"), "ok", tools=[risky]), store=store, clock=clock) as host:
        for id in ("old", "paused", "new"):
            await clock.advance(timedelta(days=20))
            await (await host.open(id)).process_message("x")
            await asyncio.sleep(0)
        assert await host.archive.prune(timedelta(days=10)) == 1
        assert [info.id async for info in host.archive.scan()] == ["new", "paused"]


async def export_with_content(store):
    """A conversation and its child, which have the same picture."""

    def history(*files):
        return events.HistoryImported((UserMessage("look", files=files), AssistantMessage("ok")))

    await store.append("c", numbered(0, history(picture(), text(), picture())))
    await store.append("c/call", numbered(0, history(picture()), events.ConversationLinked("c")))
    file = io.BytesIO()
    await Archive(store).export("c", file)
    return file.getvalue()


async def test_an_export_has_each_content_once_and_imports_and_forks_whole(store, tmp_path):
    data = await export_with_content(store)
    assert data.count(base64.b64encode(PICTURE)) == 1 and len(data) < 1.5 * len(PICTURE)
    (tmp_path / "c.jsonl").write_bytes(data)
    await Archive(store).delete("c")
    for target in (store, OwnStore()):
        await Archive(target).import_file(tmp_path / "c.jsonl", "copy")
        assert await bytes_of(await target.read("copy/call")) == [PICTURE]
        await Archive(target).fork("copy", "fork")
        await Archive(target).delete("copy")
        assert await bytes_of(await target.read("fork")) == [PICTURE, TEXT, PICTURE]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: lines[:2], "lacks the content of the attachment 'shot.png'"),
        (lambda lines: [*lines[:2], *lines[3:]], "Line 4 .* not the content"),
        (lambda lines: [*lines[:2], lines[2][:500]], "Line 3 .* not the content"),
        (lambda lines: [re.sub(rb'"data":"....', b'"data":"AAAA', line) for line in lines], "not match its hash"),
        (lambda lines: [line.replace(b'"data":"', b'"data":"!') for line in lines], "Line 3 .* base64"),
        (lambda lines: [line.replace(b"image/png", b"text/plain") for line in lines], "not UTF-8"),
        (lambda lines: [line.replace(b'"size":1', b'"size":2') for line in lines], "size is wrong"),
    ],
)
async def test_missing_or_damaged_content_is_refused_by_cause(damage, cause, tmp_path):
    lines = (await export_with_content(MemoryStore())).splitlines()
    (tmp_path / "bad.jsonl").write_bytes(b"\n".join(damage(lines)))
    store = MemoryStore()
    with pytest.raises(errors.InputError, match=cause):
        await Archive(store).import_file(tmp_path / "bad.jsonl")
    assert await store.list() == []


async def test_pruning_erases_content(store):
    await export_with_content(store)
    journals = [await store.read(id) for id in ("c", "c/call")]
    assert await Archive(store).prune(timedelta(days=1)) == 1
    for journal in journals:
        with pytest.raises(errors.StoreError, match="no longer has the bytes"):
            await bytes_of(journal)


@pytest.mark.parametrize("name", ["", "clerk"])
async def test_a_copy_of_a_child_is_not_its_parents_agents(name):
    child = agent_for(echo, repeat=True, name=name)
    parent = agent_for(call("ask", task="one"), "Done.", tools=[child.as_tool("ask", "Ask.")])
    async with AgentHost(parent) as host:
        await (await host.open("c")).process_message("hi")
        (info,) = await host.store.list(Query(parent="c"))
        await host.archive.fork(info.id, "copy")
        with pytest.raises(errors.WrongAgentError, match=name or "unnamed child"):
            await (await host.open("copy")).process_message("two")
        async with AgentHost(child.replace(former_names=["unnamed child"]), store=host.store) as own:
            assert (await (await own.open("copy")).process_message("two")).text == "re: two"
