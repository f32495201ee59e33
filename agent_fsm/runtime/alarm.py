"""One timer for the earliest of a store's deadlines, so that a waiting conversation needs no task and no memory."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from agent_fsm.core.errors import AgentError, StoreError
from agent_fsm.log import log

if TYPE_CHECKING:
    from agent_fsm.runtime.home import Home

_LOOK_AGAIN = 60.0
"""The longest sleep. Timers stand still while a machine is suspended, and a deadline that failed needs another try."""


class Alarm:
    __slots__ = ("_at", "_disarm", "_home", "_loop", "_ringing")

    def __init__(self, home: "Home") -> None:
        self._home = home
        self._at = math.inf
        self._disarm: Callable[[], None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ringing = False

    def expect(self, at: float) -> None:
        """Look at the store's deadlines no later than this."""
        loop, clock = asyncio.get_running_loop(), self._home.clock
        if self._ringing:
            self._at = min(self._at, at)
        elif (at < self._at or loop is not self._loop) and not self._home.closed:
            self.disarm()
            self._at, self._loop = at, loop
            self._disarm = clock.call_at(min(at, clock.now() + _LOOK_AGAIN), lambda: self._home.spawn(self._ring()))

    def disarm(self) -> None:
        if self._disarm:
            self._disarm()
        self._at, self._disarm = math.inf, None

    async def _ring(self) -> None:
        """Queue the move of each deadline that has passed, and wait for the next."""
        if self._ringing:
            return
        self._ringing = True
        try:
            await self._ring_all()
        except StoreError as error:
            log(logging.ERROR, "deadlines_unreadable", error=str(error))
            self._at = self._home.clock.now() + _LOOK_AGAIN
        finally:
            self._ringing, at = False, self._at
            self.disarm()
        if at < math.inf:
            self.expect(at)

    async def _ring_all(self) -> None:
        store, clock = self._home.store, self._home.clock
        stuck: set[str] = set()
        while True:
            # Each conversation that is rung expects its own overdue deadline. This look replaces all such expectations.
            self._at = clock.now() + _LOOK_AGAIN if stuck else math.inf
            infos = [info for info in await store.deadlines(100 + len(stuck)) if info.id not in stuck]
            if not (due := [info.id for info in infos if (info.deadline or 0) <= clock.now()]):
                break
            rung = await asyncio.gather(*map(self._ring_one, due))
            stuck.update(id for id, done in zip(due, rung, strict=True) if not done)
        if infos:
            self.expect(infos[0].deadline or 0)

    async def _ring_one(self, id: str) -> bool:
        try:
            worker = await self._home.open(id)
            worker.refuse_if_closing()
            before = worker.conversation.seq
            await worker.input(lambda _: [])  # Every input begins by ringing an overdue deadline.
        except AgentError as error:
            log(logging.ERROR, "deadline_failed", conversation_id=id, error=str(error))
            return False
        return worker.conversation.seq > before
