"""What LocalModel makes of tool_choice, images and nullable schemas."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agent_fsm import ModelSettings, OpenAIChat, UserMessage
from agent_fsm.errors import ModelError
from agent_fsm.models.base import Schema
from agent_fsm.models.local import LocalModel
from agent_fsm.models.local.weights import SMALL_MODEL
from benchmarks.local_model import ADD
from tests.models.test_local import AFTER_A_CALL, WEATHER, ask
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
