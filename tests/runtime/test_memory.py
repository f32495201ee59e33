import random
from dataclasses import replace
from itertools import pairwise, takewhile

import pytest

from agent_fsm import (
    AgentHost,
    File,
    Limits,
    ModelError,
    State,
    Summary,
    Transition,
    Window,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.agents.memory import recall
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.transcript import history_fault
from agent_fsm.core.view import estimate_tokens
from agent_fsm.testing import ScriptedModel, call
from tests.support import Gate, agent_for, assert_sound, echo, journal, machine_for, requests, texts, triggers

noop = tool(lambda: "a result of some length", name="noop")


def with_tools(request):
    return [call("noop"), call("noop")] if request.messages[-1].role == "user" else "done"


async def converse(machine, turns):
    for number in range(turns):
        await machine.process_message(f"question {number}")


def questions(request):
    return [int(m.text.split()[1]) for m in request.messages if m.role == "user" and m.text.startswith("question")]


@pytest.mark.parametrize("instructions", ["", "Be brief."])
@pytest.mark.parametrize("old_tools", [True, False])
async def test_every_window_size_shows_whole_groups_and_keeps_everything(instructions, old_tools):
    sizes = [{"turns": n} for n in range(6)] + [{"tokens": n} for n in range(0, 200, 3)]
    for size in sizes:
        memory = Window(**size, old_tools=old_tools)
        machine = machine_for(with_tools, repeat=True, tools=[noop], memory=memory, instructions=instructions)
        await converse(machine, 4)
        assert len(machine.history) == 20
        for request in requests(machine):
            assert history_fault(request.messages) is None and request.messages[0].role == "user"
            assert request.instructions == instructions
        last = requests(machine)[-1]
        shown = questions(last)
        assert shown == list(range(shown[0], 4))
        assert sum(message.role == "tool" for message in last.messages) == 2 * (len(shown) if old_tools else 1)
        if "turns" in size:
            assert min(size["turns"] // 2, 3) < len(shown) <= size["turns"] + 1
        else:
            assert len(shown) == 1 or estimate_tokens(last.messages) <= size["tokens"] + len(shown)
    assert len(shown) == 4


async def test_a_rolling_summary_stands_in_for_old_turns():
    writer = ScriptedModel(["First summary.", "Second summary."])
    machine = machine_for(echo, repeat=True, memory=Summary(after_tokens=0, keep_turns=1, model=writer))
    await converse(machine, 4)
    shown = texts(requests(machine)[-1].messages)
    assert "Second summary." in shown[0] and shown[1:] == ["question 2", "re: question 2", "question 3"]
    assert all(part in writer.requests[1].messages[0].text for part in ("First summary.", "re: question 1"))
    assert len(machine.history) == 8
    assert machine.usage.output_tokens == 4 * 3 + 2 * 2


async def test_no_summary_is_made_below_the_threshold():
    machine = machine_for(echo, repeat=True, memory=Summary(model=ScriptedModel([])))
    await converse(machine, 5)
    assert questions(requests(machine)[-1]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "failure", [ModelError("no"), errors.TransientModelError("busy"), " ", ["Half", errors.TruncatedError("cut")]]
)
async def test_a_failed_or_empty_summary_leaves_the_history_as_it_was(failure):
    machine = machine_for(
        echo, repeat=True, memory=Summary(after_tokens=0, keep_turns=0, model=ScriptedModel([failure]))
    )
    await converse(machine, 2)
    assert texts(requests(machine)[-1].messages) == ["question 0", "re: question 0", "question 1"]
    assert len(await journal(machine, events.SummaryFailed)) == 1


def context_of(limit):
    def reply(request):
        if sum(len(message.text) for message in request.messages) > limit:
            raise errors.ContextOverflowError("too long")
        return with_tools(request)

    return reply


async def test_an_overflow_shrinks_what_the_model_sees_says_so_and_retries():
    machine = machine_for(context_of(600), repeat=True, tools=[noop])
    await converse(machine, 12)
    (trim,) = await journal(machine, events.ContextTrimmed)
    assert questions(requests(machine)[-1]) == list(range(trim.exchanges, 12))
    assert triggers(machine).count("retry") == 1 and len(machine.history) == 60


async def test_an_overflow_with_nothing_to_drop_fails_at_once():
    machine = machine_for(context_of(5), repeat=True)
    with pytest.raises(errors.ContextOverflowError):
        await machine.process_message("far too long")
    assert len(requests(machine)) == 1


async def test_one_oversized_message_costs_the_conversation_nothing():
    machine = machine_for(context_of(3000), repeat=True, tools=[noop])
    await converse(machine, 8)
    with pytest.raises(errors.ContextOverflowError):
        await machine.process_message("x" * 5000)
    sent = [len(request.messages) for request in requests(machine)[16:]]
    assert sent == sorted(set(sent), reverse=True) and len(sent) <= 6
    await machine.process_message("question 8")
    assert questions(requests(machine)[-1]) == list(range(9))
    assert "x" * 5000 in texts(machine.history)
    assert_sound(await journal(machine))


def read(page: int, size: int) -> str:
    return f"page {page}: " + "x" * size


def write(text: str) -> None:
    pass


def reader(steps, *, context=10**9, size=4000, make=None):
    """A model that makes `steps` calls and then reports, and refuses a request over `context` tokens."""
    made = iter(range(steps))

    def reply(request):
        if estimate_tokens(request.messages) > context:
            raise errors.ContextOverflowError("too long")
        page = next(made, None)
        if page is None:
            return "Report."
        return make(page) if make else call("read", page=page, size=size)

    return reply


@pytest.mark.parametrize("memory", [None, Window(turns=3), Window(tokens=6000), Summary(after_tokens=10**6)])
async def test_in_a_long_turn_old_results_give_way_and_all_else_stays(memory):
    machine = machine_for("Noted.", reader(60, context=8000), repeat=True, tools=[read], memory=memory, max_steps=None)
    await machine.process_message("Use tabs.")
    assert (await machine.process_message("Read it all.")).text == "Report."
    last = requests(machine)[-1].messages
    assert texts(last[:3]) == ["Use tabs.", "Noted.", "Read it all."] and len(last) == 123
    results = [message.text for message in last if message.role == "tool"]
    assert "left out" in results[0] and results[-1] == read(59, 4000)
    assert sum(message.text.startswith("page") for message in machine.history) == 60
    assert len(await journal(machine, events.ContextTrimmed)) <= (0 if memory == Window(tokens=6000) else 15)


@pytest.mark.parametrize("memory", [None, Window(tokens=3000)])
async def test_when_the_calls_themselves_fill_the_context_earlier_steps_go_but_never_the_task(memory):
    model = reader(40, context=3000, make=lambda page: call("write", text=f"{page} " * 500))
    gate = Gate()
    machine = machine_for(
        [gate, call("write", text="")], model, repeat=True, tools=[write], memory=memory, max_steps=None
    )
    ticket = await machine.submit("Write it all.")
    await gate.reached.wait()
    await machine.submit("In French.", when_busy="steer")
    gate.open()
    assert (await ticket).text == "Report."
    task, steer, gap, *steps = requests(machine)[-1].messages
    assert (task.text, steer.text) == ("Write it all.", "In French.") and "left out" in gap.text
    assert "39 39" in steps[-2].tool_calls[0].arguments
    await machine.process_message("And now?")
    assert {"Write it all.", "Report."} < set(texts(requests(machine)[-1].messages))


async def test_the_message_that_began_a_turn_stays_in_view_through_a_workflows_prompts():
    workflow = Workflow(
        [State("Ask", instructions="Ask."), State("Work", prompt="Now work.")],
        [Transition("asked", "Ask", "Work", by="auto"), Transition("again", "Work", "Ask", by="app")],
    )
    model = reader(10, make=lambda _: call("write", text="x" * 1000))
    machine = machine_for("Fine.", model, repeat=True, tools=[write], workflow=workflow, memory=Window(tokens=700))
    await machine.process_message("The task.")
    assert texts(requests(machine)[-1].messages)[:2] == ["The task.", "Now work."]


async def test_a_result_that_is_too_large_alone_is_cut_short_and_costs_no_history():
    machine = machine_for("Noted.", reader(1, context=4000, size=90_000), repeat=True, tools=[read])
    await machine.process_message("Use tabs.")
    await machine.process_message("Read it.")
    first, *_, result = texts(requests(machine)[-1].messages)
    assert first == "Use tabs." and result.startswith("page 0: " + "x" * 8000) and "Truncated" in result


async def test_a_window_shows_a_new_result_that_is_over_its_limit_and_then_the_history_again():
    script = ["Noted.", call("read", page=0, size=40_000), call("read", page=1, size=10), "Done."]
    machine = machine_for(*script, tools=[read], memory=Window(tokens=1000))
    await machine.process_message("Use tabs.")
    await machine.process_message("Read it.")
    assert texts(requests(machine)[2].messages) == ["Read it.", "", read(0, 40_000)]
    assert requests(machine)[3].messages[0].text == "Use tabs."


@pytest.mark.parametrize("seed", range(25))
async def test_a_token_window_keeps_its_limit_and_is_the_same_after_a_restart(seed):
    dice = random.Random(seed)
    memory = Window(tokens=dice.randrange(800, 3000), turns=dice.choice([None, 4]), old_tools=dice.random() < 0.7)

    def reply(request):
        assert estimate_tokens(request.messages) <= memory.tokens
        assert machine.history[machine._conversation.turn.start] in request.messages
        assert request.messages[0].role == "user" and request.messages[-1] == machine.history[-1]
        if dice.random() < 0.25:
            return "a" * dice.randrange(1, 600)
        return [call("read", page=0, size=dice.randrange(600)), call("write", text="é" * dice.randrange(300))]

    machine = machine_for(reply, repeat=True, tools=[read, write], memory=memory, max_steps=None)
    for number in range(10):
        await machine.process_message(f"question {number} " + "q" * dice.randrange(600))
    stored = await journal(machine)
    last_reply = max(index for index, event in enumerate(stored) if isinstance(event, events.ModelResponded))
    transcript = Conversation.replay(stored[:last_reply]).transcript
    assert tuple(recall(transcript, memory).messages()) == requests(machine)[-1].messages


def price(sent):
    """Tokens paid for, where what begins as the last request did costs a tenth."""
    pairs = (zip(before.messages, after.messages, strict=False) for before, after in pairwise(sent))
    cached = [old for each in pairs for old, _ in takewhile(lambda pair: pair[0] is pair[1], each)]
    return sum(estimate_tokens(each.messages) for each in sent) - 0.9 * estimate_tokens(cached)


@pytest.mark.parametrize("memory", [Window(turns=10), Window(tokens=3000)])
async def test_a_window_costs_less_than_sending_everything_to_a_server_with_a_cache(memory):
    paid = []
    for policy in (memory, None):
        machine = machine_for("w" * 1000, repeat=True, memory=policy)
        await converse(machine, 60)
        paid.append(price(requests(machine)))
    assert paid[0] < 0.7 * paid[1]


async def test_a_window_inside_a_turn_seldom_changes_what_was_sent_before():
    machine = machine_for(reader(100), repeat=True, tools=[read], memory=Window(tokens=24_000), max_steps=None)
    await machine.process_message("Read it all.")
    sent = [request.messages for request in requests(machine)]
    assert 0 < sum(after[: len(before)] != before for before, after in pairwise(sent)) <= 7


async def test_a_summary_folds_the_earlier_steps_of_a_long_turn(store):
    writer = ScriptedModel([lambda _: f"Summary {len(writer.requests)}."], repeat=True)
    agent = agent_for(
        reader(40), repeat=True, tools=[read], memory=Summary(after_tokens=6000, model=writer), max_steps=None
    )
    async with AgentHost(agent, store=store) as host:
        await (await host.open("c")).process_message("Read it all.")
    async with AgentHost(agent, store=store) as host:
        await (await host.open("c")).process_message("Again?")
    assert max(estimate_tokens(request.messages) for request in agent.model.requests) <= 6000
    task, summary, *rest = texts(agent.model.requests[-1].messages)
    assert task == "Read it all." and summary.endswith(f"Summary {len(writer.requests)}.")
    seen = "".join([request.messages[0].text for request in writer.requests] + rest)
    assert all(seen.count(read(page, 4000)) == 1 for page in range(40)) and len(writer.requests) < 20


async def test_the_summariser_reads_everything_in_pieces_that_fit_its_context():
    words, seen = [f"word{number}" for number in range(20_000)], set()

    def summarise(request):
        if estimate_tokens(request.messages) > 3000:
            raise errors.ContextOverflowError("too long")
        seen.update(request.messages[0].text.split())
        return "So far."

    writer = ScriptedModel([summarise], repeat=True)
    machine = machine_for("ok", repeat=True, memory=Summary(keep_turns=0, model=writer))
    await machine.process_message(" ".join(words[:15_000]), files=[File("\n".join(words[15_000:]).encode())])
    reply = await machine.process_message("next")
    assert seen >= set(words) and len(requests(machine)[-1].messages) == 2
    assert reply.usage.input_tokens > 20_000


async def test_a_limit_stops_a_long_summary_and_the_next_turn_goes_on_from_there():
    writer = ScriptedModel(["So far."], repeat=True)
    machine = machine_for("ok", repeat=True, memory=Summary(after_tokens=0, keep_turns=0, model=writer))
    await machine.import_history([{"role": "user", "content": f"{number} " * 15_000} for number in range(4)])
    machine.agent = machine.agent.replace(limits=Limits(tokens=20_000))
    with pytest.raises(errors.LimitError):
        await machine.process_message("first")
    machine.agent = machine.agent.replace(limits=Limits())
    await machine.process_message("second")
    assert [request.messages[0].text.split("user: ")[1][0] for request in writer.requests] == list("0123")


async def test_a_summariser_that_fails_is_not_asked_at_every_step():
    writer = ScriptedModel([ModelError("no")], repeat=True)
    memory = Summary(after_tokens=4000, model=writer)
    machine = machine_for(reader(60, size=400), repeat=True, tools=[read], memory=memory, max_steps=None)
    assert (await machine.process_message("Read it all.")).text == "Report."
    assert 0 < len(writer.requests) <= 4


async def test_a_memory_function_chooses_what_the_model_sees():
    async def shouted(context, messages):
        return [replace(messages[-1], text=context.metadata["prefix"] + messages[-1].text)]

    machine = machine_for(echo, repeat=True, memory=lambda messages: messages[-3:])
    await converse(machine, 4)
    assert questions(requests(machine)[-1]) == [2, 3]
    machine.agent = machine.agent.replace(memory=shouted)
    assert (await machine.process_message("hi", metadata={"prefix": "!"})).text == "re: !hi"
    assert len(machine.history) == 10


@pytest.mark.parametrize(
    ("memory", "fault"),
    [
        (lambda messages: messages[-1:], "not for the call whose result is due"),
        (lambda messages: messages[-3:], "no user message"),
        (lambda messages: messages[:1], "lacks the message that is to be answered"),
        (lambda messages: messages[:2], "has no result"),
        (lambda messages: None if messages[1:] else messages, "other than a list"),
        (lambda messages: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_a_memory_function_that_breaks_the_history_fails_the_turn_and_says_how(memory, fault):
    machine = machine_for(with_tools, repeat=True, tools=[noop], memory=memory)
    with pytest.raises(errors.CallbackError, match=f"memory function.*{fault}"):
        await machine.process_message("go")
    assert_sound(await journal(machine))


@pytest.mark.parametrize(("memory", "advice"), [(Window, r"Window\(...\)"), (lambda a, b, c: a, r"takes \(messages\)")])
def test_a_memory_that_could_never_be_called_is_refused(memory, advice):
    with pytest.raises(errors.ConfigurationError, match=advice):
        agent_for(memory=memory)


async def test_what_an_overflow_drops_is_summarised_before_the_next_try():
    writer = ScriptedModel([lambda request: "CODE" if "CODE" in request.messages[0].text else "?"], repeat=True)
    machine = machine_for(reader(0, context=1000), repeat=True, memory=Summary(model=writer))
    for text in ["CODE", *["x" * 900] * 12]:
        await machine.process_message(text)
        assert "CODE" in requests(machine)[-1].messages[0].text
