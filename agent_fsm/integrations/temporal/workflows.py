"""The Temporal workflows. They see ids and seconds, and nothing that was said.

Temporal replays their histories through this code, so a change to what they do needs `workflow.patched`.
The worker adds a heartbeat timeout to each activity: see `heartbeats.py`.
"""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

TURN, SWEEP = "agent_fsm.turn", "agent_fsm.sweep"

_LINGER = 30.0
"""Seconds that an idle conversation's workflow stays, as a nudge costs less than a start."""
_YEAR = timedelta(days=365)
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=10))


@workflow.defn(name="agent_fsm.conversation", sandboxed=False)
class ConversationWorkflow:
    """Every run begins by looking at the journal, so a nudge that ends up in an earlier run is never lost."""

    def __init__(self) -> None:
        self._nudged = False

    @workflow.signal
    def nudge(self) -> None:
        self._nudged = True

    @workflow.run
    async def run(self, id: str) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            self._nudged = False
            due_in: float | None = await workflow.execute_activity(
                TURN, id, start_to_close_timeout=_YEAR, retry_policy=_RETRY
            )
            if due_in != 0:
                wait = _LINGER if due_in is None else min(due_in, _YEAR.total_seconds())
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._nudged, timeout=wait)
                if due_in is None and not self._nudged:
                    return
        workflow.continue_as_new(id)


@workflow.defn(name="agent_fsm.sweeper", sandboxed=False)
class SweepWorkflow:
    """One for each store. It finds work that no workflow was told of, as when a client died after its append."""

    @workflow.run
    async def run(self, seconds: float) -> None:
        await workflow.execute_activity(SWEEP, seconds, start_to_close_timeout=_YEAR, retry_policy=_RETRY)
        await workflow.sleep(seconds)
        workflow.continue_as_new(seconds)
