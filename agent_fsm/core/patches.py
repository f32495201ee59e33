"""Changes to JSON data, so that the journal grows with what changed and not with what there is.

Appends are their own operation, which JSON Patch libraries don't produce: it lets two concurrent
tools add to one list without either losing its item.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Literal, TypeAlias

Change: TypeAlias = tuple[Literal["set", "extend", "delete"], tuple[str, ...], Any]
Patch: TypeAlias = tuple[Change, ...]


def diff(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """The changes that turn one JSON object into another."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key not in new:
                yield "delete", (*path, key), None
        for key, value in new.items():
            if key not in old:
                yield "set", (*path, key), value
            else:
                yield from diff(old[key], value, (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(new) > len(old) and new[: len(old)] == old:
        yield "extend", path, new[len(old) :]
    elif old != new or type(old) is not type(new):
        yield "set", path, new


def apply(data: dict[str, Any], patch: Patch) -> None:
    """Change data in place. A change inside something that a concurrent change has removed is dropped."""
    for operation, (*parents, key), value in patch:
        node: Any = data
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
        if not isinstance(node, dict):
            continue
        if operation == "set":
            node[key] = deepcopy(value)
        elif operation == "delete":
            node.pop(key, None)
        elif isinstance(node.get(key), list):
            node[key] += deepcopy(value)
