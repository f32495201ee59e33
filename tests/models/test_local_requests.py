"""What LocalModel makes of tool_choice, images, history and schemas, and how many threads it takes."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agent_fsm import AssistantMessage, ModelSettings, OpenAIChat, UserMessage
from agent_fsm.errors import ModelError
from agent_fsm.models.base import Request, Schema
from agent_fsm.models.local import LocalModel
from agent_fsm.models.local.guided import complete_guided
from agent_fsm.models.local.server import thread_counts
from agent_fsm.models.local.weights import SMALL_MODEL
from agent_fsm.testing import ScriptedModel
from benchmarks.local_model import ADD
from tests.models.test_local import AFTER_A_CALL, WEATHER, Deltas, ask
from tests.wire_server import WireServer, answer

IMAGES = ("data:image/png;base64,AA==",)


@pytest.fixture
def native(monkeypatch):
    """A scripted server in place of llama.cpp with a template that knows tools."""

    async def shared_server(*_):
        chat = OpenAIChat("m", base_url=server.url)
        chat.endpoint.direct = True
        return SimpleNamespace(knows_tools=True, chat=chat)

    monkeypatch.setattr("agent_fsm.models.local.model.shared_server", shared_server)
    with WireServer(answer("Hi")) as server:
        yield server


async def test_a_named_tool_is_offered_alone_and_required(native):
    await ask(LocalModel(), "Hi", tools=[WEATHER, ADD], settings=ModelSettings(tool_choice="add"))
    body = native.requests[0].json
    assert (body["tool_choice"], [tool["function"]["name"] for tool in body["tools"]]) == ("required", ["add"])


async def test_a_users_image_is_refused_and_any_other_leaves_a_note(native):
    look = UserMessage("Look", IMAGES)
    with pytest.raises(ModelError, match="reads only text"):
        await ask(LocalModel(), [look])
    await ask(LocalModel(), [look, *AFTER_A_CALL[:2], replace(AFTER_A_CALL[2], images=IMAGES)])
    body = json.dumps(native.requests[0].json)
    assert body.count("[Not shown") == 2 and "base64" not in body


@pytest.mark.parametrize(
    ("said", "choice", "called"),
    [
        ("What's the weather in Oslo?", "none", [[]]),
        ("What's the weather in Oslo?", "add", [["add"]]),
        ("Good morning!", "required", [["add"], ["get_weather"]]),
    ],
)
async def test_the_grammar_holds_the_small_model_to_the_choice(small_model, said, choice, called):
    settings = ModelSettings(temperature=0, tool_choice=choice)
    message = await ask(LocalModel(SMALL_MODEL), said, tools=[WEATHER, ADD], settings=settings)
    assert [call.name for call in message.tool_calls] in called


async def test_nullable_schemas_are_enforced(small_model):
    properties = {
        "n": {"anyOf": [{"type": "null"}, {"type": "integer", "minimum": 0, "maximum": 9}]},
        "flag": {"type": ["boolean", "null"]},
        "kind": {"const": "a"},
        "never": False,
    }
    schema = {"type": "object", "properties": properties, "required": ["n", "flag", "kind"]}
    shape = Schema("pick", "Pick a number.", schema | {"additionalProperties": False})
    model, forced = LocalModel(SMALL_MODEL), ModelSettings(temperature=0, tool_choice="pick")
    [call] = (await ask(model, "Pick 3.", tools=[shape], settings=forced)).tool_calls
    for text in (call.arguments, (await ask(model, "Pick 3.", output=shape)).text):
        value = json.loads(text)
        assert value["n"] in (None, *range(10)) and value["flag"] in (None, True, False) and value["kind"] == "a"


async def choice_for(messages, tool=WEATHER):
    """The request in which a model that knows no tools chooses one."""
    model = ScriptedModel(["none", "Hello."])
    await complete_guided(model, Request("", messages, [tool]), Deltas())
    return model.requests[0]


@pytest.mark.parametrize(
    ("answered", "seen"),
    [
        (
            "Oslo is lovely.\nShall I check? Just say.",
            "You asked: Shall I check?\nMy reply: Yes",
        ),
        ("Oslo is lovely.", "Yes"),
    ],
)
async def test_the_choice_sees_the_question_that_a_message_replies_to(answered, seen):
    request = await choice_for([UserMessage("I am in Oslo."), AssistantMessage(answered), UserMessage("Yes")])
    assert request.messages[-1].text == seen


async def test_a_request_from_before_a_call_is_no_example_of_calling_nothing():
    too_early = [UserMessage("Book me a flight."), AssistantMessage("I can't yet.")]
    request = await choice_for([*too_early, *AFTER_A_CALL, AssistantMessage("Cloudy."), too_early[0]])
    assert [message.text for message in request.messages[-5:]] == [
        "Book me a flight.\n\nWhat's the weather in Oslo?",
        'get_weather({"city": "Oslo"})',
        "Result: 14 degrees and cloudy",
        "none",
        "Book me a flight.",
    ]


async def test_the_choice_sees_a_states_prompt_apart_from_the_result_before_it():
    request = await choice_for([*AFTER_A_CALL, UserMessage("Now check Rome.")])
    texts = [message.text for message in request.messages[-3:]]
    assert texts == ["Result: 14 degrees and cloudy", "none", "Now check Rome."]


@pytest.mark.parametrize(
    ("schema", "is_closed"),
    [({"properties": {}}, True), ({"properties": {}, "additionalProperties": True}, False), ({}, False)],
)
async def test_a_call_has_only_the_arguments_that_its_tool_names(schema, is_closed):
    request = await choice_for([UserMessage("Yes")], Schema("confirm", "", {"type": "object", **schema}))
    assert ('"additionalProperties": false' in request.settings.extra_body["grammar"]) == is_closed


def test_a_small_machine_reads_prompts_on_every_cpu():
    assert list(map(thread_counts, (1, 2, 4, 6, 16, 64))) == [(1, 1), (2, 1), (4, 2), (4, 3), (8, 8), (16, 16)]
