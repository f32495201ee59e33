"""Where the database is, how to connect to it, and how to word its errors."""

import os
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import psycopg
from psycopg.conninfo import conninfo_to_dict

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.loop_thread import after_fork, keep_inherited
from agent_fsm.stores.per_process import around_fork

type Connection = psycopg.AsyncConnection[tuple[Any, ...]]

_DEFAULTS = {
    "fallback_application_name": "agent_fsm",
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}

_connections: WeakSet[Connection] = WeakSet()
_fork_steps = 0


class Database:
    def __init__(self, url: str) -> None:
        given = _parse(url)
        address = ":".join(given[key] for key in ("host", "port") if key in given)
        self.name = f"postgresql://{address}/{given.get('dbname', '')}"
        """The URL without its user, password or options."""
        self._settings: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}

    async def connect(self) -> Connection:
        """A connection on which every statement commits by itself, and none is prepared."""
        db = await psycopg.AsyncConnection.connect(autocommit=True, prepare_threshold=None, **self._settings)
        _connections.add(db)
        return db

    async def connect_unshared(self) -> Connection:
        """`connect`, making sure that no forked child has the socket.

        A child gives up the sockets that it knows of, and can't know of one that was still connecting at the fork.
        """
        while True:
            before = _fork_steps
            db = await self.connect()
            if _fork_steps == before:
                return db
            await db.close()

    def explain(self, error: psycopg.Error) -> str:
        """Raise this without chaining the error, which holds the password and may quote a conversation."""
        cause = error.diag.message_primary or str(error).partition("\n")[0]
        return f"The store {self.name} can't be used: {' '.join(cause.split()).rstrip('.')}."


def _parse(url: str) -> dict[str, str]:
    """libpq's errors quote what it could not read, and it takes part of a badly written password for the address."""
    try:
        given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    except psycopg.Error, UnicodeError:
        given = None
    if (
        given is None
        or not url.startswith(("postgresql://", "postgres://"))
        or any("@" in given.get(key, "") for key in ("host", "port", "dbname"))
    ):
        raise ConfigurationError(
            "The store's URL can't be read. Write postgresql://user:password@host:port/database, "
            "with any of @ / ? % in the password percent-encoded, and only options that libpq knows."
        )
    return given


def _count_fork_step() -> None:
    global _fork_steps
    _fork_steps += 1


around_fork(_count_fork_step, _count_fork_step)


@after_fork
def _give_up_inherited_sockets() -> None:
    """An inherited socket would keep a dead parent's lock held, and `close()` would end a live parent's session.

    So the null device takes each socket's place. Whatever still refers to that descriptor can then do no harm.
    """
    keep_inherited(*_connections)
    for db in _connections:
        with suppress(psycopg.Error, OSError), open(os.devnull, "r+b") as null:  # noqa: PTH123
            os.dup2(null.fileno(), db.fileno(), inheritable=False)
    _connections.clear()
