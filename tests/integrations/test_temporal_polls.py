"""A worker uses up the polls that a backlog made it open."""

import asyncio
from datetime import timedelta

from agent_fsm import errors
from agent_fsm.integrations.temporal import polls
from tests.integrations.test_temporal import cluster, workflow_of  # noqa: F401
from tests.support import agent_for, echo, until


async def test_a_lull_dispatches_the_last_turns_that_waited_once_each_though_temporal_fails(monkeypatch):
    monkeypatch.setattr(polls, "_LULL", 0.05)
    monkeypatch.setattr(polls, "_PACE", 0)
    dispatched = []

    async def dispatch(id):
        dispatched.append(id)
        raise errors.StoreError("Temporal is away.")

    spare, ids = polls.SparePolls(dispatch), [str(number) for number in range(100)]
    for id in ids:
        spare.note_turn(id, waited=timedelta(seconds=1))
    spare.note_turn("prompt", waited=timedelta(0))
    task = asyncio.create_task(spare.use_up_in_lulls())
    await until(lambda: ids[-1] in dispatched)
    await asyncio.sleep(0.1)
    task.cancel()
    assert dispatched == ids[-32:]


async def test_a_spare_dispatch_changes_nothing_in_its_conversation(cluster):  # noqa: F811
    agent = agent_for(echo)
    async with cluster.client(agent) as host, cluster.worker(agent) as worker:
        await (await host.open("c")).process_message("hi")
        journal, signals = await host.store.read("c"), 0
        worker._spare_polls.note_turn("c", waited=timedelta(seconds=1))
        async for event in workflow_of(host, "c").fetch_history_events(wait_new_event=True):
            signals += event.HasField("workflow_execution_signaled_event_attributes")
            if signals >= 2 and event.HasField("timer_started_event_attributes"):
                break
        assert signals >= 2 and await host.store.read("c") == journal
