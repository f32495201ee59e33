"""A conversation's events as server-sent events."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import from_json, to_json
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response

from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError, ChartError, InputError
from agent_fsm.core.messages import well_formed
from agent_fsm.log import log
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.subscriptions import Subscription
from agent_fsm.server import inputs, wire
from agent_fsm.server.routes import route
from agent_fsm.stores import codec
from agent_fsm.stores.base import Query, Store
from agent_fsm.stores.reading import follow
from agent_fsm.turn.budgets import cost_of

KEEP_ALIVE_SECONDS = 15

_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


class Streams:
    def __init__(self, store: Store, host: AgentHost[Any] | None) -> None:
        self._store, self._host = store, host

    @route("GET", "/conversations/{id}/events", "operator", {200: ["text/event-stream"]})
    async def events(self, request: Request, query: inputs.Resumption) -> Response:
        """The journal, and then each event as it happens, as server-sent events. It does not end."""
        id, after, time = wire.conversation_id(request), query.after, query.time
        if last := request.headers.get("last-event-id"):  # A browser that reconnects sends both, and this is newer.
            if not (last.isdecimal() and len(last) < 16):
                raise InputError("Last-Event-ID must be the sequence number of an event.")
            after, time = int(last), None
        frames = _frames(id, await self._subscribe(id, after, time))
        infos = await self._store.list(Query(id=id), limit=1)
        headers = {"x-journal-end": str(infos[0].seq if infos else 0)}
        return EventSourceResponse(
            frames, headers=headers, ping=KEEP_ALIVE_SECONDS, sep="\n", shutdown_grace_period=0.3
        )

    async def _subscribe(
        self, id: str, after: int, time: float | None
    ) -> Subscription[ev.Event] | AsyncGenerator[ev.Event]:
        machine = None
        if self._host:
            with suppress(ChartError):  # A conversation that the agent no longer fits can still be read.
                machine = await self._host.open(id)
        known = await self._store.read(id, after - 1, 1) if after else ()
        if after and not (known and time in (None, known[0].time)):
            raise InputError(f"Can't go on after event {after}: the conversation has no such event.")
        if machine:
            return machine.subscribe(after, deltas=True)
        return follow(self._store, id, known[0] if known else None)


async def _frames(id: str, source: Subscription[ev.Event] | AsyncGenerator[ev.Event]) -> AsyncIterator[bytes]:
    yield b": open\n\n"  # Some proxies and browsers hold the headers back until there is a body.
    async with aclosing(source) as events:
        try:
            async for event in events:
                yield await _frame(event)
        except AgentError as error:  # The status has been sent. The client meets the cause when it reconnects.
            log(logging.WARNING, "event_stream_ended", conversation_id=id, error=str(error))


async def _frame(event: ev.Event) -> bytes:
    if isinstance(event, ev.Delta):
        fields = {"message_id": event.message_id, "text": well_formed(event.text), "attempt": event.attempt}
        if isinstance(event, ev.ProgressDelta):
            fields["call_id"] = event.call_id
        data = to_json({"type": type(event).__name__, **fields})
    else:
        data = codec.encode(event, content=False)
        usage = getattr(event, "usage", None)
        if usage and (cost := await cost_of(usage)) is not None:
            stored = from_json(data)
            stored["usage"]["cost"] = cost
            data = to_json(stored)
    data = one_line(data)
    return b"id: %d\ndata: %s\n\n" % (event.seq, data) if event.seq else b"data: %s\n\n" % data


def one_line(json: bytes) -> bytes:
    """Escape the characters that end no line in an event stream, but do in Python's HTTP clients."""
    if not json.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            json = json.replace(raw, escaped)
    return json
