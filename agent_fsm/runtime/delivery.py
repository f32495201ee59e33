"""Who waits for a conversation's outcomes in this process, and what they still wait for."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.overrides import LiveOptions
from agent_fsm.agents.reply import Reply
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, StoreError, UnknownConversationError
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.log import log
from agent_fsm.runtime.waiters import Waiters

STORE_PATIENCE = 5.0
"""Seconds of store failures after which the senders are told. The store is still retried."""


@dataclass(slots=True)
class Sender:
    """What belongs to a message that was sent from this process, and is not in the journal."""

    context: contextvars.Context
    live: LiveOptions | None = None
    is_resend: bool = False
    """The message had been accepted before, so it is not this sender's to withdraw."""
    error: AgentError | None = None
    agent: Agent[Any] | None = None
    """The agent that answered, which may since have been swapped."""


class Delivery:
    """One conversation's senders and callback. Outcomes are delivered one at a time, in order."""

    __slots__ = ("_conversation", "_tasks", "callback", "fault", "senders", "waiters")

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self.senders: dict[str, Sender] = {}
        self.callback: Callable[[Reply[Any]], object] | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the last event loop."""
        self.waiters = Waiters()
        self.fault: AgentError | None = None
        """Why no outcome can be expected for now. Whoever waits for one gets this raised."""
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return list(self._tasks.values())

    @property
    def holds_live_options(self) -> bool:
        return any(sender.live for sender in self.senders.values())

    def is_delivering(self, message_id: str) -> bool:
        """Whether a message's outcome is still on its way to the hooks and the callback."""
        outcome = self._conversation.outcomes.get(message_id)
        return outcome is not None and outcome.turn in self._tasks

    def has_reply(self, message_id: str) -> bool:
        """Whether a message has ended or paused. It raises if neither can be expected."""
        conversation = self._conversation
        if (
            message_id in conversation.outcomes
            or conversation.state is AgentState.AWAITING_APPROVAL
        ):
            return True
        if self.fault:
            raise self.fault
        return False

    def track(self, turn_id: str, task: asyncio.Task[None], when_done: Callable[[], None]) -> None:
        """Hold back a turn's senders until the task that calls its hooks and callback is done."""
        tasks = self._tasks
        tasks[turn_id] = task

        def done(_: object) -> None:
            del tasks[turn_id]
            if tasks is self._tasks:
                self.waiters.wake_all()
                when_done()

        task.add_done_callback(done)

    async def wait_in_line(self) -> None:
        """Return once the tasks that were tracked before the current one are done."""
        oldest = next(iter(self._tasks.values()))
        while oldest is not asyncio.current_task():
            await asyncio.wait([oldest])
            oldest = next(iter(self._tasks.values()))

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def fail(self, fault: AgentError) -> None:
        self.fault = fault
        self.waiters.wake_all()

    async def retry_store[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until the store works. Senders are told if that takes long, and the work still goes on."""
        failures = 0
        started = time.monotonic()
        fault = None
        try:
            while True:
                try:
                    return await attempt()
                except UnknownConversationError:
                    raise
                except StoreError as error:
                    failures += 1
                    log(logging.ERROR, "store_failed", error=str(error), failures=failures)
                    if self.fault is None and time.monotonic() - started >= STORE_PATIENCE:
                        advice = "The message is stored, and its turn goes on once the store works."
                        fault = StoreError(f"{error} {advice}")
                        self.fail(fault)
                await asyncio.sleep(min(0.05 * 2 ** min(failures, 6), 2))
        finally:
            if self.fault is fault:
                self.fault = None
