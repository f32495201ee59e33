"""Time, behind an interface that a test can replace."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context

type Callback = Callable[[], Awaitable[None] | None]


class Clock:
    """Wall time. Deadlines are stored, so they must mean the same in the next process."""

    def now(self) -> float:
        return time.time()

    def call_at(self, when: float, callback: Callback) -> Callable[[], None]:
        """Call back at about that time, unless the result is called first. The callback may return a task."""
        return asyncio.get_running_loop().call_later(when - self.now(), callback, context=Context()).cancel

    async def sleep_until(self, when: float) -> None:
        await asyncio.sleep(when - self.now())


class ManualClock(Clock):
    """A clock that only its subclass moves."""

    def __init__(self, now: float) -> None:
        self._now = now
        self._timers: dict[object, tuple[float, Callback]] = {}

    def now(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callback) -> Callable[[], None]:
        def cancel() -> None:
            self._timers.pop(cancel, None)

        self._timers[cancel] = when, callback
        return cancel

    def _call_due(self) -> list[Awaitable[None] | None]:
        """Call back all whose time has come, earliest first, and return what each gave."""
        results = []
        while due := [key for key, (when, _) in self._timers.items() if when <= self._now]:
            _, callback = self._timers.pop(min(due, key=lambda key: self._timers[key][0]))
            results.append(callback())
        return results


SYSTEM_CLOCK = Clock()
