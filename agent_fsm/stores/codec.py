"""Events as JSON: one object each, with the class's name under "type" and null fields left out.

This is the stored format. Adding an event or a field, or changing what one means, needs a new
FORMAT_VERSION, so that an older release refuses the data rather than misreads it. `upgrade.py` reads the older ones.

An attachment that still holds its bytes has them under "data", in base64, so a simple store need not know of
attachments. One that keeps the bytes apart, as `content.py` does, passes `content=False`.
"""

import operator
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, GetCoreSchemaHandler, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, SchemaSerializer, core_schema

from agent_fsm.core import events as ev
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import StoreError
from agent_fsm.stores.content import attachments_in, check
from agent_fsm.stores.upgrade import from_format_1

FORMAT_VERSION = 2
ROW_EVENTS = 64
"""A row is decoded whole, so a long append, such as a copied journal, is stored as several."""

_USUAL_VALUES = ("chart", "tool_calls", "reasoning", "interrupted")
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


def encode(event: ev.Event, content: bool = True, brief: bool = False) -> bytes:
    """One event as a JSON object on one line. Without `content`, the bytes of its attachments are left out.

    `brief` leaves out the usual values of some fields. It is for rows, which only `decode` reads.
    """
    opening, to_json = _writer(type(event).__name__, content, brief)
    return opening + to_json(event, exclude_none=True, warnings=False)[1:]


def encode_rows(events: Sequence[ev.Event], content: bool = True) -> list[Row]:
    """An append as rows. Each has JSON objects with commas between, so that several rows can be decoded together."""
    parts = (events[start : start + ROW_EVENTS] for start in range(0, len(events), ROW_EVENTS))
    return [
        Row(part[0].seq - 1, part[-1].seq, FORMAT_VERSION, b",".join([encode(each, content, True) for each in part]))
        for part in parts
    ]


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
        events = _reader().validate_json(b"[%s]" % b",".join(runs))
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"][1:]))
        raise StoreError(f"{source} holds an event that can't be read: {place} {fault['msg']}.") from None
    for file in attachments_in(events):
        check(file, file.data, source)
    return events


@cache
def _writer(name: str, content: bool, brief: bool) -> tuple[bytes, Callable[..., bytes]]:
    schema = TypeAdapter(_TYPES[name]).core_schema
    for kind, field in _fields(schema):
        if kind is Attachment and field["name"] == "data":
            field["serialization_exclude"] = not content
            field["schema"]["serialization"] = core_schema.plain_serializer_function_ser_schema(b64encode)
        elif field["name"] in ("files", "images", "citations") and field["schema"].get("default") == ():
            field["serialization_exclude_if"] = operator.not_
        elif brief and field["name"] in _USUAL_VALUES:
            field["serialization_exclude_if"] = partial(operator.eq, field["schema"]["default"])
    return b'{"type":"%s",' % name.encode(), SchemaSerializer(schema).to_json


def _fields(schema: object) -> Iterator[tuple[type, dict[str, Any]]]:
    """Each field of each dataclass in a pydantic core schema, at any depth."""
    if isinstance(schema, dict):
        if schema.get("type") == "dataclass":
            yield from ((schema["cls"], field) for field in schema["schema"]["fields"])
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from _fields(part)


@cache
def _reader() -> TypeAdapter[list[ev.Event]]:
    def by_type(_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        choices = {name: handler.generate_schema(kind) for name, kind in _TYPES.items()}
        return core_schema.tagged_union_schema({**choices}, discriminator="type")

    return TypeAdapter(
        list[Annotated[ev.Event, GetPydanticSchema(by_type)]], config=ConfigDict(val_json_bytes="base64")
    )
