"""Handing results and notices to the event loops that wait for them, from any thread."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from agent_fsm.loop_thread import running_loop
from agent_fsm.stores.base import Listener, Notice
from agent_fsm.stores.per_process import ProcessKey, this_process

type Outcome = tuple[asyncio.Future[Any], object]
"""A future, and its result or the exception that it is to raise."""


def resolve(outcomes: Iterable[Outcome]) -> None:
    """Finish futures on their own loops, waking each loop once."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[Outcome]] = defaultdict(list)
    for future, result in outcomes:
        by_loop[future.get_loop()].append((future, result))
    for loop, own in by_loop.items():
        _call_on(loop, partial(_resolve_here, own))


def _resolve_here(outcomes: Iterable[Outcome]) -> None:
    for future, result in outcomes:
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    """Call now if this thread is running that loop, and otherwise soon."""
    if loop is running_loop():
        callback()
        return
    with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        loop.call_soon_threadsafe(callback)


@dataclass(frozen=True, slots=True, eq=False)
class _Watch:
    listener: Listener
    loop: asyncio.AbstractEventLoop
    process: ProcessKey


class Listeners:
    """A store's listeners. Each is called on the loop that added it.

    Any thread may use this. It needs no lock, as each change is one operation on a dictionary.
    """

    __slots__ = ("_watches",)

    def __init__(self) -> None:
        self._watches: dict[_Watch, None] = {}

    def add(self, listener: Listener) -> Callable[[], None]:
        """Add a listener on the running loop, and return the function that removes it."""
        watch = _Watch(listener, asyncio.get_running_loop(), this_process())
        self._watches[watch] = None
        return partial(self._watches.pop, watch, None)

    async def add_and_start(self, listener: Listener, start: Callable[[], Awaitable[None]]) -> Callable[[], None]:
        """`add`, then wait for the source of the notices. The listener is removed again if that fails."""
        remove = self.add(listener)
        try:
            await start()
        except BaseException:
            remove()
            raise
        return remove

    def notify(self, notices: Sequence[Notice | None]) -> None:
        here = running_loop()
        for watch in list(self._watches):
            if watch.loop is here:
                self._deliver(watch, notices)
            elif self._is_live(watch):
                _call_on(watch.loop, partial(self._deliver, watch, notices))

    def __len__(self) -> int:
        return sum(map(self._is_live, list(self._watches)))

    def _deliver(self, watch: _Watch, notices: Sequence[Notice | None]) -> None:
        for notice in notices:
            if watch in self._watches:
                watch.listener(notice)

    def _is_live(self, watch: _Watch) -> bool:
        """The watch of a closed loop or of a parent process is dropped."""
        if watch.process != this_process() or watch.loop.is_closed():
            self._watches.pop(watch, None)
        return watch in self._watches
