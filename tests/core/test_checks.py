from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from agent_fsm import Agent, ChartError, State, Transition, Workflow, never_after, only_after, tool
from tests.support import agent_for


class Data(BaseModel):
    ok: bool = False


class Required(BaseModel):
    name: str


async def async_guard(data): ...


def refund(): ...


A, B, END = State("A", instructions="a"), State("B", instructions="b"), State("End", final=True)
DONE = Transition("done", "A", "End")


@pytest.mark.parametrize(
    ("states", "transitions", "options", "cause"),
    [
        ([], [], {}, "at least one State"),
        (["A"], [], {}, "at least one State"),
        ([A, END], [Transition("done", "A", "Edn")], {}, "unknown state 'Edn'. Did you mean 'End'"),
        ([A, END], [Transition("done", "a", "End")], {}, "Did you mean 'A'"),
        ([A, A, END], [DONE], {}, "'A' is defined more than once"),
        ([A, B, END], [DONE, Transition("done", "B", "End")], {}, "'B' is unreachable"),
        ([A, B], [Transition("go", "A", "B")], {}, "'B' is a dead end"),
        ([A, B], [Transition("go", "A", "B"), Transition("stay", "B", "B")], {}, "'B' is a dead end"),
        ([A, END], [DONE, Transition("back", "End", "A")], {}, "'End' is final"),
        ([END], [], {}, "can't be final"),
        ([A, END], [DONE, Transition("done", "A", "A", guard=bool)], {}, "'done' from 'A' to 'A' is shadowed"),
        ([A, END], [Transition(t, "A", "End", by="auto") for t in "xy"], {}, "'y' .* shadowed: 'x'"),
        (
            [A, END],
            [Transition("late", "A", "End", after=9), Transition("soon", "A", "A", after=5)],
            {},
            "'late' .* shadowed",
        ),
        ([State("A"), END], [DONE, Transition("x", "A", "End", by="auto")], {}, "'done' .* shadowed: 'x'"),
        ([State("A", run=print), END], [DONE], {}, "in place of a model"),
        ([A, END], [Transition("done", "A", "End", guard=async_guard)], {}, "plain function"),
        ([A, END], [Transition("done", "A", "End", guard="os.system")], {}, "plain function"),
        ([A, END], [Transition("done", "A", "End", by="tool")], {}, "by='tool'"),
        ([A, END], [Transition("all done", "A", "End")], {}, "offered to the model as a tool"),
        ([A, END], [Transition("done", "A", "End", after=-1)], {}, "positive"),
        ([A, END], [Transition("done", "A", "End", payload=Required)], {"data": Data}, "payload field 'name'"),
        ([A, END], [DONE], {"data": Required}, "'name' needs a default"),
        ([A, END], [DONE], {"data": Data()}, "model class"),
        ([State("A", run=print, tools=[print]), END], [DONE], {}, "in place of a model"),
        ([State("A", run=tool(print, needs_approval=True))], [], {}, "can't ask for approval"),
        ([State("A", run="x")], [], {}, "function of one argument"),
        ([State("A", on_exit=refund)], [], {}, "function of one argument"),
        ([State("A", tools=refund)], [], {}, "list as its tools"),
        ([State("A", agent="x")], [], {}, "needs an Agent"),
        ([A, END], [Transition("done", A, "End")], {}, "name of a state"),
        ([A, END], [Transition("done", [], "End")], {}, "name of a state"),
        ([A, END], [Transition("done", "A", ["End"])], {}, "one name as its target"),
        ([A, END], [DONE], {"rules": only_after("done", "A")}, "are lists"),
        ([A, END], [DONE], {"renamed": {"Old": "Edn"}}, "Did you mean 'End'"),
        ([A, END], [DONE], {"rules": [only_after("dnoe", "A")]}, "Did you mean 'done'"),
        ([A, END], [DONE], {"rules": [only_after("done", "Z")]}, "unknown state 'Z'"),
    ],
)
def test_a_bad_chart_is_refused_at_construction_by_cause(states, transitions, options, cause):
    with pytest.raises(ChartError, match=cause):
        Workflow(states, transitions, **options)


def test_good_charts_pass():
    guarded = [Transition("done", "A", "A", guard=bool), DONE, Transition("done", "A", "End", by="app")]
    assert len(Workflow([A, END], guarded).chart.edges) == 3
    assert Workflow([A]).chart.initial == "A"
    assert Workflow([A, END], [Transition("state", "*", "End")]).chart.fire("A", "state") == "End"


def test_a_broken_rule_prints_the_path():
    states = [A, B, State("Verified"), State("Refunding", tools=[refund], final=True)]
    moves = [
        Transition("verify", "A", "Verified"),
        Transition("go", "Verified", "Refunding"),
        Transition("beg", "A", "B"),
    ]
    rules = [only_after(refund, "Verified")]
    Workflow(states, [*moves, Transition("back", "B", "A")], rules=rules)
    with pytest.raises(ChartError, match=r"'refund' only after 'Verified' .* A --beg--> B --pity--> Refunding"):
        Workflow(states, [*moves, Transition("pity", "B", "Refunding", guard=lambda data: False)], rules=rules)


def test_a_rule_covers_the_tools_of_an_agent_that_is_handed_to():
    states = [State("A", agent=agent_for(tools=[refund])), State("Verified", tools=[refund], final=True)]
    with pytest.raises(ChartError, match="is broken"):
        Workflow(states, [Transition("verify", "A", "Verified")], rules=[only_after(refund, "Verified")])


def test_a_rule_covers_actions_and_the_tools_of_agents_that_are_used_as_tools():
    moves, rules = [Transition("verify", "A", "Verified")], [only_after(refund, "Verified")]
    workflow = Workflow([A, State("Verified", tools=[refund], final=True)], moves, rules=rules)
    with pytest.raises(ChartError, match="is broken"):
        agent_for(tools=[agent_for(tools=[refund]).as_tool("clerk", "Refunds.")], workflow=workflow)
    with pytest.raises(ChartError, match="is broken"):
        Workflow(
            [State("A", on_enter=print), State("Verified", final=True)], moves, rules=[only_after(print, "Verified")]
        )


def test_a_trigger_cannot_share_a_tools_name():
    with pytest.raises(ChartError, match="both a tool and a trigger"):
        Agent("local", tools=[refund], workflow=Workflow([A, END], [Transition("refund", "A", "End")]))


@st.composite
def charts(draw):
    size = draw(st.integers(2, 6))
    state = st.integers(0, size - 1)
    tree = [(draw(st.integers(0, n - 1)), n) for n in range(1, size)]
    return (
        size,
        tree + draw(st.lists(st.tuples(state, state), max_size=5)),
        draw(st.sets(state, min_size=1)),
        draw(state),
    )


@settings(derandomize=True, max_examples=400, deadline=None)
@given(charts(), st.sampled_from([only_after, never_after]))
def test_the_prover_agrees_with_trying_every_path(chart, rule):
    size, edges, with_tool, gate = chart

    def breaks(path):
        if path[-1] in with_tool and (gate in path) == (rule is never_after):
            return True
        return any(breaks([*path, to]) for source, to in edges if source == path[-1] and path.count(to) < 2)

    states = [State(f"s{n}", tools=[refund] if n in with_tool else []) for n in range(size)]
    moves = [Transition(f"t{n}", f"s{source}", f"s{to}") for n, (source, to) in enumerate(edges)]
    try:
        Workflow([*states, END], [*moves, Transition("done", "*", "End")], rules=[rule(refund, f"s{gate}")])
    except ChartError as error:
        path = [int(word[1:].strip(",")) for word in str(error).split("path: ")[1].split(" where")[0].split()[::2]]
        assert path[0] == 0 and set(pairwise(path)) <= set(edges)
        assert path[-1] in with_tool and (gate in path) == (rule is never_after)
    else:
        assert not breaks([0])


def test_a_thousand_states_can_be_checked_and_proved():
    states = [*(State(f"s{n}", tools=[refund] if n > 500 else []) for n in range(999)), State("s999", final=True)]
    moves = [Transition(f"t{n}", f"s{n}", f"s{n + 1}") for n in range(999)]
    agent_for(workflow=Workflow(states, moves, rules=[only_after(refund, "s500")]))
    with pytest.raises(ChartError, match="s0 --skip--> s700"):
        Workflow(states, [*moves, Transition("skip", "s0", "s700")], rules=[only_after(refund, "s500")])
