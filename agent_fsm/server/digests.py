"""What the stores' index does not say of a conversation. It is read from the journal once for each change."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import batched

from agent_fsm.core import events as ev
from agent_fsm.core.errors import StoreError
from agent_fsm.stores.base import ConversationInfo, Store

_KEPT = 100_000
_AT_ONCE = 50


class Digests[T]:
    """It remembers each answer until that conversation changes, as the inspector asks again and again."""

    def __init__(self, read: Callable[[ConversationInfo], Awaitable[T]]) -> None:
        self._read = read
        self._known: dict[tuple[str, int, float], T] = {}

    async def of(self, infos: Iterable[ConversationInfo]) -> dict[str, T]:
        """By id. A damaged journal is left out, so that it does not hide the others."""
        wanted = {(info.id, info.seq, info.updated): info for info in infos}
        if len(self._known) > _KEPT:
            self._known = {}
        known = self._known

        async def learn(key: tuple[str, int, float]) -> None:
            with suppress(StoreError):
                known[key] = await self._read(wanted[key])

        for keys in batched([key for key in wanted if key not in known], _AT_ONCE, strict=False):
            await asyncio.gather(*map(learn, keys))
        return {key[0]: known[key] for key in wanted if key in known}


async def last_failure(store: Store, info: ConversationInfo) -> str | None:
    """The kind of error that a conversation's last message failed with, if it did."""
    end, count = info.seq, 4
    while end > 0:
        start = max(0, end - count)
        for event in reversed(await store.read(info.id, start, end - start)):
            if isinstance(event, ev.TurnEnded):
                return event.error.kind if event.error and event.status is ev.Status.FAILED else None
        end, count = start, count * 8
    return None
