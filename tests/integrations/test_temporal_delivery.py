"""Replies are delivered when turns run on Temporal's workers."""

from agent_fsm import PostgresStore
from agent_fsm.integrations.temporal import TemporalHost, TemporalWorker
from tests.runtime.test_delivery import Inbox, say, victim
from tests.support import agent_for, echo, texts, until


async def test_a_client_takes_over_the_deliveries_of_a_worker_that_is_killed(postgres_url, temporal):
    agent, inbox = agent_for(echo, repeat=True), Inbox()
    async with victim(postgres_url, temporal) as process:
        async with TemporalHost(agent, store=PostgresStore(postgres_url), temporal=temporal) as host:
            await say(host, "c", "hang", "last")
        assert await process.stdout.readline() == b"re: hang\n"
        async with TemporalHost(agent, store=PostgresStore(postgres_url), temporal=temporal, on_reply=inbox.receive):
            process.kill()
            await until(lambda: len(inbox.heard) == 2)
    assert inbox.heard == [("c", "re: hang"), ("c", "re: last")]


async def test_answers_that_come_while_no_client_runs_reach_the_next_clients_callbacks(postgres_url, temporal):
    agent, inbox, heard = agent_for(echo, repeat=True), Inbox(), []

    def client(**settings):
        return TemporalHost(agent, store=PostgresStore(postgres_url), temporal=temporal, **settings)

    async with client(on_reply=inbox.receive) as host:
        (machine := await host.open("c")).set_response_callback(heard.append)
        await machine.submit("1")
    async with TemporalWorker(agent, store=PostgresStore(postgres_url), temporal=temporal, grace=0):
        async with client() as host:
            await (await host.open("c")).wait_until_idle()
        async with client(on_reply=inbox.receive) as host, client(on_reply=inbox.receive):
            (await host.open("c")).set_response_callback(heard.append)
            await say(host, "c", "2")
            await until(lambda: len(inbox.heard) == 2)
    assert inbox.heard == [("c", "re: 1"), ("c", "re: 2")]
    assert texts(heard) == ["re: 1", "re: 2"]
