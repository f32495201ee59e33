"""PostgresStore: journals in a database, which any number of processes on any machines may share."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from agent_fsm.core.errors import StoreError
from agent_fsm.core.events import Delta, Event
from agent_fsm.extras import needs_extra
from agent_fsm.stores import codec, content
from agent_fsm.stores.base import ConversationInfo, Listener, Ownership, Query
from agent_fsm.stores.label_index import read_info
from agent_fsm.stores.per_process import PerProcess
from agent_fsm.stores.postgres import background, sql
lazy from agent_fsm.stores.postgres.lease import PostgresOwnership


class PostgresStore:
    """Keeps its tables in the schema `agent_fsm`, which it creates on first use.

    `url` is libpq's: postgresql://user:password@host:port/database. A call waits out a restart of the database.
    """

    indexes_labels = True

    def __init__(self, url: str, read_only: bool = False) -> None:
        with needs_extra("postgres"):
            from agent_fsm.stores.postgres.client import Client
            from agent_fsm.stores.postgres.database import Database

        database = Database(url)
        self._name = database.name
        self._read_only = read_only
        self._clients = PerProcess(partial(Client, database, read_only=read_only))

    def __repr__(self) -> str:
        return f"<PostgresStore {self._name}>"

    async def identity(self) -> str:
        """A name for this store that is the same in every process, whatever URL each reaches it by."""
        return await background.run(self._clients.get().pool.open())

    def append(self, id: str, events: Sequence[Event]) -> Awaitable[None]:
        if self._read_only:
            return self._refuse_write()
        writer = self._clients.get().writer
        files = content.attachments_in(events)
        if not files:
            return writer.append(id, events, {})
        return content.store(files, partial(writer.append, id, events), partial(self._fetch, id), self._describe(id))

    async def read(self, id: str, after: int = 0, limit: int | None = None) -> Sequence[Event]:
        found = await self._select(partial(sql.reading, id, after, limit))
        end = found[0][0] if found else 0
        rows = [codec.Row(*row[1:]) for row in found if row[1] is not None]
        source = self._describe(id)
        events = codec.decode_rows(rows, after, limit, end, source)
        content.bind(content.attachments_in(events), partial(self._fetch, id), source)
        return events

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        return [read_info(row) for row in await self._select(partial(sql.listing, query, after, limit))]

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        return [read_info(row) for row in await self._select(partial(sql.deadlines, limit))]

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        if self._read_only:
            await self._refuse_write()
        return bool(await background.run(self._clients.get().pool.run(sql.DELETE, {"id": id, "seq": seq})))

    async def watch(self, listener: Listener) -> Callable[[], None]:
        notifications = self._clients.get().notifications
        return await notifications.listeners.add_and_start(listener, lambda: background.run(notifications.start()))

    def relay(self, id: str, seq: int, delta: Delta) -> None:
        if not self._read_only:
            self._clients.get().writer.relay(id, seq, delta)

    def ownership(self) -> Ownership:
        return PostgresOwnership(lambda: self._clients.get().pool)

    async def aclose(self) -> None:
        await background.run(self._clients.get().aclose())

    async def _select(self, statement: Callable[[int], sql.Statement]) -> Sequence[Any]:
        return await background.run(self._clients.get().pool.select(statement))

    async def _fetch(self, id: str, hash: str) -> bytes | None:
        found = await background.run(self._clients.get().pool.run(sql.FETCH, {"id": id, "hash": hash}))
        return found[0][0] if found else None

    def _describe(self, id: str) -> str:
        return f"Conversation {id!r} in {self._name}"

    async def _refuse_write(self) -> None:
        raise StoreError(f"The store {self._name} can't be changed: it was opened as read-only.")
