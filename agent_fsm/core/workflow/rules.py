"""Rules about the order of things in a workflow, proved over every path with each guard taken as possibly true."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.core.workflow.parts import State, Wrapper
from agent_fsm.core.workflow.search import Graph, Hop


@dataclass(frozen=True, slots=True)
class Rule:
    """Made by `only_after`, `never_after` or `only_between`."""

    subject: str
    kind: Literal["only after", "never after", "only between"]
    state: str
    until: str | None = None

    def __str__(self) -> str:
        until = "" if self.until is None else f" and '{self.until}'"
        return f"'{self.subject}' {self.kind} '{self.state}'{until}"


def only_after(subject: Any, state: str) -> Rule:
    """A tool, trigger or state is out of reach until the conversation has entered `state`."""
    return Rule(getattr(subject, "__name__", subject), "only after", state)


def never_after(subject: Any, state: str) -> Rule:
    """A tool, trigger or state is out of reach once the conversation has entered `state`."""
    return Rule(getattr(subject, "__name__", subject), "never after", state)


def only_between(subject: Any, state: str, until: str) -> Rule:
    """A tool, trigger or state is within reach only from each entry to `state` to the next entry to `until`."""
    return Rule(getattr(subject, "__name__", subject), "only between", state, until)


class _Verdict(Enum):
    """What a path so far means for a rule's subject."""

    ALLOWED = auto()
    FORBIDDEN = auto()
    BROKEN = auto()


@dataclass(slots=True)
class _Reach:
    """Where a subject is within reach: on entering some states, while in some, and on leaving some."""

    entering: set[str] = field(default_factory=set)
    within: set[str] = field(default_factory=set)
    leaving: set[str] = field(default_factory=set)


def prove(
    graph: Graph,
    rules: Sequence[Rule],
    states: Mapping[str, State],
    tools: Mapping[str, Iterable[object]],
) -> Iterator[str]:
    """Yield, for each rule that does not hold, a path that breaks it."""
    if not rules:
        return
    reach: dict[str, _Reach] = defaultdict(_Reach)
    for name, state in states.items():
        for subject in (name, *_names([state.on_enter])):
            reach[subject].entering.add(name)
        for subject in _names([state.on_exit]):
            reach[subject].leaving.add(name)
    for name, edges in graph.edges.items():
        code = _names([states[name].run, *states[name].branches, *tools[name]])
        for subject in (*graph.chart.paths[name], *(edge.trigger for edge in edges), *code):
            reach[subject].within.add(name)
    for rule in rules:
        named = [rule.state, rule.until] if rule.kind == "only between" else [rule.state]
        if unknown := [str(name) for name in named if name not in states]:
            hint = suggestion(unknown[0], states)
            yield f"The rule {rule} names the unknown state '{unknown[0]}'.{hint}"
        elif rule.state == rule.until:
            yield f"The rule {rule} needs another state as its end."
        elif rule.subject not in reach:
            yield (
                f"The rule {rule} is about '{rule.subject}', which is not a state, a trigger, or a "
                f"tool or action that a state lists.{suggestion(rule.subject, reach)}"
            )
        elif (path := _counterexample(graph, rule, reach[rule.subject])) is not None:
            hops = "".join(f" --{hop.edge.trigger}--> {hop.target}" for hop in path)
            route = graph.chart.initial + hops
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


def _counterexample(graph: Graph, rule: Rule, reach: _Reach) -> list[Hop] | None:
    chart = graph.chart
    allows, forbids = (None, rule.state) if rule.kind == "never after" else (rule.state, rule.until)

    def enter(verdict: object, entered: Sequence[str]) -> object:
        for name in entered:
            if name in (allows, forbids):
                verdict = _Verdict.ALLOWED if name == allows else _Verdict.FORBIDDEN
            if verdict is _Verdict.FORBIDDEN and name in reach.entering:
                return _Verdict.BROKEN
        if verdict is _Verdict.FORBIDDEN and entered[-1] in reach.within:
            return _Verdict.BROKEN
        return verdict

    def move(before: object, hop: Hop) -> object:
        if before is _Verdict.BROKEN:
            return None
        left, entered = chart.crossing(*hop)
        after = enter(before, entered)
        # An `on_exit` runs once the move is made, but before the next state's own actions.
        if _Verdict.FORBIDDEN in (before, after) and not reach.leaving.isdisjoint(left):
            return _Verdict.BROKEN
        return None if after is _Verdict.ALLOWED and forbids is None else after

    at_first = _Verdict.ALLOWED if allows is None else _Verdict.FORBIDDEN
    return graph.find_path(enter(at_first, chart.paths[chart.initial]), move, _Verdict.BROKEN)
