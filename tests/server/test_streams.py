import asyncio

import pytest

from agent_fsm import AgentHost, MemoryStore, SQLiteStore, TextDelta
from agent_fsm.server import create_read_only_app, streams
from agent_fsm.stores.base import Notice
from agent_fsm.testing import FakeClock
from tests.rich import play
from tests.server.bots import shop
from tests.server.serving import ids, refused, say, serving, stream
from tests.support import Gate, agent_for, echo, until


async def test_a_stream_may_open_first_and_gets_deltas_without_ids(serve, store):
    client = await serve(agent_for(["One\u2028two\x85", gate := Gate(), " three\n\ndata: x"]), store=store)
    async with stream(client, "a") as reader:
        assert await store.list() == []
        await say(client, "a", "hi", wait=False)
        events = await reader.until("TextDelta")
        gate.open()
        events += await reader.until_ready()
    deltas = [event for event in events if event["type"] == "TextDelta"]
    assert "".join(delta["text"] for delta in deltas) == "One\u2028two\x85 three\n\ndata: x"
    assert ids(deltas) == []
    assert ids(events) == [event.seq for event in await store.read("a")]


async def test_reconnecting_under_load_leaves_no_gap_or_repeat(serve, store):
    client = await serve(agent_for(echo, repeat=True), store=store)

    async def talk():
        for number in range(30):
            await say(client, "a", str(number), message_id=str(number))

    talking, seen = asyncio.create_task(talk()), []
    for number in range(30):
        headers = {"last-event-id": str(seen[-1])} if seen else {}
        async with stream(client, "a", headers=headers, params={"after": 0}) as reader:
            seen += ids(await reader.until("TurnEnded", message_id=str(number)))
    await talking
    assert seen == list(range(1, len(await store.read("a"))))


@pytest.mark.parametrize("last", ["x", "-1", "1", "9" * 30])
async def test_an_id_that_was_never_sent_is_refused(serve, last):
    client = await serve(agent_for())
    async with serving(create_read_only_app(client.host.store)) as viewer:
        for each in (client, viewer):
            refused(await each.get("/conversations/a/events", headers={"last-event-id": last}), 400, "event")


async def test_a_quiet_stream_is_kept_alive(serve, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    async with stream(await serve(agent_for()), "a") as reader:
        assert [(await anext(reader.lines))[:1] for _ in range(6)] == [":", ""] * 3


async def test_reading_follows_a_writer_and_neither_writes_nor_fires_deadlines(tmp_path, stack):
    path, long_ago = tmp_path / "store.db", FakeClock(1000)
    store = SQLiteStore(path)  # It could write, so only the app's restraint is tested.
    stack.push_async_callback(store.aclose)
    async with AgentHost(shop, store=SQLiteStore(path), clock=long_ago) as host:
        machine = await host.open("a")
        async with serving(create_read_only_app(store, shop.workflow)) as client, stream(client, "a") as reader:
            await machine.fire("hold", {"note": "n"})
            journal = await host.store.read("a")
            assert ids(await reader.until_ready()) == [event.seq for event in journal]
            for route in ("", "/view", "/diagram"):
                assert (await client.get(f"/conversations/a{route}")).status_code == 200
            for command in ("messages", "cancel", "approve", "deny", "fire", "fork"):
                refused(await client.post(f"/conversations/a/{command}"), 405, "only reads")
            assert (await client.get("/conversations/a")).json()["deadline"]["at"] == 4600
            assert await host.store.read("a") == journal
            await host.archive.delete("a")
            assert await reader.until() == []


async def test_reading_passes_on_the_deltas_that_a_store_relays():
    listeners = []

    class Relaying(MemoryStore):
        async def watch(self, listener):
            listeners.append(listener)
            return await super().watch(listener)

        def relay(self, id, seq, delta: TextDelta):
            for listener in listeners:
                listener(Notice(id, seq, delta=delta))

    async with AgentHost(agent_for(["Hello", gate := Gate()]), store=Relaying()) as host:
        async with serving(create_read_only_app(host.store)) as client, stream(client, "a") as reader:
            await until(lambda: len(listeners) == 2)
            await (await host.open("a")).submit("hi")
            *_, started, delta = await reader.until("TextDelta")
            gate.open()
        assert (started["type"], delta["text"]) == ("TurnStarted", "Hello")


@pytest.mark.parametrize("agent", [None, shop], ids=["no agent", "an agent that does not fit"])
async def test_any_journal_can_be_read_at_every_event(serve, stack, agent):
    store = MemoryStore()
    await play(lambda agent: AgentHost(agent, store=store), [])
    viewer = serving(create_read_only_app(store))
    client = await (serve(agent.replace(workflow=None), store=store) if agent else stack.enter_async_context(viewer))
    journal = await store.read("rich")
    async with stream(client, "rich") as reader:
        assert ids(await reader.until("StateChanged", seq=len(journal))) == [event.seq for event in journal]
    for seq in range(len(journal) + 1):
        view = (await client.get(f"/conversations/rich/view?at={seq}")).json()
        assert view["seq"] == seq
    chart = view["charts"]["workflow"]
    states = ["Serving", "Open", "Fan", "Closing", "Desk", "Waiting", "Front", "Idle"]
    assert (chart["states"], chart["current"]) == (states, "Open")
    assert [edge["count"] for edge in chart["edges"]] == [1] * 5


async def test_a_time_tells_a_conversation_from_a_deleted_one_with_its_id(serve):
    client = await serve(agent_for(echo, repeat=True), clock=(clock := FakeClock(1000)))
    await say(client, "a", "old")
    await client.delete("/conversations/a")
    await clock.advance(1)
    await say(client, "a", "new")
    async with serving(create_read_only_app(client.host.store)) as viewer:
        for each in (client, viewer):
            refused(await each.get("/conversations/a/events?after=3&time=1000"), 400, "no such event")
            async with each.stream("GET", "/conversations/a/events?after=3&time=1001") as response:
                assert (response.status_code, response.headers["x-journal-end"]) == (200, "7")
