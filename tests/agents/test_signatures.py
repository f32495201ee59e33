from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Annotated, Optional, TypedDict

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ValidationError

from agent_fsm import Context, errors, tool
from agent_fsm.agents.tools import Signature, Tool
from agent_fsm.models import base


class Schema(BaseModel):
    """The framework has a class of this name too."""

    table: Annotated[str, "In lower case"]


class Spot(TypedDict):
    x: int


@dataclass
class Route:
    spots: list[Spot]


def offered(function):
    return tool(function).signature.schema


def given(json_schema):
    return Tool(print, "t", given_signature=Signature(base.Schema("t", "", json_schema), json.loads)).signature


@pytest.mark.parametrize(
    ("entries", "rest"),
    [
        ("Args:\n    n (int): How\n        many.", "Returns:\n    n: Sum.\n\nExamples:\n    >>> f(1)\n\nNever guess."),
        ("Parameters\n----------\nn : int\n    How\n    many.", "Notes\n-----\nNever guess."),
        (":param n: How\n    many.\n:type n: int", ":returns: Sum.\n:raises KeyError: If lost."),
    ],
)
def test_the_whole_docstring_reaches_the_model_once(entries, rest):
    def add(n: Annotated[int, "In cents."] | None): ...

    add.__doc__ = f"Add.\n\n{entries}\n\n{rest}"
    schema = offered(add)
    assert schema.description.split() == f"Add. {rest}".split()
    assert schema.json_schema["properties"]["n"]["description"].split() == ["In", "cents.", "How", "many."]


def test_callable_objects_and_partials_are_described():
    @dataclass
    class Stock:
        key: str = "secret"

        def __call__(self, shop: Missing, item: str, *more, **options):  # noqa: F821
            """Count."""

    class Bare:
        """Weigh."""

        def __call__(self): ...

    for function in (functools.partial(Stock(), 1), functools.partial(Stock(), shop=1)):
        schema = offered(function)
        assert (schema.description, list(schema.json_schema["properties"])) == ("Count.", ["item"])
    assert offered(Bare()).description == "Weigh."


def test_annotations_are_resolved_where_they_were_written():
    def make():
        @dataclass
        class Inner:
            n: int

        @dataclass
        class Local:
            inner: Inner

        class Shop:
            class Size(BaseModel):
                n: int

            @tool
            def f(self, a: list["Schema"], b: Local, c: Size, d: Route, ctx: Optional["Context[Missing]"]): ...  # noqa: F821, UP037, UP045

        return Shop().f

    signature = make().signature
    text = '{"a": [{"table": "t"}], "b": {"inner": {"n": 1}}, "c": {"n": 1}, "d": {"spots": [{"x": "1"}]}}'
    arguments = signature.parse(text)
    assert (arguments["a"], arguments["d"]) == ([Schema(table="t")], Route([{"x": 1}]))
    assert signature.context_parameter == "ctx"
    assert "In lower case" in str(signature.schema.json_schema) and "$ref" not in str(signature.schema.json_schema)


@pytest.mark.parametrize("name", ["Shape", "Validator", "Node", "Mapping"])
def test_an_unknown_name_never_binds_to_one_of_ours(name):
    def direct(x): ...
    def nested(x): ...

    direct.__annotations__["x"] = list[name]
    nested.__annotations__["x"] = dataclass(type("Holder", (), {"__annotations__": {"y": name}}))
    for function in (direct, nested):
        with pytest.raises(errors.ConfigurationError, match=f"'{name}' is not defined"):
            offered(function)


def test_every_array_has_items():
    def f(point: tuple[float, float], pair: tuple[str, int], anything: list): ...

    point, pair, anything = offered(f).json_schema["properties"].values()
    assert point == {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    assert "items" in anything and "items" in pair
    assert [Draft202012Validator(pair).is_valid(each) for each in (["a", 1], [1, "a"])] == [True, False]


def test_only_recursive_references_stay_and_data_is_left_alone():
    node = {"properties": {"next": {"$ref": "#/definitions/node"}, "$ref": {"$ref": "#/definitions/leaf"}}}
    leaf = {"type": "object", "default": {"type": "array"}}
    schema = given({"$ref": "#/definitions/node", "definitions": {"node": node, "leaf": leaf}}).schema.json_schema
    assert schema["properties"] == {"next": {"$ref": "#/$defs/node"}, "$ref": leaf}
    assert (schema["type"], list(schema["$defs"])) == ("object", ["node"])


def test_inlining_is_bounded():
    definitions = {f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}} for n in range(40)}
    assert len(str(given({"$ref": "#/$defs/d0", "$defs": definitions}).schema.json_schema)) < 10_000


def test_a_union_at_the_root_becomes_one_object():
    branches = [{"properties": {"kind": {"const": key}, key: {}}, "required": ["kind", key]} for key in "ab"]
    schema = given({"oneOf": branches}).schema.json_schema
    assert (schema["type"], schema["required"], "oneOf" in schema) == ("object", ["kind"], False)
    assert all(Draft202012Validator(schema).is_valid({"kind": key, key: 1}) for key in "ab")


def book(spots: list[Spot] = (), seats: int = 2, note: str | list[str] = "", limit: int | None = 5): ...


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"spots": json.dumps([json.dumps({"x": 1})])}, {"spots": [{"x": 1}]}),
        (json.dumps({"seats": 3}), {"seats": 3}),
        ({"seats": None, "limit": None, "note": '["a"]'}, {"limit": None, "note": '["a"]'}),
    ],
)
def test_arguments_with_one_meaning_are_repaired_for_any_tool(sent, meant):
    for signature in (tool(book).signature, given(offered(book).json_schema)):
        assert json.loads(signature.repair(json.dumps(sent))) == meant
        assert signature.parse(json.dumps(sent)) == signature.parse(json.dumps(meant))


@pytest.mark.parametrize("sent", [{"spots": "[{"}, {"spots": [{"x": None}]}, {"other": None}, "[1]"])
def test_other_arguments_are_still_refused(sent):
    with pytest.raises(ValidationError):
        tool(book).signature.parse(json.dumps(sent))
