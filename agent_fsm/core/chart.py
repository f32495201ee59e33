"""A state chart. This is the only module that touches `transitions`.

A chart is shared by every conversation that follows it, so it holds no current state: each move
fires the one `transitions.Machine` on a throwaway cursor.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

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
    """States, and the edges between them. The first state is the initial one."""

    def __init__(
        self, name: str, states: Iterable[str], edges: Iterable[Edge], final: Iterable[str] = ()
    ) -> None:
        self.name = name
        self.states = tuple(states)
        self.edges = tuple(edges)
        self.final = frozenset(final)
        self.initial = self.states[0]
        self._machine = _Machine(
            model=None, states=list(self.states), initial=None, auto_transitions=False
        )
        self._exits: dict[str, dict[str, list[Edge]]] = {state: {} for state in self.states}
        for index, edge in enumerate(self.edges):
            # The prefix keeps a trigger such as "state" clear of the names that `transitions` reserves.
            self._machine.add_transition(
                f"on {edge.trigger}", edge.source, edge.target, index=index
            )
            self._exits[edge.source].setdefault(edge.trigger, []).append(edge)

    def triggers(self, state: str) -> tuple[str, ...]:
        """The triggers that have an edge out of a state."""
        return tuple(self._exits.get(state, ()))

    def paths(self, starts: Iterable[str], avoiding: str | None = None) -> dict[str, Edge | None]:
        """The states that can be reached, nearest first, each with the last edge of a shortest path to it."""
        reached: dict[str, Edge | None] = {start: None for start in starts if start != avoiding}
        frontier = deque(reached)
        while frontier:
            for edge in chain.from_iterable(self._exits[frontier.popleft()].values()):
                if edge.target not in reached and edge.target != avoiding:
                    reached[edge.target] = edge
                    frontier.append(edge.target)
        return reached

    def fire(self, state: str, trigger: str, allows: Callable[[int], object] | None = None) -> str:
        """The state that a trigger leads to, by the first edge whose index in `edges` passes `allows`."""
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
