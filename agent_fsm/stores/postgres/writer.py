"""Sending appends and deltas to Postgres, in order and in batches.

A commit that notifies holds a lock on the whole server until it is on disk, so appends must share commits.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import to_json

from agent_fsm.core.errors import ConflictError, StoreError
from agent_fsm.core.events import Delta, Event
from agent_fsm.stores import codec
from agent_fsm.stores.base import Write, info_changes
from agent_fsm.stores.content import Contents
from agent_fsm.stores.delivery import resolve
from agent_fsm.stores.label_index import entries
from agent_fsm.stores.postgres import background, sql
from agent_fsm.stores.postgres.notifications import Payloads, Relayed
from agent_fsm.stores.postgres.pool import OutageError, Pool

_BATCH_BYTES = 2**20
_LINGER = 0.01
"""Seconds for which a delta waits for others to go with it."""


class _Append(NamedTuple):
    """The arguments of the SQL function `agent_fsm.append`, and the bytes of the events' attachments."""

    id: str
    start: int
    changes: str
    token: int
    events: bytes
    contents: Contents


class Writer:
    """Any thread may add to its two queues. One task on the background loop empties them."""

    def __init__(self, pool: Pool, payloads: Payloads) -> None:
        self._pool = pool
        self._payloads = payloads
        self._appends: deque[tuple[_Append, Write]] = deque()
        self._deltas: deque[Relayed] = deque()
        self._is_awake = False
        """Whether the task is sure to look at the appends again. Waking it for each one would be costly."""
        self._has_timer = False
        self._task: asyncio.Task[None] | None = None

    def append(self, id: str, events: Sequence[Event], contents: Contents) -> Write:
        info = info_changes(events)
        if "labels" in info:
            info.update(entries(info["labels"])._asdict(), labels=to_json(info["labels"]).decode())
        changes = to_json(info).decode()
        rows = b"\n".join(row.events for row in codec.encode_rows(events, content=False))
        future = Write()
        self._appends.append((_Append(id, events[0].seq - 1, changes, secrets.randbits(63), rows, contents), future))
        if not self._is_awake:
            self._is_awake = True
            background.call(self._start)
        return future

    def relay(self, id: str, seq: int, delta: Delta) -> None:
        self._deltas.append(Relayed(id, seq, delta))
        if not self._has_timer:
            self._has_timer = True
            background.call(self._set_timer)

    # The rest runs on the background loop.

    async def flush(self) -> None:
        await asyncio.wait([self._start()])

    def _set_timer(self) -> None:
        asyncio.get_running_loop().call_later(_LINGER, self._on_timer)

    def _on_timer(self) -> None:
        if self._task and not self._task.done():  # It may be past sending deltas.
            self._set_timer()
        else:
            self._has_timer = False
            self._start()

    def _start(self) -> asyncio.Task[None]:
        if self._task is None or self._task.done():
            self._task = background.spawn(self._send())
        return self._task

    async def _send(self) -> None:
        while True:
            batch = self._take_batch()
            await self._send_deltas()  # A reader drops those that come after the reply that they are part of.
            if batch:
                outcomes = await self._commit([append for append, _ in batch])
                resolve(zip((future for _, future in batch), outcomes, strict=True))
            if not self._appends:
                self._is_awake = False
                if not self._appends:  # Another thread may have added one in between.
                    return

    def _take_batch(self) -> list[tuple[_Append, Write]]:
        """An append with content goes alone, as it may be large."""
        batch: list[tuple[_Append, Write]] = []
        size = 0
        while self._appends and size <= _BATCH_BYTES:
            if self._appends[0][0].contents:
                batch = batch or [self._appends.popleft()]
                break
            append, future = self._appends.popleft()
            batch.append((append, future))
            size += len(append.events)
        return sorted(batch, key=lambda entry: entry[0].id)  # Processes that lock rows in one order can't deadlock.

    async def _send_deltas(self) -> None:
        deltas = [self._deltas.popleft() for _ in range(len(self._deltas))]
        if deltas:
            with suppress(Exception):  # The journal will have the whole text, and the appends must go on.
                await self._pool.run(sql.NOTIFY, {"payloads": list(self._payloads.encode(deltas))}, retry=False)

    async def _commit(self, appends: Sequence[_Append]) -> Sequence[StoreError | None]:
        """Store a batch, and return each append's error."""
        arrays = {field: [getattr(append, field) for append in appends] for field in _Append._fields}
        contents = appends[0].contents
        arrays.update(hashes=list(contents), data=list(contents.values()))
        try:
            rows = await self._pool.run(sql.APPEND_WITH_CONTENT if contents else sql.APPEND, arrays)
        except Exception as error:
            return [StoreError(self._explain(error)) for _ in appends]
        return [
            None if stored else ConflictError(f"Conversation {append.id!r} does not end at event {append.start}.")
            for append, (stored,) in zip(appends, rows, strict=True)
        ]

    def _explain(self, error: Exception) -> str:
        if isinstance(error, OutageError):
            return f"{error} The write may have been stored: send a message again with the same message_id."
        if isinstance(error, StoreError):
            return str(error)
        return f"A write to {self._pool.database.name} stopped because of a {type(error).__name__}."
