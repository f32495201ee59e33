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

from agent_fsm import Agent, AgentError, ChatAgentStateMachine, Status, ToolCall, TurnCancelledError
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
async def test_every_page_is_offered_with_the_servers_schema_and_listed_once(peer):
    machine = machine_for(peer.client(), call("echo", text="é", self=1, **{"not-a-name": None}), call("pid"))
    reply = await machine.process_message("Go.")
    assert json.loads(reply.tool_results[0].text) == {"text": "é", "self": 1, "not-a-name": None}
    offered = machine.agent.model.requests[0].tools
    assert len(offered) == 14
    assert (offered[0].name, offered[0].description) == ("echo", "Does echo.")
    assert offered[0].json_schema["properties"] == {"text": {"type": "string", "maxLength": 99}}
    assert offered[1].json_schema == {"type": "object", "properties": {}}
    assert len(peer.noted("list")) == 1


@on(*KINDS)
async def test_tools_are_listed_again_when_the_server_says_that_they_changed(peer):
    server = peer.client()
    await results(server, call("grow"))
    async with asyncio.timeout(30):  # Over HTTP the news comes on a stream of its own, and may trail the result.
        while peer.transport == "http" and len(await server.list_tools()) == 14:
            await asyncio.sleep(0.01)
    assert await texts(server, call("grown")) == ["grown"]
    assert len(peer.noted("list")) == 2


async def test_a_list_that_never_ends_fails_the_turn(peer):
    (peer.folder / "endless").touch()
    assert "past 1000 pages" in await failure(peer.client())
    assert peer.running() == []


async def test_malformed_arguments_never_reach_the_server(peer):
    deep = '{"a":' + "[" * 195 + "]" * 195 + "}"
    bad = ['{"text": ', "[1]", '"text"', "null", '{"n": NaN}', '{"n": [1e999]}', '{"text": "\\ud800"}', deep]
    refused = await results(peer.client(), [ToolCall("echo", arguments) for arguments in bad])
    assert [result.is_error and result.text[:32] for result in refused] == ["Not run: the arguments are not v"] * 8
    assert peer.noted("call") == []


async def test_names_are_made_safe_and_stay_distinct_whatever_else_is_listed(peer):
    server = peer.client(prefix="t_", only=lambda name: name[0] in "ax")
    names = [tool.name for tool in await server.list_tools()]
    assert names[:2] == ["t_a_b_" + names[0][-8:], "t_a_b"]
    assert [len(name) for name in names[2:]] == [64, 64]
    assert await texts(server, [call(name) for name in names]) == ["a.b", "a_b", "x" * 70 + "1", "x" * 70 + "2"]
    assert [tool.name for tool in await peer.client(prefix="t_", only=["a.b"]).list_tools()] == names[:1]


async def test_a_tool_that_is_filtered_out_cannot_be_called(peer):
    assert await texts(peer.client(only=["echo"]), call("die")) == ["There is no tool 'die' here. Tools: echo."]


async def test_named_tools_wait_for_approval(peer):
    server = peer.client(prefix="t_", needs_approval=["echo"])
    machine = machine_for(server, call("t_a_b"), call("t_echo", text="hi"))
    paused = await machine.process_message("Go.")
    assert (paused.status, peer.noted("call")) == (Status.PAUSED, ["a_b"])
    assert paused.pending_approvals[0].arguments == {"text": "hi"}
    assert (await machine.approve(paused.pending_approvals[0].id)).text == "Done."
    assert peer.noted("call") == ["a_b", "echo"]


async def test_a_misspelt_name_fails_every_turn(peer):
    server = peer.client(needs_approval=["ecko"])
    assert "needs_approval names ['ecko']" in await failure(server)
    assert "'echo'" in await failure(server)


async def test_only_the_application_can_say_that_a_tool_is_idempotent(peer):
    tools = await peer.client(needs_approval=True, idempotent=["pid"]).list_tools()
    assert [tool.name for tool in tools if tool.idempotent] == ["pid"]
    assert {(tool.needs_approval, tool.timeout) for tool in tools} == {(True, 120)}


@on("stdio-legacy", "http-modern")
async def test_every_kind_of_result_becomes_text(peer):
    def text(words):
        return {"type": "text", "text": words}

    def resource(**fields):
        return {"type": "resource", "resource": {"uri": "file:///a", **fields}}

    media = [{"type": kind, "data": "AAAA", "mimeType": f"{kind}/x"} for kind in ("image", "audio")]
    link = {"type": "resource_link", "name": "a", "uri": "file:///a"}
    cases = [
        ([text("Error is a word."), text("Two.")], None, False, "Error is a word.\nTwo."),
        ([text("No\nway.")], None, True, "No\nway."),
        ([], None, True, "The tool failed, and gave no reason."),
        ([], None, False, ""),
        ([], {"result": 1}, False, '{"result":1}'),
        ([text("1")], {"result": 1}, False, "1"),
        ([text("A file.")], {"content": "A file."}, False, "A file."),
        ([text("a"), text("b")], {"result": ["a", "b"]}, False, "a\nb"),
        ([text('{"n": 1}')], {"n": 1}, False, '{"n": 1}'),
        ([text("Found one.")], {"n": 1}, False, 'Found one.\n{"n":1}'),
        (media, None, False, "[Not shown: image/x content]\n[Not shown: audio/x content]"),
        (media[:1], {"result": 1}, False, '[Not shown: image/x content]\n{"result":1}'),
        ([link, resource(text="Hi.")], None, False, "[Link to a: file:///a]\n[Resource file:///a]\nHi."),
        ([resource(blob="AAAA")], None, False, "[Not shown: binary content of file:///a]"),
    ]
    calls = [call("reply", content=blocks, structuredContent=data, isError=error) for blocks, data, error, _ in cases]
    *got, refused = await results(peer.client(), [*calls, call("refuse")])
    assert [(result.is_error, result.text) for result in got] == [case[2:] for case in cases]
    assert (refused.is_error, refused.text) == (True, "No such city.")


@on("stdio-modern", "http-legacy")
async def test_a_large_result_arrives_and_is_clipped(peer):
    [result] = await results(peer.client(), call("big"))
    assert not result.is_error
    assert 90_000 < len(result.text) < 110_000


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
    ],
)
def test_bad_settings_are_refused_at_once(make, named):
    with pytest.raises(ConfigurationError, match=named) as caught:
        make()
    assert "s3cret" not in str(caught.value)
