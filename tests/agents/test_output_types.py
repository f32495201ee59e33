import enum
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, ValidationError

from agent_fsm import errors
from agent_fsm.agents.roles import output_instructions, output_schema, output_shape


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    lives: int | None = None


class Tree(BaseModel):
    children: list[Tree] = Field(default_factory=list)


class Mood(enum.Enum):
    GOOD = "good"


class Spot(TypedDict):
    x: int
    y: NotRequired[int]


@dataclass
class Reading:
    value: int


class Unsure(BaseModel):
    limit: int | None = 5


@pytest.mark.parametrize(
    ("kind", "wire", "value"),
    [
        (int, {"value": 3}, 3),
        (Annotated[int, Field(gt=0), ["unhashable"]], {"value": 3}, 3),
        (Mood, {"value": "good"}, Mood.GOOD),
        (Literal["1", "2"], {"value": "1"}, "1"),
        (Cat | None, {"value": None}, None),
        (list[Cat], {"value": [{"kind": "cat", "lives": None}]}, [Cat(kind="cat")]),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"value": {"kind": "cat", "lives": None}}, Cat(kind="cat")),
        (Reading | int, {"value_": {"value": 1}}, Reading(1)),
        (Spot, {"x": 1, "y": None}, {"x": 1}),
        (Tree, {"children": [{"children": None}]}, Tree(children=[Tree()])),
        (list[Tree], {"value": [{"children": None}]}, [Tree()]),
    ],
)
def test_any_type_is_asked_for_as_a_strict_object_and_its_defaults_apply(kind, wire, value):
    shape = output_shape(kind)
    assert shape.schema.strict and shape.schema.json_schema["additionalProperties"] is False
    Draft202012Validator(shape.schema.json_schema).validate(wire)
    assert shape.parse_answer(json.dumps(wire)) == value
    bare = wire.get("value_", wire.get("value", wire))
    assert shape.parse_answer(f"```json\n{json.dumps(bare)}\n```") == value


@pytest.mark.parametrize(
    "kind", [dict[str, int], Any, Unsure, set[int], tuple[int, str], bytes, Literal[tuple(range(1001))]]
)
def test_a_type_that_would_change_its_meaning_is_not_strict(kind):
    schema = output_shape(kind).schema
    assert not schema.strict and schema.json_schema["type"] == "object"


@pytest.mark.parametrize(
    "answer",
    [
        '<think>Is it {"x": 2}?</think>{"x": 1}',
        'As [1] and [the map](url) say: {"x": 1}. Use {x}.',
        'Here:\n```json{"x": 1}```',
        json.dumps('{"x": 1}'),
    ],
)
def test_the_one_value_in_an_answer_is_found(answer):
    assert output_shape(Spot).parse_answer(answer) == {"x": 1}


@pytest.mark.parametrize(
    "answer",
    [
        '{"x": 1} or {"x": 2}',
        '{"x": 1} or {"x": ',
        '<think>{"x": 1}',
        '{"a": {"x": 1},',
        'So: [{"x": 1}]',
        "",
        "\ud83d",
    ],
)
def test_an_answer_with_no_one_value_is_refused(answer):
    with pytest.raises(ValidationError):
        output_shape(Spot).parse_answer(answer)


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        (list[int], "I found no ids, see footnote [1]."),
        (list[str], "I can't yet:\n- [ ] get access"),
        (dict[str, int], "The lookup returned {} so I don't know."),
    ],
)
def test_the_brackets_of_prose_are_not_an_answer(kind, answer):
    with pytest.raises(ValidationError):
        output_shape(kind).parse_answer(answer)


@pytest.mark.parametrize("answer", ["The ids: [1].", "Here:\n[1]\nAnything else?", "See [2]:\n```json\n[1]\n```"])
def test_a_list_that_stands_apart_is_an_answer(answer):
    assert output_shape(list[int]).parse_answer(answer) == [1]


def test_a_choice_may_come_without_quotes():
    assert output_shape(Mood).parse_answer("good\n") is Mood.GOOD


def test_str_is_plain_text():
    shape = output_shape(str)
    assert (output_schema(shape), output_instructions(shape), shape.parse_answer('"a"')) == (None, "", '"a"')


def test_a_shape_is_made_once():
    assert output_shape(list[Cat]) is output_shape(list[Cat])


@pytest.mark.parametrize("kind", ["Cat", {"type": "object"}, Cat(kind="cat"), list["Schema"]])  # noqa: F821
def test_what_is_not_a_type_is_refused(kind):
    with pytest.raises(errors.ConfigurationError):
        output_shape(kind)
