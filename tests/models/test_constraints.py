"""tool_choice and strict output schemas, in both formats."""

from dataclasses import replace

import pytest

from agent_fsm import ModelSettings, OpenAIChat, OpenAIResponses
from agent_fsm.errors import ConfigurationError, ModelError
from agent_fsm.models.base import Schema
from tests.models.asking import BOTH_FORMATS, HELLO, ask, hi
from tests.wire_server import WireServer, plain


def choosing(choice, **changes):
    return replace(HELLO, settings=ModelSettings(tool_choice=choice), **changes)


def shaped(strict):
    return replace(HELLO, tools=(), output=Schema("Out", "", {"type": "object"}, strict))


def output_format(body):
    return body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format")


async def bodies(kind, requests, *replies):
    with WireServer(*replies, hi) as server:
        model = kind("m", base_url=server.url)
        for request in requests:
            await ask(model, request)
    return [request.json for request in server.requests]


@pytest.mark.parametrize(
    ("kind", "named"), [(OpenAIChat, {"function": {"name": "now"}}), (OpenAIResponses, {"name": "now"})]
)
async def test_tool_choice_is_sent_only_with_tools(kind, named):
    choices = ["auto", "none", "required", "now"]
    sent = await bodies(kind, [*map(choosing, choices), *(choosing(choice, tools=()) for choice in choices)])
    assert [body["tool_choice"] for body in sent[:4]] == [*choices[:3], {"type": "function", **named}]
    assert not any("tool_choice" in body for body in sent[4:])


@pytest.mark.parametrize("choice", ["", "two words", True, {"type": "function"}, print])
def test_a_choice_that_can_name_no_tool_is_refused(choice):
    with pytest.raises(ConfigurationError, match="tool_choice"):
        ModelSettings(tool_choice=choice)


async def test_a_choice_of_a_tool_that_is_not_offered_is_refused():
    with pytest.raises(ConfigurationError, match=r"'nwo'.*'now'"):
        await bodies(OpenAIChat, [choosing("nwo")])


@BOTH_FORMATS
async def test_a_server_that_takes_no_name_is_offered_that_tool_alone(kind):
    refusal = plain(400, {"error": "Invalid tool_choice type: 'object'"})
    _, second, third = await bodies(kind, [choosing("now")] * 2, refusal)
    assert [tool.get("function", tool)["name"] for tool in second["tools"]] == ["now"]
    assert second["tool_choice"] == "required" and third == second
    with pytest.raises(ModelError, match="tool_choice"):
        await bodies(kind, [choosing("now")], refusal, refusal)


@BOTH_FORMATS
async def test_an_output_schema_is_strict_if_it_says_so(kind):
    sent = await bodies(kind, [shaped(True), shaped(False)])
    assert [output_format(body).get("strict", False) for body in sent] == [True, False]


@BOTH_FORMATS
@pytest.mark.parametrize("words", ["Unknown field: strict", "Invalid schema for response_format 'Out'"])
async def test_refused_strictness_is_dropped_and_remembered_and_the_schema_stays(kind, words):
    sent = await bodies(kind, [shaped(True)] * 2, plain(400, {"error": words}))
    assert [output_format(body).get("strict", False) for body in sent] == [True, False, False]


@BOTH_FORMATS
async def test_the_schema_goes_too_if_that_is_not_enough(kind):
    sent = await bodies(kind, [shaped(True)] * 2, *[plain(400, {"error": "response_format is not supported"})] * 2)
    assert [bool(output_format(body)) for body in sent] == [True, True, False, False]
