"""The fold of one stay in a workflow state: its pending actions, its dialogue and its deadlines.

A visit is to an innermost state. What belongs to a parent, which is its entry action and its
deadlines, is handed on from each visit to the next for as long as that parent is not left.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import get_args

from agent_fsm.core import events as ev
from agent_fsm.core.errors import LimitError, ResumeError, TurnCancelledError
from agent_fsm.core.fan_out import FanOut
from agent_fsm.core.frozen import frozen
from agent_fsm.core.progress import Progress

_CUT_OFF = {kind.__name__ for kind in (ResumeError, LimitError, TurnCancelledError)}
"""Errors that stop an action from outside, so that nobody knows how far it got."""


@frozen
class PendingAction:
    """An action that has yet to succeed."""

    kind: ev.Action
    parent: str | None = None
    """The parent whose action it is. None stands for the innermost state."""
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


@dataclass(slots=True, eq=False, repr=False)
class Trail:
    """The workflow's moves as a linked list, newest first, which a preview can extend for free."""

    move: ev.StateChanged
    earlier: Trail | None


type _Key = str | tuple[str, str]
_ON_ENTRY: dict[_Key, PendingAction] = {kind: PendingAction(kind) for kind in get_args(ev.Action)}


def _key(kind: ev.Action, parent: str | None) -> _Key:
    return kind if parent is None else (kind, parent)


def _listed(actions: list[PendingAction]) -> dict[_Key, PendingAction]:
    return {_key(action.kind, action.parent): action for action in actions}


def _entering(parents: tuple[str, ...]) -> list[PendingAction]:
    entries = [PendingAction("on_enter", parent) for parent in parents]
    return [*entries, _ON_ENTRY["on_enter"], _ON_ENTRY["run"]]


@dataclass(slots=True)
class Visit:
    """One stay in an innermost state.

    The fold does not know the workflow. So every kind of action starts out pending, and
    `next_step` passes over those that the states don't have.
    """

    state: str
    entry: ev.StateChanged | ev.WorkflowStarted
    pending: dict[_Key, PendingAction]
    """In the order in which they run: exits from the inside out, entries from the outside in, `run`."""
    parents: tuple[str, ...] = ()
    trail: Trail | None = field(default=None, compare=False)
    dialogue: Dialogue = Dialogue.NOT_PROMPTED
    answered_at: int | None = None
    """The number of the event that holds the state's latest answer."""
    response: str | None = None
    """A message that was sent after that answer, and that nothing has been done about."""
    schedule: ev.DeadlineSet | None = None
    deadline: ev.DeadlineSet | None = None
    """The same, while it needs a timer. Once it has passed, it is a request in the queue instead."""
    fan_out: FanOut | None = None
    suspended: tuple[ev.Deadline, ...] = ()
    """In a copy that is not resumed, the parents' deadlines, until its first turn sets them again."""

    @staticmethod
    def first(start: ev.WorkflowStarted) -> Visit:
        parents = start.entered or ()
        return Visit(start.state, start, _listed(_entering(parents)), parents)

    def after(self, move: ev.StateChanged) -> Visit:
        """The visit that a move begins."""
        trail = Trail(move, self.trail)
        if not (self.parents or move.entered):
            return Visit(move.target, move, {**_ON_ENTRY}, (), trail)
        left, entered = move.left or (), move.entered or ()
        kept = self.parents[: len(self.parents) - len(left)]
        exits = [_ON_ENTRY["on_exit"], *(PendingAction("on_exit", parent) for parent in left)]
        entries = [each for each in self.pending.values() if each.kind == "on_enter"]
        for action in entries:
            if action.parent and action.progress is not Progress.NOT_STARTED:
                # Its entry failed, so the states inside it were never entered.
                exits = exits[len(self.parents) - self.parents.index(action.parent) :]
                break
        owed = [action for action in entries if action.parent in kept]
        pending = _listed([*exits, *owed, *_entering(entered)])
        return Visit(move.target, move, pending, kept + entered, trail)

    def copy(self) -> Visit:
        return Visit(
            self.state,
            self.entry,
            {**self.pending},
            self.parents,
            self.trail,
            self.dialogue,
            self.answered_at,
            self.response,
            self.schedule,
            self.deadline,
            self.fan_out,
            self.suspended,
        )

    @property
    def running(self) -> PendingAction | None:
        actions = self.pending.values()
        return next((action for action in actions if action.progress is Progress.RUNNING), None)

    def action(self, kind: ev.Action, parent: str | None) -> PendingAction | None:
        return self.pending.get(_key(kind, parent))

    def start_action(self, event: ev.ActionStarted) -> None:
        key = _key(event.action, event.parent)
        action = self.pending.get(key) or PendingAction(event.action)
        self.pending[key] = PendingAction(
            event.action,
            event.parent,
            Progress.RUNNING,
            action.start or event,
            action.doubtful_start,
        )
        self.response = None

    def finish_action(self, event: ev.ActionFinished) -> None:
        """Entry and work stay pending until they succeed. A state that was left gets one try."""
        key = _key(event.action, event.parent)
        action = self.pending.get(key)
        if action is None or event.error is None or event.action == "on_exit":
            self.pending.pop(key, None)
        elif event.error.kind in _CUT_OFF:
            doubtful = action.doubtful_start or action.start
            self.pending[key] = replace(
                action, progress=Progress.IN_DOUBT, start=None, doubtful_start=doubtful
            )
        else:
            self.pending[key] = PendingAction(event.action, event.parent, Progress.FAILED)
        if event.action == "run" and event.error is None:
            self.answered_at = event.seq
            self.fan_out = None

    def start_branches(self, event: ev.BranchesStarted) -> None:
        self.fan_out = FanOut(event)
        self.response = None

    def receive_message(self, message: ev.MessageAccepted) -> None:
        """A user's message is new work for the state's `run`, or for its model."""
        self.pending.setdefault("run", _ON_ENTRY["run"])
        if self.dialogue is Dialogue.ANSWERED:
            self.dialogue = Dialogue.PROMPTED
        if self.answered_at is not None and message.seq > self.answered_at:
            self.response = message.message_id

    def receive_reply(self, event: ev.ModelResponded) -> None:
        self.response = None
        if event.message.is_answer:
            self.dialogue = Dialogue.ANSWERED
            self.answered_at = event.seq

    def prompt(self) -> None:
        """A prompt asks for a new answer, and a correction takes the last one back."""
        self.dialogue = Dialogue.PROMPTED
        self.answered_at = None

    def end_turn(self) -> None:
        """A prompt that got no answer is put again in the next turn."""
        self.response = None
        if self.dialogue is Dialogue.PROMPTED:
            self.dialogue = Dialogue.NOT_PROMPTED

    def rename(self, event: ev.StateRenamed) -> None:
        """A parent that is new counts as entered, and one that is gone has no more to do."""
        self.state = event.state
        if event.parents is None:
            return
        self.parents = tuple(event.parents)
        names = {last: name for name, last in event.parents.items() if last is not None}
        actions = []
        for action in self.pending.values():
            if action.parent is None or action.kind == "on_exit":
                actions.append(action)
            elif action.parent in names:
                actions.append(replace(action, parent=names[action.parent]))
        self.pending = _listed(actions)

    def abandon(self) -> None:
        """A copy that is not resumed owes no entry or exit, and no deadline wakes it.

        A parent's deadline, such as a session's timeout, still binds a copy that is used.
        """
        if self.schedule:
            self.suspended = tuple(each for each in self.schedule.schedule or () if each.parent)
        self.pending = {key: action for key, action in self.pending.items() if key == "run"}
        self.schedule = None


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
