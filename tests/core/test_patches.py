from contextlib import suppress
from copy import deepcopy
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from agent_fsm.core.events import DataChanged
from agent_fsm.core.patches import Operation, apply
from agent_fsm.core.workflow.diff import diff
from agent_fsm.stores.codec import decode, encode

quick = settings(derandomize=True, max_examples=150, deadline=None)
keys = st.sampled_from("ab0")
values = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 0.0, -0.0, "a", "x" * 100, "x" * 101]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner),
    max_leaves=8,
)
objects = st.dictionaries(keys, values)


def assert_round_trip(old, new):
    text, patch = to_json(old), diff(old, new, None, None)
    (stored,) = decode([encode(DataChanged(patch))], "The test")
    assert repr(stored.patch) == repr(patch)
    assert to_json(apply(old, stored.patch)) == to_json(new)
    assert to_json(old) == text


@quick
@given(objects, objects)
def test_a_stored_diff_turns_the_old_into_the_new(old, new):
    assert_round_trip(old, new)


@quick
@given(st.lists(st.lists(st.integers(0, 3), max_size=40), min_size=3, max_size=3), st.data())
def test_long_lists_and_dicts_can_be_rearranged(runs, data):
    old, new = ([n for run in data.draw(st.lists(st.sampled_from(runs), max_size=5)) for n in run] for _ in "12")
    assert_round_trip({"a": old}, {"a": new})
    names = [str(n) for n in range(len(runs[0]))]
    assert_round_trip(dict.fromkeys(names), dict.fromkeys(data.draw(st.permutations(names))))


def test_what_a_patch_does_not_touch_is_shared():
    old = {"rows": [{"n": 0}, {"n": 1}], "other": [1]}
    new = apply(old, (("set", ("rows", 0, "n"), 5),))
    assert new == deepcopy(new) == {"rows": [{"n": 5}, {"n": 1}], "other": [1]}
    assert new["other"] is old["other"] and new["rows"][1] is old["rows"][1]


def test_a_value_in_a_patch_is_not_changed_by_a_later_operation():
    patch = (("set", ("a",), [1]), ("extend", ("a",), [2]))
    assert apply({}, patch) == apply({}, patch) == {"a": [1, 2]}


def apply_format_1(data, patch):
    for operation, (*parents, key), value in patch:
        node = data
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
    return data


def patches(operations, steps, shortest, contents):
    paths = st.lists(steps, min_size=shortest, max_size=3).map(tuple)
    return st.lists(st.tuples(st.sampled_from(operations), paths, contents), max_size=5).map(tuple)


@quick
@given(objects, patches(["set", "extend", "delete"], keys, 1, st.lists(values, max_size=2) | objects))
def test_format_1_patches_fold_as_they_did(data, patch):
    assert to_json(apply(data, patch)) == to_json(apply_format_1(deepcopy(data), patch))


@quick
@given(patches(get_args(Operation), keys | st.integers(-1, 2), 0, values))
def test_a_malformed_patch_is_dropped_or_raises_a_plain_error(patch):
    data = {"a": [{"a": "x"}, [1]], "b": {"a": [], "b": "x"}}
    text = to_json(data)
    with suppress(LookupError, ValueError, TypeError):
        apply(data, patch)
    assert to_json(data) == text


@pytest.mark.parametrize("runs", [[[0, 10**18, []]], [[-1, 1, []]], [[1, 1, []], [0, 1, []]]])
def test_a_splice_must_fit_its_list(runs):
    with pytest.raises(ValueError, match="does not fit"):
        apply({"a": [1, 2]}, (("splice", ("a",), runs),))
