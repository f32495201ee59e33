"""JSON to and from servers. Any field may be missing or of the wrong type, so each is read through these."""

import json
import math
from typing import Any

from pydantic_core import from_json, to_json

from agent_fsm.core.errors import ModelError
from agent_fsm.core.messages import well_formed

type Json = dict[str, Any]
MAX_DEPTH = 64


def as_text(value: object) -> str:
    return value if type(value) is str else ""


def as_object(value: object) -> Json:
    return value if type(value) is dict else {}


def as_objects(value: object) -> list[Json]:
    """The objects in a list. A lone object counts as a list of one."""
    return [item for item in (value if type(value) is list else [value]) if type(item) is dict]


def parse(data: bytes) -> Any:
    """The value of a JSON text, or None."""
    try:
        return from_json(data)
    except ValueError:
        # Servers split surrogate pairs between chunks and leave control characters raw, which only this accepts.
        try:
            return json.loads(data.decode(errors="replace"), strict=False)
        except ValueError, RecursionError:
            return None


def serialise(value: object) -> bytes:
    try:
        return to_json(value)
    except ValueError:
        return to_json(storable(value))


def mend(text: str) -> str:
    """Join the halves of surrogate pairs, and spell out those that have no partner."""
    if text.isascii():
        return text
    return well_formed(text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass"))


def storable(value: Any, depth: int = 0) -> Any:
    """A copy that any JSON encoder accepts."""
    if depth > MAX_DEPTH:
        raise ModelError(f"A value is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, dict):
        return {storable(key): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return mend(value) if isinstance(value, str) else value


class Quotes:
    """Swaps echoed text for its place in the message, and back, so that it is stored once."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._position = 0

    def pack(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self.pack(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.pack(item) for item in value]
        if key in ("text", "summary") and value and isinstance(value, str):
            # Pieces come in order, with at most a blank line between them.
            start = self._source.find(value, self._position, self._position + len(value) + 2)
            if start >= 0:
                self._position = start + len(value)
                return {"$span": [start, self._position]}
        return value

    def unpack(self, value: Any) -> Any:
        match value:
            case {"$span": [int(start), int(end)]}:
                return self._source[start:end]
            case dict():
                return {name: self.unpack(item) for name, item in value.items()}
            case list():
                return [self.unpack(item) for item in value]
        return value
