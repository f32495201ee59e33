"""Making a call on the event loop of another thread."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from agent_fsm.core.errors import ConfigurationError

_LOOK_SECONDS = 0.1
"""A blocked thread wakes this often, to take Ctrl-C and to notice a loop that has ended."""


class ForwardedCall[T]:
    """It runs in the caller's context. A caller that gives up waits for it to be cancelled."""

    def __init__(self, loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]]) -> None:
        self._loop = loop
        self._call = call
        self._task: asyncio.Task[T] | None = None
        self._finished: concurrent.futures.Future[object] = concurrent.futures.Future()
        self._finished.set_running_or_notify_cancel()

    async def wait(self) -> T:
        self._post(self._start)
        try:
            await asyncio.wrap_future(self._finished)
        except asyncio.CancelledError:
            self._post(self._cancel)
            with anyio.CancelScope(shield=True):
                await asyncio.wrap_future(self._finished)
            raise
        assert self._task, "only a cancel finishes a call that never started"
        return self._task.result()

    def block(self, *, may_end: bool) -> T:
        """`may_end` is for a loop of the application's, which may stop under the call."""
        try:
            self._post(self._start)
            self._block_until_finished(may_end)
        except BaseException:  # Such as Ctrl-C.
            self._post(self._cancel)
            self._block_until_finished(may_end)
            raise
        if self._task and self._task.done() and not self._task.cancelled():
            return self._task.result()
        self._post(self._cancel)
        raise ConfigurationError(
            "The event loop that this host or machine was living on ended during the call, which "
            "may have been stored. Keep that loop running, or use only ask() and run_sync()."
        )

    def _block_until_finished(self, may_end: bool) -> None:
        while not self._finished.done():
            with suppress(TimeoutError):
                self._finished.result(_LOOK_SECONDS)
            if may_end and not self._loop.is_running():
                return

    def _post(self, function: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function)

    def _start(self) -> None:
        async def run() -> T:
            return await self._call()

        self._task = self._loop.create_task(run())
        self._task.add_done_callback(self._finished.set_result)

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()
        else:
            self._finished.set_result(None)
