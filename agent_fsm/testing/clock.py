"""A clock that moves only when it is told to."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta

from agent_fsm.clock import Clock


class FakeClock(Clock):
    """Pass it as a machine's or a host's `clock`. Deadlines wait for `advance`; backoff passes by itself."""

    def __init__(self, now: float = 1_800_000_000.0) -> None:
        self._now = now
        self._timers: dict[object, tuple[float, Callable[[], Awaitable[None] | None]]] = {}
        self._started: list[asyncio.Future[None]] = []

    def now(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], Awaitable[None] | None]) -> Callable[[], None]:
        key = object()
        self._timers[key] = when, callback
        if when <= self._now:
            asyncio.get_running_loop().call_soon(self._fire)

        def cancel() -> None:
            self._timers.pop(key, None)

        return cancel

    def _fire(self) -> None:
        while due := [key for key, (when, _) in self._timers.items() if when <= self._now]:
            _, callback = self._timers.pop(min(due, key=lambda key: self._timers[key][0]))
            if inspect.isawaitable(started := callback()):
                self._started.append(asyncio.ensure_future(started))

    async def sleep_until(self, when: float) -> None:
        await self.advance(max(0, when - self._now))

    async def advance(self, by: float | timedelta) -> None:
        """Jump forward, as over a time that the process slept through, and queue the moves of the deadlines passed."""
        self._now += by.total_seconds() if isinstance(by, timedelta) else by
        await asyncio.sleep(0)
        self._fire()
        while running := [task for task in self._started if not task.done()]:
            await asyncio.wait(running)
            self._fire()
        self._started.clear()
