"""Reading on from an event that one already has."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence

from agent_fsm.core.errors import UnknownConversationError
from agent_fsm.core.events import Delta, Event
from agent_fsm.stores.base import Notice, Store

PAGE = 2000


async def read_on(store: Store, id: str, seq: int, time: float) -> Sequence[Event]:
    """A page of what follows the event with that number and time. Fewer than PAGE events means that it is the last.

    The event is read again, as its conversation may have been deleted and another begun under the same id.
    """
    if seq == 0:
        return await store.read(id, 0, PAGE)
    page = await store.read(id, seq - 1, PAGE + 1)
    if not page or page[0].time != time:
        raise UnknownConversationError(f"Conversation {id!r} has been deleted.")
    return page[1:]


async def follow(store: Store, id: str, last: Event | None) -> AsyncGenerator[Event]:
    """What follows an event, live, with any deltas that the store relays. It needs no agent and holds no fold."""
    news = asyncio.Event()
    relayed: deque[tuple[int, Delta]] = deque(maxlen=10_000)

    def hear(notice: Notice | None) -> None:
        if notice is None or notice.id == id:
            news.set()
            if notice and notice.delta:
                relayed.append((notice.seq, notice.delta))

    seq, time = (last.seq, last.time) if last else (0, 0.0)
    unwatch = await store.watch(hear)
    try:
        while True:
            news.clear()
            for event in (page := await read_on(store, id, seq, time)):
                seq, time = event.seq, event.time
                yield event
            while relayed and relayed[0][0] <= seq:
                said_at, delta = relayed.popleft()
                if said_at == seq:
                    yield delta
            if len(page) < PAGE:
                await news.wait()
    finally:
        unwatch()
