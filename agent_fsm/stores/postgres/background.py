"""The event loop on which a process does all of its talking to Postgres.

So a store serves any number of loops and threads, and its lock lasts when a caller's loop ends or is blocked.
It is a selector loop, as psycopg can't use the kind that Windows has by default.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

from agent_fsm.loop_thread import LoopThread

_NAME = "agent_fsm postgres"
_thread = LoopThread(_NAME, asyncio.SelectorEventLoop)


def run[T](work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Run a coroutine there, and wait for it here."""
    return asyncio.wrap_future(_thread.submit(work))


def call(callback: Callable[[], object]) -> None:
    """Call a function there, from any thread."""
    _thread.loop.call_soon_threadsafe(callback, context=Context())


def spawn[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """From there, start a task that belongs to no caller."""
    return asyncio.create_task(work, name=_NAME, context=Context())
