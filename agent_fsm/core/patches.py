"""Changes to JSON data, so that the journal grows with what changed and not with what there is.

A patch is a sequence of (operation, path, value). A path holds dict keys (str) and list indexes (int).

    set      Put the value at the path.
    delete   Remove a dict's key.
    extend   Add items to the end of a list.
    add      The same, for a list that stands for a set.
    splice   Change runs of a list. The value is [[start, how many to remove, items to insert], ...], in rising
             order. Every start is an index in the list as it was before this operation.
    append   Add text to the end of a string.
    order    Move keys of a dict. The value is {key: the key that it goes before, or None for the end}.
    renew    Change nothing, but note that the dict or list is now another one. The changes inside it follow.

Data is never changed in place: `apply` copies the containers on the way to a change, and shares the rest. Each copy
remembers where it came from. That is how a merge tells an edited item from its replacement, and finds an item that
has shifted. It is kept only in memory, and it has no effect on equality or on the JSON.
"""

from collections import defaultdict
from typing import Any, Literal

from pydantic_core import to_json

Operation = Literal["set", "delete", "extend", "add", "splice", "append", "order", "renew"]
Path = tuple[str | int, ...]
Change = tuple[Operation, Path, Any]
Patch = tuple[Change, ...]


class _EditedDict(dict[str, Any]):
    __slots__ = ("origin",)
    origin: object


class _EditedList(list[Any]):
    __slots__ = ("ids", "next_id", "origin")
    origin: object
    ids: list[int]
    """The ids of the items as of the last splice. Items added since then count up from `next_id`."""
    next_id: int


def origin(node: Any) -> Any:
    """The first version of a dict or list. Every later edit of it has the same origin."""
    return getattr(node, "origin", node)


def item_ids(items: list[Any]) -> list[int]:
    """A number for each item, which it keeps in later edits of the list. They start as the indexes."""
    ids, next_id = (items.ids, items.next_id) if isinstance(items, _EditedList) else ([], 0)
    return [*ids, *range(next_id, next_id + len(items) - len(ids))]


def same(one: Any, other: Any) -> bool:
    """Whether two values have the same JSON. Unlike `==`, this minds key order and tells 1 from 1.0 and True."""
    if one is other:
        return True
    return bool(one == other) and (isinstance(one, str) or to_json(one) == to_json(other))


def apply(data: dict[str, Any], patch: Patch) -> dict[str, Any]:
    """The data after a patch. A change inside something that is gone, or is of another type, is dropped."""
    result = dict(data)
    copies: dict[int, Any] = {}
    for operation, path, value in patch:
        if operation in ("set", "delete", "append"):
            _change_entry(_writable(result, path[:-1], copies), operation, path[-1], value)
        else:
            _change_container(_writable(result, path, copies), operation, value)
    return result


def _has(node: Any, key: str | int) -> bool:
    if isinstance(node, list):
        return isinstance(key, int) and 0 <= key < len(node)
    return isinstance(node, dict) and key in node


def _writable(node: Any, path: Path, copies: dict[int, Any]) -> Any:
    """This patch's own copy of the container at a path, or None if there is no container."""
    for key in path:
        if not _has(node, key) or not isinstance(node[key], (dict, list)):
            return None
        if id(node[key]) not in copies:
            node[key] = _copy(node[key])
            copies[id(node[key])] = node[key]
        node = node[key]
    return node


def _copy(node: dict[str, Any] | list[Any]) -> _EditedDict | _EditedList:
    copy = _EditedDict(node) if isinstance(node, dict) else _EditedList(node)
    copy.origin = origin(node)
    if isinstance(copy, _EditedList):
        copy.ids, copy.next_id = (
            (node.ids, node.next_id) if isinstance(node, _EditedList) else ([], 0)
        )
    return copy


def _change_entry(parent: Any, operation: Operation, key: str | int, value: Any) -> None:
    in_dict = isinstance(parent, dict) and isinstance(key, str)
    if operation == "set" and (in_dict or _has(parent, key)):
        parent[key] = value
    elif operation == "delete" and in_dict:
        parent.pop(key, None)
    elif operation == "append" and _has(parent, key) and isinstance(parent[key], str):
        parent[key] += value


def _change_container(node: Any, operation: Operation, value: Any) -> None:
    if operation in ("extend", "add") and isinstance(node, list):
        node.extend(value)
    elif operation == "splice" and isinstance(node, _EditedList):
        _splice(node, value)
    elif operation == "order" and isinstance(node, dict):
        _order(node, dict(value))
    elif operation == "renew" and isinstance(node, (_EditedDict, _EditedList)):
        node.origin = object()


def _splice(node: _EditedList, runs: list[Any]) -> None:
    old_ids = item_ids(node)
    next_id = node.next_id + len(node) - len(node.ids)
    items: list[Any] = []
    ids: list[int] = []
    done = 0
    for start, count, inserted in runs:
        if not done <= start <= start + count <= len(node):
            raise ValueError(f"A splice of {count} at {start} does not fit its list.")
        items += [*node[done:start], *inserted]
        ids += [*old_ids[done:start], *range(next_id, next_id + len(inserted))]
        next_id += len(inserted)
        done = start + count
    node[:] = items + node[done:]
    node.ids, node.next_id = ids + old_ids[done:], next_id


def _order(node: dict[str, Any], moves: dict[str, str | None]) -> None:
    before: defaultdict[str | None, dict[str, Any]] = defaultdict(dict)
    for key, following in moves.items():
        before[following][key] = node.pop(key)
    for key in list(node):
        node.update(before.pop(key, {}))
        node[key] = node.pop(key)
    for rest in before.values():
        node.update(rest)
