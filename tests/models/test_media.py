"""Images and PDFs in requests, in both formats."""

import asyncio
import gc
import tracemalloc

import pytest

from agent_fsm import AssistantMessage, OpenAIChat, OpenAIResponses, ToolCall, ToolResult, UserMessage
from agent_fsm.core.attachments import Attachment
from agent_fsm.errors import ModelError
from agent_fsm.models.base import Request
from tests.models.asking import BOTH_FORMATS, ask, hi
from tests.wire_server import WireServer, plain

ONE, TWO = "data:image/png;base64,AA==", "https://example.invalid/two.png"
PDF = Attachment.of(b"%PDF", "application/pdf", "report")
PDF_FIELDS = {"filename": "report.pdf", "file_data": "data:application/pdf;base64,JVBERg=="}
STEP = [
    UserMessage("Look"),
    AssistantMessage(tool_calls=tuple(ToolCall("find", id=name) for name in "abc")),
    ToolResult("a", "find", "", images=(ONE,)),
    ToolResult("b", "find", "Both", images=(TWO,), files=(PDF,)),
    ToolResult("c", "find", "Text"),
]


async def histories(kind, messages, *replies, times=1):
    with WireServer(*replies, hi) as server:
        model = kind("m", base_url=server.url)
        for _ in range(times):
            await ask(model, Request("", messages))
    return [request.json.get("messages") or request.json["input"] for request in server.requests]


@pytest.mark.parametrize(
    ("kind", "part"),
    [(OpenAIChat, {"type": "file", "file": PDF_FIELDS}), (OpenAIResponses, {"type": "input_file", **PDF_FIELDS})],
)
async def test_a_users_pdf_is_sent_with_no_blank_text(kind, part):
    assert await histories(kind, [UserMessage(" ", files=(PDF,))]) == [[{"role": "user", "content": [part]}]]


async def test_in_chat_a_steps_media_follows_all_its_results():
    [history] = await histories(OpenAIChat, [*STEP, AssistantMessage("Seen"), UserMessage("More")])
    assert " ".join(item["role"] for item in history) == "user assistant tool tool tool user assistant user"
    assert [item["content"] for item in history[2:5]] == [
        "[Attached after the results: image 1]",
        "Both\n[Attached after the results: image 2, file 1 (report)]",
        "Text",
    ]
    assert history[5]["content"][1:] == [
        {"type": "image_url", "image_url": {"url": ONE}},
        {"type": "image_url", "image_url": {"url": TWO}},
        {"type": "file", "file": PDF_FIELDS},
    ]


async def test_a_server_that_refuses_a_user_after_a_tool_gets_an_assistant_between():
    refusal = plain(400, {"message": "Unexpected role 'user' after role 'tool'"})
    _, second, third = await histories(OpenAIChat, [*STEP, UserMessage("More")], refusal, times=2)
    assert [item["role"] for item in second[4:]] == ["tool", "assistant", "user", "assistant", "user"]
    assert third == second


async def test_in_responses_a_result_holds_its_own_media():
    [history] = await histories(OpenAIResponses, STEP)
    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in (ONE, TWO))
    assert [item["output"] for item in history[4:]] == [
        [first],
        [{"type": "input_text", "text": "Both"}, second, {"type": "input_file", **PDF_FIELDS}],
        "Text",
    ]


async def test_a_responses_server_that_takes_only_text_results_gets_the_media_after_them():
    refusal = plain(400, {"error": {"message": "Invalid type for 'input'.", "code": "invalid_union"}})
    _, second, third = await histories(OpenAIResponses, STEP, refusal, times=2)
    assert [type(item["output"]) for item in second[4:7]] == [str] * 3
    assert [part["type"] for part in second[7]["content"]] == ["input_text", *["input_image"] * 2, "input_file"]
    assert third == second


@BOTH_FORMATS
async def test_a_refused_image_is_an_error_after_one_request(kind):
    with WireServer(plain(400, {"error": "No image input"})) as server, pytest.raises(ModelError) as refused:
        await ask(kind("m", base_url=server.url), Request("", [*STEP, UserMessage("More")]))
    assert (type(refused.value), refused.value.status, len(server.requests)) == (ModelError, 400, 1)


@BOTH_FORMATS
async def test_no_bytes_are_kept_after_a_request(kind):
    def forgetful(request):
        request.json = None
        return hi(request)

    size = 4_000_000
    messages = [UserMessage("Look", ("data:image/png;base64," + "A" * size,))]
    with WireServer(forgetful) as server:
        model = kind("m", base_url=server.url)
        await ask(model)
        gc.disable()  # A few large objects never set the collector off.
        tracemalloc.start()
        try:
            for _ in range(3):
                await ask(model, Request("", messages))
            await asyncio.sleep(0)
            assert tracemalloc.get_traced_memory()[0] < size / 2
        finally:
            tracemalloc.stop()
            gc.enable()
