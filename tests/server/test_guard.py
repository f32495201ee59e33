import asyncio
from contextlib import suppress

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from agent_fsm import Agent, AgentHost, State, Transition, Workflow, errors
from agent_fsm.server import create_app, running
from agent_fsm.testing import ScriptedModel
from tests.server.serving import refused, say, serving, stream
from tests.support import Gate, agent_for, echo, until


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"host": "other.example"}, "Host"),
        ({"host": "127.0.0.1.other.example:80"}, "Host"),
        ({"host": "other.example", "origin": "http://other.example"}, "Host"),
        ({"origin": "http://other.example"}, "Origin"),
        ({"origin": "http://127.0.0.1:1"}, "Origin"),
        ({"origin": "null"}, "Origin"),
        ({"sec-fetch-site": "cross-site"}, "Origin"),
        ({"sec-fetch-site": "same-site"}, "Origin"),
        ({"x-forwarded-for": "192.0.2.1"}, "loopback"),
    ],
)
async def test_a_foreign_page_can_neither_read_nor_drive(serve, headers, cause):
    client = await serve(agent_for())
    for route in ("/conversations", "/conversations/a/events"):
        refused(await client.get(route, headers=headers), 403, cause)
    refused(await client.post("/conversations/a/messages", json={"text": "hi"}, headers=headers), 403, cause)
    assert await client.host.store.list() == []


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST", "127.0.0.1:1", "[::1]:1", "[::1]"])
async def test_loopback_is_served_by_any_of_its_names(serve, host):
    client = await serve(agent_for())
    assert (await client.get("/health", headers={"host": host, "origin": f"http://{host}"})).json()["status"] == "ok"


async def test_a_form_can_not_post_and_the_page_can_not_be_framed(serve):
    client = await serve(agent_for())
    form = await client.post(
        "/conversations/a/messages", content='{"text": "a"}', headers={"content-type": "text/plain"}
    )
    refused(form, 415, "application/json")
    page = await client.get("/")
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]


async def test_a_token_is_required_of_everything_but_the_static_files(serve):
    client = await serve(agent_for(echo), token="s3cret")
    for offer in (b"", b"Bearer", b"Bearer s3cre", b"Basic s3cret", "Bearer é".encode()):
        for route in ("/health", "/conversations", "/conversations/a/events", "/conversations?token=s3cret"):
            refused(await client.get(route, headers={"authorization": offer}), 401, "token")
    assert (await client.get("/")).status_code == 401
    assert (await client.get("/static/index.html")).status_code == 200
    assert (await client.get("/static/%2e%2e/conversations")).status_code == 404
    client.headers |= {"authorization": "Bearer s3cret", "host": "agents.example"}
    assert (await say(client, "a", "hi")).json()["text"] == "re: hi"


@pytest.mark.parametrize("token", ["", "two words", "é"])
def test_a_token_that_no_header_could_carry_is_refused(token):
    with pytest.raises(errors.ConfigurationError, match="token"):
        create_app(AgentHost(agent_for()), token=token)


@pytest.mark.parametrize(("host", "status"), [("localhost", 403), ("other.example", 403), ("mine.example", 200)])
async def test_another_machine_is_refused_unless_its_host_is_trusted(host, status):
    app = create_app(AgentHost(agent_for()), trusted_hosts=["mine.example"])
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app, client=("192.0.2.1", 1))) as client:
        assert (await client.get(f"http://{host}/health")).status_code == status


async def test_it_can_be_mounted_and_is_as_safe_there():
    host = AgentHost(agent_for(echo))
    mine = Starlette(routes=[Mount("/my agent", create_app(host))], lifespan=lambda _: running(host))
    async with serving(mine, lifespan="on") as client:
        client.base_url = client.base_url.join("/my%20agent")
        async with stream(client, "a%2Fb") as reader:
            assert (await say(client, "a%2Fb", "hi")).json()["text"] == "re: hi"
            assert (await reader.until_ready())[0]["text"] == "hi"
        assert (await client.get("/conversations/a%2Fb")).json()["id"] == "a/b"
        refused(await client.get("/conversations", headers={"host": "other.example"}), 403, "Host")
    with pytest.raises(errors.MachineClosedError):
        await host.open("a")


async def test_a_server_that_cancels_requests_does_not_cancel_a_move():
    gate = Gate()
    workflow = Workflow([State("A"), State("B", prompt="Go.", final=True)], [Transition("go", "A", "B", by="app")])
    async with AgentHost(Agent(ScriptedModel([[gate, "Gone."]]), workflow=workflow)) as host:
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(host))) as client:
            request = asyncio.create_task(client.post("http://localhost/conversations/a/fire", json={"trigger": "go"}))
            await gate.reached.wait()
            request.cancel()
            with suppress(asyncio.CancelledError):
                await request
        gate.open()
        machine = await host.open("a")
        await until(lambda: machine.history[-1].text == "Gone.")
