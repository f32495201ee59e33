"""SQLiteStore: journals in one file, which any number of processes on one machine may share."""

import asyncio
import os
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from agent_fsm.core.errors import StoreError
from agent_fsm.core.events import Delta, Event
from agent_fsm.stores import codec, content
from agent_fsm.stores.base import ConversationInfo, Listener, Ownership, Query, info_changes, read_cursor
from agent_fsm.stores.per_process import PerProcess
from agent_fsm.stores.sqlite.file import SQLiteFile
from agent_fsm.stores.sqlite.locks import FileOwnership
from agent_fsm.stores.sqlite.thread import FileThread

_OLDEST_SQLITE = (3, 16)
"""The first in which a SELECT can read a pragma."""


class SQLiteStore:
    """Every append is synced to disk before it is acknowledged.

    One thread does all of the work. Appends that arrive while it is syncing share the next commit.
    """

    indexes_labels = True

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise StoreError("SQLiteStore needs the path of a file. To keep conversations in memory, use MemoryStore.")
        if "://" in os.fspath(path):
            raise StoreError("SQLiteStore needs the path of a file, such as chats.db, not a URL.")
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StoreError(
                f"SQLiteStore needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this Python has "
                f"{sqlite3.sqlite_version}. Use a Python that has a newer SQLite, or use PostgresStore."
            )
        self.path = Path(path).expanduser().resolve()
        self._threads = PerProcess(partial(FileThread, self.path, read_only=read_only))

    @property
    def _thread(self) -> FileThread:
        return self._threads.get()

    def append(self, id: str, events: Sequence[Event]) -> Awaitable[None]:
        files = content.attachments_in(events)
        if not files:
            return self._write(id, events, {})
        return content.store(files, partial(self._write, id, events), partial(self._fetch, id), self._describe(id))

    async def read(self, id: str, after: int = 0, limit: int | None = None) -> Sequence[Event]:
        rows, end = await self._thread.run(lambda file: file.read(id, after, limit))
        source = self._describe(id)
        events = codec.decode_rows(rows, after, limit, end, source)
        content.bind(content.attachments_in(events), partial(self._fetch, id), source)
        return events

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        if query.newest_first:
            read_cursor(after)  # On the thread, a bad cursor would be taken for a fault of the file.
        return await self._thread.run(lambda file: file.list(query, after, limit))

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        return await self._thread.run(lambda file: file.deadlines(limit))

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        if not await self._thread.write(lambda file: file.delete(id, seq)):
            return False
        for _ in range(100):
            if await self._thread.run(SQLiteFile.empty_log):
                return True
            await asyncio.sleep(0.05)
        raise StoreError(
            f"Conversation {id!r} is deleted, but its text stays in {self.path}-wal while another program is reading."
        )

    async def watch(self, listener: Listener) -> Callable[[], None]:
        return await self._thread.listeners.add_and_start(listener, self._thread.poll)

    def relay(self, id: str, seq: int, delta: Delta) -> None:
        pass

    def ownership(self) -> Ownership:
        return FileOwnership(self.path.with_name(f"{self.path.name}-owners"))

    async def aclose(self) -> None:
        await self._thread.aclose()

    def _write(self, id: str, events: Sequence[Event], contents: content.Contents) -> Awaitable[None]:
        changes = info_changes(events)
        rows = codec.encode_rows(events, content=False)
        return self._thread.write(lambda file: file.append(id, changes, rows, contents))

    async def _fetch(self, id: str, hash: str) -> bytes | None:
        return await self._thread.run(lambda file: file.fetch(id, hash))

    def _describe(self, id: str) -> str:
        return f"Conversation {id!r} in {self.path}"
