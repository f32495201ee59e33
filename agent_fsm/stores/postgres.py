"""PostgresStore: journals in a database, which any number of processes on any machines may share."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from agent_fsm.core.errors import StoreError
from agent_fsm.core.events import Delta, Event
from agent_fsm.extras import needs_extra
from agent_fsm.stores import codec
from agent_fsm.stores import postgres_sql as sql
from agent_fsm.stores.base import ConversationInfo, Listener, Ownership, Query

_NO_END = 2**63 - 1


class PostgresStore:
    """Keeps its tables in the schema `agent_fsm`, which it creates on first use.

    `url` is libpq's: postgresql://user:password@host:port/database. A call waits out a restart of the database.
    """

    def __init__(self, url: str, read_only: bool = False) -> None:
        with needs_extra("postgres"):
            from agent_fsm.stores.postgres_link import Link
            from agent_fsm.stores.postgres_outbox import Outbox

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
        last = _NO_END if limit is None else min(after + limit, _NO_END)
        if not (rows := await self._link.run(sql.READ, {"id": id, "after": after, "last": last})):
            return []
        source = f"Conversation {id!r} in {self._link.name}"
        (end, start, _, _), reached = rows[0], rows[-1][2] or after
        if reached < min(end, last):
            raise StoreError(f"{source} is damaged: its last events are missing.")
        return [] if start is None else codec.decode([row[3] for row in rows], source)[max(0, after - start) :][:limit]

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        return [ConversationInfo(*row) for row in await self._link.run(*sql.listing(query, after, limit))]

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        return [ConversationInfo(*row) for row in await self._link.run(sql.DEADLINES, {"limit": limit})]

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        return bool(await self._link.run(sql.DELETE, {"id": id, "seq": seq}))

    async def watch(self, listener: Listener) -> Callable[[], None]:
        from agent_fsm.stores.postgres_link import Session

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
        from agent_fsm.stores.postgres_locks import AdvisoryLocks

        return AdvisoryLocks(self._link)

    async def aclose(self) -> None:
        await self._outbox.flush()
        if stopped := [task for task in self._watches if task.cancelling()]:  # Any others are another host's.
            await asyncio.wait(stopped)
        await self._link.aclose()
