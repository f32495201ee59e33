"""From a Python type to a JSON Schema for the model, and from the model's JSON back to the type."""

import re
from collections.abc import Callable
from functools import cache
from inspect import isfunction
from typing import Any, Generic, TypeAlias, TypeVar

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.models.base import Schema

T = TypeVar("T")

_FENCED = re.compile(r"```[A-Za-z]*\s(.*)```", re.DOTALL)


class Shape(Generic[T]):
    """A type whose values a model writes as JSON objects."""

    def __init__(self, kind: Any, name: str, description: str = "") -> None:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            self._adapter: TypeAdapter[T] = TypeAdapter(
                kind, config={"allow_inf_nan": False} if isfunction(kind) else None
            )
            json_schema = self._adapter.json_schema(schema_generator=_untitled())
        except PydanticUserError as error:
            raise ConfigurationError(
                f"'{name}' has no JSON Schema: {error.message.splitlines()[0]}"
            ) from error
        if reference := json_schema.pop(
            "$ref", None
        ):  # A recursive model. Servers want the object at the top.
            json_schema |= json_schema["$defs"][reference.rpartition("/")[2]]
        if json_schema.get("type") != "object":
            raise ConfigurationError(
                f"'{name}' must be a pydantic model, a dataclass or a TypedDict."
            )
        self.schema = Schema(name, description, json_schema)

    def parse(self, text: str) -> T:
        """Validate JSON text. It raises a ValidationError."""
        return self._adapter.validate_json(text)

    def parse_answer(self, text: str) -> T:
        """The same, for an answer, which models often put in a code fence."""
        fenced = _FENCED.fullmatch(text.strip())
        return self.parse(fenced[1] if fenced else text)


OutputType: TypeAlias = Callable[[str | None], Shape[Any] | None]
"""The type of the answers that an agent gives in a workflow state, or with no workflow."""


@cache
def _untitled() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """A field's title repeats its name, and would cost tokens in every request."""

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    return Untitled
