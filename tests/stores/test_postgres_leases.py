"""Whose turns may be taken on Postgres, when connections drop or can't be made."""

import asyncio
import gc
import math
from contextlib import aclosing

import pytest

from agent_fsm import PostgresStore, errors, events, tool
from agent_fsm.stores.postgres import lease, pool, sql
from agent_fsm.testing import call
from tests.services import execute
from tests.stores.test_postgres import host_on, through_cable
from tests.support import Gate, echo, until


@pytest.fixture
async def store(postgres_url):
    async with aclosing(PostgresStore(postgres_url)) as store:
        yield store


def is_missed(url):
    return execute(url, "SELECT 1 FROM agent_fsm.leases WHERE missing_since IS NOT NULL")


def add_dead_host(url, key):
    execute(url, f"INSERT INTO agent_fsm.leases VALUES ({key})")
    return f"{key:016x}"


async def test_a_host_keeps_its_turn_through_one_dropped_connection_after_another(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr(lease, "GRACE", 60)
    gate = Gate()
    pay = tool(gate.__call__, name="pay")
    async with (
        through_cable(postgres, postgres_url) as (cable, url),
        host_on(f"{url}?application_name=owner", call("pay"), "Paid.", tools=[pay]) as owner,
        host_on(postgres_url, "Taken.") as other,
    ):
        ticket = await (await owner.open("c")).submit("go")
        await gate.reached.wait()
        for _ in range(2):
            cable.plugged = False
            backends = "FROM pg_stat_activity WHERE application_name = 'owner'"
            execute(postgres_url, f"SELECT pg_terminate_backend(pid, 5000) {backends}")
            recovery = asyncio.create_task(other.recover())
            await until(lambda: is_missed(postgres_url))
            cable.plugged = True
            assert await recovery == []
            await until(lambda: not is_missed(postgres_url))
        gate.open()
        assert (await ticket).text == "Paid."
        assert not any(isinstance(event, events.TurnResumed) for event in await other.store.read("c"))


async def test_a_dead_host_is_waited_for_once_by_everyone_together(store, postgres_url, monkeypatch):
    monkeypatch.setattr(lease, "GRACE", 60)
    await store.list()
    dead = add_dead_host(postgres_url, 7)
    asking = asyncio.gather(*(store.ownership().may_take(str(number), dead) for number in range(3)))
    await until(lambda: is_missed(postgres_url))
    assert not asking.done()
    monkeypatch.setattr(lease, "GRACE", 0.3)
    assert await asking == [True] * 3
    monkeypatch.setattr(lease, "_LOOK_AGAIN", math.inf)  # From here on, any wait is for ever.
    async with aclosing(PostgresStore(postgres_url)) as later:
        ownership = later.ownership()
        assert all(await asyncio.gather(*(ownership.may_take(str(number), dead) for number in range(1000))))


async def test_a_host_that_has_closed_is_not_waited_for(store, monkeypatch):
    monkeypatch.setattr(lease, "GRACE", 3600)
    closed = store.ownership()
    name = await closed.name()
    await closed.aclose()
    assert await store.ownership().may_take("c", name)


async def test_a_host_that_is_dropped_without_closing_loses_its_lock(store, monkeypatch):
    monkeypatch.setattr(lease, "GRACE", 0)
    name = await store.ownership().name()
    gc.collect()
    async with asyncio.timeout(20):
        while not await store.ownership().may_take("c", name):
            await asyncio.sleep(0.01)


async def test_new_hosts_forget_one_that_has_long_been_dead(store, postgres_url, monkeypatch):
    monkeypatch.setattr(sql, "FORGET_DEAD_HOSTS", sql.FORGET_DEAD_HOSTS.replace("3600", "0"))
    await store.list()
    add_dead_host(postgres_url, 7)
    async with aclosing(store.ownership()) as first, aclosing(store.ownership()) as second:
        live = [await first.name(), await second.name()]  # One finds it missing, and the next forgets it.
        leases = execute(postgres_url, "SELECT key, missing_since FROM agent_fsm.leases")
        assert set(leases) == {(int(name, 16), None) for name in live}


@pytest.fixture
def limited(postgres, postgres_url):
    """The URL of a role that may have two connections, and a function that lifts the limit."""
    role = postgres_url.rpartition("/")[2]
    execute(postgres_url, f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.password}' CONNECTION LIMIT 2")
    execute(postgres_url, f"GRANT CREATE ON DATABASE {role} TO {role}")
    url = postgres_url.replace("agent:", f"{role}:")
    return url, lambda: execute(postgres_url, f"ALTER ROLE {role} CONNECTION LIMIT -1")


async def test_a_first_turn_waits_for_a_connection_to_be_free(postgres, limited):
    def refusals():
        return (postgres.folder / "log").read_text().count("too many connections")

    url, lift = limited
    async with host_on(url, echo) as host:
        machine = await host.open("c")
        before = refusals()
        reply = asyncio.create_task(machine.process_message("hi"))
        await until(lambda: refusals() > before + 1)
        lift()
        assert (await reply).text == "re: hi"


async def test_a_lock_that_could_not_be_taken_can_be_asked_for_again(limited, store, monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE", 0.1)
    url, lift = limited
    async with aclosing(PostgresStore(url)) as full, aclosing(full.ownership()) as ownership:
        stop = await full.watch(print)
        with pytest.raises(errors.StoreError, match="too many connections"):
            await ownership.name()
        lift()
        assert not await store.ownership().may_take("c", await ownership.name())
        stop()
