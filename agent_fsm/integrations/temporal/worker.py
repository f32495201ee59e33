"""TemporalWorker: runs the turns that Temporal hands it, with the ordinary executor."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Self

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker as Poller

from agent_fsm.agents.agent import Agent
from agent_fsm.core.errors import AgentError, ConfigurationError
from agent_fsm.integrations.temporal import heartbeats
from agent_fsm.integrations.temporal.dispatch import TemporalDispatcher
from agent_fsm.integrations.temporal.polls import POLLS, SparePolls
from agent_fsm.integrations.temporal.workflows import SWEEP, TURN, ConversationWorkflow, SweepWorkflow
from agent_fsm.log import log
from agent_fsm.runtime.courier import OnReply
from agent_fsm.runtime.host import AgentHost
from agent_fsm.stores.postgres import PostgresStore

SWEEP_SECONDS = 30.0


class TemporalWorker:
    """Works from entering `async with` until leaving it.

    Args:
        temporal: The server's host:port, or a connected client.
        on_reply: As for an `AgentHost`.
        max_turns: Turns that may run at once.
        grace: Seconds that running turns and deliveries get to finish on leaving. Another worker resumes the rest.
        heartbeat: Seconds between a running turn's heartbeats. A longer time costs less, and delays a takeover.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        store: PostgresStore,
        temporal: str | Client,
        on_reply: OnReply | None = None,
        max_turns: int = 1000,
        grace: float = 25.0,
        heartbeat: float = 1.0,
    ) -> None:
        self._heartbeat_timeout = heartbeats.HeartbeatTimeout(heartbeat)
        self._dispatcher = TemporalDispatcher(agent, store, temporal)
        self._host = AgentHost(agent, store=store, on_reply=on_reply, max_turns=max_turns, dispatcher=self._dispatcher)
        self._spare_polls = SparePolls(self._dispatcher.dispatch)
        self._max_turns = max_turns
        self._grace = grace
        self._stop_by = 0.0

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close_host)
            await self._host.__aenter__()
            await self._dispatcher.start_sweeper(SWEEP_SECONDS)
            stack.callback(asyncio.create_task(self._keep_sweeper()).cancel)
            await stack.enter_async_context(self._poller())
            stack.callback(asyncio.create_task(self._spare_polls.use_up_in_lulls()).cancel)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self._stop_by = time.monotonic() + self._grace
        await self._stack.__aexit__(*exception)

    async def _close_host(self) -> None:
        """Deliveries get what the turns have left of the grace."""
        await self._host.aclose(grace=max(0, self._stop_by - time.monotonic()))

    async def _keep_sweeper(self) -> None:
        """A server that has lost its state has lost the sweeper too, which is what would find the rest."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            try:
                await self._dispatcher.start_sweeper(SWEEP_SECONDS)
            except ConfigurationError as error:
                log(logging.WARNING, "temporal_away", error=str(error))

    def _poller(self) -> Poller:
        return Poller(
            self._dispatcher.client,
            task_queue=self._dispatcher.queue,
            workflows=[ConversationWorkflow, SweepWorkflow],
            activities=[self._turn, self._sweep],
            max_concurrent_activities=self._max_turns,
            graceful_shutdown_timeout=timedelta(seconds=self._grace),
            interceptors=[self._heartbeat_timeout],
            max_heartbeat_throttle_interval=heartbeats.SHORTEST,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            activity_task_poller_behavior=POLLS,
        )

    @activity.defn(name=TURN)
    async def _turn(self, id: str) -> float | None:
        """Run one turn, if one is owed. Return the seconds until there is more to do, or None if nothing is due."""
        info = activity.info()
        self._spare_polls.note_turn(id, info.started_time - info.current_attempt_scheduled_time)
        async with _attempt(id):
            # The host reads who has the turn before it asks this, and takes the turn only if that
            # has not changed. So a worker that wakes from a freeze is refused, or loses that race.
            may_take = partial(self._dispatcher.is_current_attempt, info.task_token)
            return await self._host.run_turn(id, may_take)

    @activity.defn(name=SWEEP)
    async def _sweep(self, seconds: float) -> None:
        async with _attempt(None):
            stalled = await self._host.unfinished(updated_before=time.time() - seconds)
            for id in stalled + await self._host.overdue(10_000):
                await self._dispatcher.dispatch(id)


@asynccontextmanager
async def _attempt(id: str | None) -> AsyncIterator[None]:
    """Heartbeat whatever the activity is waiting for, so that a database that is away costs no worker its turn."""
    beating = asyncio.create_task(heartbeats.keep_beating())
    try:
        yield
    except AgentError as error:
        log(logging.ERROR, "activity_failed", conversation_id=id, error=str(error))
        raise ApplicationError("See the worker's log.", type=type(error).__name__) from None
    finally:
        beating.cancel()
