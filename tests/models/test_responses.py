import json
from dataclasses import replace

import pytest

from agent_fsm import ModelSettings, OpenAIResponses, ToolResult, Usage, UserMessage, errors
from agent_fsm.models.base import Request
from tests.models.asking import HELLO, ask, served
from tests.wire_server import DONE, WireServer, plain, stream


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def said(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


def done(item):
    return event("output_item.done", item=item)


def ending(kind="completed", **fields):
    return event(kind, response={"usage": {"input_tokens": 3, "output_tokens": 4}, **fields})


HI = event("output_text.delta", delta="Hi")
THOUGHT = {"type": "reasoning", "id": "rs", "encrypted_content": "e", "summary": [{"text": "Hm"}, {"text": "Ah"}]}
CALL = {"type": "function_call", "id": "fc", "call_id": "theirs", "name": "find", "arguments": '{"q":1}'}
OUTPUT = [THOUGHT, said("Hi", id="msg", phase="commentary"), CALL]
OPENED = [
    event("output_item.added", item=CALL | {"arguments": ""}),
    event("function_call_arguments.delta", delta='{"q":1}'),
]
SUMMARY = [event("reasoning_summary_text.delta", delta="H"), event("reasoning_summary_text.done", text="Hm")]
WAYS = {
    "deltas and items": stream(
        *SUMMARY, event("reasoning_summary_text.delta", delta="Ah"), HI, *map(done, OUTPUT), ending(output=OUTPUT)
    ),
    "items alone": stream(*map(done, OUTPUT), ending()),
    "deltas alone": stream(done(THOUGHT), HI, *OPENED, ending()),
    "deltas and the ending": stream(HI, *OPENED, ending(output=OUTPUT)),
    "one document": plain(200, ending(output=OUTPUT, status="completed", error=None)["response"]),
}


@pytest.mark.parametrize("reply", WAYS.values(), ids=WAYS)
async def test_each_item_is_read_once_however_it_arrives(reply):
    completion = await served(reply, kind=OpenAIResponses)
    message = completion.message
    assert (message.text, message.reasoning, completion.usage) == ("Hi", "Hm\n\nAh", Usage(3, 4))
    assert [(call.name, call.arguments, call.server_id) for call in message.tool_calls] == [
        ("find", '{"q":1}', "theirs")
    ]
    assert "Hm" not in json.dumps(message.echo)


@pytest.mark.parametrize(
    ("parts", "kind"),
    [
        ([done(CALL)], errors.TransientModelError),
        ([DONE], errors.TransientModelError),
        ([ending("incomplete", incomplete_details={"reason": "max_output_tokens"})], errors.TruncatedError),
        ([ending("incomplete", incomplete_details={"reason": "content_filter"})], errors.ContentFilterError),
        ([ending("incomplete")], errors.TransientModelError),
        ([ending(status="failed")], errors.TransientModelError),
        ([ending("failed", error={"code": "server_error"})], errors.TransientModelError),
        ([ending("failed", error={"code": "invalid_prompt"})], errors.ModelError),
        ([{"type": "error", "code": "context_length_exceeded"}], errors.ContextOverflowError),
        ([{"type": "error", "error": {"code": "insufficient_quota"}}], errors.QuotaError),
        ([event("refusal.delta", delta="No"), ending()], errors.RefusalError),
        ([done({"type": "message", "content": [{"refusal": "No"}]}), ending()], errors.RefusalError),
    ],
)
async def test_an_unfinished_answer_is_a_typed_error(parts, kind):
    error = await served(stream(HI, *parts), kind=OpenAIResponses)
    assert (type(error), error.partial_text) == (kind, "Hi")


async def replayed(output, *, elsewhere=False):
    with WireServer(stream(ending(output=output))) as server:
        message = (await ask(OpenAIResponses("m", base_url=server.url))).message
        message = replace(message, tool_calls=(replace(message.tool_calls[0], id="ours"),))
        model = OpenAIResponses("m", base_url=server.url + "/other" * elsewhere)
        await ask(model, Request("", [message, ToolResult("ours", "find", "Found")]))
    return server.requests[1].json["input"]


async def test_reasoning_and_phase_go_back_to_their_origin():
    thought, message, call, result = await replayed(OUTPUT)
    assert (thought, call) == (THOUGHT, CALL)
    assert (message["id"], message["phase"], message["content"][0]["text"]) == ("msg", "commentary", "Hi")
    assert result == {"type": "function_call_output", "call_id": "theirs", "output": "Found"}


async def test_another_server_gets_plain_items_and_our_ids():
    assert await replayed(OUTPUT, elsewhere=True) == [
        {"role": "assistant", "content": "Hi"},
        {"type": "function_call", "call_id": "ours", "name": "find", "arguments": '{"q":1}'},
        {"type": "function_call_output", "call_id": "ours", "output": "Found"},
    ]


async def test_items_that_the_server_would_have_to_look_up_are_not_replayed():
    items = await replayed([THOUGHT | {"encrypted_content": None}, *OUTPUT[1:], THOUGHT])
    assert [item["type"] for item in items] == ["message", "function_call", "function_call_output"]
    assert not any("id" in item for item in items)


async def sent(request, *refusals):
    with WireServer(*refusals, stream(HI, ending())) as server:
        await ask(OpenAIResponses("m", base_url=server.url), request)
    assert server.requests[-1].path == "/v1/responses"
    return server.requests[-1].json


async def test_the_request_stores_nothing_and_carries_its_settings():
    settings = ModelSettings(None, 50, "low", {"reasoning": {"summary": "auto"}})
    body = await sent(Request("Be brief.", [UserMessage("See", ("data:,",))], HELLO.tools, settings=settings))
    assert (body["store"], body["instructions"], body["max_output_tokens"]) == (False, "Be brief.", 50)
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert [part["type"] for part in body["input"][0]["content"]] == ["input_text", "input_image"]
    assert body["tools"][0]["strict"] is False and "temperature" not in body


async def test_a_model_that_refuses_encrypted_reasoning_is_asked_without_it():
    assert "include" in await sent(HELLO)
    assert "include" not in await sent(HELLO, plain(400, {"error": {"message": "Unsupported", "param": "include"}}))


@pytest.mark.parametrize("text", ["", "X", "X" * 14, "X" * 30, "Secret\n\nSecond"])
@pytest.mark.parametrize("calls", [0, 1, 2])
async def test_an_edited_message_is_replayed_as_edited(text, calls):
    output = [said("Secret"), said("Second"), THOUGHT, CALL]
    with WireServer(stream(ending(output=output))) as server:
        model = OpenAIResponses("m", base_url=server.url)
        message = (await ask(model)).message
        await ask(model, Request("", [message]))
        call = replace(message.tool_calls[0], name="now", arguments="{}")
        await ask(model, Request("", [replace(message, text=text, tool_calls=(call,) * calls)]))
    items = server.requests[-1].json["input"]
    assert "\n\n".join(item["content"] for item in items if "role" in item) == text
    assert [(item["name"], item["arguments"]) for item in items if "name" in item] == [("now", "{}")] * calls
    assert THOUGHT not in items[-1:] and "Secret" not in json.dumps(message.echo)
