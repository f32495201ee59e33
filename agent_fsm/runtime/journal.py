"""One conversation's journal: append, then fold, then publish."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import anyio

from agent_fsm.clock import Clock
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, ConflictError, StoreError
from agent_fsm.core.events import Event
from agent_fsm.runtime.loop import HostTask
from agent_fsm.stores.base import Query, Store, Write
from agent_fsm.stores.reading import PAGE, read_on


class FailedWrite(NamedTuple):
    """A write that reported failure. It may have been stored, as when a connection drops at commit."""

    events: Sequence[Event]
    result: Any


class Journal:
    """The folded conversation, kept in step with the store. It holds no events."""

    __slots__ = (
        "_before_write",
        "_clock",
        "_lock",
        "_publish",
        "_store",
        "_writing",
        "conversation",
        "id",
        "is_loaded",
    )

    def __init__(
        self,
        id: str,
        store: Store,
        clock: Clock,
        before_write: Callable[[Batch], None],
        publish: Callable[[Sequence[Event]], None],
    ) -> None:
        self.id = id
        self.conversation = Conversation()
        self.is_loaded = False
        """What the first read finds is the past, so it is not published."""
        self._store = store
        self._clock = clock
        self._before_write = before_write
        self._publish = publish
        self.reset()

    def reset(self) -> None:
        """Forget the last event loop."""
        self._lock = asyncio.Lock()
        self._writing = 0

    async def append[T](
        self, build: Callable[[Batch], T], failed: list[FailedWrite] | None = None
    ) -> T:
        """Append what `build` adds to a batch, and return its result.

        If another host got in first, fold that and call `build` again. A caller that retries after a
        StoreError passes the same `failed` list each time, so that no write counts twice.
        """
        lock = self._lock
        await lock.acquire()  # `async with` costs two more calls, on the path of every event.
        try:
            if failed:
                await self._read_on()
            while True:
                for write in failed or ():
                    if await self._was_stored(write.events):
                        return cast(T, write.result)
                batch = Batch(self.conversation, self._clock.now())
                result = build(batch)
                if not batch.events:
                    return result
                self._before_write(batch)
                try:
                    if await self._write(batch.events):
                        return result
                except StoreError:
                    if failed is not None:
                        failed.append(FailedWrite(batch.events, result))
                    raise
                if not await self._read_on():
                    raise StoreError(
                        f"Conversation {self.id!r} is damaged: its last events are missing."
                    )
        finally:
            lock.release()

    async def append_input(self, build: Callable[[Batch], bool]) -> bool:
        """The same for an input, which must not be refused or ignored on a view that is out of date."""
        try:
            if await self.append(build):
                return True
        except StoreError:
            raise
        except AgentError:
            if not await self.catch_up():
                raise
        else:
            if not await self.catch_up():
                return False
        return await self.append(build)

    async def wait_for_writes(self) -> None:
        async with self._lock:
            pass

    async def catch_up(self) -> bool:
        """Fold what other hosts have appended, and say whether they had."""
        async with self._lock:
            return await self._read_on()

    async def is_current(self) -> bool:
        """Whether the store is known to have nothing new. It is cheaper to ask than to read."""
        conversation = self.conversation
        if not (self.is_loaded and conversation.seq):
            return False
        async with self._lock:
            infos = await self._store.list(Query(id=self.id), limit=1)
        return any(
            (info.seq, info.updated) == (conversation.seq, conversation.time) for info in infos
        )

    @property
    def is_busy(self) -> bool:
        """Whether it is waiting for the store, whose answer may be older than a notice that comes first."""
        return self._lock.locked()

    def is_news(self, seq: int) -> bool:
        """Whether a notice that the stored journal ends at `seq` is about another host's change."""
        return seq == 0 or (seq > self.conversation.seq and seq != self._writing)

    async def _write(self, events: Sequence[Event]) -> bool:
        """Store, fold and publish events. Return False if another host got in first."""
        cancellation = None
        self._writing = events[-1].seq
        try:
            write = self._store.append(self.id, events)
            if not isinstance(write, asyncio.Future):
                write = asyncio.ensure_future(write)
            if not write.done():
                cancellation = await _wait_uncancelled(write)
            write.result()
        except StoreError as error:
            if cancellation:
                raise cancellation from None
            if isinstance(error, ConflictError):
                return False
            raise
        finally:
            self._writing = 0
        for event in events:
            self.conversation.apply(event)
        self._publish(events)
        if cancellation:
            raise cancellation
        return True

    async def _was_stored(self, events: Sequence[Event]) -> bool:
        if events[-1].seq > self.conversation.seq:
            return False
        stored = await self._store.read(self.id, events[0].seq - 1, len(events))
        return list(stored) == list(events) and stored[0].time == events[0].time

    async def _read_on(self) -> bool:
        conversation = self.conversation
        before = conversation.seq
        while True:
            events = await read_on(self._store, self.id, conversation.seq, conversation.time)
            conversation.apply_stored(events, f"Conversation {self.id!r}")
            if events and self.is_loaded:
                self._publish(events)
            if len(events) < PAGE:
                self.is_loaded = True
                return conversation.seq > before


async def _wait_uncancelled(write: asyncio.Future[None]) -> asyncio.CancelledError | None:
    """Wait for a write whatever happens, as the fold must follow it. Return a delayed cancellation."""
    cancellation = None
    # A caller's cancelled anyio scope would spin the loop. A shield is costly, and our tasks need none.
    is_ours = isinstance(asyncio.current_task(), HostTask)
    with nullcontext() if is_ours else anyio.CancelScope(shield=True):
        while not write.done():
            try:
                await (write if isinstance(write, Write) else asyncio.wait([write]))
            except asyncio.CancelledError as error:
                cancellation = error
            except StoreError:
                break
    return cancellation
