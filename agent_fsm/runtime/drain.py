"""The task that works off a conversation's messages. There is one while there is work, and none otherwise."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.context import Context
from agent_fsm.agents.hooks import Hooks
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, CallbackError, MachineClosedError, StoreError, UnknownConversationError
from agent_fsm.core.lifecycle import IDLE_STATES, AgentState
from agent_fsm.log import bind_ids, log
from agent_fsm.runtime import tracing
from agent_fsm.runtime.executor import execute
from agent_fsm.runtime.interrupts import Interrupted
from agent_fsm.runtime.journal import Decide
from agent_fsm.runtime.run import Run
from agent_fsm.runtime.tasks import Task, start

if TYPE_CHECKING:
    from agent_fsm.runtime.worker import Worker

OWNER_POLL = 0.1
"""Seconds between looks at whether the process that owns the turn still lives."""
STORE_PATIENCE = 5.0
"""Seconds of failing writes after which those who wait are told. The write is still retried."""


@dataclass(slots=True)
class Sent:
    """What came with a message from this process, and could not be journalled."""

    context: contextvars.Context
    hooks: tuple[Hooks, ...] = ()
    error: AgentError | None = None
    agent: Agent[Any] | None = None
    """The agent that answered, which may since have been swapped."""


class Drain:
    """Each message gets a fresh task, so that its turn runs in its sender's context."""

    __slots__ = ("_message_id", "_run", "_slots", "_waiting", "_worker", "engaged", "fault", "sent", "task")

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self.sent: dict[str, Sent] = {}
        self.engaged = False
        """Whether this process has been given a reason to work. One that has only read the conversation has none."""
        self.fault: AgentError | None = None
        """Why no progress can be expected for now."""
        self.task: Task | None = None
        self._message_id = ""
        self._waiting: anyio.CancelScope | None = None
        self._run: Run | None = None
        self._slots: anyio.Semaphore | None = None

    @property
    def holds_hooks(self) -> bool:
        return any(sent.hooks for sent in self.sent.values())

    @property
    def is_crashing(self) -> bool:
        task = self.task
        return self.fault is not None or bool(task and (task.cancelled() or task.outlived_its_loop))

    def is_handing_over(self, message_id: str) -> bool:
        """Whether a message's outcome is still on its way to the hooks and the callback, who hear of it first."""
        return self._run is not None and message_id in self._run.ended

    def engage(self) -> None:
        self.engaged = True
        self._wake()

    def disengage(self) -> None:
        """Take no more messages. A turn that is running goes on."""
        self.engaged = False
        if self._waiting:
            self._waiting.cancel()

    def abort(self) -> None:
        if self.task:
            self.task.cancel()
        if self._run:
            self._run.interrupt()  # In case the code that is running swallows that.

    def halt(self, fault: AgentError) -> None:
        self.fault, self.engaged = fault, False
        self._worker.signals.send_all()

    def follow(self, events: Sequence[ev.Event]) -> None:
        """Act on events that have just been folded, whichever process appended them."""
        conversation, signals = self._worker.conversation, self._worker.signals
        for event in events:
            if type(event) is ev.TurnEnded and not self.is_handing_over(event.message_id):
                self._settle(event.message_id, None)
        turn = conversation.turn
        told_to_stop = turn is not None and turn.cancel_reason is not None
        if run := self._run:
            if not run.ended and (told_to_stop or not run.owns):
                run.interrupt()
        elif self._waiting and (told_to_stop or not self._is_due()):
            self._waiting.cancel()
        if conversation.state is AgentState.AWAITING_APPROVAL:
            signals.send_all()
        if self.task is None:
            self._wake()

    def _wake(self) -> None:
        if self.task:
            return
        conversation = self._worker.conversation
        if conversation.state in IDLE_STATES:
            # Only this process can go on with a paused message whose hooks it holds.
            self.engaged = self.engaged and self.holds_hooks
        elif self.engaged and (message := conversation.current):
            self._message_id, self.fault = message.message_id, None
            sent = self.sent.get(message.message_id)
            self.task = start(self._work(), sent.context.copy() if sent else None, self._after_work)
            return
        self._worker.signals.send(None)

    def _is_due(self) -> bool:
        conversation = self._worker.conversation
        if not self.engaged or conversation.state in IDLE_STATES or (current := conversation.current) is None:
            return False
        return current.message_id == self._message_id

    async def _work(self) -> None:
        worker, message_id = self._worker, self._message_id
        home, conversation = worker.home, worker.conversation
        bind_ids(worker.id, message_id)
        owner, claimant = await home.ownership.name(), conversation.claimant
        if not await home.ownership.may_take(worker.id, claimant):
            with anyio.CancelScope() as self._waiting:
                await asyncio.sleep(OWNER_POLL)
                with suppress(StoreError):  # The store's notices may have gone to a loop that has ended.
                    await worker.journal.catch_up()
            return

        def take(now: Conversation) -> list[ev.Event]:
            return decisions.take(now, message_id, owner) if self._is_due() and now.claimant == claimant else []

        # A linked conversation runs in its parent's place, and a turn that need only be closed needs none.
        closing = conversation.turn is not None and conversation.turn.cancel_reason is not None
        if (slots := home.slots) and not (closing or conversation.parent):
            if not await self._acquire(slots):
                return
            self._slots = slots
        try:
            if await self.persist(take) and (turn := conversation.turn) and turn.owner == owner:
                hooks = sent.hooks if (sent := self.sent.get(message_id)) else ()
                self._run = run = Run(worker, turn, hooks)
                await tracing.tracer.turn(run, execute(run, has_live_objects=bool(hooks)))
                await self._hand_over(run)
        finally:
            self.give_up_place()

    def give_up_place(self) -> None:
        if slots := self._slots:
            self._slots = None
            slots.release()

    async def _acquire(self, slots: anyio.Semaphore) -> bool:
        if slots.value:
            slots.acquire_nowait()
            return True
        with anyio.CancelScope() as self._waiting:
            await slots.acquire()
            return True
        return False

    async def _hand_over(self, run: Run) -> None:
        worker = self._worker
        if not run.ended or run.turn.id not in worker.conversation.outcomes:
            return
        listeners: list[Callable[..., object]] = [partial(hook, Context(run)) for hook in run.listeners("turn_end")]
        if listeners or worker.callback:
            reply = worker.reply(run.turn.id, run)
            if worker.callback and reply.text:
                listeners.append(worker.callback)
            for listener in listeners:
                try:
                    await run.call("A turn_end hook or the response callback", listener, reply)
                except (CallbackError, Interrupted):
                    continue  # It has been logged, and the outcome stands.

    def _after_work(self, task: asyncio.Task[None]) -> None:
        run, self._run, self._waiting, self.task = self._run, None, None, None
        if run:
            for message_id in run.ended:
                self._settle(message_id, run)
        if task.cancelled():
            self.halt(self.fault or MachineClosedError("The turn's task was stopped. The next input resumes it."))
        elif isinstance(error := task.exception(), UnknownConversationError):
            self._worker.stop(error)
        elif error:
            log(logging.ERROR, "drain_failed", conversation_id=self._worker.id, exc_info=error)
            self.halt(error if isinstance(error, AgentError) else AgentError(f"The turn's task broke: {error!r}"))
        self._wake()

    def _settle(self, message_id: str, run: Run | None) -> None:
        if message_id in self._worker.conversation.outcomes and (sent := self.sent.pop(message_id, None)):
            if run:
                sent.error, sent.agent = run.error, run.agent
            if sent.hooks:
                self._worker.pin()
        self._worker.signals.send(message_id)

    async def persist(self, decide: Decide) -> bool:
        """Append progress, however long the store takes to accept it."""
        failures, started, fault = 0, time.monotonic(), None

        async def on_failure(error: StoreError) -> None:
            nonlocal failures, fault
            failures += 1
            log(logging.ERROR, "store_write_failed", error=str(error), failures=failures)
            if self.fault is None and time.monotonic() - started >= STORE_PATIENCE:
                self.fault = fault = StoreError(
                    f"{error} The message is stored, and its turn goes on once writes succeed."
                )
                self._worker.signals.send_all()
            await asyncio.sleep(min(0.05 * 2 ** min(failures, 6), 2))

        appended = await self._worker.journal.append(decide, on_failure)
        if self.fault is fault:
            self.fault = None
        return appended
