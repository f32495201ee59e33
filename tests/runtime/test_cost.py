import copy
import dataclasses
import json
import pickle
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from agent_fsm import (
    Agent,
    AgentHost,
    AssistantMessage,
    ChatAgentStateMachine,
    LimitError,
    Limits,
    ModelError,
    OpenAIChat,
    Price,
    RetryPolicy,
    State,
    Summary,
    Transition,
    TurnCancelledError,
    Usage,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.agents.prices import ListPrice, price_of
from agent_fsm.core import price_list
from agent_fsm.core.bills import in_dollars
from agent_fsm.core.conversation import Conversation
from agent_fsm.models.base import Completion
from agent_fsm.models.providers import resolve_model
from agent_fsm.stores import codec
from agent_fsm.testing import FakeClock, ScriptedModel, call
from tests.support import QUICK, Gate, agent_for, assert_sound, journal, machine_for, requests
from tests.wire_server import CUT, WireServer, answer, chunk, plain, stream

noop = tool(lambda: "ok", name="noop")
CENT_A_TOKEN = {"scripted": Price(10_000, 10_000)}
SONNET = {"scripted": "anthropic:claude-sonnet-4-5"}
"""$3 in, $15 out, $0.30 to read the cache and $3.75 to write it. Over 200,000 tokens, $6 in."""


def reply(*counts, calls=(), model=None, **more):
    return Completion(AssistantMessage("ok", tuple(calls)), Usage(*counts, **more), model)


def step(*counts, **more):
    return reply(*counts, calls=[call("noop")], **more)


def cost_at(url, name, usage, answered=None, time=1.79e9):
    """What a call would cost, without making it."""
    price = price_of(OpenAIChat(name, base_url=url), {}, answered)
    return price and usage.with_bill(price.bill(usage, time)).cost


@pytest.mark.parametrize("prices", [SONNET, {"scripted": Price(3, 15, 0.3, 3.75, search=0.01)}])
async def test_cache_reads_and_writes_and_searches_are_priced(prices):
    machine = machine_for(reply(10_000, 1000, 6000, cache_write_tokens=3000, web_searches=2), prices=prices)
    expected = pytest.approx(0.003 + 0.015 + 0.0018 + 0.01125 + 0.02)
    assert (await machine.process_message("go")).usage.cost == expected
    assert machine.usage.cost == expected
    assert (await journal(machine, events.ModelResponded))[0].usage.cost == expected


async def test_the_servers_figure_comes_first_and_adds_up_with_prices():
    machine = machine_for(step(1, 1, reported_cost=0.5), reply(1, 1), tools=[noop], prices=CENT_A_TOKEN)
    assert (await machine.process_message("go")).usage.cost == 0.52


@pytest.mark.parametrize(
    "unknown", [AssistantMessage("no usage"), reply(5), reply(1, 1, web_searches=1), reply(1, 1, reported_cost=-1)]
)
async def test_a_sum_with_an_unknown_part_is_unknown(unknown):
    machine = machine_for(reply(1, 1), unknown, reply(1, 1), prices=CENT_A_TOKEN)
    assert machine.usage.cost == 0
    assert [(await machine.process_message("go")).usage.cost for _ in range(3)] == [0.02, None, 0.02]
    assert machine.usage.cost is None
    stored = codec.decode(map(codec.encode, await journal(machine)), "it")
    assert Conversation.replay(stored).usage.cost is None


def test_the_address_decides_whose_price_applies_unless_only_its_maker_can_host_a_model():
    usage = Usage(100_000, 0)
    assert cost_at("https://api.openai.com/v1", "gpt-4o", usage) == 0.25
    assert cost_at("https://api.openai.com/v1", "gpt-4o", usage, answered="a-new-version") == 0.25
    assert cost_at("https://mine.openai.azure.com/openai/v1", "prod", usage, answered="gpt-4o") == 0.25
    for url in ("http://localhost:8000/v1", "https://llm.example.com/v1", "https://me--vllm.modal.run/v1"):
        assert cost_at(url, "gpt-4o", usage) == 0.25 and cost_at(url, "claude-haiku-4-5", usage) == 0.1
        assert cost_at(url, "gpt-oss-120b", usage) is cost_at(url, "deepseek-chat", usage) is None
    assert cost_at("https://openrouter.ai/api/v1", "openrouter/auto", usage) is None
    assert cost_at("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile", Usage(1, 1, web_searches=1)) is None


def test_models_on_this_machine_are_free_but_ollamas_cloud_is_not():
    for name in ("local", "ollama:gpt-oss:20b", "lmstudio:qwen3"):
        assert price_of(resolve_model(name), {}).bill(Usage()) == 0
    assert price_of(resolve_model("ollama:gpt-oss:120b-cloud"), {}) is None
    agent = Agent("ollama:qwen3:8b", prices={"ollama:qwen3:8b": Price(1, 2)})
    assert price_of(agent.model, agent.prices) == Price(1, 2)


def test_a_call_is_priced_as_at_its_time():
    def at(hour, minute):
        time = datetime(2025, 6, 1, hour, minute, tzinfo=UTC).timestamp()
        return cost_at("https://api.deepseek.com", "deepseek-chat", Usage(1_000_000, 0), time=time)

    assert (at(16, 29), at(16, 31)) == (0.27, 0.135)


def test_calls_are_merged_only_where_the_list_has_one_price():
    from genai_prices.data import providers
    from genai_prices.types import TieredPrices, TimeOfDateConstraint

    for model in (model for provider in providers for model in provider.models):
        for entry in model.prices if isinstance(model.prices, list) else [model]:
            tiered = [price for price in vars(entry.prices).values() if isinstance(price, TieredPrices)]
            assert {tier.start for price in tiered for tier in price.tiers} <= set(price_list.TIERS)
            if isinstance(hours := getattr(entry, "constraint", None), TimeOfDateConstraint):
                assert hours.start_time.minute % 30 == hours.end_time.minute % 30 == 0


async def test_a_childs_calls_keep_their_tiers_in_a_small_event_through_a_restart_export_and_fork(store, tmp_path):
    script = [step(150_000 + n, 0) for n in range(15)] + [step(200_000, 0), reply(250_000, 0)]
    child = agent_for(*script, tools=[noop])
    agent = agent_for(reply(0, 1000, calls=[call("ask", task="x")]), reply(0, 1000), prices=SONNET)
    agent = agent.replace(tools=[child.as_tool("ask", "Ask.")])
    async with AgentHost(agent, store=store, clock=FakeClock()) as host:
        await (await host.open("c")).process_message("go")
    (finished,) = [event for event in await store.read("c") if isinstance(event, events.ToolFinished)]
    assert len(codec.encode(finished)) < 700
    async with AgentHost(agent.replace(prices={}), store=store) as host:
        await host.archive.fork("c", "fork")
        with (tmp_path / "c.jsonl").open("wb") as file:
            await host.archive.export("c", file)
        await host.archive.import_file(tmp_path / "c.jsonl", "import")
        for id in ("c", "fork", "import"):
            assert (await host.open(id)).usage.cost == pytest.approx(2_450_105 * 3e-6 + 250_000 * 6e-6 + 0.03)


async def test_failed_attempts_fallbacks_and_summaries_each_count_at_their_own_price():
    spare = ScriptedModel([reply(1, 0)], repeat=True, name="spare")
    writer = ScriptedModel([errors.TruncatedError("cut", usage=Usage(1, 0)), reply(1, 0)], name="writer")
    machine = machine_for(
        ModelError("no", usage=Usage(1, 0)),
        repeat=True,
        retry=RetryPolicy(fallbacks=[spare]),
        memory=Summary(after_tokens=1, keep_turns=0, model=writer),
        prices={"scripted": Price(1e6, 0), "spare": Price(1e7, 0), "writer": Price(1e8, 0)},
    )
    await machine.process_message("a")
    await machine.process_message("b")
    assert machine.usage.cost == 2 + 20 + 100 * len(writer.requests) and writer.requests


async def test_a_failure_has_the_cost_of_its_call_and_of_its_turn():
    machine = machine_for(step(1, 1), ModelError("no", usage=Usage(1, 0)), tools=[noop], prices=CENT_A_TOKEN)
    with pytest.raises(ModelError) as caught:
        await machine.process_message("go")
    assert (caught.value.usage.cost, caught.value.turn_usage.cost) == (0.01, 0.03)


async def test_a_refused_request_is_free_and_a_cut_answer_is_estimated():
    with WireServer(plain(500, "no"), stream(chunk("word " * 80), CUT), answer("Hi.")) as server:
        model = OpenAIChat("m", base_url=server.url)
        machine = ChatAgentStateMachine(Agent(model, retry=QUICK, prices={"m": Price(0, 1e4)}, limits=Limits(cost=5)))
        total = (await machine.process_message("go")).usage
    refused, cut = await journal(machine, events.ModelFailed)
    assert refused.usage.cost == 0 and cut.usage == Usage() and 0.8 < cut.usage.cost < 1.2
    assert total.cost == pytest.approx(cut.usage.cost + 0.05)


async def test_a_cancel_in_mid_answer_leaves_the_conversations_limit_working():
    gate = Gate()
    machine = machine_for(["So far", gate], "ok", prices=CENT_A_TOKEN, limits=Limits(conversation_cost=5))
    ticket = await machine.submit("go")
    await gate.reached.wait()
    await machine.cancel()
    with pytest.raises(TurnCancelledError) as caught:
        await ticket
    assert caught.value.turn_usage.cost > 0
    assert (await machine.process_message("again")).text == "ok"


@pytest.mark.parametrize("prices", [SONNET, {"scripted": Price(3, 15)}])
async def test_a_cost_limit_ends_the_turn_cleanly_and_the_next_has_its_own(prices):
    machine = machine_for(step(0, 10_000), repeat=True, tools=[noop], prices=prices, limits=Limits(cost=0.45))
    for turn in (1, 2):
        with pytest.raises(LimitError, match=r"turn reached its cost limit of \$0.45, having spent \$0.45"):
            await machine.process_message("go")
        assert len(requests(machine)) == 3 * turn
    assert_sound(await journal(machine))


async def test_a_conversations_limit_counts_the_turns_before_it_was_set(store):
    agent = agent_for(reply(0, 10_000), repeat=True, prices=SONNET)
    async with AgentHost(agent, store=store) as host:
        await (await host.open("c")).process_message("a")
    async with AgentHost(agent.replace(limits=Limits(conversation_cost=0.2)), store=store) as host:
        machine = await host.open("c")
        await machine.process_message("b")
        with pytest.raises(LimitError, match="conversation reached its cost limit"):
            await machine.process_message("c")
    assert len(agent.model.requests) == 2


async def test_a_resumed_turn_keeps_what_it_spent(store):
    gate = Gate()
    agent = agent_for(step(0, 10_000), gate, step(0, 10_000), tools=[noop], prices=SONNET, limits=Limits(cost=0.3))
    host = AgentHost(agent, store=store)
    await (await host.open("c")).submit("go")
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with AgentHost(agent, store=store) as host:
        await host.recover()
    assert (await store.read("c"))[-2].error.message.endswith("having spent $0.30.")


@pytest.mark.parametrize("place", ["own", "fallback", "summary", "child", "state"])
async def test_a_price_that_is_known_to_be_missing_fails_before_any_call(place):
    odd, model = ScriptedModel([], name="odd"), ScriptedModel([])
    states = [State("a"), State("b", model=odd)]
    settings = {
        "own": {"model": odd},
        "fallback": {"retry": RetryPolicy(fallbacks=[odd])},
        "summary": {"memory": Summary(model=odd)},
        "child": {"tools": [Agent(odd).as_tool("ask", "Ask.")]},
        "state": {"workflow": Workflow(states, [Transition("go", "a", "b"), Transition("back", "b", "a")])},
    }[place]
    agent = Agent(model, prices={**SONNET, "odd": "openai:no-such-model"}, limits=Limits(cost=1)).replace(**settings)
    with pytest.raises(errors.ConfigurationError, match="price of the model 'odd' is unknown"):
        await ChatAgentStateMachine(agent).process_message("go")
    assert odd.requests == model.requests == []


def test_only_a_server_that_may_give_its_own_figure_is_tried_without_a_price():
    urls = "https://api.openai.com/v1", "https://openrouter.ai/api/v1", "https://llm.example.com/v1"
    assert [ListPrice(url, ("no-such-model",)).is_missing() for url in urls] == [True, False, False]


@pytest.mark.parametrize(
    ("line", "prices", "words"),
    [
        (reply(1, 1), {}, "price of the model 'scripted' is unknown"),
        (step(1, 1), {}, "price of the model 'scripted' is unknown"),
        (AssistantMessage("ok"), CENT_A_TOKEN, "did not report its usage"),
        (errors.TransientModelError("cut"), {}, "a model call whose cost is unknown"),
    ],
)
async def test_a_cost_that_turns_out_unknown_fails_the_turn_after_that_call(line, prices, words):
    if isinstance(line, Exception):
        line.usage = Usage(1, 1)
    machine = machine_for(line, repeat=True, tools=[noop], prices=prices, limits=Limits(cost=1))
    with pytest.raises(errors.ConfigurationError, match=words):
        await machine.process_message("go")
    assert len(requests(machine)) == 1 and not await journal(machine, events.ToolStarted)
    assert_sound(await journal(machine))


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_children_together_get_no_more_than_the_caller_has_left(concurrency):
    child = agent_for(step(0, 10), repeat=True, tools=[noop])
    machine = machine_for(
        reply(0, 20, calls=[call("ask", task="x")] * 4),
        tools=[child.as_tool("ask", "Ask.")],
        tool_concurrency=concurrency,
        prices=CENT_A_TOKEN,
        limits=Limits(cost=1),
    )
    with pytest.raises(LimitError):
        await machine.process_message("go")
    assert 1 <= machine.usage.cost <= 1 + 0.1 * (concurrency - 1)


async def test_a_child_that_times_out_is_stopped_and_counted():
    gate = Gate()
    ask = tool(agent_for(step(0, 50), gate, tools=[noop]).as_tool("ask", "Ask."), timeout=0.2)
    machine = machine_for(reply(0, 1, calls=[call("ask", task="x")]), reply(0, 1), tools=[ask], prices=CENT_A_TOKEN)
    assert (await machine.process_message("go")).usage.cost == 0.52


def test_a_long_sum_is_looked_up_once_and_copies_as_plain_data(monkeypatch):
    one = Usage(1000, 0)
    one = one.with_bill(ListPrice("openai", ("gpt-4o",)).bill(one, 1.79e9))
    total = sum([one] * 5000, Usage())
    assert total == Usage(5_000_000, 0) and "bill" not in repr(total)
    assert len(json.dumps(dataclasses.asdict(total))) < 300
    assert pickle.loads(pickle.dumps(total)).cost == copy.deepcopy(total).cost == total.cost == 12.5
    monkeypatch.delattr(price_list, "cost")
    assert (total + Usage(reported_cost=1)).cost == 13.5


def test_the_price_list_is_loaded_only_when_needed_and_for_a_limit_off_the_loop():
    program = """
import sys, threading
from agent_fsm import *
from agent_fsm.testing import ScriptedModel
threads = []
sys.addaudithook(lambda e, a: e == "import" and a[0] == "genai_prices" and threads.append(threading.current_thread()))
agent = Agent(ScriptedModel(["ok"], repeat=True), prices={"scripted": "openai:gpt-4o"})
async def main():
    await ChatAgentStateMachine(agent).process_message("a")
    own = agent.replace(prices={"scripted": Price(1, 1)}, limits=Limits(cost=1))
    assert (await ChatAgentStateMachine(own).process_message("a")).usage.cost and not threads
    await ChatAgentStateMachine(agent.replace(limits=Limits(cost=1))).process_message("a")
    assert threads and threading.current_thread() not in threads
import asyncio; asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "make",
    [
        lambda: Price(-1, 1),
        lambda: Price(1, None),
        lambda: Price(1, float("nan")),
        lambda: Limits(cost="1"),
        lambda: Limits(conversation_cost=float("nan")),
        lambda: agent_for(prices={"m": (1, 2)}),
        lambda: agent_for(prices={"m": "gpt-4o"}),
        lambda: agent_for(prices=Price(1, 1)),
    ],
)
def test_bad_prices_and_limits_are_refused(make):
    with pytest.raises(errors.ConfigurationError):
        make()


def test_tiny_amounts_are_legible():
    amounts = 0, 0.00000012, 0.0012345, 0.05, 0.1, 0.9999, 1234.567
    shown = "$0.00", "$0.00000012", "$0.00123", "$0.05", "$0.10", "$1.00", "$1,234.57"
    assert tuple(map(in_dollars, amounts)) == shown
