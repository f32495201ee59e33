"""What is particular to Postgres. The conformance suite and the runtime's tests run on it too."""

import asyncio
import signal
import subprocess
import sys
import traceback
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from agent_fsm import AgentHost, errors, events, tool
from agent_fsm.stores.postgres import PostgresStore, lease, pool
from agent_fsm.testing import call
from tests.services import execute, free_port
from tests.stores.test_conformance import notes
from tests.support import Gate, agent_for, assert_sound, echo, texts, until

ROOT = Path(__file__).parents[2]
OWN_BACKENDS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'agent_fsm'"


def is_blocked(url):
    return execute(url, f"SELECT 1 {OWN_BACKENDS} AND wait_event_type = 'Lock'")


def host_on(url, *script, **settings):
    return AgentHost(agent_for(*script, **settings), store=PostgresStore(url))


class Cable:
    """A TCP relay to the server, which can lose a reply or be unplugged."""

    def __init__(self, port):
        self.cut_after, self.cuts, self.plugged = None, 0, True
        self._port = port

    async def carry(self, client_in, client_out):
        server_in, server_out = await asyncio.open_connection("127.0.0.1", self._port)
        doomed = False

        async def pump(source, sink):
            nonlocal doomed
            with suppress(OSError):
                while self.plugged and (data := await source.read(65536)) and not (doomed and sink is client_out):
                    if self.cut_after and self.cut_after in data:
                        self.cut_after, self.cuts, doomed = None, self.cuts + 1, True
                    sink.write(data)
            sink.close()

        await asyncio.gather(pump(client_in, server_out), pump(server_in, client_out))


@asynccontextmanager
async def through_cable(server, url):
    cable = Cable(server.port)
    async with await asyncio.start_server(cable.carry, "127.0.0.1", 0) as relay:
        yield cable, url.replace(f":{server.port}/", f":{relay.sockets[0].getsockname()[1]}/")


async def test_stores_that_start_at_once_agree_on_one_schema(postgres_url):
    async def begin(number):
        async with aclosing(PostgresStore(postgres_url)) as store:
            await store.append(f"c{number}", notes(0, 1))
            return await store.identity()

    assert len(set(await asyncio.gather(*map(begin, range(12))))) == 1
    assert execute(postgres_url, "SELECT count(*) FROM agent_fsm.conversations") == [(12,)]


async def test_a_role_needs_only_a_schema_of_its_own(postgres, postgres_url):
    execute(postgres_url, "CREATE ROLE modest LOGIN PASSWORD 'p@ss/'; CREATE SCHEMA agent_fsm AUTHORIZATION modest")
    async with host_on(postgres_url.replace(f"agent:{postgres.password}", "modest:p%40ss%2F"), echo) as host:
        assert (await (await host.open("c")).process_message("hi")).text == "re: hi"


async def test_a_newer_format_another_encoding_and_a_damaged_journal_are_refused(postgres, postgres_url):
    async with aclosing(PostgresStore(postgres_url)) as store:
        await store.append("c", notes(0, 1))
        await store.append("c", notes(1, 1))
        execute(postgres_url, "DELETE FROM agent_fsm.appends WHERE seq = 2; UPDATE agent_fsm.format SET version = 99")
        with pytest.raises(errors.StoreError, match="last events are missing"):
            await store.read("c")
    with pytest.raises(errors.StoreError, match=r"format 99.*Upgrade"):
        await PostgresStore(postgres_url).append("d", notes(0, 1))
    with pytest.raises(errors.StoreError, match="encoded in LATIN1"):
        await PostgresStore(postgres.new_database("ENCODING LATIN1 TEMPLATE template0")).list()


async def test_a_read_only_store_creates_and_changes_nothing(postgres_url):
    async with aclosing(PostgresStore(postgres_url, read_only=True)) as reader:
        with pytest.raises(errors.StoreError, match="There is no store"):
            await reader.list()
        async with aclosing(PostgresStore(postgres_url)) as writer:
            await writer.append("c", notes(0, 1))
        for write in (reader.append("c", notes(1, 1)), reader.delete("c")):
            with pytest.raises(errors.StoreError, match="read-only"):
                await write
        assert len(await reader.read("c")) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://agent:hunter2@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://agent@127.0.0.1:{port}/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://agent:hunter2@127.0.0.1:{closed}/postgres", "refused"),
        ("postgresql://agent:hunter2%zz@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://agent:x@hunter2@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://agent:hunter2/x@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql+asyncpg://agent:hunter2@127.0.0.1:{port}/postgres", "Write postgresql://"),
    ],
)
async def test_an_error_gives_the_cause_and_never_the_password(postgres, url, cause):
    with pytest.raises(errors.AgentError, match=cause) as caught:
        store = PostgresStore(url.format(port=postgres.port, closed=free_port()))
        assert "hunter2" not in repr(store)
        await store.watch(print)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_command_line_takes_a_url_and_a_host_outlives_its_event_loops(postgres, postgres_url):
    def command(*words, url=postgres_url):
        line = [sys.executable, "-m", "agent_fsm.cli", "conversations", *words, "--store", url]
        return subprocess.run(line, capture_output=True, text=True, cwd=ROOT)

    async def say(text):
        return (await (await host.open("c")).process_message(text)).text

    host = host_on(postgres_url, echo, echo)
    assert [asyncio.run(say(text)) for text in ("one", "two")] == ["re: one", "re: two"]
    asyncio.run(host.aclose())
    assert command("fork", "c", "d").returncode == 0
    assert "re: two" in command("show", "d").stdout
    refused = command("list", url=postgres_url.replace(postgres.password, "hunter2"))
    assert refused.returncode == 1 and "authentication failed" in refused.stderr and "hunter2" not in refused.stderr


async def test_the_longest_ids_and_large_events_fit(postgres_url):
    parent = "".join(chr(0x20000 + 97 * n) for n in range(512))
    async with aclosing(PostgresStore(postgres_url)) as store:
        events.stamp(link := events.ConversationLinked(parent), 1, 1.0)
        await store.append(f"{parent}/call", [link])
        await asyncio.gather(*(store.append("\1" * 500 + id, notes(0, 1, "x" * 2**20)) for id in "abc"))
        assert len(await store.list()) == 4


async def test_deltas_of_any_size_reach_other_stores_whole_and_in_order_and_never_the_sender(postgres_url):
    pieces = ["la"] * 3 + ["🙂" * 8000, "\0" * 8192, "la"]
    own, heard = [], []
    async with aclosing(PostgresStore(postgres_url)) as sender, aclosing(PostgresStore(postgres_url)) as other:
        stops = [await sender.watch(own.append), await other.watch(heard.append)]
        sender.relay("c", 7, events.ReasoningDelta("Hm.", 2, message_id="m"))
        for piece in pieces:
            sender.relay("c", 7, events.TextDelta(piece, 2, message_id="m"))
        await sender.append("c", notes(0, 1))
        await until(lambda: own and heard and heard[-1].delta is None)
        for stop in stops:
            stop()
    assert own == heard[-1:] and heard[0].delta == events.ReasoningDelta("Hm.", 2, message_id="m")
    assert "".join(notice.delta.text for notice in heard[1:-1]) == "".join(pieces)


async def test_each_line_of_progress_arrives_as_one_delta(postgres_url):
    said = [("half", "a"), ("half", "a"), ("", "a"), ("done", "b"), ("🙂\0" * 9000, "")]
    lines = [events.ProgressDelta(text, 1, call_id, message_id="m") for text, call_id in said]
    heard = []
    async with aclosing(PostgresStore(postgres_url)) as sender, aclosing(PostgresStore(postgres_url)) as other:
        stop = await other.watch(heard.append)
        for line in lines:
            sender.relay("c", 0, line)
        await sender.append("c", notes(0, 1))
        await until(lambda: heard and heard[-1].delta is None)
        stop()
    *whole, cut = (notice.delta for notice in heard[:-1])
    assert whole == lines[:-1]
    assert cut.text.startswith("🙂\0" * 700) and cut.text.endswith(" [cut]")


async def test_a_delta_that_arrives_during_a_slow_commit_is_sent_after_it(postgres_url):
    heard = []
    async with aclosing(PostgresStore(postgres_url)) as sender, aclosing(PostgresStore(postgres_url)) as other:
        stop = await other.watch(heard.append)
        with psycopg.connect(postgres_url) as blocker:
            blocker.execute("LOCK agent_fsm.conversations")
            write = sender.append("c", notes(0, 1))
            await until(lambda: is_blocked(postgres_url))
            sender.relay("c", 1, events.TextDelta("late", 1))
        await write
        await until(lambda: heard and heard[-1].delta)
        stop()
    assert [notice.delta and notice.delta.text for notice in heard] == [None, "late"]


async def test_a_stricter_default_isolation_changes_no_outcome(postgres_url):
    name = postgres_url.rpartition("/")[2]
    execute(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'serializable'")
    async with aclosing(PostgresStore(postgres_url)) as store:
        await store.append("c", notes(0, 1))
        with psycopg.connect(postgres_url) as rival:
            rival.execute("UPDATE agent_fsm.conversations SET seq = 2")
            writes = asyncio.gather(
                store.append("c", notes(1, 1)), store.append("d", notes(0, 1)), return_exceptions=True
            )
            await until(lambda: is_blocked(postgres_url))
        assert [type(result) for result in await writes] == [errors.ConflictError, type(None)]


async def test_watchers_share_one_connection_that_ends_with_the_last(postgres_url):
    def listening():
        return execute(postgres_url, f"SELECT 1 {OWN_BACKENDS} AND query LIKE 'LISTEN%'")

    async with aclosing(PostgresStore(postgres_url)) as store:
        stops = await asyncio.gather(*(store.watch(print) for _ in range(5)))
        assert len(listening()) == 1
        for stop in stops:
            stop()
        await until(lambda: not listening())
        notices = []
        stop = await store.watch(notices.append)
        execute(postgres_url, "NOTIFY agent_fsm")
        execute(postgres_url, f"SELECT pg_terminate_backend(pid) {OWN_BACKENDS}")
        await until(lambda: notices == [None])
        stop()


async def test_a_subscriber_in_another_host_sees_tokens_before_the_reply_is_stored(postgres_url):
    gate = Gate()
    async with host_on(postgres_url, ["Once upon", gate, " a time"]) as owner, host_on(postgres_url) as other:
        watching = (await other.open("c")).subscribe(deltas=True)
        await (await owner.open("c")).submit("go")
        said = ""
        async for event in watching:
            said += event.text if isinstance(event, events.TextDelta) else ""
            if said == "Once upon":
                gate.open()
            if isinstance(event, events.ModelResponded):
                break
    assert event.message.text == "Once upon a time" and event.message.text.startswith(said)


@pytest.mark.parametrize("kind", [b"MessageAccepted", b"ToolStarted", b"TurnEnded"])
async def test_a_commit_whose_reply_is_lost_counts_once(postgres, postgres_url, kind):
    ran = []
    async with (
        through_cable(postgres, postgres_url) as (cable, url),
        host_on(url, call("pay"), "Paid.", tools=[tool(lambda: ran.append(1), name="pay")]) as host,
    ):
        machine = await host.open("c")
        cable.cut_after = kind
        assert (await machine.process_message("go")).text == "Paid."
        assert (cable.cuts, ran) == (1, [1])
        assert_sound(await host.store.read("c"))


async def test_a_turn_an_input_and_a_subscriber_all_come_through_a_restart(own_postgres):
    gate, url = Gate(), own_postgres.url()
    async with (
        host_on(url, call("pay"), "Paid.", echo, tools=[tool(gate.__call__, name="pay")]) as owner,
        host_on(url, echo) as other,
    ):
        machine = await other.open("c")
        watching = machine.subscribe()
        first = await (await owner.open("c")).submit("one")
        await gate.reached.wait()
        await asyncio.to_thread(own_postgres.stop)
        gate.open()
        second = asyncio.create_task(machine.process_message("two"))
        await asyncio.to_thread(own_postgres.restart, 0.5)
        assert texts([await first, await second]) == ["Paid.", "re: two"]
        journal = await other.store.read("c")
    assert [event async for event in watching if event.seq] == journal
    assert not any(isinstance(event, events.TurnResumed) for event in journal)
    assert_sound(journal)


@pytest.mark.parametrize("comes_back", [True, False])
async def test_after_a_restart_an_owner_has_a_moment_to_lock_again_and_is_fenced_if_it_misses_it(
    own_postgres, comes_back
):
    gate, ran = Gate(), []
    pay = tool(lambda: ran.append(1), name="pay")
    async with (
        through_cable(own_postgres, own_postgres.url()) as (cable, url),
        host_on(url, [gate, call("pay")], "the owner's", tools=[pay]) as owner,
    ):
        ticket = await (await owner.open("c")).submit("go")
        await gate.reached.wait()
        cable.plugged = False
        await asyncio.to_thread(own_postgres.restart)
        async with host_on(own_postgres.url(), "the other's") as other:
            recovery = asyncio.create_task(other.recover())
            await (asyncio.sleep(lease.GRACE / 4) if comes_back else recovery)
            cable.plugged = True
            assert await recovery == ([] if comes_back else ["c"])
        gate.open()
        assert ((await ticket).text, ran) == (("the owner's", [1]) if comes_back else ("the other's", []))
        assert_sound(await owner.store.read("c"))


async def test_a_long_outage_is_reported_and_then_got_over(own_postgres, monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE", 0.3)
    async with host_on(own_postgres.url(), echo) as host:
        machine = await host.open("c")
        await asyncio.to_thread(own_postgres.stop)
        with pytest.raises(
            errors.StoreError, match=r"postgresql://127.0.0.1:\d+/postgres can't be used.*same message_id"
        ):
            await machine.submit("hi", message_id="1")
        await asyncio.to_thread(own_postgres.start)
        assert (await machine.process_message("hi", message_id="1")).text == "re: hi"


BUSY = """
import asyncio, sys
from tests.stores.test_postgres import host_on

async def main():
    machine = await host_on(sys.argv[1], "ok", repeat=True).open("c")
    while True:
        await asyncio.gather(machine.submit("x"), machine.process_message("y"))
        print(flush=True)

asyncio.run(main())
"""


async def test_a_frozen_process_blocks_nobody_and_a_dead_ones_work_is_taken(postgres_url):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", BUSY, postgres_url, stdout=subprocess.PIPE, cwd=ROOT
    )
    async with host_on(postgres_url, echo, repeat=True) as host:
        try:
            machine = await host.open("c")
            assert await process.stdout.readline()
            for number in range(15):
                process.send_signal(signal.SIGCONT)
                await asyncio.sleep(0.003 * number)
                process.send_signal(signal.SIGSTOP)
                await asyncio.wait_for(machine.submit("from outside"), 20)
        finally:
            process.kill()
            await process.communicate()
        assert (await machine.process_message("last")).text == "re: last"
        assert_sound(await host.store.read("c"))
