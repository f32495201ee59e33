"""One timer for the earliest of a store's deadlines, so that a waiting conversation needs no memory."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from functools import partial

from agent_fsm.clock import Clock
from agent_fsm.core.errors import StoreError
from agent_fsm.log import log
from agent_fsm.runtime.loop import HostLoop
from agent_fsm.stores.base import ConversationInfo, Store

_LOOK_AGAIN = 60.0
"""The longest sleep. Timers stop while a machine is suspended, and a failed deadline needs a retry."""
_PAGE = 100


class _State(Enum):
    SLEEPING = auto()
    FIRING = auto()
    STOPPED = auto()


class DeadlineTimer:
    """`fire` queues one conversation's deadline, and says whether it did."""

    __slots__ = ("_cancel_sleep", "_clock", "_fire", "_loop", "_next", "_state", "_store")

    def __init__(
        self,
        store: Store,
        clock: Clock,
        loop: HostLoop,
        fire: Callable[[ConversationInfo], Awaitable[bool]],
    ) -> None:
        self._store = store
        self._clock = clock
        self._loop = loop
        self._fire = fire
        self._state = _State.SLEEPING
        self._next = math.inf
        self._cancel_sleep: Callable[[], None] = lambda: None

    def expect(self, at: float) -> None:
        """Look at the store's deadlines no later than this."""
        if at < self._next:
            self._next = at
            self._sleep()

    def stop(self) -> None:
        self._state = _State.STOPPED
        self._cancel_sleep()

    def _sleep(self) -> None:
        if self._state is _State.SLEEPING and self._next < math.inf:
            self._cancel_sleep()
            wake_at = min(self._next, self._clock.now() + _LOOK_AGAIN)
            wake = partial(self._loop.spawn_chore, self._wake)
            self._cancel_sleep = self._clock.call_at(wake_at, wake)

    async def _wake(self) -> None:
        if self._state is not _State.SLEEPING:
            return
        self._state = _State.FIRING
        try:
            await self._fire_all()
        except StoreError as error:
            log(logging.ERROR, "deadlines_unreadable", error=str(error))
            self._next = self._clock.now() + _LOOK_AGAIN
        finally:
            if self._state is _State.FIRING:
                self._state = _State.SLEEPING
        self._sleep()

    async def _fire_all(self) -> None:
        # Conversations that are another agent's, that wait for `machine.agent`, or that failed.
        skipped: set[str] = set()
        while self._state is _State.FIRING:
            # What the store says next replaces all that was expected before.
            self._next = self._clock.now() + _LOOK_AGAIN if skipped else math.inf
            page = await self._store.deadlines(_PAGE + 2 * len(skipped))
            infos = [info for info in page if info.id not in skipped]
            due = [info for info in infos if (info.deadline or 0) <= self._clock.now()]
            if not due:
                if infos:
                    self.expect(infos[0].deadline or 0)
                return
            fired = await asyncio.gather(*map(self._fire, due))
            skipped.update(info.id for info, done in zip(due, fired, strict=True) if not done)
