"""The engine behind a machine: it takes inputs, runs the task that works them off, and wakes those who wait."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import (
    AgentError,
    CallbackError,
    DeadlockError,
    InputError,
    MachineClosedError,
    StoreError,
    UnknownConversationError,
)
from agent_fsm.core.lifecycle import IDLE_STATES, LIFECYCLE, AgentState
from agent_fsm.log import bind_ids, log, log_events
from agent_fsm.runtime import user_code
from agent_fsm.runtime.agent import Agent
from agent_fsm.runtime.context import Context
from agent_fsm.runtime.executor import execute
from agent_fsm.runtime.hooks import Hooks
from agent_fsm.runtime.journal import Decide, Journal
from agent_fsm.runtime.reply import Reply, reply_to
from agent_fsm.runtime.run import Run
from agent_fsm.runtime.signals import Signals
from agent_fsm.runtime.subscriptions import Feed
from agent_fsm.runtime.tasks import loop_is_ending, start

if TYPE_CHECKING:
    from agent_fsm.runtime.home import Home

OWNER_POLL = 0.1
"""Seconds between looks at whether the process that owns the turn still lives."""
STORE_PATIENCE = 6
"""Failed writes in a row, over about three seconds, after which those who wait are told. The write is still retried."""


@dataclass(slots=True)
class Sent:
    """What came with a message from this process, and could not be journalled."""

    context: contextvars.Context
    hooks: tuple[Hooks, ...] = ()
    error: AgentError | None = None


@dataclass(slots=True)
class Shift:
    """The task that handles one message. It waits for its turn, runs it, and hands over the outcome."""

    message_id: str
    task: asyncio.Task[None]
    waiting: anyio.CancelScope | None = None
    run: Run | None = None


class Worker:
    """One conversation in this process."""

    def __init__(self, id: str, home: "Home") -> None:
        self.id, self.home = id, home
        self.journal = Journal(id, home.store, home.clock, self._on_events)
        self.conversation = self.journal.conversation
        self.feed = Feed()
        self.signals = Signals()
        self.facade: Any = None
        self.own_agent: Agent[Any] | None = None
        self.callback: Callable[[Reply[Any]], object] | None = None
        self.closing = False
        self.shutdown: ev.StateChanged | None = None
        self._sent: dict[str, Sent] = {}
        self._engaged = False
        """Whether this process has been given a reason to work. One that has only read the conversation has none."""
        self._shift: Shift | None = None
        self._fault: AgentError | None = None

    @property
    def agent(self) -> Agent[Any]:
        return self.own_agent or self.home.agent

    # Inputs.

    async def send(
        self, message: ev.MessageAccepted, hooks: tuple[Hooks, ...], vet: Callable[[], object]
    ) -> Sent | None:
        """Have a message accepted, unless `vet` raises. The result is None if it had been accepted before."""
        id, sent = message.message_id, Sent(contextvars.copy_context(), hooks)

        def accept(conversation: Conversation) -> list[ev.Event]:
            self.refuse_if_closing()
            if events := decisions.accept(conversation, message, self.home.max_queue):
                vet()
                self._sent[id] = sent
            return events

        try:
            return sent if await self.input(accept) else None
        except asyncio.CancelledError:
            if self._sent.get(id) is sent:  # It may have landed, and its sender will never know.
                await self.withdraw(id, "The sender was cancelled.")
            raise
        finally:
            if self._sent.get(id) is sent and not self.conversation.knows(id):
                del self._sent[id]
            if hooks:
                self.pin()

    async def input(self, decide: Decide) -> bool:
        """Append an input, after the move of any deadline that is overdue, and see to the work that follows."""
        conversation = self.conversation
        if self.feed.closed:
            self.refuse_if_closing()
        if conversation.parent and self.own_agent is None:
            raise InputError(
                f"Conversation {self.id!r} serves a tool call. Address its parent, {conversation.parent!r}."
            )
        before = conversation.seq
        try:
            if conversation.visit and conversation.visit.deadline:
                await self.journal.append(lambda now: decisions.ring(now, self.home.clock.now()))
            appended = await self.journal.offer(decide)
        except UnknownConversationError as error:
            self.stop(error)
            raise
        except BaseException:
            if conversation.seq > before and not loop_is_ending():
                self.engage()
            raise
        self.engage()
        return appended

    async def cancel(self, message_id: str | None, reason: str) -> bool:
        """Cancel a message, or the current one, and wait for that to take effect."""
        chosen: list[str] = []

        def cancel(conversation: Conversation) -> list[ev.Event]:
            current = conversation.current
            chosen[:] = [message_id] if message_id else [current.message_id] if current else []
            return decisions.cancel(conversation, chosen, str(reason))

        cancelled = await self.input(cancel)
        if chosen and self.conversation.knows(chosen[0]) and not self.is_caller:
            await self.wait(chosen[0])
        return cancelled

    async def withdraw(self, message_id: str, reason: str) -> None:
        """Cancel a message whose sender is on its way out."""
        shift = self._shift
        if self._fault or (shift and shift.task.cancelling() and loop_is_ending()):
            return  # That is a crash: the message stays in the journal, to be resumed.
        with anyio.CancelScope(shield=True):
            try:
                await self.cancel(message_id, reason)
            except AgentError as error:
                log(logging.WARNING, "cancel_failed", conversation_id=self.id, error=type(error).__name__)

    def sent(self, message_id: str) -> Sent | None:
        return self._sent.get(message_id)

    def refuse_if_closing(self) -> None:
        if self.closing:
            raise self._fault or MachineClosedError("The machine is closed, so it takes no more input.")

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

    def has_reply(self, message_id: str) -> bool:
        """Whether a message's sender need wait no longer. It raises if no reply can be expected."""
        conversation, run = self.conversation, self._shift and self._shift.run
        if message_id in conversation.outcomes:
            return not (run and message_id in run.ended) or self.is_caller
        if conversation.state is AgentState.AWAITING_APPROVAL:
            return True
        if self._fault:
            raise self._fault
        return False

    async def wait(self, message_id: str) -> None:
        while not self.has_reply(message_id):
            self.refuse_if_caller("A reply")
            await self.signals.wait(message_id)

    def reply(self, message_id: str, error: AgentError | None = None) -> Reply[Any]:
        return reply_to(message_id, self.conversation, self.agent, error)

    async def wait_until_idle(self) -> None:
        self.refuse_if_caller("wait_until_idle()")
        self.engage()
        while self._shift or self.conversation.state not in IDLE_STATES:
            if self._fault:
                raise self._fault
            await self.signals.wait(None)

    # Working.

    def engage(self) -> None:
        """Work off whatever the conversation owes, now or as soon as its owner is gone."""
        if not self.feed.closed and (self.conversation.parent is None or self.own_agent):
            self._engaged = True
            self._wake()

    def _wake(self) -> None:
        conversation = self.conversation
        if self._shift or not self._engaged:
            return
        if conversation.state in IDLE_STATES:
            # Only this process can go on with a paused message whose hooks it holds.
            self._engaged = any(sent.hooks for sent in self._sent.values())
            if conversation.visit and conversation.visit.deadline:
                self.home.alarm.expect(conversation.visit.deadline.at)
        elif message := conversation.current:
            sent, self._fault = self._sent.get(message.message_id), None
            task = start(self._work(message.message_id), sent.context.copy() if sent else None)
            self._shift = Shift(message.message_id, task)
            task.add_done_callback(self._after_work)

    async def _work(self, message_id: str) -> None:
        shift, home, conversation = self._shift, self.home, self.conversation
        assert shift
        bind_ids(self.id, message_id)
        owner, claimant = await home.ownership.name(), conversation.claimant
        if not await home.ownership.may_take(self.id, claimant):
            with anyio.CancelScope() as shift.waiting:
                await asyncio.sleep(OWNER_POLL)
            return

        def take(now: Conversation) -> list[ev.Event]:
            return (
                decisions.take(now, message_id, owner) if self._is_due(message_id) and now.claimant == claimant else []
            )

        # A turn that another is waiting for shares its place, and one that need only be closed needs none.
        slots = None if user_code.waiters() or (conversation.turn and conversation.turn.cancel_reason) else home.slots
        if slots:
            with anyio.CancelScope() as shift.waiting:
                await slots.acquire()
            if shift.waiting.cancelled_caught:
                return
            shift.waiting = None
        try:
            if await self.persist(take) and (turn := conversation.turn) and turn.owner == owner:
                hooks = sent.hooks if (sent := self._sent.get(message_id)) else ()
                shift.run = Run(self, turn, hooks)
                await execute(shift.run, has_live_objects=bool(hooks))
                await self._hand_over(shift.run)
        finally:
            if slots:
                slots.release()

    def _is_due(self, message_id: str) -> bool:
        current = self.conversation.current
        return bool(
            self._engaged
            and self.conversation.state not in IDLE_STATES
            and current
            and current.message_id == message_id
        )

    async def _hand_over(self, run: Run) -> None:
        """Tell the hooks and the callback of an outcome, before its senders hear of it."""
        if run.turn.id not in self.conversation.outcomes or not run.ended:
            return
        listeners: list[Callable[..., object]] = [partial(hook, Context(run)) for hook in run.listeners("turn_end")]
        if listeners or self.callback:
            reply = self.reply(run.turn.id, run.error)
            if self.callback and reply.text:
                listeners.append(self.callback)
            for listener in listeners:
                try:
                    await run.call("A turn_end hook or the response callback", listener, reply)
                except CallbackError:
                    continue  # It has been logged, and the outcome stands.

    def _after_work(self, task: asyncio.Task[None]) -> None:
        shift, self._shift = self._shift, None
        if shift and (run := shift.run):
            for message_id in run.ended:
                self._settle(message_id, run.error)
        if task.cancelled():
            self._halt(self._fault or MachineClosedError("The turn's task was stopped. The next input resumes it."))
        elif isinstance(error := task.exception(), UnknownConversationError):
            self.stop(error)
        elif error:
            log(logging.ERROR, "worker_failed", conversation_id=self.id, exc_info=error)
            self._halt(error if isinstance(error, AgentError) else user_code.blame("The turn's task", error))
        self._wake()
        if self._shift is None:
            self.signals.send(None)

    def _halt(self, fault: AgentError) -> None:
        self._fault, self._engaged = fault, False
        self.signals.send_all()

    async def persist(self, decide: Decide) -> bool:
        """Append progress, however long the store takes to accept it."""
        failures = 0

        async def on_failure(error: StoreError) -> None:
            nonlocal failures
            failures += 1
            log(logging.ERROR, "store_write_failed", error=str(error), failures=failures)
            if failures == STORE_PATIENCE:
                self._fault = StoreError(f"{error} The message is stored, and its turn goes on once writes succeed.")
                self.signals.send_all()
            await asyncio.sleep(min(0.05 * 2 ** min(failures, 6), 2))

        appended = await self.journal.append(decide, on_failure)
        if failures >= STORE_PATIENCE:
            self._fault = None
        return appended

    def adopt(
        self, finish: Callable[[asyncio.Task[Any]], Coroutine[Any, Any, None]], thread: asyncio.Task[Any]
    ) -> None:
        """See a thread through whose call has been given up."""
        if self.feed.closed or thread.cancelling():
            thread.cancel()
        else:
            self.home.spawn(finish(thread)).add_done_callback(lambda _: thread.cancel())

    # Publishing.

    def publish_delta(self, delta: ev.Delta) -> None:
        self.feed.publish_delta(self.id, delta)
        if self.home.feed:
            self.home.feed.publish_delta(self.id, delta)

    def _on_events(self, events: Sequence[ev.Event]) -> None:
        """Act on events that have just been folded, whichever process appended them."""
        shift, conversation = self._shift, self.conversation
        run = shift and shift.run
        self.feed.publish(self.id, events)
        if self.home.feed:
            self.home.feed.publish(self.id, events)
        log_events(self.id, events)
        for event in events:
            if type(event) is ev.TurnEnded and not (run and event.message_id in run.ended):
                self._settle(event.message_id, None)
            elif type(event) is ev.DeadlineSet:
                self.home.alarm.expect(event.at)
        told_to_stop = conversation.turn is not None and conversation.turn.cancel_reason is not None
        if run and (told_to_stop or (conversation.turn and not run.owns)):
            run.scope.cancel()
        elif shift and shift.waiting and (told_to_stop or not self._is_due(shift.message_id)):
            shift.waiting.cancel()
        if conversation.state is AgentState.AWAITING_APPROVAL:
            self.signals.send_all()
        elif shift is None:
            self._wake()
            self.signals.send(None)

    def _settle(self, message_id: str, error: AgentError | None) -> None:
        if message_id in self.conversation.outcomes and (sent := self._sent.pop(message_id, None)):
            sent.error = error
            if sent.hooks:
                self.pin()
        self.signals.send(message_id)

    def pin(self) -> None:
        """Stay in memory for as long as anything is here that the journal could not bring back."""
        irreplaceable = self.callback or any(sent.hooks for sent in self._sent.values())
        if not self.feed.closed and (irreplaceable or (self.own_agent and self.conversation.parent is None)):
            self.home.pinned.add(self)
        else:
            self.home.pinned.discard(self)

    async def refresh(self) -> None:
        try:
            await self.journal.catch_up()
        except UnknownConversationError as error:
            self.stop(error)

    # Closing.

    async def close(self, *, cancel: bool) -> None:
        """Finish or cancel what this process has taken on, then stop. If interrupted, stop as a crash would."""
        self.refuse_if_caller("aclose()")
        self.closing = True
        try:
            await self.journal.append(lambda _: [])  # Let any input that is being written land first.
            owed = self.conversation.unsettled if self._engaged else []
            if cancel and owed and self.conversation.state not in IDLE_STATES:
                await self.input(lambda now: decisions.cancel(now, owed, "The machine was closed."))
            for message_id in owed:
                await self.wait(message_id)
            self._engaged = False
            while (shift := self._shift) and not self._fault:
                if shift.waiting:
                    shift.waiting.cancel()
                await self.signals.wait(None)
        except AgentError as error:
            log(logging.WARNING, "closed_with_work_left", conversation_id=self.id, error=type(error).__name__)
        finally:
            task = self._shift.task if self._shift else None
            self.stop(MachineClosedError("The machine was closed before this message had an outcome."))
            if task:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])

    def stop(self, fault: AgentError) -> None:
        """End this object now. The stored conversation is as a crash would leave it."""
        if self.feed.closed:
            return
        self.closing = True
        if self._shift:
            self._shift.task.cancel()
        if "shutdown" in LIFECYCLE.triggers(self.conversation.state):
            (move,) = decisions.moves(self.conversation.state, "shutdown")
            assert isinstance(move, ev.StateChanged)
            ev.stamp(move, 0, self.home.clock.now())
            self.shutdown = move
        self.feed.close((self.id, self.shutdown) if self.shutdown else None)
        self._halt(fault)
        self.home.forget(self)
