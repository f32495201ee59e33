"""Which workflow moves are legal, and the events that make one."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic_core import ValidationError

from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import CallbackError, Failure, IllegalTransitionError, InputError, TurnCancelledError
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.core.workflow.data import Draft, describe
from agent_fsm.core.workflow.definition import Transition, Workflow
from agent_fsm.runtime import user_code

_SLACK = 0.01
"""A deadline is worked out a moment before its state's entry is stamped."""


class Position:
    """Where a conversation stands in its workflow, at one moment."""

    def __init__(self, workflow: Workflow, conversation: Conversation) -> None:
        self.workflow, self._conversation = workflow, conversation
        self.state = workflow.state(conversation.visit.state if conversation.visit else workflow.chart.initial)

    @cached_property
    def data(self) -> Any:
        return Draft(self.workflow.data, self._conversation.data).value if self.workflow.data else None

    def holds(self, transition: Transition) -> bool:
        if transition.guard is None:
            return True
        data = self.data
        try:
            if inspect.iscoroutine(verdict := transition.guard(data)):  # It would always count as true.
                verdict.close()
                raise TypeError("A guard can't be async.")
            return bool(verdict)
        except Exception as error:
            raise user_code.blame(f"The guard of '{transition.trigger}'", error) from error

    def exits(self, taker: str) -> Iterator[Transition]:
        return (move for move in self.workflow.exits[self.state.name] if taker in move.takers)

    def legal(self, taker: str) -> list[Transition]:
        """For each trigger, the first of its transitions whose guard holds."""
        found: dict[str, Transition] = {}
        for move in self.exits(taker):
            if move.trigger not in found and self.holds(move):
                found[move.trigger] = move
        return list(found.values())

    def choose(self, trigger: str, taker: str) -> Transition:
        """The transition that a trigger takes now. If there is none, the error says why."""
        legal = self.legal(taker)
        if chosen := next((move for move in legal if move.trigger == trigger), None):
            return chosen
        named = [move for move in self.workflow.exits[self.state.name] if move.trigger == trigger]
        if guarded := next((move for move in named if taker in move.takers), None):
            name = getattr(guarded.guard, "__name__", "")
            why = f"its guard{f' {name}' if name.isidentifier() else ''} does not hold."
        elif named:
            why = f"it is taken by '{named[0].takers[0]}', not by '{taker}'."
        else:
            why = f"no such transition leaves it.{suggestion(trigger, [move.trigger for move in self.exits(taker)])}"
        raise IllegalTransitionError(
            f"'{trigger}' is not legal in the state '{self.state.name}': {why} "
            f"Legal now: {', '.join(move.trigger for move in legal) or 'none'}."
        )

    def due(self, trigger: str, now: float) -> Transition:
        """The transition that a stored deadline takes. If a deploy has renamed it, that is whichever is overdue."""
        if not any(move.trigger == trigger for move in self.exits("deadline")):
            overdue = (move for move in self.legal("deadline") if (move.seconds or 0) <= self._elapsed(now))
            trigger = next((move.trigger for move in overdue), trigger)
        return self.choose(trigger, "deadline")

    def is_due(self, trigger: str, now: float) -> bool:
        try:
            return bool(self.due(trigger, now))
        except (IllegalTransitionError, CallbackError):
            return False

    def later_deadline(self, trigger: str, now: float, message_id: str | None) -> list[ev.Event]:
        """A deadline's move was not legal, so the state's next deadline, if it has one, takes its place."""
        elapsed = self._elapsed(now)
        passed = [move.seconds or 0 for move in self.exits("deadline") if move.trigger == trigger]
        past = max((seconds for seconds in passed if seconds <= elapsed), default=elapsed)
        return next_deadline(self.workflow, self.state.name, now - elapsed + _SLACK, message_id, past)

    def _elapsed(self, now: float) -> float:
        assert self._conversation.visit
        return now - self._conversation.visit.entry.time + _SLACK

    def write(self, source: Any, message_id: str) -> list[ev.Event]:
        """The change that copies a payload's fields into the data."""
        if self.workflow.data is None or source is None:
            return []
        draft = Draft(self.workflow.data, self._conversation.data)
        draft.take(source)
        return draft.changes(message_id)

    def take(self, transition: Transition, message_id: str, now: float, error: Failure | None = None) -> list[ev.Event]:
        source, chosen = self.state.name, self.workflow.transitions
        target = self.workflow.chart.fire(source, transition.trigger, lambda index: chosen[index] is transition)
        move = ev.StateChanged(source, transition.trigger, target, error, "workflow", message_id=message_id)
        return [move, *next_deadline(self.workflow, target, now, message_id)]


def next_deadline(
    workflow: Workflow, state: str, entered: float, message_id: str | None, past: float = 0
) -> list[ev.Event]:
    """Set the soonest of a state's deadlines that is more than `past` seconds from its entry."""
    timed = [(move.seconds, move.trigger) for move in workflow.exits[state] if move.seconds and move.seconds > past]
    if not timed:
        return []
    seconds, trigger = min(timed, key=lambda pair: pair[0])
    return [ev.DeadlineSet(trigger, entered + seconds, message_id=message_id)]


def ring(workflow: Workflow | None, conversation: Conversation, now: float) -> list[ev.Event]:
    """Queue the move of a deadline that has passed, and deny any calls that would hold it up."""
    visit = conversation.visit
    if not (workflow and visit and (deadline := visit.deadline) and deadline.at <= now):
        return []
    id, move = f"deadline-{deadline.seq}", ev.Move(deadline.trigger, visit=visit.entry.seq)
    events = decisions.accept(conversation, ev.MessageAccepted(message_id=id, move=move, when_busy="steer"), None)
    position = Position(workflow, conversation)
    if conversation.state is not AgentState.AWAITING_APPROVAL or position.is_due(move.trigger, now):
        return events + decisions.deny_pending(conversation, decisions.DEADLINE_PASSED)
    dropped = Failure.of(TurnCancelledError(f"The deadline '{move.trigger}' passed, but its move was not legal."))
    return [
        *events,
        ev.TurnEnded(ev.Status.CANCELLED, dropped, message_id=id),
        *position.later_deadline(move.trigger, now, id),
    ]


def parse_payload(transition: Transition, text: str | bytes) -> Any:
    if transition.payload is None:
        return None
    try:
        return transition.payload.model_validate_json(text, by_name=True)
    except ValidationError as error:
        raise InputError(f"The payload of '{transition.trigger}' is not valid. {describe(error)}") from error
