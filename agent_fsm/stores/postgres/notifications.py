"""Notices and deltas as NOTIFY payloads, and the connection that listens for them.

The payload of an append or a deletion is made in SQL, and is `[id, seq, deadline]`.
"""

import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic_core import from_json, to_json

from agent_fsm.core import events as ev
from agent_fsm.core.messages import well_formed
from agent_fsm.stores.base import Notice
from agent_fsm.stores.delivery import Listeners
from agent_fsm.stores.postgres import sql
from agent_fsm.stores.postgres.database import Connection
from agent_fsm.stores.postgres.dedicated import DedicatedConnection
from agent_fsm.stores.postgres.pool import Pool

_MAX_PAYLOAD = 7999
_CHECK_FOR_LISTENERS = 1.0
"""Seconds for which the connection may outlast its last listener."""
_CUT = " [cut]"
_DELTAS = {kind.__name__: kind for kind in (ev.TextDelta, ev.ReasoningDelta, ev.ProgressDelta)}


class Relayed(NamedTuple):
    """A delta, and where its conversation's journal ended when it was made."""

    id: str
    seq: int
    delta: ev.Delta


class Payloads:
    """Writes one store's deltas as payloads, and reads any store's payloads."""

    def __init__(self) -> None:
        self._sender = secrets.token_hex(6)
        self._serials = itertools.count()  # Postgres delivers only one of a transaction's identical payloads.

    def encode(self, deltas: Iterable[Relayed]) -> Iterator[str]:
        """A conversation's consecutive deltas are joined if they differ only in their text, except for progress."""
        by_conversation = sorted(deltas, key=lambda relayed: relayed.id)
        for header, group in itertools.groupby(by_conversation, key=_header):
            run = [relayed.delta for relayed in group]
            if isinstance(run[0], ev.ProgressDelta):
                yield from (self._cut(header, well_formed(delta.text)) for delta in run)
            else:
                yield from self._split(header, well_formed("".join(delta.text for delta in run)))

    def decode(self, payload: str) -> Notice | None:
        """Deltas that were sent from here make no notice, and nor does another program's NOTIFY."""
        try:
            fields = from_json(payload)
        except ValueError:
            return None
        match fields:
            case [id, seq, deadline]:
                return Notice(id, seq, deadline)
            case [sender, _, id, seq, kind, attempt, message_id, *call_id, text] if sender != self._sender:
                return Notice(id, seq, delta=_DELTAS[kind](text, attempt, *call_id, message_id=message_id))
        return None

    def _payload(self, header: tuple[object, ...], text: str) -> bytes:
        return to_json([self._sender, next(self._serials), *header, text])

    def _cut(self, header: tuple[object, ...], text: str) -> str:
        """One payload, as two would be read as two lines."""
        payload = self._payload(header, text)
        while text and len(payload) > _MAX_PAYLOAD:
            text = text[: len(text) * _MAX_PAYLOAD // len(payload)]
            payload = self._payload(header, text + _CUT)
        return payload.decode()

    def _split(self, header: tuple[object, ...], text: str) -> Iterator[str]:
        payload = self._payload(header, text)
        if len(payload) <= _MAX_PAYLOAD:
            yield payload.decode()
        elif len(text) > 1:
            half = len(text) // 2
            yield from self._split(header, text[:half])
            yield from self._split(header, text[half:])


def _header(relayed: Relayed) -> tuple[object, ...]:
    id, seq, delta = relayed
    header = id, seq, type(delta).__name__, delta.attempt, delta.message_id
    return (*header, delta.call_id) if isinstance(delta, ev.ProgressDelta) else header


class Notifications(DedicatedConnection):
    """One LISTEN for all of a store's listeners. It stops when none is left."""

    def __init__(self, pool: Pool, payloads: Payloads) -> None:
        super().__init__(pool)
        self.listeners = Listeners()
        self._payloads = payloads

    async def set_up(self, db: Connection) -> None:
        await db.execute(sql.LISTEN)
        if self.has_started:
            self.listeners.notify([None])

    async def use(self, db: Connection) -> None:
        while self.listeners:
            async for notification in db.notifies(timeout=_CHECK_FOR_LISTENERS):
                notice = self._payloads.decode(notification.payload)
                if notice:
                    self.listeners.notify([notice])
        self.stop()
