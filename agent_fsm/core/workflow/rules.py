"""Rules about the order of things in a workflow, proved over every path with each guard taken as possibly true."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.workflow.checks import suggestion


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


def prove(chart: Chart, rules: Iterable[Rule], tools: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield, for each rule that does not hold, a shortest path that breaks it."""
    places: dict[str, set[str]] = defaultdict(set)
    for state in chart.states:
        for name in (state, *tools[state], *chart.triggers(state)):
            places[name].add(state)
    for rule in rules:
        if rule.state not in tools:
            yield f"The rule {rule} names the unknown state '{rule.state}'.{suggestion(rule.state, chart.states)}"
        elif rule.subject not in places:
            yield (
                f"The rule {rule} is about '{rule.subject}', which is not a state, a trigger, or a tool or action that "
                f"a state lists.{suggestion(rule.subject, places)}"
            )
        elif (path := _counterexample(chart, rule, places[rule.subject])) is not None:
            route = "".join([chart.initial, *(f" --{edge.trigger}--> {edge.target}" for edge in path)])
            yield f"The rule {rule} is broken by the path: {route}, where '{rule.subject}' is within reach."


def _counterexample(chart: Chart, rule: Rule, places: set[str]) -> list[Edge] | None:
    if rule.kind == "only after":
        lead, reached = [], chart.paths([chart.initial], avoiding=rule.state)
    else:
        lead, reached = _path(chart.paths([chart.initial]), rule.state), chart.paths([rule.state])
    culprit = next((state for state in reached if state in places), None)
    return None if culprit is None else lead + _path(reached, culprit)


def _path(reached: Mapping[str, Edge | None], state: str) -> list[Edge]:
    edges = []
    while edge := reached[state]:
        edges.append(edge)
        state = edge.source
    return edges[::-1]
