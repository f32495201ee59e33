"""Events as JSON: one object each, with the class's name under "type" and null fields left out.

This is the stored format. Adding an event or a field, or changing what one means, needs a new
FORMAT_VERSION, so that an older release refuses the data rather than misreads it. `upgrade.py` reads the older ones.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from pydantic import GetCoreSchemaHandler, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema

from agent_fsm.core import events as ev
from agent_fsm.core.errors import StoreError
from agent_fsm.stores.upgrade import from_format_1

FORMAT_VERSION = 2
ROW_EVENTS = 64
"""A row is decoded whole, so a long append, such as a copied journal, is stored as several."""

_TYPES = {
    name: kind
    for name, kind in vars(ev).items()
    if isinstance(kind, type) and ev.Event in kind.__bases__ and kind is not ev.Delta
}


class Row(NamedTuple):
    """One append, or part of a long one: the events numbered after `start` up to `seq`."""

    start: int
    seq: int
    format: int
    events: bytes


def encode(event: ev.Event) -> bytes:
    """One event as a JSON object on one line."""
    opening, to_json = _writer(type(event).__name__)
    return opening + to_json(event, exclude_none=True, warnings=False)[1:]


def encode_rows(events: Sequence[ev.Event]) -> list[Row]:
    """An append as rows. Each has JSON objects with commas between, so that several rows can be decoded together."""
    parts = (events[start : start + ROW_EVENTS] for start in range(0, len(events), ROW_EVENTS))
    return [Row(part[0].seq - 1, part[-1].seq, FORMAT_VERSION, b",".join(map(encode, part))) for part in parts]


def decode_rows(rows: Sequence[Row], after: int, limit: int | None, end: int, source: str) -> list[ev.Event]:
    """Up to `limit` events after `after`, from the rows that hold them. The journal is known to end at `end`."""
    wanted = end if limit is None else min(end, after + limit)
    reached = rows[-1].seq if rows else after
    if reached < wanted:
        raise StoreError(f"{source} is damaged: its last events are missing.")
    events: list[ev.Event] = []
    for version, group in groupby(rows, key=lambda row: row.format):
        check_version(version, source)
        events += upgrade(decode((row.events for row in group), source), version)
    skipped = max(0, after - rows[0].start) if rows else 0
    return events[skipped:][:limit]


def upgrade(events: list[ev.Event], version: int) -> list[ev.Event]:
    """A journal that was decoded from data in some format, as the current format has it."""
    return events if version == FORMAT_VERSION else from_format_1(events)


def check_version(version: int, source: str) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(f"{source} is in format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")


def decode(runs: Iterable[bytes], source: str) -> list[ev.Event]:
    """The events in some JSON, as they were written. An error says that they came from `source`."""
    try:
        return _reader().validate_json(b"[%s]" % b",".join(runs))
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"][1:]))
        raise StoreError(f"{source} holds an event that can't be read: {place} {fault['msg']}.") from None


@cache
def _writer(name: str) -> tuple[bytes, Callable[..., bytes]]:
    return b'{"type":"%s",' % name.encode(), TypeAdapter(_TYPES[name]).serializer.to_json


@cache
def _reader() -> TypeAdapter[list[ev.Event]]:
    def by_type(_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        choices = {name: handler.generate_schema(kind) for name, kind in _TYPES.items()}
        return core_schema.tagged_union_schema({**choices}, discriminator="type")

    return TypeAdapter(list[Annotated[ev.Event, GetPydanticSchema(by_type)]])
