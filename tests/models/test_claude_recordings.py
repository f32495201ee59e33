"""Replies recorded from Anthropic's API, read by us and by its official SDK. They are kept outside the repository."""

import json
from dataclasses import replace

import anthropic
import pytest

from agent_fsm import AnthropicMessages, ToolResult, UserMessage
from agent_fsm.errors import ModelError
from tests.models.asking import HELLO, SHARED, ask
from tests.models.strict_claude import check
from tests.models.test_claude import CITED, FOUND, REDACTED, SEARCH, SEARCHING, THOUGHT, USE
from tests.wire_server import WireServer, claude, plain, stream

FILES = sorted(path for path in SHARED.glob("recordings/messages/*") if ".request." not in path.name)
REPLIES = {
    path.stem: stream(path.read_bytes()) if path.suffix == ".sse" else plain(200, path.read_bytes())
    for path in FILES
    if not path.name.startswith("status-")
} | {"scripted": claude(THOUGHT, REDACTED, SEARCH, FOUND, CITED, USE, cache_read_input_tokens=7)}


@pytest.fixture(scope="module")
def official():
    """A function from a reply to what the SDK makes of it."""
    with WireServer() as server:
        http = anthropic.DefaultHttpxClient(trust_env=False)
        with anthropic.Anthropic(base_url=f"http://{server.address}", api_key="k", http_client=http) as client:

            def read(reply):
                server.replies = [reply]
                request = {"model": "m", "max_tokens": 1, "messages": []}
                if "json" in reply.headers["content-type"]:
                    return client.messages.create(**request).to_dict(exclude_none=True)
                with client.messages.stream(**request) as events:
                    return events.get_final_message().to_dict(exclude_none=True)

            yield read


@pytest.mark.parametrize("name", REPLIES)
async def test_a_reply_is_read_and_sent_back_as_the_sdk_has_it(name, official):
    expected = official(REPLIES[name])
    blocks, usage = expected["content"], expected["usage"]
    is_paused = expected["stop_reason"] == "pause_turn"
    ending = [FOUND | {"tool_use_id": blocks[-1]["id"]}, {"type": "text", "text": "End"}] if is_paused else []
    blocks = blocks + ending
    with WireServer(REPLIES[name], claude(*ending or ["Hi"])) as server:
        model, request = AnthropicMessages("m", base_url=server.url), replace(HELLO, settings=SEARCHING)
        completion = await ask(model, request)
        message = completion.message
        calls = tuple(replace(call, id=f"ours{n}") for n, call in enumerate(message.tool_calls))
        following = [ToolResult(call.id, call.name, "Found") for call in calls] or [UserMessage("More")]
        await ask(model, replace(request, messages=[*request.messages, replace(message, tool_calls=calls), *following]))

    for ours, kind in ((message.text, "text"), (message.reasoning, "thinking")):
        assert ours.replace("\n", "") == "".join(block.get(kind, "") for block in blocks).replace("\n", "")
    uses = [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    assert [(call.server_id, call.name, json.loads(call.arguments)) for call in calls] == uses
    cited = {(note["url"], block["text"]) for block in blocks for note in block.get("citations", ())}
    assert {(each.url, message.text[each.start : each.end]) for each in message.citations} == cited

    read, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    ours = completion.usage
    assert ours.input_tokens == usage["input_tokens"] + (read or 0) + (written or 0) + 10 * is_paused
    assert ours.output_tokens == usage["output_tokens"] + 5 * is_paused
    assert (ours.cached_tokens, ours.cache_write_tokens) == (read, written)
    assert ours.web_searches == usage.get("server_tool_use", {}).get("web_search_requests")
    assert ours.reasoning_tokens == usage.get("output_tokens_details", {}).get("thinking_tokens")
    assert is_paused or (completion.model, completion.id) == (expected["model"], expected["id"])

    replayed = [check(each.json) for each in server.requests][-1]["messages"][1]["content"]
    assert essence(replayed) == essence(blocks)


def essence(blocks):
    """Blocks but for what the API does not need back: blank text, nulls and who made a call."""
    blocks = json.loads(json.dumps(blocks), object_hook=lambda o: {k: v for k, v in o.items() if v is not None})
    kept = [block for block in blocks if block.get("text", "x").strip()]
    return [{k: v.strip() if k == "text" else v for k, v in block.items() if k != "caller"} for block in kept]


@pytest.mark.parametrize("path", [path for path in FILES if path.name.startswith("status-")], ids=lambda p: p.stem)
async def test_a_recorded_error_is_final_and_quoted(path):
    body, status = json.loads(path.read_bytes()), int(path.name.split("-")[1])
    settings = replace(HELLO.settings, reasoning_effort="xhigh")
    with WireServer(plain(status, body)) as server, pytest.raises(ModelError) as refused:
        await ask(AnthropicMessages("claude-opus-4-6", base_url=server.url), replace(HELLO, settings=settings))
    assert (type(refused.value), refused.value.status, len(server.requests)) == (ModelError, status, 1)
    assert body["error"]["message"] in str(refused.value)
