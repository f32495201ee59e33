"""Rules about the order of things in a workflow, proved over every path with each guard taken as possibly true."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.core.workflow.parts import State, Wrapper


@dataclass(frozen=True, slots=True)
class Rule:
    """Made by `only_after` or `never_after`."""

    subject: str
    kind: Literal["only after", "never after"]
    state: str

    def __str__(self) -> str:
        return f"'{self.subject}' {self.kind} '{self.state}'"


def only_after(subject: Any, state: str) -> Rule:
    """A tool, trigger or state is out of reach until the conversation has entered `state`."""
    return Rule(getattr(subject, "__name__", subject), "only after", state)


def never_after(subject: Any, state: str) -> Rule:
    """A tool, trigger or state is out of reach once the conversation has entered `state`."""
    return Rule(getattr(subject, "__name__", subject), "never after", state)


def prove(
    chart: Chart,
    rules: Sequence[Rule],
    states: Mapping[str, State],
    tools: Mapping[str, Iterable[object]],
) -> Iterator[str]:
    """Yield, for each rule that does not hold, a shortest path that breaks it."""
    if not rules:
        return
    # For each subject, the states in which it is within reach, and those whose `on_exit` reaches it.
    # An `on_exit` runs after the move, so the next state has been entered by then.
    places: dict[str, set[str]] = defaultdict(set)
    exit_places: dict[str, set[str]] = defaultdict(set)
    for name, state in states.items():
        for subject in (name, *chart.triggers(name), *_names([*state.actions, *tools[name]])):
            places[subject].add(name)
        for subject in _names([state.on_exit]):
            exit_places[subject].add(name)
    for rule in rules:
        if rule.state not in states:
            hint = suggestion(rule.state, states)
            yield f"The rule {rule} names the unknown state '{rule.state}'.{hint}"
            continue
        if rule.subject not in places:
            yield (
                f"The rule {rule} is about '{rule.subject}', which is not a state, a trigger, or a "
                f"tool or action that a state lists.{suggestion(rule.subject, places)}"
            )
            continue
        path = _counterexample(chart, rule, places[rule.subject], exit_places[rule.subject])
        if path is not None:
            route = chart.initial + "".join(f" --{edge.trigger}--> {edge.target}" for edge in path)
            yield f"The rule {rule} is broken by the path: {route}, where '{rule.subject}' is within reach."


def _names(code: Iterable[object]) -> list[str]:
    """The names of some tools and actions, and of everything that they stand for."""
    found = list(code)
    for item in found:
        if isinstance(item, partial):
            found.append(item.func)
        elif isinstance(item, Wrapper):
            found += item.wrapped()
    return [item.__name__ for item in found if hasattr(item, "__name__")]


def _counterexample(
    chart: Chart, rule: Rule, places: set[str], exit_places: set[str]
) -> list[Edge] | None:
    if rule.kind == "only after":
        return _path_to_any(chart.paths([chart.initial], avoiding=rule.state), places)
    from_start = chart.paths([chart.initial])
    for edge in chart.edges:
        if edge.target == rule.state and edge.source in exit_places:
            return [*_path(from_start, edge.source), edge]
    onward = _path_to_any(chart.paths([rule.state]), places)
    return None if onward is None else _path(from_start, rule.state) + onward


def _path_to_any(reached: Mapping[str, Edge | None], places: set[str]) -> list[Edge] | None:
    return next((_path(reached, state) for state in reached if state in places), None)


def _path(reached: Mapping[str, Edge | None], state: str) -> list[Edge]:
    edges = []
    while edge := reached[state]:
        edges.append(edge)
        state = edge.source
    return edges[::-1]
