"""Where a conversation stands in its workflow: which moves are legal, and the events that make one."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import ValidationError

from agent_fsm.core import events as ev
from agent_fsm.core import patches
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import (
    Failure,
    IllegalTransitionError,
    InputError,
    LimitError,
    WorkflowFinishedError,
)
from agent_fsm.core.visit import PendingAction, Trail, Visit
from agent_fsm.core.workflow import schedule
from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.core.workflow.data import Draft, describe, read
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import GuardError, Transition


class Position:
    """A conversation in its workflow, at one moment. Guards and `after` functions run here, and no other user code."""

    def __init__(self, workflow: Workflow, conversation: Conversation) -> None:
        self.workflow = workflow
        self.conversation = conversation
        self.state = workflow.state(conversation.workflow_state or workflow.chart.initial)
        self._data: Any = None

    @property
    def path(self) -> tuple[str, ...]:
        return self.workflow.chart.paths[self.state.name]

    @property
    def has_ended(self) -> bool:
        return self.state.name in self.workflow.endings

    @property
    def when_busy(self) -> ev.WhenBusy | None:
        states = reversed(self.workflow.paths[self.state.name])
        return next((state.when_busy for state in states if state.when_busy), None)

    @property
    def data(self) -> Any:
        if self._data is None and self.workflow.data:
            self._data = read(self.workflow.data, self.conversation.data)
        return self._data

    def holds(self, transition: Transition) -> bool:
        if transition.guard is None:
            return True
        data = self.data
        try:
            verdict = transition.guard(data)
            if inspect.iscoroutine(verdict):  # It would always count as true.
                verdict.close()
                raise TypeError("A guard can't be async.")
            return bool(verdict)
        except Exception as error:
            kind = type(error).__name__  # Its text may hold secrets.
            raise GuardError(f"The guard of '{transition.trigger}' raised {kind}.") from error

    def exits(self, taker: str) -> Sequence[Transition]:
        return self.workflow.exits[self.state.name].get(taker, ())

    def first(self, taker: str) -> Transition | None:
        """The first transition whose guard holds, whatever its trigger."""
        for transition in self.exits(taker):
            if self.holds(transition):
                return transition
        return None

    def legal(self, taker: str) -> list[Transition]:
        """For each trigger, the first of its transitions whose guard holds."""
        found: dict[str, Transition] = {}
        for transition in self.exits(taker):
            if transition.trigger not in found and self.holds(transition):
                found[transition.trigger] = transition
        return list(found.values())

    def choose(self, trigger: str, taker: str) -> Transition:
        """The transition that a trigger takes now. If there is none, the error says why."""
        for transition in self.exits(taker):
            if transition.trigger == trigger and self.holds(transition):
                return transition
        legal = ", ".join(transition.trigger for transition in self.legal(taker)) or "none"
        raise IllegalTransitionError(
            f"'{trigger}' is not legal in the state '{self.state.name}': "
            f"{self._why_not(trigger, taker)} Legal now: {legal}."
        )

    def _why_not(self, trigger: str, taker: str) -> str:
        exits = self.workflow.exits[self.state.name].values()
        named = [each for taken in exits for each in taken if each.trigger == trigger]
        guarded = next((each for each in named if taker in each.takers), None)
        if guarded:
            name = f" {guarded.guard_name}" if guarded.guard_name else ""
            return f"its guard{name} does not hold."
        if named:
            return f"it is taken by '{named[0].takers[0]}', not by '{taker}'."
        triggers = [transition.trigger for transition in self.exits(taker)]
        return f"no such transition leaves it.{suggestion(trigger, triggers)}"

    def finished_error(self) -> WorkflowFinishedError:
        return WorkflowFinishedError(
            f"The workflow has ended in '{self.state.name}'. "
            "Start a new conversation, or fork this one."
        )

    def start(self, now: float, message_id: str) -> list[ev.Event]:
        """The events that enter the first state."""
        model, path = self.workflow.data, self.path
        data = Draft(model, {}).dump() if model else {}
        started = ev.WorkflowStarted(path[-1], data, path[:-1] or None, message_id=message_id)
        return [started, *schedule.announce(self._deadlines(path, now, data), message_id)]

    def rename(self, visit: Visit, now: float, message_id: str) -> list[ev.Event]:
        """The events that bring a stored conversation up to a new name for its state, or new parents."""
        workflow, name, parents = self.workflow, self.state.name, self.path[:-1]
        if visit.parents == parents:
            return [ev.StateRenamed(name, message_id=message_id)]
        last_names = {workflow.renamed.get(each, each): each for each in visit.parents}
        renamed = ev.StateRenamed(
            name, {parent: last_names.get(parent) for parent in parents}, message_id=message_id
        )
        deadlines = schedule.regrouped(workflow, visit, now, self.conversation.data)
        return [renamed, *schedule.announce(deadlines, message_id)]

    def move(
        self, transition: Transition, now: float, payload: Any = None, error: Failure | None = None
    ) -> list[ev.Event]:
        """The events that take a transition: the payload's write, the move and the next deadline."""
        workflow, chart, source = self.workflow, self.workflow.chart, self.state.name
        turn, visit, data = self.conversation.turn, self.conversation.visit, self.conversation.data
        assert turn and visit, "the workflow moves only in a turn, once it has started"
        lap, limit = (source, transition.trigger), workflow.max_laps
        if limit is not None and turn.laps.get(lap, 0) >= limit:
            raise LimitError(
                f"The workflow is going round in circles: {_cycle(visit.trail, lap)}, "
                f"{limit} times (max_laps)."
            )
        events: list[ev.Event] = []
        if visit.parents != workflow.parents[source]:  # A deploy came in the middle of a step.
            events = self.rename(visit, now, turn.id)
            visit = visit.copy()
            visit.schedule = next((e for e in events if type(e) is ev.DeadlineSet), None)
        if workflow.data and payload is not None:
            draft = Draft(workflow.data, data)
            draft.take(payload)
            events += draft.changes(data, turn.id)

        target = workflow.target(source, transition)
        left: tuple[str, ...] = ()
        entered: tuple[str, ...] = (target,)
        if chart.children:
            edge = workflow.edge(source, transition)
            target = chart.landing(edge, self._last_in(target, visit) if edge.history else None)
            left, entered = chart.crossing(source, edge, target)
        events.append(
            ev.StateChanged(
                source,
                transition.trigger,
                target,
                error,
                "workflow",
                left[1:] or None,
                entered[:-1] or None,
                message_id=turn.id,
            )
        )
        if not (workflow.timed or visit.schedule):
            return events
        for event in events:
            if type(event) is ev.DataChanged:
                data = patches.apply(data, event.patch)
        kept = chart.paths[target][: -len(entered)]
        running = [each for each in schedule.current(workflow, visit) if each.parent in kept]
        return events + schedule.announce([*self._deadlines(entered, now, data), *running], turn.id)

    def _last_in(self, parent: str, visit: Visit) -> str | None:
        """The innermost state in which a parent was last left, or is being left now."""
        if parent in self.path:
            return self.state.name
        chart, trail = self.workflow.chart, visit.trail
        while trail:
            state = self.workflow.find(trail.move.source)
            if state and parent in chart.paths[state.name]:
                return chart.innermost(state.name)
            trail = trail.earlier
        return None

    def _deadlines(
        self, entered: Sequence[str], now: float, data: dict[str, Any]
    ) -> Iterator[ev.Deadline]:
        """The deadlines that entering some states sets, from the inside out."""
        for name in reversed(entered):
            state = self.workflow.states[name]
            yield from schedule.of(self.workflow, state, now, None if state.on_enter else data)

    def reschedule(self, finished: PendingAction, message_id: str) -> list[ev.Event]:
        """An exit or entry action has succeeded, so read the `after` functions that may depend on it."""
        workflow, visit = self.workflow, self.conversation.visit
        assert visit, "actions run only in a workflow"
        entered = {*(visit.entry.entered or ()), self.state.name, finished.parent}
        before = schedule.current(workflow, visit)
        deadlines: list[ev.Deadline] = []
        for state in reversed(workflow.paths[self.state.name]):
            parent = state.name if state.states else None
            own = [each for each in before if each.parent == parent]
            if state.name in entered and not (state.on_enter and visit.action("on_enter", parent)):
                read_now = schedule.of(workflow, state, visit.entry.time, self.conversation.data)
                own = [each for each in own if each.seconds]
                own += [each for each in read_now if not each.seconds]
            deadlines += own
        return [] if set(deadlines) == set(before) else schedule.announce(deadlines, message_id)


def parse_payload(transition: Transition, text: str | bytes) -> Any:
    if transition.payload is None:
        return None
    try:
        return transition.payload.model_validate_json(text, by_name=True)
    except ValidationError as error:
        raise InputError(
            f"The payload of '{transition.trigger}' is not valid. {describe(error)}"
        ) from error


def _cycle(trail: Trail | None, edge: tuple[str, str]) -> str:
    """The moves since an edge was last taken."""
    hops = []
    while trail:
        move = trail.move
        hops.append(f" --{move.trigger}--> {move.target}")
        trail = None if (move.source, move.trigger) == edge else trail.earlier
    return edge[0] + "".join(reversed(hops))
