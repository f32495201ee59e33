"""A workflow: the user's chart of where a task stands, and so of which instructions and tools apply."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

lazy from pydantic import BaseModel

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.errors import ChartError
from agent_fsm.core.workflow import checks
from agent_fsm.core.workflow.exits import exits_of
from agent_fsm.core.workflow.parts import History, State, Transition
from agent_fsm.core.workflow.rules import Rule, prove
from agent_fsm.core.workflow.search import Graph


class Workflow:
    """States and transitions, checked on construction. The first state is the initial one.

    `data` is a pydantic model whose fields all have defaults. `renamed` maps the old names of
    states, which stored conversations may still be in, to the new. A turn may take one transition
    `max_laps` times.
    """

    def __init__(
        self,
        states: Sequence[State],
        transitions: Sequence[Transition] = (),
        *,
        data: type[BaseModel] | None = None,
        rules: Sequence[Rule] = (),
        renamed: Mapping[str, str] | None = None,
        max_laps: int | None = 8,
    ) -> None:
        if (
            isinstance(rules, Rule)
            or isinstance(transitions, Transition)
            or isinstance(states, State)
        ):
            raise ChartError(
                "A workflow's states, transitions and rules are lists: write [...] even for one."
            )
        if max_laps is not None and not (isinstance(max_laps, int | float) and max_laps >= 1):
            raise ChartError(f"max_laps must be at least 1, or None, not {max_laps!r}.")
        self.data = data
        self.rules = tuple(rules)
        self.renamed = dict(renamed or {})
        self.max_laps = max_laps
        checks.report(checks.parts(states, transitions, data))

        every = {path[-1].name: path for path in _paths(states)}
        self.states = {name: path[-1] for name, path in every.items()}
        """Every state by name, at any depth."""
        self.paths = {name: path for name, path in every.items() if not path[-1].states}
        """For each innermost state, the states from its outermost parent in to itself."""
        arrows = [(source, each) for each in transitions for source in _sources(each, every)]
        checks.report(checks.names(self.states, arrows, self.renamed))

        self.transitions = [transition for _, transition in arrows]
        """The transition behind each edge of the chart."""
        self.model_triggers = {each.trigger for each in transitions if "model" in each.takers}
        self.computes_deadlines = any(callable(each.after) for each in transitions)
        self.chart = Chart(
            "workflow",
            self.states,
            (_edge(source, transition) for source, transition in arrows),
            (name for name, state in self.states.items() if state.final),
            {name: path[-2].name for name, path in every.items() if len(path) > 1},
            {name: _branch_notes(state) for name, state in self.states.items() if state.branches},
        )
        self.parents = {name: self.chart.paths[name][:-1] for name in self.paths}
        self.endings = {state.name for state in states if state.final}
        """The final states that end the workflow: those with no parent."""
        self._targets: dict[tuple[str, Transition], str] = {}
        self._connect(arrows)
        self.prove({name: _listed_tools(path) for name, path in self.paths.items()})

    def _connect(self, arrows: Sequence[tuple[str, Transition]]) -> None:
        """Work out what leaves each innermost state, and check the shape that this makes."""
        own: dict[str, list[Transition]] = {name: [] for name in self.states}
        self.timed: dict[str, list[Transition]] = {}
        """For each state that has deadlines of its own, their transitions."""
        for source, transition in arrows:
            own[source].append(transition)
            if transition.after is not None:
                self.timed.setdefault(source, []).append(transition)
        self._edges = dict(zip(arrows, self.chart.edges, strict=True))
        self.exits = {name: exits_of(path, own) for name, path in self.paths.items()}
        usable = {
            name: {each: self.edge(name, each) for taken in exits.values() for each in taken}
            for name, exits in self.exits.items()
        }
        self._graph = Graph(self.chart, {name: [*usable[name].values()] for name in usable})
        checks.report(checks.shape(self._graph, self.states, own, usable))

    def prove(self, tools: Mapping[str, Iterable[Any]]) -> None:
        """Check the rules over every path, given the tools that each innermost state offers."""
        checks.report(prove(self._graph, self.rules, self.states, tools))

    def edge(self, state: str, transition: Transition) -> Edge:
        """The edge by which a transition leaves a state: its own, or a parent's."""
        for name in self.parents[state]:
            if edge := self._edges.get((name, transition)):
                return edge
        return self._edges[state, transition]

    def target(self, state: str, transition: Transition) -> str:
        """Where the chart says that a transition leads from an innermost state. It is asked once."""
        move = state, transition
        if move not in self._targets:
            self._targets[move] = self.chart.fire(
                state, transition.trigger, lambda index: self.transitions[index] is transition
            )
        return self._targets[move]

    def find(self, stored_name: str) -> State | None:
        """The state that a journal means by a name, if there still is one."""
        return self.states.get(self.renamed.get(stored_name, stored_name))

    def state(self, stored_name: str) -> State:
        """The innermost state that a conversation is in, given the name that its journal has."""
        if path := self.paths.get(stored_name):
            return path[-1]
        state = self.find(stored_name)
        if state is None:
            raise ChartError(
                f"A stored conversation is in the state '{stored_name}', which the workflow no "
                "longer has. Restore it, or map it to another with "
                f"Workflow(renamed={{{stored_name!r}: ...}})."
            )
        return self.states[self.chart.innermost(state.name)] if state.states else state


def _paths(states: Sequence[State], around: tuple[State, ...] = ()) -> Iterator[tuple[State, ...]]:
    for state in states:
        yield (*around, state)
        yield from _paths(state.states, (*around, state))


def _sources(transition: Transition, paths: Mapping[str, tuple[State, ...]]) -> Sequence[str]:
    """The states that "*" stands for are the outermost that are clear of the target.

    Automatic transitions and deadlines mean something else on a parent, so those go on each
    innermost state.
    """
    if transition.source != "*":
        return [transition.source] if isinstance(transition.source, str) else transition.source
    around_target = paths.get(transition.target_name, ())
    is_for_leaves = not {"auto", "deadline"}.isdisjoint(transition.takers)
    needs_model = transition.takers == ("model",)
    sources: dict[str, None] = {}
    for path in paths.values():
        leaf = path[-1]
        if leaf.states or leaf.final or (needs_model and leaf.replaces_model):
            continue
        if all(state.name != transition.target_name for state in path):
            outermost = next(state for state in path if state not in around_target)
            sources[leaf.name if is_for_leaves else outermost.name] = None
    return list(sources)


def _listed_tools(path: Sequence[State]) -> list[Any]:
    if path[-1].replaces_model:
        return []
    agent = next((state.agent for state in reversed(path) if state.agent), None)
    return [*(item for state in path for item in state.tools), *getattr(agent, "tools", ())]


def _edge(source: str, transition: Transition) -> Edge:
    history: Literal["shallow", "deep"] | None = None
    if isinstance(transition.target, History):
        history = "deep" if transition.target.deep else "shallow"
    return Edge(source, transition.trigger, transition.target_name, _note(transition), history)


def _branch_notes(state: State) -> list[str]:
    lines = [f"|| {branch.label}" for branch in state.branches]
    return [*lines, "until the first answer"] if state.wait == "first" else lines


def _note(transition: Transition) -> str:
    """Who takes a transition and when, as a diagram says it."""
    words = {"auto": "auto", "failure": "on failure", "limit": "at a limit", "deadline": "when due"}
    if transition.seconds is not None:
        units = [(86400, "d"), (3600, "h"), (60, "min")]
        size, unit = next(
            ((size, unit) for size, unit in units if transition.seconds % size == 0), (1, "s")
        )
        words["deadline"] = f"after {transition.seconds / size:g} {unit}"
    note = " or ".join(words.get(taker, f"by {taker}") for taker in transition.takers)
    if transition.guard:
        note += f" if {transition.guard_name}" if transition.guard_name else ", guarded"
    return note
