"""How many polls for turns a worker keeps open.

Theory of operation: a poll fetches one turn for each round trip. One is too few under load, and a dead worker's turns
would be retried behind a backlog. So the SDK opens more while turns are waiting.

When the load stops, those stay open for a minute, and they can't be withdrawn. If their worker froze then, each would
swallow one attempt at a turn, for a whole timeout. So in a lull, a worker uses them up: it dispatches again the last
conversations whose turns had waited. They find nothing to do, and the SDK does not replace a poll that had to wait.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from temporalio.worker import PollerBehaviorAutoscaling

from agent_fsm.core.errors import StoreError

POLLS = PollerBehaviorAutoscaling(minimum=1, initial=1, maximum=16)
_BACKLOG = timedelta(seconds=0.2)
"""Temporal asks for one more poll whenever a turn has waited this long."""
_LULL = 1.5
_PACE = 0.03
"""Seconds between dispatches, which must not make a backlog of their own."""


class SparePolls:
    def __init__(self, dispatch: Callable[[str], Awaitable[None]]) -> None:
        self._dispatch = dispatch
        # Twice this worker's polls, as one that has frozen can't use up its own.
        self._waited: deque[str] = deque(maxlen=2 * POLLS.maximum)
        self._last_turn = 0.0

    def note_turn(self, id: str, waited: timedelta) -> None:
        self._last_turn = time.monotonic()
        if waited >= _BACKLOG:
            self._waited.append(id)

    async def use_up_in_lulls(self) -> None:
        while True:
            await asyncio.sleep(_LULL / 5)
            if time.monotonic() - self._last_turn < _LULL:
                continue
            for _ in range(len(self._waited)):
                with suppress(StoreError):  # Temporal is away, and so are the polls.
                    await self._dispatch(self._waited.popleft())
                await asyncio.sleep(_PACE)
