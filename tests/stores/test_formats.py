"""What earlier releases stored. The files in formats/ are never regenerated: a new format adds its own."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import aclosing, closing
from itertools import pairwise
from pathlib import Path

import psycopg
import pytest

from agent_fsm import AgentHost, Archive, MemoryStore, PostgresStore, Query, SQLiteStore, errors
from agent_fsm.stores import codec
from agent_fsm.testing import FakeClock
from tests import rich
from tests.services import execute
from tests.stores.test_conformance import assignment, notes
from tests.stores.test_postgres import is_blocked
from tests.stores.unfinished import IDS, unfinished_agent
from tests.support import assert_sound, until

FORMATS = Path(__file__).parent / "formats"


def encoded(journal):
    """Unlike equality, this includes every field."""
    return [codec.encode(event) for event in journal]


@pytest.mark.parametrize("version", range(1, codec.FORMAT_VERSION + 1))
async def test_a_file_and_an_export_in_each_released_format_open_whole(version, tmp_path):
    store = SQLiteStore(shutil.copy(FORMATS / f"{version}.db", tmp_path))
    journal, imported = await store.read("rich"), MemoryStore()
    await Archive(imported).import_file(FORMATS / f"{version}.jsonl")
    assert encoded(await imported.read("rich"))[:-1] == encoded(journal)
    conversation = assert_sound(journal)
    asked = [each.text for each in conversation.transcript.messages if each.role == "user" and not each.withheld]
    assert asked == [
        "Hello",
        "tools",
        "busy",
        "refuse",
        "long",
        "approve",
        "steer",
        "delegate",
        *(["consult", "fan"] if version > 1 else []),
        "stuck",
        "interrupt",
        "move",
        "goodbye",
    ]
    assert sorted(conversation.data["keys"]) == ["charge", "charge", "enter", "exit", "lookup", "refund", "run"]
    async with AgentHost(rich.rich_agent([], renamed=True)[0], store=store) as host:
        machine = await host.open("rich")
        assert (machine.workflow_state, (await machine.process_message("again")).text) == ("Open", "Noted.")


def test_the_events_are_still_written_as_the_current_format_has_them():
    lines = [
        line for line in (FORMATS / f"{codec.FORMAT_VERSION}.jsonl").read_bytes().splitlines() if b'"type"' in line[:8]
    ]
    assert [codec.encode(event) for event in codec.decode(lines, "the fixture")] == lines


class OldFile:
    """A store in format 1. `keys` are the idempotency keys of the tool calls that were cut off."""

    def __init__(self, folder):
        self.path = Path(shutil.copy(FORMATS / "1-unfinished.db", folder))
        self.keys = {"child": "80f127a1-e4c3-52fe-8a13-b7238c7d0efd", "tool": "c9cb7bda-c1c8-5557-a7a2-c2101bf86b4e"}

    def store(self, **options):
        return SQLiteStore(self.path, **options)

    def sql(self, statement):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as db:
            return db.execute(statement.replace("agent_fsm.", "")).fetchall()

    def version(self):
        return self.sql("PRAGMA user_version")[0][0]


class OldDatabase:
    def __init__(self, url):
        self.url = url
        self.keys = {"child": "5a38a71c-aeca-5088-a68d-44fc4d3cd9b5", "tool": "79c70516-4c67-559a-a400-8bee1c2d5f50"}
        self.sql((FORMATS / "1-unfinished.sql").read_text())

    def store(self, **options):
        return PostgresStore(self.url, **options)

    def sql(self, statement):
        return execute(self.url, statement)

    def version(self):
        return self.sql("SELECT version FROM agent_fsm.format")[0][0]


@pytest.fixture(params=["sqlite", "postgres"])
def old(request, tmp_path):
    return OldFile(tmp_path) if request.param == "sqlite" else OldDatabase(request.getfixturevalue("postgres_url"))


async def assert_goes_on(store, keys):
    (held,) = await store.deadlines()
    clock = FakeClock(held.deadline - 1)
    async with AgentHost(unfinished_agent(), store=store, clock=clock) as host:
        assert await host.recover() == ["child", "tool"]
        for id, key in keys.items():
            assert (await (await host.open(id)).process_message(id, message_id=id)).text == key
        paused = await host.open("approval")
        assert (await paused.approve(paused.pending_approvals[0].id)).text == "refunded"
        waiting = await host.open("deadline")
        assert waiting.workflow_state == "Held"
        await clock.advance(2)
        await until(lambda: waiting.workflow_state == "Expired")
        await waiting.wait_until_idle()
        for info in await store.list():
            assert_sound(await store.read(info.id))


async def test_paused_and_cut_off_turns_in_format_1_go_on_with_the_same_keys(old):
    rows = set(old.sql("SELECT conversation, seq, events FROM agent_fsm.appends"))
    await assert_goes_on(old.store(), old.keys)
    assert old.version() == 2
    assert set(old.sql("SELECT conversation, seq, events FROM agent_fsm.appends WHERE format = 1")) == rows


async def test_exports_of_them_go_on_too(tmp_path):
    store = MemoryStore()
    for id in IDS:
        await Archive(store).import_file(FORMATS / f"1-unfinished-{id}.jsonl", resume=True)
    await assert_goes_on(store, OldFile(tmp_path).keys)


@pytest.mark.parametrize("read_only", [True, False])
async def test_an_old_event_continues_if_it_has_the_time_of_the_one_before_wherever_a_read_starts(old, read_only):
    # A copied journal is cut into rows by length, so two rows may share a time.
    lines = [
        b'{"type":"CancelRequested","seq":%d,"time":%d,"reason":""}' % pair for pair in enumerate([1, 1, 1, 2, 2], 1)
    ]
    old.sql("DELETE FROM agent_fsm.appends WHERE conversation = 1")
    old.sql("UPDATE agent_fsm.conversations SET id = 'copy', seq = 5 WHERE number = 1")
    for start, seq in [(0, 2), (2, 3), (3, 5)]:
        data = b",".join(lines[start:seq]).hex()
        rest = f"x'{data}'" if isinstance(old, OldFile) else f"0, decode('{data}', 'hex')"
        old.sql(f"INSERT INTO agent_fsm.appends VALUES (1, {start}, {seq}, {rest})")
    expected = [None, True, True, None, True]
    async with aclosing(old.store(read_only=read_only)) as store:
        if not read_only:
            await store.append("copy", notes(5, 2, time=2))
            expected += [None, None]
        for after in range(9):
            for limit in (None, 1, 2):
                assert [event.continues for event in await store.read("copy", after, limit)] == expected[after:][:limit]


async def test_an_old_export_only_gains_continues_and_loses_empty_images():
    store = MemoryStore()
    await Archive(store).import_file(FORMATS / "1.jsonl")
    header, *lines = map(json.loads, (FORMATS / "1.jsonl").read_bytes().replace(b'"images":[],', b"").splitlines())
    expected = lines[: header["events"]]
    for before, event in pairwise(expected):
        if event["time"] == before["time"]:
            event["continues"] = True
        if event["type"] in ("ModelResponded", "HistorySummarised") and not event["usage"]:
            event["usage"] = {"bill": "unknown"}
    assert [json.loads(line) for line in encoded(await store.read("rich"))[:-1]] == expected


async def test_a_read_only_store_reads_format_1_whole_and_follows_an_upgrade(old):
    async def everything(store):
        infos = await store.list()
        return infos, await store.deadlines(), [encoded(await store.read(info.id)) for info in infos]

    notices = []
    async with aclosing(old.store(read_only=True)) as reader, aclosing(old.store()) as writer:
        stop = await reader.watch(notices.append)
        before = await everything(reader)
        assert [info.agent for info in before[0]] == [None] * 5
        assert await reader.list(Query(agent="")) == []
        assert old.version() == 1
        if isinstance(old, OldFile):
            assert old.path.read_bytes() == (FORMATS / "1-unfinished.db").read_bytes()
        assert await everything(writer) == before
        await writer.append("new", [*assignment(0, "clerk"), *notes(1, 1)])
        await until(lambda: notices)
        assert [event.continues for event in await reader.read("new")] == [None, None]
        assert [info.id for info in await reader.list(Query(agent="clerk"))] == ["new"]
        stop()


async def test_stores_that_start_at_once_upgrade_once(old):
    async def begin(number):
        async with aclosing(old.store()) as store:
            await store.append(f"new {number}", assignment(0, "clerk"))

    await asyncio.gather(*map(begin, range(8)))
    assert old.sql("SELECT count(*), count(agent) FROM agent_fsm.conversations") == [(13, 8)]


async def test_upgraded_tables_are_like_new_ones(old, tmp_path, request):
    if isinstance(old, OldFile):
        new = OldFile(tmp_path)
        new.path = tmp_path / "new.db"
        shape = (
            "SELECT m.name, c.* FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c WHERE m.type != 'trigger'"
        )
    else:
        new = OldDatabase(request.getfixturevalue("postgres").new_database())
        new.sql("DROP SCHEMA agent_fsm CASCADE")
        shape = """
            SELECT concat_ws(' ', table_name, column_name, ordinal_position, data_type, column_default, collation_name)
            FROM information_schema.columns WHERE table_schema = 'agent_fsm'
            UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'agent_fsm'"""
    for place in (old, new):
        async with aclosing(place.store()) as store:
            await store.list()
    assert set(old.sql(shape)) == set(new.sql(shape))


async def test_a_process_that_still_writes_format_1_is_told_to_restart(old):
    async with aclosing(old.store()) as store:
        before = await store.list()
        if isinstance(old, OldFile):
            writes = [
                "INSERT INTO conversations (id, state, seq, updated) VALUES ('new', 'Ready', 1, 1)",
                "UPDATE conversations SET seq = 9, updated = 1 WHERE number = 1",
                "DELETE FROM conversations WHERE number = 1",
            ]
            for write in writes:
                with (
                    pytest.raises(sqlite3.Error, match=r"upgraded to format 2\. Restart"),
                    closing(sqlite3.connect(old.path)) as db,
                ):
                    db.execute(write)
        else:
            with pytest.raises(psycopg.Error, match=r"upgraded to format 2\. Restart"):
                old.sql("""SELECT agent_fsm.append('new', 0, '{"seq": 1}', 0, '')""")
        assert await store.list() == before


KILLED_BEFORE_THE_COMMIT = """
import asyncio, os, sqlite3, sys
from agent_fsm import SQLiteStore

def connect(*arguments, connect=sqlite3.connect, **options):
    db = connect(*arguments, **options)
    db.execute("PRAGMA cache_size = 0")  # So that the unfinished work reaches the disk.
    db.set_trace_callback(lambda statement: statement == "COMMIT" and os._exit(9))
    return db

sqlite3.connect = connect
asyncio.run(SQLiteStore(sys.argv[1]).list())
"""


async def test_an_upgrade_that_waits_for_a_backup_lets_others_by_and_tries_again(postgres_url):
    old = OldDatabase(postgres_url)
    async with aclosing(old.store()) as store:
        with psycopg.connect(old.url) as backup:
            backup.execute("SELECT FROM agent_fsm.appends")
            opening = asyncio.create_task(store.list())
            await until(lambda: is_blocked(old.url))
            assert old.sql("SELECT count(*) FROM agent_fsm.conversations") == [(5,)]
        assert len(await opening) == 5


async def test_an_upgrade_that_is_killed_part_way_changes_nothing(old):
    if isinstance(old, OldFile):
        killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_THE_COMMIT, old.path], cwd=FORMATS.parents[2])
        assert killed.returncode == 9
    else:
        with psycopg.connect(old.url) as backup:
            backup.execute("SELECT FROM agent_fsm.appends")  # The upgrade alters the other table, and then waits.
            opening = asyncio.create_task(old.store().list())
            await until(lambda: old.sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted"))
            with pytest.raises(errors.StoreError):
                await opening
    assert old.version() == 1
    assert len(old.sql("SELECT * FROM agent_fsm.conversations")[0]) == 8
    await assert_goes_on(old.store(), old.keys)
