"""From a Python type to a JSON Schema for the model, and from the model's JSON back to the type."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from inspect import isfunction
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic_core import ValidationError, from_json, to_json
lazy from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
lazy from pydantic.json_schema import GenerateJsonSchema

from agent_fsm.agents.json_schemas import Node, normalise, options, strict_form
from agent_fsm.agents.repairs import find_json, repair
from agent_fsm.core.annotations import types_in, unalias
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.models.base import Schema


class Validator[T]:
    """A type, with its normalised JSON Schema. `names` are what its quoted annotations may use."""

    def __init__(self, kind: Any, name: str, names: Mapping[str, Any] | None = None) -> None:
        config: Any = {"allow_inf_nan": False} if isfunction(kind) else None
        try:
            adapter = _in_empty_frame(partial(TypeAdapter, kind, config=config))
            _in_empty_frame(partial(adapter.rebuild, _types_namespace=dict(names or {})))
            self.json_schema = normalise(adapter.json_schema(schema_generator=_generator()))
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise ConfigurationError(
                f"'{name}' has no JSON Schema: {error.message.splitlines()[0]}"
            ) from error
        self.validate: Callable[[str], T] = adapter.validate_json

    def parse(self, text: str) -> T:
        """Validate JSON text, repaired if it needs to be. It raises a ValidationError."""
        try:
            return self.validate(text)
        except ValidationError:
            if (repaired := repair(text, self.json_schema)) is text:
                raise
        return self.validate(repaired)

    def repair(self, text: str) -> str:
        """The text that `parse` takes its value from."""
        with suppress(ValidationError):
            self.validate(text)
            return text
        return repair(text, self.json_schema)


class Shape[T]:
    """The type of an answer. Servers want an object, so any other is asked for as one's only property."""

    def __init__(self, kind: Any, name: str) -> None:
        self.is_text = unalias(kind) is str
        """The answer is plain text, and the model is told of no schema."""
        self._validator: Validator[T] = Validator(kind, name)
        self._key: str | None = None
        root = dict(self._validator.json_schema)
        add_description(root, *annotated_texts(kind))
        if root.get("type") != "object":
            # With a key that the value can't have, a bare value is never taken for a wrapped one.
            self._key = "value"
            while any(self._key in each.get("properties", ()) for each in options(root, root)):
                self._key += "_"
            definitions = {"$defs": root.pop("$defs")} if "$defs" in root else {}
            root = {"type": "object", "properties": {self._key: root}, "required": [self._key]}
            root |= definitions
        strict = strict_form(root)
        self.schema = Schema(name, "", strict or root, strict=strict is not None)

    def parse_answer(self, text: str) -> T:
        """The value that an answer gives. It raises a ValidationError."""
        if self.is_text:
            return text  # type: ignore[return-value]
        if not self._key:
            with suppress(ValidationError):
                return self._validator.validate(text)
        text = find_json(text, self._validator.json_schema)
        if self._key:
            with suppress(ValueError, TypeError, KeyError):
                text = to_json(from_json(repair(text, {"type": "object"}))[self._key]).decode()
        return self._validator.parse(text)


type OutputType = Callable[[str | None], Shape[Any] | None]
"""The type of the answers that an agent gives in a workflow state, or with no workflow."""


def annotated_texts(annotation: Any) -> Iterator[str]:
    """The plain text in `Annotated`, at any depth, which pydantic ignores."""
    for kind in types_in(annotation):
        if get_origin(kind) is Annotated:
            notes = (getattr(note, "documentation", note) for note in get_args(kind)[1:])
            yield from (note for note in notes if isinstance(note, str))


def add_description(node: Node, *texts: str) -> None:
    if texts := tuple(filter(None, [*texts, node.get("description")])):
        node["description"] = "\n".join(dict.fromkeys(texts))


def _in_empty_frame(function: Callable[[], Any]) -> Any:
    """Pydantic looks up quoted names in its caller's frame, where it must find none of ours."""
    return eval("__function()", {"__function": function})


@cache
def _generator() -> Any:
    class Generator(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            """A field's title repeats its name, and would cost tokens in every request."""
            return False

        def model_schema(self, schema: Any) -> Node:
            return _with_field_texts(super().model_schema(schema), schema)

        def dataclass_schema(self, schema: Any) -> Node:
            return _with_field_texts(super().dataclass_schema(schema), schema)

        def typed_dict_schema(self, schema: Any) -> Node:
            return _with_field_texts(super().typed_dict_schema(schema), schema)

    return Generator


def _with_field_texts(node: Node, core_schema: Any) -> Node:
    with suppress(NameError, TypeError):
        for name, hint in get_type_hints(core_schema.get("cls"), include_extras=True).items():
            add_description(node.get("properties", {}).get(name, {}), *annotated_texts(hint))
    return node
