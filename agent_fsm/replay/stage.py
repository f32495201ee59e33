"""The conversation that a replay's turns run in. It has no store, and its time is the recording's."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.overrides import LiveOptions
from agent_fsm.clock import ManualClock
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, Failure
from agent_fsm.core.turn import Check
from agent_fsm.core.workflow import deadlines
from agent_fsm.replay.judge import Judge, Phase
from agent_fsm.replay.marks import may_be_marked, quote
from agent_fsm.replay.recording import Recording
from agent_fsm.replay.script import Entry, Script
from agent_fsm.turn.family import Caller
from agent_fsm.turn.hooks import needs_check
from agent_fsm.turn.ports import StandIn
from agent_fsm.turn.run import FencedError, Run

_OWNER = "replay"
_ROUNDING = 0.05
"""Seconds by which a deadline may come out later than it did, as only commits have a recorded time."""


class RecordedClock(ManualClock):
    def advance_to(self, now: float) -> bool:
        """Say whether that called anything."""
        self._now = max(self._now, now)
        return bool(self._call_due())


class Stage:
    """A `TurnSession` that feeds each recorded input at the place where it came."""

    stand_in: StandIn | None

    def __init__(
        self, agent: Agent[Any], recording: Recording, live_from: int | None, caller: Caller | None
    ) -> None:
        renamed = agent.workflow.renamed if agent.workflow else {}
        self.script = Script(recording.events, renamed, f"Conversation {recording.id!r}")
        self.judge = Judge(recording, self.script, live_from)
        self.agent, self.recording, self.caller, self.id = agent, recording, caller, recording.id
        self.clock = RecordedClock(recording.events[0].time if recording.events else 0.0)
        self.conversation = Conversation()
        self.events: list[ev.Event] = []
        self.run: Run | None = None

    @property
    def is_closed(self) -> bool:
        return self.judge.phase is Phase.OVER

    async def commit[T](self, build: Callable[[Batch], T]) -> T:
        """Inputs that came before these events are fed first. They are then decided again, as they were."""
        batch = self._batch()
        result = build(batch)
        if any(map(may_be_marked, batch.events)) and self._catch_up():
            batch = self._batch()
            result = build(batch)
        self._append(batch, may_cut=True)
        owner = self.run if self.run and self.run.owns_turn else None
        while self._is_input_awaited():
            self.feed()
        if owner and not owner.owns_turn:  # Its process died before it could act on this commit.
            raise FencedError
        return result

    def _is_input_awaited(self) -> bool:
        """Not before a message's hooks have run, or a cancel would leave it withheld."""
        turn = self.conversation.turn
        if self.judge.phase is not Phase.FOLLOWING or (turn and turn.check is Check.PENDING):
            return False
        return self.script.awaited_input() is not None

    def take(self, batch: Batch, *, alone: bool = False) -> None:
        if message := self.conversation.current:
            checks = needs_check(self.agent, self.conversation, LiveOptions())
            id = message.message_id
            batch.add(decisions.take(self.conversation, id, _OWNER, alone=alone, checks=checks))

    def _batch(self) -> Batch:
        return Batch(self.conversation, self.clock.now())

    def _append(self, batch: Batch, *, may_cut: bool = False) -> None:
        for event in batch.events:
            if may_cut and self._is_cut_before(event):
                self._catch_up()
                raise FencedError
            self.conversation.apply(event)
            self.events.append(event)
            self.judge.see(event, self.run.error if self.run else None)
        if self.run and batch.events:
            self.run.follow()

    def _is_cut_before(self, event: ev.Event) -> bool:
        """A fork may have been made between two decisions of one commit."""
        head = self.script.head if self.judge.phase is Phase.FOLLOWING else None
        return bool(
            head and type(head.event) is ev.JournalCopied and self.run and not event.continues
        )

    def _catch_up(self) -> bool:
        """Bring the inputs and the time up to the next mark, and say whether anything changed."""
        before = self.conversation.seq, self.clock.now()
        while self.feed():
            pass
        if self.judge.phase is Phase.FOLLOWING and (head := self.script.head):
            self.clock.advance_to(head.event.time)
        return before != (self.conversation.seq, self.clock.now())

    def feed(self) -> bool:
        """Append the script's next entry if it is an input, and say whether it was."""
        head = self.script.head
        if not (head and head.is_input and self.judge.phase is Phase.FOLLOWING):
            return False
        self.feed_entry(head)
        return True

    def feed_entry(self, entry: Entry) -> None:
        event, timer = entry.event, self.conversation.timer
        is_time = bool(entry.mark) or type(event) is ev.ApprovalsWithdrawn
        is_nearly_due = is_time and timer and 0 < timer - event.time < _ROUNDING
        batch = Batch(self.conversation, timer if timer and is_nearly_due else event.time)
        self.clock.advance_to(batch.now)
        try:
            if is_time:
                deadlines.check(batch, self.agent.workflow)
            elif type(event) is ev.TurnResumed:
                self.take(batch, alone=bool(event.alone))
            else:
                batch.add(self._again(event))
        except AgentError as error:
            self.judge.differ(
                entry, f"it is refused: {quote(str(error))}", "an input is now refused"
            )
            return
        if entry.mark is None:
            self.judge.fed(entry)
        self._append(batch)
        if not entry.is_done:
            self.judge.differ(entry, "it does not pass")

    def _again(self, event: ev.Event) -> Sequence[ev.Event]:
        """The events of an input, as the conversation now stands."""
        conversation, turn = self.conversation, self.conversation.turn
        match event:
            case ev.MessageAccepted():
                # What it interrupted has an entry of its own, but it keeps its place in the queue.
                accepted = decisions.accept(conversation, replace(event, when_busy=None), None)
                return [
                    replace(each, when_busy=event.when_busy)
                    if type(each) is ev.MessageAccepted
                    else each
                    for each in accepted
                ]
            case ev.CancelRequested(reason=reason) | ev.TurnEnded(error=Failure(message=reason)):
                id = self.judge.deadline_ids.get(event.message_id, event.message_id)
                return decisions.cancel(conversation, [id or ""], reason)
            case ev.ApprovalDecided():
                # A cancel or a deadline may have denied it already.
                waiting = [each.id for each in turn.pending_approvals] if turn else []
                return decisions.decide(conversation, [event] * (event.approval_id in waiting))
            case ev.ClaimsReleased():
                return [ev.ClaimsReleased(_OWNER)]
            case ev.UsageAdded() | ev.HistorySummarised() | ev.ChildProgressed() if turn is None:
                return []
        return [event]

    def emit(self, delta: ev.Delta) -> None:
        """Nobody is listening."""

    def call_soon(self, function: Callable[[], object]) -> None:
        """Only progress lines and the usage of real work come this way."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> NoReturn:
        raise AssertionError("nothing that a replay runs outlasts its turn")

    async def open_child(self, agent: Agent[Any], caller: Caller) -> NoReturn:
        raise AssertionError("the stand-in answers for children")


async def settle(stage: Stage) -> None:
    """Give the turn's tasks time to block. They do no I/O, so a few passes of the loop are enough."""
    seq = None
    while seq != stage.conversation.seq:
        seq = stage.conversation.seq
        for _ in range(12):
            await asyncio.sleep(0)
