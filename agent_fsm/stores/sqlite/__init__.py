"""Journals in one SQLite file."""

from agent_fsm.stores.sqlite.store import SQLiteStore

__all__ = ["SQLiteStore"]
