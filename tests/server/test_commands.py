"""`agent-fsm serve` and `agent-fsm inspect`, in processes of their own."""

import asyncio
import signal
import socket

import pytest

from tests.cli.shell import Shell
from tests.server.serving import client_for, command, ids, refused, say, stream

STORE = ("--store", "store.db")
MOUNTING = """
from bots import agent
from starlette.applications import Starlette
from starlette.routing import Mount

from agent_fsm import AgentHost, SQLiteStore
from agent_fsm.server import create_app, running

host = AgentHost(agent, store=SQLiteStore("store.db"))
app = Starlette(routes=[Mount("/agent", create_app(host))], lifespan=lambda app: running(host))
"""


async def test_sigterm_finishes_accepted_messages_and_streams_do_not_hold_it_up(shell):
    with command(shell, "serve", "bots:agent", *STORE) as server:
        async with client_for(server.url) as client, stream(client, "a") as reader, stream(client, "quiet"):
            sender = asyncio.create_task(say(client, "a", "slow"))
            events = await reader.until("TurnStarted")
            await say(client, "a", "queued", wait=False)
            server.terminate()
            assert b"Stopping" in server.stderr.readline()
            (shell.folder / "go").touch()
            assert (await sender).json()["text"] == "re: slow"
            events += await reader.until()
            assert server.wait(30) == 0
        assert server.stderr.read() == b""
    assert [event["status"] for event in events if event["type"] == "TurnEnded"] == ["answered"] * 2
    assert (events[-1]["target"], events[-1]["id"]) == ("Closed", None)


async def test_a_client_that_reads_nothing_does_not_hold_up_the_exit(shell):
    with command(shell, "serve", "bots:agent") as server:
        async with client_for(server.url) as client, stream(client, "a"):
            for _ in range(3):
                await say(client, "a", "a" * 4_000_000)
            server.terminate()
            assert server.wait(30) == 0


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGINT]], ids=["kill", "two signals"])
async def test_a_restart_recovers_in_the_background_and_a_stream_goes_on(shell, signals):
    with command(shell, "serve", "bots:agent", *STORE) as server:
        async with client_for(server.url) as client, stream(client, "a") as reader:
            await say(client, "a", "slow", wait=False)
            seen = ids(await reader.until("TurnStarted"))
            for number in signals:
                server.send_signal(number)
                server.stderr.readline()
            assert server.wait(30) != 0
    with command(shell, "serve", "bots:agent", *STORE) as server:
        async with client_for(server.url) as client, stream(client, "a", headers={"last-event-id": "4"}) as reader:
            assert (await say(client, "b", "hi")).json()["text"] == "re: hi"
            (shell.folder / "go").touch()
            events = await reader.until("TurnEnded", status="answered")
    assert seen + ids(events) == list(range(1, events[-1]["id"] + 1))


async def test_streams_do_not_hold_up_an_app_that_mounts_the_server(shell):
    (shell.folder / "mine.py").write_text(MOUNTING)
    shell.program = ("-m", "uvicorn")
    with command(shell, "mine:app") as server:
        async with client_for(f"{server.url}/agent") as client, stream(client, "a") as reader:
            await say(client, "a", "slow", wait=False)
            server.terminate()
            await reader.until()
            (shell.folder / "go").touch()
            server.wait(30)
    assert "re: slow" in Shell(shell.folder).run("conversations", "show", "a", *STORE).stdout


async def test_inspect_watches_a_store_that_another_process_writes(shell):
    with command(shell, "serve", "bots:shop", *STORE) as server, command(shell, "inspect", *STORE) as inspector:
        async with client_for(server.url) as writer, client_for(inspector.url) as client:
            async with stream(client, "a") as reader:
                await writer.post("/conversations/a/fire", json={"trigger": "hold", "payload": {"note": "n"}})
                await reader.until_ready()
                assert (await client.get("/conversations/a/view")).json()["charts"]["workflow"]["states"] == [
                    "Open",
                    "Held",
                ]
                refused(await say(client, "a", "hi"), 405, "only reads")
                inspector.terminate()
                assert await reader.until() == []
            assert inspector.wait(30) == 0
    with command(shell, "inspect", "bots:shop", *STORE) as inspector:
        async with client_for(inspector.url) as client:
            assert "Done" in (await client.get("/conversations/a/diagram")).text


async def test_with_temporal_a_worker_runs_the_turn(shell, postgres_url, temporal):
    shared = ("bots:agent", "--store", postgres_url, "--temporal", temporal)
    with command(shell, "serve", *shared) as server, shell.start("worker", *shared):
        async with client_for(server.url) as client, stream(client, "a") as reader:
            assert (await say(client, "a", "hi")).json()["text"] == "re: hi"
            assert ids(await reader.until_ready()) == list(range(1, 8))
            server.terminate()
            assert server.wait(30) == 0


@pytest.mark.parametrize("source", ["environment", "file"])
async def test_the_token_comes_from_the_environment_or_a_file(shell, source):
    (shell.folder / "token").write_bytes(b"\xef\xbb\xbffile\r\n")
    shell.env["AGENT_FSM_TOKEN"] = "environment"
    with command(shell, "serve", "bots:agent", *(["--token-file", "token"] if source == "file" else [])) as server:
        async with client_for(server.url) as client:
            assert (await client.get("/health")).status_code == 401
            assert (await client.get("/health", headers={"authorization": f"Bearer {source}"})).status_code == 200


def test_what_can_not_be_served_is_refused_in_a_line(shell):
    assert "AGENT_FSM_TOKEN" in shell.refusal("serve", "bots:agent", "--host", "0.0.0.0")
    assert "no store" in shell.refusal("inspect", *STORE)
    assert not (shell.folder / "store.db").exists()
    assert "bots.py" in shell.refusal("inspect", "--store", "bots.py")
    assert "bots.py" in shell.refusal("serve", "bots:agent", "--store", "bots.py", "--port", "0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in shell.refusal("serve", "bots:agent", "--port", str(taken.getsockname()[1]))
