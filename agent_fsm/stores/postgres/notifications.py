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
_DELTAS = {kind.__name__: kind for kind in (ev.TextDelta, ev.ReasoningDelta)}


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
        """A conversation's consecutive deltas are joined if they differ only in their text."""
        by_conversation = sorted(deltas, key=lambda relayed: relayed.id)
        for header, group in itertools.groupby(by_conversation, key=_header):
            yield from self._split(header, well_formed("".join(relayed.delta.text for relayed in group)))

    def decode(self, payload: str) -> Notice | None:
        """Deltas that were sent from here make no notice, and nor does another program's NOTIFY."""
        try:
            fields = from_json(payload)
        except ValueError:
            return None
        match fields:
            case [id, seq, deadline]:
                return Notice(id, seq, deadline)
            case [sender, _, id, seq, kind, attempt, message_id, text] if sender != self._sender:
                return Notice(id, seq, delta=_DELTAS[kind](text, attempt, message_id=message_id))
        return None

    def _split(self, header: tuple[object, ...], text: str) -> Iterator[str]:
        payload = to_json([self._sender, next(self._serials), *header, text])
        if len(payload) <= _MAX_PAYLOAD:
            yield payload.decode()
        elif len(text) > 1:
            half = len(text) // 2
            yield from self._split(header, text[:half])
            yield from self._split(header, text[half:])


def _header(relayed: Relayed) -> tuple[object, ...]:
    id, seq, delta = relayed
    return id, seq, type(delta).__name__, delta.attempt, delta.message_id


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
