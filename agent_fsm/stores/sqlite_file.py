"""The SQLite file: its schema, and the statements that read and write it. Everything here blocks."""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from agent_fsm.core.errors import ConflictError, StoreError
from agent_fsm.stores.base import ConversationInfo, Notice, Query
from agent_fsm.stores.codec import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"aFSM")
BUSY_SECONDS = 5

# A row of `appends` holds one append, or part of a long one: the events numbered after `start` up to `seq`, as JSON.
# Other processes learn of appends from new row ids, and of deletions from the count in `erasures`.
_SCHEMA = [
    """CREATE TABLE conversations (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, seq INTEGER NOT NULL, updated REAL NOT NULL,
        state TEXT NOT NULL, workflow_state TEXT, deadline REAL, parent TEXT)""",
    "CREATE INDEX by_state ON conversations (state, id) WHERE state != 'Ready'",
    "CREATE INDEX by_deadline ON conversations (deadline) WHERE deadline IS NOT NULL",
    "CREATE INDEX by_parent ON conversations (parent, id) WHERE parent IS NOT NULL",
    """CREATE TABLE appends (
        conversation INTEGER NOT NULL, start INTEGER NOT NULL, seq INTEGER NOT NULL, events BLOB NOT NULL)""",
    "CREATE UNIQUE INDEX in_order ON appends (conversation, seq)",
    "CREATE TABLE erasures (count INTEGER NOT NULL)",
    "INSERT INTO erasures VALUES (0)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
]
_INFO = ", ".join(field.name for field in fields(ConversationInfo))


class SQLiteFile:
    """One connection, for use by one thread."""

    def __init__(self, path: Path, *, read_only: bool) -> None:
        self._path = path
        if not read_only and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))  # SQLite gives its side files the same mode.
        elif not path.exists():
            raise StoreError(f"There is no store at {path}.")
        uri = f"{path.as_uri()}?mode={'ro' if read_only else 'rw'}"
        self.db = sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None)
        try:
            self._prepare(read_only)
            self._seen = self._position()
        except BaseException:
            self.db.close()
            raise

    def _prepare(self, read_only: bool) -> None:
        if self._is_new() and read_only:
            raise StoreError(f"{self._path} is empty: no conversation has been stored in it.")
        if read_only:
            return
        give_up = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self.db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # This pragma ignores the busy timeout.
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)
        # A short log is soon written over in place, and that syncs faster than a file that grows.
        for pragma in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON", "wal_autocheckpoint = 200"):
            self.db.execute(f"PRAGMA {pragma}")
        if self._is_new():
            self.db.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA if self._is_new() else ():
                self.db.execute(statement)
            self.db.execute("COMMIT")

    def _is_new(self) -> bool:
        """Whether the file is empty. It raises, having only read, if the file is not ours to use."""
        owner, version, tables = self.db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (owner or version or tables):
            return True
        if owner != APPLICATION_ID:
            raise StoreError(f"{self._path} is another program's database, and was left as it is. Choose another path.")
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self._path} is in format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
            )
        return False

    def _one(self, sql: str, *values: object) -> Any:
        row = self.db.execute(sql, values).fetchone()
        return row and row[0]

    def append(self, id: str, changes: dict[str, Any], rows: Sequence[tuple[int, int, bytes]]) -> None:
        """Add one append to the open transaction. A conflict raises before anything is written."""
        if (start := rows[0][0]) == 0:
            values = {"id": id, "state": "Ready", **changes}
            sql = f"INSERT INTO conversations ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
            number = self._one(f"{sql} ON CONFLICT DO NOTHING RETURNING number", *values.values())
        else:
            number = self._one("SELECT number FROM conversations WHERE id = ? AND seq = ?", id, start)
            sql = f"UPDATE conversations SET {' = ?, '.join(changes)} = ? WHERE number = ?"
            self.db.execute(sql, (*changes.values(), number))
        if number is None:
            raise ConflictError(f"Conversation {id!r} does not end at event {start}.")
        self.db.executemany("INSERT INTO appends VALUES (?, ?, ?, ?)", [(number, *row) for row in rows])

    def delete(self, id: str, seq: int | None) -> bool:
        number = self._one("SELECT number FROM conversations WHERE id = ? AND seq = coalesce(?, seq)", id, seq)
        if number is not None:
            self.db.execute("DELETE FROM appends WHERE conversation = ?", (number,))
            self.db.execute("DELETE FROM conversations WHERE number = ?", (number,))
            self.db.execute("UPDATE erasures SET count = count + 1")
        return number is not None

    def empty_log(self) -> bool:
        """Try to get rid of the old pages that the write-ahead log still has. Waiting would hold up every write."""
        self.db.execute("PRAGMA busy_timeout = 0")
        try:
            return not self._one("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

    def read(self, id: str, after: int, limit: int | None) -> tuple[int, list[bytes]]:
        """The appends that hold the wanted events, and the number of the event before the first of them."""
        cursor = self.db.execute(
            "SELECT start, appends.seq, conversations.seq, events FROM conversations"
            " LEFT JOIN appends ON conversation = number AND appends.seq > ? WHERE id = ? ORDER BY appends.seq",
            (after, id),
        )
        first, reached, end, runs = after, after, 0, []
        with closing(cursor):
            for start, seq, end, events in cursor:  # noqa: B007
                if events is not None:
                    first, reached = min(first, start), seq
                    runs.append(events)
                if limit is not None and reached >= after + limit:
                    return first, runs
        if reached < end:
            raise StoreError(f"Conversation {id!r} in {self._path} is damaged: its last events are missing.")
        return first, runs

    def list(self, query: Query, after: str, limit: int) -> Sequence[ConversationInfo]:
        tests: dict[str, Sequence[object]] = {"id > ?": [after]}
        source = "conversations"
        if query.states is not None:
            tests[f"state IN ({', '.join('?' * len(query.states))})"] = query.states
            # The planner would rather walk every id than sort the few that match.
            if query.states and "Ready" not in query.states:
                tests["state != 'Ready'"], source = [], "conversations INDEXED BY by_state"
        optional = {
            "workflow_state = ?": query.workflow_state,
            "updated < ?": query.updated_before,
            "parent = ?": query.parent,
            "id = ?": query.id,
        }
        tests |= {test: [value] for test, value in optional.items() if value is not None}
        sql = f"SELECT {_INFO} FROM {source} WHERE {' AND '.join(tests)} ORDER BY id LIMIT ?"
        return [
            ConversationInfo(*row) for row in self.db.execute(sql, [*(v for vs in tests.values() for v in vs), limit])
        ]

    def deadlines(self, limit: int) -> Sequence[ConversationInfo]:
        sql = (
            f"SELECT {_INFO} FROM conversations WHERE deadline IS NOT NULL AND parent IS NULL ORDER BY deadline LIMIT ?"
        )
        return [ConversationInfo(*row) for row in self.db.execute(sql, (limit,))]

    def _position(self) -> tuple[int, int]:
        position: tuple[int, int] = self.db.execute(
            "SELECT (SELECT coalesce(max(rowid), 0) FROM appends), count FROM erasures"
        ).fetchone()
        return position

    def news(self) -> Sequence[Notice | None]:
        """What has changed since the last look, here or in any other process."""
        (last, erasures), position = self._seen, self._position()
        notices: Sequence[Notice | None] = []
        if erasures != position[1]:  # Row ids are reused after a deletion, so they no longer tell what is new.
            notices = [None]
        elif last != position[0]:
            changed = "SELECT conversation FROM appends WHERE rowid > ?"
            sql = f"SELECT id, seq, deadline FROM conversations WHERE number IN ({changed})"
            notices = [Notice(*row) for row in self.db.execute(sql, (last,))]
        self._seen = position
        return notices
