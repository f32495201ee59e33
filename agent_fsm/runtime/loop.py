"""The event loop that a host lives on, and how calls from elsewhere reach it.

Theory of operation: a host's locks, timers and tasks belong to one loop at a time, so nothing else
in the runtime needs to be thread-safe. The first call chooses the loop: its own if it is async, or
the shared background loop if it blocks. After that, a call from outside that loop goes by this table:

| The host's loop is           | An async call               | A blocking call              |
| ---------------------------- | --------------------------- | ---------------------------- |
| the background loop          | is forwarded to it          | is forwarded to it           |
| running in another thread    | is refused                  | is forwarded to it           |
| idle, in this thread or none | moves the host to its own   | moves it to the background   |
| closed, or a parent process's| moves the host to its own   | moves it to the background   |

A move is like a restart: the journals stay, and whatever was running has crashed.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from functools import partial, wraps
from typing import Any, Concatenate

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.log import log
from agent_fsm.loop_thread import LoopThread, after_fork, keep_inherited, running_loop
from agent_fsm.runtime.forwarding import ForwardedCall

_BACKGROUND = LoopThread("agent_fsm")
_choosing = threading.RLock()
_strong_references: set[HostTask] = set()
"""A loop holds its tasks only weakly, and a turn must go on when its machine is dropped."""


@after_fork
def _renew_lock() -> None:
    global _choosing
    _choosing = threading.RLock()


class HostTask(asyncio.Task[None]):
    """A task of the runtime's own. No application's cancel scope or task factory applies to it."""

    cancelled_by_shutdown = False

    def cancel(self, msg: object = None) -> bool:
        # `asyncio.run` cancels what is left while the loop stands still. Nothing else does.
        self.cancelled_by_shutdown |= not self.get_loop().is_running()
        return super().cancel(msg)


class HostLoop:
    """`reset` drops all that belongs to the last loop. `start` runs before the first call on the next."""

    def __init__(self, reset: Callable[[], None], start: Callable[[], Awaitable[None]]) -> None:
        self._reset = reset
        self._start = start
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = os.getpid()
        self._thread = 0
        self._starting: asyncio.Lock | None = None
        """Held while `start` runs, and None once it has succeeded."""
        self._calls: set[object] = set()
        self._tasks: set[HostTask] = set()
        self._chores: set[HostTask] = set()

    def is_on_its_thread(self) -> bool:
        """Whether the caller can't be racing with the host. This is cheaper than asking for its loop."""
        return self._thread == threading.get_ident()

    @property
    def is_running(self) -> bool:
        return self._loop is not None and self._loop.is_running() and self._pid == os.getpid()

    # Calls.

    async def run[T](self, call: Callable[[], Awaitable[T]], *, start: bool = True) -> T:
        """Make an async call on the host's loop."""
        here, token = asyncio.get_running_loop(), object()
        with _choosing:
            loop = here if here is self._loop else self._choose(here, blocking=False)
            calls = self._calls
            calls.add(token)
        try:
            if loop is not here:
                return await ForwardedCall(loop, partial(self.run, call, start=start)).wait()
            self._thread = threading.get_ident()
            if start and self._starting:
                await self._start_once(self._starting)
            return await call()
        finally:
            calls.discard(token)

    def block_on[T](self, work: Awaitable[T]) -> T:
        """Await something on the host's loop, from sync code in any thread."""
        token = object()
        try:
            with _choosing:
                loop = self._choose(running_loop(), blocking=True)
                calls = self._calls
                calls.add(token)
        except ConfigurationError:
            if isinstance(work, Coroutine):
                work.close()
            raise
        try:
            return ForwardedCall(loop, lambda: work).block(may_end=not _BACKGROUND.owns(loop))
        finally:
            calls.discard(token)

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call a plain function now or, from another thread, ahead of that thread's next call."""
        loop = self._loop
        if loop and self._is_running_elsewhere(loop, running_loop()):
            loop.call_soon_threadsafe(function)
        else:
            function()

    async def _start_once(self, lock: asyncio.Lock) -> None:
        async with lock:
            if self._starting:
                await self._start()
                self._starting = None

    def _is_running_elsewhere(
        self, loop: asyncio.AbstractEventLoop, here: asyncio.AbstractEventLoop | None
    ) -> bool:
        is_running = _BACKGROUND.owns(loop) or loop.is_running()
        return is_running and loop is not here and self._pid == os.getpid()

    def _choose(
        self, here: asyncio.AbstractEventLoop | None, *, blocking: bool
    ) -> asyncio.AbstractEventLoop:
        loop = self._loop
        if loop and self._is_running_elsewhere(loop, here):
            if blocking or _BACKGROUND.owns(loop):
                return loop
            raise ConfigurationError(
                "This host or machine is in use on the event loop of another thread. From other "
                "threads, call ask() or run_sync() in place of asyncio.run()."
            )
        is_gone = loop is None or loop.is_closed() or self._pid != os.getpid()
        is_busy = not is_gone and (self._calls or not all(task.done() for task in self._tasks))
        if blocking and (_BACKGROUND.owns(here) or (is_busy and loop is here)):
            raise ConfigurationError(
                "A blocking call here would stop the event loop that a turn or a subscriber is using. "
                "Use await, as in `await machine.process_message(...)`."
            )
        if is_busy:
            raise ConfigurationError(
                "This host or machine has work on an event loop that is not running. "
                "Run that loop again, or close it."
            )
        target = _BACKGROUND.loop if blocking or here is None else here
        self._move(target, old_is_gone=is_gone)
        return target

    def _move(self, loop: asyncio.AbstractEventLoop, *, old_is_gone: bool) -> None:
        if self._pid != os.getpid():
            keep_inherited(self._loop)
        for chore in () if old_is_gone else self._chores:
            chore.cancel()
        is_first = self._loop is None
        self._loop, self._pid, self._thread = loop, os.getpid(), 0
        self._calls, self._tasks, self._chores = set(), set(), set()
        self._starting = asyncio.Lock()
        if not is_first:
            self._reset()

    # Tasks.

    def spawn(self, work: Coroutine[Any, Any, None], context: Context | None = None) -> HostTask:
        """Start a task in the given context or an empty one, never in that of whoever is calling."""
        return _start_task(work, context, self._tasks, self._loop)

    def spawn_chore(self, call: Callable[[], Coroutine[Any, Any, None]]) -> HostTask:
        """Start a task that a move may cancel, as `start` does the same work on the next loop."""
        if running_loop() is self._loop:
            return _start_task(call(), None, self._chores, self._loop)
        # A FakeClock calls back on its caller's loop.
        return _start_task(self.run(call), None, set(), None)

    async def cancel_tasks(self) -> None:
        tasks = [*self._tasks, *self._chores]
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        if tasks:
            await asyncio.wait(tasks)


def on_host_loop[S, **P, T](
    method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Have a method run on the HostLoop that its object keeps at `_loop`."""

    @wraps(method)
    async def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        loop: HostLoop = self._loop
        return await loop.run(partial(method, self, *args, **kwargs))

    return wrapper


def _start_task(
    work: Coroutine[Any, Any, None],
    context: Context | None,
    group: set[HostTask],
    loop: asyncio.AbstractEventLoop | None,
) -> HostTask:
    def done(_: object) -> None:
        _strong_references.discard(task)
        group.discard(task)
        if not task.cancelled() and task.exception():
            log(logging.ERROR, "background_task_failed", exc_info=task.exception())

    task = HostTask(
        work, loop=loop, context=Context() if context is None else context, name="agent_fsm"
    )
    _strong_references.add(task)
    group.add(task)
    task.add_done_callback(done)
    return task
