"""A conversation as the fold of its journal. Folding decides nothing and calls no user code."""

from collections import OrderedDict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from agent_fsm.core import events as ev
from agent_fsm.core import patches
from agent_fsm.core.errors import Failure, LimitError, ResumeError, TurnCancelledError
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, Usage, UserMessage
from agent_fsm.core.transcript import Transcript
from agent_fsm.core.turn import Answer, Spent, Turn

_STATES = {state.value: state for state in AgentState}
_CUT_OFF = {kind.__name__ for kind in (ResumeError, LimitError, TurnCancelledError)}


@dataclass(slots=True)
class Outcome:
    """How a message ended. Its turn's part of the history is `start:end`."""

    status: ev.Status
    error: Failure | None
    start: int
    end: int
    usage: Usage = NO_USAGE
    answers: tuple[Answer, ...] = ()
    workflow_state: str | None = None


@dataclass(slots=True)
class Visit:
    """One stay in a workflow state."""

    state: str
    entry: ev.StateChanged | ev.WorkflowStarted
    deadline: ev.DeadlineSet | None = None
    running: ev.ActionStarted | None = None
    in_doubt: ev.ActionStarted | None = None
    """A start of the state's `on_enter` or `run` that was cut off, so that its outcome is unknown."""
    done: set[str] = field(default_factory=set)
    """Which of the actions are behind it, and whether there has been a "failure", a "prompt" or an "answer"."""


class Queue:
    """Messages that wait, first in, first out, except that interrupts go before the rest."""

    __slots__ = ("steering", "waiting")

    def __init__(self) -> None:
        self.waiting: OrderedDict[str, ev.MessageAccepted] = OrderedDict()
        self.steering: dict[str, ev.MessageAccepted] = {}
        """Those of the waiting messages that may join a running turn."""

    def add(self, message: ev.MessageAccepted) -> None:
        self.waiting[message.message_id] = message
        if message.when_busy == "steer" and not (message.overrides or message.holder):
            self.steering[message.message_id] = message
        elif message.when_busy == "interrupt":
            earlier = takewhile(lambda other: other.when_busy == "interrupt", self.waiting.values())
            for interrupt in reversed([*earlier, message]):
                self.waiting.move_to_end(interrupt.message_id, last=False)

    def take(self, message_id: str) -> ev.MessageAccepted:
        self.steering.pop(message_id, None)
        return self.waiting.pop(message_id)


@dataclass(slots=True)
class Conversation:
    """All that is known of a conversation after some number of events."""

    seq: int = 0
    time: float = 0.0
    state: AgentState = AgentState.READY
    changes: list[ev.StateChanged] = field(default_factory=list)
    queue: Queue = field(default_factory=Queue)
    turn: Turn | None = None
    transcript: Transcript = field(default_factory=Transcript)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    usage: Usage = NO_USAGE
    tokens: int = 0
    """Tokens that count against limits: those reported, and estimates for the rest."""
    visit: Visit | None = None
    data: dict[str, Any] = field(default_factory=dict)
    answer: tuple[str, str] | None = None
    """The model's latest answer in the workflow: the state, and the text."""
    parent: str | None = None
    released: dict[str | None, int] = field(default_factory=dict)
    """When each host last gave up its claims. None stands for every host."""

    @classmethod
    def replay(cls, events: Iterable[ev.Event]) -> "Conversation":
        conversation = cls()
        for event in events:
            conversation.apply(event)
        return conversation

    @property
    def current(self) -> ev.MessageAccepted | None:
        """The message that is being handled, or else the next to be."""
        return self.turn.message if self.turn else next(iter(self.queue.waiting.values()), None)

    @property
    def unsettled(self) -> list[str]:
        """The accepted messages that have no outcome yet."""
        return [*([self.turn.id, *self.turn.joined] if self.turn else ()), *self.queue.waiting]

    @property
    def claimant(self) -> str | None:
        """The process that has first right to the current message, for as long as it lives."""
        if self.turn and self.turn.owner:
            return self.turn.owner
        return self._holder(message) if (message := self.current) else None

    def _holder(self, message: ev.MessageAccepted) -> str | None:
        if message.holder is None:
            return None
        return (
            message.holder if message.seq > max(self.released.get(who, 0) for who in (None, message.holder)) else None
        )

    def is_claimed_by(self, owner: str) -> bool:
        messages = [*([self.turn.message] if self.turn else []), *self.queue.waiting.values()]
        return self.claimant == owner or any(self._holder(message) == owner for message in messages)

    def knows(self, message_id: str) -> bool:
        turn = self.turn
        in_turn = turn is not None and (message_id == turn.id or message_id in turn.joined)
        return in_turn or message_id in self.outcomes or message_id in self.queue.waiting

    def apply(self, event: ev.Event) -> None:
        """Fold one more event, in place."""
        self.seq, self.time = event.seq, event.time
        _FOLDS.get(type(event), Conversation._progress)(self, event)

    def _progress(self, event: ev.Event) -> None:
        assert self.turn, "only a turn makes progress"
        self.turn.apply(event, self.transcript)

    def _changed(self, event: ev.StateChanged) -> None:
        self.changes.append(event)
        if event.chart == "workflow":
            assert self.turn, "the workflow moves only in a turn"
            self.visit = Visit(event.target, event)
            edge = event.source, event.trigger
            self.turn.laps[edge] = self.turn.laps.get(edge, 0) + 1
            if self.turn.request and self.turn.request.trigger == event.trigger:
                self.turn.request = None
            self.turn.attempts.failures = self.turn.attempts.fallbacks = 0
            return
        self.state = _STATES[event.target]
        if self.state is AgentState.AWAITING_APPROVAL and self.turn:
            self.turn.owner, self.turn.epoch = None, 0

    def _accepted(self, event: ev.MessageAccepted) -> None:
        self.queue.add(event)
        if event.move and self.visit and event.move.visit == self.visit.entry.seq:
            self.visit.deadline = None

    def _started(self, event: ev.TurnStarted) -> None:
        message = self.queue.take(event.message_id or "")
        spent = Spent(event.time, event.time)
        self.turn = Turn(message, len(self.transcript.messages), event.owner, event.seq, spent, request=message.move)
        self._hear(self.turn, message, opens=True)

    def _joined(self, event: ev.MessageJoined) -> None:
        assert self.turn, "only a turn can be joined"
        self.turn.joined.append(event.message_id)
        self._hear(self.turn, self.queue.take(event.message_id), opens=False)

    def _hear(self, turn: Turn, message: ev.MessageAccepted, *, opens: bool) -> None:
        if message.text is not None:
            turn.hear(UserMessage(message.text, message.images or ()), self.transcript, opens=opens)
            if self.visit:
                self.visit.done -= {"run", "answer"}

    def _spend(self, usage: Usage, estimate: int | None = None) -> None:
        assert self.turn, "only a turn spends tokens"
        tokens = usage.total_tokens or estimate or 0
        self.usage += usage
        self.tokens += tokens
        self.turn.spent.usage += usage
        self.turn.spent.tokens += tokens

    def _responded(self, event: ev.ModelResponded) -> None:
        self._progress(event)
        self._spend(event.usage, event.estimated_tokens)
        if self.visit and self.turn and not self.turn.unanswered:
            self.answer = self.visit.state, event.message.text
            self.turn.answer(*self.answer)
            self.visit.done.add("answer")

    def _used(self, event: ev.ToolFinished | ev.ModelFailed) -> None:
        self._progress(event)
        if event.usage:
            self._spend(event.usage)

    def _prompted(self, event: ev.ModelPrompted) -> None:
        self._progress(event)
        if self.visit:
            self.visit.done.add("prompt")
            self.visit.done.discard("answer")

    def _summarised(self, event: ev.HistorySummarised) -> None:
        self.transcript.summary = UserMessage(f"A summary of our conversation so far:\n\n{event.text}")
        self.transcript.summarised = event.exchanges
        self._spend(event.usage)

    def _ended(self, event: ev.TurnEnded) -> None:
        turn, transcript = self.turn, self.transcript
        end = len(transcript.messages)
        state = self.visit.state if self.visit else None
        if turn is None or event.message_id in self.queue.waiting:
            self.queue.take(event.message_id)
            self.outcomes[event.message_id] = Outcome(event.status, event.error, end, end, workflow_state=state)
            return
        outcome = Outcome(event.status, event.error, turn.start, end, turn.spent.usage, tuple(turn.answers), state)
        self.outcomes[event.message_id] = outcome
        if event.message_id != turn.id:
            turn.joined.remove(event.message_id)
            return
        self.turn = None
        if self.visit and "answer" not in self.visit.done:
            self.visit.done.discard("prompt")
        if event.error and transcript.starts:
            turn.mark_if_unfit(event.error, transcript)

    def _imported(self, event: ev.HistoryImported) -> None:
        for message in event.messages:
            self.transcript.add(message, opens=message.role == "user")

    def _linked(self, event: ev.ConversationLinked) -> None:
        self.parent = event.parent

    def _copied(self, event: ev.JournalCopied) -> None:
        self.parent, self.released[None] = event.parent, event.seq
        if self.turn:
            self.turn.owner = None
        if self.visit and not event.resumed:
            self.visit.deadline = None
            self.visit.done |= {"on_exit", "on_enter"}

    def _released(self, event: ev.ClaimsReleased) -> None:
        self.released[event.owner] = event.seq
        if self.turn and self.turn.owner == event.owner:
            self.turn.owner = None

    def _entered(self, event: ev.WorkflowStarted) -> None:
        self.visit, self.data = Visit(event.state, event), deepcopy(event.data)

    def _visited(self, event: ev.Event) -> None:
        visit = self.visit
        assert visit, "the workflow has not started"
        match event:
            case ev.DataChanged():
                patches.apply(self.data, event.patch)
            case ev.DeadlineSet():
                visit.deadline = event
            case ev.StateRenamed():
                visit.state = event.state
            case ev.ActionStarted():
                visit.running = visit.running or event
            case ev.ActionFinished():
                assert self.turn, "actions run only in a turn"
                cut_off = event.error is not None and event.error.kind in _CUT_OFF and event.action != "on_exit"
                visit.in_doubt = (visit.in_doubt or visit.running) if cut_off else None
                visit.running = None
                # Entry and work are owed until they succeed. The state that was left gets no second chance.
                visit.done.add(event.action if event.error is None or event.action == "on_exit" else "failure")
                self.turn.spent.until = event.time
                if event.error is None:
                    self.turn.spent.crashes = 0
                if event.text is not None:
                    self.transcript.add(AssistantMessage(event.text))
                    self.turn.answer(visit.state, event.text)

    def _noted(self, event: ev.Event) -> None:
        """The event is there for readers, and changes nothing."""


_FOLDS: dict[type[ev.Event], Any] = {
    ev.StateChanged: Conversation._changed,
    ev.MessageAccepted: Conversation._accepted,
    ev.TurnStarted: Conversation._started,
    ev.MessageJoined: Conversation._joined,
    ev.ModelResponded: Conversation._responded,
    ev.ModelFailed: Conversation._used,
    ev.ToolFinished: Conversation._used,
    ev.ModelPrompted: Conversation._prompted,
    ev.HistorySummarised: Conversation._summarised,
    ev.TurnEnded: Conversation._ended,
    ev.HistoryImported: Conversation._imported,
    ev.ConversationLinked: Conversation._linked,
    ev.JournalCopied: Conversation._copied,
    ev.ClaimsReleased: Conversation._released,
    ev.WorkflowStarted: Conversation._entered,
    ev.DataChanged: Conversation._visited,
    ev.DeadlineSet: Conversation._visited,
    ev.StateRenamed: Conversation._visited,
    ev.ActionStarted: Conversation._visited,
    ev.ActionFinished: Conversation._visited,
    ev.ToolFinishedLate: Conversation._noted,
    ev.SummaryFailed: Conversation._noted,
}
