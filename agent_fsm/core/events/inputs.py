"""Inputs, which any process may append."""

from dataclasses import field
from typing import Any, Literal

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.events.base import Event, WhenBusy
from agent_fsm.core.frozen import frozen
from agent_fsm.core.messages import AssistantMessage, Message, UserMessage
from agent_fsm.core.values import (
    MoveRequest,
    Overrides,
)


@frozen
class MessageAccepted(Event):
    """A message joined the queue. One with no text asks for a regeneration, a move or a start."""

    message_id: str = field(kw_only=True)
    text: str | None = None
    images: tuple[str, ...] | None = field(default=None, repr=False)
    metadata: dict[str, Any] | None = None
    files: tuple[Attachment, ...] | None = field(default=None, repr=False, kw_only=True)
    when_busy: WhenBusy | None = None
    overrides: Overrides | None = None
    move: MoveRequest | None = None
    holder: str | None = None
    """The process that holds the live objects, such as hooks, that came with the message."""
    role: Literal["user", "assistant"] | None = None
    """Whose words they are, if they are only to be added to the history."""
    regenerate: bool | None = None
    """True if its turn repeats the last model call. The reply to that leaves the history as the turn starts."""

    def said(self) -> Message:
        """Its words, as the history has them."""
        if self.role == "assistant":
            return AssistantMessage(self.text or "")
        return UserMessage(self.text or "", self.images or (), self.files or ())

    @property
    def is_deadline(self) -> bool:
        """Whether it has no sender, and asks for the move of a deadline that has passed."""
        return self.move is not None and self.move.visit is not None


@frozen
class CancelRequested(Event):
    """Someone asked for the running turn to end."""

    reason: str


@frozen
class ApprovalDecided(Event):
    """A person approved or denied a call."""

    approval_id: str
    approved: bool
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    """Arguments to run the call with, in place of the model's."""


@frozen
class Rewound(Event):
    """The history went back to just before a message. The workflow's state and data did not."""

    message_id: str = field(kw_only=True)
    forced: bool | None = None
    """True if it passed a side effect, a move or a change to the data."""


@frozen
class LabelsChanged(Event):
    """The conversation has these labels from here on, and no others."""

    labels: dict[str, str]


@frozen
class HistoryImported(Event):
    """The conversation began with an existing history."""

    messages: tuple[Message, ...]


@frozen
class ConversationLinked(Event):
    """The conversation serves a tool call or a branch of another one, which drives it."""

    parent: str


@frozen
class JournalCopied(Event):
    """All before this was copied, by a fork or an import. No host's claim carries over."""

    resumed: bool
    """If not, the workflow's deadline lapses and its entry and exit actions count as done."""
    parent: str | None = None


@frozen
class AgentAssigned(Event):
    """A migration gave the conversation to `agent`. Nothing else changed."""
