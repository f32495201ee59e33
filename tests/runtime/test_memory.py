import pytest

from agent_fsm import ModelError, Summary, Window, errors, events, tool
from agent_fsm.agents.memory import estimate_tokens
from agent_fsm.core.transcript import history_fault
from agent_fsm.testing import ScriptedModel, call
from tests.support import assert_sound, echo, journal, machine_for, requests, texts, triggers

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
            assert len(shown) == min(size["turns"], 3) + 1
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
    assert sent == sorted(set(sent), reverse=True) and sent[-1] == 1
    await machine.process_message("question 8")
    assert questions(requests(machine)[-1]) == list(range(9))
    assert "x" * 5000 in texts(machine.history)
    assert_sound(await journal(machine))
