"""What can happen in a conversation. A journal is a list of these, and everything else is its fold.

The class and field names are the stored format: see `stores/codec.py` before changing one.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import Failure
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, Message, ToolCall, ToolResult, Usage
from agent_fsm.core.patches import Patch
from agent_fsm.core.values import Approval as Approval
from agent_fsm.core.values import Assignment as Assignment
from agent_fsm.core.values import Deadline as Deadline
from agent_fsm.core.values import MoveRequest as MoveRequest
from agent_fsm.core.values import Omission as Omission
from agent_fsm.core.values import Overrides as Overrides
from agent_fsm.core.values import Status as Status

WhenBusy: TypeAlias = Literal["queue", "steer", "interrupt", "reject"]
Action: TypeAlias = Literal["on_exit", "on_enter", "run"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """Something that happened in a conversation."""

    seq: int = field(default=0, compare=False)
    """Its place in the journal, from 1. It is 0 on events that are live only: deltas and the move to Closed."""
    time: float = field(default=0.0, repr=False, compare=False)
    """When it was appended, in seconds since the epoch."""
    message_id: str | None = None
    """The message that it concerns. A turn's events carry the id of the message that started it."""
    continues: bool | None = field(default=None, repr=False, compare=False)
    """True if it was decided together with the event before it. A fork never cuts between the two."""
    agent: Assignment | None = field(default=None, repr=False, compare=False)
    """The conversation's agent from here on. Only a first event has it, and one at which the agent changes."""


@dataclass(frozen=True, slots=True)
class StateChanged(Event):
    """A move along one edge of the lifecycle chart or of the workflow, between innermost states."""

    source: str
    trigger: str
    target: str
    error: Failure | None = None
    chart: Literal["lifecycle", "workflow"] = "lifecycle"
    left: tuple[str, ...] | None = field(default=None, repr=False)
    """The parents that it left, from the inside out."""
    entered: tuple[str, ...] | None = field(default=None, repr=False)
    """The parents that it entered, from the outside in."""

    def __str__(self) -> str:
        return f"{self.source} --{self.trigger}--> {self.target}" + (
            f" ({self.error})" if self.error else ""
        )


# Inputs: any process may append these.


@dataclass(frozen=True, slots=True)
class MessageAccepted(Event):
    """A message joined the queue. One with no text asks the workflow to move, or to start."""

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

    @property
    def is_deadline(self) -> bool:
        """Whether it has no sender, and asks for the move of a deadline that has passed."""
        return self.move is not None and self.move.visit is not None


@dataclass(frozen=True, slots=True)
class CancelRequested(Event):
    """Someone asked for the running turn to end."""

    reason: str


@dataclass(frozen=True, slots=True)
class ApprovalDecided(Event):
    """A person approved or denied a call."""

    approval_id: str
    approved: bool
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    """Arguments to run the call with, in place of the model's."""


@dataclass(frozen=True, slots=True)
class HistoryImported(Event):
    """The conversation began with an existing history."""

    messages: tuple[Message, ...]


@dataclass(frozen=True, slots=True)
class ConversationLinked(Event):
    """The conversation serves a tool call or a branch of another one, which drives it."""

    parent: str


@dataclass(frozen=True, slots=True)
class JournalCopied(Event):
    """All before this was copied, by a fork or an import. No host's claim carries over."""

    resumed: bool
    """If not, the workflow's deadline lapses and its entry and exit actions count as done."""
    parent: str | None = None


@dataclass(frozen=True, slots=True)
class AgentAssigned(Event):
    """A migration gave the conversation to `agent`. Nothing else changed."""


# Progress: only the turn's owner appends these.


@dataclass(frozen=True, slots=True)
class TurnStarted(Event):
    """A process took the next message. Its `seq` is the epoch that fences any earlier owner."""

    owner: str
    checks: bool | None = None
    """True if it has `turn_start` hooks, so that the message is withheld unless it passes them."""


@dataclass(frozen=True, slots=True)
class TurnResumed(Event):
    """A process took over the turn, after a decision or a crash. Its `seq` is the new epoch."""

    owner: str
    alone: bool | None = None
    """True if its host resumes no other crashed turn beside it, so that one more crash can be blamed on it."""
    checks: bool | None = None


@dataclass(frozen=True, slots=True)
class ChildProgressed(Event):
    """A tool or an action of a child succeeded after a crash, so that crash is not held against the turn."""


@dataclass(frozen=True, slots=True)
class MessageChecked(Event):
    """The `turn_start` hooks passed the turn's message."""


@dataclass(frozen=True, slots=True)
class RequestStopped(Event):
    """A `before_model` hook did not pass a request, so all that the turn added since the last reply is withheld."""


@dataclass(frozen=True, slots=True)
class ClaimsReleased(Event):
    """A host that is still alive gave up the turn, and the live objects of its messages."""

    owner: str


@dataclass(frozen=True, slots=True)
class MessageJoined(Event):
    """A steering message entered the running turn, whose outcome it will share."""

    message_id: str = field(kw_only=True)
    turn: str


@dataclass(frozen=True, slots=True)
class ModelPrompted(Event):
    """The machine spoke to the model as the user: a state's prompt, or a correction of invalid output."""

    text: str
    correction: bool = False


@dataclass(frozen=True, slots=True)
class ModelResponded(Event):
    """A model call gave a reply, or was interrupted part way through one."""

    message: AssistantMessage
    model: str
    attempt: int
    seconds: float
    usage: Usage = NO_USAGE
    estimated_tokens: int | None = None
    """What counts against token limits when the server reported no usage."""


@dataclass(frozen=True, slots=True)
class ModelFailed(Event):
    """A model call failed. Drop the deltas of its attempt."""

    error: Failure
    model: str
    attempt: int
    usage: Usage = NO_USAGE
    retry_in: float | None = None
    """Seconds until the next attempt, if there will be one."""
    fallback: str | None = None
    """The model that takes over for the rest of the turn, if this one is exhausted."""
    give_up_at: float | None = None
    """When the wait for an outage or a rate limit ends. Until then, the attempt may queue past `retry_in`."""


@dataclass(frozen=True, slots=True)
class ContextTrimmed(Event):
    """A request was refused, and is tried again with less in view. That lasts if a reply follows."""

    model: str
    exchanges: int
    """How many whole exchanges are left out."""
    first: int | None = None
    """The index in the history before which only the task is shown."""
    results: int | None = None
    """The index before which tool results are markers."""
    omitted: tuple[Omission, ...] | None = None
    summary: int | None = None
    """The number of a `HistorySummarised` whose text is left out."""
    refusal: str | None = None
    """The kind of error that it is meant to cure."""


@dataclass(frozen=True, slots=True)
class HistorySummarised(Event):
    """From here on, the model sees this text in place of the first `exchanges` exchanges."""

    text: str
    exchanges: int
    usage: Usage = NO_USAGE
    first: int | None = None
    """If it stands for steps of the next exchange too, the index in the history at which they end."""


@dataclass(frozen=True, slots=True)
class SummaryFailed(Event):
    """No summary could be made, so the model sees what it saw before."""

    error: Failure
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class ToolStarted(Event):
    """A tool is about to run. If no result follows, its outcome is unknown."""

    call_id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ToolFinished(Event):
    """A call got its one result, whether or not the tool ran."""

    result: ToolResult
    seconds: float | None = None
    usage: Usage | None = None
    """What the tool spent, if it is another agent."""
    estimated_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class UsageAdded(Event):
    """Usage that no other event holds: that of `Agent.run`, or of a call that was cut off before any text."""

    usage: Usage
    estimated_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class ToolFinishedLate(Event):
    """A thread returned after its call had been given up. The model does not see this."""

    result: ToolResult


@dataclass(frozen=True, slots=True)
class ApprovalRequested(Event):
    """A call needs a decision. If a child made it, `call_id` is that child's call or branch."""

    approval: Approval
    call_id: str
    changed_call: ToolCall | None = None
    """The call that is to be approved, if a hook changed the model's."""
    expires: float | None = None
    """The next deadline of the child that asks."""


@dataclass(frozen=True, slots=True)
class ApprovalsWithdrawn(Event):
    """A paused child's deadline passed. The turn goes on, and asks again for whatever still waits."""


@dataclass(frozen=True, slots=True)
class TimerSet(Event):
    """When the conversation next needs its timer, as a paused child's deadline comes first or no longer does."""

    at: float | None = None


@dataclass(frozen=True, slots=True)
class TurnEnded(Event):
    """A message got its one outcome. A message that was withdrawn or that steered gets one too."""

    message_id: str = field(kw_only=True)
    status: Status
    error: Failure | None = None


# The workflow.


@dataclass(frozen=True, slots=True)
class WorkflowStarted(Event):
    """The conversation entered the workflow's first state."""

    state: str
    data: dict[str, Any]
    entered: tuple[str, ...] | None = None
    """That state's parents, from the outside in."""


@dataclass(frozen=True, slots=True)
class DataChanged(Event):
    """The workflow's data changed."""

    patch: Patch


@dataclass(frozen=True, slots=True)
class DeadlineSet(Event):
    """Unless the state is left first, `trigger` fires at the time `at`."""

    trigger: str
    at: float
    schedule: tuple[Deadline, ...] | None = field(default=None, repr=False)
    """Every deadline of the state and its parents, soonest first, beginning with this one."""


@dataclass(frozen=True, slots=True)
class ActionStarted(Event):
    """A state's code is about to run."""

    state: str
    action: Action
    parent: str | None = None
    """The state again, as the journal knows it, if it is a parent."""


@dataclass(frozen=True, slots=True)
class ActionFinished(Event):
    """A state's code returned or failed. `text` is what a `run` state answered."""

    action: Action
    text: str | None = None
    error: Failure | None = None
    parent: str | None = None


@dataclass(frozen=True, slots=True)
class StateRenamed(Event):
    """The current workflow state has a new name, or other parents. Nothing moved."""

    state: str
    parents: dict[str, str | None] | None = None
    """If they changed, its parents from the outside in. Each has its last name, or None if it is new."""


# Live only.


@dataclass(frozen=True, slots=True)
class Delta(Event):
    """A piece of a reply. `attempt` numbers the model calls of a turn, from 1."""

    text: str
    attempt: int


@dataclass(frozen=True, slots=True)
class TextDelta(Delta):
    """A piece of the model's text."""


@dataclass(frozen=True, slots=True)
class ReasoningDelta(Delta):
    """A piece of the model's reasoning."""


@dataclass(frozen=True, slots=True)
class ProgressDelta(Delta):
    """A whole line from `context.progress`. It is no part of the reply, and is never merged."""

    call_id: str = ""
    """The tool call that it is about. It is empty for an action or a hook."""


def stamp(event: Event, seq: int, time: float, *, continues: bool = False) -> None:
    """Give a new event its place and time, before anyone else has seen it."""
    object.__setattr__(event, "seq", seq)
    object.__setattr__(event, "time", time)
    if continues:
        object.__setattr__(event, "continues", True)
