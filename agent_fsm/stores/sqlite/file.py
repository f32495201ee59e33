"""A connection to the SQLite file, and the statements that read and write it. Everything here blocks."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from agent_fsm.core.errors import ConflictError, StoreError
from agent_fsm.stores.base import INFO_FIELDS, ConversationInfo, Notice, Query, read_cursor
from agent_fsm.stores.codec import FORMAT_VERSION, Row
from agent_fsm.stores.content import Contents
from agent_fsm.stores.label_index import COUNT_UP_TO, entries, read_info
from agent_fsm.stores.sqlite import schema
from agent_fsm.stores.sqlite.changes import Changes
from agent_fsm.stores.upgrade import columns, rows_after

BUSY_SECONDS = 5

_ADD_ROW = f"INSERT INTO appends (conversation, {', '.join(Row._fields)}) VALUES (?, ?, ?, ?, ?)"
_TOMBSTONE = Row(0, 0, FORMAT_VERSION, b"")


class SQLiteFile:
    """One connection, for use by one thread at a time."""

    def __init__(self, path: Path, changes: Changes, *, read_only: bool) -> None:
        self._path = path
        self._changes = changes
        if not path.exists():
            if read_only:
                raise StoreError(f"There is no store at {path}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))  # SQLite gives its side files the same mode.
        self._identity = path.stat()
        uri = f"{path.as_uri()}?mode={'ro' if read_only else 'rw'}"
        self.db = sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            self._version = schema.read_format(self.db, path)
            if not read_only:
                self._prepare_to_write()
            elif self._version == schema.EMPTY:
                raise StoreError(f"{path} is empty: no conversation has been stored in it.")
        except BaseException:
            self.db.close()
            raise

    @property
    def is_at_its_path(self) -> bool:
        """False once the file has been deleted or replaced. The connection would go on reading the old one."""
        try:
            return os.path.samestat(self._identity, self._path.stat())
        except OSError:
            return False

    def _prepare_to_write(self) -> None:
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
        if self._version < FORMAT_VERSION:
            schema.bring_up_to_date(self.db, self._path)
            self._version = FORMAT_VERSION

    @contextmanager
    def _reading(self) -> Iterator[int]:
        """Give the file's format. An old one is held still by a transaction, as another process may upgrade it."""
        if self._version == FORMAT_VERSION:
            yield self._version
            return
        self.db.execute("BEGIN")
        try:
            self._version = schema.read_format(self.db, self._path)
            yield self._version
        finally:
            self.db.rollback()

    def _one(self, sql: str, *values: object) -> Any:
        row = self.db.execute(sql, values).fetchone()
        return row and row[0]

    def _find(self, id: str) -> tuple[int | None, int, bool]:
        """A conversation's number, if it has one, that of its last event, and whether it has had labels."""
        sql = "SELECT number, seq, labels IS NOT NULL FROM conversations WHERE id = ?"
        return self.db.execute(sql, (id,)).fetchone() or (None, 0, False)

    def append(self, id: str, changes: dict[str, Any], rows: Sequence[Row], contents: Contents) -> None:
        """Add one append to the open transaction. A conflict raises before anything is written."""
        number, end, is_labelled = self._find(id)
        if end != rows[0].start:
            raise ConflictError(f"Conversation {id!r} does not end at event {rows[0].start}.")
        if "labels" in changes:
            digests, mask = entries(changes["labels"])
            self.db.execute("DELETE FROM labels WHERE id = ?", (id,))
            index_rows = [(id, digest, changes["updated"], mask) for digest in digests]
            self.db.executemany("INSERT INTO labels VALUES (?, ?, ?, ?)", index_rows)
            changes = {**changes, "labels": json.dumps(changes["labels"])}
        elif is_labelled:
            self.db.execute("UPDATE labels SET updated = ? WHERE id = ?", (changes["updated"], id))
        if number is None:
            number = self._one("SELECT coalesce(max(conversation), 0) + 1 FROM appends")  # This counts tombstones.
            values = {"id": id, "state": "Ready", **changes}
            sql = f"INSERT INTO conversations ({', '.join(values)}, number) VALUES ({'?, ' * len(values)}?)"
        else:
            values = changes
            sql = f"UPDATE conversations SET {' = ?, '.join(values)} = ? WHERE number = ?"
        self.db.executemany(_ADD_ROW, [(number, *row) for row in rows])
        self.db.execute(sql, (*values.values(), number))
        for hash, data in contents.items():
            self.db.execute("INSERT OR IGNORE INTO contents VALUES (?, ?, ?)", (number, hash, data))
        self._changes.remember(number, id)

    def delete(self, id: str, seq: int | None) -> bool:
        number, end, _ = self._find(id)
        if number is None or seq not in (None, end):
            return False
        self.db.execute(_ADD_ROW, (number, *_TOMBSTONE))  # It goes first, to get a higher row id than any other.
        self.db.execute("DELETE FROM appends WHERE conversation = ? AND seq > 0", (number,))
        self.db.execute("DELETE FROM contents WHERE conversation = ?", (number,))
        self.db.execute("DELETE FROM labels WHERE id = ?", (id,))
        self.db.execute("DELETE FROM conversations WHERE number = ?", (number,))
        self._changes.remember(number, id)
        return True

    def empty_log(self) -> bool:
        """Try to get rid of the old pages that the write-ahead log still has. Waiting would hold up every write."""
        self.db.execute("PRAGMA busy_timeout = 0")
        try:
            return not self._one("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

    def read(self, id: str, after: int, limit: int | None) -> tuple[Sequence[Row], int]:
        """The rows that hold the wanted events, and the number of the journal's last event."""
        rows: list[Row] = []
        end = 0
        with self._reading() as version:
            sql = (
                f"SELECT number, c.seq, {columns(['start', 'a.seq', 'format', 'events'], version)} FROM conversations c"
                f" LEFT JOIN appends a ON conversation = number AND {rows_after('a.seq', ':after', version)}"
                " WHERE id = :id ORDER BY a.seq"
            )
            with closing(self.db.execute(sql, {"id": id, "after": after})) as cursor:
                for number, end, *values in cursor:  # noqa: B007
                    self._changes.remember(number, id)
                    row = Row(*values)
                    if row.events is None:
                        break
                    rows.append(row)
                    if limit is not None and row.seq >= after + limit:
                        break
        return rows, end

    def fetch(self, id: str, hash: str) -> bytes | None:
        sql = "SELECT data FROM conversations JOIN contents ON conversation = number WHERE id = ? AND hash = ?"
        data: bytes | None = self._one(sql, id, hash)
        return data

    def list(self, query: Query, after: str, limit: int) -> Sequence[ConversationInfo]:
        with self._reading() as version:
            if query.labels and version == 1:
                return []
            found = self.db.execute(*_listing(query, after, limit, version)).fetchall()
        if query.id is not None and found:  # A host asks in this way whether it is up to date.
            self._changes.remember(found[0][0], query.id)
        return [read_info(row[1:]) for row in found]

    def deadlines(self, limit: int) -> Sequence[ConversationInfo]:
        with self._reading() as version:
            sql = (
                f"SELECT {columns(INFO_FIELDS, version)} FROM conversations"
                " WHERE deadline IS NOT NULL AND parent IS NULL ORDER BY deadline LIMIT ?"
            )
            return [read_info(row) for row in self.db.execute(sql, (limit,))]

    def poll(self) -> Sequence[Notice | None]:
        """What has changed since the last poll, here or in any other process."""
        with self._reading() as version:
            return self._changes.poll(self.db, version)


def _listing(query: Query, after: str, limit: int, version: int) -> tuple[str, list[object]]:
    source = "conversations"
    time, id = ("label_time", "label_id") if query.labels else ("updated", "id")
    tests = [f"({time}, {id}) < (?, ?)" if query.newest_first else f"{id} > ?"]
    values: list[object] = [*read_cursor(after)] if query.newest_first else [after]
    if query.labels:
        digests, mask = entries(query.labels)
        index = "by_label_and_time" if query.newest_first else "by_label"
        # CROSS JOIN keeps the tables in this order.
        source = (
            f"(SELECT label, mask, updated AS label_time, id AS label_id FROM labels INDEXED BY {index})"
            " CROSS JOIN conversations ON id = label_id"
        )
        given = " UNION ALL ".join(["SELECT ? AS digest"] * len(digests))
        count = f"SELECT count(*) FROM (SELECT 1 FROM labels WHERE label = digest LIMIT {COUNT_UP_TO})"
        tests.append(f"label = (SELECT digest FROM (SELECT digest, ({count}) AS n FROM ({given}) ORDER BY n LIMIT 1))")
        tests.append("mask & ? = ?")
        tests += ["EXISTS (SELECT 1 FROM labels WHERE id = conversations.id AND label = ?)"] * len(digests)
        values += [*digests, mask, mask, *digests]
    if query.states is not None:
        tests.append(f"state IN ({', '.join('?' * len(query.states))})")
        values += query.states
        if query.states and "Ready" not in query.states and not query.labels:
            # The planner would rather walk every id than sort the few that match.
            source += " INDEXED BY by_state"
            tests.append("state != 'Ready'")
    if query.owing:
        tests.append(f"{columns(['owed_by'], version)} IS NOT NULL")
    optional = {
        "workflow_state = ?": query.workflow_state,
        "updated < ?": query.updated_before,
        "parent = ?": query.parent,
        "id = ?": query.id,
        f"{columns(['agent'], version)} = ?": query.agent,
    }
    for test, value in optional.items():
        if value is not None:
            tests.append(test)
            values.append(value)
    sql = f"SELECT number, {columns(INFO_FIELDS, version)} FROM {source} WHERE {' AND '.join(tests)}"
    order = f"{time} DESC, {id} DESC" if query.newest_first else id
    return f"{sql} ORDER BY {order} LIMIT ?", [*values, limit]
