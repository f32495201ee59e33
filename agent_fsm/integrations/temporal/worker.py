"""TemporalWorker: runs the turns that Temporal hands it, with the ordinary executor."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import PollerBehaviorSimpleMaximum
from temporalio.worker import Worker as Poller

from agent_fsm.agents.agent import Agent
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError, ConfigurationError, StoreError
from agent_fsm.core.lifecycle import IDLE_STATES
from agent_fsm.integrations.temporal.dispatch import Dispatch, NoAlarm
from agent_fsm.integrations.temporal.workflows import SWEEP, TURN, ConversationWorkflow, SweepWorkflow
from agent_fsm.log import log
from agent_fsm.runtime.home import Home
from agent_fsm.runtime.host import UNFINISHED, AgentHost
from agent_fsm.runtime.moves import ring
from agent_fsm.runtime.worker import Worker
from agent_fsm.stores.base import Notice
from agent_fsm.stores.postgres import PostgresStore

SWEEP_SECONDS = 30.0
_BEAT = 1.0


class TemporalWorker:
    """Works from entering `async with` until leaving it.

    Args:
        temporal: The server's host:port, or a connected client.
        max_turns: Turns that may run at once.
        grace: Seconds that running turns get to finish on leaving. Another worker resumes those that don't.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        store: PostgresStore,
        temporal: str | Client,
        max_turns: int = 1000,
        grace: float = 25.0,
    ) -> None:
        self._dispatch = Dispatch(store, temporal)
        ownership = _Vouched(store, self._dispatch)
        self._host = _Host(agent, store=store, max_turns=max_turns, ownership=ownership)
        ownership.home = self._host._home
        self._max_turns, self._grace = max_turns, grace

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._host.aclose, grace=0)
            await self._dispatch.connect()
            await self._host._start()
            await self._host._home.ownership.name()
            await self._dispatch.start_sweeper(SWEEP_SECONDS)
            self._host._home.spawn(self._keep_sweeper())
            await stack.enter_async_context(self._poller())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._stack.__aexit__(*exception)

    async def _keep_sweeper(self) -> None:
        """A server that has lost its state has lost the sweeper too, which is what would find the rest."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            try:
                await self._dispatch.start_sweeper(SWEEP_SECONDS)
            except ConfigurationError as error:
                log(logging.WARNING, "temporal_away", error=str(error))

    def _poller(self) -> Poller:
        return Poller(
            self._dispatch.client,
            task_queue=self._dispatch.queue,
            workflows=[ConversationWorkflow, SweepWorkflow],
            activities=[self._turn, self._sweep],
            max_concurrent_activities=self._max_turns,
            graceful_shutdown_timeout=timedelta(seconds=self._grace),
            max_heartbeat_throttle_interval=timedelta(seconds=_BEAT),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            # Each poll that a frozen worker has left open swallows one attempt, and so adds a timeout to a takeover.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        )

    @activity.defn(name=TURN)
    async def _turn(self, id: str) -> float | None:
        """Run one turn, if one is owed. Return the seconds until there is more to do, or None if nothing is due."""
        async with _attempt(id):
            held = (await self._host.open(id))._worker
            assert isinstance(held, _Held)
            return await held.serve(activity.info().task_token)

    @activity.defn(name=SWEEP)
    async def _sweep(self, seconds: float) -> None:
        async with _attempt(None):
            host, now = self._host, time.time()
            stalled = [info async for info in host.archive.scan(replace(UNFINISHED, updated_before=now - seconds))]
            overdue = [info for info in await host.store.deadlines(10_000) if (info.deadline or 0) < now]
            for info in stalled + overdue:
                if info.parent is None:
                    await self._dispatch.nudge(info.id)


@asynccontextmanager
async def _attempt(id: str | None) -> AsyncIterator[None]:
    """Heartbeat whatever the activity is waiting for, so that a database that is away costs no worker its turn."""

    async def beat() -> None:
        while True:
            await asyncio.sleep(_BEAT)
            activity.heartbeat()

    beating = asyncio.create_task(beat())
    try:
        yield
    except AgentError as error:
        log(logging.ERROR, "activity_failed", conversation_id=id, error=str(error))
        raise ApplicationError("See the worker's log.", type=type(error).__name__) from None
    finally:
        beating.cancel()


class _Held(Worker):
    """A conversation on a worker. Its turn outlives an attempt that times out, until another worker fences it."""

    task_token = b""

    async def serve(self, task_token: bytes) -> float | None:
        conversation, drain = self.conversation, self.drain
        if conversation.parent is not None:
            return None
        await self._ring()
        if drain.task is None:  # Otherwise this attempt stands in for an earlier one, and nothing is resumed.
            self.task_token, drain.fault = task_token, None
            self.engage()
        while task := drain.task:
            if not (await asyncio.wait([task], timeout=_BEAT))[0]:
                with suppress(StoreError):  # The turn is waiting for the store too, and must keep its attempt.
                    await self._ring()
        if self.stopped:
            return 0 if self.home.closed else None
        if drain.fault:
            raise drain.fault
        if conversation.state not in IDLE_STATES:
            return 0
        deadline = conversation.visit and conversation.visit.deadline
        return max(0, deadline.at - self.home.clock.now()) if deadline else None

    async def _ring(self) -> None:
        await self.journal.append(lambda now: ring(self.agent.workflow, now, self.home.clock.now()))

    def _on_events(self, events: Sequence[ev.Event]) -> None:
        if self.conversation.parent is None and any(type(e) in (ev.TurnStarted, ev.TurnResumed) for e in events):
            self.drain.disengage()  # An attempt is good for one turn, whoever took it.
        super()._on_events(events)


class _WorkerHome(Home):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.alarm = NoAlarm(self)

    def new_worker(self, id: str) -> Worker:
        return _Held(id, self)

    def hear(self, notice: Notice | None) -> None:
        """Follow only the turns that run here. Otherwise every worker would read every other's appends."""
        if notice is None or ((worker := self.workers.get(notice.id)) and worker.drain.task):
            super().hear(notice)


class _Host(AgentHost[Any]):
    _new_home = _WorkerHome


class _Vouched:
    """Ownership by Temporal's word.

    The claimant is read before this is asked, and the turn is taken only if it has not changed since. So a worker
    that wakes from a freeze either is refused here or loses that race.
    """

    home: Home

    def __init__(self, store: PostgresStore, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self._lock = store.ownership()  # A plain host on the same store, such as `chat`, then leaves our turns alone.

    async def name(self) -> str:
        return await self._lock.name()

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        if not isinstance(held := self.home.workers.get(conversation_id), _Held):
            return False
        if (parent := held.conversation.parent) is None:
            if not (vouched := await self._dispatch.vouches_for(held.task_token)):
                held.drain.disengage()
            return vouched
        try:  # A linked conversation goes with its parent's turn.
            turn = (await self.home.open(parent)).conversation.turn
        except StoreError:
            return False
        return turn is not None and turn.owner == await self.name()

    async def aclose(self) -> None:
        await self._lock.aclose()
