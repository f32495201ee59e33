"""Which conversations' last message failed. The stores' index does not say, so the end of each journal is read."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from agent_fsm.core import events as ev
from agent_fsm.core.errors import StoreError
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.stores.base import ConversationInfo, Store

_KEPT = 100_000
_AT_ONCE = 50


class Failures:
    """It remembers each answer until that conversation changes, as the inspector asks again and again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[tuple[str, int, float], str | None] = {}

    async def of(self, infos: Sequence[ConversationInfo]) -> dict[str, str]:
        """By id, the kind of error of each conversation that is idle after a failure."""
        keys = [(info.id, info.seq, info.updated) for info in infos if info.state == AgentState.READY.value]
        if len(self._known) > _KEPT:
            self._known = {}
        known = self._known

        async def learn(key: tuple[str, int, float]) -> None:
            with suppress(StoreError):  # One damaged journal must not hide the others.
                known[key] = await self._read(key[0], key[1])

        unknown = [key for key in keys if key not in known]
        for start in range(0, len(unknown), _AT_ONCE):
            await asyncio.gather(*map(learn, unknown[start : start + _AT_ONCE]))
        return {key[0]: kind for key in keys if (kind := known.get(key))}

    async def _read(self, id: str, end: int) -> str | None:
        count = 4
        while end > 0:
            start = max(0, end - count)
            for event in reversed(await self._store.read(id, start, end - start)):
                if isinstance(event, ev.TurnEnded):
                    return event.error.kind if event.error and event.status is ev.Status.FAILED else None
            end, count = start, count * 8
        return None
