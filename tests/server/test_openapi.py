"""The OpenAPI document, against the server that it describes."""

import asyncio
import os
import sys
from pathlib import Path

import jsonschema

from agent_fsm.server import User
from tests.server.bots import shop
from tests.server.serving import say
from tests.server.test_users import ALL, NOTE, routes_of

# For a long run: SCHEMATHESIS_OPTIONS="--max-time 120" pytest tests/server/test_openapi.py
OPTIONS = os.environ.get("SCHEMATHESIS_OPTIONS", "--phases fuzzing --max-examples 4 --seed 1").split()


def identify(request):
    return User("ada", may=ALL) if request.headers.get("authorization") == "Bearer ada" else None


async def test_the_document_has_every_route_but_the_inspectors_files(serve):
    client = await serve(shop)
    paths = (await client.get("/openapi.json")).json()["paths"]
    described = {(method.upper(), path) for path in paths for method in paths[path]}
    assert described == routes_of(client.app) - {("GET", "/"), ("GET", "/static")}


async def test_replies_that_random_requests_seldom_reach_fit_the_document(serve):
    client = await serve(shop, token="s3cret", identify=identify)
    for bearer in ("s3cret", "ada"):
        client.headers["authorization"] = f"Bearer {bearer}"
        document = (await client.get("/openapi.json")).json()
        await say(client, "a", "hi", files=[NOTE])
        paused = await say(client, "a", "refund")
        approved = await client.post(
            "/conversations/a/approve", json={"id": paused.json()["pending_approvals"][0]["id"]}
        )
        for response in (paused, approved, await client.get("/conversations/a/messages")):
            operation = document["paths"][response.url.path.replace("/a/", "/{id}/")][response.request.method.lower()]
            schema = operation["responses"][str(response.status_code)]["content"]["application/json"]["schema"]
            jsonschema.validate(response.json(), schema | {"components": document["components"]})


async def test_schemathesis_finds_nothing(serve, shell):
    client = await serve(shop, token="s3cret", identify=identify)
    # The event stream does not end, so it can't be read as one response.
    arguments = ["--checks", "all", "--exclude-checks", "positive_data_acceptance", "--exclude-path-regex", "/events$"]
    arguments += ["--header", f"Authorization: Bearer {os.environ.get('SCHEMATHESIS_BEARER', 's3cret')}", *OPTIONS]
    environment = shell.env | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schema_checks.py"))}
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.base_url}/openapi.json", *arguments]
    process = await asyncio.create_subprocess_exec(
        *command, cwd=shell.folder, env=environment, stdout=asyncio.subprocess.PIPE
    )
    try:
        report = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    print(report)
    assert process.returncode == 0
    assert await client.host.store.list(), "no request got as far as a conversation"
