"""AgentHost: many stored conversations in one process."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Self

import anyio
from typing_extensions import TypeVar

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.agents.reply import Reply
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError, ConfigurationError, MachineClosedError
from agent_fsm.core.lifecycle import IDLE_STATES, AgentState
from agent_fsm.log import log
from agent_fsm.runtime import user_code
from agent_fsm.runtime.archive import Archive
from agent_fsm.runtime.clock import SYSTEM_CLOCK, Clock
from agent_fsm.runtime.home import Home
from agent_fsm.runtime.inputs import check_id
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.runtime.subscriptions import Feed, Subscription
from agent_fsm.runtime.worker import Worker
from agent_fsm.stores.base import Ownership, Query, Store
from agent_fsm.stores.memory import MemoryStore

Output = TypeVar("Output", default=None)

_FOLDS = 128
UNFINISHED = Query(states=[state.value for state in AgentState if state not in {*IDLE_STATES, AgentState.CLOSED}])


@dataclass(frozen=True, slots=True)
class Update(Generic[Output]):
    """An event in one of a host's conversations."""

    conversation_id: str
    event: ev.Event
    reply: Reply[Output] | None = None
    """With a TurnEnded event, that message's reply, whatever its status."""


class _Updates(Subscription[Update[Any]]):
    def __init__(self, home: Home, *, deltas: bool) -> None:
        super().__init__(home.store, None, deltas=deltas)
        self._home = home
        self._folds: dict[str, Worker] = {}
        """Conversations that had left memory when their replies were wanted, for as long as more of them are owed."""

    def _lost(self, id: str) -> None:
        """The other conversations go on."""

    async def _reply(self, id: str, message_id: str) -> Reply[Any] | None:
        worker = self._folds.pop(id, None) or self._home.workers.get(id) or Worker(id, self._home)
        if message_id not in worker.conversation.outcomes:
            await worker.refresh()
        if len(self._buffer) > 1 or self._behind:
            self._folds[id] = worker
            if len(self._folds) > _FOLDS:
                del self._folds[next(iter(self._folds))]
        else:
            self._folds.clear()
        conversation = worker.conversation
        # A linked conversation's answer is its parent's tool result, not something to send to a user.
        return worker.reply(message_id) if message_id in conversation.outcomes and not conversation.parent else None

    async def __anext__(self) -> Update[Any]:
        await self._fill()
        id, event, _ = self._buffer[0]  # It stays in the buffer until it can be returned, in case this is cancelled.
        reply = await self._reply(id, event.message_id) if isinstance(event, ev.TurnEnded) else None
        return Update(*self._pop(), reply)


class AgentHost(Generic[Output]):
    """Runs conversations side by side, each in order. Any number of hosts, in any processes, may share a store.

    Args:
        max_turns: Turns that may run at once. The rest wait, and conversations take turns fairly.
        max_idle: Idle conversations to keep in memory. Others are read from the store when they are needed.
        max_queue: Messages that may wait in one conversation.
        ownership: Who may run a turn, if not whoever holds the store's lock.
    """

    _new_home: Callable[[Agent[Any], Store, Ownership, Clock, int], Home] = Home

    def __init__(
        self,
        agent: Agent[Output],
        *,
        store: Store | None = None,
        max_turns: int = 1000,
        max_idle: int = 1000,
        max_queue: int = 1000,
        clock: Clock = SYSTEM_CLOCK,
        ownership: Ownership | None = None,
    ) -> None:
        if max_turns < 1 or max_idle < 0:
            raise ConfigurationError("max_turns must be at least 1, and max_idle can't be negative.")
        self.store = MemoryStore() if store is None else store
        self.archive = Archive(self.store, clock)
        """Lists, exports, imports, forks and deletes the stored conversations."""
        self._home = self._new_home(agent, self.store, ownership or self.store.ownership(), clock, max_queue)
        self._home.feed = self._feed = Feed()
        self._home.slots = anyio.Semaphore(max_turns, fast_acquire=True)
        self._recent: OrderedDict[str, Worker] = OrderedDict()
        self._max_idle = max_idle
        self._starting = anyio.Lock(fast_acquire=True)
        self._watching: tuple[asyncio.AbstractEventLoop, Callable[[], None]] | None = None
        self._closing = False

    @property
    def agent(self) -> Agent[Output]:
        """Set this to swap the agent, or its tools, in every conversation from its next step on."""
        return self._home.agent

    @agent.setter
    def agent(self, agent: Agent[Output]) -> None:
        self._home.agent = check_agent(agent)

    async def open(self, id: str) -> ChatAgentStateMachine[Output]:
        """The one machine for a conversation, new or stored. Opening only reads."""
        await self._start()
        worker = await self._home.open(check_id(id, "conversation"))
        self._recent[id] = worker
        self._recent.move_to_end(id)
        if len(self._recent) > self._max_idle:
            self._recent.popitem(last=False)  # If it is busy or in use, it lives on until it is neither.
        return ChatAgentStateMachine._of(worker)

    async def recover(self) -> list[str]:
        """Finish the work that dead processes left, and return the ids of the conversations that had any."""
        await self._start()
        ids = [info.id async for info in self.archive.scan(UNFINISHED) if info.parent is None]
        taken = await asyncio.gather(*map(self._recover, ids))
        return [id for id, was_taken in zip(ids, taken, strict=True) if was_taken]

    async def _recover(self, id: str) -> bool:
        try:
            worker = await self._home.open(id)
            if not await self._home.ownership.may_take(id, worker.conversation.claimant):
                return False
            worker.engage()
            for message_id in worker.conversation.unsettled:
                await worker.wait(message_id)
        except AgentError as error:  # One damaged conversation must not keep the rest from starting.
            log(logging.ERROR, "recovery_failed", conversation_id=id, error=str(error))
            return False
        return True

    async def cancel(self, id: str, reason: str = "Cancelled.") -> bool:
        """End one conversation's current turn, in whichever process it is running."""
        return await (await self.open(id)).cancel(reason)

    def subscribe(self, *, deltas: bool = False) -> Subscription[Update[Output]]:
        """Every event, from now on, of every conversation that this host opens or works on."""
        updates = _Updates(self._home, deltas=deltas)
        self._feed.add(updates)
        return updates

    async def _start(self) -> None:
        if self._closing and not user_code.waiters():  # A turn that is finishing may still read other conversations.
            raise MachineClosedError("The host is closed.")
        loop = asyncio.get_running_loop()
        if self._watching and self._watching[0] is loop:
            return
        async with self._starting:
            if not (self._watching and self._watching[0] is loop):
                self._unwatch()
                self._watching = loop, await self.store.watch(self._home.hear)
                self._home.alarm.expect(self._home.clock.now())

    def _unwatch(self) -> None:
        if self._watching:
            self._watching[1]()
        self._watching = None

    async def aclose(self, *, grace: float | None = None) -> None:
        """Take no more messages, finish those that were accepted, and close the store.

        What is unfinished after `grace` seconds stays in the store, for the next `recover()`.
        """
        for worker in list(self._home.workers.values()):
            worker.refuse_if_caller("aclose()")
        self._closing = True
        try:
            with anyio.move_on_after(grace):
                await self._home.close(cancel=False)
        finally:
            self._unwatch()
            self._feed.close()
            self._recent.clear()
            with anyio.CancelScope(shield=True):
                await self.store.aclose()

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.aclose(grace=None if kind is None or issubclass(kind, Exception) else 0)
