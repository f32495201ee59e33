"""The sessions of a host, or of a lone machine and its children: opening, following and closing them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import anyio

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.clock import Clock
from agent_fsm.core.errors import AgentError, ConfigurationError, MachineClosedError
from agent_fsm.log import log
from agent_fsm.runtime import closing
from agent_fsm.runtime.admission import Admission
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.courier import Courier, OnReply
from agent_fsm.runtime.loop import HostLoop
from agent_fsm.runtime.resources import Dispatcher, Phase, Resources
from agent_fsm.runtime.session import Session
from agent_fsm.runtime.timer import DeadlineTimer
from agent_fsm.stores.base import ConversationInfo, Notice, Ownership, Store
from agent_fsm.turn.family import Caller


class Registry:
    """Gives one session for each conversation id, for as long as anything refers to it.

    A lone machine's store is `private`: nothing else writes to it, so it is not watched.
    """

    def __init__(
        self,
        agent: Agent[Any],
        store: Store,
        *,
        clock: Clock,
        max_queue: int,
        max_turns: int | None = None,
        ownership: Ownership | None = None,
        dispatcher: Dispatcher | None = None,
        on_reply: OnReply | None = None,
        private: bool = False,
    ) -> None:
        check_agent(agent)
        if max_queue < 1:
            raise ConfigurationError("max_queue must be at least 1.")
        self.phase = Phase.OPEN
        self.sessions: WeakValueDictionary[str, Session] = WeakValueDictionary()
        self.loop = HostLoop(self._reset, self._start)
        self._max_turns = max_turns
        self._unwatch: Callable[[], None] = lambda: None
        self.resources = Resources(
            agent=agent,
            store=store,
            ownership=ownership or store.ownership(),
            clock=clock,
            max_queue=max_queue,
            dispatcher=dispatcher,
            loop=self.loop,
            admission=Admission(max_turns, self.loop),
            timer=DeadlineTimer(store, clock, self.loop, self._fire_deadline),
            open_session=self.open,
            agent_names=agent.names,
            is_private=private,
        )
        self.courier = None if on_reply is None else Courier(on_reply, self.resources, self.is_ours)
        if self.courier:
            self.resources.courier = self.courier.wake

    def is_ours(self, info: ConversationInfo) -> bool:
        """Whether this host's agent runs the conversation by itself, as far as the index tells."""
        return info.parent is None and (
            info.agent is None or info.agent in self.resources.agent_names
        )

    def session(self, id: str) -> Session:
        """A conversation's session, which has read nothing yet if it is new."""
        session = self.sessions.get(id)
        if session is None or session.is_closed:
            session = self.sessions[id] = Session(id, self.resources)
        return session

    async def open(self, id: str, caller: Caller | None = None) -> Session:
        """A conversation's session, up to date with the store. This only reads."""
        if self.phase is Phase.CLOSED:
            raise MachineClosedError("The host is closed.")
        session = self.session(id)
        session.caller = caller or session.caller  # At once, so that a close knows it for a child.
        if not await session.journal.is_current():
            await session.refresh()
        if session.is_closed:  # It had been deleted, so the id is free again.
            return await self.open(id, caller)
        if session.fit is Fit.OURS and session.conversation.parent is None:
            session.agent.roles.in_state(session.conversation.workflow_state)
        return session

    # Following the store.

    async def _start(self) -> None:
        resources = self.resources
        if self.phase is not Phase.OPEN:
            return
        if resources.dispatcher:
            resources.timer.stop()
            await resources.dispatcher.connect()
        if resources.is_private:
            for session in self.sessions.values():
                session.watch_deadline()
        else:
            self._unwatch = await resources.store.watch(self._on_notice)
            self._on_notice(None)
            for session in list(self.sessions.values()):
                session.deliver_owed()
        if self.courier:
            self.loop.spawn_chore(self.courier.watch)

    def _reset(self) -> None:
        resources = self.resources
        self._stop_watching()
        resources.timer.stop()
        resources.timer = DeadlineTimer(
            resources.store, resources.clock, self.loop, self._fire_deadline
        )
        resources.admission = Admission(self._max_turns, self.loop)
        if self.courier:
            self.courier.reset()
        for session in list(self.sessions.values()):
            session.journal.reset()
            session.scheduler.reset()
            if not session.is_closed:
                session.delivery.reset()

    def _stop_watching(self) -> None:
        unwatch, self._unwatch = self._unwatch, lambda: None
        unwatch()

    def _on_notice(self, notice: Notice | None) -> None:
        """Follow a change to the store or, for None, any number that may have been missed."""
        resources = self.resources
        if notice is None:
            for stale in list(self.sessions.values()):
                self._follow(stale)
            resources.timer.expect(resources.clock.now())
            return
        if notice.seq == 0:
            resources.feed.forget(notice.id)
        if notice.deadline is not None:
            resources.timer.expect(notice.deadline)
        session = self.sessions.get(notice.id)
        is_news = session is None or session.journal.is_news(notice.seq)
        if self.courier and is_news and not notice.delta:
            self.courier.look_soon()
        if session is None:
            return
        if notice.delta:
            session.publisher.publish_relayed(notice.seq, notice.delta)
        elif is_news:
            self._follow(session)

    def _follow(self, session: Session) -> None:
        """A session that nobody is looking at or working on catches up when it is next opened."""
        is_in_use = session.machine or session.scheduler.is_active or session.journal.is_busy
        if is_in_use and not session.is_closed:
            self.loop.spawn_chore(partial(session.delivery.retry_store, session.refresh))

    async def _fire_deadline(self, info: ConversationInfo) -> bool:
        async def fire() -> bool:
            session = await self.open(info.id)
            session.refuse_if_closing()
            before = session.conversation.seq
            await session.queue_deadline()
            if session.conversation.seq == before:
                return False
            session.scheduler.activate()
            return True

        try:
            return self.is_ours(info) and await self.loop.run(fire)
        except AgentError as error:
            log(logging.ERROR, "deadline_failed", conversation_id=info.id, error=str(error))
            return False

    # Closing.

    async def close(self, *, cancel: bool) -> None:
        """Close every session. Children go last, as the turns that are finishing may need them."""
        if self.phase is Phase.OPEN:
            self.phase = Phase.DRAINING
        self.resources.timer.stop()
        parents = [
            each for each in self.sessions.values() if not (each.conversation.parent or each.caller)
        ]
        try:
            async with anyio.create_task_group() as group:
                for session in parents:
                    closing.refuse_input(session)
                    group.start_soon(partial(closing.close, session, cancel=cancel))
            if self.courier:
                await self.courier.drain()
        finally:
            self.phase = Phase.CLOSED
            if self.courier:
                self.courier.stop()
            self._stop_watching()
            for session in list(self.sessions.values()):
                session.stop(
                    MachineClosedError("The host was closed before this message had an outcome.")
                )
            self.resources.feed.close()
            with anyio.CancelScope(shield=True):
                await self.loop.cancel_tasks()
                await self.resources.ownership.aclose()
