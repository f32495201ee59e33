"""Other sites' pages, `identify`, and an application's own app."""

import pytest
from fastapi import FastAPI, HTTPException

from agent_fsm import AgentHost, errors
from agent_fsm.server import create_app, running
from tests.server.serving import client_for, command, refused, say, serving
from tests.support import agent_for, echo

FRONT = "https://app.example"
PREFLIGHT = {"access-control-request-method": "PATCH", "access-control-request-headers": "content-type,x-user"}


def by_cookie(request):
    return request.cookies.get("user")


async def test_a_named_origin_may_call_with_credentials_and_can_read_a_refusal(serve):
    client = await serve(agent_for(echo), identify=by_cookie, origins=["HTTPS://App.example:443/"])
    client.headers |= {"origin": FRONT, "sec-fetch-site": "cross-site"}
    asked, nobody = await client.options("/conversations/a/labels", headers=PREFLIGHT), await say(client, "a", "hi")
    assert "PATCH" in asked.headers["access-control-allow-methods"]
    assert "x-user" in asked.headers["access-control-allow-headers"]
    client.headers["cookie"] = "user=ada"
    for response, status in ((asked, 200), (nobody, 401), (await say(client, "a", "hi"), 200)):
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == FRONT
        assert response.headers["access-control-allow-credentials"] == "true"


@pytest.mark.parametrize("origins", [[], [FRONT]])
async def test_a_cookie_opens_no_way_for_another_site(serve, origins):
    client = await serve(agent_for(echo), identify=by_cookie, origins=origins)
    client.headers["cookie"] = "user=ada"
    await say(client, "a", "hi")
    others = ["https://app.example.other.example", "http://app.example", "https://app.example:8443", "null"]
    for headers in [*({"origin": each} for each in others), {"sec-fetch-site": "same-site"}]:
        for method, path in [("GET", "messages"), ("POST", "regenerate"), ("OPTIONS", "labels")]:
            response = await client.request(method, f"/conversations/a/{path}", headers=headers | PREFLIGHT)
            refused(response, 403, "Origin")
            assert not [name for name in response.headers if name.startswith("access-control")]


@pytest.mark.parametrize("origins", [FRONT, ["*"], ["null"], ["app.example"], [f"{FRONT}/chat"], ["https://*.example"]])
def test_an_origin_must_be_one_site(origins):
    with pytest.raises(errors.ConfigurationError, match="origin"):
        create_app(AgentHost(agent_for()), origins=origins)


@pytest.mark.parametrize(("found", "status"), [(None, 401), ("", 401), (False, 500), (True, 500), ("a" * 999, 500)])
async def test_only_a_user_is_let_in_even_from_loopback(serve, found, status):
    client = await serve(agent_for(), identify=lambda request: found)
    assert (await client.get("/conversations")).status_code == status


async def test_it_can_be_mounted_in_fastapi_and_use_its_sign_in():
    async def identify(request):
        if request.state.user == "banned":
            raise HTTPException(403, "Your account is closed.")
        return request.state.user

    host = AgentHost(agent_for(echo))
    app = FastAPI(lifespan=lambda _: running(host))
    app.mount("/agent", create_app(host, identify=identify))

    @app.middleware("http")
    async def sign_in(request, call_next):
        request.state.user = by_cookie(request)
        return await call_next(request)

    async with serving(app, lifespan="on") as client:
        client.base_url = client.base_url.join("/agent")
        client.headers["host"] = "chat.example"
        refused(await say(client, "a", "hi"), 401, "signed in")
        refused(await client.get("/health", headers={"cookie": "user=banned"}), 403, "closed")
        client.headers["cookie"] = "user=ada"
        assert (await say(client, "a%2Fb", "hi")).json()["text"] == "re: hi"
        assert (await client.get("/conversations/a%2Fb")).json()["id"] == "a/b"
        assert (await client.get("/openapi.json")).json()["servers"] == [{"url": "/agent"}]


async def test_serve_takes_origins_and_a_body_limit(shell):
    with command(shell, "serve", "bots:agent", "--origin", FRONT, "--max-body-bytes", "100") as process:
        async with client_for(process.url) as client:
            client.headers["origin"] = FRONT
            assert (await say(client, "a", "hi")).headers["access-control-allow-origin"] == FRONT
            refused(await say(client, "a", "a" * 100), 413, "100 bytes")
