"""One conversation's journal: append, then apply, then publish."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeAlias

import anyio

from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, ConflictError, StoreError, UnknownConversationError
from agent_fsm.core.events import Event, stamp
from agent_fsm.runtime.clock import Clock
from agent_fsm.runtime.tasks import Task
from agent_fsm.stores.base import Query, Store, Write
from agent_fsm.stores.reading import PAGE, read_on

Decide: TypeAlias = Callable[[Conversation], Sequence[Event]]
"""Which events to append, given all that has happened. It runs again if another process got in first."""


class _Lock(asyncio.Lock):
    """The stock lock stays bound to the first loop that waits for it, and a machine outlives loops."""

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()


class Journal:
    """The folded conversation, kept in step with the store. It holds no events."""

    __slots__ = ("_clock", "_loaded", "_lock", "_publish", "_store", "_writing", "conversation", "id")

    def __init__(self, id: str, store: Store, clock: Clock, publish: Callable[[Sequence[Event]], None]) -> None:
        self.id, self._store, self._clock, self._publish = id, store, clock, publish
        self.conversation = Conversation()
        self._lock = _Lock()
        self._writing = 0
        self._loaded = False
        """What the first read finds is the past, so it is not published."""

    async def append(self, decide: Decide, on_failure: Callable[[StoreError], Awaitable[None]] | None = None) -> bool:
        """Append what `decide` returns, and say whether that was anything.

        With `on_failure`, a write that fails is tried again each time that it returns.
        """
        unsure: list[Sequence[Event]] = []
        while True:
            try:
                async with self._lock:
                    if unsure and await self._landed(unsure):
                        return True
                    return await self._append(decide, unsure)
            except StoreError as error:
                if on_failure is None or isinstance(error, UnknownConversationError):
                    raise
                await on_failure(error)

    async def offer(self, decide: Decide) -> bool:
        """The same for an input, which must not be refused or ignored on a view that is out of date."""
        try:
            if await self.append(decide):
                return True
        except StoreError:
            raise
        except AgentError:
            if not await self.catch_up():
                raise
        else:
            if not await self.catch_up():
                return False
        return await self.append(decide)

    async def catch_up(self) -> bool:
        """Fold what other processes have appended, and say whether they had."""
        async with self._lock:
            return await self._read_on()

    async def is_current(self) -> bool:
        """Whether the store is known to have nothing new. It is cheaper to ask than to read."""
        conversation = self.conversation
        infos = await self._store.list(Query(id=self.id), limit=1) if self._loaded and conversation.seq else []
        return any((info.seq, info.updated) == (conversation.seq, conversation.time) for info in infos)

    def lags(self, seq: int) -> bool:
        """Whether a notice that the stored journal ends at `seq` is news. Those of our own writes are not."""
        return seq == 0 or (seq > self.conversation.seq and seq != self._writing)

    async def _append(self, decide: Decide, unsure: list[Sequence[Event]]) -> bool:
        conversation = self.conversation
        # An event that has been stamped before may be in the store's hands, so each further try takes a copy.
        while events := [replace(event) if event.seq else event for event in decide(conversation)]:
            now = round(self._clock.now(), 6)
            for seq, event in enumerate(events, conversation.seq + 1):
                stamp(event, seq, now)
            interruption, self._writing = None, events[-1].seq
            try:
                write = asyncio.ensure_future(self._store.append(self.id, events))
                if not write.done():
                    interruption = await _outlast(write)
                write.result()
            except ConflictError:
                if interruption is None:
                    self._writing = 0
                    if not await self._read_on():
                        raise StoreError(f"Conversation {self.id!r} is damaged: its last events are missing.") from None
                    if unsure and await self._landed(unsure):
                        return True
                    continue
            except StoreError:
                self._writing = 0
                unsure.append(events)
                if interruption is None:
                    raise
            else:
                for event in events:
                    conversation.apply(event)
                self._publish(events)
            if interruption:
                raise interruption
            return True
        return False

    async def _landed(self, unsure: list[Sequence[Event]]) -> bool:
        """Whether a write that reported failure went through after all, as when a connection drops at commit."""
        for events in (events for events in unsure if events[-1].seq <= self.conversation.seq):
            stored = await self._store.read(self.id, events[0].seq - 1, len(events))
            if list(stored) == list(events) and stored[0].time == events[0].time:
                return True
        return False

    async def _read_on(self) -> bool:
        conversation = self.conversation
        before = conversation.seq
        while True:
            if events := await read_on(self._store, self.id, conversation.seq, conversation.time):
                fold(conversation, events, f"Conversation {self.id!r}")
                if self._loaded:
                    self._publish(events)
            if len(events) < PAGE:
                self._loaded = True
                return conversation.seq > before


def fold(conversation: Conversation, events: Sequence[Event], source: str) -> None:
    """Fold events that this process did not make, and so can't vouch for."""
    for event in events:
        try:
            if event.seq != conversation.seq + 1:
                raise LookupError(f"event {conversation.seq + 1} is missing")
            conversation.apply(event)
        except (AssertionError, AttributeError, LookupError, StopIteration, ValueError) as error:
            what = f"event {event.seq} ({type(event).__name__}) does not follow from those before it"
            raise StoreError(f"{source} is damaged: {what} ({error}).") from error


async def _outlast(write: asyncio.Future[None]) -> asyncio.CancelledError | None:
    """Wait for a write whatever happens, as state must follow it. Return any cancellation that had to wait."""
    interruption = None
    # A caller's cancelled anyio scope would spin the loop until then. A shield is costly, and our tasks need none.
    with nullcontext() if isinstance(asyncio.current_task(), Task) else anyio.CancelScope(shield=True):
        while not write.done():
            try:
                await (write if isinstance(write, Write) else asyncio.wait([write]))
            except asyncio.CancelledError as error:
                interruption = error
            except StoreError:
                break
    return interruption
