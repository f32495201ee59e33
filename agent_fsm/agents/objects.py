"""What data an object holds, found by the protocols that it offers. No library is imported for it."""

import asyncio
import base64
import dataclasses
import inspect
import re
from collections import UserString
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from string.templatelib import Template
from types import MemberDescriptorType, ModuleType
from typing import Any

from pydantic_core import to_jsonable_python

HIDDEN = "[hidden]"
SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar)|credential|authorization|cookie"
    r"|token$|(api|access|private).?key|(^|_)(auth|dsn|pwd)$",
    re.IGNORECASE,
)

_EXPORTS = ("as_py", "toarray", "getA", "to_dict", "_asdict")
"""Methods by which an object gives its data: Arrow's, SciPy's, a NumPy matrix's, and the usual two."""


@dataclasses.dataclass(slots=True)
class Record:
    """Named values. Unlike a dict's keys, names may repeat."""

    pairs: Iterable[tuple[Any, Any]]
    may_hold_secrets: bool = False
    """Its names were found by looking inside an object, so nobody chose to send them."""


def simplify(value: Any) -> Any:
    """A Record, a simpler value, or the value itself if it is to be iterated. It raises if there is none."""
    if type(value) is dict:
        return Record(value.items())
    if type(value) in (list, tuple, Record):
        return value
    if isinstance(value, type | ModuleType) or inspect.isroutine(value):
        raise TypeError("Code is not data.")
    if isinstance(value, Template):
        raise TypeError("Only its author knows how a t-string becomes text.")
    for convert in (_scalar, _declared, _table, _row, _collection):
        if (simple := convert(value)) is not NotImplemented:
            return simple
    return _plain_object(value)


def _offers(value: object, *names: str) -> bool:
    """The class is asked, as some objects make up any attribute that they are asked for."""
    return all(hasattr(type(value), name) for name in names)


def _scalar(value: Any) -> Any:
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | UserString):
        return str.__str__(value if isinstance(value, str) else value.data)
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(bytes(value)).decode()}
    if _offers(value, "ndim", "tolist") and value.ndim == 0:
        return _array_item(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    if type(value).__module__ == "ipaddress":  # A network can be iterated, but is one value.
        return str(value)
    return NotImplemented


def _array_item(value: Any) -> Any:
    kind, item = getattr(value.dtype, "kind", None), value.tolist()
    if item is None:
        return None
    if kind in ("m", "M"):  # For nanoseconds, tolist() gives a bare number.
        return str(value)
    if kind == "f":  # Widening a float32 would add digits that it never had.
        return float(str(value))
    if names := getattr(value.dtype, "names", None):
        return Record([(name, value[name]) for name in names])
    return item


def _declared(value: Any) -> Any:
    """An object whose class lists its fields."""
    if _offers(value, "__pydantic_serializer__"):
        dump = value.__pydantic_serializer__.to_python
        data = dump(value, by_alias=True, warnings=False)
        if not _holds_iterator(data):
            # Some of a model's serializers apply only to JSON.
            with suppress(ValueError, TypeError):
                return dump(value, mode="json", by_alias=True, warnings=False)
        return data
    if _offers(value, "__mapper__"):  # SQLAlchemy. Relationships are sent only if they are loaded.
        return _attributes(value, [*value.__mapper__.column_attrs.keys(), *vars(value)])
    if _offers(value, "_meta") and hasattr(value._meta, "concrete_fields"):  # Django
        return _attributes(value, vars(value))
    if dataclasses.is_dataclass(value):
        return Record(
            [
                (field.name, HIDDEN if _is_secret(field) else getattr(value, field.name))
                for field in dataclasses.fields(value)
                if not field.name.startswith("_")
            ]
        )
    return NotImplemented


def _is_secret(field: dataclasses.Field[Any]) -> bool:
    return not field.repr and bool(SECRET_NAME.search(field.name))


def _holds_iterator(data: object) -> bool:
    if isinstance(data, dict | list | tuple):
        return any(map(_holds_iterator, data.values() if isinstance(data, dict) else data))
    return isinstance(data, Iterator)


def _table(value: Any) -> Any:
    """A table's rows are made as they are read, so a huge one costs no more than the limit."""
    if _offers(value, "itertuples", "index"):  # pandas.DataFrame
        return _labelled(value.index, value.columns, value.itertuples(name=None))
    if _offers(value, "items", "index", "dtype"):  # pandas.Series
        if _is_positional(value.index):
            return map(_cell, value)
        return _labelled(
            value.index, ["value" if value.name is None else value.name], value.items()
        )
    if _offers(value, "iter_rows", "schema"):  # Polars
        return _records(value.columns, value.iter_rows())
    if _offers(value, "collect", "explain"):  # A frame that has not been computed yet
        return value.collect()
    if _offers(value, "column_names", "columns"):  # Arrow
        return _records(value.column_names, zip(*value.columns, strict=True))
    if _offers(value, "fetchone", "__iter__"):  # A database cursor, or SQLAlchemy's result
        description = getattr(value, "description", ())
        if description is None or not getattr(value, "returns_rows", True):
            return {"rowcount": value.rowcount}
        if description:
            return _records([column[0] for column in description], value)
    return NotImplemented


def _is_positional(index: Any) -> bool:
    """Whether a pandas index only numbers the rows from 0."""
    return list(index.names) == [None] and all(
        type(label) is int and label == place for place, label in enumerate(index)
    )


def _labelled(index: Any, columns: Iterable[Any], rows: Iterable[Any]) -> Iterator[Any]:
    """Each row starts with its label in the index, which is a tuple if the index has levels."""
    if _is_positional(index):
        return _records(list(columns), (row[1:] for row in rows))
    levels = ["index" if name is None else name for name in index.names]
    if len(levels) > 1:
        rows = ((*row[0], *row[1:]) for row in rows)
    return _records([*levels, *columns], rows)


def _records(names: Sequence[Any], rows: Iterable[Any]) -> Iterator[Any]:
    for row in rows:
        if type(row) is tuple:
            yield Record(zip(names, map(_cell, row), strict=True))
        else:
            yield row


def _cell(value: Any) -> Any:
    """In a table, NaN marks an empty cell."""
    return None if isinstance(value, float) and value != value else value


def _row(value: Any) -> Any:
    if isinstance(value, Sequence) and _offers(value, "_fields"):
        return Record(list(zip(value._fields, value, strict=True)))  # type: ignore[attr-defined]
    if isinstance(value, Sequence) and _offers(value, "keys"):  # sqlite3.Row
        return Record(list(zip(value.keys(), value, strict=True)))  # type: ignore[attr-defined]
    for method in _EXPORTS:
        if _offers(value, method):
            return getattr(value, method)()
    if isinstance(value, Mapping):
        return Record(list(value.items()))
    if _offers(value, "keys", "__getitem__"):
        return Record([(key, value[key]) for key in value.keys()])  # noqa: SIM118
    if _offers(value, "raise_for_status", "text") and isinstance(value.text, str):
        return {"status_code": value.status_code, "text": value.text}
    return NotImplemented


def _collection(value: Any) -> Any:
    # A future can be iterated, but only by an event loop.
    if isinstance(value, Iterable | AsyncIterable) and not isinstance(value, asyncio.Future):
        return value
    return NotImplemented


def _plain_object(value: Any) -> Any:
    with suppress(ValueError):  # Dates, decimals, paths and the like
        return to_jsonable_python(value)
    kind: Any = type(value)
    if kind.__str__ is not object.__str__ and " at 0x" not in (text := str(value)):
        return text
    stored = getattr(value, "__dict__", {})
    names = list(stored)
    for name, member in inspect.getmembers_static(kind):
        is_slot = isinstance(member, MemberDescriptorType) and hasattr(value, name)
        # Other properties may do work, and are left alone.
        is_getter = isinstance(member, property) and f"_{name}" in stored
        if is_slot or is_getter:
            names.append(name)
    record = _attributes(value, names)
    if not record.pairs or inspect.isawaitable(value):
        raise TypeError("It shows no data.")
    return record


def _attributes(value: object, names: Iterable[str]) -> Record:
    public = [name for name in dict.fromkeys(names) if not name.startswith("_")]
    return Record([(name, getattr(value, name)) for name in public], may_hold_secrets=True)
