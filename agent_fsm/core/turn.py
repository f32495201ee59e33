"""The fold of one turn: how far it has got, and what it has used."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from agent_fsm.core import events as ev
from agent_fsm.core.calls import Approvals, Call, RunningBranch
from agent_fsm.core.errors import (
    ContentFilterError,
    ContextOverflowError,
    Failure,
    RefusalError,
    TurnCancelledError,
)
from agent_fsm.core.frozen import frozen
from agent_fsm.core.messages import (
    NO_USAGE,
    AssistantMessage,
    ToolResult,
    Usage,
    UserMessage,
    has_attachments,
)
from agent_fsm.core.progress import Progress
from agent_fsm.core.transcript import Transcript, Trim

_NO_OVERRIDES = ev.Overrides()
_EXCERPT_CHARS = 500


@dataclass(slots=True)
class Attempts:
    """The model calls of a turn, as the retry policy sees them."""

    made: int = 0
    failures: int = 0
    """Failures of the current model since its last reply."""
    fallbacks: int = 0
    retry_at: float = 0.0
    give_up_at: float | None = None
    outage_failures: int = 0
    """Those of `failures` that had a `give_up_at`. Both mean nothing while `failures` is 0."""
    trims: tuple[ev.ContextTrimmed, ...] = ()
    """What has been tried against refusals in this step. The last one lasts if the model replies."""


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
    usage: Usage = NO_USAGE


_ATTEMPTS, _SPENT = (attrgetter(*kind.__match_args__) for kind in (Attempts, Spent))
"""Each gives all of the fields, for a quick copy."""


class Crashes(NamedTuple):
    """The processes that have died under a turn since a tool or an action of it last succeeded."""

    deaths: int = 0
    last_was_alone: bool = False
    """The last one ran no other resumed turn, so no other can be what killed it."""


NO_CRASHES = Crashes()


class Lease(NamedTuple):
    """A host's right to run a turn."""

    owner: str
    epoch: int
    """The number of the event that took it. A later lease fences this one out."""
    alone: bool = False


class Check(Enum):
    """Where a turn's message stands with the `turn_start` hooks."""

    NONE = auto()
    PENDING = auto()
    PASSED = auto()


class Unanswered(Enum):
    """What the model, or a state's code, has yet to answer."""

    MESSAGE = auto()
    """A user's message, and any tool results since."""
    PROMPT = auto()
    """Something that includes a state's prompt or a correction."""


@frozen
class Answer:
    """What the model, or a state's code, answered in a workflow state."""

    state: str
    message: AssistantMessage
    """The very object that is in the history, by which it can be told from another with the same words."""
    prompted: bool

    @property
    def text(self) -> str:
        return self.message.text


@dataclass(slots=True)
class Turn:
    """The message that is being handled."""

    message: ev.MessageAccepted
    start: int
    """Where the turn's part of the history starts."""
    lease: Lease | None
    """None while it is paused, or after its host has released it."""
    spent: Spent
    attempts: Attempts = field(default_factory=Attempts)
    crashes: Crashes = NO_CRASHES
    calls: dict[str, Call] = field(default_factory=dict)
    """The current step's calls. They stay here until the last has its result."""
    branches: dict[str, RunningBranch] = field(default_factory=dict)
    joined: tuple[str, ...] = ()
    """The steering messages that share its outcome."""
    check: Check = Check.NONE
    unanswered: Unanswered | None = None
    answers: list[Answer] = field(default_factory=list)
    """In a workflow, each answer so far."""
    laps: dict[tuple[str, str], int] = field(default_factory=dict)
    """How often each workflow transition has been taken, by source and trigger."""
    request: ev.MoveRequest | None = None
    """The move that the turn's message asked for, until it is made."""
    cancel_reason: str | None = None
    follows_reply: bool = False
    """It is a regeneration, and the turn that it goes on with already had a reply."""
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.id = self.message.message_id

    @property
    def overrides(self) -> ev.Overrides:
        return self.message.overrides or _NO_OVERRIDES

    @property
    def pending_approvals(self) -> list[ev.Approval]:
        return [request for each in self._askers.values() for request in each.pending_approvals]

    @property
    def early_results(self) -> list[ToolResult]:
        """Results that enter the history once the step's other calls have theirs."""
        return [call.result for call in self.calls.values() if call.result]

    @property
    def _askers(self) -> dict[str, Any]:
        """Calls, or else branches. A turn never has both."""
        return self.calls or self.branches

    @property
    def waiting(self) -> dict[str, Approvals]:
        """The calls, or the branches, that wait for a decision."""
        return {id: each for id, each in self._askers.items() if each.pending_approvals}

    def preview(self) -> Turn:
        """A copy to fold further events into. It leaves out the answers, which decide nothing."""
        return Turn(
            self.message,
            self.start,
            self.lease,
            Spent(*_SPENT(self.spent)),
            Attempts(*_ATTEMPTS(self.attempts)),
            self.crashes,
            self.calls.copy(),
            self.branches.copy(),
            self.joined,
            self.check,
            self.unanswered,
            [],
            self.laps.copy(),
            self.request,
            self.cancel_reason,
            self.follows_reply,
        )

    def answer(self, state: str | None, message: AssistantMessage) -> None:
        if state is not None:
            self.answers.append(Answer(state, message, self.unanswered is Unanswered.PROMPT))
        self.unanswered = None

    def count_move(self, move: ev.StateChanged) -> None:
        edge = move.source, move.trigger
        self.laps[edge] = self.laps.get(edge, 0) + 1
        self.attempts.failures = 0
        self.attempts.fallbacks = 0
        self.attempts.trims = ()
        request = self.request
        if request and (request.trigger == move.trigger or request.visit is not None):
            self.request = None

    def expect_check(self) -> None:
        is_from_user = self.message.text is not None and self.message.role != "assistant"
        if self.check is Check.NONE and self.spent.steps == 0 and is_from_user:
            self.check = Check.PENDING

    def mark_if_unfit(self, error: Failure, transcript: Transcript) -> None:
        """Withhold or shorten what a failed turn added, if no later request may or can have it."""
        messages = transcript.messages
        got_no_reply = self.spent.steps == 0 and transcript.starts[-1] == self.start
        stopped_by_hook = error.kind == TurnCancelledError.__name__ and self.cancel_reason is None
        filtered = error.kind == ContentFilterError.__name__
        if self.check is Check.PENDING:
            transcript.withhold([self.start])
        elif got_no_reply and (stopped_by_hook or filtered):
            transcript.withhold(range(self.start, len(messages)))
        elif (filtered or error.kind == RefusalError.__name__) and not error.partial_text:
            refused = dict.fromkeys(transcript.unanswered(self.start), 0)
            transcript.keep_trim(None, Trim(omitted=refused))
        elif error.kind == ContextOverflowError.__name__:
            too_large = {
                index: _EXCERPT_CHARS
                for index in transcript.task(len(transcript.starts) - 1)
                if len(messages[index].text) > _EXCERPT_CHARS or has_attachments(messages[index])
            }
            transcript.keep_trim(None, Trim(omitted=too_large))

    def apply(self, event: ev.Event, transcript: Transcript) -> None:
        """Fold an event that concerns the turn and its history alone."""
        match event:
            case ev.ModelResponded():
                self._responded(event, transcript)
            case ev.ToolStarted():
                self._tool_started(event)
            case ev.ToolFinished():
                self._tool_finished(event.result, transcript)
            case ev.ModelFailed():
                self._failed(event)
            case ev.ContextTrimmed():
                self.attempts.trims += (event,)
                self.attempts.failures = 0
            case ev.SummaryFailed():
                transcript.summary_failed_at = len(transcript.messages)
            case ev.ModelPrompted():
                opens = not (event.correction or self.unanswered)
                said = UserMessage(
                    event.text, source="correction" if event.correction else "prompt"
                )
                transcript.add(said, opens=opens)
                if (
                    opens
                    and self.message.text is not None
                    and self.start < len(transcript.messages)
                ):
                    transcript.add_to_task(self.start)
                self.unanswered = Unanswered.PROMPT
                self.spent.corrections = self.spent.corrections + 1 if event.correction else 0
            case ev.ApprovalRequested():
                self._askers[event.call_id] = self._askers[event.call_id].after(event)
            case ev.ApprovalsWithdrawn():
                self._askers[event.call_id] = self._askers[event.call_id].after(event)
                return
            case ev.BranchStarted():
                self.branches[event.key] = RunningBranch(event)
            case ev.BranchFinished():
                del self.branches[event.key]
                self.crashes = NO_CRASHES if event.status is ev.Status.ANSWERED else self.crashes
            case ev.ChildProgressed():
                self.crashes = NO_CRASHES
            case ev.MessageChecked():
                self.check = Check.PASSED
            case ev.RequestStopped():
                transcript.withhold(transcript.unanswered(self.start))
            case ev.TurnResumed():
                self._resumed(event)
            case ev.ApprovalDecided():
                self._decided(event)
                return  # An input is not progress.
            case ev.CancelRequested():
                self.cancel_reason = event.reason
                return
        self.spent.until = event.time

    def _responded(self, event: ev.ModelResponded, transcript: Transcript) -> None:
        message, attempts = event.message, self.attempts
        self.spent.steps += 1
        attempts.made += 1
        attempts.failures = 0
        if attempts.trims:
            transcript.keep_trim(attempts.trims[-1].model, transcript.trim_of(attempts.trims[-1]))
            attempts.trims = ()
        transcript.replied_by = event.model
        transcript.add(message)
        self.calls = {call.id: Call(call) for call in message.tool_calls}

    def _tool_started(self, event: ev.ToolStarted) -> None:
        state = self.calls[event.call_id]
        call = state.call
        if (call.name, call.arguments) != (event.name, event.arguments):
            # A repeat must be the same.
            call = replace(call, name=event.name, arguments=event.arguments)
        self.calls[call.id] = Call(
            call,
            Progress.RUNNING,
            idempotent=event.idempotent,
            requests=state.requests,
            decisions=state.decisions,
        )

    def _tool_finished(self, result: ToolResult, transcript: Transcript) -> None:
        call = self.calls[result.call_id]
        self.calls[result.call_id] = Call(call.call, call.progress, result)
        if not result.is_error:
            self.crashes = NO_CRASHES
        for other in reversed(self.calls.values()):
            if other.result is None:
                return
        for call in self.calls.values():
            if call.result:
                transcript.add(call.result)
        self.calls = {}

    def _failed(self, event: ev.ModelFailed) -> None:
        attempts = self.attempts
        attempts.made += 1
        attempts.retry_at = event.time + (event.retry_in or 0)
        if attempts.failures == 0:
            attempts.give_up_at, attempts.outage_failures = None, 0
        if event.give_up_at:
            attempts.give_up_at = event.give_up_at
            attempts.outage_failures += 1
        if event.fallback:
            attempts.fallbacks += 1
            attempts.failures = 0
            attempts.trims = ()
        else:
            attempts.failures += 1

    def _resumed(self, event: ev.TurnResumed) -> None:
        if self.lease:  # Nobody released it, so its owner died.
            self.crashes = Crashes(self.crashes.deaths + 1, self.lease.alone)
            self.attempts.made += 1  # The dead owner's deltas must not run into the new owner's.
        self.spent.since += event.time - self.spent.until
        if self.attempts.give_up_at:
            self.attempts.give_up_at += event.time - self.spent.until
        self.lease = Lease(event.owner, event.seq, bool(event.alone))
        if event.checks:
            self.expect_check()

    def _decided(self, event: ev.ApprovalDecided) -> None:
        for id, asker in self._askers.items():
            if any(request.id == event.approval_id for request in asker.requests):
                self._askers[id] = asker.after(event)
                return
        raise LookupError(f"no call asked for approval {event.approval_id!r}")
