"""Waking those who wait for something to change, on whichever event loop is running."""

import asyncio
from collections.abc import Callable
from functools import partial


class Signals:
    """Callbacks by key. Each is called once, and means only that it is worth looking again."""

    __slots__ = ("_listeners",)

    def __init__(self) -> None:
        self._listeners: dict[str | None, set[Callable[[], None]]] = {}

    def listen(self, key: str | None, callback: Callable[[], None]) -> None:
        self._listeners.setdefault(key, set()).add(callback)

    async def wait(self, key: str | None) -> None:
        future = asyncio.get_running_loop().create_future()
        self.listen(key, callback := partial(_resolve, future))
        try:
            await future
        finally:
            self._listeners.get(key, set()).discard(callback)

    def send(self, key: str | None) -> None:
        for callback in self._listeners.pop(key, ()):
            callback()

    def send_all(self) -> None:
        for key in list(self._listeners):
            self.send(key)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
