"""A connection that is kept for what is set up on it: a LISTEN or a lock. All of it runs on the background loop."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress

import psycopg

from agent_fsm.core.errors import AgentError, ConfigurationError, StoreError
from agent_fsm.stores.postgres import background, sql
from agent_fsm.stores.postgres.database import Connection
from agent_fsm.stores.postgres.pool import PAUSE, Pool, backend_pid, is_direct

_POOLER_TEST_ROUNDS = 4


class DedicatedConnection(ABC):
    """Once it has started, it connects again whenever the connection is lost, until it is stopped."""

    def __init__(self, pool: Pool) -> None:
        self.has_started = False
        self._pool = pool
        self._task: asyncio.Task[Exception] | None = None
        self._first_attempt_ended = asyncio.Event()

    @abstractmethod
    async def set_up(self, db: Connection) -> None:
        """Run on each new connection. `has_started` is false for the first one."""

    @abstractmethod
    async def use(self, db: Connection) -> None:
        """Run until the connection fails."""

    async def start(self) -> None:
        """Wait for the first connection, or raise why there is none. After a failure it may be called again."""
        if self._task is None or self._task.done():
            self._first_attempt_ended = ended = asyncio.Event()
            self._task = background.spawn(self._run())
            self._task.add_done_callback(lambda _: ended.set())
        task = self._task
        await self._first_attempt_ended.wait()
        if task.done():
            raise StoreError("The store was closed.") if task.cancelled() else task.result()

    def stop(self) -> asyncio.Task[Exception] | None:
        """Begin to close the connection, and return the task that ends when it has closed."""
        task, self._task = self._task, None
        self.has_started = False
        if task:
            task.cancel()
        return task

    async def aclose(self) -> None:
        task = self.stop()
        if task:
            await asyncio.wait([task])

    async def _run(self) -> Exception:
        """It returns only if the first connection fails."""
        try:
            await self._pool.open()
            db = await self._pool.attempt(self._connect)
        except AgentError as error:
            return error
        self.has_started = True
        self._first_attempt_ended.set()
        while True:
            try:
                with suppress(psycopg.Error):
                    await self.use(db)
            finally:
                await self._pool.discard(db)
            db = await self._reconnect()

    async def _reconnect(self) -> Connection:
        while True:
            await asyncio.sleep(PAUSE)
            with suppress(psycopg.Error, AgentError):
                return await self._connect()

    async def _connect(self) -> Connection:
        db = await self._pool.database.connect_unshared()
        try:
            if await is_direct(db):
                await db.execute(sql.KEEPALIVES)
            else:
                await self._refuse_transaction_pooler(db)
            await self.set_up(db)
        except BaseException:
            await db.close()
            raise
        return db

    async def _refuse_transaction_pooler(self, db: Connection) -> None:
        """Raise unless this connection has one server process to itself. The test changes nothing on the server.

        A pooler that reuses its latest server connection hands ours to the other client. One that takes them in turn
        gives us another between two statements. Under load it does some of each.
        """
        own: set[int] = set()
        others: set[int] = set()
        for _ in range(_POOLER_TEST_ROUNDS):
            own.add(await backend_pid(db))
            own.add(await backend_pid(db))
            ((other,),) = await self._pool.run(sql.BACKEND_PID)
            others.add(other)
        if len(own) > 1 or own & others:
            raise ConfigurationError(
                f"{self._pool.database.name} is a pooler in transaction mode, through which a host can't hold its lock "
                "or be told of changes. Use the database's direct URL, or a pool in session mode."
            )
