"""SQLiteStore: journals in one file, which any number of processes on one machine may share."""

import asyncio
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from agent_fsm.core.errors import ConflictError, StoreError
from agent_fsm.core.events import Delta, Event
from agent_fsm.stores import codec
from agent_fsm.stores.base import ConversationInfo, Listener, Query, Write, info_changes
from agent_fsm.stores.file_locks import FileLocks
from agent_fsm.stores.sqlite_file import SQLiteFile

T = TypeVar("T")

_IDLE_SECONDS = 5
POLL_SECONDS = 0.05
"""How soon a watcher hears of another process's append."""


@dataclass(slots=True)
class _Job:
    work: Callable[[SQLiteFile], Any] | None
    """None closes the file."""
    writes: bool
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


class SQLiteStore:
    """Every append is synced to disk before it is acknowledged.

    One thread does all of the work. Appends that arrive while it is syncing share the next commit.
    """

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise StoreError("SQLiteStore needs the path of a file. To keep conversations in memory, use MemoryStore.")
        if "://" in os.fspath(path):
            raise StoreError("SQLiteStore needs the path of a file, such as chats.db, not a URL.")
        self.path, self._read_only = Path(path).expanduser().resolve(), read_only
        self._pid, self._handing_over = os.getpid(), threading.Lock()
        self._jobs: queue.SimpleQueue[_Job] | None = None
        self._listeners: dict[object, tuple[asyncio.AbstractEventLoop, Listener]] = {}

    def append(self, id: str, events: Sequence[Event]) -> Awaitable[None]:
        changes, starts = info_changes(events), range(events[0].seq - 1, events[-1].seq, codec.ROW_EVENTS)
        rows = list(zip(starts, [*starts[1:], starts.stop], codec.encode_rows(events), strict=True))
        return self._ask(lambda file: file.append(id, changes, rows), writes=True)

    async def read(self, id: str, after: int = 0, limit: int | None = None) -> Sequence[Event]:
        start, runs = await self._ask(lambda file: file.read(id, after, limit))
        events = codec.decode(runs, f"Conversation {id!r} in {self.path}") if runs else []
        return events[after - start :][:limit]

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        return await self._ask(lambda file: file.list(query, after, limit))

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        return await self._ask(lambda file: file.deadlines(limit))

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        if not await self._ask(lambda file: file.delete(id, seq), writes=True):
            return False
        for _ in range(100):
            if await self._ask(SQLiteFile.empty_log):
                return True
            await asyncio.sleep(0.05)
        raise StoreError(
            f"Conversation {id!r} is deleted, but its text stays in {self.path}-wal while another program is reading."
        )

    async def watch(self, listener: Listener) -> Callable[[], None]:
        await self._ask(lambda file: None)
        key = object()
        self._listeners[key] = asyncio.get_running_loop(), listener
        await self._ask(lambda file: None)  # The thread has been waiting with its long timeout.
        return partial(self._listeners.__delitem__, key)

    def relay(self, id: str, seq: int, delta: Delta) -> None:
        pass

    def ownership(self) -> FileLocks:
        return FileLocks(self.path.with_name(f"{self.path.name}-owners"))

    async def aclose(self) -> None:
        if self._jobs and not self._listeners:  # Another host may still be using this store.
            await self._ask(None)

    def _ask(self, work: Callable[[SQLiteFile], T] | None, *, writes: bool = False) -> asyncio.Future[T]:
        if self._pid != os.getpid():  # A forked child has neither the thread nor its parent's loops.
            self._pid, self._jobs, self._listeners = os.getpid(), None, {}
            self._handing_over = threading.Lock()
        future = Write() if writes else asyncio.Future()
        with self._handing_over:
            if self._jobs is None:
                self._jobs = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=[self._jobs], name="agent_fsm sqlite", daemon=True).start()
            self._jobs.put(_Job(work, writes, future))
            if work is None:
                self._jobs = None
        return future

    # The rest runs in the store's thread.

    def _serve(self, jobs: queue.SimpleQueue[_Job]) -> None:
        file: SQLiteFile | None = None
        next_look = 0.0
        while True:
            batch = []
            with suppress(queue.Empty):
                batch.append(jobs.get(timeout=POLL_SECONDS if self._listeners else _IDLE_SECONDS))
            batch += [jobs.get() for _ in range(jobs.qsize())]
            closing = batch[-1].work is None if batch else self._retire(jobs)
            try:
                file = file or SQLiteFile(self.path, read_only=self._read_only)
            except Exception as error:
                for job in batch:
                    job.error = None if job.work is None else self._explain(error)
            else:
                self._commit(file, [job for job in batch if job.writes])
                for job in batch:
                    if not job.writes:
                        self._run(file, job)
                if closing:
                    file.db.close()
                elif self._listeners and time.monotonic() >= next_look:
                    next_look = time.monotonic() + POLL_SECONDS
                    self._announce(file)
            for loop in {job.future.get_loop() for job in batch}:
                _post(loop, _settle, [job for job in batch if job.future.get_loop() is loop])
            if closing:
                return

    def _retire(self, jobs: queue.SimpleQueue[_Job]) -> bool:
        """Let go of the file if nothing needs it, so that a store that is never closed holds nothing for long."""
        with self._handing_over:
            if retiring := self._jobs is jobs and jobs.empty() and not self._listeners:
                self._jobs = None
            return retiring

    def _run(self, file: SQLiteFile, job: _Job) -> None:
        try:
            job.result = job.work(file) if job.work else None
        except Exception as error:
            job.error = self._explain(error)

    def _commit(self, file: SQLiteFile, writes: Sequence[_Job]) -> None:
        """Make the writes in one transaction. A conflict costs only its own write; any other failure, all of them."""
        if not writes:
            return
        try:
            file.db.execute("BEGIN IMMEDIATE")
            for job in writes:
                self._run(file, job)
                if job.error and not isinstance(job.error, ConflictError):
                    raise job.error
            file.db.execute("COMMIT")
        except Exception as error:
            with suppress(sqlite3.Error):  # Some failures have rolled it back already.
                file.db.execute("ROLLBACK")
            for job in writes:
                job.error = self._explain(error)

    def _announce(self, file: SQLiteFile) -> None:
        with suppress(sqlite3.Error):  # The next look covers the same ground.
            if notices := file.news():
                for loop, listener in list(self._listeners.values()):
                    _post(loop, _tell, listener, notices)

    def _explain(self, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return type(error)(str(error))
        explained = StoreError(f"The store {self.path} can't be used: {getattr(error, 'strerror', None) or error}.")
        explained.__cause__ = error
        return explained


def _post(loop: asyncio.AbstractEventLoop, callback: Callable[..., None], *args: object) -> None:
    with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        loop.call_soon_threadsafe(callback, *args)


def _tell(listener: Listener, notices: Sequence[Any]) -> None:
    for notice in notices:
        listener(notice)


def _settle(jobs: Sequence[_Job]) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)
