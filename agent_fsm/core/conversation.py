"""A conversation as the fold of its journal. Folding decides nothing and calls no user code."""

from collections.abc import Iterable
from typing import Any

from agent_fsm.core import edits, patches
from agent_fsm.core import events as ev
from agent_fsm.core.deliveries import DELIVERY_EVENTS
from agent_fsm.core.errors import StoreError
from agent_fsm.core.ledger import Effect, Mark, Outcome
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import AssistantMessage, Usage, UserMessage
from agent_fsm.core.requests import RequestLog
from agent_fsm.core.state import ConversationState
from agent_fsm.core.transcript import SUMMARY_HEADING, StoredSummary
from agent_fsm.core.turn import NO_CRASHES, Answer, Lease, Spent, Turn, Unanswered
from agent_fsm.core.visit import DEADLINE_EVENTS, Visit, replaces_deadline, timer_after

_STATES = {state.value: state for state in AgentState}
type _WithUsage = (
    ev.ToolFinished | ev.ModelFailed | ev.SummaryFailed | ev.UsageAdded | ev.BranchFinished
)


class Conversation(ConversationState):
    """A conversation's state, and how each event changes it."""

    __slots__ = ()

    @classmethod
    def replay(cls, events: Iterable[ev.Event]) -> Conversation:
        conversation = cls()
        for event in events:
            conversation.apply(event)
        return conversation

    @classmethod
    def from_stored(cls, id: str, events: Iterable[ev.Event]) -> Conversation:
        """`replay`, for a journal that may be damaged."""
        conversation = cls()
        conversation.apply_stored(events, f"Conversation {id!r}")
        return conversation

    def preview(self) -> Conversation:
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
            moved = f"the workflow has moved from '{event.source}' to '{event.target}'"
            self.ledger.workflow_change = Effect(event.seq, moved)
            return
        self.state = _STATES[event.target]
        if self.state is AgentState.AWAITING_APPROVAL and self.turn:
            self.turn.lease = None

    def _accepted(self, event: ev.MessageAccepted) -> None:
        self.queue.add(event)
        self.ledger.accepted[event.message_id] = event

    def _started(self, event: ev.TurnStarted) -> None:
        message = self.queue.take(event.message_id or "")
        self.turn = Turn(
            message,
            start=len(self.transcript.messages),
            lease=Lease(event.owner, event.seq),
            spent=Spent(event.time, event.time),
            request=message.move,
        )
        if message.regenerate:
            edits.begin_regeneration(self, self.turn)
        self._receive(self.turn, message, opens=True)
        if event.checks:
            self.turn.expect_check()

    def _joined(self, event: ev.MessageJoined) -> None:
        assert self.turn, "only a turn can be joined"
        self.turn.joined += (event.message_id,)
        self._receive(self.turn, self.queue.take(event.message_id), opens=False)

    def _receive(self, turn: Turn, message: ev.MessageAccepted, *, opens: bool) -> None:
        self.ledger.visible[message.message_id] = self._mark(turn)
        if message.text is None:
            return
        self.transcript.add(message.said(), opens=opens and message.role != "assistant")
        if message.role:  # Added words ask for no answer, and confirm nothing.
            return
        turn.unanswered = turn.unanswered or Unanswered.MESSAGE
        if self.visit:
            self.visit.receive_message(message)

    def _mark(self, turn: Turn) -> Mark:
        place = self.seq, len(self.transcript.messages), turn.message, turn.unanswered
        if self.visit is None:
            return Mark(*place)
        return Mark(*place, self.visit.dialogue, self.visit.answered_at, self.answer)

    def _note_side_effect(self, what: str) -> None:
        self.ledger.side_effect = Effect(self.seq, what)

    def _spend(self, usage: Usage, estimate: int | None = None) -> None:
        assert self.turn, "only a turn spends tokens"
        tokens = usage.total_tokens or estimate or 0
        self.usage += usage
        self.tokens += tokens
        self.turn.spent.usage += usage
        self.turn.spent.tokens += tokens

    def _note_request(self, record: ev.RequestRecord) -> None:
        self.requests = self.requests or RequestLog()
        self.requests.apply(record)

    def _model_failed(self, event: ev.ModelFailed | ev.SummaryFailed) -> None:
        if event.request:
            self._note_request(event.request)
        self._turn_event_with_usage(event)

    def _responded(self, event: ev.ModelResponded) -> None:
        if event.request:
            self._note_request(event.request)
        if self.turn and event.message.is_answer:
            self.ledger.answers[len(self.transcript.messages)] = self._mark(self.turn)
        self._turn_event(event)
        self._spend(event.usage, event.estimated_tokens)
        if self.turn and event.message.is_answer:
            self.turn.answer(self.workflow_state, event.message)
            if self.visit:
                self.answer = self.visit.state, event.message.text
        if self.visit:
            self.visit.receive_reply(event)
        if self.visit and self.turn and event.message.interrupted:
            prompted = self.turn.unanswered is Unanswered.PROMPT
            self.ledger.unfinished += (Answer(self.visit.state, event.message, prompted),)

    def _turn_event_with_usage(self, event: _WithUsage) -> None:
        self._turn_event(event)
        if event.usage:
            self._spend(event.usage, getattr(event, "estimated_tokens", None))

    def _key_used(self, event: ev.KeyUsed) -> None:
        self._note_side_effect(
            f"'{event.name}' was run, which is idempotent only under the same key"
        )

    def _tool_finished(self, event: ev.ToolFinished) -> None:
        assert self.turn, "no turn is running"
        call = self.turn.calls[event.result.call_id]
        if call.is_running and not (call.idempotent or event.idempotent):
            self._note_side_effect(
                f"the tool '{call.call.name}' was called, which is not known to be idempotent"
            )
        decision = call.decision(call.call.id) if call.decisions else None
        if decision and not decision.approved and self.turn.cancel_reason is None:
            self.ledger.denied |= {call.call.id}
        self._turn_event_with_usage(event)

    def _prompted(self, event: ev.ModelPrompted) -> None:
        self._turn_event(event)
        if self.visit:
            self.visit.prompt()

    def _summarised(self, event: ev.HistorySummarised) -> None:
        if event.request:
            self._note_request(event.request)
        text = SUMMARY_HEADING + event.text
        end = event.first or self.transcript.start_of(event.exchanges)
        self.transcript.keep_summary(
            StoredSummary(UserMessage(text), end, event.seq, len(self.transcript.messages))
        )
        self._spend(event.usage)

    def _ended(self, event: ev.TurnEnded) -> None:
        turn, id = self.turn, event.message_id
        end = len(self.transcript.messages)
        outcome = Outcome(event.status, event.error, end, end, self.workflow_path, event.seq)
        self.outcomes[id] = outcome
        if id in self.deliveries.machine_wants:
            self._delivery_event(event)
        if turn is None or (id != turn.id and id not in turn.joined):
            self._end_request(self.queue.take(id))
            self.ledger.visible[id] = None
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
        self._note_ending(turn, event)
        if self.visit:
            self.visit.end_turn()
            self._end_request(turn.message)
        if event.error and self.transcript.starts:
            turn.mark_if_unfit(event.error, self.transcript)

    def _note_ending(self, turn: Turn, event: ev.TurnEnded) -> None:
        """Keep the place of a turn that a regeneration could go on with."""
        if turn.branches:  # A copy ends a turn without hearing from them.
            self._note_side_effect("a branch was cut off, and may have run a tool")
        if turn.message.role or (turn.message.move and not turn.laps):
            return
        length = len(self.transcript.messages)
        if event.error and (turn.unanswered or self.visit):
            self.ledger.stops[length] = self._mark(turn)
        else:
            self.ledger.stops.pop(length, None)

    def _end_request(self, message: ev.MessageAccepted) -> None:
        """A deadline that ends with no move, and with none set in its place, was the last."""
        if self.visit and self.visit.deadline is None and self.is_live_deadline(message.move):
            self.visit.schedule = None

    def _imported(self, event: ev.HistoryImported) -> None:
        for message in event.messages:
            opens = message.role == "user" and message.source != "correction"
            if message.role == "assistant" and message.is_answer:
                index = len(self.transcript.messages)
                self.ledger.answers[index] = Mark(event.seq, index)
            self.transcript.add(message, opens=opens)

    def _labelled(self, event: ev.LabelsChanged) -> None:
        self.labels = event.labels

    def _linked(self, event: ev.ConversationLinked) -> None:
        self.parent = event.parent

    def _copied(self, event: ev.JournalCopied) -> None:
        self.parent = event.parent
        self.released[None] = event.seq
        self._delivery_event(event)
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
        self.ledger.workflow_change = Effect(event.seq, "the workflow's data has changed")

    def _renamed(self, event: ev.StateRenamed) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.rename(event)

    def _deadline_set(self, event: ev.DeadlineSet) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.schedule = event
        self.visit.suspended = ()

    def _action_started(self, event: ev.ActionStarted) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.start_action(event)
        if not event.idempotent:
            self._note_side_effect(
                f"the {event.action} of state '{event.state}' was called, "
                "which is not known to be idempotent"
            )

    def _action_finished(self, event: ev.ActionFinished) -> None:
        assert self.visit and self.turn, "actions run only in a workflow's turn"
        self.visit.finish_action(event)
        self.turn.spent.until = event.time
        if event.error is None:
            self.turn.crashes = NO_CRASHES
        if event.text is not None:
            message = AssistantMessage(event.text)
            self.transcript.add(message)
            self.turn.answer(self.visit.state, message)

    def _branches_started(self, event: ev.BranchesStarted) -> None:
        assert self.visit, "the workflow has not started"
        self.visit.start_branches(event)

    def _branch_finished(self, event: ev.BranchFinished) -> None:
        assert self.visit and self.visit.fan_out, "no branches were started"
        self.visit.fan_out = self.visit.fan_out.after(event)
        if not event.idempotent:
            self._note_side_effect(
                f"branch {event.index + 1} of state '{self.visit.state}' may have run "
                "a tool or an action that is not idempotent"
            )
        self._turn_event_with_usage(event)

    def _delivery_event(self, event: ev.Event) -> None:
        self.deliveries = self.deliveries.after(event)

    def _nothing_more(self, event: ev.Event) -> None:
        """The event is there for readers, or `apply` has done all that it needs."""


_FOLDS: dict[type[ev.Event], Any] = {
    ev.StateChanged: Conversation._state_changed,
    ev.MessageAccepted: Conversation._accepted,
    ev.TurnStarted: Conversation._started,
    ev.MessageJoined: Conversation._joined,
    ev.ModelResponded: Conversation._responded,
    ev.ModelFailed: Conversation._model_failed,
    ev.ToolFinished: Conversation._tool_finished,
    ev.UsageAdded: Conversation._turn_event_with_usage,
    ev.TimerSet: Conversation._nothing_more,
    ev.ModelPrompted: Conversation._prompted,
    ev.HistorySummarised: Conversation._summarised,
    ev.TurnEnded: Conversation._ended,
    ev.Rewound: edits.apply_rewind,
    ev.HistoryImported: Conversation._imported,
    ev.LabelsChanged: Conversation._labelled,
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
    ev.KeyUsed: Conversation._key_used,
    **dict.fromkeys(DELIVERY_EVENTS, Conversation._delivery_event),
    ev.AgentAssigned: Conversation._nothing_more,
    ev.ToolFinishedLate: Conversation._nothing_more,
    ev.SummaryFailed: Conversation._model_failed,
}
