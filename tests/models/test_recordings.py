"""Streams recorded from real providers, and cases modelled on bug reports. They are kept outside the repository."""

import json

import pytest

from agent_fsm import OpenAIChat, OpenAIResponses, Usage
from agent_fsm.errors import TransientModelError, TruncatedError
from tests.models.asking import SHARED, served
from tests.wire_server import plain, stream

pytestmark = pytest.mark.skipif(not SHARED.exists(), reason="the recordings are not here")

# The kind of error if any, the tools called, and the usage.
EXPECTED = {
    "chat/deepseek-reasoning": (None, [], Usage(6, 212, 0, 198)),
    "chat/groq-error-in-stream": (TransientModelError, [], Usage()),
    "chat/groq-tool-call": (None, ["get_something_by_name"], Usage(304, 49, None, 23)),
    "chat/openai-answer": (None, [], Usage(78, 9, 0, 0)),
    "chat/openai-tool-call": (None, ["get_capital"], Usage(53, 15, 0, 0)),
    "chat/openrouter-error-in-stream": (TruncatedError, [], Usage(43, 10, 0, 11, reported_cost=0)),
    "chat/openrouter-reasoning": (None, [], Usage(43, 36, 0, 13, reported_cost=0.000669)),
    "responses/deepseek-tool-call": (None, ["get_temperature"], Usage(366, 59, 256, 14)),
    "responses/openai-answer-after-commentary": (None, [], Usage(147, 16, 0, 0, 0)),
    "responses/openai-answer": (None, [], Usage(278, 9, 0, 0)),
    "responses/openai-commentary-then-tool-call": (None, ["get_capital"], Usage(63, 69, 0, 26, 0)),
    "responses/openai-reasoning-then-tool-call": (None, ["final_result"], Usage(53, 469, 0, 448)),
    "responses/openai-tool-call": (None, ["get_capital"], Usage(255, 16, 0, 0)),
}


def plainly_read(body):
    """Text, reasoning and arguments by the most naive reading, which is right for these well-behaved streams."""
    events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
    deltas = [choice["delta"] for event in events for choice in event.get("choices", ())]
    items = events[-1].get("response", {}).get("output", [])
    parts = [part for item in items for part in item.get("content", ())]
    return (
        "".join([d.get("content") or "" for d in deltas] + [p["text"] for p in parts if p["type"] == "output_text"]),
        "".join(d.get("reasoning_content") or d.get("reasoning") or "" for d in deltas)
        + "".join(part["text"] for part in parts if part["type"] == "reasoning_text"),
        "".join(call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
        + "".join(item.get("arguments", "") for item in items),
    )


@pytest.mark.parametrize("name", EXPECTED)
async def test_a_recording_is_read_rightly(name):
    body = (SHARED / "recordings" / f"{name}.sse").read_bytes()
    outcome = await served(stream(body), kind=OpenAIChat if name.startswith("chat") else OpenAIResponses)
    error, tools, usage = EXPECTED[name]
    assert outcome.usage == usage
    if error:
        assert type(outcome) is error
    else:
        message = outcome.message
        assert outcome.model.encode() in body and outcome.id.encode() in body
        arguments = "".join(call.arguments for call in message.tool_calls)
        assert (message.text, message.reasoning, arguments) == plainly_read(body)
        assert [call.name for call in message.tool_calls] == tools


async def test_think_tags_and_mistrals_cache_are_read():
    folder = SHARED / "recordings/misread"
    completion = await served(stream((folder / "groq-think-tags.sse").read_bytes()))
    assert completion.message.reasoning.startswith("\nOkay") and "think>" not in completion.message.text
    assert (completion.usage, completion.model) == (Usage(21, 988), "deepseek-r1-distill-llama-70b")
    completion = await served(plain(200, (folder / "mistral-cached-tokens.json").read_bytes()))
    assert (completion.usage, completion.model) == (Usage(64, 6, 32), "mistral-medium-latest")


async def test_the_wire_cases_report_their_usage():
    cases = [json.loads(path.read_bytes()) for path in (SHARED / "yardstick/wire-cases").glob("*.json")]
    cases = [case for case in cases if "usage" in case["expect"]]
    assert cases
    for case in cases:
        replies = [stream(*reply["sse"]) if "sse" in reply else plain(200, reply["json"]) for reply in case["replies"]]
        total = sum([(await served(reply)).usage for reply in replies], Usage())
        assert [total.input_tokens, total.output_tokens] == case["expect"]["usage"]
