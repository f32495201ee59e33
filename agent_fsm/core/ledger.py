"""The record of a conversation's messages: how each ended, and the places that an edit can go back to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from agent_fsm.core import events as ev
from agent_fsm.core.errors import Failure
from agent_fsm.core.messages import NO_USAGE, Usage
from agent_fsm.core.turn import Answer, Unanswered
from agent_fsm.core.visit import Dialogue


@dataclass(slots=True)
class Outcome:
    """How a message ended. Its turn's part of the history is `start:end`, as the history was then."""

    status: ev.Status
    error: Failure | None
    start: int
    end: int
    workflow_path: tuple[str, ...]
    seq: int
    """The number of its `TurnEnded`."""
    turn: str | None = None
    """The turn that it started or joined. A message that was withdrawn has none."""
    usage: Usage = NO_USAGE
    answers: tuple[Answer, ...] = ()
    overrides: ev.Overrides | None = None
    tokens: int = 0

    @property
    def workflow_state(self) -> str | None:
        return self.workflow_path[-1] if self.workflow_path else None


class Mark(NamedTuple):
    """How the dialogue stood just before an event."""

    seq: int
    length: int
    """That of the history."""
    message: ev.MessageAccepted | None = None
    """The message whose turn it was."""
    unanswered: Unanswered | None = None
    dialogue: Dialogue = Dialogue.NOT_PROMPTED
    answered_at: int | None = None
    answer: tuple[str, str] | None = None


class Effect(NamedTuple):
    """Something that no edit can take back."""

    seq: int = 0
    what: str = ""


@dataclass(slots=True)
class Ledger:
    accepted: dict[str, ev.MessageAccepted] = field(default_factory=dict)
    visible: dict[str, Mark | None] = field(default_factory=dict)
    """The messages that have left the queue and are not rewound, in order, and where each began.

    One that has no place in the history, such as one that was withdrawn, has None.
    """
    answers: dict[int, Mark] = field(default_factory=dict)
    """The model's answers, by their index in the history."""
    stops: dict[int, Mark] = field(default_factory=dict)
    """Turns that ended with work left, by the length of the history that they left."""
    unfinished: tuple[Answer, ...] = ()
    """In a workflow, the replies that were cut off or rejected."""
    denied: frozenset[str] = frozenset()
    """The calls that did not run because a person refused them."""
    side_effect: Effect = Effect()
    """The latest tool, action or branch that is not known to be idempotent."""
    workflow_change: Effect = Effect()
    """The latest move, or change to the data."""

    def cut(self, length: int) -> None:
        """The history has been cut to this length."""
        self.answers = {index: mark for index, mark in self.answers.items() if index < length}
        self.stops = {end: mark for end, mark in self.stops.items() if end <= length}
        for id, mark in self.visible.items():
            if mark and mark.length > length:
                self.visible[id] = None
