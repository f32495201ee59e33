"""Which states and transitions conversations took, how often, and at what cost."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from agent_fsm.core import events as ev
from agent_fsm.core.bills import in_dollars
from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.units import count, duration
from agent_fsm.core.usage import NO_USAGE, Usage
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.diagram import Diagram


@dataclass(frozen=True, slots=True)
class StateTotals:
    """What happened in one innermost state."""

    visits: int = 0
    seconds: float = 0.0
    """From each entry to the exit or, for a conversation that is still there, to its last event."""
    usage: Usage = NO_USAGE
    failures: int = 0
    """Messages that failed here, and failure transitions that were taken."""
    resting: int = 0
    """Conversations that are here now."""

    def __add__(self, other: StateTotals) -> StateTotals:
        return StateTotals(
            self.visits + other.visits,
            self.seconds + other.seconds,
            self.usage if other.usage is NO_USAGE else self.usage + other.usage,
            self.failures + other.failures,
            self.resting + other.resting,
        )

    def lines(self) -> list[str]:
        cost, tokens = self.usage.cost, self.usage.total_tokens
        spent = in_dollars(cost) if cost else count(tokens, "token") if tokens else ""
        counts = (self.failures, "failed"), (self.resting, "here now")
        stops = [f"{number:,} {words}" for number, words in counts if number]
        time = f"{duration(self.seconds / self.visits)} each" if self.seconds else ""
        lines = [", ".join(filter(None, [count(self.visits, "visit"), time])), spent, ", ".join(stops)]
        return list(filter(None, lines))


_VISIT, _FAILURE, _RESTING = StateTotals(visits=1), StateTotals(failures=1), StateTotals(resting=1)


class Coverage:
    """Totals over any number of conversations of one workflow."""

    def __init__(self, workflow: Workflow | None = None) -> None:
        self.conversations = 0
        self.states: dict[str, StateTotals] = {}
        self.moves: Counter[Edge] = Counter()
        """How often each move was made, between innermost states."""
        self._workflow = workflow

    def add(self, other: Iterable[ev.Event] | Coverage) -> None:
        """Count one conversation's journal, or all that another Coverage has counted."""
        if not isinstance(other, Coverage):
            self._add_journal(other)
            return
        self.conversations += other.conversations
        for move, times in other.moves.items():
            self.moves[Edge(self._name(move.source), move.trigger, self._name(move.target))] += times
        for state, totals in other.states.items():
            self._count(self._name(state), totals)

    def _add_journal(self, events: Iterable[ev.Event]) -> None:
        self.conversations += 1
        state, since, now = None, 0.0, 0.0
        for event in events:
            now = event.time
            if type(event) is ev.WorkflowStarted:
                state, since = self._name(event.state), now
                self._count(state, _VISIT)
            elif state is None:
                continue
            elif type(event) is ev.StateChanged and event.chart == "workflow":
                self._count(state, StateTotals(seconds=max(0, now - since), failures=bool(event.error)))
                source, state, since = self._name(event.source), self._name(event.target), now
                self.moves[Edge(source, event.trigger, state)] += 1
                self._count(state, _VISIT)
            elif type(event) is ev.StateRenamed:
                state = self._name(event.state)
            elif type(event) is ev.TurnEnded and event.status is ev.Status.FAILED:
                self._count(state, _FAILURE)
            elif usage := getattr(event, "usage", None):
                self._count(state, StateTotals(usage=usage))
        if state is not None:
            self._count(state, replace(_RESTING, seconds=max(0, now - since)))

    def _name(self, stored: str) -> str:
        state = self._workflow.find(stored) if self._workflow else None
        return state.name if state else stored

    def _count(self, state: str, totals: StateTotals) -> None:
        self.states[state] = self.states[state] + totals if state in self.states else totals

    @property
    def chart(self) -> Chart:
        """The workflow's or, without one, that of the moves that were made."""
        if self._workflow:
            return self._workflow.chart
        states = [*self.states, *(move.source for move in self.moves)]
        return Chart("workflow", dict.fromkeys(states or ["no workflow"]), self.moves)

    @property
    def unvisited(self) -> list[str]:
        """The innermost states that no conversation entered."""
        chart = self.chart
        return [state for state in chart.states if state not in chart.children and state not in self.states]

    @property
    def untaken(self) -> list[Edge]:
        """The transitions that none took. Two that differ only in their guard count as one."""
        chart = self.chart
        taken = {chart.find(move.source, move.trigger, move.target) for move in self.moves}
        known = {replace(chart.edges[index], note="") for index in taken if index is not None}
        return [edge for edge in chart.edges if replace(edge, note="") not in known]

    def diagram(self) -> Diagram:
        """The chart, with each state's totals and each transition's count."""
        notes = {state: totals.lines() for state, totals in self.states.items()}
        return Diagram(self.chart, path=self.moves.elements(), notes=notes)
