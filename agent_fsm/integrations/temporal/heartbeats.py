"""How often an activity tells Temporal that its worker lives.

Theory of operation: the worker that schedules an activity gives it a timeout, from its own setting. The worker that
runs it takes its pace from that timeout. So workers with different settings, as during a deploy, cost each other no
turn. Temporal does not compare timeouts when it replays a history, so the setting may change under a running workflow.
"""

import asyncio
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import activity, worker, workflow

from agent_fsm.core.errors import ConfigurationError

SHORTEST, _LONGEST = timedelta(seconds=1), timedelta(hours=1)
SLACK = timedelta(seconds=4)
"""A worker whose heartbeat is this late loses its turn."""


class HeartbeatTimeout(worker.Interceptor):
    """Gives a timeout to each activity that this worker's workflows schedule."""

    def __init__(self, interval: float) -> None:
        least, most = SHORTEST.total_seconds(), _LONGEST.total_seconds()
        if not (isinstance(interval, int | float) and least <= interval <= most):
            raise ConfigurationError(f"heartbeat must be from {least:g} to {most:g} seconds, not {interval!r}.")
        self._timeout = timedelta(seconds=interval) + SLACK

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        timeout = self._timeout

        class Outbound(worker.WorkflowOutboundInterceptor):
            def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
                return super().start_activity(replace(input, heartbeat_timeout=timeout))

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

        return Inbound


async def keep_beating() -> None:
    """Heartbeat for the current activity, until cancelled."""
    timeout = activity.info().heartbeat_timeout
    assert timeout, "every worker schedules its activities with one"
    while True:
        await asyncio.sleep((timeout - SLACK).total_seconds())
        activity.heartbeat()
