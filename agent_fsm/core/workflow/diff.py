"""The patch that turns one JSON form of the data into another.

JSON does not show whether a list stands for a set, or whether an item was edited or replaced by a similar one. So
the walk carries two guides beside the JSON: `now`, the Python object that the new JSON was dumped from, and `was`,
a snapshot of the objects that the old JSON was loaded into. Where a guide is missing (None), as it is under a custom
serializer, the values alone decide.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any

from pydantic_core import to_json

from agent_fsm.core.patches import Change, Patch, Path, same

type Snapshot = tuple[Any, Any]
"""An object, and the snapshots of the containers that it holds."""
type _Gap = tuple[int, int, int, int]
"""A run of the old sequence (start, stop), and the run of the new one (start, stop) that takes its place."""

_SCALARS = frozenset([str, int, float, bool, type(None)])
_LONG_TEXT = 100
"""A shorter string is stored whole, which is easier to read."""


def snapshot(value: Any) -> Snapshot:
    """Note which object is where, before a caller changes them."""
    parts = _parts(value)
    if type(parts) is list:
        if _SCALARS.issuperset(map(type, parts)):
            return value, ()
        return value, [None if type(part) in _SCALARS else snapshot(part) for part in parts]
    fields = {}
    for name, part in parts.items():
        if type(part) not in _SCALARS:
            fields[name] = snapshot(part)
    return value, fields


def diff(old: dict[str, Any], new: dict[str, Any], was: Snapshot | None, now: Any) -> Patch:
    """Every list index in the patch is an index in `old`, which is what `rebase` relies on."""
    return tuple(_dict(old, new, was, now, ()))


def _parts(value: Any) -> Any:
    """What an object holds: a dict of its fields, or a list of its items in the order of their JSON."""
    kind = type(value)
    if kind is list:
        return value
    if hasattr(kind, "__pydantic_root_model__"):  # Much faster than isinstance(value, BaseModel).
        if kind.__pydantic_root_model__:
            return _parts(value.root)
        extra = value.__pydantic_extra__
        return value.__dict__ | extra if extra else value.__dict__
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    return {name: getattr(value, name, None) for name in getattr(kind, "__dataclass_fields__", ())}


def _by_index(node: Any, parts: Any) -> list[Any]:
    return parts if isinstance(parts, list) and len(parts) == len(node) else [None] * len(node)


def _by_key(node: dict[str, Any], parts: Any) -> dict[str, Any]:
    return (
        parts if isinstance(parts, dict) else dict(zip(node, _by_index(node, parts), strict=True))
    )


def _value(old: Any, new: Any, was: Snapshot | None, now: Any, path: Path) -> list[Change]:
    """The changes between two values whose JSON differs. There are none if only the order of a set does."""
    if isinstance(old, dict) and isinstance(new, dict):
        return _dict(old, new, was, now, path)
    if isinstance(old, list) and isinstance(new, list):
        if isinstance(getattr(now, "root", now), (set, frozenset)):
            return list(_set(old, new, now, path))
        return list(_list(old, new, was, now, path))
    if (
        isinstance(old, str)
        and isinstance(new, str)
        and len(old) >= _LONG_TEXT
        and new.startswith(old)
    ):
        return [("append", path, new[len(old) :])]
    return [("set", path, new)]


def _replacement(new: Any, edits: list[Change], path: Path) -> list[Change]:
    """The shorter way to say that a container was replaced, given the edits that would make the old into the new."""
    whole: list[Change] = [("set", path, new)]
    renewed: list[Change] = [("renew", path, None), *edits]
    return min(whole, renewed, key=lambda changes: len(to_json(changes)))


def _dict(
    old: dict[str, Any], new: dict[str, Any], was: Snapshot | None, now: Any, path: Path
) -> list[Change]:
    were = _by_key(old, was[1] if was else ())
    are = _by_key(new, _parts(now))
    changes: list[Change] = []
    for key, value in old.items():
        if key not in new:
            changes.append(("delete", (*path, key), None))
        elif not same(value, new[key]):
            changes += _value(value, new[key], were.get(key), are.get(key), (*path, key))
    # A new dict that only adds keys or reorders them, such as `{**old, key: value}`, is still the same thing.
    replaced = bool(changes) and was is not None and was[0] is not now
    if list(old) != list(new):
        added = [key for key in new if key not in old]
        changes += [("set", (*path, key), new[key]) for key in added]
        changes += _order([key for key in old if key in new] + added, list(new), path)
    return _replacement(new, changes, path) if replaced and path else changes


def _order(old: list[str], new: list[str], path: Path) -> list[Change]:
    moves: dict[str, str | None] = {}
    for _, _, start, stop in _gaps(old, new):
        moves |= dict.fromkeys(new[start:stop], new[stop] if stop < len(new) else None)
    return [("order", path, moves)] if moves else []


def _set(old: list[Any], new: list[Any], now: Any, path: Path) -> Iterator[Change]:
    places = {to_json(member): index for index, member in enumerate(old)}
    kept = {places.get(text) for text in map(to_json, new)}
    # A member may hold a set of its own, and so be stored in another order.
    unmatched: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, member in enumerate(old):
        if index not in kept and isinstance(member, (dict, list)):
            unmatched[_unordered(member)].append(index)
    added = []
    for member, guide in zip(new, _by_index(new, _parts(now)), strict=True):
        if to_json(member) not in places:
            # Bounded, because tuples can be alike too.
            alike = unmatched.get(_unordered(member), [])[:8]
            equal = [index for index in alike if not _value(old[index], member, None, guide, path)]
            if equal:
                kept.add(equal[0])
            else:
                added.append(member)
    removed = [[index, 1, []] for index in range(len(old)) if index not in kept]
    if removed:
        yield "splice", path, removed
    if added:
        yield "add", path, added


def _unordered(node: Any) -> bytes:
    """Text that is the same for JSON that differs only in order."""
    if isinstance(node, (dict, list)):
        parts = node.values() if isinstance(node, dict) else node
        return b"[%s]" % b",".join(sorted(map(_unordered, parts)))
    return to_json(node)


def _list(
    old: list[Any], new: list[Any], was: Snapshot | None, now: Any, path: Path
) -> Iterator[Change]:
    were = _by_index(old, was[1] if was else ())
    are = _by_index(new, _parts(now))
    old_texts, new_texts = list(map(to_json, old)), list(map(to_json, new))
    if len(old) == len(new):
        differing = list(compress(count(), map(ne, old_texts, new_texts, strict=False)))
        if all((item := were[i]) and item[0] is are[i] for i in differing):
            # Edited where they stand.
            for i in differing:
                yield from _value(old[i], new[i], were[i], are[i], (*path, i))
            return
    # An object that is in both lists is known by its identity. Any other item is known by its value.
    stayed = {id(item[0]) for item in were if item} & set(map(id, are))
    old_keys = [
        id(item[0]) if item and id(item[0]) in stayed else old_texts[i]
        for i, item in enumerate(were)
    ]
    new_keys = [id(item) if id(item) in stayed else new_texts[j] for j, item in enumerate(are)]
    # A run that keeps its length is changed item by item. Any other is spliced.
    runs = [gap for gap in _fewest_gaps(old_keys, new_keys) if gap[1] - gap[0] != gap[3] - gap[2]]
    present = set(new_keys)
    for i, j in _pairs(runs, len(old)):
        if old_texts[i] == new_texts[j]:
            continue
        edits = _value(old[i], new[j], were[i], are[j], (*path, i))
        # Without a snapshot, the only sign of a replacement is that the old item has gone elsewhere.
        replaced = old_keys[i] != new_keys[j] and (were[i] is not None or old_keys[i] in present)
        if edits and replaced and isinstance(old[i], (dict, list)):
            edits = _replacement(new[j], edits, (*path, i))
        yield from edits
    splices = [
        [start, stop - start, new[first:last]]
        for start, stop, first, last in runs
        if start < len(old)
    ]
    if splices:
        yield "splice", path, splices
    if runs and runs[-1][0] == len(old):
        yield "extend", path, new[runs[-1][2] :]


def _pairs(gaps: list[_Gap], length: int) -> Iterator[tuple[int, int]]:
    """The old and the new index of each item outside the gaps."""
    i = j = 0
    for start, stop, _, new_stop in [*gaps, (length, 0, 0, 0)]:
        yield from enumerate(range(j, j + start - i), i)
        i, j = stop, new_stop


def _fewest_gaps(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[_Gap]:
    """Read a change as items that shifted, or as items that were overwritten where they stand: whichever is less."""
    shifted = list(_gaps(old, new))
    if not shifted:
        return []
    cost = sum(stop - start + new_stop - new_start for start, stop, new_start, new_stop in shifted)
    common = min(len(old), len(new))
    overwritten = [(i, i + 1, i, i + 1) for i in range(common) if old[i] != new[i]]
    if len(overwritten) + abs(len(old) - len(new)) < cost:
        return [*overwritten, (common, len(old), common, len(new))]
    return shifted


def _gaps(
    old: Sequence[Hashable],
    new: Sequence[Hashable],
    within: _Gap | None = None,
    widths: Sequence[int] = (32, 4, 1),
) -> Iterator[_Gap]:
    """Where two sequences differ, in linear time.

    After a difference, skip to the nearest place where 32 items in a row agree, so that repeated values don't give
    a false match. Then look for shorter matches in what was skipped.
    """
    i, old_stop, j, new_stop = within or (0, len(old), 0, len(new))
    while True:
        while i < old_stop and j < new_stop and old[i] == new[j]:
            i, j = i + 1, j + 1
        while i < old_stop and j < new_stop and old[old_stop - 1] == new[new_stop - 1]:
            old_stop, new_stop = old_stop - 1, new_stop - 1
        if i == old_stop and j == new_stop:
            return
        if not widths or i == old_stop or j == new_stop:
            yield i, old_stop, j, new_stop
            return
        next_i, next_j = _next_match(old, new, (i, old_stop, j, new_stop), widths[0])
        yield from _gaps(old, new, (i, next_i, j, next_j), widths[1:])
        i, j = next_i, next_j


def _next_match(
    old: Sequence[Hashable], new: Sequence[Hashable], within: _Gap, width: int
) -> tuple[int, int]:
    """The nearest indexes at which `width` items agree, or else the ends."""
    old_start, old_stop, new_start, new_stop = within
    in_old: dict[Hashable, int] = {}
    in_new: dict[Hashable, int] = {}
    for distance in range(max(old_stop - old_start, new_stop - new_start) - width + 1):
        i, j = old_start + distance, new_start + distance
        if i + width <= old_stop:
            run = tuple(old[i : i + width])
            if run in in_new:
                return i, in_new[run]
            in_old.setdefault(run, i)
        if j + width <= new_stop:
            run = tuple(new[j : j + width])
            if run in in_old:
                return in_old[run], j
            in_new.setdefault(run, j)
    return old_stop, new_stop
