"""A conversation as the fold of its journal. Folding decides nothing and calls no user code."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from agent_fsm.core import events as ev
from agent_fsm.core import patches
from agent_fsm.core.errors import Failure, StoreError
from agent_fsm.core.ledger import DELIVERY_EVENTS, EMPTY_LEDGER, Ledger
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, Usage, UserMessage
from agent_fsm.core.queue import Queue
from agent_fsm.core.transcript import SUMMARY_HEADING, StoredSummary, Transcript
from agent_fsm.core.turn import NO_CRASHES, Answer, Lease, Spent, Turn
from agent_fsm.core.visit import DEADLINE_EVENTS, Visit, replaces_deadline, timer_after

_STATES = {state.value: state for state in AgentState}
_WithUsage: TypeAlias = (
    ev.ToolFinished | ev.ModelFailed | ev.SummaryFailed | ev.UsageAdded | ev.BranchFinished
)


@dataclass(slots=True)
class Outcome:
    """How a message ended. Its turn's part of the history is `start:end`."""

    status: ev.Status
    error: Failure | None
    start: int
    end: int
    workflow_path: tuple[str, ...]
    turn: str | None = None
    """The turn that it started or joined. A message that was withdrawn has none."""
    usage: Usage = NO_USAGE
    answers: tuple[Answer, ...] = ()
    overrides: ev.Overrides | None = None
    tokens: int = 0

    @property
    def workflow_state(self) -> str | None:
        return self.workflow_path[-1] if self.workflow_path else None


@dataclass(slots=True)
class Conversation:
    """All that is known of a conversation after some number of events."""

    seq: int = 0
    time: float = 0.0
    agent: ev.Assignment | None = None
    parent: str | None = None
    state: AgentState = AgentState.READY
    queue: Queue = field(default_factory=Queue)
    turn: Turn | None = None
    visit: Visit | None = None
    data: dict[str, Any] = field(default_factory=dict)
    """The workflow's data, as JSON. It is replaced when it changes, and never changed in place."""
    timer: float | None = None
    """When the next deadline passes, its own or a paused child's. The stores' index has the same."""

    # The rest is the record of the past, which `next_step` does not read.
    transcript: Transcript = field(default_factory=Transcript)
    changes: list[ev.StateChanged] = field(default_factory=list)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    usage: Usage = NO_USAGE
    tokens: int = 0
    """Tokens that count against limits: those reported, and estimates for the rest."""
    answer: tuple[str, str] | None = None
    """The model's latest answer in the workflow: the state, and the text."""
    released: dict[str | None, int] = field(default_factory=dict)
    """When each host last released its claims. None stands for every host."""
    ledger: Ledger = EMPTY_LEDGER

    @classmethod
    def replay(cls, events: Iterable[ev.Event]) -> "Conversation":
        conversation = cls()
        for event in events:
            conversation.apply(event)
        return conversation

    def preview(self) -> "Conversation":
        """A cheap copy, with no record of the past, for deciding what follows unsaved events.

        It shares the queue, which `Batch` copies before an event changes it.
        """
        turn = self.turn.preview() if self.turn else None
        visit = self.visit.copy() if self.visit else None
        return Conversation(
            self.seq,
            self.time,
            self.agent,
            self.parent,
            self.state,
            self.queue,
            turn,
            visit,
            self.data,
            self.timer,
        )

    @property
    def current(self) -> ev.MessageAccepted | None:
        """The message that is being handled, or else the next to be."""
        return self.turn.message if self.turn else next(iter(self.queue.waiting.values()), None)

    @property
    def unsettled(self) -> list[str]:
        """The accepted messages that have no outcome yet."""
        in_turn = [self.turn.id, *self.turn.joined] if self.turn else []
        return [*in_turn, *self.queue.waiting]

    @property
    def is_being_cancelled(self) -> bool:
        return self.turn is not None and self.turn.cancel_reason is not None

    @property
    def workflow_state(self) -> str | None:
        return self.visit.state if self.visit else None

    @property
    def workflow_path(self) -> tuple[str, ...]:
        return (*self.visit.parents, self.visit.state) if self.visit else ()

    @property
    def claimant(self) -> str | None:
        """The host that has first right to the current message, for as long as it lives."""
        if self.turn and self.turn.lease:
            return self.turn.lease.owner
        message = self.current
        return self._holder(message) if message else None

    def is_claimed_by(self, owner: str) -> bool:
        in_turn = [self.turn.message] if self.turn else []
        messages = [*in_turn, *self.queue.waiting.values()]
        return self.claimant == owner or any(self._holder(each) == owner for each in messages)

    def _holder(self, message: ev.MessageAccepted) -> str | None:
        """The host that has the message's hooks, unless it has released them since."""
        if message.holder is None:
            return None
        released_at = max(self.released.get(None, 0), self.released.get(message.holder, 0))
        return message.holder if message.seq > released_at else None

    def knows(self, message_id: str) -> bool:
        turn = self.turn
        in_turn = turn is not None and (message_id == turn.id or message_id in turn.joined)
        return in_turn or message_id in self.outcomes or message_id in self.queue.waiting

    def is_live_deadline(self, request: ev.MoveRequest | None) -> bool:
        """Whether a request is from a deadline of the current visit, and so has not lapsed."""
        return bool(request and self.visit and request.visit == self.visit.entry.seq)

    def apply(self, event: ev.Event) -> None:
        """Fold one more event, in place."""
        self.seq = event.seq
        self.time = event.time
        if event.agent:
            self.agent = event.agent
        if type(event) in DEADLINE_EVENTS and replaces_deadline(event):
            self.timer = timer_after(event)
            if self.visit and type(event) is not ev.TimerSet:
                self.visit.deadline = event if type(event) is ev.DeadlineSet else None
        _FOLDS.get(type(event), Conversation._turn_event)(self, event)

    def apply_stored(self, events: Iterable[ev.Event], source: str) -> None:
        """Fold events that this process did not make. An error says that `source` is damaged."""
        for event in events:
            try:
                if event.seq != self.seq + 1:
                    raise LookupError(f"event {self.seq + 1} is missing")
                self.apply(event)
            except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise StoreError(
                    f"{source} is damaged: event {event.seq} ({type(event).__name__}) "
                    f"does not follow from those before it ({error})."
                ) from error

    def _turn_event(self, event: ev.Event) -> None:
        assert self.turn, "no turn is running"
        self.turn.apply(event, self.transcript)

    def _state_changed(self, event: ev.StateChanged) -> None:
        self.changes.append(event)
        if event.chart == "workflow":
            assert self.turn and self.visit, (
                "the workflow moves only in a turn, once it has started"
            )
            self.visit = self.visit.after(event)
            self.turn.count_move(event)
            return
        self.state = _STATES[event.target]
        if self.state is AgentState.AWAITING_APPROVAL and self.turn:
            self.turn.lease = None

    def _accepted(self, event: ev.MessageAccepted) -> None:
        self.queue.add(event)

    def _started(self, event: ev.TurnStarted) -> None:
        message = self.queue.take(event.message_id or "")
        self.turn = Turn(
            message,
            start=len(self.transcript.messages),
            lease=Lease(event.owner, event.seq),
            spent=Spent(event.time, event.time),
            request=message.move,
        )
        self._receive(self.turn, message, opens=True)
        if event.checks:
            self.turn.expect_check()

    def _joined(self, event: ev.MessageJoined) -> None:
        assert self.turn, "only a turn can be joined"
        self.turn.joined += (event.message_id,)
        self._receive(self.turn, self.queue.take(event.message_id), opens=False)

    def _receive(self, turn: Turn, message: ev.MessageAccepted, *, opens: bool) -> None:
        if message.text is None:
            return
        said = UserMessage(message.text, message.images or (), message.files or ())
        turn.receive(said, self.transcript, opens=opens)
        if self.visit:
            self.visit.receive_message(message)

    def _spend(self, usage: Usage, estimate: int | None = None) -> None:
        assert self.turn, "only a turn spends tokens"
        tokens = usage.total_tokens or estimate or 0
        self.usage += usage
        self.tokens += tokens
        self.turn.spent.usage += usage
        self.turn.spent.tokens += tokens

    def _responded(self, event: ev.ModelResponded) -> None:
        self._turn_event(event)
        self._spend(event.usage, event.estimated_tokens)
        if self.turn and event.message.is_answer:
            self.turn.answer(self.workflow_state, event.message.text)
            if self.visit:
                self.answer = self.visit.state, event.message.text
        if self.visit:
            self.visit.receive_reply(event)

    def _turn_event_with_usage(self, event: _WithUsage) -> None:
        self._turn_event(event)
        if event.usage:
            self._spend(event.usage, getattr(event, "estimated_tokens", None))

    def _prompted(self, event: ev.ModelPrompted) -> None:
        self._turn_event(event)
        if self.visit:
            self.visit.prompt()

    def _summarised(self, event: ev.HistorySummarised) -> None:
        text = SUMMARY_HEADING + event.text
        end = event.first or self.transcript.start_of(event.exchanges)
        self.transcript.summary = StoredSummary(
            UserMessage(text), end, event.seq, len(self.transcript.messages)
        )
        self._spend(event.usage)

    def _ended(self, event: ev.TurnEnded) -> None:
        turn, id = self.turn, event.message_id
        end = len(self.transcript.messages)
        outcome = Outcome(event.status, event.error, end, end, self.workflow_path)
        self.outcomes[id] = outcome
        if id in self.ledger.machine_wants:
            self._ledger_event(event)
        if turn is None or (id != turn.id and id not in turn.joined):
            self._end_request(self.queue.take(id))
            return
        outcome.turn = turn.id
        outcome.start = turn.start
        outcome.overrides = turn.message.overrides
        outcome.usage = turn.spent.usage
        outcome.tokens = turn.spent.tokens
        outcome.answers = tuple(turn.answers)
        if id != turn.id:
            turn.joined = tuple(other for other in turn.joined if other != id)
            return
        self.turn = None
        if self.visit:
            self.visit.end_turn()
            self._end_request(turn.message)
        if event.error and self.transcript.starts:
            turn.mark_if_unfit(event.error, self.transcript)

    def _end_request(self, message: ev.MessageAccepted) -> None:
        """A deadline that ends with no move, and with none set in its place, was the last."""
        if self.visit and self.visit.deadline is None and self.is_live_deadline(message.move):
            self.visit.schedule = None

    def _imported(self, event: ev.HistoryImported) -> None:
        for message in event.messages:
            opens = message.role == "user" and message.source != "correction"
            self.transcript.add(message, opens=opens)

    def _linked(self, event: ev.ConversationLinked) -> None:
        self.parent = event.parent

    def _copied(self, event: ev.JournalCopied) -> None:
        self.parent = event.parent
        self.released[None] = event.seq
        self._ledger_event(event)
        if self.turn:
            self.turn.lease = None
        if self.visit and not event.resumed:
            self.visit.abandon()

    def _released(self, event: ev.ClaimsReleased) -> None:
        self.released[event.owner] = event.seq
        if self.turn and self.turn.lease and self.turn.lease.owner == event.owner:
            self.turn.lease = None

    def _workflow_started(self, event: ev.WorkflowStarted) -> None:
        self.visit = Visit.first(event)
        self.data = event.data

    def _data_changed(self, event: ev.DataChanged) -> None:
        assert self.visit, "the workflow has not started"
        self.data = patches.apply(self.data, event.patch)

    def _renamed(self, event: ev.StateRenamed) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.rename(event)

    def _deadline_set(self, event: ev.DeadlineSet) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.schedule = event

    def _action_started(self, event: ev.ActionStarted) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.start_action(event)

    def _action_finished(self, event: ev.ActionFinished) -> None:
        assert self.visit and self.turn, "actions run only in a workflow's turn"
        self.visit.finish_action(event)
        self.turn.spent.until = event.time
        if event.error is None:
            self.turn.crashes = NO_CRASHES
        if event.text is not None:
            self.transcript.add(AssistantMessage(event.text))
            self.turn.answer(self.visit.state, event.text)

    def _branches_started(self, event: ev.BranchesStarted) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.start_branches(event)

    def _branch_finished(self, event: ev.BranchFinished) -> None:
        assert self.visit and self.visit.fan_out, "no branches were started"
        self.visit.fan_out = self.visit.fan_out.after(event)
        self._turn_event_with_usage(event)

    def _ledger_event(self, event: ev.Event) -> None:
        self.ledger = self.ledger.after(event)

    def _nothing_more(self, event: ev.Event) -> None:
        """The event is there for readers, or `apply` has done all that it needs."""


_FOLDS: dict[type[ev.Event], Any] = {
    ev.StateChanged: Conversation._state_changed,
    ev.MessageAccepted: Conversation._accepted,
    ev.TurnStarted: Conversation._started,
    ev.MessageJoined: Conversation._joined,
    ev.ModelResponded: Conversation._responded,
    ev.ModelFailed: Conversation._turn_event_with_usage,
    ev.ToolFinished: Conversation._turn_event_with_usage,
    ev.UsageAdded: Conversation._turn_event_with_usage,
    ev.TimerSet: Conversation._nothing_more,
    ev.ModelPrompted: Conversation._prompted,
    ev.HistorySummarised: Conversation._summarised,
    ev.TurnEnded: Conversation._ended,
    ev.HistoryImported: Conversation._imported,
    ev.ConversationLinked: Conversation._linked,
    ev.JournalCopied: Conversation._copied,
    ev.ClaimsReleased: Conversation._released,
    ev.WorkflowStarted: Conversation._workflow_started,
    ev.DataChanged: Conversation._data_changed,
    ev.StateRenamed: Conversation._renamed,
    ev.ActionStarted: Conversation._action_started,
    ev.ActionFinished: Conversation._action_finished,
    ev.DeadlineSet: Conversation._deadline_set,
    ev.BranchesStarted: Conversation._branches_started,
    ev.BranchFinished: Conversation._branch_finished,
    **dict.fromkeys(DELIVERY_EVENTS, Conversation._ledger_event),
    ev.AgentAssigned: Conversation._nothing_more,
    ev.ToolFinishedLate: Conversation._nothing_more,
    ev.SummaryFailed: Conversation._turn_event_with_usage,
}
