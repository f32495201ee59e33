import asyncio
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

pytest.importorskip("mcp")

from agent_fsm import Agent, AgentError, ChatAgentStateMachine, TurnCancelledError
from agent_fsm.errors import ConfigurationError
from agent_fsm.integrations.mcp import MCPServer, link
from agent_fsm.testing import ScriptedModel, call
from tests.integrations import mcp_server

SCRIPT = Path(__file__).with_name("mcp_stdio.py")
KINDS = ["stdio-modern", "stdio-legacy", "http-modern", "http-legacy"]


def on(*kinds):
    return pytest.mark.parametrize("peer", kinds, indirect=True)


class Peer:
    """A real server process, and what it has noted."""

    def __init__(self, folder, kind):
        self.folder, self.clients, self.process, self.port = folder, [], None, 0
        self.transport, self.era = kind.split("-")
        (folder / "log").touch()
        self.start()
        self.command = [sys.executable, str(SCRIPT), str(folder), str(self.port)]

    def start(self):
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port = listener.getsockname()[1]
            self.process = mcp_server.start(self.folder, self.transport, self.era, listener)

    def restart(self):
        """Over stdio it is the client that starts another server."""
        if self.transport == "http":
            self.stop()
            self.start()

    def stop(self):
        self.process.kill()
        self.process.join()

    def client(self, token="right-token", **options):
        if self.transport == "http":
            url = f"http://127.0.0.1:{self.port}/mcp"
            self.clients.append(MCPServer.http(url, headers={"Authorization": f"Bearer {token}"}, **options))
        else:
            self.clients.append(MCPServer.stdio(*self.command, **options))
        return self.clients[-1]

    def noted(self, kind):
        lines = (line.partition(" ") for line in (self.folder / "log").read_text().splitlines())
        return [rest for first, _, rest in lines if first == kind]

    def running(self):
        return [pid for pid in map(int, self.noted("start")) if is_running(pid)]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
async def peer(request, tmp_path):
    peer = Peer(tmp_path, getattr(request, "param", KINDS[0]))
    yield peer
    for client in peer.clients:
        await client.aclose()
    peer.stop()
    assert peer.running() == []


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def machine_for(server, *steps):
    return ChatAgentStateMachine(Agent(ScriptedModel([*steps, "Done."]), tools=[server]))


async def results(server, *steps):
    reply = await machine_for(server, *steps).process_message("Go.")
    assert reply.text == "Done."
    return reply.tool_results


async def texts(server, *steps):
    return [result.text for result in await results(server, *steps)]


async def failure(server):
    with pytest.raises(AgentError) as caught:
        await results(server)
    assert str(caught.value).isprintable()
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + repr(server)
    return str(caught.value)


@on(*KINDS)
async def test_many_conversations_share_one_connection_at_once(peer):
    server, names = peer.client(), [str(number) for number in range(120)]
    said = await asyncio.gather(*(texts(server, call("meet", who=name, of=len(names))) for name in names))
    assert said == [[name] for name in names]
    assert (len(peer.noted("start")), len(peer.noted("list"))) == (1, 1)


@on(*KINDS)
async def test_a_death_in_mid_call_is_an_unknown_outcome_and_the_next_use_reconnects(peer):
    server = peer.client()
    await results(server, call("grow"))
    died, after = await results(server, call("die"), [lambda _: peer.restart(), call("a_b")])
    assert died.is_error
    assert died.text.startswith("Outcome unknown: the MCP server gave no result")
    assert (after.is_error, after.text) == (False, "a_b")
    assert peer.noted("call") == ["grow", "die", "a_b"]
    assert len(await server.list_tools()) == 14


@on(*KINDS)
async def test_the_model_hears_of_its_call_though_the_server_cannot_be_restarted(peer):
    server = peer.client()
    died, after = await texts(server, call("die", for_good=True), call("a_b"))
    assert died.startswith("Outcome unknown")
    assert after.startswith("Not run. Can't use the MCP server")
    assert peer.noted("call") == ["die"]


@on("stdio-modern", "stdio-legacy")
async def test_a_server_that_dies_while_idle_costs_no_call(peer):
    server = peer.client()
    [pid] = await texts(server, call("pid"))
    os.kill(int(pid), signal.SIGKILL)
    await until(lambda: not peer.running())
    async with asyncio.timeout(30):  # The client sees the exit on another thread. Until then, listing sends nothing.
        while not peer.running():
            await server.list_tools()
            await asyncio.sleep(0.01)
    assert await texts(server, call("a_b")) == ["a_b"]
    assert peer.noted("call") == ["pid", "a_b"]


@on("http-legacy")
async def test_a_call_that_cannot_have_arrived_is_reported_as_not_run(peer):
    server = peer.client()
    await server.list_tools()
    peer.restart()
    expired, again = await texts(server, call("a_b"), call("a_b"))
    assert expired.startswith("Not run: the session")
    assert again == "a_b"
    peer.stop()
    assert (await texts(server, call("a_b")))[0].startswith("Not run")
    assert peer.noted("call") == ["a_b"]


@on("http-modern")
async def test_a_gateway_error_is_an_unknown_outcome_and_spares_other_calls(peer):
    server, gateway = peer.client(), peer.folder / "gateway"
    waiting = asyncio.create_task(texts(server, call("meet", who="first", of=2)))
    await until(lambda: peer.noted("call"))
    gateway.touch()
    assert (await texts(server, call("a_b")))[0].startswith("Outcome unknown")
    gateway.unlink()
    assert await texts(server, call("meet", who="second", of=2)) == ["second"]
    assert await waiting == ["first"]


@on(*KINDS)
async def test_a_cancel_reaches_the_server_and_leaves_the_connection_usable(peer):
    server = peer.client()
    machine = machine_for(server, call("hang"))
    ticket = await machine.submit("Go.")
    await until(lambda: peer.noted("call"))
    await machine.cancel()
    with pytest.raises(TurnCancelledError):
        await ticket
    await until(lambda: peer.noted("cancelled"))
    assert await texts(server, call("a_b")) == ["a_b"]
    assert (len(peer.noted("start")), len(peer.noted("list"))) == (1, 1)


async def test_a_timeout_is_an_unknown_outcome_and_cancels_the_call(peer):
    [slow] = await texts(peer.client(timeout=0.3), call("hang"))
    assert slow.startswith("Outcome unknown: the tool did not finish in 0.3 seconds.")
    await until(lambda: peer.noted("cancelled"))


async def test_cancelling_the_turn_that_started_the_server_spares_the_others(peer):
    (peer.folder / "silent").touch()
    server = peer.client()
    first = machine_for(server)
    await first.submit("Go.")
    await until(lambda: peer.noted("start"))
    second = asyncio.create_task(texts(server, call("a_b")))
    await first.cancel()
    (peer.folder / "silent").unlink()
    assert await second == ["a_b"]
    assert len(peer.noted("start")) == 1


@on("stdio-modern", "http-legacy")
async def test_one_task_may_open_it_and_another_close_it_under_a_call(peer):
    server, before = peer.client(), asyncio.all_tasks()
    await asyncio.create_task(server.__aenter__())
    turn = asyncio.create_task(texts(server, call("hang")))
    await until(lambda: peer.noted("call"))
    await asyncio.create_task(server.__aexit__(None, None, None))
    assert (await turn)[0].startswith("Outcome unknown")
    async with server:
        assert await texts(server, call("a_b")) == ["a_b"]
    assert peer.transport == "http" or peer.running() == []
    assert asyncio.all_tasks() == before


async def test_closing_while_it_connects_fails_the_turn_and_stops_the_process(peer):
    (peer.folder / "silent").touch()
    server = peer.client()
    turn = asyncio.create_task(failure(server))
    await until(peer.running)
    await server.aclose()
    assert "closed while it was connecting" in await turn
    assert peer.running() == []


async def test_a_server_that_is_dropped_stops_its_process(peer):
    assert await texts(MCPServer.stdio(*peer.command), call("a_b")) == ["a_b"]
    async with asyncio.timeout(30):
        while peer.running():
            gc.collect()
            await asyncio.sleep(0.1)


PROGRAM = """
import os, sys, warnings
from agent_fsm import Agent, ChatAgentStateMachine
from agent_fsm.integrations.mcp import MCPServer
from agent_fsm.testing import ScriptedModel, call

if sys.argv[1].isdigit():
    server = MCPServer.http(f"http://127.0.0.1:{sys.argv[1]}/mcp", headers={"Authorization": "Bearer right-token"})
else:
    server = MCPServer.stdio(*sys.argv[1:])
machine = ChatAgentStateMachine(Agent(ScriptedModel([call("pid"), "Done."] * 3), tools=[server]))
print(machine.ask("One.").tool_results[0].text, flush=True)
warnings.filterwarnings("ignore", ".*use of fork")
if os.fork() == 0:
    print(machine.ask("In a child.").tool_results[0].text)
    sys.exit()
os.wait()
print(machine.ask("Two.").tool_results[0].text)
"""


@on(*KINDS)
async def test_one_server_outlasts_event_loops_and_forks_and_exit_is_clean(peer):
    (peer.folder / "stubborn").touch()
    arguments = [str(peer.port)] if peer.transport == "http" else peer.command
    command = [sys.executable, "-W", "error", "-c", PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    first, forked, second = done.stdout.split()
    assert first == second == peer.noted("start")[0]
    assert forked == peer.noted("start")[-1]
    assert peer.transport == "http" or (forked != first and peer.running() == [])


async def test_a_child_process_gets_only_the_keys_that_it_is_given(peer, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "s3cret")
    [text] = await texts(peer.client(env={"GIVEN": "yes"}), call("env"))
    assert json.loads(text)["GIVEN"] == "yes"
    assert "PATH" in json.loads(text)
    assert "s3cret" not in text


async def test_a_command_that_does_not_exist_is_named_without_its_arguments(tmp_path):
    missing = tmp_path / "no-such-server"
    for server in (MCPServer.stdio(missing, "--key", "s3cret"), MCPServer.stdio(f"{missing} --key s3cret")):
        assert "'no-such-server': No such file or directory" in await failure(server)


async def test_a_server_that_exits_at_once_fails_the_turn_and_is_tried_again(peer):
    server = peer.client()
    (peer.folder / "broken").touch()
    assert "mcp_stdio.py': it exited" in await failure(server)
    (peer.folder / "broken").unlink()
    assert await texts(server, call("a_b")) == ["a_b"]


async def test_a_server_that_never_answers_fails_the_turn_and_is_stopped(peer, monkeypatch):
    monkeypatch.setattr(link, "START_SECONDS", 0.5)
    (peer.folder / "silent").touch()
    assert "did not answer in 0.5 seconds" in await failure(peer.client())
    assert peer.running() == []


async def test_a_servers_complaint_is_shown_without_secrets(peer):
    (peer.folder / "blab").write_text("s3cret-key")
    assert (await failure(peer.client(env={"KEY": "s3cret-key"}))).endswith("key ***.")


@on("http-modern")
async def test_an_http_failure_names_its_cause_and_no_secret(peer):
    assert "HTTP 401" in await failure(peer.client(token="s3cret"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        message = await failure(MCPServer.http(f"http://me:s3cret@{address}/s3cret/mcp?key=s3cret"))
    assert f"'http://{address}'" in message
    assert "ConnectError" in message


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: MCPServer.http("s3cret/mcp"), "URL"),
        (lambda: MCPServer.http("http://127.0.0.1/mcp", headers={"Key": "s3cret\nx"}), "'Key'"),
        (lambda: MCPServer.stdio("x", env={"KEY": None}), "'KEY'"),
        (lambda: MCPServer.stdio("x", needs_approval="delete"), "list of tool names"),
        (lambda: MCPServer.stdio("x", needs_approval=lambda arguments: True), "list of tool names"),
        (lambda: MCPServer.stdio("x", need_approval=True), "no option 'need_approval'"),
        (lambda: MCPServer.stdio("x", prefix="a."), "prefix"),
        (lambda: MCPServer.stdio("x", timeout=0), "timeout"),
        (lambda: MCPServer.stdio("x", instructions="Be brief."), "True or False"),
    ],
)
def test_bad_settings_are_refused_at_once(make, named):
    with pytest.raises(ConfigurationError, match=named) as caught:
        make()
    assert "s3cret" not in str(caught.value)
