"""Histories as applications keep them."""

import base64
import gzip
import json
from dataclasses import asdict

import pytest
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseReasoningItem

from agent_fsm import Agent, AssistantMessage, Attachment, ChatAgentStateMachine, ToolCall, ToolResult, UserMessage
from agent_fsm.core.transcript import history_fault
from agent_fsm.errors import InputError
from agent_fsm.runtime.history import build_history
from agent_fsm.testing import ScriptedModel
from tests.models.asking import SHARED
from tests.support import texts

AIRLINE = SHARED / "recordings/tau-airline/conversations.jsonl.gz"
PNG = b"\x89PNG\r\n\x1a\n"
PNG_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def imported(*history):
    messages = build_history(history).messages
    assert history_fault(messages) is None
    return messages


def says(content, role="user", **fields):
    return {"role": role, "content": content, **fields}


def asks(*ids, names="fgh", arguments="{}"):
    calls = [{"id": id, "function": {"name": names[n], "arguments": arguments}} for n, id in enumerate(ids)]
    return says(None, "assistant", tool_calls=calls)


def gives(id, content, **fields):
    return says(content, "tool", tool_call_id=id, **fields)


async def test_a_machine_goes_on_from_a_history_and_from_another_machines():
    model = ScriptedModel(["Yes."])
    history = [says("Be brief.", "system"), says("2+2?"), asks("1"), gives("1", "4"), AssistantMessage("Four.")]
    machine = ChatAgentStateMachine(Agent(model), history=history)
    await machine.process_message("Sure?")
    assert texts(model.requests[0].messages) == ["[System message]\nBe brief.", "2+2?", "", "4", "Four.", "Sure?"]
    assert machine.history[3].name == "f"
    assert ChatAgentStateMachine(machine.agent, history=machine.history).history == machine.history


@pytest.mark.skipif(not AIRLINE.exists(), reason="the recordings are not here")
def test_recorded_conversations_arrive_whole():
    for line in gzip.decompress(AIRLINE.read_bytes()).splitlines():
        history = json.loads(line)["messages"]
        for given, message in zip(history, imported(*history), strict=True):
            assert message.text.removeprefix("[System message]\n") == (given["content"] or "")
            calls = [{"name": call.name, "arguments": call.arguments} for call in getattr(message, "tool_calls", ())]
            assert calls == [call["function"] for call in given.get("tool_calls") or ()]


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        (says("Be brief.", "developer"), "[Developer message]\nBe brief."),
        (says("Hi \udc80", name="Ada"), "[User message from Ada]\nHi \\udc80"),
        (says(None, "assistant", refusal="No."), "No."),
        (says([{"type": "refusal", "refusal": "No."}], "assistant"), "No."),
        (says(None, "assistant", audio={"id": "a", "transcript": "Hi."}), "Hi.\n[The audio was left out.]"),
        (says(["Hear", {"type": "input_audio", "input_audio": {}}]), "Hear\n[The audio was left out.]"),
        (says([{"type": "file", "file": {"file_id": "f1"}}]), "[A file that is kept elsewhere was left out: f1]"),
        (says([{"type": "image_url", "image_url": PNG_URL}], "assistant"), "[An image or a file was left out.]"),
        (
            says("So.", "assistant", annotations=[{"type": "url_citation", "url_citation": {"url": "u"}}]),
            "So.\n[Source: u]",
        ),
        ({"type": "web_search_call"}, '[Built-in tool: {"type": "web_search_call"}]'),
    ],
)
def test_what_has_no_field_of_ours_is_said_in_the_text(entry, text):
    assert texts(imported(entry)) == [text]


@pytest.mark.parametrize(
    ("history", "results"),
    [
        ([asks("a", "b"), gives("b", "2"), gives("a", "1")], ["f1", "g2"]),
        ([asks("a"), says("Wait.", "system"), gives("a", 1)], ["f1"]),
        ([asks("a", "a"), gives("a", "1"), gives("a", "2"), asks("a"), gives("a", "3")], ["f1", "g2", "f3"]),
        ([asks(None, ""), gives(None, "2", name="g"), gives("", "1")], ["f1", "g2"]),
        ([asks("a"), says("Again."), asks("a"), gives("a", "1")], ["fOutcome unknown", "f1"]),
        ([asks("a", "b"), gives("b", [{"n": None}])], ["fOutcome unknown", 'g[{"n": null}]']),
        ([says(None, "assistant", function_call={"name": "f"}), says("1", "function", name="f")], ["f1"]),
    ],
)
def test_each_call_gets_its_own_result(history, results):
    found = [message for message in imported(*history) if message.role == "tool"]
    assert [result.name + result.text[:15] for result in found] == results
    assert len({result.call_id for result in found}) == len(found)


def test_the_sdks_objects_their_dumps_and_arguments_as_an_object():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    sdk = ChatCompletionMessage(role="assistant", tool_calls=[call])
    for entry in sdk, sdk.model_dump(), says("", "assistant", tool_calls=sdk.tool_calls), asks("a", arguments={"x": 1}):
        message, result = imported(entry, gives("a", "1"))
        assert (message.tool_calls[0].arguments, result.text) == ('{"x": 1}', "1")


def test_responses_items_of_one_step_become_one_message():
    part = {"type": "output_text", "text": "Looking.", "annotations": []}
    items = [
        ResponseReasoningItem(type="reasoning", id="r", summary=[{"type": "summary_text", "text": "Hm."}]),
        ResponseOutputMessage(type="message", id="m", role="assistant", status="completed", content=[part]),
        ResponseFunctionToolCall(type="function_call", call_id="a", name="f", arguments="{}"),
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "ls"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "2"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": PNG_URL}]},
    ]
    step, first, second = imported(*items)
    assert (step.reasoning, step.text, step.tool_calls[1].arguments) == ("Hm.", "Looking.", '{"input": "ls"}')
    assert (first.files[0].data, second.text) == (PNG, "2")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hm.", "reasoning": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]},
    ],
)
def test_reasoning_stays_reasoning(fields):
    assert imported(says("So.", "assistant") | fields) == (AssistantMessage("So.", reasoning="Hm."),)


def test_images_and_files_become_attachments():
    parts = [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "input_image", "image_url": "https://example.com/cat.png"},
        {"type": "file", "file": {"filename": "a.txt", "file_data": "SGk="}},
    ]
    message, ours = imported(says(parts), UserMessage("", (PNG_URL,)))
    assert [(file.name, file.data) for file in message.files] == [("", PNG), ("a.txt", b"Hi")]
    assert (message.images, ours.images, ours.files[0].data) == (("https://example.com/cat.png",), (), PNG)


async def test_our_own_messages_keep_every_field_and_their_attachments_are_copies():
    fresh, stored = Attachment.of(PNG, "image/png"), Attachment.of(PNG, "image/png", "a.png")
    stored.keep_in(fresh.read)
    call = ToolCall("f", "{}", "abcdefghi", "call_1", {"a": 1})
    history = [
        UserMessage("Hi.", files=(fresh,), withheld=True),
        AssistantMessage("So.", (call,), "Hm.", True, "origin", {"b": 2}, withheld=True),
        ToolResult(call.id, "f", "1", True, files=(stored,), withheld=True),
    ]
    messages = imported(*history)
    assert list(map(asdict, messages)) == list(map(asdict, history))
    for copy, source in (messages[0].files[0], fresh), (messages[2].files[0], stored):
        assert copy is not source and await copy.read() == PNG


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("Hi.", "it is a str"),
        ({"content": "Hi."}, "'role' is missing"),
        (says("Hi.", "robot"), "the role is 'robot'"),
        ({"role": "user", "parts": ["Hi."]}, "'parts' field is not read"),
        (says([{"type": "video"}]), "'video' is not supported"),
        ({"type": "item_reference", "id": "a"}, "'item_reference' is not supported"),
        (says([{"type": "image_url", "image_url": {"url": __file__}}]), "not an http, https or data URL"),
        (says([{"type": "input_file", "filename": "a.zip", "file_data": "UEsDBAAA"}]), "'a.zip' is not a PDF"),
        (gives("a", "1"), "no call before it"),
        (UserMessage("x", (None,)), "can't be stored"),
        (UserMessage("x", files=(Attachment("image/png", "00", 1),)), "did not come with it"),
    ],
)
def test_a_refusal_gives_the_index_and_the_cause(entry, cause):
    with pytest.raises(InputError, match=f"Message 1 of the history .*{cause}"):
        imported(says("Hi."), entry)


def test_one_message_is_not_a_history():
    with pytest.raises(InputError, match="a list of messages, not dict"):
        build_history(says("Hi."))
