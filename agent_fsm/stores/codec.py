"""Events as JSON: one object each, with the class's name under "type" and null fields left out.

This is the stored format. Adding an event or a field, or changing what one means, needs a new
FORMAT_VERSION, so that an older release refuses the data rather than misreads it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema

from agent_fsm.core import events as ev
from agent_fsm.core.errors import StoreError

FORMAT_VERSION = 1
ROW_EVENTS = 64
"""A row is decoded whole, so a long append, such as a copied journal, is stored as several."""

_TYPES = {
    name: kind
    for name, kind in vars(ev).items()
    if isinstance(kind, type) and ev.Event in kind.__bases__ and kind is not ev.Delta
}


def encode(event: ev.Event) -> bytes:
    """One event as a JSON object on one line."""
    opening, to_json = _writer(type(event).__name__)
    return opening + to_json(event, exclude_none=True, warnings=False)[1:]


def encode_rows(events: Sequence[ev.Event]) -> list[bytes]:
    """Runs of up to ROW_EVENTS events, as JSON objects with commas between, so that any can be decoded together."""
    return [b",".join(map(encode, events[start : start + ROW_EVENTS])) for start in range(0, len(events), ROW_EVENTS)]


def decode(runs: Iterable[bytes], source: str) -> list[ev.Event]:
    """The events in some results of `encode` or `encode_rows`. An error says that they came from `source`."""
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
