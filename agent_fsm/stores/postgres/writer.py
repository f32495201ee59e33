"""What a store sends to Postgres, in order and in batches, and the notices that its watchers make of that.

A commit that notifies holds a lock on the whole server until it is on disk, so appends must share commits.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from contextvars import Context
from typing import NamedTuple

from pydantic_core import from_json, to_json

from agent_fsm.core import events as ev
from agent_fsm.core.errors import ConflictError, StoreError
from agent_fsm.core.messages import well_formed
from agent_fsm.stores import codec
from agent_fsm.stores.base import Notice, Write, info_changes
from agent_fsm.stores.postgres import sql
from agent_fsm.stores.postgres.pool import Link, OutageError

_BATCH_BYTES = 2**20
_MAX_PAYLOAD = 7999
_LINGER = 0.01
"""Seconds for which a delta waits for others to go with it."""
_DELTAS = {kind.__name__: kind for kind in (ev.TextDelta, ev.ReasoningDelta)}


class _Append(NamedTuple):
    id: str
    start: int
    changes: str
    token: int
    events: bytes


class _Speech(NamedTuple):
    """What consecutive deltas must share to be sent as one."""

    seq: int
    kind: str
    attempt: int
    message_id: str | None


class Outbox:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._sender, self._sent = secrets.token_hex(6), 0
        self._appends: deque[tuple[_Append, Write]] = deque()
        self._deltas: dict[str, list[tuple[_Speech, list[str]]]] = {}
        self._task: asyncio.Task[None] | None = None

    def append(self, id: str, events: Sequence[ev.Event]) -> Write:
        changes = to_json(info_changes(events)).decode()
        rows = b"\n".join(row.events for row in codec.encode_rows(events))
        append = _Append(id, events[0].seq - 1, changes, secrets.randbits(63), rows)
        self._appends.append((append, future := Write()))
        self._start()
        return future

    def relay(self, id: str, seq: int, delta: ev.Delta) -> None:
        if not self._deltas:
            self._start_soon()
        speeches = self._deltas.setdefault(id, [])
        speech = _Speech(seq, type(delta).__name__, delta.attempt, delta.message_id)
        if not speeches or speeches[-1][0] != speech:
            speeches.append((speech, []))
        speeches[-1][1].append(delta.text)

    def notice(self, payload: str) -> Notice | None:
        """Read a notification. Deltas that were sent from here make none."""
        match from_json(payload):
            case [id, seq, deadline]:
                return Notice(id, seq, deadline)
            case [sender, _, id, seq, kind, attempt, message_id, text] if sender != self._sender:
                return Notice(id, seq, delta=_DELTAS[kind](text, attempt, message_id=message_id))
        return None

    async def flush(self) -> None:
        self._start()
        while self._task:
            await asyncio.wait([self._task])

    def _start(self) -> None:
        if self._task is None and (self._appends or self._deltas):
            self._task = asyncio.Task(self._send(), context=Context(), name="agent_fsm postgres")
            self._task.add_done_callback(self._stopped)

    def _start_soon(self) -> None:
        asyncio.get_running_loop().call_later(_LINGER, self._start, context=Context())

    def _stopped(self, task: asyncio.Task[None]) -> None:
        self._task = None
        if task.cancelled() or task.exception():
            self._deltas.clear()
            cause = "the event loop ended" if task.cancelled() else f"of a {type(task.exception()).__name__}"
            self._fail(len(self._appends), f"A write to {self._link.name} stopped because {cause}.")
        elif self._appends:
            self._start()
        elif self._deltas:  # Their timer may have rung while this task was running.
            self._start_soon()

    async def _send(self) -> None:
        if self._deltas:  # They go first, as a reader drops those that come after the reply that they are part of.
            deltas, self._deltas = self._deltas, {}
            payloads = [
                payload
                for id, speeches in deltas.items()
                for speech, pieces in speeches
                for payload in self._payloads(id, speech, well_formed("".join(pieces)))
            ]
            with suppress(StoreError):  # The journal will have the whole text.
                await self._link.run(sql.NOTIFY, {"payloads": payloads}, retry=False)
        if self._appends:
            await self._commit()

    def _payloads(self, id: str, speech: _Speech, text: str) -> Iterator[str]:
        self._sent += 1  # Postgres delivers only one of a transaction's identical payloads.
        if len(payload := to_json([self._sender, self._sent, id, *speech, text])) <= _MAX_PAYLOAD:
            yield payload.decode()
        elif half := len(text) // 2:
            yield from self._payloads(id, speech, text[:half])
            yield from self._payloads(id, speech, text[half:])

    async def _commit(self) -> None:
        batch, size = [], 0
        for entry in self._appends:
            batch.append(entry)
            if (size := size + len(entry[0].events)) > _BATCH_BYTES:
                break
        batch.sort(key=lambda entry: entry[0].id)  # Processes that lock rows in one order can't deadlock.
        columns = map(list, zip(*(append for append, _ in batch), strict=True))
        try:
            rows = await self._link.run(sql.APPEND, dict(zip(_Append._fields, columns, strict=True)))
        except StoreError as error:
            doubt = " The write may have been stored: send a message again with the same message_id."
            self._fail(len(batch), f"{error}{doubt if isinstance(error, OutageError) else ''}")
            return
        for (append, future), (stored,) in zip(batch, rows, strict=True):
            self._appends.popleft()
            if stored:
                future.set_result(None)
            else:
                future.set_exception(ConflictError(f"Conversation {append.id!r} does not end at event {append.start}."))

    def _fail(self, count: int, message: str) -> None:
        for _ in range(count):
            self._appends.popleft()[1].set_exception(StoreError(message))
