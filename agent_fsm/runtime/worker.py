"""One conversation in this process: it takes inputs, tells subscribers, and lets senders wait for outcomes."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import anyio

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.hooks import Hooks
from agent_fsm.agents.reply import Reply, reply_to
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import (
    AgentError,
    DeadlockError,
    InputError,
    MachineClosedError,
    StoreError,
    UnknownConversationError,
)
from agent_fsm.core.lifecycle import IDLE_STATES, LIFECYCLE, AgentState
from agent_fsm.log import log, log_events
from agent_fsm.runtime import user_code
from agent_fsm.runtime.drain import Drain, Sent
from agent_fsm.runtime.journal import Decide, Journal
from agent_fsm.runtime.moves import ring
from agent_fsm.runtime.run import Run
from agent_fsm.runtime.signals import Signals
from agent_fsm.runtime.subscriptions import Feed

if TYPE_CHECKING:
    from agent_fsm.runtime.home import Home


class Worker:
    """What stands behind a ChatAgentStateMachine."""

    def __init__(self, id: str, home: "Home") -> None:
        self.id, self.home = id, home
        self.journal = Journal(id, home.store, home.clock, self._on_events)
        self.conversation = self.journal.conversation
        self.feed, self.signals, self.drain = Feed(), Signals(), Drain(self)
        self.facade: Any = None
        self.own_agent: Agent[Any] | None = None
        self.callback: Callable[[Reply[Any]], object] | None = None
        self._early: list[tuple[int, ev.Delta]] = []
        self.closing = False
        self.shutdown: ev.StateChanged | None = None

    @property
    def agent(self) -> Agent[Any]:
        return self.own_agent or self.home.agent

    @property
    def stopped(self) -> bool:
        return self.feed.closed

    @property
    def _is_ours_to_run(self) -> bool:
        """A linked conversation has another agent than the host's, which only its parent's tool call knows."""
        return self.conversation.parent is None or self.own_agent is not None

    # Inputs.

    async def send(
        self, message: ev.MessageAccepted, hooks: tuple[Hooks, ...], vet: Callable[[], object]
    ) -> Sent | None:
        """Have a message accepted, unless `vet` raises. The result is None if it had been accepted before."""
        id, sent, senders = message.message_id, Sent(contextvars.copy_context(), hooks), self.drain.sent

        def accept(conversation: Conversation) -> list[ev.Event]:
            self.refuse_if_closing()
            if events := decisions.accept(conversation, message, self.home.max_queue):
                vet()
                senders[id] = sent
            return events

        try:
            return sent if await self.input(accept) else None
        except asyncio.CancelledError:
            if senders.get(id) is sent:  # It may have landed, and its sender will never know.
                await self.withdraw(id, "The sender was cancelled.")
            raise
        except StoreError as error:
            if type(error) is StoreError:  # It may have landed.
                error.args = (f"{error} To send it again with no risk of a second turn, pass message_id={id!r}.",)
            raise
        finally:
            if senders.get(id) is sent and not self.conversation.knows(id):
                del senders[id]
            if hooks:
                self.pin()

    async def input(self, decide: Decide) -> bool:
        """Append an input, after the move of any deadline that is overdue, and see to the work that follows."""
        conversation = self.conversation
        if self.stopped:
            self.refuse_if_closing()
        if not self._is_ours_to_run:
            raise InputError(
                f"Conversation {self.id!r} serves a tool call. Address its parent, {conversation.parent!r}."
            )
        before = conversation.seq
        try:
            if conversation.visit and conversation.visit.deadline:
                self.home.alarm.expect(conversation.visit.deadline.at)  # Its timer may have gone with an earlier loop.
                await self.journal.append(lambda now: ring(self.agent.workflow, now, self.home.clock.now()))
            appended = await self.journal.offer(decide)
        except UnknownConversationError as error:
            self.stop(error)
            raise
        except BaseException:
            if conversation.seq > before:
                self.engage()
            raise
        self.engage()
        return appended

    def engage(self) -> None:
        """Work off whatever the conversation owes, now or as soon as its owner is gone."""
        if not self.stopped and self._is_ours_to_run:
            self.drain.engage()

    async def cancel(self, message_id: str | None, reason: str) -> bool:
        """Cancel a message, or the current one, and wait for that to take effect."""
        chosen: list[str] = []

        def cancel(conversation: Conversation) -> list[ev.Event]:
            current = conversation.current
            chosen[:] = [message_id] if message_id else [current.message_id] if current else []
            return decisions.cancel(conversation, chosen, str(reason))

        if self.stopped and self.conversation.state is AgentState.READY:
            return False
        cancelled = await self.input(cancel)
        if chosen and (cancelled or chosen[0] in self.conversation.unsettled) and not self.is_caller:
            await self.wait(chosen[0])
        return cancelled

    async def withdraw(self, message_id: str, reason: str) -> None:
        """Cancel a message whose sender is on its way out, unless that is a crash, which leaves it to be resumed."""
        if not self.drain.is_crashing:
            with anyio.CancelScope(shield=True):
                try:
                    await self.cancel(message_id, reason)
                except AgentError as error:
                    log(logging.WARNING, "cancel_failed", conversation_id=self.id, error=type(error).__name__)

    def refuse_if_closing(self) -> None:
        if self.closing:
            deleted = self.drain.fault if isinstance(self.drain.fault, UnknownConversationError) else None
            raise deleted or MachineClosedError("The machine is closed, so it takes no more input.")

    # Waiting.

    @property
    def is_caller(self) -> bool:
        """Whether the code that is running is a tool, hook or callback that this conversation waits for."""
        return self in user_code.waiters()

    def refuse_if_caller(self, what: str) -> None:
        if self.is_caller:
            raise DeadlockError(
                f"{what} was awaited inside this machine's own turn, which would wait for ever. "
                "Use submit(), and don't await its ticket there."
            )

    def prepare_to_wait(self, what: str) -> None:
        """See that a wait for this conversation can end."""
        self.refuse_if_caller(what)
        if self.conversation.parent is None:
            for waiter in user_code.waiters():  # Its place among the host's turns may be the one that this needs.
                if isinstance(waiter, Worker) and waiter.home is self.home:
                    waiter.drain.give_up_place()
        self.engage()

    def has_reply(self, message_id: str) -> bool:
        """Whether a message's sender need wait no longer. It raises if no reply can be expected."""
        if message_id in self.conversation.outcomes:
            return not self.drain.is_handing_over(message_id) or self.is_caller
        if self.conversation.state is AgentState.AWAITING_APPROVAL:
            return True
        if self.drain.fault:
            raise self.drain.fault
        return False

    async def wait(self, message_id: str) -> None:
        while not self.has_reply(message_id):
            self.prepare_to_wait("A reply")
            await self.signals.wait(message_id)

    async def wait_until_idle(self) -> None:
        self.prepare_to_wait("wait_until_idle()")
        while self.drain.task or self.conversation.state not in IDLE_STATES:
            if self.drain.fault:
                raise self.drain.fault
            await self.signals.wait(None)

    def reply(self, message_id: str, seen: Sent | Run | None = None) -> Reply[Any]:
        """`seen` has the original error, and the agent of the moment, if this process ran the turn."""
        return reply_to(
            message_id, self.conversation, (seen and seen.agent) or self.agent, seen.error if seen else None
        )

    # Publishing.

    def say(self, delta: ev.Delta) -> None:
        self._publish_delta(delta)
        self.home.store.relay(self.id, self.conversation.seq, delta)

    def hear(self, seq: int, delta: ev.Delta) -> None:
        """Take a delta from another process. It is held back until the events before it have been published."""
        self._early.append((seq, delta))
        self._release_deltas()

    def _release_deltas(self) -> None:
        early, self._early, turn = self._early, [], self.conversation.turn
        for seq, delta in early:
            if seq > self.conversation.seq:
                self._early.append((seq, delta))
            elif turn and turn.id == delta.message_id and delta.attempt > turn.attempts.made:
                self._publish_delta(delta)

    def _publish_delta(self, delta: ev.Delta) -> None:
        self.feed.publish_delta(self.id, delta)
        if self.home.feed:
            self.home.feed.publish_delta(self.id, delta)

    def _on_events(self, events: Sequence[ev.Event]) -> None:
        self.feed.publish(self.id, events)
        if self.home.feed:
            self.home.feed.publish(self.id, events)
        if self._early:
            self._release_deltas()
        log_events(self.id, events)
        if (visit := self.conversation.visit) and visit.deadline:
            self.home.alarm.expect(visit.deadline.at)
        self.drain.follow(events)

    async def refresh(self) -> None:
        try:
            await self.journal.catch_up()
        except UnknownConversationError as error:
            self.stop(error)

    # Staying and going.

    def pin(self) -> None:
        """Stay in memory for as long as anything is here that the journal could not bring back."""
        swapped = self.own_agent is not None and self.conversation.parent is None
        if not self.stopped and (self.callback or swapped or self.drain.holds_hooks):
            self.home.pinned.add(self)
        else:
            self.home.pinned.discard(self)

    def adopt(
        self, finish: Callable[[asyncio.Task[Any]], Coroutine[Any, Any, None]], thread: asyncio.Task[Any]
    ) -> None:
        """See a thread through whose call has been given up."""
        if self.stopped or thread.cancelling():
            thread.cancel()
        else:
            self.home.spawn(finish(thread)).add_done_callback(lambda _: thread.cancel())

    async def finish(self, *, cancel: bool) -> None:
        """Take no more input, and finish or cancel what this process has taken on."""
        drain, self.closing = self.drain, True
        try:
            await self.journal.append(lambda _: [])  # Let any input that is being written land first.
            owed = self.conversation.unsettled if drain.engaged else []
            if cancel and owed and self.conversation.state not in IDLE_STATES:
                await self.input(lambda now: decisions.cancel(now, owed, "The machine was closed."))
            for message_id in owed:
                await self.wait(message_id)
            drain.disengage()
            while drain.task and not (drain.fault or cancel):
                await self.signals.wait(None)
        except AgentError as error:
            log(logging.WARNING, "closed_with_work_left", conversation_id=self.id, error=type(error).__name__)

    async def close(self, *, cancel: bool) -> None:
        """Finish, then stop. If that is interrupted, what is left is as a crash would leave it."""
        try:
            await self.finish(cancel=cancel)
        finally:
            self.stop(MachineClosedError("The machine was closed before this message had an outcome."))
            await self.join()

    async def release(self) -> None:
        """This object has stopped but its host lives on, so other hosts must be told not to wait for it."""
        owner = await self.home.ownership.name() if self.conversation.unsettled else ""
        with suppress(StoreError):
            await self.journal.append(lambda now: [ev.ClaimsReleased(owner)] if now.is_claimed_by(owner) else [])

    def stop(self, fault: AgentError) -> None:
        """End this object now. The stored conversation is as a crash would leave it."""
        if self.stopped:
            return
        self.closing = True
        self.drain.abort()
        if "shutdown" in LIFECYCLE.triggers(self.conversation.state):
            (move,) = decisions.moves(self.conversation.state, "shutdown")
            assert isinstance(move, ev.StateChanged)
            ev.stamp(move, 0, self.home.clock.now())
            self.shutdown = move
        if isinstance(fault, UnknownConversationError):
            self.feed.forget(self.id)
        self.feed.close((self.id, self.shutdown) if self.shutdown else None)
        self.drain.halt(fault)
        self.home.forget(self)

    async def join(self) -> None:
        if task := self.drain.task:
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])
