"""Delivering every conversation's replies to a host's `on_reply`.

Theory of operation: each conversation that owes a reply gets one task, which works off its debts in
order. No turn, sender or other conversation waits for it. A session wakes it on seeing a debt. Those
that no session here sees, and those of hosts that have died, are found in the store's index.
"""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import anyio

from agent_fsm.agents.reply import Reply, has_answer
from agent_fsm.core import events as ev
from agent_fsm.core.annotations import takes
from agent_fsm.core.deliveries import Debt
from agent_fsm.core.errors import (
    AgentError,
    CallbackError,
    ConfigurationError,
    StoreError,
    UnknownConversationError,
)
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.log import bind_ids, log
from agent_fsm.runtime import debts
from agent_fsm.runtime.archive import Archive
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.debts import OwingSession
from agent_fsm.runtime.delivery import Sender
from agent_fsm.runtime.resources import Phase, Resources
from agent_fsm.runtime.waiters import Waiters
from agent_fsm.stores.base import ConversationInfo, Query
from agent_fsm.turn import user_code
from agent_fsm.turn.invocation import in_thread

type OnReply = Callable[[str, Reply[Any]], object]

CALL_SECONDS = 60.0
"""How long a call may take. It doubles after each timeout, so a slow callback succeeds in the end."""
LOOK_SECONDS = 1.0
"""The time between looks at the index while no other host writes."""
_LOOK_SOON = 0.1
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 60.0
_RECOVER_SECONDS = 10.0


@dataclass(slots=True)
class _Route:
    """One conversation's deliveries."""

    session: OwingSession
    senders: dict[str, Sender] = field(default_factory=dict)
    failures: int = 0
    """Those in a row, of the callback or of the store."""
    timeouts: int = 0


class _Seen(NamedTuple):
    """What a journal said when it was read, so that it is not read again at every look."""

    seq: int
    owner: str | None = None
    skip_until: float = 0.0


class Courier:
    def __init__(
        self, callback: OnReply, resources: Resources, is_ours: Callable[[ConversationInfo], bool]
    ) -> None:
        if not takes(callback, 2):  # It would be retried for ever.
            raise ConfigurationError(
                f"on_reply must be a function of (conversation_id, reply), not {callback!r}."
            )
        self._callback = callback
        self._resources = resources
        self._is_ours = is_ours
        self._phase = Phase.OPEN
        self.reset()

    def reset(self) -> None:
        """Forget the last event loop."""
        self._routes: dict[str, _Route] = {}
        self._seen: dict[str, _Seen] = {}
        self._progress = Waiters()
        self._backoffs: set[asyncio.Event] = set()
        self._store_changed = asyncio.Event()

    # Finding what is owed.

    def wake(self, session: OwingSession, senders: Mapping[str, Sender]) -> None:
        """Deliver what a conversation owes. `senders` have what the journal lacks of a reply."""
        if self._phase is Phase.CLOSED or not _first_debt(session):
            return
        route = self._routes.get(session.id)
        if route is None:
            route = self._routes[session.id] = _Route(session)
            task = self._resources.loop.spawn(self._work(route))
            # A task that is cancelled before it starts never reaches its `finally`.
            task.add_done_callback(lambda _: self._end(route))
        route.senders.update(senders)

    def look_soon(self) -> None:
        self._store_changed.set()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SOON)
            with anyio.move_on_after(LOOK_SECONDS):
                await self._store_changed.wait()
            self._store_changed.clear()
            if self._phase is not Phase.OPEN:
                return
            try:
                await self.look()
            except StoreError as error:
                log(logging.ERROR, "deliveries_unreadable", error=str(error))

    async def look(self) -> list[str]:
        """Start on the debts that no other live host has taken, and return their conversations."""
        resources = self._resources
        scan = Archive(resources.store).scan(Query(owing=True))
        infos = [info async for info in scan if info.owed_by is not None and self._is_ours(info)]
        self._seen = {
            info.id: seen
            for info in infos
            if (seen := self._seen.get(info.id)) and seen.seq == info.seq
        }
        by_owner: dict[str | None, list[ConversationInfo]] = {}
        for info in infos:
            seen = self._seen.get(info.id) or _Seen(info.seq, info.owed_by or None)
            if info.id not in self._routes and seen.skip_until <= time.monotonic():
                by_owner.setdefault(seen.owner, []).append(info)
        ours = [info.id for info in infos if info.id in self._routes]
        for owner, group in by_owner.items():
            if await resources.ownership.may_take(group[0].id, owner):
                found = await asyncio.gather(*map(self._open, group))
                ours += [info.id for info, owes in zip(group, found, strict=True) if owes]
        return ours

    async def _open(self, info: ConversationInfo) -> bool:
        try:
            session: OwingSession = await self._resources.open_session(info.id)
        except AgentError as error:
            log(logging.ERROR, "delivery_left_owed", conversation_id=info.id, error=str(error))
            self._seen[info.id] = _Seen(info.seq, skip_until=time.monotonic() + _LONGEST_WAIT)
            return False
        debt = _first_debt(session)
        if debt is None:  # It owes only a machine's callback.
            self._seen[info.id] = _Seen(session.conversation.seq, skip_until=math.inf)
            return False
        self._seen[info.id] = _Seen(session.conversation.seq, debt.owner)
        self.wake(session, {})
        return True

    # Delivering.

    async def _work(self, route: _Route) -> None:
        id = route.session.id
        try:
            while debt := _first_debt(await self._session(route)):
                bind_ids(id, debt.event.message_id)
                try:
                    if not await self._deliver(route, debt):
                        return
                except UnknownConversationError as error:  # A new one may have its id by now.
                    route.session.stop(error)
                    route.failures = route.timeouts = 0
        except AgentError as error:  # The next look finds it again.
            log(logging.ERROR, "delivery_left_owed", conversation_id=id, error=str(error))
        finally:
            self._end(route)

    def _end(self, route: _Route) -> None:
        if self._routes.get(route.session.id) is route:
            del self._routes[route.session.id]
            self._progress.wake(None)

    async def _session(self, route: _Route) -> OwingSession:
        """Closing a machine does not end its conversation's deliveries."""
        if route.session.is_closed:
            route.session = await self._resources.open_session(route.session.id)
        return route.session

    async def _deliver(self, route: _Route, debt: Debt) -> bool:
        """Make one attempt, and say whether to go on with this conversation."""
        session, id = route.session, debt.event.message_id
        async with debts.taking(session, debt) as is_ours:
            if not is_ours:
                return _first_debt(session) != debt
            reply = _reply(session, debt, route.senders.get(id))
            error = await self._call(route, reply) if reply else None
            if error is None:
                return await self._settle(route, debt)
            with suppress(StoreError):
                await debts.note_failure(session, debt, error)
        if not await self._back_off(route):
            return False
        await route.session.journal.catch_up()  # It may have been deleted or dropped meanwhile.
        return True

    async def _call(self, route: _Route, reply: Reply[Any]) -> CallbackError | None:
        limit = asyncio.timeout(CALL_SECONDS * 2**route.timeouts)
        try:
            async with limit:
                await user_code.call(self, self._run_callback, route.session.id, reply)
        except Exception as error:
            route.timeouts += limit.expired()
            return user_code.blame("on_reply", error)
        return None

    async def _run_callback(self, id: str, reply: Reply[Any]) -> None:
        """A sync function gets a thread, or one that blocked would stop every conversation."""
        if inspect.iscoroutinefunction(self._callback):
            await self._callback(id, reply)
        else:
            await in_thread(partial(self._callback, id, reply), asyncio.Task.cancel)

    async def _settle(self, route: _Route, debt: Debt) -> bool:
        """If the store fails, the write is tried again and the callback is not."""
        while True:
            try:
                await debts.settle(await self._session(route), debt)
            except UnknownConversationError:
                raise
            except StoreError as error:
                log(logging.ERROR, "store_failed", error=str(error), failures=route.failures + 1)
                if not await self._back_off(route):
                    return False
            else:
                if debt.event.status is not ev.Status.PAUSED:
                    route.senders.pop(debt.event.message_id, None)
                route.failures = route.timeouts = 0
                return True

    async def _back_off(self, route: _Route) -> bool:
        """Wait for the next attempt, and say whether there is to be one."""
        if self._phase is not Phase.OPEN:
            log(logging.WARNING, "delivery_left_owed", error="The host is closing.")
            return False
        clock, over = self._resources.clock, asyncio.Event()
        seconds = min(_FIRST_WAIT * 2 ** min(route.failures, 16), _LONGEST_WAIT)
        route.failures += 1
        self._progress.wake(None)
        cancel = clock.call_at(clock.now() + seconds, over.set)
        self._backoffs.add(over)
        try:
            await over.wait()
        finally:
            self._backoffs.discard(over)
            cancel()
        return True

    # Waiting.

    async def wait_for(self, ids: Collection[str]) -> None:
        """Wait until these have delivered or begun to fail. One that hangs must not hold up a start."""
        with anyio.move_on_after(_RECOVER_SECONDS):
            for id in ids:
                while id in self._routes and not self._routes[id].failures:
                    await self._progress.wait(None)

    async def drain(self) -> None:
        """Deliver what can be delivered now. A conversation's next failure leaves the rest owed."""
        self._phase = Phase.DRAINING
        for over in self._backoffs:
            over.set()
        while self._routes:
            await self._progress.wait(None)

    def stop(self) -> None:
        self._phase = Phase.CLOSED


def _first_debt(session: OwingSession) -> Debt | None:
    debt = next(session.conversation.deliveries.owed_to("host"), None)
    return debt if debt and session.fit is not Fit.FOREIGN else None


def _reply(session: OwingSession, debt: Debt, sender: Sender | None) -> Reply[Any] | None:
    """None if there is nothing to tell: a pause that is over, or a move with no words."""
    conversation, id = session.conversation, debt.event.message_id
    if debt.event.status is ev.Status.PAUSED:
        later = (
            each.event for each in conversation.deliveries.debts if each.event.seq > debt.event.seq
        )
        is_paused = conversation.state is AgentState.AWAITING_APPROVAL
        if not is_paused or id in conversation.outcomes or any(e.message_id == id for e in later):
            return None
        return session.reply(id)
    reply = session.reply(id, sender)
    return reply if has_answer(reply) or reply.error else None
