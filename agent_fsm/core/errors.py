"""Every error that the library raises, grouped by whose fault it is."""

from dataclasses import dataclass

from agent_fsm.core.messages import NO_USAGE, Message, Usage, well_formed


class AgentError(Exception):
    """The base of every error that agent_fsm raises."""

    history: tuple[Message, ...] = ()
    """If this error ended a turn, the conversation up to that point."""
    partial_text: str = ""
    """What the model had said of an answer that it did not finish."""
    message_id: str | None = None
    """The message whose outcome this is. It is None if the error only refused a call."""
    turn_usage: Usage = NO_USAGE
    """If this error ended a turn, all that the turn used."""


# The program's fault.


class ConfigurationError(AgentError, ValueError):
    """An agent, tool, model or store was set up wrongly."""


class MissingExtraError(ConfigurationError, ImportError):
    """An optional dependency is not installed."""


class ChartError(ConfigurationError):
    """A chart is malformed, or breaks one of its rules."""


class InputError(AgentError, ValueError):
    """A message, decision or file was refused. Nothing changed."""


class ReusedIdError(InputError):
    """The message's id already belongs to a different message."""


class RewindError(AgentError):
    """Going back would pass a side effect, a move or a change to the workflow's data. Nothing changed."""


class IllegalTransitionError(AgentError):
    """The chart has no such move from the current state."""


class WorkflowFinishedError(IllegalTransitionError):
    """The workflow is in a final state, so the conversation takes no more messages."""


class WrongAgentError(AgentError):
    """The conversation, or its unfinished work, belongs to another agent. Nothing changed."""


class DeadlockError(AgentError):
    """A tool, hook or callback waited for the machine that is waiting for it."""


class CallbackError(AgentError):
    """The application's own code raised inside a turn. The cause is chained."""


class ToolError(AgentError):
    """Raise this in a tool to tell the model, in these words, what went wrong."""


# The machine can't take or finish the message.


class QueueFullError(AgentError):
    """The queue is at its limit. The message was not accepted."""


class BusyError(AgentError):
    """The conversation was busy, so an edit, or a message that asked not to wait, was refused."""


class ResumeError(AgentError):
    """Work that another process left unfinished can't safely go on."""


class MachineClosedError(AgentError):
    """The machine has been closed."""


class TurnCancelledError(AgentError):
    """The message was cancelled before it had an answer."""

    @property
    def reason(self) -> str:
        return str(self)


class LimitError(AgentError):
    """The turn reached one of its limits."""


class StoreError(AgentError):
    """The store could not be read or written."""


class UnknownConversationError(StoreError, LookupError):
    """The store has no such conversation, or no longer has it."""


class ConflictError(StoreError):
    """The journal does not end where an append expected it to."""


# The model's or its server's fault.


class ModelError(AgentError):
    """A model call failed. Unless it is a TransientModelError, the same call would fail again."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        partial_text: str = "",
        usage: Usage = NO_USAGE,
    ):
        super().__init__(message)
        self.status = status
        self.partial_text = partial_text
        self.usage = usage


class TransientModelError(ModelError):
    """A failure that may pass: a lost connection, a rate limit, an overloaded server or a cut stream."""

    unreachable: str | None = None
    """The origin that gave no response, if that is the failure."""
    is_outage = False
    """The turn has found that the server is down or is limiting its callers."""

    def __init__(
        self, message: str, *, status: int | None = None, retry_after: float | None = None
    ):
        super().__init__(message, status=status)
        self.retry_after = retry_after


class AuthenticationError(ModelError):
    """The key is missing or was refused."""


class QuotaError(ModelError):
    """The account is out of credit, or the request is larger than its allowance."""


class ContextOverflowError(ModelError):
    """The request does not fit the model's context."""


class IncompleteAnswerError(ModelError):
    """The model stopped without a whole answer. `partial_text` has what it said."""


class TruncatedError(IncompleteAnswerError):
    """The answer ran into the output limit."""


class ContentFilterError(IncompleteAnswerError):
    """The provider's filter stopped the answer."""


class RefusalError(IncompleteAnswerError):
    """The model refused to answer."""


class OutputError(ModelError):
    """The answer did not fit the output type, even after corrections."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An error as the journal keeps it."""

    kind: str
    """The name of the error's class, or of its nearest base in this module."""
    message: str
    partial_text: str | None = None

    @classmethod
    def of(cls, error: AgentError) -> Failure:
        kind = next(base for base in type(error).__mro__ if base.__module__ == __name__)
        return cls(kind.__name__, well_formed(str(error)), well_formed(error.partial_text) or None)

    def to_error(self) -> AgentError:
        error = _KINDS.get(self.kind, AgentError)(self.message)
        error.partial_text = self.partial_text or ""
        return error

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


_KINDS = {
    name: kind
    for name, kind in dict(globals()).items()
    if isinstance(kind, type) and issubclass(kind, AgentError)
}
