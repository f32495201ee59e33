"""Calling a tool or an action: in a thread if it is sync, within its timeout, and interruptibly."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from agent_fsm.agents.tools import Tool
from agent_fsm.turn import user_code
from agent_fsm.turn.interrupts import Interrupted, Interruptible
from agent_fsm.turn.run import Run

type OnAbandoned = Callable[[asyncio.Task[Any]], object]
"""Gets the task that waits for a thread, when the thread's call has been given up."""


class TimedOutError(Exception):
    """The tool's timeout passed. A TimeoutError could have come from inside the tool."""


def invoke(
    run: Run,
    tool: Tool[..., Any],
    bound: Callable[[], Any],
    on_abandoned: OnAbandoned = asyncio.Task.cancel,
) -> Awaitable[Any]:
    """Call a tool's function, whose arguments are already bound."""
    function = bound if tool.is_async else partial(in_thread, bound, on_abandoned)
    return within_timeout(run, tool.timeout, user_code.call(run.session, function))


async def within_timeout(run: Run, seconds: float | None, work: Awaitable[Any]) -> Any:
    with run.interruptible():
        if seconds is None:
            return await work
        try:
            with Interruptible(set(), after=seconds):
                return await work
        except Interrupted:
            raise TimedOutError from None


async def in_thread(function: Callable[[], Any], on_abandoned: OnAbandoned) -> Any:
    def guarded() -> Any:
        try:
            return function()
        except SystemExit as error:
            raise user_code.ExitError from error

    # With a limiter of its own, a call never waits for a thread and starts after it was given up.
    limiter = anyio.CapacityLimiter(1)
    running = anyio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=limiter)
    thread = asyncio.create_task(running)
    try:
        result = await asyncio.shield(thread)
    except asyncio.CancelledError:
        on_abandoned(thread)
        raise
    return await result if inspect.isawaitable(result) else result
