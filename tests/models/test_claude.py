"""Anthropic's Messages API, against scripted servers. Each request is checked as the API would check it."""

import json
from dataclasses import replace

import pytest
from pydantic import BaseModel, Field

from agent_fsm import (
    Agent,
    AnthropicMessages,
    AssistantMessage,
    ChatAgentStateMachine,
    Limits,
    ModelSettings,
    OpenAIChat,
    Price,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    errors,
)
from agent_fsm.models.base import Request, Schema
from agent_fsm.models.claude import MAX_PAUSES
from agent_fsm.models.providers import resolve_model
from agent_fsm.testing import FakeClock, replay
from tests.models.asking import HELLO, TOOLS, ask, served
from tests.models.strict_claude import check, unmarked
from tests.models.test_media import STEP
from tests.models.test_providers import AMBIENT
from tests.support import until
from tests.wire_server import DONE, HANG, WireServer, answer, claude, plain, stream

THOUGHT = {"type": "thinking", "thinking": "Look it up.", "signature": "signed"}
REDACTED = {"type": "redacted_thinking", "data": "opaque"}
USE = {"type": "tool_use", "id": "toolu_1", "name": "find", "input": {"q": "é"}}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
PAGE = {"url": "https://example.invalid/a", "title": "A"}
FOUND = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", "encrypted_content": "e", **PAGE}],
}
NOTE = {"type": "web_search_result_location", "cited_text": "Blue.", "encrypted_index": "i", **PAGE}
CITED = {"type": "text", "text": "it is blue", "citations": [NOTE]}
SEARCHING = ModelSettings(extra_body={"tools": [{"type": "web_search_20250305", "name": "web_search"}]})
OLD, NEW = "claude-sonnet-4-5", "claude-opus-5"


@pytest.fixture
def server():
    with WireServer(claude("Hi")) as server:
        yield server


def refusal(words):
    return plain(400, {"type": "error", "error": {"type": "invalid_request_error", "message": words}})


def text(words):
    return {"type": "text", "text": words}


async def sent(server, request, name=NEW):
    await ask(AnthropicMessages(name, base_url=server.url), request)
    return check(server.requests[-1].json)


async def step(server, *blocks):
    """A reply of the server's, as it is after a trip through a store, and the results of its calls."""
    server.replies = [claude(*blocks)]
    message = (await ask(AnthropicMessages(NEW, base_url=server.url))).message
    server.replies = [claude("Hi")]
    calls = tuple(replace(call, id=f"ours{len(server.requests)}") for call in message.tool_calls)
    message = replace(message, tool_calls=calls, echo=json.loads(json.dumps(message.echo)))
    return [message, *(ToolResult(call.id, call.name, "Found") for call in calls)]


def kinds(body):
    return [[block["type"] for block in turn["content"]] for turn in body["messages"]]


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
async def test_it_follows_its_own_variables_and_none_of_openais(server, monkeypatch, path):
    ours = {"ANTHROPIC_BASE_URL": f"http://{server.address}{path}", "ANTHROPIC_API_KEY": "theirs"}
    for name, value in (AMBIENT | ours).items():
        monkeypatch.setenv(name, value)
    await ask(resolve_model("anthropic:m"))
    await ask(AnthropicMessages("m", base_url=server.url, betas=["a-1", "b"]))
    ambient, explicit = server.requests
    assert (ambient.path, ambient.headers["x-api-key"]) == ("/v1/messages", "theirs")
    assert (explicit.headers["anthropic-version"], explicit.headers["anthropic-beta"]) == ("2023-06-01", "a-1,b")
    assert "x-api-key" not in explicit.headers and "authorization" not in ambient.headers
    assert "secret" not in str([ambient.headers, explicit.headers])


def test_a_missing_key_is_named():
    with pytest.raises(errors.AuthenticationError, match="no API key"):
        (endpoint := resolve_model("anthropic:m").endpoint).make_client()
    assert "ANTHROPIC_API_KEY" in endpoint.key_advice()


async def test_a_redirect_does_not_take_the_key_elsewhere(server):
    error = await served(plain(307, "", {"location": server.url}), kind=AnthropicMessages, api_key="secret-key")
    assert (error.status, server.requests) == (307, [])


async def test_the_plainest_request_and_its_reply(server):
    server.replies = [claude("Hi", cache_read_input_tokens=100, cache_creation_input_tokens=20)]
    completion = await ask(AnthropicMessages("m", base_url=server.url), Request(" ", [UserMessage("Hello")]))
    assert (completion.usage, completion.message.echo) == (Usage(130, 5, 100, None, 20), None)
    assert (completion.model, completion.id) == ("claude-dated", "msg_1")
    history = [{"role": "user", "content": [text("Hello")]}]
    assert unmarked(server.requests[0].json) == {"model": "m", "stream": True, "max_tokens": 32000, "messages": history}


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (claude("Half", USE, stop="max_tokens"), errors.TruncatedError),
        (claude("Half", stop="model_context_window_exceeded"), errors.ContextOverflowError),
        (claude("Half", stop="refusal"), errors.RefusalError),
        (stream(*claude("Half", USE).parts[:-2]), errors.TransientModelError),
        (stream(*claude("Half").parts[:-3], DONE), errors.TransientModelError),
        (stream(*claude("Half").parts[:-3], {"type": "message_stop"}), errors.TransientModelError),
        (
            stream(*claude("Half").parts[:-3], 'event: error\ndata: {"error": {"type": "overloaded_error"}}\n\n'),
            errors.TransientModelError,
        ),
    ],
)
async def test_an_unfinished_answer_is_a_typed_error(reply, kind):
    error = await served(reply, kind=AnthropicMessages)
    assert (type(error), error.partial_text, error.usage.input_tokens) == (kind, "Half", 10)


async def test_blocks_go_back_in_their_order_and_are_stored_once(server):
    blocks = [THOUGHT, REDACTED, text("First."), SEARCH, FOUND, THOUGHT, text("So "), CITED, USE]
    history = await step(server, "\n\n", *blocks)
    assert (history[0].text, history[0].reasoning) == ("\n\nFirst.\n\nSo it is blue", "Look it up.\n\nLook it up.")
    assert not any(words in json.dumps(history[0].echo) for words in ("First", "Look it"))
    body = await sent(server, Request("", [*HELLO.messages, *history], TOOLS, settings=SEARCHING))
    assert body["messages"][1]["content"] == blocks
    assert body["messages"][2]["content"][0]["tool_use_id"] == "toolu_1"


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"text": "Public"}, [THOUGHT, text("Public"), USE]),
        ({"reasoning": ""}, [text("Secret"), USE]),
        ({"text": "", "echo": None}, [USE]),
    ],
)
async def test_an_edited_message_is_replayed_as_edited(server, edit, expected):
    message, result = await step(server, THOUGHT, "Secret", USE)
    body = await sent(server, replace(HELLO, messages=[replace(message, **edit), result]))
    assert body["messages"][1]["content"] == expected


@pytest.mark.parametrize("tools", [TOOLS, []])
async def test_any_history_makes_a_valid_request(server, tools):
    old = server.url + "/chat/completions"
    calls = (ToolCall("a.b", '{"q', "one:1", "theirs"), ToolCall("find", id="two"))
    history = [
        AssistantMessage("Welcome"),
        UserMessage(""),
        AssistantMessage(interrupted=True),
        UserMessage("Again"),
        AssistantMessage(" ", calls, "Hm", origin=old, echo={"reasoning_content": True}),
        ToolResult("one:1", "a.b", "No such tool", is_error=True),
        ToolResult("two", "find", ""),
        UserMessage("Stop"),
        AssistantMessage("One"),
        AssistantMessage("Two"),
    ]
    body = await sent(server, Request("Be brief.", history, tools))
    assert kinds(body)[2:6] == [["text"] * 2, ["tool_use"] * 2, ["tool_result", "tool_result", "text"], ["text"] * 2]
    assert [block.get("is_error") for block in body["messages"][4]["content"][:2]] == [True, None]
    assert body.get("tool_choice") == (None if tools else {"type": "none"})


async def test_images_and_pdfs_stay_in_their_results(server):
    first, second, _ = (await sent(server, Request("", STEP, TOOLS)))["messages"][2]["content"]
    assert first["content"][0]["source"] == {"type": "base64", "media_type": "image/png", "data": "AA=="}
    _, image, document = second["content"]
    assert (image["source"]["type"], document["source"]["data"], document["title"]) == ("url", "JVBERg==", "report")


@pytest.mark.parametrize(
    ("choice", "expected"),
    [("none", {"type": "none"}), ("required", {"type": "any"}), ("now", {"type": "tool", "name": "now"})],
)
async def test_tool_choice_and_a_budget_never_clash(server, choice, expected):
    body = await sent(server, replace(HELLO, settings=ModelSettings(reasoning_effort="low", tool_choice=choice)), OLD)
    assert (body["tool_choice"], "thinking" in body) == (expected, choice == "none")


async def test_a_tool_with_branches_at_its_top_has_them_in_its_description(server):
    body = await sent(server, replace(HELLO, tools=[Schema("t", "", {"anyOf": [{"required": ["a"]}]})]))
    assert body["tools"][0]["input_schema"] == {"type": "object"} and "anyOf" in body["tools"][0]["description"]


async def test_effort_is_a_budget_on_older_models(server):
    request = replace(HELLO, settings=ModelSettings(max_output_tokens=4000, reasoning_effort="high"))
    for name in (OLD, "claude-3-7-sonnet-latest", "claude-opus-4-20250514", "claude-haiku-4-5-20251001"):
        body = await sent(server, request, name)
        assert (body["thinking"], "output_config" in body) == ({"type": "enabled", "budget_tokens": 3000}, False)
    for name in (NEW, "claude-sonnet-4-6", "claude-haiku-5-5"):
        body = await sent(server, request, name)
        assert (body["thinking"]["type"], body["output_config"]) == ("adaptive", {"effort": "high"})
    with pytest.raises(errors.ConfigurationError, match="max_output_tokens above 1024"):
        await sent(server, replace(HELLO, settings=ModelSettings(None, 500, "low")), OLD)


async def test_a_model_that_refuses_our_defaults_is_asked_its_own_way_from_then_on(server):
    def small(request):
        if request.json["thinking"]["type"] == "adaptive":
            return refusal("adaptive thinking is not supported on this model")
        limit = request.json["max_tokens"]
        return refusal(f"max_tokens: {limit} > 4096, which is the maximum") if limit > 4096 else claude("Hi")

    server.replies = [small]
    model = AnthropicMessages("alias", base_url=server.url)
    for _ in range(2):
        await ask(model, replace(HELLO, settings=ModelSettings(reasoning_effort="max")))
    assert [request.json["max_tokens"] for request in server.requests] == [32000, 32000, 8192, 4096, 4096]


async def test_a_budget_is_not_begun_in_the_middle_of_a_tool_loop(server):
    thoughtful, thoughtless = await step(server, THOUGHT, USE), await step(server, USE | {"id": "toolu_2"})
    for history, is_on in [
        (thoughtful + thoughtless, True),
        (thoughtless, False),
        ([*thoughtless, AssistantMessage("Done"), UserMessage("More")], True),
    ]:
        request = Request("", [*HELLO.messages, *history], TOOLS, settings=ModelSettings(reasoning_effort="low"))
        assert ("thinking" in await sent(server, request, OLD)) == is_on


async def test_thinking_that_is_bound_to_another_history_is_left_out_after_one_refusal(server):
    prefixes = {}

    def binding(request):
        body = unmarked(check(request.json))
        for place, turn in enumerate(body["messages"]):
            signature = turn["content"][0].get("signature")
            if signature and prefixes[signature] != (body["system"], body["messages"][:place]):
                return refusal(
                    "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
                )
        signature = str(len(prefixes))
        prefixes[signature] = (body["system"], body["messages"])
        return claude(THOUGHT | {"signature": signature}, "Hi")

    server.replies = [binding]
    model, history, kept = AnthropicMessages(NEW, base_url=server.url), [], []
    for instructions, start in [("A", 0), ("A", 0), ("B", 0), ("B", 0), ("A", 0), ("A", 0), ("A", 2), ("A", 2)]:
        history.append(UserMessage(f"Message {len(history)}"))
        history.append((await ask(model, Request(instructions, history[start:]))).message)
        kept.append("".join(turn["content"][0].get("signature", "") for turn in server.requests[-1].json["messages"]))
    assert (kept, len(server.requests)) == (["", "0", "", "2", "01", "014", "", "6"], 9)


async def test_a_refused_signature_is_dropped_for_that_request(server):
    history = await step(server, THOUGHT, USE)
    bad = refusal("messages.1.content.0: Invalid `signature` in `thinking` block")
    server.replies = [lambda request: bad if "signed" in str(request.json) else claude("Hi")]
    assert kinds(await sent(server, replace(HELLO, messages=history)))[1] == ["tool_use"]


async def test_a_search_that_waits_for_our_tool_is_sent_only_while_it_can_be_paired(server):
    begun, finished = await step(server, SEARCH, USE), await step(server, FOUND, "Blue")
    more = [UserMessage("More")]
    for history, settings, halves in [
        (begun, SEARCHING, 1),
        (begun, ModelSettings(), 0),
        (begun + more, SEARCHING, 0),
        (begun + finished + more, SEARCHING, 2),
        (finished + more, SEARCHING, 0),
    ]:
        body = await sent(server, Request("", [*HELLO.messages, *history], TOOLS, settings=settings))
        assert json.dumps(body).count("srvtoolu_1") == halves


async def test_a_paused_turn_is_carried_on_as_one_reply(server):
    second = SEARCH | {"id": "srvtoolu_2"}
    blocks = [THOUGHT, SEARCH, FOUND, text("More."), second, FOUND | {"tool_use_id": "srvtoolu_2"}, CITED]
    server.replies = [
        claude(*blocks[:2], stop="pause_turn"),
        claude(*blocks[2:5], stop="pause_turn"),
        claude(*blocks[5:]),
    ]
    model, request = AnthropicMessages(NEW, base_url=server.url), replace(HELLO, settings=SEARCHING)
    completion = await ask(model, request)
    message, (citation,) = completion.message, completion.message.citations
    assert (message.text, completion.usage) == ("More.\n\nit is blue", Usage(30, 15))
    assert message.text[citation.start : citation.end] == "it is blue"
    await ask(model, replace(request, messages=[*request.messages, message, UserMessage("Thanks")]))
    replayed = [check(each.json)["messages"][1]["content"] for each in server.requests[1:]]
    assert replayed == [blocks[:2], blocks[:5], blocks]


async def test_pauses_are_bounded_and_a_failure_counts_them_all():
    paused = claude("Wait.", SEARCH, stop="pause_turn")
    error = await served(paused, kind=AnthropicMessages)
    assert (type(error), error.usage.input_tokens) == (errors.TruncatedError, 10 * (MAX_PAUSES + 1))
    error = await served(paused, plain(529, "Overloaded"), kind=AnthropicMessages)
    assert (type(error), error.usage, error.partial_text) == (errors.TransientModelError, Usage(10, 5), "Wait.")


@pytest.mark.parametrize("limits", [Limits(cost=25), Limits(tokens=25)])
async def test_a_limit_is_checked_at_each_pause(server, limits):
    server.replies = [claude("Wait.", SEARCH, stop="pause_turn")]
    agent = Agent(AnthropicMessages(NEW, base_url=server.url), limits=limits, prices={NEW: Price(1e6, 1e6)})
    machine = ChatAgentStateMachine(agent)
    with pytest.raises(errors.LimitError):
        await machine.process_message("Go")
    assert (len(server.requests), machine.usage.total_tokens, machine.usage.cost) == (2, 30, 30)
    assert (await replay(agent, machine)).divergence is None


async def test_a_cancel_keeps_what_the_paused_requests_used(server):
    server.replies = [*[claude(SEARCH, stop="pause_turn")] * 2, stream(HANG)]
    machine = ChatAgentStateMachine(Agent(AnthropicMessages(NEW, base_url=server.url)))
    await machine.submit("Go")
    await until(lambda: len(server.requests) == 3)
    await machine.cancel()
    assert machine.usage == Usage(20, 10) and machine.usage.cost > 0


async def test_an_overload_at_the_start_of_a_stream_is_waited_out(server):
    overloaded = stream(claude("ok").parts[0], {"type": "error", "error": {"type": "overloaded_error"}})
    server.replies = [*[overloaded] * 6, claude("ok")]
    machine = ChatAgentStateMachine(Agent(AnthropicMessages(NEW, base_url=server.url)), clock=FakeClock())
    assert (await machine.process_message("Go")).text == "ok"


async def test_an_output_type_is_sent_without_the_bounds_that_the_api_refuses(server):
    class Range(BaseModel):
        minimum: list[int] = Field(max_length=2)

    server.replies = [claude('{"minimum": [1, 2, 3]}'), claude('{"minimum": [1]}')]
    reply = await ChatAgentStateMachine(
        Agent(AnthropicMessages(NEW, base_url=server.url), output_type=Range)
    ).process_message("Go")
    schema = check(server.requests[0].json)["output_config"]["format"]["schema"]
    assert reply.output == Range(minimum=[1])
    assert schema["properties"]["minimum"].keys() - {"title"} == {"type", "items"}


def flat(body):
    """Each block of a request, in the order of the cache."""
    turns = [turn["content"] for turn in body["messages"]]
    blocks = [block for turn in turns for block in (turn if isinstance(turn, list) else [text(turn)])]
    return [*body.get("tools", ()), *body.get("system", ()), *blocks]


def marks(body):
    return [place for place, block in enumerate(flat(body)) if "cache_control" in block]


async def test_each_request_is_marked_where_the_last_one_ended(server):
    def find(q: str) -> str:
        return "Found"

    steps = [claude(*(USE | {"id": f"toolu_{n}_{m}"} for m in range(12))) for n in range(3)]
    server.replies = [*steps, claude("Done")]
    machine = ChatAgentStateMachine(Agent(AnthropicMessages(NEW, base_url=server.url), instructions="Go", tools=[find]))
    for _ in range(2):
        await machine.process_message("Hello")
    bodies = [check(request.json) for request in server.requests]
    assert [marks(body) for body in bodies] == [[1, 2], [1, 2, 26], [1, 2, 26, 50], [1, 2, 50, 74], [1, 2, 74, 76]]
    assert all(unmarked(flat(body)) == unmarked(flat(bodies[-1]))[: len(flat(body))] for body in bodies)


@pytest.mark.parametrize("own", [None, {"type": "ephemeral", "ttl": "1h"}])
async def test_cache_control_in_the_settings_replaces_our_marks(server, own):
    body = await sent(server, replace(HELLO, settings=ModelSettings(extra_body={"cache_control": own})))
    assert (marks(body), body.get("cache_control", "absent")) == ([], own or "absent")


async def test_claude_behind_a_gateway_is_marked_too():
    history = [UserMessage("Hi"), AssistantMessage("On it", (ToolCall("find", id="a"),)), ToolResult("a", "find", "X")]
    request = Request("Be brief.", history)
    with WireServer(answer("Hi")) as server:
        model = OpenAIChat("anthropic/claude-sonnet-4.5", base_url=server.url)
        await ask(model, request)
        await ask(model, replace(request, settings=ModelSettings(extra_body={"cache_control": None})))
        await ask(OpenAIChat("openai/gpt-5", base_url=server.url), request)
    assert [marks(request.json) for request in server.requests] == [[0, 1, 3], [], []]
