"""How long a server may say nothing. A model that is reasoning is given longer, as a retry would be billed again."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from agent_fsm.core.errors import ModelError, TransientModelError

PATIENCE = 10
"""The longest silence, in idle timeouts."""


class _SilenceError(ModelError):
    """It is no refusal, so the request is not tried again with less in view."""


class Activity(Enum):
    """What a stream shows of the model."""

    UNKNOWN = auto()
    """Silence is allowed for while keep-alives come."""
    WORKING = auto()
    """It is reasoning, or using one of its provider's tools. Silence is allowed for."""
    ANSWERING = auto()
    """Silence is a fault, and keep-alives don't count."""


class Deadline:
    """Raises TimeoutError once `progress` is too old. Its one timer is looked at only when it fires."""

    def __init__(self, idle_timeout: float, activity: Callable[[], Activity], on_long_wait: Callable[[], None]) -> None:
        self._idle = idle_timeout
        self._activity = activity
        self._on_long_wait = on_long_wait
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)
        self.now = self._loop.time
        self.progress = 0.0
        """When the last real event came."""
        self.heard = 0.0
        """When anything else last came, such as a keep-alive."""

    async def __aenter__(self) -> Deadline:
        await self._timeout.__aenter__()
        self._start()
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*error)

    def shorten(self, seconds: float) -> None:
        if seconds < self._idle:
            self._idle = seconds
            self._timer.cancel()
            self._start()

    def error(self) -> ModelError:
        """Why the wait ended."""
        due = self._due()
        if due == self.heard + self._idle and self._has_keep_alives():
            return TransientModelError(f"The server's keep-alives stopped for {self._idle:g} s.")
        seconds = f"{round(due - self.progress, 3):g} s"
        if self._activity() is Activity.WORKING:
            return _SilenceError(
                f"The model worked in silence for {seconds}. It is not called again, as each call may be billed. "
                f"Lower its reasoning_effort, or raise idle_timeout: the limit is {PATIENCE} times that."
            )
        return TransientModelError(f"The server sent nothing of the answer for {seconds}.")

    def _start(self) -> None:
        self.progress = self.now()
        self._timer = self._loop.call_later(self._idle, self._check)

    def _has_keep_alives(self) -> bool:
        # What comes hard on the heels of an event is no promise of more.
        return self.heard - self.progress > self._idle / PATIENCE

    def _due(self) -> float:
        activity, longest = self._activity(), self.progress + PATIENCE * self._idle
        if activity is not Activity.ANSWERING and self._has_keep_alives():
            return min(self.heard + self._idle, longest)
        return longest if activity is Activity.WORKING else self.progress + self._idle

    def _check(self, last_chance: bool = False) -> None:
        now, due = self.now(), self._due()
        if now < due:
            if due > self.progress + self._idle:
                self._on_long_wait()
            self._timer = self._loop.call_at(min(due, now + self._idle), self._check)
        elif last_chance:
            self._timeout.reschedule(0)
        else:  # If something blocked the loop, what arrived meanwhile has yet to be read.
            self._timer = self._loop.call_later(0.01, self._check, True)
