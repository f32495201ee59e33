"""A state chart. This is the only module that touches `transitions`.

A chart is shared by every conversation that follows it, so it holds no current state: each move
fires the one `transitions.Machine` on a throwaway cursor. That machine is flat. It has only the
innermost states, each with its own edges and then those of its parents.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import transitions

from agent_fsm.core.errors import IllegalTransitionError


@dataclass(frozen=True, slots=True)
class Edge:
    """One arrow of a chart."""

    source: str
    trigger: str
    target: str
    note: str = ""
    """What a diagram says under the trigger, such as a guard's name or a deadline."""
    history: Literal["shallow", "deep"] | None = None
    """If set, the target is a parent, and is entered where it was left."""


@dataclass(slots=True)
class _Cursor:
    state: str
    allows: Callable[[int], object] | None


class _Transition(transitions.Transition):
    """The stock one logs at INFO, and runs six lists of callbacks that we never fill."""

    def __init__(self, *args: Any, index: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._index = index

    def execute(self, event_data: Any) -> bool:
        cursor = event_data.model
        if cursor.allows is not None and not cursor.allows(self._index):
            return False
        cursor.state = self.dest
        return True


class _Machine(transitions.Machine):
    transition_cls = _Transition


class Chart:
    """States, and the edges between them. The first state is the initial one.

    `parents` gives the parent of each state that has one. A parent is listed before its children,
    and the first of those is its initial one.
    """

    def __init__(
        self,
        name: str,
        states: Iterable[str],
        edges: Iterable[Edge],
        final: Iterable[str] = (),
        parents: Mapping[str, str] | None = None,
        notes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.name = name
        self.states = tuple(states)
        self.edges = tuple(edges)
        self.final = frozenset(final)
        self.notes = notes or {}
        """The lines that a diagram shows under a state's name."""
        self.paths: dict[str, tuple[str, ...]] = {}
        """For each state, the names from its outermost parent in to itself."""
        self.children: dict[str, list[str]] = {}
        for state in self.states:
            parent = parents.get(state) if parents else None
            self.paths[state] = (state,) if parent is None else (*self.paths[parent], state)
            if parent is not None:
                self.children.setdefault(parent, []).append(state)
        self.initial = self.innermost(self.states[0])

        own: dict[str, list[int]] = {state: [] for state in self.states}
        for index, edge in enumerate(self.edges):
            own[edge.source].append(index)
        leaves = [state for state in self.states if state not in self.children]
        self._machine = _Machine(model=None, states=leaves, initial=None, auto_transitions=False)
        self._exits: dict[str, dict[str, list[int]]] = {state: {} for state in leaves}
        for state in leaves:
            for index in (index for name in reversed(self.paths[state]) for index in own[name]):
                edge = self.edges[index]
                # The prefix keeps a trigger such as "state" clear of the names that `transitions` reserves.
                self._machine.add_transition(f"on {edge.trigger}", state, edge.target, index=index)
                self._exits[state].setdefault(edge.trigger, []).append(index)

    def triggers(self, state: str) -> tuple[str, ...]:
        """The triggers that have an edge out of a state."""
        return tuple(self._exits.get(state, ()))

    def innermost(self, state: str) -> str:
        """Where entering a state ends: at itself, or else at its initial child, and so on."""
        while state in self.children:
            state = self.children[state][0]
        return state

    def landing(self, edge: Edge, last: str | None) -> str:
        """The innermost state that an edge leads to, given the last one inside its target."""
        if edge.history is None or last is None:
            return self.innermost(edge.target)
        child = self.paths[last][len(self.paths[edge.target])]
        return last if edge.history == "deep" else self.innermost(child)

    def crossing(
        self, source: str, edge: Edge, target: str
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The states that a move leaves, from the inside out, and those that it enters, from the outside in.

        It stays only in the parents that hold both ends of its edge.
        """
        around = zip(self.paths[edge.source][:-1], self.paths[edge.target][:-1], strict=False)
        kept = sum(one == other for one, other in around)
        return self.paths[source][kept:][::-1], self.paths[target][kept:]

    def find(self, source: str, trigger: str, target: str) -> int | None:
        """The index of the first edge that a move between two innermost states may have taken."""
        for index in self._exits.get(source, {}).get(trigger, ()):
            edge = self.edges[index]
            if edge.target in self.paths.get(target, ()) and self.landing(edge, target) == target:
                return index
        return None

    def fire(self, state: str, trigger: str, allows: Callable[[int], object] | None = None) -> str:
        """The target of the first edge for a trigger whose index in `edges` passes `allows`."""
        cursor = _Cursor(str(state), allows)  # `transitions` would look an enum up by its name.
        if trigger not in self._exits.get(state, ()):
            reason = f"its triggers are: {', '.join(self.triggers(state)) or 'none'}"
        elif self._machine.events[f"on {trigger}"].trigger(cursor):
            return cursor.state
        else:
            reason = "its guard does not hold"
        raise IllegalTransitionError(
            f"'{trigger}' is not legal in the {self.name} state '{state}': {reason}."
        )
