"""Telling live hosts from dead ones across machines.

Each host holds an advisory lock on a connection of its own, and has a row in `agent_fsm.leases`.

A free lock does not prove that its host is dead: a live one may have lost its connection, and be about to lock again.
So the first to find the lock free writes the time in the row, and the host's turns may be taken GRACE seconds later.
That time is shared, so the wait is once for each host, however many conversations it had and whoever asks.

A host clears the time when it locks again. It deletes its row when it closes, and then nobody waits.
"""

import asyncio
import logging
import math
import re
import secrets
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from agent_fsm.core.errors import StoreError
from agent_fsm.log import log
from agent_fsm.stores.per_process import PerProcess
from agent_fsm.stores.postgres import background, sql
from agent_fsm.stores.postgres.database import Connection
from agent_fsm.stores.postgres.dedicated import DedicatedConnection
from agent_fsm.stores.postgres.pool import Pool

GRACE = 3.0
"""Seconds that a host has to lock again, after losing its connection or a restart of the database."""
_LOOK_AGAIN = 0.25
_PING_EVERY = 1.0
"""A proxy may drop a connection without telling the client. This must find that out well within GRACE."""
_NAME = re.compile("[0-7][0-9a-f]{15}")


class _Lease(DedicatedConnection):
    """One host's lock in one process, and its looks at other hosts' locks. It runs on the background loop."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._key = secrets.randbits(63)
        self.name = f"{self._key:016x}"
        self._looks: dict[int, asyncio.Task[bool]] = {}

    async def set_up(self, db: Connection) -> None:
        if not self.has_started:
            await db.execute(sql.FORGET_DEAD_HOSTS)
        await db.execute(sql.LOCK, {"key": self._key})
        await db.execute(sql.RECORD_LEASE, {"key": self._key})

    async def use(self, db: Connection) -> None:
        while True:
            async for _ in db.notifies(timeout=_PING_EVERY):
                # None comes, but this raises as soon as the socket closes.
                pass
            await db.execute("SELECT 1")

    async def release(self) -> None:
        was_held = self.has_started
        looks = list(self._looks.values())
        for look in looks:
            look.cancel()
        await asyncio.gather(self.aclose(), *looks, return_exceptions=True)
        if was_held:
            with suppress(StoreError, TimeoutError):  # The others then wait, as they would for a dead host.
                async with asyncio.timeout(1):
                    await self._pool.run(sql.END_LEASE, {"key": self._key})

    async def is_dead(self, key: int) -> bool:
        """Whether another host is dead. All who ask while that is in doubt share one series of looks."""
        look = self._looks.get(key)
        if look is None:
            look = self._looks[key] = background.spawn(self._look_until_sure(key))
            look.add_done_callback(lambda _: self._looks.pop(key))
        await asyncio.wait([look])
        return not look.cancelled() and look.result()

    async def _look_until_sure(self, key: int) -> bool:
        while True:
            try:
                ((missing_for,),) = await self._pool.run(sql.MISSING_FOR, {"key": key})
            except StoreError as error:  # The caller asks again, which it would not after an error.
                log(logging.WARNING, "owner_unknown", error=str(error))
                return False
            if missing_for is None:
                return False
            # The time in the row may be from before an outage, during which the host could not have locked.
            reachable_for = time.monotonic() - self._pool.reconnected_at
            if missing_for == math.inf or min(missing_for, reachable_for) >= GRACE:
                return True
            await asyncio.sleep(_LOOK_AGAIN)


class PostgresOwnership:
    """A host on a read-only store can run no turn, so it takes no lock and no other host's work."""

    def __init__(self, current_pool: Callable[[], Pool]) -> None:
        self._current_pool = current_pool
        self._leases = PerProcess(lambda: _Lease(current_pool()))
        weakref.finalize(self, _abandon, self._leases).atexit = False

    async def name(self) -> str:
        lease = self._leases.get()
        if not (lease.has_started or self._current_pool().read_only):
            await background.run(lease.start())
        return lease.name

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        lease = self._leases.get()
        # A name of another shape is from a journal that was kept in another kind of store.
        if claimant is None or claimant == lease.name or not _NAME.fullmatch(claimant):
            return True
        return not self._current_pool().read_only and await background.run(lease.is_dead(int(claimant, 16)))

    async def aclose(self) -> None:
        lease = self._leases.pop()
        if lease:
            await asyncio.shield(background.run(lease.release()))


def _abandon(leases: PerProcess[_Lease]) -> None:
    """A host that is dropped without being closed must not keep its turns for as long as the process lives."""
    lease = leases.pop()
    if lease:
        background.call(lease.stop)
