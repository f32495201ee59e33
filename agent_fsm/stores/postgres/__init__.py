"""Journals in a Postgres database. psycopg is imported when the first store is made."""

from agent_fsm.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
