"""Waking those who wait for something to change."""

import asyncio
from collections.abc import Callable
from functools import partial


class Waiters:
    """Callbacks by message id, or under None for the conversation as a whole.

    Each is called once, and means only that it is worth looking again.
    """

    __slots__ = ("_callbacks",)

    def __init__(self) -> None:
        self._callbacks: dict[str | None, set[Callable[[], None]]] = {}

    def add(self, key: str | None, callback: Callable[[], None]) -> None:
        self._callbacks.setdefault(key, set()).add(callback)

    async def wait(self, key: str | None) -> None:
        future = asyncio.get_running_loop().create_future()
        callback = partial(resolve, future)
        self.add(key, callback)
        try:
            await future
        finally:
            self._callbacks.get(key, set()).discard(callback)

    def wake(self, key: str | None) -> None:
        for callback in self._callbacks.pop(key, ()):
            callback()

    def wake_all(self) -> None:
        for key in list(self._callbacks):
            self.wake(key)


def resolve(future: asyncio.Future[None]) -> None:
    """Wake whoever awaits a future, unless it or its loop is past that."""
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(None)
