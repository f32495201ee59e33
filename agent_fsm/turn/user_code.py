"""Calling the application's code, and knowing which conversations are waiting for it."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from string.templatelib import Template
from typing import Any

from agent_fsm.core.errors import CallbackError
from agent_fsm.log import log


class ExitError(Exception):
    """The code called `sys.exit`, as argparse does on a bad argument. That must not end every conversation."""


class _Frame:
    """One call. A task that the code spawns inherits the frame, but it holds no one up once the call returns."""

    __slots__ = ("waiter",)

    def __init__(self, waiter: object) -> None:
        self.waiter: object | None = waiter


_frames: ContextVar[tuple[_Frame, ...]] = ContextVar("agent_fsm_frames", default=())


def waiters() -> list[object]:
    """The sessions that can't go on until the code that is running now returns."""
    return [frame.waiter for frame in _frames.get() if frame.waiter is not None]


async def call(waiter: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync or async function on behalf of `waiter`."""
    frame = _Frame(waiter)
    token = _frames.set((*(outer for outer in _frames.get() if outer.waiter is not None), frame))
    try:
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # It awaited something that had been cancelled. Passing that on would look like the loop shutting down.
        raise RuntimeError(
            "A CancelledError escaped, though the turn was not cancelled."
        ) from error
    except SystemExit as error:
        raise ExitError from error
    finally:
        frame.waiter = None
        _frames.reset(token)


def refuse_template(what: str, result: object) -> None:
    """Only its author knows how a t-string becomes text."""
    if isinstance(result, Template):
        raise CallbackError(f"{what} returned a t-string. Return text, as an f-string gives.")


def log_failure(what: str, error: BaseException | None) -> None:
    log(logging.ERROR, "application_code_failed", where=what, exc_info=error)


def blame(what: str, error: BaseException) -> CallbackError:
    """Log an exception, and return an error that names only its type: its text may hold secrets."""
    log_failure(what, error)
    blamed = CallbackError(f"{what} raised {type(error).__name__}.")
    blamed.__cause__ = error
    return blamed
