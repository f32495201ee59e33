"""Chart coverage for a whole store."""

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from agent_fsm.core.events import Assignment
from agent_fsm.coverage import Coverage, StateTotals
from agent_fsm.runtime.archive import Archive
from agent_fsm.server import inputs, outputs, wire
from agent_fsm.server.digests import Digests
from agent_fsm.server.queries import WorkflowOf
from agent_fsm.server.routes import route
from agent_fsm.stores.base import ConversationInfo, Store


class StoreCoverage:
    def __init__(self, store: Store, workflow: WorkflowOf) -> None:
        self._store, self._workflow = store, workflow
        self._each = Digests(self._read)
        self._working = anyio.Lock()  # A second request then finds what the first has read.

    @route("GET", "/coverage", "operator", {200: outputs.Coverage})
    async def coverage(self, request: Request, query: inputs.Sample) -> Response:
        """The states and transitions that the newest conversations took, with counts, time and cost."""
        async with self._working:
            infos = [info async for info in Archive(self._store).scan() if self._is_counted(info)]
            newest = sorted(infos, key=lambda info: -info.updated)[: query.limit]
            parts = list((await self._each.of(newest)).values())
            # The drawing is a child process, and the first cost loads the price list.
            return wire.json_response(await anyio.to_thread.run_sync(self._add_up, parts, len(infos)))

    def _is_counted(self, info: ConversationInfo) -> bool:
        is_ours = self._workflow(None if info.agent is None else Assignment(info.agent)) is self._workflow(None)
        return is_ours and info.parent is None and info.workflow_state is not None

    async def _read(self, info: ConversationInfo) -> Coverage:
        coverage = Coverage()
        coverage.add(await self._store.read(info.id))
        return coverage

    def _add_up(self, parts: list[Coverage], stored: int) -> outputs.Coverage:
        total = Coverage(workflow := self._workflow(None))
        for part in parts:
            total.add(part)
        is_drawn = workflow or total.states
        names = [*total.chart.states, *total.states] if is_drawn else []
        innermost = [name for name in dict.fromkeys(names) if name not in total.chart.children]
        return {
            "conversations": total.conversations,
            "stored": stored,
            "states": [_state(name, total.states.get(name, StateTotals())) for name in innermost],
            "moves": [
                {"source": move.source, "trigger": move.trigger, "target": move.target, "count": count}
                for move, count in total.moves.items()
            ],
            "svg": total.diagram().svg if is_drawn else None,
        }


def _state(name: str, totals: StateTotals) -> outputs.StateTotals:
    return {
        "name": name,
        "visits": totals.visits,
        "seconds": totals.seconds,
        "tokens": totals.usage.total_tokens,
        "cost": totals.usage.cost,
        "failures": totals.failures,
        "resting": totals.resting,
    }
