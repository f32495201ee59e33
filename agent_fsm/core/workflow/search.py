"""Searching every path through a workflow, with each guard taken as possibly true.

Theory of operation: where a history transition leads depends on where its parent was left. To
search each state once for every combination of those would take exponential time, so two cheaper
searches close in on the answer. When paths meet, one keeps the first path's history alone, so all
that it finds is real. The other pools their histories, so it misses nothing. If they disagree, both
run again, and keep apart the paths that differ in the parent at which they parted.

A memory is a set of bits, one for each pair of a parent and the last innermost state in it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.errors import ChartError

_MAX_PLACES_PER_STATE = 500


class Hop(NamedTuple):
    """One move, from an innermost state to another."""

    source: str
    edge: Edge
    target: str


class _Place(NamedTuple):
    """Where paths meet."""

    state: str
    mark: object
    """What the caller keeps of the path so far."""
    memory: int
    """Only for the parents that are kept apart."""


type _Reached = dict[_Place, tuple[_Place, Hop] | None]
"""Places in the order in which they were found, each with the step that found it."""
type Marker = Callable[[object, Hop], object]
"""The mark after a move. None means that the path is of no more interest."""


class Graph:
    """A chart, with the edges that can be taken from each innermost state."""

    def __init__(self, chart: Chart, edges: Mapping[str, Sequence[Edge]]) -> None:
        self.chart = chart
        self.edges = edges
        self._bits: dict[str, dict[str | None, int]] = {}
        """For each parent that has a history, the bit of each state in it. None is for never entered."""
        resumed = {edge.target for edge in chart.edges if edge.history}
        pairs: list[tuple[str, str | None]] = [(parent, None) for parent in sorted(resumed)]
        self._no_history = (1 << len(pairs)) - 1
        pairs += [(name, leaf) for leaf in edges for name in chart.paths[leaf] if name in resumed]
        for index, (parent, last) in enumerate(pairs):
            self._bits.setdefault(parent, {})[last] = 1 << index
        self._masks = {parent: sum(bits.values()) for parent, bits in self._bits.items()}

    def reachable(self) -> set[str]:
        """The states that some path enters."""
        found = {place.state for place in self._explore(True, _unchanged, 0, pool=False)}
        if self._bits and len(found) < len(self.edges):
            for place in self._explore(True, _unchanged, 0, pool=True):
                if place.state not in found and self._leads_to(place.state):
                    found.add(place.state)
        return {name for state in found for name in self.chart.paths[state]}

    def _leads_to(self, state: str) -> bool:
        return self.find_path(False, lambda _, hop: hop.target == state, True) is not None

    def find_path(self, start: object, marker: Marker, goal: object) -> list[Hop] | None:
        """A path whose mark becomes `goal`, if there is one. With no history, it is a shortest one."""
        apart = 0
        while True:
            real = self._explore(start, marker, apart, pool=False)
            steps = _steps_to(goal, real)
            if steps is not None:
                return [hop for _, hop in steps]
            if not self._bits:
                return None
            steps = _steps_to(goal, self._explore(start, marker, apart, pool=True))
            if steps is None:
                return None
            parting = next(hop for place, hop in steps if place not in real)
            apart |= self._masks[parting.edge.target]

    def _explore(self, start: object, marker: Marker, apart: int, *, pool: bool) -> _Reached:
        first = _Place(self.chart.initial, start, self._no_history & apart)
        reached: _Reached = {first: None}
        memories, order, stale = {first: self._no_history}, [first], {first}
        while stale:
            for place in order:
                if place not in stale:
                    continue
                stale.remove(place)
                for hop, memory in self._hops(place.state, memories[place]):
                    following = _Place(hop.target, marker(place.mark, hop), memory & apart)
                    if following.mark is None:
                        continue
                    if following not in reached:
                        reached[following], memories[following] = (place, hop), memory
                        order.append(following)
                        stale.add(following)
                    elif pool and memory & ~memories[following]:
                        memories[following] |= memory
                        stale.add(following)
                self._check_size(reached, apart)
            order.reverse()  # What is pooled spreads along edges in both directions.
        return reached

    def _hops(self, state: str, memory: int) -> Iterator[tuple[Hop, int]]:
        """Each move that a memory allows, with the memory after it."""
        chart = self.chart
        for parent in filter(self._bits.__contains__, chart.paths[state]):
            memory = memory & ~self._masks[parent] | self._bits[parent][state]
        for edge in self.edges[state]:
            if edge.history is None:
                yield Hop(state, edge, chart.innermost(edge.target)), memory
                continue
            for last, bit in self._bits[edge.target].items():
                if memory & bit:
                    yield Hop(state, edge, chart.landing(edge, last)), memory

    def _check_size(self, reached: _Reached, apart: int) -> None:
        if apart and len(reached) > _MAX_PLACES_PER_STATE * len(self.chart.states):
            parents = ", ".join(repr(name) for name, mask in self._masks.items() if mask & apart)
            raise ChartError(
                f"The histories of {parents} depend on each other in too many ways to check. "
                "Have fewer transitions lead to them."
            )


def _unchanged(mark: object, hop: Hop) -> object:
    return mark


def _steps_to(goal: object, reached: _Reached) -> list[tuple[_Place, Hop]] | None:
    """The moves to the first place with a mark, each with the place that it leads to."""
    place = next((place for place in reached if place.mark == goal), None)
    if place is None:
        return None
    steps = []
    while step := reached[place]:
        steps.append((place, step[1]))
        place = step[0]
    return steps[::-1]
