"""The fold of one turn: how far it has got, and so what it still owes."""

from dataclasses import dataclass, field

from agent_fsm.core import events as ev
from agent_fsm.core.errors import ContentFilterError, ContextOverflowError, Failure, ModelError, TurnCancelledError
from agent_fsm.core.messages import NO_USAGE, ToolCall, ToolResult, Usage, UserMessage
from agent_fsm.core.transcript import Transcript

_NO_OVERRIDES = ev.Overrides()


@dataclass(slots=True)
class Call:
    """A tool call of the current step."""

    call: ToolCall
    started: bool = False
    result: ToolResult | None = None
    requests: dict[str, ev.Approval] = field(default_factory=dict)
    decisions: dict[str, ev.ApprovalDecided] = field(default_factory=dict)

    @property
    def pending(self) -> list[ev.Approval]:
        return [request for id, request in self.requests.items() if id not in self.decisions]


@dataclass(slots=True)
class Attempts:
    """The model calls of a turn, as the retry policy sees them."""

    made: int = 0
    failures: int = 0
    """Failures of the current model since its last reply."""
    fallbacks: int = 0
    retry_at: float = 0.0
    trim: ev.ContextTrimmed | None = None
    """A trim that is on trial. It lasts beyond the turn only if it gets a reply."""


@dataclass(slots=True)
class Spent:
    """What a turn has used of its limits."""

    since: float
    """When the turn would have started, had it never been paused or down."""
    until: float
    """When it last made progress."""
    steps: int = 0
    tokens: int = 0
    corrections: int = 0
    crashes: int = 0
    """Owners that have died since a tool or an action last succeeded."""
    usage: Usage = NO_USAGE


@dataclass(frozen=True, slots=True)
class Answer:
    """What the model, or a state's code, answered in a workflow state."""

    state: str
    text: str
    prompted: bool


@dataclass(slots=True)
class Turn:
    """The message that is being handled."""

    message: ev.MessageAccepted
    start: int
    """Where the turn's part of the history starts."""
    owner: str | None
    epoch: int
    spent: Spent
    attempts: Attempts = field(default_factory=Attempts)
    calls: dict[str, Call] = field(default_factory=dict)
    """The current step's calls. They stay here until the last has its result."""
    joined: list[str] = field(default_factory=list)
    unanswered: bool = False
    """Something has been said that the model, or a state's code, has yet to answer."""
    prompted: bool = False
    """That includes a prompt."""
    answers: list[Answer] = field(default_factory=list)
    """In a workflow, each answer so far."""
    laps: dict[tuple[str, str], int] = field(default_factory=dict)
    """How often each workflow transition has been taken, by source and trigger."""
    request: ev.Move | None = None
    """The move that the turn's message asked for, until it is made."""
    cancel_reason: str | None = None

    @property
    def id(self) -> str:
        return self.message.message_id

    @property
    def overrides(self) -> ev.Overrides:
        return self.message.overrides or _NO_OVERRIDES

    @property
    def pending_approvals(self) -> list[ev.Approval]:
        return [request for call in self.calls.values() for request in call.pending]

    def hear(self, message: UserMessage, transcript: Transcript, *, opens: bool) -> None:
        transcript.add(message, opens=opens)
        self.unanswered = True

    def answer(self, state: str, text: str) -> None:
        self.answers.append(Answer(state, text, self.prompted))
        self.unanswered = self.prompted = False

    def mark_if_unfit(self, error: Failure, transcript: Transcript) -> None:
        """A turn that ended this way would, if the model were shown it as it is, end every later turn too."""
        last, unheard = len(transcript.starts) - 1, self.spent.steps == 0 and transcript.starts[-1] == self.start
        vetoed = error.kind == TurnCancelledError.__name__ and self.cancel_reason is None
        has_images = any(message.role == "user" and message.images for message in transcript.exchange(last))
        if unheard and (vetoed or error.kind == ContentFilterError.__name__):
            transcript.hidden.add(last)
        elif error.kind == ContextOverflowError.__name__ or (has_images and error.kind == ModelError.__name__):
            transcript.abridged.add(last)

    def apply(self, event: ev.Event, transcript: Transcript) -> None:
        """Fold an event that concerns the turn and its history alone."""
        spent, attempts = self.spent, self.attempts
        match event:
            case ev.ModelResponded(message=message):
                spent.steps += 1
                attempts.made += 1
                attempts.failures = 0
                if trim := attempts.trim:
                    transcript.floors[trim.model], attempts.trim = trim.exchanges, None
                transcript.add(message)
                self.calls = {call.id: Call(call) for call in message.tool_calls}
                self.unanswered = bool(message.tool_calls) or message.interrupted
            case ev.ToolStarted():
                self.calls[event.call_id].started = True
            case ev.ToolFinished(result=result):
                self.calls[result.call_id].result = result
                if not result.is_error:
                    spent.crashes = 0
                if all(call.result for call in reversed(self.calls.values())):
                    transcript.messages.extend(call.result for call in self.calls.values() if call.result)
                    self.calls = {}
            case ev.ModelFailed():
                attempts.made += 1
                attempts.retry_at = event.time + (event.retry_in or 0)
                if event.fallback:
                    attempts.fallbacks, attempts.failures, attempts.trim = attempts.fallbacks + 1, 0, None
                else:
                    attempts.failures += 1
            case ev.ContextTrimmed():
                attempts.trim, attempts.failures = event, 0
            case ev.ModelPrompted():
                self.hear(UserMessage(event.text), transcript, opens=not (event.correction or self.unanswered))
                self.prompted = True
                spent.corrections = spent.corrections + 1 if event.correction else 0
            case ev.ApprovalRequested():
                self.calls[event.call_id].requests[event.approval.id] = event.approval
            case ev.TurnResumed():
                if self.owner is not None:
                    spent.crashes += 1
                    attempts.made += 1  # The dead owner's deltas must not run into the new owner's.
                spent.since += event.time - spent.until
                self.owner, self.epoch = event.owner, event.seq
            case ev.ApprovalDecided():
                call = next(call for call in self.calls.values() if event.approval_id in call.requests)
                call.decisions[event.approval_id] = event
                return
            case ev.CancelRequested():
                self.cancel_reason = event.reason
                return
        spent.until = event.time
