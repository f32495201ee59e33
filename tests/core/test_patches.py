from copy import deepcopy

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_fsm.core.patches import apply, diff

keys = st.sampled_from("abc")
values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(keys, values), st.dictionaries(keys, values))
def test_a_diff_turns_the_old_into_the_new(old, new):
    data = deepcopy(old)
    apply(data, tuple(diff(old, new)))
    assert data == new


def test_a_patch_holds_only_what_changed():
    old = {"rows": list(range(1000)), "seen": {str(n): n for n in range(1000)}}
    new = {"rows": [*old["rows"], 7], "seen": {**old["seen"], "x": 1}}
    assert list(diff(old, new)) == [("extend", ("rows",), [7]), ("set", ("seen", "x"), 1)]
