"""The fold of one stay in a workflow state: its pending actions, its dialogue and its deadline."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self, get_args

from agent_fsm.core import events as ev
from agent_fsm.core.errors import LimitError, ResumeError, TurnCancelledError
from agent_fsm.core.progress import Progress

_CUT_OFF = {kind.__name__ for kind in (ResumeError, LimitError, TurnCancelledError)}
"""Errors that stop an action from outside, so that nobody knows how far it got."""


@dataclass(frozen=True, slots=True)
class PendingAction:
    """An action that has yet to succeed."""

    kind: ev.Action
    progress: Progress = Progress.NOT_STARTED
    start: ev.ActionStarted | None = None
    """The first start of the try that is running. A restart after a crash is the same try."""
    doubtful_start: ev.ActionStarted | None = None
    """The first start whose outcome is unknown. A repeat takes its idempotency key from this."""


class Dialogue(Enum):
    """How far the state's exchange with the model has got."""

    NOT_PROMPTED = auto()
    PROMPTED = auto()
    ANSWERED = auto()


_ON_ENTRY = {kind: PendingAction(kind) for kind in get_args(ev.Action)}


@dataclass(slots=True)
class Visit:
    """One stay in a workflow state.

    The fold does not know the workflow. So every kind of action starts out pending, and
    `next_step` passes over those that the states don't have.
    """

    state: str
    entry: ev.StateChanged | ev.WorkflowStarted
    pending: dict[str, PendingAction]
    """By kind: the last state's `on_exit`, then this state's `on_enter` and `run`."""
    dialogue: Dialogue = Dialogue.NOT_PROMPTED
    deadline: ev.DeadlineSet | None = None
    """The deadline that needs a timer. Once it has passed, it is a request in the queue instead."""

    @classmethod
    def begin(cls, state: str, entry: ev.StateChanged | ev.WorkflowStarted) -> Self:
        return cls(state, entry, {**_ON_ENTRY})

    def copy(self) -> "Visit":
        return Visit(self.state, self.entry, {**self.pending}, self.dialogue, self.deadline)

    @property
    def running(self) -> PendingAction | None:
        actions = self.pending.values()
        return next((action for action in actions if action.progress is Progress.RUNNING), None)

    def start_action(self, event: ev.ActionStarted) -> None:
        action = self.pending.get(event.action, _ON_ENTRY[event.action])
        self.pending[event.action] = PendingAction(
            event.action, Progress.RUNNING, action.start or event, action.doubtful_start
        )

    def finish_action(self, event: ev.ActionFinished) -> None:
        """Entry and work stay pending until they succeed. A state that was left gets one try."""
        action = self.pending.pop(event.action, None)
        if action is None or event.error is None or event.action == "on_exit":
            return
        if event.error.kind in _CUT_OFF:
            doubtful = action.doubtful_start or action.start
            action = replace(
                action, progress=Progress.IN_DOUBT, start=None, doubtful_start=doubtful
            )
        else:
            action = PendingAction(event.action, Progress.FAILED)
        self.pending[event.action] = action

    def receive_message(self) -> None:
        """A user's message is new work for the state's `run`, or for its model."""
        self.pending.setdefault("run", _ON_ENTRY["run"])
        if self.dialogue is Dialogue.ANSWERED:
            self.dialogue = Dialogue.PROMPTED

    def end_turn(self) -> None:
        """A prompt that got no answer is put again in the next turn."""
        if self.dialogue is Dialogue.PROMPTED:
            self.dialogue = Dialogue.NOT_PROMPTED

    def skip_entry(self) -> None:
        self.pending.pop("on_exit", None)
        self.pending.pop("on_enter", None)


DEADLINE_EVENTS = frozenset(
    {ev.StateChanged, ev.MessageAccepted, ev.JournalCopied, ev.DeadlineSet, ev.TimerSet}
)
"""The only kinds of event for which `replaces_deadline` can be true."""


def replaces_deadline(event: ev.Event) -> bool:
    """Whether the deadline that was set before this event no longer needs a timer.

    The fold and the stores' index of deadlines both go by this.
    """
    if type(event) is ev.StateChanged:
        return event.chart == "workflow"
    if type(event) is ev.MessageAccepted:
        return event.is_deadline
    if type(event) is ev.JournalCopied:
        return not event.resumed
    return type(event) in (ev.DeadlineSet, ev.TimerSet)


def timer_after(event: ev.Event) -> float | None:
    """When the timer is due, after an event that replaces the deadline."""
    return event.at if isinstance(event, ev.DeadlineSet | ev.TimerSet) else None
