"""A clock that moves only when it is told to."""

import asyncio
import inspect
from collections.abc import Callable
from datetime import timedelta

from agent_fsm.clock import Callback, ManualClock


class FakeClock(ManualClock):
    """Pass it as a machine's or a host's `clock`. Deadlines wait for `advance`; backoff passes by itself."""

    def __init__(self, now: float = 1_800_000_000.0) -> None:
        super().__init__(now)
        self._started: list[asyncio.Future[None]] = []

    def call_at(self, when: float, callback: Callback) -> Callable[[], None]:
        if when <= self._now:
            asyncio.get_running_loop().call_soon(self._fire)
        return super().call_at(when, callback)

    def _fire(self) -> None:
        self._started += [asyncio.ensure_future(each) for each in self._call_due() if inspect.isawaitable(each)]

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
