"""The thread that does all of a store's work on its file.

It starts with the first job. It ends, and closes the file, when it has had no job or listener for a while.

The file is also closed before every fork, and opened again when it is next needed. SQLite keeps a table of the locks
that its process holds. A child would inherit that table but not the locks, and could then corrupt the file.
"""

import asyncio
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

from agent_fsm.core.errors import ConflictError, StoreError
from agent_fsm.stores.base import Write
from agent_fsm.stores.delivery import Listeners, resolve
from agent_fsm.stores.per_process import around_fork
from agent_fsm.stores.sqlite.changes import Changes
from agent_fsm.stores.sqlite.file import SQLiteFile

_IDLE_SECONDS = 5
POLL_SECONDS = 0.05
"""How soon a listener is told of another process's append."""


@dataclass(slots=True)
class _Job:
    work: Callable[[SQLiteFile], Any] | None
    """None closes the file."""
    future: asyncio.Future[Any]
    outcome: object = None


class FileThread:
    """Jobs that arrive while it is busy make up the next batch, whose writes share one commit."""

    def __init__(self, path: Path, *, read_only: bool) -> None:
        self.listeners = Listeners()
        self._path = path
        self._read_only = read_only
        self._changes = Changes()
        self._next_poll = 0.0
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._is_running = False
        self._starting = threading.Lock()
        self._file: SQLiteFile | None = None
        self._using_file = threading.Lock()
        with _forking:
            _threads.add(self)

    def run[T](self, work: Callable[[SQLiteFile], T]) -> asyncio.Future[T]:
        return self._submit(_Job(work, asyncio.Future()))

    def write[T](self, work: Callable[[SQLiteFile], T]) -> asyncio.Future[T]:
        """Run inside a transaction. The result comes once that is on disk."""
        return self._submit(_Job(work, Write()))

    async def poll(self) -> None:
        """Tell the listeners of any changes now. Later ones follow by themselves."""
        await self.run(self._poll)

    async def aclose(self) -> None:
        if self._is_running and not self.listeners:  # Another host may still be using this store.
            await self._submit(_Job(None, asyncio.Future()))

    def pause(self) -> None:
        """Wait for the batch that is under way, and keep the file closed until `resume`."""
        self._using_file.acquire()
        self._close_file()

    def resume(self) -> None:
        self._using_file.release()

    def _submit(self, job: _Job) -> asyncio.Future[Any]:
        with self._starting:
            if not self._is_running:
                threading.Thread(target=self._serve, name="agent_fsm sqlite", daemon=True).start()
                self._is_running = True
            self._jobs.put(job)
        return job.future

    # The rest runs in the thread.

    def _serve(self) -> None:
        while True:
            batch = self._next_batch()
            with self._using_file:
                self._run_batch([job for job in batch if job.work])
                self._poll_if_due()
                is_idle = not self.listeners and (not batch or any(job.work is None for job in batch))
                if is_idle:
                    self._close_file()
            resolve((job.future, job.outcome) for job in batch)
            if is_idle and self._try_to_end():
                return

    def _next_batch(self) -> list[_Job]:
        try:
            first = self._jobs.get(timeout=POLL_SECONDS if self.listeners else _IDLE_SECONDS)
        except queue.Empty:
            return []
        return [first, *(self._jobs.get() for _ in range(self._jobs.qsize()))]

    def _try_to_end(self) -> bool:
        with self._starting:
            self._is_running = not self._jobs.empty()
            return not self._is_running

    def _open_file(self) -> SQLiteFile:
        if self._read_only and self._file and not self._file.is_at_its_path:
            self._close_file()
            self._changes.start_over()
            self.listeners.notify([None])
        if self._file is None:
            self._file = SQLiteFile(self._path, self._changes, read_only=self._read_only)
        return self._file

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.db.close()
            self._file = None

    def _run_batch(self, jobs: Sequence[_Job]) -> None:
        if not jobs:
            return
        try:
            file = self._open_file()
        except Exception as error:
            self._fail(jobs, error)
            return
        writes = [job for job in jobs if isinstance(job.future, Write)]
        if writes:
            self._commit(file, writes)
        for job in jobs:
            if not isinstance(job.future, Write):
                self._run_job(file, job)

    def _run_job(self, file: SQLiteFile, job: _Job) -> None:
        try:
            job.outcome = job.work and job.work(file)
        except Exception as error:
            self._fail([job], error)

    def _commit(self, file: SQLiteFile, writes: Sequence[_Job]) -> None:
        """Make the writes in one transaction. A conflict costs only its own write; any other failure, all of them."""
        try:
            file.db.execute("BEGIN IMMEDIATE")
            for job in writes:
                self._run_job(file, job)
                if isinstance(job.outcome, Exception) and not isinstance(job.outcome, ConflictError):
                    raise job.outcome
            file.db.execute("COMMIT")
        except Exception as error:
            with suppress(sqlite3.Error):  # Some failures have rolled it back already.
                file.db.execute("ROLLBACK")
            self._fail(writes, error)

    def _poll_if_due(self) -> None:
        if not self.listeners:
            self._changes.stop()
        elif time.monotonic() >= self._next_poll:
            with suppress(sqlite3.Error, OSError, StoreError):  # The next poll covers the same ground.
                self._poll(self._open_file())

    def _poll(self, file: SQLiteFile) -> None:
        self._next_poll = time.monotonic() + POLL_SECONDS
        notices = file.poll()
        if notices:
            self.listeners.notify(notices)

    def _fail(self, jobs: Sequence[_Job], error: Exception) -> None:
        """Give each job an error of its own, as each is raised in another task."""
        for job in jobs:
            if isinstance(error, StoreError):
                job.outcome = type(error)(str(error))
                continue
            cause = getattr(error, "strerror", None) or error
            job.outcome = explained = StoreError(f"The store {self._path} can't be used: {cause}.")
            explained.__cause__ = error


_threads: WeakSet[FileThread] = WeakSet()
_paused: list[FileThread] = []
_forking = threading.RLock()


def _pause_all() -> None:
    _forking.acquire()
    for thread in list(_threads):
        thread.pause()
        _paused.append(thread)


def _resume_all() -> None:
    while _paused:
        _paused.pop().resume()
    _forking.release()


around_fork(_pause_all, _resume_all)
