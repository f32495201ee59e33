"""Telling live hosts from dead ones on one machine: each holds a lock on a file of its own.

The lock is SQLite's, on an empty database, as that works on every platform and between two hosts in one process.
The system drops it when its process dies, however that happens.

A forked child does not inherit the lock. It does inherit SQLite's record of it, and would go on believing that the
lock is held. So a child closes the connections that it inherited before it tries any lock. That releases nothing of
the parent's.
"""

import secrets
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakSet

from agent_fsm.core.errors import StoreError
from agent_fsm.stores.per_process import ProcessKey, fork_safe_lock, this_process


@dataclass(frozen=True, eq=False)
class _Lock:
    file: Path
    db: sqlite3.Connection
    process: ProcessKey


_locks: WeakSet[_Lock] = WeakSet()
_mutex = fork_safe_lock()


class FileOwnership:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock: _Lock | None = None

    async def name(self) -> str:
        try:
            with _mutex:
                self._lock = self._own_lock() or self._take_new_lock()
                return self._lock.file.name
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"A lock can't be taken in {self._folder}: {error}.") from error

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        own = self._own_lock()
        if claimant is None or (own and claimant == own.file.name):
            return True
        try:
            with _mutex:
                return not self._is_alive(claimant)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"The locks in {self._folder} can't be read: {error}.") from error

    async def aclose(self) -> None:
        with _mutex:
            own = self._own_lock()
            if own:
                self._lock = None
                own.db.close()
                own.file.unlink(missing_ok=True)

    def _own_lock(self) -> _Lock | None:
        lock = self._lock
        return lock if lock and lock.process == this_process() else None

    def _take_new_lock(self) -> _Lock:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for file in self._folder.iterdir():
            self._is_alive(file.name)
        while True:
            lock = _try_lock(self._folder / secrets.token_hex(6), "rwc")
            if lock is None:
                continue
            if lock.file.exists():
                return lock
            lock.db.close()  # Another host removed the file before it was locked.

    def _is_alive(self, name: str) -> bool:
        """Try a host's lock, and remove its file if it is free."""
        if not name.isalnum():  # It comes from a journal, which may have been imported.
            return False
        file = self._folder / name
        try:
            lock = _try_lock(file, "rw")
        except sqlite3.OperationalError:
            if file.exists():
                raise
            return False
        if lock is None:
            return True
        with closing(lock.db), suppress(PermissionError):  # Windows keeps an open file; it is harmless there.
            file.unlink(missing_ok=True)
        return False


def _try_lock(file: Path, mode: str) -> _Lock | None:
    """Take the lock on a file, or return None if it is held."""
    process = this_process()
    for inherited in [lock for lock in _locks if lock.process != process]:
        inherited.db.close()
        _locks.remove(inherited)
    uri = f"{file.as_uri()}?mode={mode}"
    db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        db.close()
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return None
    lock = _Lock(file, db, process)
    _locks.add(lock)
    return lock
