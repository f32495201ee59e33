"""A workflow's data as the application's model. The journal keeps it as JSON.

The stored JSON is not always what a caller sees: the model may have gained fields, or its validators may tidy a
value. So a draft's patch has two parts. The first brings the stored data up to what the caller was shown, and never
conflicts. The second is what the caller changed, and only that part is merged with other calls' changes.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from pydantic_core import ValidationError, from_json, to_json
lazy from pydantic import BaseModel

from agent_fsm.core.errors import InputError
from agent_fsm.core.events import DataChanged, Event
from agent_fsm.core.patches import Change, Patch, apply
from agent_fsm.core.workflow.diff import diff, snapshot
from agent_fsm.core.workflow.merge import dotted, rebase

_EVENT_DEPTH = 16
"""Room for the levels of JSON that an event puts around a value."""
_TOO_SHORT_TO_BE_DEEP = 200
_last_checked: dict[tuple[type[BaseModel], bytes], BaseModel] = {}
"""The copy that the latest write was checked with, by its JSON. The guard that follows may take it."""


def describe(error: ValidationError) -> str:
    """Validation faults in a line, without the input that they were found in."""
    faults = error.errors(include_input=False, include_url=False, include_context=False)
    return "; ".join(
        ": ".join(filter(None, [dotted(fault["loc"]), fault["msg"]])) for fault in faults[:20]
    )


def read_back(text: bytes, *, allow_inf_nan: bool = True) -> Any:
    """Parse JSON that is bound for the journal. It raises a ValueError if it is too deep to be read inside an event."""
    if len(text) <= _TOO_SHORT_TO_BE_DEEP:
        return from_json(text, allow_inf_nan=allow_inf_nan)
    value = from_json(b"[" * _EVENT_DEPTH + text + b"]" * _EVENT_DEPTH, allow_inf_nan=allow_inf_nan)
    for _ in range(_EVENT_DEPTH):
        if len(value) != 1:
            raise ValueError("expected one JSON value")
        value = value[0]
    return value


def read(model: type[BaseModel], data: dict[str, Any]) -> Any:
    """A copy of the data for a caller whose changes are dropped, such as a guard. It costs less than a draft."""
    source = to_json(data)
    checked = _last_checked.pop((model, source), None)
    return _open(model, data, source)[0] if checked is None else checked


def ignored(model: type[BaseModel], data: dict[str, Any]) -> set[str]:
    """Where the stored data has values that the model makes no use of, and that the next write would drop."""
    update, _ = _update(model, data, _open(model, data, to_json(data))[1])
    removals: defaultdict[str, list[Change]] = defaultdict(list)
    for change in update:
        if change[0] == "delete":
            removals[dotted(tuple(key for key in change[1] if isinstance(key, str)))].append(change)
    # A validator may read a value under its old name. Then the data loads differently without it.
    whole = _given_values(model, data) if removals else None
    return {
        place
        for place, changes in removals.items()
        if _given_values(model, apply(data, tuple(changes))) == whole
    }


def _given_values(model: type[BaseModel], data: dict[str, Any]) -> dict[str, Any] | None:
    """What a model takes from some data, with no defaults. It is None if the data does not fit."""
    with suppress(InputError):
        loaded: BaseModel = _load(model, to_json(data))
        return loaded.model_dump(exclude_unset=True, warnings=False)
    return None


class Draft:
    """One caller's copy of the data. Changes count only if its `changes` are appended."""

    def __init__(self, model: type[BaseModel], data: dict[str, Any]) -> None:
        self.model, self._data = model, data
        self.value, self._source = _open(model, data, to_json(data))
        self._snapshot = snapshot(self.value)
        self._patches: tuple[Patch, dict[str, Any], Patch] | None = None

    def take(self, source: BaseModel) -> None:
        """Copy a payload's fields."""
        for name in type(source).model_fields:
            vars(self.value)[name] = getattr(source, name)

    def dump(self) -> dict[str, Any]:
        return _dump(self.model, self.value)

    def changes(self, current: dict[str, Any], message_id: str) -> list[Event]:
        """The event, if any, that merges this draft into `current`. It raises an InputError if that can't be done.

        The first call fixes what the draft changed. `current` should have come from the draft's data by
        `patches.apply`: an equal copy has no history, so more writes to it are refused.
        """
        if self._patches is None:
            update, base = _update(self.model, self._data, self._source)
            self._patches = update, base, diff(base, self.dump(), self._snapshot, self.value)
        update, base, own = self._patches
        patch = update + own if current is self._data else self._merge(own, base, current)
        return [DataChanged(patch, message_id=message_id)] if patch else []

    def _merge(self, own: Patch, base: dict[str, Any], current: dict[str, Any]) -> Patch:
        if not own:
            return ()
        _, source = _open(self.model, current, to_json(current))
        update, current = _update(self.model, current, source)
        patch = rebase(own, base, current)
        try:
            _load(self.model, to_json(apply(current, patch)))
        except InputError as error:
            paths = ", ".join(dict.fromkeys(f"'{dotted(path)}'" for _, path, _ in own[:5]))
            raise InputError(
                f"This call's changes to {paths} don't go with those of another call, so none were saved. {error}"
            ) from error
        return update + patch


def _open(model: type[BaseModel], data: dict[str, Any], source: bytes) -> tuple[Any, bytes | None]:
    """Load the data. If the value is not exactly what is stored, also give JSON that loads as that value again."""
    value = _load(model, source)
    shown = _write(value)
    if shown == source:
        return value, None
    # Sets in another order don't change the length. Missing fields do.
    if len(shown) != len(source):
        with suppress(InputError):  # Data that can't be stored can still be read.
            source = _first_reading(_Reading(model, id(data), data, value))
            value = _load(model, source)
    return value, source


def _update(
    model: type[BaseModel], data: dict[str, Any], source: bytes | None
) -> tuple[Patch, dict[str, Any]]:
    """The patch from the stored data to what `_open` showed of it, and the result of that patch."""
    if source is None:
        return (), data
    shown = _load(model, source)
    patch = diff(data, from_json(_write(shown)), None, shown)
    return patch, apply(data, patch)


@dataclass(frozen=True)
class _Reading:
    """Stored data, known by its identity, and one load of it."""

    model: type[BaseModel]
    data_id: int
    data: dict[str, Any] = field(compare=False)  # Held so that its id is not used again.
    value: BaseModel = field(compare=False)


@lru_cache(maxsize=128)
def _first_reading(reading: _Reading) -> bytes:
    """Give all drafts of some incomplete data the same defaults, even if a `default_factory` differs each time."""
    return to_json(_dump(reading.model, reading.value))


def _load(model: type[BaseModel], text: bytes) -> Any:
    try:
        return model.__pydantic_validator__.validate_json(text, by_alias=False, by_name=True)
    except ValidationError as error:
        raise InputError(
            f"The workflow's data does not fit {model.__name__}: {describe(error)}"
        ) from error


def _write(value: BaseModel) -> bytes:
    try:
        return value.__pydantic_serializer__.to_json(
            value, by_alias=False, round_trip=True, warnings=False
        )
    except ValueError as error:
        raise _unstorable(error) from error


def _unstorable(error: ValueError) -> InputError:
    return InputError(f"The workflow's data can't be stored as JSON: {error}")


def _dump(model: type[BaseModel], value: BaseModel) -> dict[str, Any]:
    """Data that can't be read back would stop the conversation for good, and data that reads back changed is lost."""
    text = _write(value)
    try:
        # A store would write NaN and infinity as null.
        data: dict[str, Any] = read_back(text, allow_inf_nan=False)
    except ValueError as error:
        raise _unstorable(error) from error
    copy = _load(model, text)
    loaded, written = vars(copy), vars(value)
    if loaded != written:
        # It may only have been written in another form, such as a tuple for a list.
        with suppress(ValidationError):
            written = vars(model.model_validate(written, by_alias=False, by_name=True))
        for name in loaded:
            if loaded[name] != written.get(name):
                raise InputError(f"The data field '{name}' would not survive being stored as JSON.")
    _last_checked.clear()
    _last_checked[model, text] = copy
    return data
