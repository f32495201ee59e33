"""Postgres through a real pooler."""

import asyncio
import io
from contextlib import ExitStack, aclosing
from functools import partial

import psycopg
import pytest

from agent_fsm import Archive, PostgresStore, errors
from tests.conftest import running
from tests.services import PgBouncer, execute
from tests.stores.test_formats import OldDatabase
from tests.stores.test_postgres import host_on
from tests.support import echo, until

TRACES = """
SELECT name FROM pg_settings WHERE source = 'session'
    AND name NOT IN ('application_name', 'client_encoding', 'transaction_isolation')
UNION ALL SELECT statement FROM pg_prepared_statements
UNION ALL SELECT pg_listening_channels()
UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""
"""What a client has left on a server connection. PgBouncer sets the first two settings, and the third is reset
by every transaction."""


@pytest.fixture
def pooled(postgres, postgres_url):
    """Start a pooler with some settings, and give the database's URL through it."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(running(partial(PgBouncer, postgres, **settings))).url(
            postgres_url
        )


def traces(url, connections):
    """Open transactions hold a server connection each, so this looks at that many, and makes them if need be."""
    with ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(connections)]
        return [row for client in clients for row in client.execute(TRACES)]


async def test_the_archive_works_in_transaction_mode_and_leaves_no_trace(pooled, postgres_url):
    OldDatabase(postgres_url)
    url = pooled(pool_mode="transaction", default_pool_size=1)
    async with aclosing(PostgresStore(url, read_only=True)) as reader, aclosing(PostgresStore(url)) as writer:
        for number in range(8):  # psycopg would prepare a statement on its sixth use.
            assert len([info async for info in Archive(reader).scan()]) == 5
            await Archive(reader).export("child", io.BytesIO())
            await Archive(writer).fork("tool", f"fork {number}")
            await Archive(writer).delete(f"fork {number}")
    assert traces(url, 1) == []
    execute(url, "CREATE TABLE another_programs (id int)")


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize(("size", "round_robin"), [(1, 0), (2, 0), (2, 1), (3, 1)])
async def test_a_host_refuses_a_pooler_that_shares_connections(pooled, mode, size, round_robin):
    url = pooled(pool_mode=mode, default_pool_size=size, server_round_robin=round_robin)
    await asyncio.gather(*(asyncio.to_thread(execute, url, "SELECT pg_sleep(0.05)") for _ in range(size)))
    async with aclosing(PostgresStore(url)) as store:
        for start in (partial(store.watch, print), store.ownership().name):
            with pytest.raises(errors.ConfigurationError, match="direct URL, or a pool in session mode"):
                await start()
    if mode == "transaction":
        assert traces(url, size) == []


async def test_hosts_work_in_session_mode(pooled):
    url = pooled(pool_mode="session")
    async with host_on(url, echo) as one, host_on(url) as other:
        watching = await other.open("c")
        assert (await (await one.open("c")).process_message("hi")).text == "re: hi"
        await until(lambda: len(watching.history) == 2)
        ownership, rival = one.store.ownership(), other.store.ownership()
        name = await ownership.name()
        assert not await rival.may_take("c", name)
        await ownership.aclose()
        assert await rival.may_take("c", name)
