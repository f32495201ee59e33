import asyncio

import pytest

from agent_fsm import Cancel, Deny, Hooks, ModelError, TurnCancelledError, errors, tool
from agent_fsm.testing import call
from tests.support import assert_sound, journal, machine_for, requests, texts

POINTS = ["turn_start", "before_model", "after_model", "before_tool", "after_tool"]


def payer():
    paid = []

    async def pay(amount: int):
        paid.append(amount)

    return pay, paid


async def test_hooks_run_at_each_point_the_agents_before_the_messages():
    heard = []

    def hooks(whose):
        return Hooks(**{p: lambda context, subject, p=p: heard.append(f"{whose} {p}") for p in [*POINTS, "turn_end"]})

    machine = machine_for(call("pay", amount=1), "ok", "again", tools=[payer()[0]], hooks=hooks("agent"))
    await machine.process_message("go", hooks=hooks("message"))
    order = [*POINTS, "before_model", "after_model", "turn_end"]
    assert heard == [f"{whose} {point}" for point in order for whose in ("agent", "message")]
    heard.clear()
    await machine.process_message("go")
    assert not any(entry.startswith("message") for entry in heard)


@pytest.mark.parametrize("point", POINTS)
async def test_a_hook_cancels_with_a_reason_and_the_error_has_the_history(point):
    async def stop(context, subject):
        return Cancel(f"Stopped for {context.metadata['sender']}.")

    pay, paid = payer()
    machine = machine_for([call("pay", amount=1), call("pay", amount=2)], tools=[pay], hooks=Hooks(**{point: stop}))
    with pytest.raises(TurnCancelledError) as caught:
        await machine.process_message("go", metadata={"sender": "ada"})
    assert caught.value.reason == "Stopped for ada."
    assert caught.value.history == machine.history and machine.history[0].text == "go"
    assert paid == ([1] if point == "after_tool" else [])
    assert_sound(await journal(machine))


async def test_every_hook_of_a_step_settles_before_any_tool_starts():
    async def guard(context, call):
        await asyncio.sleep(0.01)
        return Cancel("Too much.") if "900" in call.arguments else None

    pay, paid = payer()
    step = [call("pay", amount=1), call("pay", amount=900)]
    machine = machine_for(step, tools=[pay], hooks=Hooks(before_tool=guard), tool_concurrency=2)
    with pytest.raises(TurnCancelledError):
        await machine.process_message("go")
    assert paid == []


async def test_a_hook_denies_one_call_and_the_rest_run():
    pay, paid = payer()
    hooks = Hooks(before_tool=lambda context, call: Deny("Too much.") if "900" in call.arguments else None)
    machine = machine_for([call("pay", amount=900), call("pay", amount=1)], "ok", tools=[pay], hooks=hooks)
    reply = await machine.process_message("go")
    assert paid == [1] and texts(reply.tool_results) == ["Not run: Too much.", "null"]


@pytest.mark.parametrize("point", POINTS)
async def test_a_hook_that_raises_fails_the_turn_and_keeps_its_text_out_of_the_journal(point):
    def broken(context, subject):
        raise KeyError("hunter2")

    machine = machine_for(call("pay", amount=1), tools=[payer()[0]], hooks=Hooks(**{point: broken}))
    with pytest.raises(errors.CallbackError, match=f"{point} hook raised KeyError") as caught:
        await machine.process_message("go")
    assert isinstance(caught.value.__cause__, KeyError)
    assert "hunter2" not in repr(await journal(machine))
    assert_sound(await journal(machine))


async def test_an_answer_that_a_hook_stops_is_not_an_answer():
    heard = []
    machine = machine_for("A secret.", hooks=Hooks(after_model=lambda context, message: Cancel("No.")))
    machine.set_response_callback(heard.append)
    with pytest.raises(TurnCancelledError):
        await machine.process_message("go")
    assert heard == [] and machine.history[-1].interrupted and machine.usage.output_tokens == 2


async def test_turn_end_hears_of_failures_too():
    heard = []
    machine = machine_for(ModelError("no"), hooks=Hooks(turn_end=lambda context, reply: heard.append(reply)))
    with pytest.raises(ModelError) as caught:
        await machine.process_message("go")
    assert [(reply.status, reply.error) for reply in heard] == [("failed", caught.value)]


async def test_instructions_are_built_anew_for_each_step_unless_the_message_replaces_them(tmp_path):
    notes = tmp_path / "notes.md"
    notes.write_text("Be brief.")

    def note(text: str):
        notes.write_text(text)

    script = [call("note", text="Be bold."), "ok", "ok"]
    machine = machine_for(*script, tools=[note], deps=notes, instructions=lambda context: context.deps.read_text())
    await machine.process_message("go")
    await machine.process_message("go", instructions="Rhyme.")
    assert [request.instructions for request in requests(machine)] == ["Be brief.", "Be bold.", "Rhyme."]


@pytest.mark.parametrize("verdict", [False, "Only admins.", Deny])
async def test_a_refusal_in_the_wrong_form_runs_nothing(verdict):
    ran, hooks = [], Hooks(before_tool=lambda context, call: verdict)
    machine = machine_for(call("pay"), tools=[tool(lambda: ran.append(1), name="pay")], hooks=hooks)
    with pytest.raises(errors.CallbackError, match=r"Return None, Deny\(reason\)"):
        await machine.process_message("Pay.")
    assert ran == []
