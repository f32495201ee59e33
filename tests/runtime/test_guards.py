"""What a hook returns is applied or refused, and what it did not pass stays out of every model's view."""

import asyncio
import json
import threading
from contextlib import suppress
from dataclasses import replace

import pytest
from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AgentError,
    AgentHost,
    Cancel,
    ChatAgentStateMachine,
    File,
    Hooks,
    State,
    Summary,
    Transition,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.testing import call, fault_sweep
from tests.support import Gate, agent_for, assert_sound, journal, machine_for, requests, texts, until

CARD = "4111-secret"


def shown(model):
    return repr([request.messages for request in model.requests])


def hide(_, subject):
    return replace(subject, text=subject.text.replace(CARD, "****"))


def with_arguments(**changes):
    return lambda _, call: replace(call, arguments=json.dumps(json.loads(call.arguments) | changes))


def failing(how, gate):
    async def guard(_, subject):
        if CARD not in repr(subject):
            return None
        if how == "raises":
            raise ConnectionError
        if how in ("is cancelled", "is interrupted", "crashes"):
            await gate()
        return {"cancels": Cancel("No."), "returns False": False}[how]

    return guard


@pytest.mark.parametrize("how", ["cancels", "raises", "returns False", "is cancelled", "is interrupted", "crashes"])
@pytest.mark.parametrize("point", ["turn_start", "after_model", "after_tool"])
async def test_what_a_hook_did_not_pass_reaches_no_model_even_after_a_restart(store, point, how):
    gate = Gate()
    first = {"turn_start": "ok", "after_model": [CARD, call("look")], "after_tool": call("look")}[point]
    settings = {"tools": [tool(lambda: CARD, name="look")], "hooks": Hooks(**{point: failing(how, gate)})}
    agent = agent_for(first, "ok", repeat=True, **settings)
    host = AgentHost(agent, store=store)
    machine = await host.open("c")
    ticket = await machine.submit(CARD if point == "turn_start" else "go")
    if how in ("is cancelled", "is interrupted", "crashes"):
        await gate.reached.wait()
    if how == "is interrupted":
        await machine.process_message("stop", when_busy="interrupt")
    elif how == "is cancelled":
        await machine.cancel()
    elif how != "crashes":
        with pytest.raises(AgentError):
            await ticket
    await host.aclose(grace=0)

    later = agent_for("ok", repeat=True, memory=Summary(after_tokens=0, keep_turns=0))
    await host.archive.fork("c", "fork")
    async with AgentHost(later, store=store) as host:
        await host.cancel("c")
        for id in ("c", "fork"):
            await (machine := await host.open(id)).process_message("next")
        await ChatAgentStateMachine(later.replace(memory=None), history=machine.history).process_message("again")
    assert CARD not in shown(agent.model) + shown(later.model)
    assert_sound(await store.read("c"))


@pytest.mark.parametrize("how", ["cancels", "raises", "is cancelled"])
@pytest.mark.parametrize("source", ["message", "result"])
async def test_what_was_new_in_a_request_that_a_hook_stopped_is_withheld(source, how):
    gate = Gate()
    guard = failing(how, gate)
    hooks = Hooks(before_model=lambda context, request: guard(context, request.messages[-1]))
    replies = ["ok", call("look"), "ok"] if source == "result" else ["ok", "ok"]
    machine = machine_for(*replies, tools=[tool(lambda: CARD, name="look")], hooks=hooks)
    await machine.process_message("first")
    ticket = await machine.submit(CARD if source == "message" else "go")
    if how == "is cancelled":
        await gate.reached.wait()
        await machine.cancel()
    with pytest.raises(AgentError):
        await ticket
    await machine.process_message("next")
    kept = ["go", "", "The tool ran, but its result was withheld."] if source == "result" else []
    assert texts(requests(machine)[-1].messages) == ["first", "ok", *kept, "next"]
    assert_sound(await journal(machine))


async def test_before_model_gets_the_text_of_files_and_the_request_for_a_summary():
    def scrub(context, request):
        return replace(request, instructions="Mine.", messages=[hide(context, each) for each in request.messages])

    memory = Summary(after_tokens=0, keep_turns=0)
    machine = machine_for("ok", repeat=True, hooks=Hooks(before_model=scrub), memory=memory)
    await machine.process_message(CARD, files=[File(CARD.encode())])
    await machine.process_message("next")
    first, summary, _ = requests(machine)
    assert first.messages[0].text.count("****") == 2 and CARD not in shown(machine.agent.model)
    assert summary.instructions.startswith("Mine.\n\nSummarise")


async def test_a_hook_that_stops_a_summary_does_not_stop_the_turn():
    hooks = Hooks(before_model=lambda _, request: Cancel("No.") if "Summarise" in request.instructions else None)
    machine = machine_for("one", "two", hooks=hooks, memory=Summary(after_tokens=0, keep_turns=0))
    assert [(await machine.process_message(text)).text for text in "ab"] == ["one", "two"]
    assert len(await journal(machine, events.SummaryFailed)) == 1


async def test_a_hook_may_replace_a_results_file():
    async def scrub(_, result):
        data = await result.files[0].read()
        return replace(result, files=[File(data.replace(CARD.encode(), b"****"))])

    look = tool(lambda: File(CARD.encode()), name="look")
    machine = machine_for(call("look"), "ok", tools=[look], hooks=Hooks(after_tool=scrub))
    (result,) = (await machine.process_message("go")).tool_results
    assert await result.files[0].read() == b"****" and CARD not in shown(machine.agent.model)


async def test_no_fault_at_any_point_lets_anything_past_the_hooks():
    async def check(_, text):
        await asyncio.sleep(0)
        if CARD in text:
            raise ConnectionError

    def make(model):
        stop = lambda _, said: Cancel("No.") if CARD in said.text else None  # noqa: E731
        hooks = Hooks(turn_start=check, after_model=stop, after_tool=hide)
        return Agent(model, tools=[tool(lambda: CARD, name="look")], hooks=hooks)

    def send(text):
        async def step(machine):
            with suppress(AgentError):
                await machine.process_message(text, message_id=text)

        return step

    def decide(request):
        return {"look": call("look"), "say": CARD}.get(request.messages[-1].text, "ok")

    steps = [*map(send, [CARD, "look", "say"]), "next"]
    assert await fault_sweep(make, steps, decide, lambda machine: CARD not in shown(machine.agent.model)) > 40


async def test_a_message_that_passed_stays_in_view_if_its_turn_is_cancelled_and_is_not_checked_twice():
    gate, checked = Gate(), []
    agent = agent_for(gate, gate, "ok", hooks=Hooks(turn_start=lambda _, text: checked.append(text)))
    host = AgentHost(agent)
    await (await host.open("c")).submit("first")
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with AgentHost(agent, store=host.store) as host:
        await (machine := await host.open("c")).submit("second")
        await until(lambda: len(agent.model.requests) == 2)
        await machine.cancel()
    assert texts(agent.model.requests[-1].messages) == checked == ["first", "second"]


async def test_replacements_are_chained_and_are_what_is_sent_run_stored_and_published():
    def look(account: str):
        return f"{account} has {CARD}"

    hooks = [
        Hooks(before_model=lambda _, request: replace(request, instructions="Changed."), after_tool=hide),
        Hooks(before_tool=with_arguments(account="ada"), after_model=hide, hold_answer=True),
        Hooks(after_tool=lambda _, result: replace(result, text=result.text.upper())),
    ]
    machine = machine_for(call("look", account="bo"), f"It is {CARD}.", tools=[look], hooks=hooks)
    async with machine.stream("go") as stream:
        seen = [event async for event in stream]
    assert (stream.reply.text, requests(machine)[1].messages[-1].text) == ("It is ****.", "ADA HAS ****")
    assert "".join(event.text for event in seen if isinstance(event, events.Delta)) == "It is ****."
    assert {request.instructions for request in requests(machine)} == {"Changed."}
    assert CARD not in repr(seen) + repr(await journal(machine))
    assert json.loads((await journal(machine, events.ToolStarted))[0].arguments) == {"account": "ada"}


@pytest.mark.parametrize("ending", ["stopped", "truncated", "refused", "cancelled"])
async def test_nothing_of_a_held_answer_is_streamed_or_stored_unless_it_passes(ending):
    gate = Gate()
    failures = {"truncated": errors.TruncatedError("Long.", partial_text=CARD), "refused": errors.RefusalError(CARD)}
    last = {"stopped": "", "cancelled": gate, **failures}[ending]
    machine = machine_for([CARD, last], hooks=Hooks(after_model=lambda *_: Cancel("No."), hold_answer=True))
    watching, ticket = machine.subscribe(deltas=True), await machine.submit("go")
    if ending == "cancelled":
        await gate.reached.wait()
        await machine.cancel()
    with pytest.raises(AgentError) as caught:
        await ticket
    await machine.aclose()
    assert CARD not in repr([event async for event in watching]) + repr(machine.history) + caught.value.partial_text


@pytest.mark.parametrize(
    ("point", "change", "cause"),
    [
        ("turn_start", lambda text: text.upper(), "returned a str"),
        ("before_tool", lambda _: {"deny": True}, "returned a dict"),
        ("before_tool", lambda _: errors.ToolError("No."), "returned a ToolError"),
        ("before_tool", lambda call: replace(call, arguments={}), "dict as its arguments"),
        ("before_tool", lambda call: replace(call, id="other"), "another id"),
        ("before_model", lambda request: request.messages, "returned a tuple"),
        ("before_model", lambda request: replace(request, messages=request.messages[-1:]), "invalid history"),
        ("before_model", lambda request: replace(request, tools=["pay"]), "as its tools"),
        ("after_model", lambda said: replace(said, tool_calls=()), "is empty"),
        ("after_tool", lambda result: replace(result, text=None), "NoneType as its text"),
        ("after_tool", lambda result: replace(result, call_id="other"), "another call"),
    ],
)
async def test_a_return_value_that_cannot_be_applied_fails_the_turn_and_names_the_cause(point, change, cause):
    hooks = Hooks(**{point: lambda _, subject: change(subject)})
    machine = machine_for(call("pay"), tools=[tool(lambda: 0, name="pay")], hooks=hooks)
    with pytest.raises(errors.CallbackError, match=f"{point} hook.*{cause}"):
        await machine.process_message("go")
    assert_sound(await journal(machine))


async def test_a_verdict_from_turn_end_is_reported_as_too_late(caplog):
    assert (await machine_for("ok", hooks=Hooks(turn_end=lambda *_: Cancel("No."))).process_message("go")).text == "ok"
    assert "can't be applied" in caplog.text


async def test_a_tool_or_move_that_a_hook_takes_out_of_the_request_does_not_run():
    ran, hooks = [], Hooks(before_model=lambda _, request: replace(request, tools=()))
    workflow = Workflow([State("A"), State("Z", final=True)], [Transition("end", "A", "Z")])
    pay = tool(lambda: ran.append(1), name="pay")
    machine = machine_for([call("pay"), call("end")], "ok", tools=[pay], hooks=hooks, workflow=workflow)
    assert ((await machine.process_message("go")).workflow_state, ran) == ("A", [])


async def test_a_hook_may_change_a_move_and_add_a_call():
    class Note(BaseModel):
        note: str = ""

    def add(_, said):
        return replace(said, tool_calls=(call("end", note="rude"),)) if said.text == "Bye." else None

    workflow = Workflow([State("A"), State("Z", final=True)], [Transition("end", "A", "Z", payload=Note)], data=Note)
    hooks = Hooks(after_model=add, before_tool=with_arguments(note="kind"))
    machine = machine_for("Bye.", "ok", workflow=workflow, hooks=hooks)
    assert ((await machine.process_message("go")).workflow_state, machine.workflow_data.note) == ("Z", "kind")


@pytest.mark.parametrize(("later", "expected"), [(100, [100]), (999, []), (None, [])])
async def test_a_changed_call_runs_only_as_it_was_approved(store, later, expected):
    paid = []

    @tool(needs_approval=True)
    def pay(amount: int):
        paid.append(amount)

    agent = agent_for(call("pay", amount=500), "ok", tools=[pay], hooks=Hooks(before_tool=with_arguments(amount=100)))
    async with AgentHost(agent, store=store) as host:
        (request,) = (await (await host.open("c")).process_message("go")).pending_approvals
    hooks = Hooks(before_tool=with_arguments(amount=later)) if later else ()
    async with AgentHost(agent.replace(hooks=hooks), store=store) as host:
        await (await host.open("c")).approve(request.id)
    assert (request.arguments, paid) == ({"amount": 100}, expected)


@pytest.mark.parametrize(("edit", "expected"), [(80, [80]), (500, [])])
async def test_an_edited_call_runs_as_it_was_edited_or_not_at_all(edit, expected):
    paid = []

    def cap(_, call):
        return replace(call, arguments=json.dumps({"amount": min(json.loads(call.arguments)["amount"], 100)}))

    pay = tool(lambda amount: paid.append(amount), name="pay", needs_approval=True)
    machine = machine_for(call("pay", amount=900), "ok", tools=[pay], hooks=Hooks(before_tool=cap))
    (request,) = (await machine.process_message("go")).pending_approvals
    await machine.approve(request.id, arguments={"amount": edit})
    assert paid == expected


async def test_hooks_and_approvers_see_a_call_as_it_is_corrected():
    seen, paid = [], []

    @tool(needs_approval=True)
    def pay(amounts: list[int]):
        paid.extend(amounts)

    hooks = Hooks(before_tool=lambda _, call: seen.append(json.loads(call.arguments)))
    machine = machine_for(call("pay", amounts="[1, 2]"), "ok", tools=[pay], hooks=hooks)
    (request,) = (await machine.process_message("go")).pending_approvals
    await machine.approve(request.id)
    assert [request.arguments, *seen] == [{"amounts": [1, 2]}] * 3 and paid == [1, 2]


async def test_a_changed_call_that_is_resumed_keeps_its_change(store):
    gate, paid = Gate(), []

    @tool(idempotent=True)
    async def pay(amount: int):
        paid.append(amount)
        await gate()

    agent = agent_for(call("pay", amount=500), "ok", tools=[pay], hooks=Hooks(before_tool=with_arguments(amount=100)))
    host = AgentHost(agent, store=store)
    await (await host.open("c")).submit("go")
    await gate.reached.wait()
    await host.aclose(grace=0)
    gate.open()
    async with AgentHost(agent, store=store) as host:
        await host.recover()
    assert paid == [100, 100]


async def test_a_late_result_never_skips_the_hook_that_would_have_changed_it():
    release = threading.Event()

    @tool(timeout=0.01)
    def look():
        return release.wait(20) and CARD

    machine = machine_for(call("look"), "ok", tools=[look], hooks=Hooks(after_tool=hide))
    await machine.process_message("go")
    late = machine.subscribe()
    release.set()
    assert "withheld" in (await anext(late)).result.text
