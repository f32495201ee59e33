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
    __slots__ = ("_at", "_disarm", "_home", "_loop")

    def __init__(self, home: "Home") -> None:
        self._home = home
        self._at = math.inf
        self._disarm: Callable[[], None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def expect(self, at: float) -> None:
        """Look at the store's deadlines no later than this."""
        loop, clock = asyncio.get_running_loop(), self._home.clock
        if (at < self._at or loop is not self._loop) and not self._home.closed:
            self.disarm()
            self._at, self._loop = at, loop
            self._disarm = clock.call_at(min(at, clock.now() + _LOOK_AGAIN), lambda: self._home.spawn(self.ring()))

    def disarm(self) -> None:
        if self._disarm:
            self._disarm()
        self._at, self._disarm = math.inf, None

    async def ring(self) -> None:
        """Queue the move of each deadline that has passed, and wait for the next."""
        home = self._home
        self.disarm()
        stuck: set[str] = set()
        try:
            while infos := [info for info in await home.store.deadlines(100 + len(stuck)) if info.id not in stuck]:
                if not (due := [info.id for info in infos if (info.deadline or 0) <= home.clock.now()]):
                    self.expect(infos[0].deadline or 0)
                    break
                rung = await asyncio.gather(*map(self._ring_one, due))
                stuck.update(id for id, done in zip(due, rung, strict=True) if not done)
        except StoreError as error:
            log(logging.ERROR, "deadlines_unreadable", error=str(error))
            stuck.add("")
        if stuck:
            self.expect(home.clock.now() + _LOOK_AGAIN)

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
