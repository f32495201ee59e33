import asyncio
import hashlib
import sqlite3
import subprocess
import sys
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path

import pytest

from agent_fsm import AgentHost, SQLiteStore, errors
from agent_fsm.core.conversation import Conversation
from agent_fsm.stores.base import Notice
from agent_fsm.stores.sqlite import changes
from tests.stores.test_conformance import assignment, notes
from tests.support import agent_for, echo, texts, until

ROOT = Path(__file__).parents[2]


async def chat(path, *messages, id="c"):
    async with AgentHost(agent_for(echo, repeat=True), store=SQLiteStore(path)) as host:
        machine = await host.open(id)
        for message in messages:
            await machine.process_message(message)
    return machine


@asynccontextmanager
async def watched(folder):
    """Two stores on one file, and the notices that the first gives."""
    notices = []
    async with aclosing(SQLiteStore(folder / "s.db")) as watcher, aclosing(SQLiteStore(folder / "s.db")) as other:
        stop = await watcher.watch(notices.append)
        yield watcher, other, notices
        stop()


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def test_the_files_are_private_and_the_journal_mode_is_wal(tmp_path):
    path = tmp_path / "new folder?#%" / "store.db"
    async with AgentHost(agent_for("ok"), store=SQLiteStore(path)) as host:
        await (await host.open("c")).process_message("x")
        assert len(files := list(path.parent.iterdir())) == 4 and not any(file.stat().st_mode & 0o077 for file in files)
        assert await host.store._thread.run(lambda file: file.db.execute("PRAGMA synchronous").fetchone()) == (2,)
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


async def make_newer(path):
    await chat(path, "x")
    sql(path, "PRAGMA user_version = 99")


async def make_foreign(path):
    sql(path, "CREATE TABLE orders (id)")


async def make_text(path):
    path.write_text("Not a database at all.\n" * 20)


async def make_truncated(path):
    await chat(path, *["x" * 5000] * 10)
    path.write_bytes(path.read_bytes()[:20_000])


async def make_garbled(path):
    await chat(path, "x")
    path.write_bytes(path.read_bytes().replace(b'"type":"TurnEnded"', b'"type":"TurnE#ded"'))


async def make_holed(path):
    await chat(path, "x", "y")
    sql(path, "DELETE FROM appends WHERE seq = 7")


async def make_shortened(path):
    await chat(path, "x", "y")
    sql(path, "DELETE FROM appends WHERE seq = 14")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (make_newer, "format 99"),
        (make_foreign, "another program's"),
        (make_text, "not a database"),
        (make_truncated, "malformed"),
        (make_garbled, "can't be read"),
        (make_holed, "damaged"),
        (make_shortened, "damaged"),
    ],
)
async def test_a_newer_foreign_or_damaged_file_gives_a_clear_error_and_is_left_untouched(make, cause, tmp_path):
    await make(path := tmp_path / "store.db")
    before = hashlib.sha256(path.read_bytes()).digest()
    with pytest.raises(errors.StoreError, match=cause):
        await chat(path, "hello")
    assert hashlib.sha256(path.read_bytes()).digest() == before


async def test_one_damaged_conversation_does_not_stop_the_rest(tmp_path):
    await make_garbled(path := tmp_path / "store.db")
    assert texts((await chat(path, "x", id="other")).history) == ["x", "re: x"]


async def test_a_path_that_cannot_be_a_store_is_named(tmp_path):
    with pytest.raises(errors.StoreError, match=tmp_path.name):
        await chat(tmp_path, "x")
    with pytest.raises(errors.StoreError, match="no store at"):
        await SQLiteStore(tmp_path / "missing.db", read_only=True).list()
    assert list(tmp_path.iterdir()) == []


async def test_a_read_only_store_follows_a_writer_and_cannot_write(tmp_path):
    await chat(path := tmp_path / "store.db", "one")
    async with AgentHost(agent_for(), store=SQLiteStore(path, read_only=True)) as host:
        machine = await host.open("c")
        moves = machine.subscribe_to_state_changes()
        await chat(path, "two")
        assert [(await anext(moves)).trigger for _ in range(3)] == ["enqueue", "dequeue", "finish"]
        with pytest.raises(errors.StoreError, match="readonly"):
            await machine.submit("three")


async def test_a_paused_reader_holds_no_lock(tmp_path):
    await chat(path := tmp_path / "store.db", *["x"] * 100)
    async with AgentHost(agent_for(), store=SQLiteStore(path)) as reader:
        replay, listing = (await reader.open("c")).subscribe(after=0), reader.archive.scan()
        await anext(replay), await anext(listing)
        await chat(path, "y")
        await until(lambda: sql(path, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)])
        await listing.aclose()


async def test_each_message_is_stored_once_and_deleting_leaves_no_trace(tmp_path):
    path = tmp_path / "store.db"
    await chat(path, *(f"needle{n:03}".ljust(196, ".") for n in range(200)))
    assert path.read_bytes().count(b'"needle007') == 1 and path.stat().st_size < 400_000
    async with AgentHost(agent_for("ok"), store=SQLiteStore(path)) as host:
        await (await host.open("c")).process_message("needle in the log")
        await host.archive.delete("c")
        assert not any(b"needle" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


async def test_a_deleted_id_leaves_no_trace_while_another_store_watches(tmp_path):
    async with watched(tmp_path) as (watcher, other, notices):
        await other.append("ada@example.com", assignment(0, "clerk"))
        await watcher.read("ada@example.com")
        await other.delete("ada@example.com")
        await until(lambda: Notice("ada@example.com", 0) in notices)
        assert not any(b"ada@" in file.read_bytes() for file in tmp_path.iterdir())


async def test_each_deletion_gets_its_own_notice_even_if_the_id_is_used_again_between_two_polls(tmp_path):
    async with watched(tmp_path) as (watcher, other, notices):
        for id in "abc":
            await other.append(id, notes(0, 2))
        await until(lambda: len(notices) == 3)
        notices.clear()
        watcher._thread.pause()
        try:
            await other.delete("c")
            await other.append("c", notes(0, 2))
            await other.delete("a")
            await other.append("b", notes(2, 1))
        finally:
            watcher._thread.resume()
        await until(lambda: len(notices) >= 4)
        assert notices == [Notice("c", 0), Notice("a", 0), Notice("b", 3), Notice("c", 2)]


async def test_a_watcher_that_has_had_to_forget_ids_says_once_that_notices_may_be_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "MAX_REMEMBERED", 3)
    async with watched(tmp_path) as (_, other, notices):
        for id in "abcd":
            await other.append(id, notes(0, 1))
        await until(lambda: len(notices) == 4)
        for id in "abd":
            await other.delete(id)
        await until(lambda: Notice("d", 0) in notices)
        assert notices[4:] == [None, Notice("d", 0)]


def test_an_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.7.17")
    with pytest.raises(errors.StoreError, match=r"needs SQLite 3\.16 or later, and this Python has 3\.7\.17"):
        SQLiteStore(tmp_path / "store.db")


async def test_appends_of_many_conversations_share_commits(tmp_path):
    statements = []
    async with AgentHost(agent_for("ok", repeat=True), store=SQLiteStore(tmp_path / "store.db")) as host:
        machines = [await host.open(str(n)) for n in range(200)]
        await host.store._thread.run(lambda file: file.db.set_trace_callback(statements.append))
        await asyncio.gather(*(machine.process_message("x") for machine in machines))
    assert 0 < statements.count("COMMIT") < sum(s.startswith("INSERT INTO appends") for s in statements) / 2


async def test_processes_may_create_the_same_file_at_once(tmp_path):
    program = "import asyncio, sys; from tests.stores.test_sqlite import chat; asyncio.run(chat(sys.argv[1], 'x', 'y'))"
    processes = [subprocess.Popen([sys.executable, "-c", program, tmp_path / "store.db"], cwd=ROOT) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert len((await chat(tmp_path / "store.db")).history) == 16


async def test_a_full_disk_loses_nothing_that_was_acknowledged(tmp_path):
    program = """
import asyncio, os, resource, signal, sys
from agent_fsm import AgentHost, SQLiteStore, errors
from tests.support import agent_for, echo
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
async def main():
    machine = await AgentHost(agent_for(echo, repeat=True), store=SQLiteStore(sys.argv[1])).open("c")
    for number in range(1000):
        try:
            await machine.submit(f"{number} " + "x" * 2000, message_id=str(number))
        except errors.StoreError:
            os._exit(0)
        print(number, flush=True)
    os._exit(1)
asyncio.run(main())
"""
    path = tmp_path / "store.db"
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True, cwd=ROOT)
    await chat(path, "after")
    outcomes = Conversation.replay(await SQLiteStore(path).read("c")).outcomes
    assert done.stdout and [outcomes[id].status for id in done.stdout.split()] == ["answered"] * (len(outcomes) - 1)


async def test_a_read_only_store_lets_go_of_a_deleted_file_and_follows_the_next(tmp_path):
    await chat(path := tmp_path / "store.db", "old", "older")
    notices = []
    async with aclosing(SQLiteStore(path, read_only=True)) as reader:
        stop = await reader.watch(notices.append)
        path.unlink()
        await until(lambda: notices == [None])
        with pytest.raises(errors.StoreError, match="no store"):
            await reader.read("c")
        await chat(path, "new")
        await until(lambda: Notice("c", 7) in notices)
        assert texts(Conversation.replay(await reader.read("c")).transcript.messages) == ["new", "re: new"]
        stop()
