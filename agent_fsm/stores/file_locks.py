"""Telling live hosts from dead ones on one machine: each holds a lock on a file of its own.

The lock is SQLite's, on an empty database, as that works on every platform and between two hosts in one
process. The system drops it when its process dies, however that happens, and a forked child does not inherit it.
"""

import secrets
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from agent_fsm.core.errors import StoreError


class FileLocks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name = ""
        self._held: sqlite3.Connection | None = None

    async def name(self) -> str:
        try:
            while self._held is None:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                for file in self._folder.iterdir():
                    self._is_alive(file.name)
                self._name = secrets.token_hex(6)
                self._held = _lock(self._folder / self._name, "rwc")
                if self._held and not (self._folder / self._name).exists():  # Another host swept it, not yet locked.
                    await self.aclose()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"A lock can't be taken in {self._folder}: {error}.") from error
        return self._name

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        try:
            return claimant in (None, self._name) or not self._is_alive(claimant or "")
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"The locks in {self._folder} can't be read: {error}.") from error

    async def aclose(self) -> None:
        if self._held:
            self._held.close()
            self._held = None
            (self._folder / self._name).unlink(missing_ok=True)

    def _is_alive(self, name: str) -> bool:
        """Try a host's lock, and sweep its file away if it is free."""
        file = self._folder / name
        if not name.isalnum():  # It comes from a journal, which may have been imported.
            return False
        try:
            lock = _lock(file, "rw")
        except sqlite3.OperationalError:
            if file.exists():
                raise
            return False
        if lock is None:
            return True
        with closing(lock), suppress(PermissionError):  # Windows keeps an open file; it is harmless there.
            file.unlink(missing_ok=True)
        return False


def _lock(file: Path, mode: str) -> sqlite3.Connection | None:
    """Take the lock on a file, or return None if it is held."""
    db = sqlite3.connect(
        f"{file.as_uri()}?mode={mode}", uri=True, timeout=0, isolation_level=None, check_same_thread=False
    )
    try:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        db.close()
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return None
    return db
