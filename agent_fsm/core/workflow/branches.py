"""A state's branches: their tasks, and where their results go in the data."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import NoneType
from typing import Any, Union, get_args, get_origin

from pydantic_core import to_json

from agent_fsm.core import events as ev
from agent_fsm.core.annotations import unalias
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import well_formed
from agent_fsm.core.workflow.data import Draft, read
from agent_fsm.core.workflow.parts import Branch, State

MAX_TASKS = 100_000


def task_texts(branch: Branch, given: object) -> list[str]:
    """A branch's tasks, from its `task` or what its function gave. An item that is not text goes as JSON."""
    items = [given]
    if branch.each:
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            raise InputError(f"each must give a list of tasks, not a {type(given).__name__}.")
        items = list(islice(given, MAX_TASKS + 1))
    if len(items) > MAX_TASKS:
        raise InputError(f"A branch can have at most {MAX_TASKS:,} tasks.")
    if any(item is None or (isinstance(item, str) and not item.strip()) for item in items):
        raise InputError("A branch's task can't be empty.")
    return [
        well_formed(item) if isinstance(item, str) else to_json(item).decode() for item in items
    ]


def field_faults(state: State, fields: Mapping[str, Any]) -> Iterator[str]:
    """What is wrong with the fields that a state's branches write to."""
    for branch in state.branches:
        if branch.into is None:
            continue
        if not (isinstance(branch.into, str) and branch.into in fields):
            yield f"has a branch with into={branch.into!r}, but the workflow's data has no such field"
            continue
        kind = fields[branch.into].annotation
        is_many = state.wait == "all" and branch.into in _gathering(state)
        if is_many and kind is not Any and _item_type(kind) is None:
            yield f"gathers several results in '{branch.into}', so that field must be a list"


def write_results(
    state: State,
    tasks: Sequence[ev.BranchTask],
    outputs: Mapping[int, Any],
    model: Any,
    data: dict[str, Any],
    turn_id: str,
) -> list[ev.Event]:
    """The change that puts the outputs, which are JSON by task, in their fields. It may raise an InputError."""
    by_field: dict[str, list[int]] = {each.into: [] for each in state.branches if each.into}
    if not by_field:
        return []
    for index, task in enumerate(tasks):
        if into := state.branches[task.branch].into:
            by_field[into].append(index)
    # A field that gets no result goes back to its default, or it would pass for this visit's.
    merged = {name: value for name, value in data.items() if name not in by_field}
    for name, indexes in by_field.items():
        item = _item_type(model.model_fields[name].annotation)
        found = [outputs[index] for index in indexes if index in outputs]
        if name in _gathering(state) and state.wait == "all":
            keeps_places = NoneType in _options(item)
            merged[name] = [outputs.get(index) for index in indexes] if keeps_places else found
        elif found:
            is_whole = item is None or (
                isinstance(found[0], list) and name not in _gathering(state)
            )
            merged[name] = found[0] if is_whole else found
    draft, typed = Draft(model, data), read(model, merged)
    for name in by_field:
        vars(draft.value)[name] = getattr(typed, name)
    return draft.changes(data, turn_id)


def _gathering(state: State) -> set[str | None]:
    """The fields that may be given more than one result."""
    counts = Counter(branch.into for branch in state.branches)
    return {each.into for each in state.branches if each.each or counts[each.into] > 1}


def _item_type(kind: Any) -> Any:
    """The type of a list's items, or None if `kind` is no list."""
    for option in _options(kind):
        origin = get_origin(option) or option
        is_collection = isinstance(origin, type) and issubclass(origin, Collection)
        if is_collection and not issubclass(origin, str | bytes | Mapping):
            return next(iter(get_args(option)), Any)
    return None


def _options(kind: Any) -> tuple[Any, ...]:
    kind = unalias(kind)
    return tuple(map(unalias, get_args(kind))) if get_origin(kind) is Union else (kind,)
