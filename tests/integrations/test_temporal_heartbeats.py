"""The time between heartbeats is a setting of each worker."""

import asyncio
import math

import pytest
from temporalio import activity

from agent_fsm import errors
from tests.integrations.test_temporal import BOT, cluster, resumptions, workflow_of  # noqa: F401
from tests.support import Gate, agent_for, echo, until


@pytest.fixture
def beats(monkeypatch):
    sent, send = [], activity.heartbeat
    monkeypatch.setattr(activity, "heartbeat", lambda: sent.append(send()))
    return sent


async def timeouts(host, id):
    """The heartbeat timeouts that the conversation's activities were given, in seconds."""
    history = await workflow_of(host, id).fetch_history()
    return {event.activity_task_scheduled_event_attributes.heartbeat_timeout.seconds for event in history.events} - {0}


async def test_a_long_interval_sends_fewer_heartbeats_and_lengthens_the_timeout(cluster, beats):  # noqa: F811
    gate = Gate()
    agent = agent_for([gate, "Done."])
    async with cluster.worker(agent, heartbeat=600), cluster.client(agent) as host:
        ticket = await (await host.open("c")).submit("go")
        await gate.reached.wait()
        await asyncio.sleep(1.5)
        gate.open()
        assert (await ticket).text == "Done."
        assert (beats, await timeouts(host, "c")) == ([], {604})


async def test_a_worker_keeps_the_pace_of_a_turn_that_began_under_another_setting(cluster, beats):  # noqa: F811
    before, after = Gate(), Gate()
    async with cluster.client(agent_for()) as host:
        machine = await host.open("c")
        async with cluster.worker(agent_for(before)):
            ticket = await machine.submit("go")
            await before.reached.wait()
        async with cluster.worker(agent_for([after, "Done."], echo), heartbeat=600):
            await after.reached.wait()
            beats.clear()
            await until(lambda: len(beats) >= 2)
            after.open()
            assert (await ticket).text == "Done."
            assert (await machine.process_message("more")).text == "re: more"
        assert await timeouts(host, "c") == {5, 604}
        assert await resumptions(host, "c") == 1


async def test_the_worker_command_takes_the_interval(cluster, tmp_path):  # noqa: F811
    (tmp_path / "bot.py").write_text(BOT)
    async with cluster.client(agent_for()) as host, cluster.process(tmp_path, "--heartbeat", "20"):
        await (await host.open("c")).process_message("pay")
        assert await timeouts(host, "c") == {24}


@pytest.mark.parametrize("heartbeat", [0, -1, 0.5, 3601, math.inf, math.nan, None, "5"])
def test_an_interval_that_cannot_be_kept_is_refused(cluster, heartbeat):  # noqa: F811
    with pytest.raises(errors.ConfigurationError, match="heartbeat must be from 1 to 3600 seconds"):
        cluster.worker(agent_for(), heartbeat=heartbeat)
