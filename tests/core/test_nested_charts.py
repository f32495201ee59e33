"""Random nested charts: against another SCXML implementation, and the prover against brute force."""

import random
import re
from dataclasses import dataclass, field

import pytest
from statemachine.io import create_machine_class_from_definition

from agent_fsm import ChartError, History, State, Transition, Workflow, never_after, only_after, only_between, tool
from tests.support import assert_sound, journal, machine_for

TRIGGERS = ["a", "b", "c", "d"]


@dataclass
class Sketch:
    """A chart as plain data. `paths` has each state's parents and then itself, parents first."""

    paths: dict = field(default_factory=dict)
    finals: set = field(default_factory=set)
    moves: list = field(default_factory=list)

    def children(self, parent):
        return [name for name, path in self.paths.items() if path[-2:-1] == ((parent,) if parent else ())]

    def first(self, name):
        return self.first(self.children(name)[0]) if self.children(name) else name

    def states(self, settings, parent=None):
        return [
            State(name, states=self.states(settings, name), final=name in self.finals, **settings(name))
            for name in self.children(parent)
        ]


def sketch(chance, size, *, finals, history_from_inside):
    chart = Sketch()

    def grow(around):
        for number in range(chance.randint(2, 3)):
            name = f"s{len(chart.paths)}"
            chart.paths[name] = (*around, name)
            if len(around) < 3 and len(chart.paths) < size and chance.random() < 0.5:
                grow(chart.paths[name])
            elif finals and around and number == 1 and chance.random() < 0.4:
                chart.finals.add(name)

    grow(())
    names = list(chart.paths)
    for source in (name for name in names if name not in chart.finals):
        for trigger in chance.sample(TRIGGERS, chance.randint(1, 2)):
            target = chance.choice(names)
            may_resume = history_from_inside or target not in chart.paths[source]
            if chart.children(target) and may_resume and chance.random() < 0.7:
                target = History(target, deep=chance.random() < 0.5)
            guard = chance.choice([None, None, None, holds, fails])
            chart.moves.append(Transition(trigger, source, target, by="app", guard=guard))
        outside = [name for name in names if source not in chart.paths[name] and name not in chart.finals]
        if chart.finals.intersection(chart.children(source)):
            chart.moves.append(Transition("finished", source, chance.choice(outside), by="auto"))
    return chart


def holds(_=None):
    return True


def fails(_=None):
    return False


def reference(chart, log):
    def definition(name, is_first):
        children, on = chart.children(name), {}
        for move in (move for move in chart.moves if move.source == name):
            event = f"done.state.{name}" if move.by == "auto" else move.trigger
            target = move.target_name + {str: "", History: "_deep"}[type(move.target)]
            target = target.replace("_deep", "_shallow") if move.target == History(move.target_name) else target
            on[event] = [{"target": target, "cond": move.guard and (lambda guard=move.guard: guard())}]
        state = {
            "initial": is_first,
            "final": name in chart.finals,
            "enter": lambda: log.append(f"enter {name}"),
            "exit": lambda: log.append(f"exit {name}"),
            "on": on,
        }
        if children:
            state["states"] = {child: definition(child, child == children[0]) for child in children}
            default = [{"target": children[0]}]
            state["history"] = {
                f"{name}_{kind}": {"type": kind, "transitions": default} for kind in ("shallow", "deep")
            }
        return state

    states = {name: definition(name, name == "s0") for name in chart.children(None)}
    unchecked = dict.fromkeys(["validate_disconnected_states", "validate_trap_states", "validate_final_reachability"])
    return create_machine_class_from_definition("Reference", states=states, **unchecked)()


async def test_states_and_the_order_of_actions_agree_with_python_statemachine():
    chance, compared, resumed = random.Random(14), 0, 0
    while compared < 40:
        chart, ours, theirs = sketch(chance, 10, finals=True, history_from_inside=False), [], []

        def actions(name, log=ours):
            async def note(verb):
                log.append(f"{verb} {name}")

            async def on_enter(_):
                await note("enter")

            async def on_exit(_):
                await note("exit")

            return {"on_enter": on_enter, "on_exit": on_exit}

        try:
            machine = machine_for(workflow=Workflow(chart.states(actions), chart.moves))
        except ChartError:
            continue
        compared += 1
        other = reference(chart, theirs)
        await machine.start()
        for trigger in chance.choices(TRIGGERS, k=30):
            for move in (move for move in machine.legal_moves() if move.trigger == trigger):
                resumed += isinstance(move.target, History)
                assert (await machine.fire(trigger)).workflow_path == machine.workflow_path
            other.send(trigger)
            assert (ours, set(machine.workflow_path)) == (theirs, set(other.configuration_values)), chart
        assert_sound(await journal(machine))
    assert resumed > 30


def steps_from(chart, leaf, lasts):
    """Each move that can be made: its trigger, the states that it enters, and where each parent was left."""
    lasts, decided = {**lasts, **dict.fromkeys(chart.paths[leaf][:-1], leaf)}, set()
    for source in reversed(chart.paths[leaf]):
        for move in (move for move in chart.moves if move.source == source and move.trigger not in decided):
            decided |= set() if move.guard else {move.trigger}
            target = named = move.target_name
            if isinstance(move.target, History) and named in lasts:
                target = lasts[named] if move.target.deep else chart.paths[lasts[named]][len(chart.paths[named])]
            stays = set(chart.paths[source][:-1]) & set(chart.paths[named][:-1])
            yield move.trigger, [name for name in chart.paths[chart.first(target)] if name not in stays], lasts


def every_situation(chart, opens=None, closes=None):
    """Yield (distance, state, whether it is between `opens` and `closes`), keeping every parent's history."""

    def after(is_open, entered):
        return next((name == opens for name in reversed(entered) if name in (opens, closes)), is_open)

    start = chart.first("s0")
    queue, seen = [(0, start, after(opens is None, chart.paths[start]), {})], set()
    for distance, leaf, is_open, lasts in queue:
        if (key := (leaf, is_open, frozenset(lasts.items()))) not in seen:
            seen.add(key)
            yield distance, leaf, is_open
            for _, entered, later in steps_from(chart, leaf, lasts):
                queue.append((distance + 1, entered[-1], after(is_open, entered), later))


def refund(): ...


def test_the_checks_and_the_prover_agree_with_brute_force():
    chance, verdicts = random.Random(14), []
    while len(verdicts) < 900:
        chart = sketch(chance, 7, finals=False, history_from_inside=True)
        entered = {name for _, leaf, _ in every_situation(chart) for name in chart.paths[leaf]}
        try:
            Workflow(chart.states(lambda _: {}), chart.moves)
        except ChartError as error:
            unreachable = set(re.findall(r"'(\w+)' is unreachable", str(error)))
            assert not unreachable & entered and bool(unreachable) == (entered != set(chart.paths)), chart
            continue
        assert entered == set(chart.paths), chart
        for _ in range(3):
            holder, (opens, closes) = chance.choice([*chart.paths]), chance.sample([*chart.paths], 2)
            states = chart.states(lambda name, holder=holder: {"tools": [refund] if name == holder else []})
            for rule, ends in [
                (only_after(refund, opens), (opens, None)),
                (never_after(refund, closes), (None, closes)),
                (only_between(refund, opens, closes), (opens, closes)),
            ]:
                situations = every_situation(chart, *ends)
                broken = (far for far, leaf, is_open in situations if holder in chart.paths[leaf] and not is_open)
                try:
                    Workflow(states, chart.moves, rules=[rule])
                    verdicts.append(None)
                except ChartError as error:
                    verdicts.append(str(error).count("-->"))
                shortest = next(broken, None)
                assert (verdicts[-1] is None) == (shortest is None), (chart, holder, rule)
                assert shortest is None or verdicts[-1] >= shortest
    assert 100 < verdicts.count(None) < 800


def desk(*more, rules):
    flow = State("Flow", states=[State("Identify"), State("Verified"), State("Refunding", tools=[refund])])
    moves = [
        Transition("verify", "Identify", "Verified"),
        Transition("go", "Verified", "Refunding"),
        Transition("ask", "Flow", "Aside"),
        Transition("back", "Aside", History("Flow")),
        Transition("sign_out", "Flow", "Out"),
    ]
    return Workflow([flow, State("Aside"), State("Out")], [*moves, *more], rules=rules)


def test_asking_something_else_and_coming_back_proves():
    rules = [only_after(refund, "Verified"), only_between(refund, "Verified", "Out"), only_after("Aside", "Flow")]
    desk(Transition("sign_in", "Out", "Flow"), rules=rules)
    path = "Refunding --sign_out--> Out --sign_in--> Refunding, where"
    with pytest.raises(ChartError, match=f"'refund' only between 'Verified' and 'Out' is broken .* {path}"):
        desk(Transition("sign_in", "Out", History("Flow")), rules=rules)


def test_a_rule_sees_a_parents_actions_only_where_they_run():
    def lock(context): ...

    def chart(action, rule, *more):
        job = State("Job", states=[State("Work"), State("Done", final=True)], **{action: tool(lock)})
        moves = [Transition("do", "Work", "Done"), Transition("next", "Job", "End", by="auto"), *more]
        Workflow([job, State("End", final=True)], moves, rules=[rule])

    chart("on_exit", only_after(lock, "Done"))
    chart("on_enter", never_after(lock, "Done"))
    with pytest.raises(ChartError, match="Work --quit--> End"):
        chart("on_exit", only_after(lock, "Done"), Transition("quit", "Job", "End"))
    with pytest.raises(ChartError, match="Done --again--> Work"):
        chart("on_enter", never_after(lock, "Done"), Transition("again", "Job", "Job"))


def test_many_parents_with_a_history_each_do_not_multiply_the_search():
    states, moves = [State("Menu"), State("Gate")], [Transition("out", "Gate", "Menu")]
    for n in range(60):
        children = [State(f"a{n}"), State(f"b{n}"), State(f"c{n}", tools=[refund])]
        states.append(State(f"p{n}", states=children))
        moves += [
            Transition(f"open{n}", "Menu", History(f"p{n}")),
            Transition("next", f"a{n}", f"b{n}"),
            Transition("next", f"b{n}", "Gate"),
            Transition(f"pass{n}", "Gate", f"c{n}"),
            Transition("menu", f"p{n}", "Menu"),
        ]
    Workflow(states, moves, rules=[only_after(refund, "Gate")])
    with pytest.raises(ChartError, match="Gate --pass"):
        Workflow(states, moves, rules=[only_after(refund, "b7")])
    with pytest.raises(ChartError, match=r"Menu --open\d+--> c"):
        Workflow(states, moves, rules=[only_between(refund, "Gate", "Menu")])


def test_a_state_that_only_a_history_would_enter_is_reachable_only_if_that_history_can_lead_there():
    def chart(deep):
        inner = State("Inner", states=[State("First"), State("Second")])
        moves = [
            Transition("in", "Start", "Second"),
            Transition("out", "Outer", "Aside"),
            Transition("back", "Aside", History("Outer", deep=deep)),
        ]
        Workflow([State("Start"), State("Outer", states=[inner]), State("Aside")], moves)

    chart(deep=False)
    with pytest.raises(ChartError, match="'First' is unreachable"):
        chart(deep=True)


A, B, END = State("A"), State("B"), State("End", final=True)
PARENT, ON, OUT = State("P", states=[A, B]), Transition("on", "A", "B"), Transition("out", "P", "End")


@pytest.mark.parametrize(
    ("states", "transitions", "cause"),
    [
        ([State("P", states=A)], [], "list of States as its states"),
        ([State("P", states=["A"])], [], "list of States as its states"),
        ([PARENT, A], [], "'A' is defined more than once"),
        ([State("P", states=[A], prompt="Hi")], [], "has children, so it can't have prompt="),
        ([State("P", states=[A], run=print)], [], "can't have run="),
        ([B, State("P", states=[A], final=True)], [], "can't have final="),
        ([State("A", into="x")], [], "into='x', but the workflow's data has no such field"),
        ([PARENT, END], [OUT], "'B' is unreachable"),
        ([PARENT, END], [ON, OUT, Transition("x", "B", History("A"))], "History of 'A', which has no children"),
        ([PARENT, END], [ON, OUT, Transition("x", "B", History("p"))], "Did you mean 'P'"),
        ([PARENT, END], [ON, OUT, Transition("x", "B", History(PARENT))], "one name as its target"),
        ([PARENT, END], [ON, OUT, Transition("x", "P", "End", by="auto")], "waits for a final child"),
        ([PARENT, END], [ON, Transition("out", ["P", "A"], "End")], "also has the source 'P'"),
        ([PARENT, END], [ON, Transition("on", "B", "End"), Transition("on", "P", "A")], "'P' can never be taken"),
        ([State("P", states=[A, END])], [Transition("on", "A", "End")], "'End' is a dead end, as it ends only 'P'"),
        ([PARENT], [ON, Transition("stay", "P", History("P"))], "'B' is a dead end"),
        ([A, END], [Transition("x", "A", "End", after=lambda: 1)], "plain function of the data as its after"),
        ([A, END], [Transition("x", "A", "End", after=at) for at in (5, holds)], "needs another trigger"),
        (
            [State("A", prompt="Well?"), END],
            [Transition("x", "A", "End", by="user"), Transition("y", "A", "End", by="auto")],
            "'x' .* shadowed: 'y'",
        ),
    ],
)
def test_a_bad_nested_chart_is_refused_by_cause(states, transitions, cause):
    with pytest.raises(ChartError, match=cause):
        Workflow(states, transitions)


def test_a_wildcard_stands_for_the_outermost_states_that_are_clear_of_its_target():
    def sources(target, **how):
        edges = Workflow(
            [PARENT, State("C"), END],
            [ON, Transition("c", "B", "C"), Transition("e", "C", "End"), Transition("*", "*", target, **how)],
        ).chart.edges
        return [edge.source for edge in edges if edge.trigger == "*"]

    assert sources("End", by="app") == ["P", "C"]
    assert sources("A", by="app") == ["B", "C"]
    assert sources(History("P"), by="app") == ["C"]
    assert sources("End", after=5) == ["A", "B", "C"]
