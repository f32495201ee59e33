"""A model that reasons in silence is waited for, up to a bound. A dead connection is not."""

import asyncio
import itertools
import socket
import time
from dataclasses import replace

import pytest

from agent_fsm import Agent, AnthropicMessages, ChatAgentStateMachine, ModelSettings, OpenAIChat, OpenAIResponses
from agent_fsm.errors import ModelError, TransientModelError
from agent_fsm.models import deadline, sdk
from tests.models.asking import HELLO, ask, served
from tests.models.test_claude import THOUGHT, USE
from tests.models.test_responses import HI, ending, event, sent
from tests.wire_server import DONE, HANG, Reply, WireServer, answer, chunk, claude, plain, stream

IDLE, SILENCE = 0.3, 0.5
BEAT = [": wait\n\n", 0.05]
REASONING = event("output_item.added", item={"type": "reasoning"})


def interrupted(reply, place, *parts):
    return stream(*reply.parts[:place], *parts, *reply.parts[place:])


async def test_a_model_that_is_seen_to_be_at_work_is_waited_for():
    cases = [
        (OpenAIResponses, stream(REASONING, SILENCE, HI, ending())),
        (OpenAIResponses, stream(event("output_item.added", item={"type": "web_search_call"}), SILENCE, HI, ending())),
        (OpenAIChat, stream(chunk(reasoning="Hm"), SILENCE, chunk("Hi"), DONE)),
        (OpenAIChat, stream(*BEAT * 10, chunk("Hi"), DONE)),
        (AnthropicMessages, interrupted(claude(THOUGHT, "Hi"), 2, SILENCE)),
        (AnthropicMessages, interrupted(claude("Hi", USE), 6, *[{"type": "ping"}, 0.05] * 10)),
    ]
    outcomes = await asyncio.gather(*(served(reply, kind=kind, idle_timeout=IDLE) for kind, reply in cases))
    assert [outcome.message.text for outcome in outcomes] == ["Hi"] * len(cases)


async def test_chat_may_send_nothing_at_all_if_the_model_is_known_to_reason():
    def late(request):
        time.sleep(SILENCE)
        return answer("Hi")

    counts = {"prompt_tokens": 1, "completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 8}}
    with WireServer(stream(chunk("Hi"), {"usage": counts}, DONE), late) as server:
        seen, told = (OpenAIChat("m", base_url=server.url, idle_timeout=IDLE) for _ in range(2))
        await ask(seen)
        await asyncio.gather(ask(seen), ask(told, replace(HELLO, settings=ModelSettings(reasoning_effort="high"))))
    assert len(server.requests) == 3


async def test_any_other_silence_is_transient_after_one_idle_timeout():
    cases = [
        (OpenAIResponses, stream(REASONING, *BEAT * 6, HANG), "keep-alives stopped for 0.3 s"),
        (OpenAIResponses, stream(REASONING, HI, HANG), "answer for 0.3 s"),
        (OpenAIChat, stream(chunk(reasoning="Hm"), chunk("Half"), HANG), "answer for 0.3 s"),
        (AnthropicMessages, interrupted(claude("Half"), 3, HANG), "answer for 0.3 s"),
        (AnthropicMessages, interrupted(claude("Half"), 1, HANG), "answer for 0.3 s"),
    ]
    outcomes = await asyncio.gather(*(served(reply, kind=kind, idle_timeout=IDLE) for kind, reply, _ in cases))
    for error, (_, _, words) in zip(outcomes, cases, strict=True):
        assert type(error) is TransientModelError and words in str(error)


async def test_endless_reasoning_is_billed_once_and_its_connection_is_probed(monkeypatch):
    def probe(response):
        real(response)
        connection = response.stream._stream._aiohttp_response.connection.transport.get_extra_info("socket")
        probed.append(connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))

    real, probed = sdk.probe, []
    monkeypatch.setattr(sdk, "probe", probe)
    monkeypatch.setattr(deadline, "PATIENCE", 2)
    with WireServer(Reply(itertools.chain([REASONING], itertools.cycle(BEAT)))) as server:
        machine = ChatAgentStateMachine(Agent(OpenAIResponses("m", base_url=server.url, idle_timeout=IDLE)))
        with pytest.raises(ModelError, match=r"in silence for 0\.6 s"):
            await machine.process_message("Hi")
    assert len(server.requests) == 1 and probed and all(probed)


async def test_a_summary_is_asked_for_unless_it_is_refused():
    assert (await sent(HELLO))["reasoning"] == {"summary": "auto"}
    unverified = plain(
        400, {"error": {"message": "Your organization must be verified to generate reasoning summaries"}}
    )
    request = replace(HELLO, settings=ModelSettings(reasoning_effort="low"))
    assert (await sent(request, unverified))["reasoning"] == {"effort": "low"}
    assert "reasoning" not in await sent(HELLO, plain(400, {"error": "Unsupported parameter: 'reasoning.summary'"}))
