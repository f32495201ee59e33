"""A few connections for statements, and waiting out an outage. All of it runs on the background loop.

Every statement commits by itself, so a process that freezes holds no transaction and no row lock.

A pooler may lend the server's end of these connections to other programs between statements. So nothing is set on
them, and statements are prepared only on a connection that is known to be direct.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import psycopg
from psycopg import errors

from agent_fsm.core.errors import StoreError
from agent_fsm.stores.codec import FORMAT_VERSION, check_version
from agent_fsm.stores.postgres import schema, sql
from agent_fsm.stores.postgres.database import Connection, Database

PATIENCE = 10.0
"""Seconds for which a statement is tried again, once a database that had been reached has gone."""
PAUSE = 0.1
_SIZE = 4
_PREPARE_AFTER = 5

# The statement was rolled back, and may well succeed next time. The first of these is how a statement that was written
# for READ COMMITTED fails where the database's default is stricter.
_CONTENTION = (errors.SerializationFailure, errors.DeadlockDetected, errors.LockNotAvailable)


class OutageError(StoreError):
    """The database went away, and stayed away for longer than a call waits."""


class Pool:
    """Connections are made on demand. psycopg's own pool would report a wrong password as a timeout."""

    def __init__(self, database: Database, *, read_only: bool) -> None:
        self.database = database
        self.read_only = read_only
        self.reconnected_at = -math.inf
        """When the database was last reached after a connection had been lost, on the monotonic clock."""
        self._has_lost_connection = False
        self._identity = ""
        self._version = 0
        self._idle: list[Connection] = []
        self._slots = asyncio.Semaphore(_SIZE)

    async def open(self) -> str:
        """Make sure that the tables are ready, and return what tells this store from any other."""
        if not self._identity:
            await self.run("SELECT 1")
        return self._identity

    async def run(self, statement: str, values: Mapping[str, Any] | None = None, *, retry: bool = True) -> list[Any]:
        """The rows of one statement. With `retry` it must be safe to repeat, as a commit may go unreported."""
        return await self.attempt(partial(self._execute, statement, values), retry=retry)

    async def select(self, statement: Callable[[int], sql.Statement]) -> list[Any]:
        """The rows of a statement that depends on the format of the tables."""
        await self.open()
        while True:
            version = self._version
            rows = await self.run(*statement(version))
            if version == FORMAT_VERSION:
                return rows
            # Another process may have upgraded the tables, and written what the old statement misreads.
            ((latest, _),) = await self.run(schema.FORMAT)
            if latest == version:
                return rows
            check_version(latest, self.database.name)
            self._version = latest

    async def attempt[T](self, work: Callable[[], Awaitable[T]], *, retry: bool = True) -> T:
        """Do some work on the database, and do it again after an error that should pass. Raise only our own errors."""
        give_up = time.monotonic() + PATIENCE
        while True:
            try:
                return await work()
            except psycopg.Error as error:
                # Before the first connection, an outage can't be told from a wrong URL.
                is_outage = retry and bool(self._identity) and _is_outage(error)
                if not (is_outage or isinstance(error, _CONTENTION)):
                    raise StoreError(self.database.explain(error)) from None
                if time.monotonic() > give_up:
                    kind = OutageError if is_outage else StoreError
                    raise kind(self.database.explain(error)) from None
            await asyncio.sleep(PAUSE if is_outage else 0)

    async def discard(self, db: Connection) -> None:
        """Close a connection that has failed. If it was lost, the idle ones probably are too."""
        was_lost = db.broken
        await db.close()
        if was_lost:
            self._has_lost_connection = True
            await self.close_idle()

    async def close_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _execute(self, statement: str, values: Mapping[str, Any] | None) -> list[Any]:
        async with self._slots:
            db = self._idle.pop() if self._idle else await self._connect()
            try:
                if statement.startswith(sql.WALKS_AN_INDEX):
                    async with db.transaction():
                        await db.execute(sql.ONLY_INDEXES)
                        cursor = await db.execute(statement, values, binary=True)
                else:
                    cursor = await db.execute(statement, values, binary=True)
                rows = await cursor.fetchall()
            except _CONTENTION:
                self._idle.append(db)
                raise
            except BaseException:
                await self.discard(db)
                raise
            self._idle.append(db)
            return rows

    async def _connect(self) -> Connection:
        db = await self.database.connect()
        try:
            if not self._identity:
                self._version, self._identity = await schema.prepare(db, self.database.name, read_only=self.read_only)
            if await is_direct(db):
                db.prepare_threshold = _PREPARE_AFTER
        except BaseException:
            await self.discard(db)
            raise
        if self._has_lost_connection:
            self._has_lost_connection = False
            self.reconnected_at = time.monotonic()
        return db


async def backend_pid(db: Connection) -> int:
    """The id of the server process that runs this connection's statement."""
    cursor = await db.execute(sql.BACKEND_PID)
    ((pid,),) = await cursor.fetchall()
    return int(pid)


async def is_direct(db: Connection) -> bool:
    """Whether no pooler is in between. A pooler makes up the process id that it gives a client on connecting."""
    return await backend_pid(db) == db.info.backend_pid


def _is_outage(error: psycopg.Error) -> bool:
    """Whether the connection failed (08), the server is stopping or starting (57P), or it is full (53300).

    A failure to connect has no code, whatever its cause.
    """
    return isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(("08", "57P", "53300"))
