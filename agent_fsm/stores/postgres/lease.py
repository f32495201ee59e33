"""Telling live hosts from dead ones across machines: each holds an advisory lock on a connection of its own."""

import asyncio
import logging
import re
import secrets
import time
from contextlib import suppress

import anyio

from agent_fsm.core.errors import StoreError
from agent_fsm.log import log
from agent_fsm.stores.postgres import sql
from agent_fsm.stores.postgres.pool import Link, Session

GRACE = 3.0
"""A restart of the database drops every lock. Live hosts have this many seconds to take theirs again."""
_LOOK_AGAIN = 0.25


class AdvisoryLocks:
    def __init__(self, link: Link) -> None:
        self._link, self._key = link, secrets.randbits(63)
        self._name = f"{self._key:016x}"
        self._session: Session | None = None

    async def name(self) -> str:
        if self._session is None or self._session.task.done():
            self._session = Session(self._link, sql.LOCK.format(key=self._key))
        await self._session.ready()
        return self._name

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        # A name of another shape is from a journal that was kept in another kind of store.
        if claimant is None or claimant == self._name or not re.fullmatch("[0-7][0-9a-f]{15}", claimant):
            return True
        try:
            while True:
                ((free, uptime),) = await self._link.run(sql.LOOK_AT_LOCK, {"key": int(claimant, 16)})
                # Uptime alone misses a failover, and a recovery from the crash of one server process.
                settled_in = GRACE - min(uptime, time.monotonic() - self._link.back_at)
                if not free or settled_in <= 0:
                    return bool(free)
                await asyncio.sleep(_LOOK_AGAIN)
        except StoreError as error:  # The caller asks again, which it would not after an error.
            log(logging.WARNING, "owner_unknown", error=str(error))
            return False

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session and session.task.cancel():
            await asyncio.wait([session.task])
            with suppress(StoreError), anyio.move_on_after(1):  # The server lets go a moment after the socket closes.
                await self._link.run(sql.AWAIT_UNLOCK, {"key": self._key}, retry=False)
