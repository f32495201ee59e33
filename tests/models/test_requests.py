import json
from dataclasses import replace

import pytest

from agent_fsm import AssistantMessage, ModelSettings, OpenAIChat, ToolCall, ToolResult, UserMessage
from agent_fsm.errors import ConfigurationError, ModelError
from agent_fsm.models.base import Request, Schema
from tests.models.asking import HELLO, TOOLS, ask
from tests.wire_server import DONE, WireServer, answer, chunk, plain, stream

OUTPUT = Schema("Page[Item]", "", {"type": "object"})
THOUGHTFUL_CALL = stream(
    chunk(reasoning_content="Look ", reasoning_details=[{"type": "t", "index": 0, "text": "Look ", "signature": ""}]),
    chunk(reasoning_content="it up", reasoning_details=[{"type": "t", "index": 0, "text": "it up"}]),
    chunk(reasoning_details=[{"type": "t", "index": 0, "signature": "s"}, {"type": "e", "data": "1"}]),
    chunk(reasoning_details=[{"type": "e", "data": "2"}]),
    chunk(tool_calls=[{"id": "theirs", "function": {"name": "find"}, "extra_content": {"signature": "g"}}]),
    DONE,
)


async def sent(request):
    with WireServer(answer("Hi")) as server:
        await ask(OpenAIChat("m", base_url=server.url), request)
    return server.requests[0].json


def after(message):
    """The next request, as it is after a trip through a store."""
    call = replace(message.tool_calls[0], id="ours12345")
    message = replace(message, tool_calls=(call,), echo=json.loads(json.dumps(message.echo)))
    return Request("", [UserMessage("Hello"), message, ToolResult(call.id, call.name, "Found")])


async def test_only_what_was_set_is_sent():
    assert await sent(Request("", [UserMessage("Hello")])) == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "messages": [{"role": "user", "content": "Hello"}],
    }


async def test_settings_are_sent():
    settings = ModelSettings(0, 50, "low", {"seed": 1, "tools": [{"type": "search"}]})
    body = await sent(replace(HELLO, instructions="Be \ud800brief.", settings=settings))
    assert [body[name] for name in ("temperature", "max_tokens", "reasoning_effort", "seed")] == [0, 50, "low", 1]
    assert [tool["type"] for tool in body["tools"]] == ["function"] * len(TOOLS) + ["search"]
    assert body["messages"][0] == {"role": "system", "content": "Be \\ud800brief."}


@pytest.mark.parametrize("extra", [{"n": 2}, {"messages": []}, {"seed": object()}])
async def test_extra_fields_that_would_spoil_the_request_are_refused(extra):
    with pytest.raises(ConfigurationError):
        await sent(replace(HELLO, settings=ModelSettings(extra_body=extra)))


async def test_the_response_format_is_sent_only_without_tools():
    assert "response_format" not in await sent(replace(HELLO, output=OUTPUT))
    body = await sent(replace(HELLO, tools=(), output=OUTPUT))
    assert body["response_format"]["json_schema"] == {"name": "Page_Item_", "schema": {"type": "object"}}


async def test_history_is_made_acceptable_to_strict_servers():
    calls = (ToolCall("a.b", '{"q', "one"), ToolCall("find", "[1]", "two"), ToolCall("find", '{"q": NaN}', "three"))
    history = [
        UserMessage("", images=("data:image/png;base64,AA==",)),
        AssistantMessage(interrupted=True),
        UserMessage("Again"),
        AssistantMessage(tool_calls=calls),
        ToolResult("one", "a.b", "No such tool", is_error=True),
        ToolResult("two", "find", ""),
        ToolResult("three", "find", "Found"),
    ]
    image, _, caller, *results = (await sent(Request("", history)))["messages"]
    assert image["content"] == [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
    assert caller["content"] == ""
    assert [tuple(call["function"].values()) for call in caller["tool_calls"]] == [("a_b", "{}"), *[("find", "{}")] * 2]
    assert [result["content"] for result in results] == ["Error: No such tool", "(no output)", "Found"]


async def test_ids_and_echoes_go_back_only_to_their_origin():
    with WireServer(THOUGHTFUL_CALL, answer("Hi")) as origin, WireServer(answer("Hi")) as other:
        request = after((await ask(OpenAIChat("m", base_url=origin.url))).message)
        for server in (origin, other, origin):
            await ask(OpenAIChat("m", base_url=server.url), request)
    call = {"type": "function", "function": {"name": "find", "arguments": "{}"}}
    _, caller, result = origin.requests[1].json["messages"]
    assert caller["reasoning_content"] == "Look it up"
    assert caller["reasoning_details"] == [
        {"type": "t", "index": 0, "text": "Look it up", "signature": "s"},
        {"type": "e", "data": "1"},
        {"type": "e", "data": "2"},
    ]
    assert caller["tool_calls"] == [call | {"id": "theirs", "extra_content": {"signature": "g"}}]
    assert result["tool_call_id"] == "theirs"
    assert origin.requests[2].json == origin.requests[1].json
    assert other.requests[0].json["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [call | {"id": "ours12345"}]},
        {"role": "tool", "tool_call_id": "ours12345", "content": "Found"},
    ]


async def test_an_edited_message_is_replayed_as_edited():
    with WireServer(stream(chunk("Secret"), *THOUGHTFUL_CALL.parts), answer("Hi")) as server:
        model = OpenAIChat("m", base_url=server.url)
        message = (await ask(model)).message
        await ask(model, Request("", [message]))
        edited = replace(message, text="Public", tool_calls=(replace(message.tool_calls[0], name="now"),))
        await ask(model, Request("", [edited]))
    body = json.dumps(server.requests[-1].json)
    assert [word in body for word in ("Public", "now", "Secret", "find")] == [True, True, False, False]


@pytest.mark.parametrize("status", [200, 400, 422, 500])
async def test_refused_fields_are_dropped_and_remembered(status):
    def strict(request):
        for name in ("stream_options", "response_format"):
            if name in request.json:
                return plain(status, {"detail": [{"loc": ["body", name], "msg": "Extra"}]})
        if "max_tokens" in request.json:
            return plain(status, {"error": "Use max_completion_tokens."})
        return answer("Hi")

    request = replace(HELLO, tools=(), output=OUTPUT, settings=ModelSettings(max_output_tokens=9))
    with WireServer(strict) as server:
        model = OpenAIChat("m", base_url=server.url)
        await ask(model, request)
        await ask(model, request)
    assert len(server.requests) == 5
    assert server.requests[-1].json["max_completion_tokens"] == 9


async def test_a_field_that_was_not_the_fault_is_sent_again():
    with WireServer(*[plain(400, "Bad request: stream_options, model")] * 2, answer("Hi")) as server:
        model = OpenAIChat("m", base_url=server.url)
        with pytest.raises(ModelError):
            await ask(model)
        await ask(model)
    assert ["stream_options" in request.json for request in server.requests] == [True, False, True]


async def test_a_request_with_nothing_to_drop_is_not_sent_twice():
    with WireServer(plain(400, {"error": "Bad signature"})) as server, pytest.raises(ModelError):
        await ask(OpenAIChat("m", base_url=server.url))
    assert len(server.requests) == 1


async def test_a_refused_echo_is_dropped_for_that_request_alone():
    with WireServer(THOUGHTFUL_CALL, plain(400, {"error": "Corrupt signature"}), answer("Hi")) as server:
        model = OpenAIChat("m", base_url=server.url)
        request = after((await ask(model)).message)
        await ask(model, request)
        await ask(model, request)
    assert ["signature" in str(request.json) for request in server.requests[1:]] == [True, False, True]


async def test_roles_are_made_to_alternate_for_a_server_that_insists():
    with WireServer(plain(400, {"error": "Roles must alternate"}), answer("Hi")) as server:
        await ask(OpenAIChat("m", base_url=server.url), Request("", [UserMessage("One"), UserMessage("Two")]))
    roles = [[message["role"] for message in request.json["messages"]] for request in server.requests]
    assert roles == [["user", "user"], ["user", "assistant", "user"]]


FOREIGN_STEP = after(AssistantMessage(tool_calls=(ToolCall("find"),), reasoning="Private", origin="elsewhere"))


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("thought_signature", "Function call is missing a thought_signature in functionCall parts."),
        ("reasoning_content", "The `reasoning_content` in the thinking mode must be passed back to the API."),
        ("reasoning_content", "thinking is enabled but reasoning_content is missing in assistant tool call message"),
    ],
)
async def test_a_field_that_another_providers_step_lacks_gets_a_stand_in(field, words):
    with WireServer(lambda request: answer("Hi") if field in str(request.json) else plain(400, words)) as server:
        model = OpenAIChat("m", base_url=server.url)
        await ask(model, FOREIGN_STEP)
        await ask(model, FOREIGN_STEP)
    assert len(server.requests) == 3 and "Private" not in str(server.requests[-1].json)


async def test_plain_reasoning_goes_back_with_its_calls_until_that_is_refused():
    thoughtful = stream(chunk(reasoning="Hm"), chunk(tool_calls=[{"function": {"name": "find"}}]), DONE)
    refusal = plain(400, {"error": "property 'reasoning' is unsupported"})
    with WireServer(thoughtful, answer("Hi"), refusal, answer("Hi")) as server:
        model = OpenAIChat("m", base_url=server.url)
        request = after((await ask(model)).message)
        for _ in range(3):
            await ask(model, request)
    assert [each.json["messages"][1].get("reasoning") for each in server.requests[1:]] == ["Hm", "Hm", None, None]
