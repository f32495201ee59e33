"""A workflow's data as the application's model. The journal keeps it as JSON."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import ValidationError, from_json, to_json

from agent_fsm.core.errors import InputError
from agent_fsm.core.events import DataChanged, Event
from agent_fsm.core.patches import diff

if TYPE_CHECKING:
    from pydantic import BaseModel


def describe(error: ValidationError) -> str:
    """Validation faults in a line, without the input that they were found in."""
    faults = error.errors(include_input=False, include_url=False, include_context=False)
    return "; ".join(": ".join(filter(None, [".".join(map(str, f["loc"])), f["msg"]])) for f in faults[:20])


def read_back(text: bytes) -> Any:
    """Parse JSON that is bound for the journal. It raises a ValueError if it is too deep to be read inside an event."""
    from_json(b"[" * 16 + text + b"]" * 16)
    return from_json(text)


class Draft:
    """One caller's copy of the data. Changes count only if its `changes` are appended."""

    def __init__(self, model: "type[BaseModel]", data: dict[str, Any]) -> None:
        self._model, self._before = model, to_json(data)
        self.value: Any = self._load(self._before)

    def take(self, source: "BaseModel") -> None:
        """Copy a payload's fields."""
        for name in type(source).model_fields:
            vars(self.value)[name] = getattr(source, name)

    def dump(self) -> dict[str, Any]:
        try:
            text = self.value.model_dump_json(by_alias=False, round_trip=True, warnings=False)
            data: dict[str, Any] = read_back(text.encode())
        except ValueError as error:
            raise InputError(f"The workflow's data can't be stored as JSON: {error}") from error
        # Data that can't be read back would stop the conversation for good, and data that reads back changed is lost.
        if (loaded := vars(self._load(text))) != (written := vars(self.value)):
            with suppress(
                ValidationError
            ):  # It may only have been written in another form, such as a tuple for a list.
                written = vars(self._model.model_validate(written, by_alias=False, by_name=True))
            if name := next((name for name in loaded if loaded[name] != written.get(name)), None):
                raise InputError(f"The data field '{name}' would not survive being stored as JSON.")
        return data

    def changes(self, message_id: str) -> list[Event]:
        patch = tuple(diff(from_json(self._before), self.dump()))
        return [DataChanged(patch, message_id=message_id)] if patch else []

    def _load(self, text: str | bytes) -> Any:
        try:
            return self._model.model_validate_json(text, by_alias=False, by_name=True)
        except ValidationError as error:
            raise InputError(f"The workflow's data does not fit {self._model.__name__}: {describe(error)}") from error
