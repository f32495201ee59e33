"""Where a conversation stands in its workflow: which moves are legal, and the events that make one."""

import inspect
from functools import cached_property
from typing import Any

from pydantic_core import ValidationError

from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import (
    CallbackError,
    Failure,
    IllegalTransitionError,
    InputError,
    LimitError,
    WorkflowFinishedError,
)
from agent_fsm.core.turn import Turn
from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.core.workflow.data import Draft, describe, read
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import Transition


class GuardError(CallbackError):
    """A guard raised. The core can't log, so whoever acts on this error logs its cause."""


class Position:
    """A conversation in its workflow, at one moment. Guards run here, and no other user code."""

    def __init__(self, workflow: Workflow, conversation: Conversation) -> None:
        self.workflow = workflow
        self.conversation = conversation
        self.state = workflow.state(conversation.workflow_state or workflow.chart.initial)

    @cached_property
    def data(self) -> Any:
        model = self.workflow.data
        return read(model, self.conversation.data) if model else None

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

    def exits(self, taker: str) -> list[Transition]:
        return [each for each in self.workflow.exits[self.state.name] if taker in each.takers]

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
        named = [each for each in self.workflow.exits[self.state.name] if each.trigger == trigger]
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
        model, name = self.workflow.data, self.state.name
        started = ev.WorkflowStarted(
            name, Draft(model, {}).dump() if model else {}, message_id=message_id
        )
        return [started, *first_deadline(self.workflow, name, now, message_id)]

    def move(
        self, transition: Transition, now: float, payload: Any = None, error: Failure | None = None
    ) -> list[ev.Event]:
        """The events that take a transition: the payload's write, the move and the next deadline."""
        workflow, turn, source = self.workflow, self.conversation.turn, self.state.name
        assert turn, "the workflow moves only in a turn"
        edge, limit = (source, transition.trigger), workflow.max_laps
        if limit is not None and turn.laps.get(edge, 0) >= limit:
            raise LimitError(
                f"The workflow is going round in circles: {_cycle(turn, edge)}, "
                f"{limit} times (max_laps)."
            )
        events: list[ev.Event] = []
        if workflow.data and payload is not None:
            draft = Draft(workflow.data, self.conversation.data)
            draft.take(payload)
            events += draft.changes(self.conversation.data, turn.id)
        target = workflow.chart.fire(
            source, transition.trigger, lambda index: workflow.transitions[index] is transition
        )
        events.append(
            ev.StateChanged(
                source, transition.trigger, target, error, "workflow", message_id=turn.id
            )
        )
        return events + first_deadline(workflow, target, now, turn.id)


def first_deadline(
    workflow: Workflow, state: str, entered: float, message_id: str | None, beyond: float = 0
) -> list[ev.Event]:
    """Set the soonest of a state's deadlines that is more than `beyond` seconds from its entry."""
    timed = [each for each in workflow.exits[state] if (each.seconds or 0) > beyond]
    if not timed:
        return []
    soonest = min(timed, key=lambda transition: transition.seconds or 0)
    return [
        ev.DeadlineSet(soonest.trigger, entered + (soonest.seconds or 0), message_id=message_id)
    ]


def parse_payload(transition: Transition, text: str | bytes) -> Any:
    if transition.payload is None:
        return None
    try:
        return transition.payload.model_validate_json(text, by_name=True)
    except ValidationError as error:
        raise InputError(
            f"The payload of '{transition.trigger}' is not valid. {describe(error)}"
        ) from error


def _cycle(turn: Turn, edge: tuple[str, str]) -> str:
    """The moves since an edge was last taken."""
    hops = []
    trail = turn.trail
    while trail:
        move = trail.move
        hops.append(f" --{move.trigger}--> {move.target}")
        trail = None if (move.source, move.trigger) == edge else trail.earlier
    return edge[0] + "".join(reversed(hops))
