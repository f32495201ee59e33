"""A provider's own tools, and the sources that it cites, in all three formats."""

from dataclasses import replace

import pytest

from agent_fsm import (
    Agent,
    AgentHost,
    AnthropicMessages,
    ChatAgentStateMachine,
    Citation,
    ModelSettings,
    OpenAIChat,
    OpenAIResponses,
    SQLiteStore,
)
from tests.models.asking import served
from tests.models.test_claude import CITED, FOUND, PAGE, SEARCH, USE
from tests.models.test_responses import OUTPUT, THOUGHT, done, ending, event, replayed, said
from tests.wire_server import DONE, WireServer, chunk, claude, stream

TEXT = "Well.\n\nSo it is blue"
WEB = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"type": "search", "query": "q"}}
NOTE = {"type": "url_citation", "start_index": 3, "end_index": 13, **PAGE}
ANNOTATED = {"type": "message", "content": [{"type": "output_text", "text": "So it is blue", "annotations": [NOTE]}]}
IN_CHAT = {"type": "url_citation", "url_citation": {"start_index": 10, "end_index": 20, **PAGE}}
REPLIES = [
    (AnthropicMessages, claude("Well.", SEARCH, FOUND, "So ", CITED)),
    (OpenAIResponses, stream(ending(output=[said("Well."), WEB, ANNOTATED]))),
    (
        OpenAIResponses,
        stream(
            done(said("Well.")),
            event("output_text.delta", delta="So it is blue"),
            event("output_text.annotation.added", annotation=NOTE),
            ending(),
        ),
    ),
    (OpenAIChat, stream(chunk(TEXT, finish="stop"), *[chunk(annotations=[IN_CHAT])] * 2, DONE)),
]


@pytest.mark.parametrize(("kind", "said"), REPLIES)
async def test_citations_reach_the_reply_and_survive_a_restart(kind, said, tmp_path):
    settings = ModelSettings(tool_choice="auto", extra_body={"tools": [{"type": "search"}]})
    with WireServer(said) as server:
        agent = Agent(kind("m", base_url=server.url), settings=settings)
        for _ in range(2):
            async with AgentHost(agent, store=SQLiteStore(tmp_path / "db")) as host:
                reply = await (await host.open("c")).process_message("Colour?", message_id="1")
            (citation,) = reply.citations
            assert (citation.url, citation.title, reply.text) == (PAGE["url"], "A", TEXT)
            assert reply.text[citation.start : citation.end] == "it is blue"
    (request,) = server.requests
    assert request.json["tools"] == [{"type": "search"}] and request.json["tool_choice"]


async def test_a_citation_of_text_that_is_not_in_the_reply_has_no_place():
    def find(q: str) -> str:
        return "Found"

    with WireServer(claude(CITED, USE), claude("it is blue")) as server:
        agent = Agent(AnthropicMessages("m", base_url=server.url), tools=[find])
        reply = await ChatAgentStateMachine(agent).process_message("Colour?")
    assert reply.citations == (Citation(PAGE["url"], "A", "Blue."),)
    assert replace(reply, messages=(replace(reply.messages[1], withheld=True),)).citations == ()


@pytest.mark.parametrize("place", [(0, 0), (-1, 2), (1, 99), ("1", None)])
async def test_a_place_that_is_not_in_the_text_is_dropped(place):
    note = NOTE | dict(zip(("start_index", "end_index"), place, strict=True))
    completion = await served(stream(chunk("Blue", annotations=[note, {}, 7]), DONE))
    assert completion.message.citations == (Citation(PAGE["url"], "A"),)


async def test_the_responses_api_gets_its_searches_back_and_they_are_counted():
    opened = WEB | {"action": {"type": "open_page"}}
    assert (await replayed([THOUGHT, WEB, opened, *OUTPUT]))[:4] == [THOUGHT, WEB, opened, THOUGHT]
    completion = await served(stream(done(WEB), ending(output=[WEB, opened, said("Hi")])), kind=OpenAIResponses)
    assert completion.usage.web_searches == 1
