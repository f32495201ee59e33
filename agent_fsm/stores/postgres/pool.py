"""Connections to Postgres, and getting them back after it has been away. This is the only module to import psycopg.

Every statement commits by itself, so a process that freezes holds no transaction and no row lock.
"""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import Any, TypeAlias

import anyio
import psycopg
from psycopg.conninfo import conninfo_to_dict

from agent_fsm.core.errors import ConfigurationError, StoreError
from agent_fsm.stores.codec import FORMAT_VERSION, check_version
from agent_fsm.stores.postgres import schema, sql

Connection: TypeAlias = psycopg.AsyncConnection[tuple[Any, ...]]

PATIENCE = 10.0
"""Seconds for which a statement is tried again, once a database that had been reached has gone."""
_PAUSE = 0.1
_POOL_SIZE = 4
_DEFAULTS = {
    "fallback_application_name": "agent_fsm",
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}


class OutageError(StoreError):
    """The database went away, and stayed away for longer than a call waits."""


class Link:
    """A few connections, made on demand.

    psycopg's own pool ties tasks to one event loop, and reports a wrong password as a timeout.
    """

    def __init__(self, url: str, *, read_only: bool) -> None:
        given = _parse(url)
        self.name = f"postgresql://{':'.join(given[key] for key in ('host', 'port') if key in given)}"
        self.name += f"/{given.get('dbname', '')}"
        self.identity = ""
        """What tells this store from any other. It is known from the first connection on."""
        self.version = 0
        self.back_at = -math.inf
        """When the database was last reached after a connection had been lost, on the monotonic clock."""
        self._settings: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        self._read_only, self._lost = read_only, False
        self._idle: list[Connection] = []
        self._slots = anyio.Semaphore(_POOL_SIZE, fast_acquire=True)

    async def run(self, statement: str, values: Mapping[str, Any] | None = None, *, retry: bool = True) -> list[Any]:
        """The rows of one statement. With `retry` it must be safe to repeat, as a commit may go unreported."""
        give_up = time.monotonic() + PATIENCE
        while True:
            try:
                async with self._slots:
                    return await self._run(statement, values)
            except psycopg.Error as error:
                # An error that the server itself reported has a code, and only class 57 means that it is going.
                gone = isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(
                    ("08", "57P")
                )
                if gone:
                    await self.note_loss()
                if not (gone and retry and self.identity):
                    raise self.explain(error) from None
                if time.monotonic() > give_up:
                    raise OutageError(str(self.explain(error))) from None
            await asyncio.sleep(_PAUSE)

    async def select(self, statement: Callable[[int], sql.Statement]) -> list[Any]:
        """The rows of a statement that depends on the tables' format."""
        if not self.identity:
            await self.run("SELECT 1")
        while True:
            version = self.version
            rows = await self.run(*statement(version))
            if version == FORMAT_VERSION:
                return rows
            # Another process may have upgraded the tables, and written what the old statement would misread.
            ((self.version, _),) = await self.run(schema.FORMAT)
            check_version(self.version, self.name)
            if self.version == version:
                return rows

    async def _run(self, statement: str, values: Mapping[str, Any] | None) -> list[Any]:
        db = self._idle.pop() if self._idle else await self.connect()
        try:
            rows = await (await db.execute(statement, values, binary=True)).fetchall()
        except BaseException:
            await db.close()
            raise
        self._idle.append(db)
        return rows

    async def connect(self) -> Connection:
        db = await psycopg.AsyncConnection.connect(autocommit=True, **self._settings)
        try:
            await db.execute(sql.SESSION + (sql.READ_ONLY if self._read_only else ""))
            if not self.identity:
                self.version, self.identity = await schema.prepare(db, self.name, read_only=self._read_only)
        except BaseException:
            await db.close()
            raise
        if self._lost:
            self._lost, self.back_at = False, time.monotonic()
        return db

    async def note_loss(self) -> None:
        """A connection has gone, so the idle ones probably have too."""
        self._lost = True
        await self.aclose()

    def explain(self, error: psycopg.Error) -> StoreError:
        # The error itself is not chained, as it holds the connection's settings, and may quote a conversation.
        cause = error.diag.message_primary or str(error).partition("\n")[0]
        return StoreError(f"The store {self.name} can't be used: {' '.join(cause.split()).rstrip('.')}.")

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().close()


class Session:
    """A connection that is kept for what `statement` sets up on it, and is made again whenever it is lost.

    `hear` gets each notification, and None when some may have been missed.
    """

    def __init__(self, link: Link, statement: str, hear: Callable[[str | None], None] = lambda _: None) -> None:
        self._link, self._statement, self._hear = link, statement, hear
        self._settled = asyncio.Event()
        self.task = asyncio.Task(self._keep(), context=Context(), name="agent_fsm postgres")
        self.task.add_done_callback(lambda _: self._settled.set())

    async def ready(self) -> None:
        """Wait for the first connection, or raise why there is none."""
        await self._settled.wait()
        if self.task.done():
            raise (not self.task.cancelled() and self.task.exception()) or StoreError("The store was closed.")

    async def _keep(self) -> None:
        link = self._link
        await link.run("SELECT 1")
        while True:
            try:
                async with await link.connect() as db:
                    await db.execute(self._statement)
                    if self._settled.is_set():
                        self._hear(None)
                    self._settled.set()
                    async for notification in db.notifies():
                        self._hear(notification.payload)
            except psycopg.Error as error:
                if not self._settled.is_set():
                    raise link.explain(error) from None
                await link.note_loss()
            await asyncio.sleep(_PAUSE)


def _parse(url: str) -> dict[str, str]:
    """libpq's errors quote what it could not read, and it takes part of a badly written password for the address."""
    try:
        given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        given = None
    if (
        given is None
        or not url.startswith(("postgresql://", "postgres://"))
        or any("@" in given.get(key, "") for key in ("host", "port", "dbname"))
    ):
        raise ConfigurationError(
            "The store's URL can't be read. Write postgresql://user:password@host:port/database, "
            "with any of @ / ? % in the password percent-encoded, and only options that libpq knows."
        )
    return given
