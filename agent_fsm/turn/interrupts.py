"""Stopping a wait from outside.

This is asyncio's cancellation, not an anyio scope's, which is raised again at every await and so would cut short a
tool's `finally: await rollback()`.
"""

import asyncio
from typing import Self

CLEANUP_SECONDS = 2.0
"""How long code may take over being cancelled before it is cancelled again."""


class Interrupted(BaseException):
    """A block was stopped. Like the cancellation that it stands for, it passes through `except Exception`."""


class Interruptible:
    """A block that `interrupt` ends with Interrupted. While it runs it is a member of `group`."""

    __slots__ = ("_before", "_cancels", "_group", "_next", "_task")

    def __init__(self, group: set[Interruptible], *, after: float | None = None) -> None:
        task = asyncio.current_task()
        assert task, "only a task can be interrupted"
        self._task, self._before, self._group = task, task.cancelling(), group
        self._cancels = 0
        self._next: asyncio.Handle | None = None
        if after is not None:
            self._next = task.get_loop().call_later(after, self._cancel)

    def interrupt(self) -> None:
        # It waits its turn on the loop, so that it lands only while the block is suspended.
        if self._next is None:
            self._next = self._task.get_loop().call_soon(self._cancel)

    def _cancel(self) -> None:
        self._cancels += 1
        self._task.cancel()
        self._next = self._task.get_loop().call_later(CLEANUP_SECONDS, self._cancel)

    def __enter__(self) -> Self:
        self._group.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._group.discard(self)
        if self._next:
            self._next.cancel()
        if not self._cancels:
            return
        for _cancel in range(self._cancels):
            self._task.uncancel()
        if kind is asyncio.CancelledError and self._task.cancelling() <= self._before:
            raise Interrupted from None
