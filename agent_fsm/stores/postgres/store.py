"""PostgresStore: journals in a database, which any number of processes on any machines may share."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from agent_fsm.core.events import Delta, Event
from agent_fsm.extras import needs_extra
from agent_fsm.stores import codec
from agent_fsm.stores.base import ConversationInfo, Listener, Ownership, Query
from agent_fsm.stores.postgres import sql


class PostgresStore:
    """Keeps its tables in the schema `agent_fsm`, which it creates on first use.

    `url` is libpq's: postgresql://user:password@host:port/database. A call waits out a restart of the database.
    """

    def __init__(self, url: str, read_only: bool = False) -> None:
        with needs_extra("postgres"):
            from agent_fsm.stores.postgres.pool import Link
            from agent_fsm.stores.postgres.writer import Outbox

        self._link = Link(url, read_only=read_only)
        self._outbox = Outbox(self._link)
        self._watches: set[asyncio.Task[None]] = set()

    def __repr__(self) -> str:
        return f"<PostgresStore {self._link.name}>"

    async def identity(self) -> str:
        """A name for this store that is the same in every process, whatever URL each reaches it by."""
        if not self._link.identity:
            await self._link.run("SELECT 1")
        return self._link.identity

    def append(self, id: str, events: Sequence[Event]) -> Awaitable[None]:
        return self._outbox.append(id, events)

    async def read(self, id: str, after: int = 0, limit: int | None = None) -> Sequence[Event]:
        found = await self._link.select(partial(sql.reading, id, after, limit))
        end = found[0][0] if found else 0
        rows = [codec.Row(*row[1:]) for row in found if row[1] is not None]
        return codec.decode_rows(rows, after, limit, end, f"Conversation {id!r} in {self._link.name}")

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        return [ConversationInfo(*row) for row in await self._link.select(partial(sql.listing, query, after, limit))]

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        return [ConversationInfo(*row) for row in await self._link.select(partial(sql.deadlines, limit))]

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        return bool(await self._link.run(sql.DELETE, {"id": id, "seq": seq}))

    async def watch(self, listener: Listener) -> Callable[[], None]:
        from agent_fsm.stores.postgres.pool import Session

        def hear(payload: str | None) -> None:
            if payload is None:
                listener(None)
            elif notice := self._outbox.notice(payload):
                listener(notice)

        def stop() -> None:
            session.task.cancel()

        session = Session(self._link, sql.LISTEN, hear)
        self._watches.add(session.task)
        session.task.add_done_callback(self._watches.discard)
        try:
            await session.ready()
        except BaseException:
            stop()
            raise
        return stop

    def relay(self, id: str, seq: int, delta: Delta) -> None:
        self._outbox.relay(id, seq, delta)

    def ownership(self) -> Ownership:
        from agent_fsm.stores.postgres.lease import AdvisoryLocks

        return AdvisoryLocks(self._link)

    async def aclose(self) -> None:
        await self._outbox.flush()
        if stopped := [task for task in self._watches if task.cancelling()]:  # Any others are another host's.
            await asyncio.wait(stopped)
        await self._link.aclose()
