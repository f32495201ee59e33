"""What a model sees of an MCP server: its tools, instructions, results and refusals."""

import asyncio
import base64
import json
import time
from types import SimpleNamespace

import pytest

pytest.importorskip("mcp")

from agent_fsm import Status, ToolCall
from agent_fsm.agents.content import File, Image
from agent_fsm.errors import ToolError
from agent_fsm.integrations.mcp import link
from agent_fsm.testing import call
from tests.integrations import test_mcp
from tests.integrations.test_mcp import KINDS, failure, machine_for, on, results, texts

peer, no_proxy = test_mcp.peer, test_mcp.no_proxy
PNG, PDF = b"\x89PNG\r\n\x1a\n" + bytes(99), b"%PDF-1.4\n"
SCREENSHOT = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()}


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
async def test_results_that_have_nothing_to_attach_become_text(peer):
    def text(words):
        return {"type": "text", "text": words}

    def resource(**fields):
        return {"type": "resource", "resource": {"uri": "file:///a", **fields}}

    media = [{"type": kind, "data": "A", "mimeType": f"{kind}/x"} for kind in ("image", "audio")]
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
        ([text("No."), SCREENSHOT], None, True, "No.\n[Not shown: image/png content]"),
        ([resource(blob="AAAA")], None, False, "[Not shown: binary content of file:///a]"),
    ]
    calls = [call("reply", content=blocks, structuredContent=data, isError=error) for blocks, data, error, _ in cases]
    *got, refused = await results(peer.client(), [*calls, call("refuse")])
    assert [(result.is_error, result.text) for result in got] == [case[2:] for case in cases]
    assert (refused.is_error, refused.text) == (True, "No such city.")


async def test_images_and_files_are_returned_in_order_with_the_text_and_structured_content(peer):
    def blob(name, kind, data):
        resource = {"uri": f"file:///{name}", "mimeType": kind, "blob": base64.b64encode(data).decode()}
        return {"type": "resource", "resource": resource}

    blocks = [{"type": "text", "text": "See."}, SCREENSHOT, blob("a.pdf", "application/pdf", PDF)]
    blocks += [blob("b.png", "image/png", PNG), blob("c.csv", "text/csv", b"a,b"), blob("d", "application/zip", b"PK")]
    [tool] = await peer.client(only=["reply"]).list_tools()
    value = await tool.function(content=blocks, structuredContent={"n": 1, "copy": SCREENSHOT["data"]})
    assert [item if isinstance(item, str) else (type(item), item.attachment.data) for item in value] == [
        "See.",
        (Image, PNG),
        *("[Resource file:///a.pdf]", (File, PDF)),
        *("[Resource file:///b.png]", (Image, PNG)),
        *("[Resource file:///c.csv]", (File, b"a,b")),
        "[Not shown: application/zip content of file:///d]",
        '{"n":1,"copy":"[base64 of the content above]"}',
    ]


async def test_a_screenshot_and_the_servers_instructions_reach_the_model(peer):
    machine = machine_for(peer.client(), call("reply", content=[SCREENSHOT]))
    await machine.process_message("Go.")
    request = machine.agent.model.requests[-1]
    assert request.messages[-1].images == (f"data:image/png;base64,{SCREENSHOT['data']}",)
    assert "Call echo first." in request.instructions


@on(*KINDS)
async def test_the_servers_instructions_are_kept_unless_turned_off(peer):
    async with peer.client() as plain, peer.client(instructions=False) as off, peer.client(prefix="t_") as prefixed:
        assert (plain.instructions, off.instructions) == ("Call echo first.", "")
        assert "begin with t_" in prefixed.instructions


async def test_long_instructions_are_cut_with_a_marker(peer):
    (peer.folder / "wordy").touch()
    async with peer.client() as server:
        assert len(server.instructions) < 8100 and "[Truncated" in server.instructions


async def test_a_list_is_fetched_again_when_its_shortest_ttl_has_passed(peer, monkeypatch):
    (peer.folder / "ttl").touch()
    server = peer.client()
    tools = await server.list_tools()
    for later, lists in ((0, 1), (61, 2), (62, 2), (122, 3)):
        monkeypatch.setattr(link, "time", SimpleNamespace(monotonic=lambda later=later: time.monotonic() + later))
        assert await server.list_tools() is tools
        assert len(peer.noted("list")) == lists


async def test_a_ttl_of_zero_lasts_one_step_if_the_server_announces_no_changes(peer):
    (peer.folder / "quiet").touch()
    assert await texts(peer.client(), call("grow"), call("grown")) == ["grow", "grown"]
    assert len(peer.noted("list")) == 3


@on("http-modern")
async def test_each_of_several_calls_is_judged_by_its_own_status(peer):
    server = peer.client()
    await server.list_tools()
    statuses = ["401", "504", "403", "500", "429"]  # The test server answers a call of such a name with that status.
    calls = (link.in_background(server._link.call(status, {})) for status in statuses)
    for status, error in zip(statuses, await asyncio.gather(*calls, return_exceptions=True), strict=True):
        assert isinstance(error, ToolError)
        assert str(error).startswith("Not run: the MCP server refused" if status < "5" else "Outcome unknown")


@on("http-modern", "http-legacy")
async def test_a_rate_limit_is_a_refusal_and_keeps_the_connection(peer):
    server, limited = peer.client(), peer.folder / "limited"
    await server.list_tools()
    limited.touch()
    [text] = await texts(server, call("a_b"))
    assert text.startswith("Not run") and "HTTP 429" in text and "7 seconds" in text
    limited.unlink()
    assert await texts(server, call("a_b")) == peer.noted("call") == ["a_b"]
    assert len(peer.noted("list")) == 1


@on("stdio-modern", "http-legacy")
async def test_a_large_result_arrives_and_is_clipped(peer):
    [result] = await results(peer.client(), call("big"))
    assert not result.is_error
    assert 90_000 < len(result.text) < 110_000
