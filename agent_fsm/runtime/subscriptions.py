"""Subscriptions: cursors into journals. Publishing never waits for a reader, and runs none of its code."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

from agent_fsm.core.errors import UnknownConversationError
from agent_fsm.core.events import Delta, Event, ProgressDelta
from agent_fsm.runtime.loop import HostLoop
from agent_fsm.runtime.waiters import resolve
from agent_fsm.stores.base import Store

_BUFFERED = 512
"""A reader with more events than this unread goes back to the store for the rest, and misses their deltas."""


class Subscription[T]:
    """An async iterator for one reader. It needs no closing: dropping it unsubscribes."""

    def __init__(
        self,
        store: Store,
        loop: HostLoop,
        wants: Callable[[Event], bool] | None,
        *,
        deltas: bool,
        publisher: object = None,
    ) -> None:
        self._store = store
        self._loop = loop
        self._wants = wants
        self.wants_deltas = deltas
        self._publisher = publisher  # It must stay in memory for as long as its reader does.
        self._taken: list[T] = []
        """The next item, on its way from the host's loop. It is kept if the reader is cancelled."""
        self._buffer: deque[tuple[str, Event, list[str] | None]] = deque()
        self._behind: dict[str, range] = {}
        """For each conversation, the sequence numbers that come after the buffer and must be read from the store."""
        self._missed: dict[str, tuple[str | None, int]] = {}
        """For each conversation, an attempt that has lost a delta. The rest would be text with a hole in it."""
        self._last: tuple[str, Event] | None = None
        self._deleted: set[str] = set()
        self.is_ended = False
        self._waiter: asyncio.Future[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self._taken:
            if self._buffer and self._loop.is_on_its_thread():
                return await self._next()
            await self._loop.run(self._take, start=not self.is_ended)
        return self._taken.pop(0)

    async def _take(self) -> None:
        self._taken.append(await self._next())

    async def _next(self) -> T:
        if not self._buffer:
            await self._fill()
        return self._pop()[1]  # type: ignore[return-value]

    async def aclose(self) -> None:
        """End the iteration now."""
        self._loop.call_soon(self._discard)

    def _discard(self) -> None:
        self._taken.clear()
        self._buffer.clear()
        self._behind.clear()
        self.end()

    def _pop(self) -> tuple[str, Event]:
        id, event, pieces = self._buffer.popleft()
        if pieces and isinstance(event, Delta):
            event = type(event)("".join(pieces), event.attempt, message_id=event.message_id)
        return id, event

    async def _fill(self) -> None:
        while not self._buffer:
            if self._behind:
                await self._page(next(iter(self._behind)))
            elif self._last:
                self._keep(self._last[0], [self._last[1]])
                self._last = None
            elif self._is_over():
                raise StopAsyncIteration
            else:
                await self._wait()

    async def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        if self._waiter and not self._waiter.done() and self._waiter.get_loop() is loop:
            await asyncio.shield(self._waiter)  # Another task is reading too.
        else:
            self._waiter = loop.create_future()
            await self._waiter

    def _is_over(self) -> bool:
        return self.is_ended

    def _on_deleted(self, id: str) -> None:
        raise UnknownConversationError(
            f"Conversation {id!r} was deleted before this subscriber had read it."
        )

    async def _page(self, id: str) -> None:
        unread = self._behind[id]
        events = await self._store.read(id, unread.start - 1, min(len(unread), _BUFFERED))
        now = self._behind.get(id)
        if now is None or now.start != unread.start:
            return
        del self._behind[id]
        if not events or id in self._deleted:
            self._deleted.discard(id)
            self._on_deleted(id)
            return
        if rest := now[len(events) :]:
            self._behind[id] = rest
        self._keep(id, events)

    def _keep(self, id: str, events: Sequence[Event]) -> None:
        for event in events:
            if self._wants is None or self._wants(event):
                self._buffer.append((id, event, None))

    def read_from_store(self, id: str, first: int, last: int) -> None:
        self._behind[id] = range(self._behind[id].start if id in self._behind else first, last + 1)

    def push(self, id: str, events: Sequence[Event]) -> None:
        if id in self._behind or len(self._buffer) + len(events) > _BUFFERED:
            self.read_from_store(id, events[0].seq, events[-1].seq)
        else:
            self._keep(id, events)
        if self._buffer or self._behind:
            self._wake()

    def push_delta(self, id: str, delta: Delta) -> None:
        buffer = self._buffer
        attempt = delta.message_id, delta.attempt
        if self._missed.get(id) == attempt or (self._wants and not self._wants(delta)):
            return
        if type(delta) is ProgressDelta:  # A line that is skipped leaves no hole in the answer.
            if id not in self._behind and len(buffer) < _BUFFERED // 2:
                buffer.append((id, delta, None))
                self._wake()
            return
        if id in self._behind:
            self._missed[id] = attempt
            return
        if buffer:
            last_id, last, pieces = buffer[-1]
            if (
                last_id == id
                and type(last) is type(delta)
                and isinstance(last, Delta)
                and last.attempt == delta.attempt
            ):
                if pieces is None:
                    buffer[-1] = id, last, [last.text, delta.text]
                else:
                    pieces.append(delta.text)
                return
        if len(buffer) < _BUFFERED:
            buffer.append((id, delta, None))
            self._wake()
        else:
            self._missed[id] = attempt

    def forget(self, id: str) -> None:
        if id in self._behind:
            self._deleted.add(id)

    def end(self, last: tuple[str, Event] | None = None) -> None:
        """End the iteration once all that is stored has been read, and then `last`."""
        self._last = last
        self.is_ended = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter:
            resolve(self._waiter)


class Feed:
    """The subscriptions to one conversation, or to a whole host. It holds them weakly."""

    __slots__ = ("_readers", "closed")

    def __init__(self) -> None:
        self._readers: list[weakref.ref[Subscription[Any]]] = []
        self.closed = False

    def add(self, subscription: Subscription[Any]) -> None:
        if self.closed:
            subscription.end()
        else:
            self._readers.append(weakref.ref(subscription))

    def readers(self) -> list[Subscription[Any]]:
        alive = [ref() for ref in self._readers]
        readers = [reader for reader in alive if reader is not None and not reader.is_ended]
        if len(readers) < len(self._readers):
            self._readers = [weakref.ref(reader) for reader in readers]
        return readers

    def publish(self, id: str, events: Sequence[Event]) -> None:
        if self._readers:
            for reader in self.readers():
                reader.push(id, events)

    def publish_delta(self, id: str, delta: Delta) -> None:
        for ref in self._readers:
            reader = ref()
            if reader is not None and reader.wants_deltas and not reader.is_ended:
                reader.push_delta(id, delta)

    def forget(self, id: str) -> None:
        """A conversation was deleted, so the store no longer has what its readers had left."""
        for reader in self.readers():
            reader.forget(id)

    def close(self, last: tuple[str, Event] | None = None) -> None:
        """End each subscription once it has read all that is stored, and then `last`."""
        for reader in self.readers():
            reader.end(last)
        self.closed = True
