"""The SQLite tables: creating them, and upgrading them from format 1."""

import sqlite3
from pathlib import Path

from agent_fsm.core.errors import StoreError
from agent_fsm.stores.codec import FORMAT_VERSION, check_version
from agent_fsm.stores.upgrade import OLD_WRITER_MESSAGE

APPLICATION_ID = int.from_bytes(b"aFSM")
EMPTY = 0
"""The format of a file that has no tables yet."""

_NEW_IN_FORMAT_2 = [
    "ALTER TABLE conversations ADD owed_by TEXT",
    "CREATE INDEX owing ON conversations (id) WHERE owed_by IS NOT NULL",
    "CREATE INDEX by_agent ON conversations (agent, id) WHERE agent IS NOT NULL",
    """CREATE TABLE contents (
        conversation INTEGER NOT NULL, hash TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (conversation, hash))""",
    # `label_index.py` explains these.
    """CREATE TABLE labels (
        id TEXT NOT NULL, label TEXT NOT NULL, updated REAL NOT NULL, mask INTEGER NOT NULL,
        PRIMARY KEY (id, label)) WITHOUT ROWID""",
    "CREATE INDEX by_label ON labels (label, id, mask)",
    "CREATE INDEX by_label_and_time ON labels (label, updated, id, mask)",
    f"PRAGMA user_version = {FORMAT_VERSION}",
]

# A row of `appends` is a `codec.Row`, or the tombstone of a deleted conversation: see `changes.py`.
_CREATE = [
    """CREATE TABLE conversations (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, seq INTEGER NOT NULL, updated REAL NOT NULL,
        state TEXT NOT NULL, workflow_state TEXT, deadline REAL, parent TEXT, agent TEXT, labels TEXT)""",
    "CREATE INDEX by_state ON conversations (state, id) WHERE state != 'Ready'",
    "CREATE INDEX by_deadline ON conversations (deadline) WHERE deadline IS NOT NULL",
    "CREATE INDEX by_parent ON conversations (parent, id) WHERE parent IS NOT NULL",
    """CREATE TABLE appends (
        conversation INTEGER NOT NULL, start INTEGER NOT NULL, seq INTEGER NOT NULL, events BLOB NOT NULL,
        format INTEGER NOT NULL DEFAULT 1)""",
    "CREATE UNIQUE INDEX in_order ON appends (conversation, seq)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    *_NEW_IN_FORMAT_2,
]


def _refuse_old_writer(change: str, number: str, seq: str) -> str:
    """Format 2 adds its row to `appends` before it changes `conversations`. Format 1 does not, which gives it away."""
    return f"""
        CREATE TRIGGER refuse_old_{change.split()[0].lower()} AFTER {change} ON conversations
        WHEN NOT EXISTS (SELECT 1 FROM appends WHERE conversation = {number} AND seq = {seq})
        BEGIN SELECT RAISE(FAIL, '{OLD_WRITER_MESSAGE}'); END"""


_UPGRADE = [
    "ALTER TABLE conversations ADD agent TEXT",
    "ALTER TABLE conversations ADD labels TEXT",
    "ALTER TABLE appends ADD format INTEGER NOT NULL DEFAULT 1",
    "DROP TABLE erasures",
    _refuse_old_writer("INSERT", "NEW.number", "NEW.seq"),
    _refuse_old_writer("UPDATE OF seq", "NEW.number", "NEW.seq"),
    _refuse_old_writer("DELETE", "OLD.number", "0"),
    *_NEW_IN_FORMAT_2,
]


def read_format(db: sqlite3.Connection, path: Path) -> int:
    """The file's format. It raises, having only read, if the file is not ours to use."""
    owner, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (owner or version or tables):
        return EMPTY
    if owner != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database, and was left as it is. Choose another path.")
    check_version(version, str(path))
    return int(version)


def bring_up_to_date(db: sqlite3.Connection, path: Path) -> None:
    """Create or upgrade the tables, in one transaction."""
    db.execute("BEGIN IMMEDIATE")
    version = read_format(db, path)  # Another process may have done the work while this one waited for the lock.
    for statement in {EMPTY: _CREATE, 1: _UPGRADE, FORMAT_VERSION: []}[version]:
        db.execute(statement)
    db.execute("COMMIT")
