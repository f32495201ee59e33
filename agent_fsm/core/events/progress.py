"""A turn's progress, which only its owner appends."""

from dataclasses import field

from agent_fsm.core.errors import Failure
from agent_fsm.core.events.base import Event
from agent_fsm.core.frozen import frozen
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, ToolCall, ToolResult, Usage
from agent_fsm.core.values import (
    Approval,
    Omission,
    RequestRecord,
    Status,
)


@frozen
class TurnStarted(Event):
    """A process took the next message. Its `seq` is the epoch that fences any earlier owner."""

    owner: str
    checks: bool | None = None
    """True if it has `turn_start` hooks, so that the message is withheld unless it passes them."""


@frozen
class TurnResumed(Event):
    """A process took over the turn, after a decision or a crash. Its `seq` is the new epoch."""

    owner: str
    alone: bool | None = None
    """True if its host resumes no other crashed turn beside it, so that one more crash can be blamed on it."""
    checks: bool | None = None


@frozen
class ChildProgressed(Event):
    """A tool or an action of a child succeeded after a crash, so that crash is not held against the turn."""


@frozen
class MessageChecked(Event):
    """The `turn_start` hooks passed the turn's message."""


@frozen
class RequestStopped(Event):
    """A `before_model` hook did not pass a request, so all that the turn added since the last reply is withheld."""


@frozen
class ClaimsReleased(Event):
    """A host that is still alive gave up the turn, and the live objects of its messages."""

    owner: str


@frozen
class MessageJoined(Event):
    """A steering message entered the running turn, whose outcome it will share."""

    message_id: str = field(kw_only=True)
    turn: str


@frozen
class ModelPrompted(Event):
    """The machine spoke to the model as the user: a state's prompt, or a correction of invalid output."""

    text: str
    correction: bool = False


@frozen
class ModelResponded(Event):
    """A model call gave a reply, or was interrupted part way through one."""

    message: AssistantMessage
    model: str
    attempt: int
    seconds: float
    usage: Usage = NO_USAGE
    estimated_tokens: int | None = None
    """What counts against token limits when the server reported no usage."""
    request: RequestRecord | None = field(default=None, repr=False, compare=False)
    """Here and on the other outcomes of a model call, what `model_calls` rebuilds its request from."""
    edited: bool | None = field(default=None, repr=False, compare=False)
    """True if a hook replaced the model's own reply, which is not kept."""


@frozen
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
    request: RequestRecord | None = field(default=None, repr=False, compare=False)


@frozen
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


@frozen
class HistorySummarised(Event):
    """From here on, the model sees this text in place of the first `exchanges` exchanges."""

    text: str
    exchanges: int
    usage: Usage = NO_USAGE
    first: int | None = None
    """If it stands for steps of the next exchange too, the index in the history at which they end."""
    request: RequestRecord | None = field(default=None, repr=False, compare=False)


@frozen
class SummaryFailed(Event):
    """No summary could be made, so the model sees what it saw before."""

    error: Failure
    usage: Usage | None = None
    request: RequestRecord | None = field(default=None, repr=False, compare=False)


@frozen
class ToolStarted(Event):
    """A tool is about to run. If no result follows, its outcome is unknown."""

    call_id: str
    name: str
    arguments: str
    idempotent: bool | None = field(default=None, repr=False, compare=False)
    """True if the tool is. An agent says so only when it finishes, and format 1 never does."""


@frozen
class ToolFinished(Event):
    """A call got its one result, whether or not the tool ran."""

    result: ToolResult
    seconds: float | None = None
    usage: Usage | None = None
    """What the tool spent, if it is another agent."""
    estimated_tokens: int | None = None
    idempotent: bool | None = field(default=None, repr=False, compare=False)
    """True if the tool is another agent, and all that it ran is idempotent."""
    edited: bool | None = field(default=None, repr=False, compare=False)
    """True if a hook replaced the tool's own result, which is not kept."""


@frozen
class UsageAdded(Event):
    """Usage that no other event holds: that of `Agent.run`, or of a call that was cut off before any text."""

    usage: Usage
    estimated_tokens: int | None = None


@frozen
class KeyUsed(Event):
    """An idempotent tool or action read its key. So it is safe to resume, but not to ask for again."""

    name: str


@frozen
class ToolFinishedLate(Event):
    """A thread returned after its call had been given up. The model does not see this."""

    result: ToolResult


@frozen
class ApprovalRequested(Event):
    """A call needs a decision. If a child made it, `call_id` is that child's call or branch."""

    approval: Approval
    call_id: str
    changed_call: ToolCall | None = None
    """The call that is to be approved, if a hook changed the model's."""
    expires: float | None = None
    """The next deadline of the child that asks."""


@frozen
class ApprovalsWithdrawn(Event):
    """A paused child's deadline passed. It is driven again, and whatever still waits is asked for anew."""

    call_id: str


@frozen
class TimerSet(Event):
    """When the conversation next needs its timer, as a paused child's deadline comes first or no longer does."""

    at: float | None = None


@frozen
class TurnEnded(Event):
    """A message got its one outcome. A message that was withdrawn or that steered gets one too."""

    message_id: str = field(kw_only=True)
    status: Status
    error: Failure | None = None
