"""Finding out what any process has appended to the file, or deleted from it.

Every change adds a row to `appends`, so the changes since the last poll are the rows with a higher row id.

A deletion adds a tombstone: a row with the conversation's number, a `seq` of 0 and no events. Tombstones stay, so
neither a row id nor a conversation's number is ever used twice. A tombstone can't hold the conversation's id, or a
hash of it, as a deletion must leave no trace. So each process remembers the ids of the numbers that it has met.
"""

import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from agent_fsm.stores.base import Notice

MAX_REMEMBERED = 100_000


class _Position(NamedTuple):
    row: int
    erasures: int | None
    """Format 1 has no tombstones, and only counts its deletions."""


class Changes:
    """One process's place in the file's changes. It outlasts connections."""

    def __init__(self) -> None:
        self._position: _Position | None = None
        self._ids: dict[int, str] = {}
        self._has_forgotten = False

    def remember(self, number: int, id: str) -> None:
        if len(self._ids) >= MAX_REMEMBERED and number not in self._ids:
            self._ids.clear()
            self._has_forgotten = True
        self._ids[number] = id

    def stop(self) -> None:
        """Nobody is listening, so the next poll need not catch up."""
        self._position = None

    def start_over(self) -> None:
        """Another file has taken the path, so all that is in it is news."""
        self._position = _Position(0, None)
        self._ids.clear()

    def poll(self, db: sqlite3.Connection, version: int) -> Sequence[Notice | None]:
        """What has changed since the last poll. The first one only finds its place."""
        erasures = "(SELECT count FROM erasures)" if version == 1 else "NULL"
        now = _Position(*db.execute(f"SELECT coalesce(max(rowid), 0), {erasures} FROM appends").fetchone())
        before = self._position or now
        notices: Sequence[Notice | None] = []
        if now.erasures != before.erasures or now.row < before.row:  # VACUUM may number the rows afresh.
            notices = [None]
        elif now.row > before.row:
            notices = self._between(db, before.row, now.row)
        self._position = now
        return notices

    def _between(self, db: sqlite3.Connection, first: int, last: int) -> Sequence[Notice | None]:
        changed = "SELECT conversation FROM appends WHERE rowid > ? AND rowid <= ?"
        deleted = db.execute(f"{changed} AND seq = 0", (first, last)).fetchall()
        appended = db.execute(
            f"SELECT number, id, seq, deadline FROM conversations WHERE number IN ({changed})", (first, last)
        ).fetchall()
        notices: list[Notice | None] = []
        for (number,) in deleted:  # These go first, as a new conversation may have taken the id.
            if number in self._ids:
                notices.append(Notice(self._ids.pop(number), 0))
            elif self._has_forgotten:
                # Listeners now read all that they still follow, so those ids are remembered again.
                notices.append(None)
                self._has_forgotten = False
        for number, id, seq, deadline in appended:
            self.remember(number, id)
            notices.append(Notice(id, seq, deadline))
        return notices
