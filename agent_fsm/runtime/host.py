"""AgentHost: many stored conversations in one process."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

import anyio

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.agents.reply import Reply
from agent_fsm.clock import SYSTEM_CLOCK, Clock
from agent_fsm.core.errors import (
    AgentError,
    ConfigurationError,
    DeadlockError,
    MachineClosedError,
    StoreError,
)
from agent_fsm.core.lifecycle import IDLE_STATES, AgentState
from agent_fsm.log import log
from agent_fsm.runtime.admission import MayTake
from agent_fsm.runtime.archive import Archive
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.inputs import MessageOptions, check_id
from agent_fsm.runtime.loop import on_host_loop
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.runtime.registry import Registry
from agent_fsm.runtime.resources import Dispatcher, Phase
from agent_fsm.runtime.session import Session
from agent_fsm.runtime.subscriptions import Subscription
from agent_fsm.runtime.updates import Update, Updates
from agent_fsm.stores.base import Ownership, Query, Store
from agent_fsm.stores.memory import MemoryStore
from agent_fsm.turn import user_code

_UNFINISHED = Query(
    states=[state.value for state in AgentState if state not in {*IDLE_STATES, AgentState.CLOSED}]
)
_DEADLINE_LOOK = 1.0


class AgentHost[Output = None]:
    """Runs conversations side by side, each in order. Any number of hosts may share a store.

    Args:
        on_reply: A function of `(conversation_id, reply)`. It gets each answer, failure and pause at
            least once, in order for each conversation, and is called again until it returns.
        max_turns: Turns that may run at once. The rest wait, and conversations take turns fairly.
        max_idle: Idle conversations to keep in memory. Others are read from the store when needed.
        max_queue: Messages that may wait in one conversation.
        ownership: Who may run a turn, if not whoever holds the store's lock. Hosts that share
            conversations need the same policy, as one policy takes another's hosts for dead.
        dispatcher: What decides where turns run and when deadlines fire, if not this host.
    """

    def __init__(
        self,
        agent: Agent[Output],
        *,
        store: Store | None = None,
        on_reply: Callable[[str, Reply[Output]], object] | None = None,
        max_turns: int = 1000,
        max_idle: int = 1000,
        max_queue: int = 1000,
        clock: Clock = SYSTEM_CLOCK,
        ownership: Ownership | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        if max_turns < 1 or max_idle < 0:
            raise ConfigurationError(
                "max_turns must be at least 1, and max_idle can't be negative."
            )
        self.store = MemoryStore() if store is None else store
        self.archive = Archive(self.store, clock)
        """Lists, exports, imports, forks and deletes the stored conversations."""
        self._registry = Registry(
            agent,
            self.store,
            clock=clock,
            max_queue=max_queue,
            max_turns=max_turns,
            ownership=ownership,
            dispatcher=dispatcher,
            on_reply=on_reply,
        )
        self._resources = self._registry.resources
        self._loop = self._registry.loop
        self._recent: OrderedDict[str, Session] = OrderedDict()
        self._max_idle = max_idle

    @property
    def agent(self) -> Agent[Output]:
        """Set this to swap the agent, or its tools, in every conversation from its next step on."""
        return self._resources.agent

    @agent.setter
    def agent(self, agent: Agent[Output]) -> None:
        if self._resources.dispatcher and check_agent(agent).name != self.agent.name:
            raise ConfigurationError(
                "Turns go to the workers of the agent's name, so that can't change."
            )
        self._resources.agent_names |= check_agent(agent).names
        self._resources.agent = agent

    @on_host_loop
    async def open(self, id: str) -> ChatAgentStateMachine[Output]:
        """The one machine for a conversation, new or stored. Opening only reads."""
        return ChatAgentStateMachine.for_session(await self._open(id))

    def ask(self, id: str, text: str, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """Send a message to a conversation, and block until its reply. Any thread may call this."""

        async def ask() -> Reply[Output]:
            return await (await self.open(id)).process_message(text, **options)

        return self.run_sync(ask())

    def run_sync[T](self, call: Awaitable[T]) -> T:
        """Make any other call from sync code, as in `host.run_sync(host.recover())`."""
        return self._loop.block_on(call)

    async def cancel(self, id: str, reason: str = "Cancelled.") -> bool:
        """End one conversation's current turn, in whichever process it is running."""
        return await (await self.open(id)).cancel(reason)

    def subscribe(self, *, deltas: bool = False) -> Subscription[Update[Output]]:
        """Every event, from now on, of every conversation that this host opens or works on."""
        updates = Updates(self._registry, deltas=deltas)
        self._loop.call_soon(partial(self._resources.feed.add, updates))
        return updates

    async def _open(self, id: str) -> Session:
        self._refuse_if_closing()
        session = await self._registry.open(check_id(id, "conversation"))
        self._recent[id] = session
        self._recent.move_to_end(id)
        if len(self._recent) > self._max_idle:
            # If the oldest is busy or in use, it lives on until it is not.
            self._recent.popitem(last=False)
        return session

    def _refuse_if_closing(self) -> None:
        # A turn that is finishing may still open other conversations.
        if self._registry.phase is not Phase.OPEN and not user_code.waiters():
            raise MachineClosedError("The host is closed.")

    # Recovering.

    @on_host_loop
    async def recover(self) -> list[str]:
        """Finish the turns and deliveries that dead processes left, and return those conversations' ids.

        With a dispatcher, this hands it every conversation that has work, and does not wait.
        """
        self._refuse_if_closing()
        courier = self._registry.courier
        owing = await courier.look() if courier else []
        ids = await self.unfinished()
        if dispatcher := self._resources.dispatcher:
            for id in ids:
                await dispatcher.dispatch(id)
            return sorted({*ids, *owing})
        recovered = await asyncio.gather(*map(self._recover, ids))
        ids = [id for id, done in zip(ids, recovered, strict=True) if done]
        owing += await self._recover_response_callbacks()
        if courier:
            await courier.wait_for([*ids, *owing])
        return sorted({*ids, *owing})

    async def _recover_response_callbacks(self) -> list[str]:
        """Only a machine that is open here can have a callback, so the store need not be asked."""
        owing = [
            session
            for session in list(self._registry.sessions.values())
            if session.delivery.callback
            and any(session.conversation.deliveries.owed_to("machine"))
            and not session.is_caller
        ]
        for session in owing:
            session.deliver_owed()
        if tasks := [task for session in owing for task in session.delivery.tasks]:
            await asyncio.wait(tasks)
        return [
            each.id for each in owing if not any(each.conversation.deliveries.owed_to("machine"))
        ]

    async def unfinished(self, *, updated_before: float | None = None) -> list[str]:
        """The ids of this agent's conversations that have a turn to run, here or elsewhere."""
        query = replace(_UNFINISHED, updated_before=updated_before)
        return [info.id async for info in self.archive.scan(query) if self._registry.is_ours(info)]

    async def overdue(self, limit: int) -> list[str]:
        """The ids of this agent's conversations, among the store's earliest deadlines, that are due."""
        now = self._resources.clock.now()
        infos = await self.store.deadlines(limit)
        return [
            each.id for each in infos if (each.deadline or 0) < now and self._registry.is_ours(each)
        ]

    async def _recover(self, id: str) -> bool:
        try:
            session = await self._registry.open(id)
            if not await self._resources.ownership.may_take(id, session.conversation.claimant):
                return False
            session.refuse_if_wrong_agent()
            for message_id in session.conversation.unsettled:
                await session.wait_for_reply(message_id)
        except AgentError as error:
            # One damaged conversation must not keep the rest from starting.
            log(logging.ERROR, "recovery_failed", conversation_id=id, error=str(error))
            return False
        return True

    # For a dispatcher.

    @on_host_loop
    async def run_turn(self, id: str, may_take: MayTake) -> float | None:
        """Queue a deadline that has passed, and run one turn, if `may_take()` says so by then.

        Return the seconds until the conversation has more work, or None if it has none ahead. If its
        turn is already running here, this waits for that one.
        """
        session = await self._open(id)
        conversation, scheduler = session.conversation, session.scheduler
        await session.queue_deadline()
        scheduler.run_one(may_take)
        while task := scheduler.task:
            done, _ = await asyncio.wait([task], timeout=_DEADLINE_LOOK)
            if not done:
                with suppress(StoreError):  # The turn waits for the store too, and must go on.
                    await session.queue_deadline()
        if session.delivery.tasks:
            await asyncio.wait(session.delivery.tasks)
        if session.is_closed:
            return 0 if self._registry.phase is Phase.CLOSED else None
        if fault := session.delivery.fault:
            session.delivery.fault = None
            raise fault
        if conversation.state not in IDLE_STATES:
            return 0 if session.may_start_turn() else None
        if conversation.timer is None or session.fit is not Fit.OURS:
            return None
        return max(0, conversation.timer - session.clock.now())

    # Closing.

    async def aclose(self, *, grace: float | None = None) -> None:
        """Take no more messages, finish those that were accepted, and close the store.

        What is unfinished after `grace` seconds stays in the store, for the next `recover()`.
        """
        await self._loop.run(partial(self._close, grace), start=False)

    async def _close(self, grace: float | None) -> None:
        if self._registry.courier in user_code.waiters():
            raise DeadlockError("aclose() was awaited inside on_reply, which it would wait for.")
        for session in list(self._registry.sessions.values()):
            session.refuse_if_caller("aclose()")
        try:
            with anyio.move_on_after(grace):
                await self._registry.close(cancel=False)
        finally:
            self._recent.clear()
            with anyio.CancelScope(shield=True):
                await self.store.aclose()

    @on_host_loop
    async def __aenter__(self) -> Self:
        self._refuse_if_closing()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        await self.aclose(grace=None if kind is None or issubclass(kind, Exception) else 0)
