"""Time, behind an interface that a test can replace."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context


class Clock:
    """Wall time. Deadlines are stored, so they must mean the same in the next process."""

    def now(self) -> float:
        return time.time()

    def call_at(self, when: float, callback: Callable[[], Awaitable[None] | None]) -> Callable[[], None]:
        """Call back at about that time, unless the result is called first. The callback may return a task."""
        return asyncio.get_running_loop().call_later(when - self.now(), callback, context=Context()).cancel

    async def sleep_until(self, when: float) -> None:
        await asyncio.sleep(when - self.now())


SYSTEM_CLOCK = Clock()
