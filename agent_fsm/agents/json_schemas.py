"""JSON Schemas in the forms that providers accept. One that they refuse fails the whole request."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from pydantic_core import to_json

type Node = dict[str, Any]

BRANCHES = ("anyOf", "oneOf", "allOf")
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_NESTED = {*BRANCHES, "items", "prefixItems", "additionalProperties", "propertyNames", "contains"}
_NESTED |= {"not", "if", "then", "else", "unevaluatedProperties", "unevaluatedItems"}
# A discriminator points into the definitions, and says nothing that its branches don't.
_DROPPED = {"$defs", "definitions", "$schema", "$id", "$ref", "discriminator"}
_MAX_GROWTH = 50_000
"""Characters that inlining may add. Definitions that use each other twice grow exponentially."""


def resolve(root: Mapping[str, Any], reference: str) -> Node:
    """What a reference points to. One that leads nowhere in this schema allows any value."""
    document, _, pointer = reference.partition("#")
    node: Any = root
    try:
        for part in pointer.split("/")[1:]:
            key = unquote(part).replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except LookupError, TypeError, ValueError:
        return {}
    is_local = not document and pointer[:1] in ("", "/")
    return dict(node) if is_local and isinstance(node, Mapping) else {}


def options(node: Any, root: Mapping[str, Any], seen: tuple[str, ...] = ()) -> list[Node]:
    """The alternatives that a schema allows, with its references followed and its unions opened."""
    if not isinstance(node, Mapping):
        return [{}]
    if isinstance(reference := node.get("$ref"), str):
        if reference in seen:
            return []
        return options(resolve(root, reference), root, (*seen, reference))
    branches = [each for key in BRANCHES for each in node.get(key) or ()]
    if branches and "type" not in node:
        return [option for each in branches for option in options(each, root, seen)]
    return [dict(node)]


def types_of(node: Mapping[str, Any]) -> list[Any]:
    kind = node.get("type") or []
    return kind if isinstance(kind, list) else [kind]


def _map_children(node: Mapping[str, Any], change: Callable[[Any], Any]) -> Node:
    """A copy with each subschema changed. Defaults and examples are data, whatever their keys."""
    result = dict(node)
    for key, child in node.items():
        if key in _NAMED and isinstance(child, Mapping):
            result[key] = {name: change(each) for name, each in child.items()}
        elif key in _NESTED and isinstance(child, list):
            result[key] = [change(each) for each in child]
        elif key in _NESTED and isinstance(child, Mapping):
            result[key] = change(child)
    return result


def normalise(schema: Mapping[str, Any]) -> Node:
    """Inline the references that are not recursive, and give every array its `items`."""
    try:
        return _Inliner(schema, len(to_json(schema)) + _MAX_GROWTH).run()
    except OverflowError, RecursionError:
        return _Inliner(schema, None).run()


class _Inliner:
    def __init__(self, root: Mapping[str, Any], chars: int | None) -> None:
        self._root = root
        self._chars_left = chars
        """None if nothing is to be inlined."""
        self._open: list[str] = []
        self._kept: dict[str, str] = {}
        """The name in `$defs` of each reference that stays."""

    def run(self) -> Node:
        result = self._visit(self._root)
        definitions: Node = {}
        while len(definitions) < len(self._kept):
            reference, name = list(self._kept.items())[len(definitions)]
            definitions[name] = self._visit(resolve(self._root, reference))
        if reference := result.pop("$ref", ""):
            result = resolve({"$defs": definitions}, reference) | result
        return result | {"$defs": definitions} if definitions else result

    def _visit(self, node: Any) -> Node:
        if not isinstance(node, Mapping):
            return {"not": {}} if node is False else {}
        result = _map_children({k: v for k, v in node.items() if k not in _DROPPED}, self._visit)
        for key, kind in (("required", list), ("properties", dict), ("description", str)):
            if not isinstance(result.get(key, kind()), kind):
                del result[key]
        if isinstance(reference := node.get("$ref"), str):
            result = _merge(self._follow(reference), result)
        if len(result.get("allOf") or ()) == 1:
            result = _merge(result.pop("allOf")[0], result)
        return _with_items(result) if "array" in types_of(result) else result

    def _follow(self, reference: str) -> Node:
        target = resolve(self._root, reference)
        if reference in self._open or self._chars_left is None:
            self._keep(reference)
        elif reference not in self._kept:
            self._chars_left -= len(to_json(target))
            if self._chars_left < 0:
                raise OverflowError
            self._open.append(reference)
            target = self._visit(target)
            self._open.pop()
        return {"$ref": f"#/$defs/{self._kept[reference]}"} if reference in self._kept else target

    def _keep(self, reference: str) -> None:
        name = re.sub(r"\W", "_", reference.rpartition("/")[2])
        while name in self._kept.values():
            name += "_"
        self._kept.setdefault(reference, name)


def _merge(base: Node, more: Node) -> Node:
    merged = base | more
    for key, join in _JOINS.items():
        if key in base and key in more and base[key] != more[key]:
            merged[key] = join(base[key], more[key])
    return merged


_JOINS: dict[str, Callable[[Any, Any], Any]] = {
    "properties": lambda base, more: base | more,
    "required": lambda base, more: _distinct([*base, *more]),
    "description": lambda base, more: f"{more}\n{base}",
}


def _distinct(items: list[Any]) -> list[Any]:
    return [item for place, item in enumerate(items) if item not in items[:place]]


def _any_of(nodes: list[Node]) -> Node:
    nodes = _distinct(nodes)
    return {"anyOf": nodes} if len(nodes) > 1 else nodes[0] if nodes else {}


def _with_items(array: Node) -> Node:
    if isinstance(array.get("items"), list):  # How older drafts write a tuple
        array["prefixItems"] = array.pop("items")
    if not isinstance(array.get("items"), dict):
        places = array.get("prefixItems") or []
        is_closed = array.get("items") is False or array.get("maxItems") == len(places)
        if is_closed:
            array["maxItems"] = len(places)
        array["items"] = _any_of(places)
        if is_closed and len(_distinct(places)) <= 1:
            array.pop("prefixItems", None)
    return array


def as_parameters(schema: Mapping[str, Any]) -> Node:
    """A tool's schema: normalised, and a plain object at the root.

    No union is accepted there, so one is flattened to allow all that its branches do.
    The tool still checks its own arguments.
    """
    root = normalise(schema)
    flat = _flatten(root, root, ())
    refused = ("enum", "const", "not", "items")
    kept = {key: value for key, value in flat.items() if key not in refused}
    return kept | {"type": "object", "properties": flat.get("properties", {})}


def _flatten(node: Node, root: Node, seen: tuple[str, ...]) -> Node:
    if reference := node.get("$ref"):
        target = {} if reference in seen else resolve(root, reference)
        return _flatten(target, root, (*seen, reference))
    flat = {key: value for key, value in node.items() if key not in BRANCHES}
    for key in BRANCHES:
        branches = [_flatten(each, root, seen) for each in node.get(key) or ()]
        if branches and key != "allOf":
            branches = [_either(branches)]
        for branch in branches:
            shared = {name: value for name, value in branch.items() if name in _JOINS}
            flat = _merge(shared, flat)
    return flat


def _either(branches: list[Node]) -> Node:
    choices: dict[str, list[Node]] = {}
    for branch in branches:
        for name, child in branch.get("properties", {}).items():
            choices.setdefault(name, []).append(child)
    needs = _distinct([branch.get("required", []) for branch in branches])
    either: Node = {"properties": {name: _any_of(each) for name, each in choices.items()}}
    if always := [name for name in needs[0] if all(name in each for each in needs)]:
        either["required"] = always
    if len(needs) > 1:
        either["description"] = f"Give one of these sets of properties: {to_json(needs).decode()}"
    return either


# What OpenAI's guide to Structured Outputs lists under "Supported schemas".
_STRICT_KEYWORDS = {"type", "title", "description", "enum", "anyOf", "$ref", "$defs"}
_STRICT_KEYWORDS |= {"properties", "required", "additionalProperties", "pattern", "format"}
_STRICT_KEYWORDS |= {"items", "minItems", "maxItems", "multipleOf"}
_STRICT_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_STRICT_FORMATS = {None, "date-time", "time", "date", "duration"}
_STRICT_FORMATS |= {"email", "hostname", "ipv4", "ipv6", "uuid"}
_STRICT_LIMITS = Counter(properties=5000, enum=1000, chars=120_000)
_STRICT_DEPTH = 10
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def strict_form(root: Node) -> Node | None:
    """A normalised schema in the subset that servers enforce, or None if that would change its meaning.

    Every property must be required there, so null stands for one that is left out.
    """
    used = Counter(chars=len(to_json(root)))

    def visit(node: Node, depth: int) -> Node:
        depth += "properties" in node or "items" in node
        node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if (default := node.pop("default", None)) is not None:
            node = _merge({"description": f"Default: {to_json(default).decode()}"}, node)
        if "$ref" in node and len(node) > 1:  # Nothing may stand beside a reference.
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        if "object" in types_of(node):
            node = _closed(node, root)
        if depth > _STRICT_DEPTH or not _is_enforceable(node):
            raise ValueError
        used.update({key: len(node.get(key, ())) for key in ("properties", "enum")})
        return _map_children(node, lambda child: visit(child, depth))

    try:
        strict = visit(root, 0)
    except ValueError:
        return None
    return strict if used <= _STRICT_LIMITS else None


def _is_enforceable(node: Node) -> bool:
    values = node.get("enum", ())
    return (
        node.keys() <= _STRICT_KEYWORDS
        and bool(node.keys() & {"type", "anyOf", "$ref"})
        and node.get("format") in _STRICT_FORMATS
        and not _LOOKAROUND.search(node.get("pattern", ""))
        and (len(values) <= 250 or len(to_json(values)) <= 15_000)
    )


def _closed(node: Node, root: Node) -> Node:
    if "properties" not in node or node.get("additionalProperties", False) is not False:
        raise ValueError("Its keys are not known.")
    properties = dict(node["properties"])
    for name in properties.keys() - node.get("required", ()):
        child = properties[name]
        if not any("null" in types_of(option) for option in options(child, root)):
            notes = {key: child[key] for key in ("description", "default") if key in child}
            rest = {key: value for key, value in child.items() if key not in notes}
            branches = rest["anyOf"] if rest.keys() == {"anyOf"} else [rest]
            properties[name] = {"anyOf": [*branches, {"type": "null"}], **notes}
        elif child.get("default", ...) is not None:
            raise ValueError("Null is a value here, so it can't stand for the default.")
    return node | {
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
