"""What a turn waits for before it runs: its last owner's death, and room among the host's turns."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from agent_fsm.core.errors import StoreError
from agent_fsm.log import log
from agent_fsm.runtime.loop import HostLoop

type MayTake = Callable[[], Awaitable[bool]]

OWNER_POLL = 0.1
"""Seconds between looks at whether a host that others are waiting for still lives."""
_QUARANTINE = 2**20
_SUSPECTS_AT_ONCE = 16


class Gate:
    """A semaphore that is first come, first served, and whose holders may take several places."""

    __slots__ = ("_free", "_waiting", "capacity")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = capacity
        self._waiting: OrderedDict[asyncio.Future[None], int] = OrderedDict()

    @property
    def is_empty(self) -> bool:
        return self._free == self.capacity and not self._waiting

    async def acquire(self, places: int) -> None:
        if places <= self._free and not self._waiting:
            self._free -= places
            return
        admitted = asyncio.get_running_loop().create_future()
        self._waiting[admitted] = places
        try:
            await admitted
        except asyncio.CancelledError:
            self._waiting.pop(admitted, None)
            self.release(0 if admitted.cancelled() else places)
            raise

    def release(self, places: int) -> None:
        self._free += places
        while self._waiting:
            admitted, wanted = next(iter(self._waiting.items()))
            if not admitted.cancelled():
                if wanted > self._free:
                    return
                self._free -= wanted
                admitted.set_result(None)
            del self._waiting[admitted]


class Admission:
    """A host's gates.

    Theory of operation for the quarantine: when a process dies, any of its turns may be the cause.
    After one death they all resume at once. After two they resume 16 at a time, and after three one
    at a time. A turn is given up only if a process died while no other resumed turn was running.
    """

    def __init__(self, max_turns: int | None, loop: HostLoop) -> None:
        self.turns = None if max_turns is None else Gate(max_turns)
        self.quarantine = Gate(_QUARANTINE)
        self._loop = loop
        self._waiting_for: dict[str | None, OrderedDict[asyncio.Future[None], MayTake]] = {}

    def quarantine_places(self, deaths: int) -> int:
        """How much of the quarantine a turn needs, given how many processes have died under it."""
        if deaths < 2:
            return deaths
        if deaths == 2 and not self.quarantine.is_empty:
            return _QUARANTINE // _SUSPECTS_AT_ONCE
        return _QUARANTINE

    async def wait_for_owner(self, owner: str | None, may_take: MayTake) -> None:
        """Return when it is worth asking again. All who wait for one owner share one poll."""
        if owner not in self._waiting_for:
            self._waiting_for[owner] = OrderedDict()
            self._loop.spawn(self._poll(owner))
        waiting = self._waiting_for[owner]
        gone = asyncio.get_running_loop().create_future()
        waiting[gone] = may_take
        try:
            await gone
        finally:
            del waiting[gone]

    async def _poll(self, owner: str | None) -> None:
        waiting = self._waiting_for[owner]
        try:
            while True:
                await asyncio.sleep(OWNER_POLL)
                if not waiting or await _ask_in_rotation(waiting):
                    return
        finally:
            del self._waiting_for[owner]
            for gone in waiting:
                if not gone.done():
                    gone.set_result(None)


async def _ask_in_rotation(waiting: OrderedDict[asyncio.Future[None], MayTake]) -> bool:
    """An Ownership may answer differently for each conversation, so each is asked about in time."""
    first, may_take = next(iter(waiting.items()))
    waiting.move_to_end(first)
    try:
        return await may_take()
    except StoreError as error:
        log(logging.WARNING, "owner_unknown", error=str(error))
        return False


class Permit:
    """The places that one turn holds."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held: dict[Gate, int] = {}

    async def acquire(self, gate: Gate, places: int) -> None:
        await gate.acquire(places)
        self._held[gate] = places

    def holds_all_of(self, gate: Gate) -> bool:
        return self._held.get(gate) == gate.capacity

    def release(self, gate: Gate) -> None:
        if gate in self._held:
            gate.release(self._held.pop(gate))

    def release_all(self) -> None:
        for gate in list(self._held):
            self.release(gate)
