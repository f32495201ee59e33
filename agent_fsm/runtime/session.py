"""One conversation in this process. It takes inputs, commits a turn's events, and hands on outcomes."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.overrides import LiveOptions, output_types
from agent_fsm.agents.reply import Reply, reply_to
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch, Decide
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.deliveries import NO_DELIVERIES
from agent_fsm.core.errors import (
    AgentError,
    DeadlockError,
    InputError,
    MachineClosedError,
    StoreError,
    UnknownConversationError,
)
from agent_fsm.core.lifecycle import IDLE_STATES, AgentState
from agent_fsm.core.workflow import deadlines
from agent_fsm.log import log
from agent_fsm.runtime import bookkeeping, outcomes
from agent_fsm.runtime.assignment import Fit, fit, wrong_agent_error
from agent_fsm.runtime.delivery import Delivery, Sender
from agent_fsm.runtime.journal import Journal
from agent_fsm.runtime.publisher import Publisher
from agent_fsm.runtime.resources import Phase, Resources
from agent_fsm.runtime.scheduler import Scheduler
from agent_fsm.turn import user_code
from agent_fsm.turn.family import Caller


class Session:
    """What stands behind a ChatAgentStateMachine. All of it runs on the host's loop."""

    stand_in = None

    def __init__(self, id: str, resources: Resources) -> None:
        self.id = id
        self.resources = resources
        self.clock = resources.clock
        self.phase = Phase.OPEN
        self.journal = Journal(
            id, resources.store, resources.clock, self._before_write, self._on_events
        )
        self.conversation = self.journal.conversation
        self.publisher = Publisher(id, self.conversation, resources.feed)
        self.delivery = Delivery(self.conversation)
        self.scheduler = Scheduler(self)
        self.swapped_agent: Agent[Any] | None = None
        self.caller: Caller | None = None
        self.machine: Any = None
        """The application's handle on it, if the application has asked for one."""

    @property
    def agent(self) -> Agent[Any]:
        return self.swapped_agent or self.resources.agent

    @property
    def fit(self) -> Fit:
        swapped = self.swapped_agent is not None
        return fit(self.conversation, self.resources.agent_names, swapped=swapped)

    @property
    def is_closed(self) -> bool:
        return self.phase is Phase.CLOSED

    @property
    def is_dispatched(self) -> bool:
        return self.resources.dispatcher is not None and self.conversation.parent is None

    # Inputs.

    async def send(
        self,
        message: ev.MessageAccepted,
        live: LiveOptions | None = None,
        check: Callable[[], object] = lambda: None,
    ) -> Sender:
        """Have a message accepted, unless `check` raises."""
        id, senders = message.message_id, self.delivery.senders
        sender = Sender(contextvars.copy_context(), live)

        def accept(conversation: Conversation) -> list[ev.Event]:
            self.refuse_if_closing()
            self.refuse_if_wrong_agent()
            events = decisions.accept(conversation, message, self.resources.max_queue)
            if events:
                check()
                senders[id] = sender
            return events

        try:
            if await self.append_input(accept):
                return sender
            return Sender(sender.context, live, is_resend=True)
        except asyncio.CancelledError:
            # It may have been stored, and its sender will never know.
            if senders.get(id) is sender:
                await self.withdraw(id, "The sender was cancelled.")
            raise
        except StoreError as error:
            if type(error) is StoreError:
                advice = f"To send it again with no risk of a second turn, pass message_id={id!r}."
                error.args = (f"{error} {advice}",)
            raise
        finally:
            if senders.get(id) is sender and not self.conversation.knows(id):
                del senders[id]
            if live:
                self.update_pin()

    async def append_input(self, decide: Decide) -> bool:
        """Append an input, after any deadline that has passed, and see to the work that follows."""
        conversation = self.conversation
        if self.is_closed:
            self.refuse_if_closing()

        def build(batch: Batch) -> bool:
            if self.fit in (Fit.FOREIGN, Fit.NEEDS_PARENT):
                self.refuse_if_wrong_agent()
            return batch.decide(decide)

        before = conversation.seq
        try:
            if conversation.timer:
                with suppress(InputError):  # The data no longer fits. A turn will say so.
                    await self.queue_deadline()
            appended = await self.journal.append_input(build)
        except BaseException as error:
            if isinstance(error, UnknownConversationError):
                self.stop(error)
            elif conversation.seq > before:
                self.scheduler.activate()
            raise
        self.scheduler.activate()
        dispatcher = self.resources.dispatcher
        # Even if nothing was appended: this may be the second try of a sender that died here.
        if dispatcher and self.is_dispatched and conversation.state not in IDLE_STATES:
            await dispatcher.dispatch(self.id)
        return appended

    async def queue_deadline(self) -> None:
        """If the workflow's deadline has passed, queue its move."""

        def build(batch: Batch) -> None:
            if self.fit is Fit.OURS:
                deadlines.check(batch, self.agent.workflow)

        if self.conversation.timer:
            await self.journal.append(build)

    async def cancel(self, message_id: str | None, reason: str) -> bool:
        """Cancel a message, or else the current one, and wait for that to take effect."""
        chosen: list[str] = []

        def cancel(conversation: Conversation) -> list[ev.Event]:
            current = decisions.work_in_hand(conversation)
            chosen[:] = [message_id] if message_id else [current.message_id] if current else []
            return decisions.cancel(conversation, chosen, str(reason))

        if self.is_closed and self.conversation.state is AgentState.READY:
            return False
        cancelled = await self.append_input(cancel)
        if (
            chosen
            and (cancelled or chosen[0] in self.conversation.unsettled)
            and not self.is_caller
        ):
            await self.wait_for_reply(chosen[0])
        return cancelled

    async def withdraw(self, message_id: str, reason: str) -> None:
        """Cancel a message whose sender is leaving. If that is a crash, leave it to be resumed."""
        if self.delivery.fault or self.scheduler.is_crashing:
            return
        with anyio.CancelScope(shield=True):
            try:
                await self.cancel(message_id, reason)
            except AgentError as error:
                kind = type(error).__name__
                log(logging.WARNING, "cancel_failed", conversation_id=self.id, error=kind)

    def refuse_if_closing(self) -> None:
        if self.phase is Phase.OPEN:
            return
        if isinstance(self.delivery.fault, UnknownConversationError):
            raise self.delivery.fault
        raise MachineClosedError("The machine is closed, so it takes no more input.")

    def refuse_if_wrong_agent(self) -> None:
        """Once a swapped agent's work is done, the host's agent may have the conversation back."""
        kind, conversation = self.fit, self.conversation
        if kind is Fit.NEEDS_PARENT:
            raise InputError(
                f"Conversation {self.id!r} works for another. Address its parent, {conversation.parent!r}."
            )
        if kind is Fit.FOREIGN or (kind is Fit.NEEDS_SWAP and decisions.work_in_hand(conversation)):
            raise wrong_agent_error(self.id, conversation, kind)

    # What a turn needs.

    def may_start_turn(self) -> bool:
        if self.phase not in (Phase.OPEN, Phase.DRAINING):
            return False
        kind = self.fit
        return kind is Fit.OURS or (kind is Fit.NEEDS_SWAP and self.conversation.is_being_cancelled)

    def commit[T](self, build: Callable[[Batch], T]) -> Coroutine[Any, Any, T]:
        return self.delivery.retry_store(partial(self.journal.append, build, []))

    def _before_write(self, batch: Batch) -> None:
        bookkeeping.record_agent(self, batch, swapped=self.swapped_agent is not None)
        has_callback = self.resources.courier or self.delivery.callback
        if has_callback or self.conversation.deliveries is not NO_DELIVERIES:
            bookkeeping.record_debts(self, batch)

    def emit(self, delta: ev.Delta) -> None:
        self.publisher.publish_delta(delta)
        self.resources.store.relay(self.id, self.conversation.seq, delta)

    def call_soon(self, function: Callable[[], object]) -> None:
        self.resources.loop.call_soon(function)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self.resources.loop.spawn(work)

    async def open_child(self, agent: Agent[Any], caller: Caller) -> Session:
        child: Session = await self.resources.open_session(caller.child_id, caller)
        child.swapped_agent = agent
        return child

    @property
    def running_task(self) -> asyncio.Task[None] | None:
        return self.scheduler.task if self.scheduler.run else None

    async def take_from_parent(self, decide: Decide) -> None:
        """A parent's input is part of its turn, so it waits for a store that is away."""
        await self.delivery.retry_store(partial(self.append_input, decide))

    # Waiting.

    @property
    def is_caller(self) -> bool:
        """Whether the running code is a tool, hook or callback that this conversation waits for."""
        return self in user_code.waiters()

    def refuse_if_caller(self, what: str) -> None:
        if self.is_caller:
            raise DeadlockError(
                f"{what} was awaited inside this machine's own turn, which would wait for ever. "
                "Use submit(), and don't await its ticket there."
            )

    def prepare_to_wait(self, what: str) -> None:
        """Make sure that a wait for this conversation can end."""
        self.refuse_if_caller(what)
        if self.conversation.parent is None:
            # Release the caller's `max_turns` place, or the two turns could deadlock.
            for caller in user_code.waiters():
                if isinstance(caller, Session) and caller.resources is self.resources:
                    caller.scheduler.release_places()
        self.scheduler.activate()

    def has_reply(self, message_id: str) -> bool:
        """Whether a message's sender need wait no longer. It raises if no reply can be expected."""
        if self.delivery.is_delivering(message_id) or self.scheduler.is_pausing:
            return self.is_caller
        if self.delivery.has_reply(message_id):
            return True
        is_unattended = self.conversation.turn is None and not self.is_dispatched
        if is_unattended and not self.scheduler.is_active and self.fit is Fit.FOREIGN:
            self.refuse_if_wrong_agent()  # It was given to another agent while the message waited.
        return False

    async def wait_for_reply(self, message_id: str) -> None:
        while not self.has_reply(message_id):
            self.prepare_to_wait("A reply")
            await self.delivery.waiters.wait(message_id)

    async def wait_until_idle(self) -> None:
        self.prepare_to_wait("wait_until_idle()")
        delivery = self.delivery
        while self.scheduler.task or delivery.is_busy or self.conversation.state not in IDLE_STATES:
            if delivery.fault:
                raise delivery.fault
            if not (self.scheduler.task or delivery.is_busy or self.fit is Fit.NEEDS_PARENT):
                self.refuse_if_wrong_agent()
            await delivery.waiters.wait(None)

    def reply(self, message_id: str, sender: Sender | None = None) -> Reply[Any]:
        """`sender` has the original error, and the agent that answered, if this host ran the turn."""
        agent = (sender and sender.agent) or self.agent
        error = sender.error if sender else None
        outcome = self.conversation.outcomes.get(message_id)
        overrides = outcome.overrides if outcome else None
        types = output_types(agent.roles, overrides, sender.live if sender else None)
        return reply_to(message_id, self.conversation, types, agent.roles.answers_with_data, error)

    # Following the journal.

    def _on_events(self, events: Sequence[ev.Event]) -> None:
        """Act on events that have just been folded, whichever host appended them."""
        conversation, waiters = self.conversation, self.delivery.waiters
        self.publisher.publish(events)
        if conversation.timer:
            self.watch_deadline()
        if self.caller:
            self.caller.follow(conversation, events)
        for event in events:
            if type(event) is ev.TurnEnded:
                outcomes.hand_on(self, event)
        if conversation.deliveries.debts and any(
            type(event) is ev.DeliveryOwed for event in events
        ):
            self.deliver_owed()
        self.scheduler.update()
        if conversation.state is AgentState.AWAITING_APPROVAL:
            waiters.wake_all()
        waiters.wake(None)

    def deliver_owed(self) -> None:
        outcomes.deliver_owed(self)
        if self.resources.courier:
            self.resources.courier(self, {})

    def set_callback(self, callback: Callable[[Reply[Any]], object] | None) -> None:
        """Any thread may call this. The callback gets the answers that are owed to it."""
        self.delivery.callback = callback
        self.update_pin()
        if self.conversation.deliveries.debts and self.resources.loop.is_running:
            self.call_soon(self.deliver_owed)

    def watch_deadline(self) -> None:
        if self.conversation.timer and self.conversation.parent is None:
            self.resources.timer.expect(self.conversation.timer)

    async def refresh(self) -> None:
        try:
            await self.journal.catch_up()
        except UnknownConversationError as error:
            self.stop(error)

    def swap_agent(self, agent: Agent[Any]) -> None:
        """Any thread may call this. Work that was waiting for a swapped agent goes on."""

        def go_on() -> None:
            self.watch_deadline()
            self.scheduler.activate()

        was_waiting = self.fit is Fit.NEEDS_SWAP
        self.swapped_agent = agent
        self.update_pin()
        if was_waiting and self.resources.loop.is_running:
            self.call_soon(go_on)

    def update_pin(self) -> None:
        """Stay in memory for as long as anything is here that the journal could not bring back."""
        is_swapped = self.swapped_agent is not None and self.conversation.parent is None
        if not self.is_closed and (
            is_swapped or self.delivery.callback or self.delivery.holds_live_options
        ):
            self.resources.pinned.add(self)
        else:
            self.resources.pinned.discard(self)

    def stop(self, fault: AgentError) -> None:
        """Close at once. The stored conversation is as a crash would leave it."""
        if self.is_closed:
            return
        self.phase = Phase.CLOSED
        self.scheduler.abort()
        self.delivery.cancel()
        if isinstance(fault, UnknownConversationError):
            self.publisher.feed.forget(self.id)
        self.publisher.close(self.clock.now())
        self.delivery.fail(fault)
        self.update_pin()
