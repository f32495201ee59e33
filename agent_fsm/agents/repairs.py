"""Reading JSON that a model wrote almost as asked. Nothing is changed unless it has only one meaning."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from agent_fsm.agents.json_schemas import Node, options, types_of
from agent_fsm.models.thinking import ThinkBlock

_TYPE_NAMES: dict[type, set[str]] = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}
_FENCED = re.compile(r"```(?:json|[A-Za-z]+(?=\s+[^\s`]))?(.*?)```", re.DOTALL)
_LINE_END = re.compile(r"\.?[ \t\r]*(\n|```|\Z)")
_OPENING = re.compile(r"""\{\s*(["'}]|\w+\s*:)|\[\s*["\[\]{]|(?P<maybe>\[\s*[-\dtfn])""")


def repair(text: str, schema: Mapping[str, Any]) -> str:
    """Decode JSON that was sent as a string, and leave out a null that stands for a default.

    Text that needs neither, or is not JSON, comes back as it is.
    """
    try:
        value = from_json(text)
    except ValueError, TypeError:
        return text
    repaired = _repair(value, [schema], schema)
    return text if repaired == value else to_json(repaired).decode()


def _repair(value: Any, nodes: list[Any], root: Mapping[str, Any]) -> Any:
    choices = [option for node in nodes for option in options(node, root)]
    if isinstance(value, str) and not _allows(choices, value):
        with suppress(ValueError):
            decoded = _repair(from_json(value, allow_inf_nan=False), nodes, root)
            return decoded if _allows(choices, decoded) else value
    choices = [choice for choice in choices if _allows([choice], value)]
    if choices and isinstance(value, list):
        return [
            _repair(item, [_item(choice, place) for choice in choices], root)
            for place, item in enumerate(value)
        ]
    if choices and isinstance(value, dict):
        fitting = [choice for choice in choices if _is_meant(choice, value)]
        return _repair_object(value, fitting or choices, root)
    return value


def _repair_object(value: Node, choices: list[Node], root: Mapping[str, Any]) -> Node:
    repaired = {}
    for name, item in value.items():
        owners = [choice for choice in choices if name in choice.get("properties", ())]
        nodes = [owner["properties"][name] for owner in owners]
        if item is None and owners:
            is_needed = any(name in owner.get("required", ()) for owner in owners)
            if not is_needed and not any(_allows(options(node, root), None) for node in nodes):
                continue
        nodes = nodes or [choice.get("additionalProperties") for choice in choices]
        repaired[name] = _repair(item, nodes, root)
    return repaired


def _allows(choices: list[Node], value: Any) -> bool:
    """Whether any of the schemas takes values of this one's JSON type."""
    for choice in choices:
        if value is None and choice.get("nullable"):
            return True
        if kinds := types_of(choice):
            if any(name in kinds for name in _TYPE_NAMES[type(value)]):
                return True
        elif type(value) in map(type, choice.get("enum") or [choice.get("const", value)]):
            return True
    return False


def _item(array: Node, place: int) -> Any:
    places = array.get("prefixItems") or ()
    return places[place] if place < len(places) else array.get("items")


def _is_meant(choice: Node, value: Node) -> bool:
    """Whether an object has the keys and the tags of this member of a union."""
    return all(name in value for name in choice.get("required", ())) and all(
        value.get(name) in (None, child["const"])
        for name, child in choice.get("properties", {}).items()
        if isinstance(child, dict) and "const" in child
    )


def find_json(answer: str, schema: Mapping[str, Any]) -> str:
    """The one JSON value in an answer, without what is around it. With none or several, all the text."""
    text = ThinkBlock().split(answer, last=True)[1].strip()
    with suppress(ValueError, TypeError):
        from_json(text)
        return text
    choices = options(schema, schema)
    found = _containers(text, takes_lists=_allows(choices, []))
    if found == []:
        found = [block.strip() for block in _FENCED.findall(text)]
    text = found[0] if found and len(set(found)) == 1 else text
    is_bare_word = any(text in choice.get("enum", [choice.get("const")]) for choice in choices)
    return to_json(text).decode() if is_bare_word else text


def _containers(text: str, *, takes_lists: bool) -> list[str] | None:
    """The outermost objects and arrays. None if one is broken, as its parts must not pass for the whole."""
    found, end = [], 0
    while opening := _OPENING.search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, opening.start())
        except ValueError, RecursionError:
            if not opening["maybe"]:
                return None
            end = opening.end()
            continue
        is_footnote = isinstance(value, list) and opening["maybe"] and not takes_lists
        is_object = isinstance(value, dict) and bool(value)
        if is_object or (not is_footnote and _stands_apart(text, opening.start(), end)):
            found.append(text[opening.start() : end])
    return found


def _stands_apart(text: str, start: int, end: int) -> bool:
    """Prose has brackets of its own, as in "see [1]" or "- [ ] do", so such a value must not be in a sentence."""
    before = text[max(start - 20, 0) : start].rstrip(" \t")
    opens = not before or before.endswith(("\n", ":", "```", "```json"))
    return opens and _LINE_END.match(text, end) is not None
