"""Where a conversation stands on its charts, and pictures of them for the page to light."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import anyio.to_thread

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.diagram import Diagram
from agent_fsm.server.replays import Replay


@dataclass(frozen=True, slots=True)
class Standing:
    chart: Chart
    current: str | None
    path: list[Edge]

    def diagram(self) -> Diagram:
        return Diagram(self.chart, self.current, self.path)

    async def for_page(self) -> dict[str, Any]:
        """The picture is the same at every event, so that nothing jumps. The rest is keyed on its numbering."""
        chart, moves = self.chart, Counter(self.path)
        edges = [Edge(edge.source, edge.trigger, edge.target) for edge in chart.edges]
        return {
            "states": chart.states,
            "edges": [{"source": e.source, "target": e.target, "count": moves.pop(e, 0)} for e in edges],
            "current": self.current,
            "last": edges.index(self.path[-1]) if self.path and self.path[-1] in edges else None,
            "svg": await anyio.to_thread.run_sync(_picture, chart),
        }


def standings(replay: Replay, conversation: Conversation, workflow: Workflow | None) -> dict[str, Standing]:
    """Without a workflow, its chart is the moves that the journal holds."""
    new = workflow.renamed if workflow else {}
    paths: dict[str, list[Edge]] = {"lifecycle": [], "workflow": []}
    for move in conversation.changes:
        paths[move.chart].append(Edge(move.source, move.trigger, move.target))
    found = {"lifecycle": Standing(LIFECYCLE, conversation.state.value, paths["lifecycle"])}
    if workflow or replay.states:
        chart = workflow.chart if workflow else _chart_of(tuple(replay.states), tuple(replay.edges))
        current = conversation.visit.state if conversation.visit else chart.initial
        path = [Edge(new.get(e.source, e.source), e.trigger, new.get(e.target, e.target)) for e in paths["workflow"]]
        found["workflow"] = Standing(chart, new.get(current, current), path)
    return found


@lru_cache(64)
def _chart_of(states: tuple[str, ...], edges: tuple[Edge, ...]) -> Chart:
    return Chart("workflow", states, edges)


class _Compact(Diagram):
    """For a side panel."""

    @property
    def dot(self) -> str:
        return super().dot.removesuffix("}\n") + "    graph [pad=0.1, nodesep=0.2, ranksep=0.2]\n}\n"


@lru_cache(64)
def _picture(chart: Chart) -> str:
    # Each edge is drawn as often taken, so that its label has room for the count that the page puts there.
    return _Compact(chart, path=chart.edges * 10).svg
