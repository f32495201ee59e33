"""Carry one call's patch over to data that other calls have changed since it began.

`base` is the data that the patch was made for, and `current` is what `patches.apply` has made of it since. Each
change is followed down its path in both. It is refused if what it changes is no longer as the call saw it, or if
anything on the way was removed or replaced.
"""

from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from pydantic_core import to_json

from agent_fsm.core.errors import InputError
from agent_fsm.core.patches import Change, Patch, Path, item_ids, origin, same


def rebase(patch: Patch, base: dict[str, Any], current: dict[str, Any]) -> Patch:
    """The same changes, with list indexes that fit `current`. It raises an InputError if one conflicts."""
    root = _Dict(base, current, (), ())
    return tuple(root.rebase(change) for change in patch)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _conflict(path: Path) -> InputError:
    what = f"'{dotted(path)}' in the workflow's data" if path else "the workflow's data"
    return InputError(
        f"Another call changed {what} while this one ran, so none of this call's changes to the data were saved."
    )


class _Container:
    """One dict or list, as it was and as it is. `path` leads to it in the base, and `new_path` in the current data."""

    def __init__(self, base: Any, current: Any, path: Path, new_path: Path) -> None:
        self.base, self.current = base, current
        self.path, self.new_path = path, new_path
        self._children: dict[str | int, _Container] = {}

    def find(self, key: Any) -> Any:
        """The key or index that one of the base's entries has now."""
        raise NotImplementedError

    def rebase_own(self, operation: str, value: Any) -> Any:
        """The value for an operation on this container as a whole."""
        raise NotImplementedError

    def rebase(self, change: Change) -> Change:
        operation, path, value = change
        rest = path[len(self.path) :]
        if not rest:
            return operation, self.new_path, self.rebase_own(operation, value)
        if len(rest) == 1 and operation in ("set", "delete", "append", "renew"):
            return operation, (*self.new_path, self.find_unchanged(rest[0])), value
        return self._child(rest[0]).rebase(change)

    def find_unchanged(self, key: Any) -> Any:
        new_key = self.find(key)
        if not same(self.base[key], self.current[new_key]):
            raise _conflict((*self.path, key))
        return new_key

    def _child(self, key: str | int) -> _Container:
        if key not in self._children:
            new_key = self.find(key)
            base, current = self.base[key], self.current[new_key]
            # An exact copy of the base is as good as the base. A default that another call stored first is one.
            if origin(current) is not origin(base) and not same(origin(current), base):
                raise _conflict((*self.path, key))
            kind = _Dict if isinstance(base, dict) else _List
            self._children[key] = kind(base, current, (*self.path, key), (*self.new_path, new_key))
        return self._children[key]


class _Dict(_Container):
    def find(self, key: str) -> str:
        if (key in self.base) != (key in self.current):
            raise _conflict((*self.path, key))
        return key

    def find_unchanged(self, key: str) -> Any:
        return super().find_unchanged(key) if key in self.base else self.find(key)

    def rebase_own(self, operation: str, moves: dict[str, str | None]) -> Any:
        old_order = [key for key in self.base if key in self.current]
        if old_order != [key for key in self.current if key in self.base]:
            raise _conflict(self.path)
        for key in [*moves, *moves.values()]:
            if key is not None:
                self.find(key)
        return moves


class _List(_Container):
    """Numbers and strings have no identity, so a shift among them is only a guess.

    It may be wrong if the value is repeated, or if the list both lost and gained items: [1, 2] to
    [2, 3] may be two writes in place. An overwrite never merges with such a guess.
    """

    def __init__(self, base: Any, current: Any, path: Path, new_path: Path) -> None:
        super().__init__(base, current, path, new_path)
        ids = item_ids(base) if origin(current) is origin(base) else range(len(base))
        places = {id: index for index, id in enumerate(item_ids(current))}
        self._places = {index: places[id] for index, id in enumerate(ids) if id in places}
        self._scalars = {
            index: to_json(item)
            for index, item in enumerate(base)
            if not isinstance(item, (dict, list))
        }
        counts = Counter(self._scalars.values())
        self._repeated = {index for index, text in self._scalars.items() if counts[text] > 1}
        # How many items the patch that is being carried over has removed and added so far.
        self._removed = 0
        self._added = 0
        self._guessed: Container[int] = ()
        """The items that other calls' changes may have put somewhere else than `_places` says."""
        if len(self._places) < min(len(base), len(current)):
            self._guessed = self._scalars
        elif any(self._places.get(index) != index for index in range(len(base))):
            self._guessed = self._repeated

    def find(self, index: int) -> int:
        if index not in self._places:
            raise _conflict((*self.path, index))
        return self._places[index]

    def find_unchanged(self, index: int) -> Any:
        if index in self._guessed:
            raise _conflict((*self.path, index))
        return super().find_unchanged(index)

    def rebase_own(self, operation: str, value: list[Any]) -> Any:
        if operation == "add":
            if {*map(to_json, self.current)} & {*map(to_json, value)}:
                raise _conflict(self.path)
            return value
        if operation == "extend":
            self._added += len(value)
        else:
            self._removed += sum(count for _, count, _ in value)
            self._added += sum(len(items) for _, _, items in value)
            self._check_not_overwritten(self._repeated)
            value = [[self._start(start, count), count, items] for start, count, items in value]
        if self._removed and self._added:
            self._check_not_overwritten(self._scalars)
        return value

    def _check_not_overwritten(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            if index in self._places:
                super().find_unchanged(index)

    def _start(self, start: int, count: int) -> int:
        """Where a run to be spliced now begins."""
        if count:
            find = super().find_unchanged
            places = [find(index) for index in range(start, start + count)]
            if places[-1] - places[0] != count - 1:
                raise _conflict(self.path)
            return int(places[0])
        if start == 0:
            return 0
        return self._places[start - 1] + 1 if start - 1 in self._places else self.find(start)
