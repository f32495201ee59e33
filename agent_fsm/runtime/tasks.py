"""Tasks that outlive the call that starts them."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

_running: set[asyncio.Task[None]] = set()


def start(
    work: Coroutine[Any, Any, None], context: Context | None, when_done: Callable[[asyncio.Task[None]], None]
) -> asyncio.Task[None]:
    """Start a task in the given context or an empty one, never in that of whoever happens to be calling."""

    def done(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        when_done(task)

    # Made directly, so that an application's eager task factory can't run it before it has been recorded.
    task = asyncio.Task(work, context=Context() if context is None else context, name="agent_fsm")
    _running.add(task)  # The loop holds tasks only weakly.
    task.add_done_callback(done)
    return task


def loop_is_ending() -> bool:
    """Whether every task is being cancelled, as when `asyncio.run` has finished."""
    tasks = asyncio.all_tasks()
    return len(tasks) > 1 and all(task.cancelling() for task in tasks)
