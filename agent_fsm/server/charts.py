"""Where a conversation stands on its charts, and pictures of them for the page to light."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import anyio.to_thread

from agent_fsm.core import events as ev
from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.diagram import Diagram
from agent_fsm.server.journals import KeptJournal


@dataclass(frozen=True, slots=True)
class Standing:
    chart: Chart
    current: str | None
    path: list[Edge]

    @property
    def within(self) -> tuple[str, ...]:
        """The current state's parents, and then that state."""
        return self.chart.paths.get(self.current or "", ())

    def diagram(self) -> Diagram:
        return Diagram(self.chart, self.current, self.path)

    async def for_page(self) -> dict[str, Any]:
        """The picture is the same at every event, so that nothing jumps. The rest is keyed on its numbering."""
        chart = self.chart
        taken = {move: chart.find(move.source, move.trigger, move.target) for move in set(self.path)}
        counts = Counter(taken[move] for move in self.path)
        ends = {state for move, index in taken.items() if index is not None for state in (move.source, move.target)}
        visited = {name for state in ends for name in chart.paths[state]}
        return {
            "states": chart.states,
            "parents": list(chart.children),
            "edges": [
                {"source": edge.source, "target": edge.target, "count": counts[index]}
                for index, edge in enumerate(chart.edges)
            ],
            "current": self.current,
            "within": self.within,
            "visited": [state for state in chart.states if state in visited],
            "last": taken[self.path[-1]] if self.path else None,
            "svg": await anyio.to_thread.run_sync(_picture, chart),
        }


def standings(journal: KeptJournal, conversation: Conversation, workflow: Workflow | None) -> dict[str, Standing]:
    """Without a workflow, its chart is the moves that the journal holds."""
    new = workflow.renamed if workflow else {}
    found = {"lifecycle": Standing(LIFECYCLE, conversation.state.value, conversation.path_on("lifecycle", {}))}
    if workflow or journal.states:
        chart = workflow.chart if workflow else _journal_chart(journal)
        current = conversation.visit.state if conversation.visit else chart.initial
        path = conversation.path_on("workflow", new)
        found["workflow"] = Standing(chart, chart.innermost(new.get(current, current)), path)
    return found


def _journal_chart(journal: KeptJournal) -> Chart:
    """Each state that the journal shows, in the parents that it last had."""
    paths: dict[str, tuple[str, ...]] = {}
    parents: tuple[str, ...] = ()
    for event in journal.events:
        if isinstance(event, ev.StateChanged) and event.chart == "workflow":
            parents = parents[: len(parents) - len(event.left or ())] + (event.entered or ())
            paths[event.target] = parents
        elif isinstance(event, ev.WorkflowStarted):
            parents = paths[event.state] = event.entered or ()
        elif isinstance(event, ev.StateRenamed):
            parents = paths[event.state] = parents if event.parents is None else tuple(event.parents)
    parent_of: dict[str, str | None] = {}
    for state in journal.states:
        # A name that was once a state of its own keeps its edges, so it can't be a box too.
        boxes = [name for name in paths.get(state, ()) if name not in journal.states]
        for parent, name in pairwise([None, *boxes, state]):
            parent_of.setdefault(str(name), parent)
    return _chart_of(tuple(parent_of.items()), tuple(journal.edges))


@lru_cache(64)
def _chart_of(states: tuple[tuple[str, str | None], ...], edges: tuple[Edge, ...]) -> Chart:
    return Chart("workflow", dict(states), edges, parents={name: parent for name, parent in states if parent})


class _Compact(Diagram):
    """For a side panel. Each edge is drawn as often taken, so that its label has room for the page's count."""

    def __init__(self, chart: Chart) -> None:
        super().__init__(chart)
        self._counts = [10] * len(chart.edges)
        self._visited = set(chart.states)

    @property
    def dot(self) -> str:
        return super().dot.removesuffix("}\n") + "    graph [pad=0.1, nodesep=0.2, ranksep=0.2]\n}\n"


@lru_cache(64)
def _picture(chart: Chart) -> str:
    return _Compact(chart).svg
