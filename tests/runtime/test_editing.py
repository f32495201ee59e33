"""Rewinding, regenerating, adding words, reusing an id, and the history by message."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from pydantic import BaseModel

from agent_fsm import (
    AgentHost,
    AssistantMessage,
    Branch,
    Cancel,
    ChatAgentStateMachine,
    Context,
    Hooks,
    ModelError,
    ModelSettings,
    SQLiteStore,
    State,
    Summary,
    Transition,
    Window,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.testing import ScriptedModel, call
from tests import rich
from tests.support import Gate, agent_for, assert_sound, echo, journal, machine_for, requests, texts

PNG = b"\x89PNG\r\n\x1a\n"
REFUND = tool(lambda: "refunded", name="refund")
LOOKUP = tool(lambda: "found", name="lookup", idempotent=True)
RISKY = tool(lambda: "done", name="risky", needs_approval=True)


class Data(BaseModel):
    tries: int = 0
    verdict: str = ""


async def say(machine, *said):
    """Each text is its own id."""
    for text in said:
        await machine.process_message(text, message_id=text)


def shown(machine):
    return [(each.message_id, each.status, texts(each.messages)) for each in machine.exchanges]


def seen(machine):
    return texts(requests(machine)[-1].messages)


# Rewinding.


async def test_a_rewind_keeps_usage_and_every_reply():
    machine = machine_for(echo, ModelError("no"), echo, repeat=True)
    await say(machine, "a")
    with pytest.raises(ModelError):
        await say(machine, "b")
    await say(machine, "c")
    usage = machine.usage
    await machine.rewind("b")
    assert machine.usage == usage
    await say(machine, "d")
    assert seen(machine) == ["a", "re: a", "d"]
    await machine.rewind("a")
    assert machine.history == machine.exchanges == ()
    for text in "acd":
        assert texts((await machine.process_message(text, message_id=text)).messages) == [text, f"re: {text}"]
    with pytest.raises(ModelError) as caught:
        await say(machine, "b")
    assert texts(caught.value.history) == ["a", "re: a", "b"]
    for id, cause in (("a", "already been rewound"), ("z", "no message 'z'"), (None, "id must be text")):
        with pytest.raises(errors.InputError, match=cause):
            await machine.rewind(id)
    assert_sound(await journal(machine))


@pytest.mark.parametrize("name", ["refund", "lookup"])
@pytest.mark.parametrize("where", ["own", "child", "grandchild", "branch", "action"])
async def test_a_rewind_passes_only_what_is_idempotent(where, name):
    agent = agent_for(call(name), "Done.", tools=[REFUND, LOOKUP])
    for _ in range({"child": 1, "grandchild": 2}.get(where, 0)):
        agent = agent_for(call("helper", task="Go."), "Done.", tools=[agent.as_tool("helper", "Helps.")])
    if where == "branch":
        agent = agent_for(workflow=Workflow([State("Work", branches=[Branch(agent, into="verdict")])], [], data=Data))
    if where == "action":
        action = tool(lambda _: "Done.", name=name, idempotent=name == "lookup")
        agent = agent_for(workflow=Workflow([State("Work", run=action)], []))
    machine = ChatAgentStateMachine(agent)
    await say(machine, "a")
    if name == "refund" or where == "branch":  # A branch's result is a change to the data.
        with pytest.raises(errors.RewindError) as caught:
            await machine.rewind("a")
        assert ("idempotent" in str(caught.value)) == (name == "refund") and machine.history
    await machine.rewind("a", force=name == "refund" or where == "branch")
    assert machine.history == ()


@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_tool_that_was_cut_off_may_have_run(idempotent):
    gate = Gate()
    machine = machine_for(call("slow"), tools=[tool(lambda: gate(), name="slow", idempotent=idempotent)])
    await machine.submit("a", message_id="a")
    await gate.reached.wait()
    await machine.cancel()
    with suppress(errors.RewindError):
        await machine.rewind("a")
    assert bool(machine.history) != idempotent


@pytest.mark.parametrize("ending", ["answered", "cancelled"])
async def test_an_edit_does_not_repeat_a_refund_that_is_idempotent_only_by_its_key(ending):
    gate, keys = Gate(), []

    async def refund(context: Context):
        keys.append(context.idempotency_key)
        await gate()

    machine = machine_for(call("refund"), "Done.", tools=[tool(refund, idempotent=True)])
    await machine.submit("a", message_id="a")
    await gate.reached.wait()
    await machine.cancel() if ending == "cancelled" else gate.open()
    await machine.wait_until_idle()
    with pytest.raises(errors.RewindError, match="only under the same key"):
        await machine.rewind("a")


async def test_a_paused_conversation_is_edited_only_after_a_cancel():
    machine = machine_for(call("risky"), tools=[RISKY])
    await say(machine, "a")
    for edit in (machine.rewind("a", force=True), machine.regenerate()):
        with pytest.raises(errors.BusyError, match="AwaitingApproval"):
            await edit
    await machine.cancel()
    await machine.rewind("a")
    assert machine.history == ()


async def test_force_does_not_reset_a_lock_out():
    @tool(idempotent=True)
    def guess(context: Context):
        context.data.tries += 1

    workflow = Workflow(
        [State("Open", instructions="Ask."), State("Locked", final=True)],
        [Transition("lock", "Open", "Locked", by="auto", guard=lambda data: data.tries >= 2)],
        data=Data,
    )
    machine = machine_for(*[call("guess"), "Wrong."] * 2, tools=[guess], workflow=workflow)
    for text, cause in (("a", "data has changed"), ("b", "moved from 'Open' to 'Locked'")):
        await say(machine, text)
        with pytest.raises(errors.RewindError, match=cause):
            await machine.rewind(text)
        await machine.rewind(text, force=True)
    assert (machine.workflow_state, machine.workflow_data.tries, machine.history) == ("Locked", 2, ())


def confirming(*script):
    workflow = Workflow(
        [
            State("Chat", instructions="Talk."),
            State("Ask", prompt="Ask them."),
            State("Done", instructions="Thank.", final=True),
        ],
        [Transition("ask", "Chat", "Ask"), Transition("confirm", "Ask", "Done", by="user")],
    )
    return machine_for(call("ask"), "Sure?", *script, workflow=workflow)


async def test_a_question_that_was_rewound_can_not_be_confirmed():
    machine = confirming("Really?", "Thanks.")
    await say(machine, "a")
    await machine.rewind("a", force=True)
    await say(machine, "b")
    assert (machine.workflow_state, seen(machine)) == ("Ask", ["b", "Ask them."])
    await say(machine, "yes")
    assert machine.workflow_state == "Done"


async def test_added_words_confirm_nothing_and_their_rewind_keeps_the_question():
    machine = confirming("Thanks.")
    await say(machine, "a")
    await machine.add_message("yes", message_id="added")
    assert machine.workflow_state == "Ask"
    await machine.rewind("added")
    await say(machine, "yes")
    assert machine.workflow_state == "Done"


@pytest.mark.parametrize("policy", ["summary", "window", "trim"])
async def test_what_the_model_sees_after_a_rewind_is_as_if_the_messages_had_never_been(policy):
    def answer(request):
        is_long = policy == "trim" and len(request.messages) > 5
        return errors.ContextOverflowError("long") if is_long else "ok"

    async def view_after(*rewound):
        writer = ScriptedModel([lambda request: request.messages[0].text], repeat=True)
        memory = {"summary": Summary(after_tokens=0, keep_turns=0, model=writer), "window": Window(tokens=40)}
        machine = machine_for(answer, repeat=True, memory=memory.get(policy))
        await say(machine, "a", "b", *rewound)
        if rewound:
            await machine.rewind(rewound[0])
        await say(machine, "edit")
        return seen(machine)

    assert await view_after("secret", "x" * 200, "y", "z") == await view_after()


async def test_steering_and_withdrawn_messages_can_be_rewound():
    gate = Gate()
    machine = machine_for([gate, call("lookup")], echo, echo, echo, tools=[LOOKUP])
    await machine.submit("a", message_id="a")
    await gate.reached.wait()
    await machine.submit("steer", message_id="steer", when_busy="steer")
    gate.open()
    await machine.wait_until_idle()
    assert shown(machine) == [("a", "answered", ["a", "", "found"]), ("steer", "answered", ["steer", "re: steer"])]
    await (await machine.submit("gone", message_id="gone")).cancel()
    await say(machine, "b")
    await machine.rewind("gone")
    assert [each.message_id for each in machine.exchanges] == ["a", "steer"]
    await machine.rewind("steer")
    assert (await machine.regenerate()).text == "re: found"


async def test_edits_reach_other_hosts_forks_and_exports(tmp_path):
    agent = agent_for(echo, repeat=True)
    async with AgentHost(agent, store=SQLiteStore(tmp_path / "db")) as one:
        async with AgentHost(agent, store=SQLiteStore(tmp_path / "db")) as other:
            machine, stale = await one.open("c"), await other.open("c")
            await machine.import_history([{"role": "user", "content": "old"}, {"role": "assistant", "content": "Hm."}])
            await machine.regenerate()
            await machine.process_message("a", files=[PNG], message_id="a")
            await machine.process_message("b", files=[PNG], message_id="b")
            await stale.rewind("b")
        await one.archive.fork("c", "fork")
        with (tmp_path / "export").open("wb") as file:
            await one.archive.export("c", file)
        await one.archive.import_file(tmp_path / "export", "copy")
        for id in ("c", "fork", "copy"):
            machine = await one.open(id)
            await machine.regenerate()
            assert shown(machine) == [(None, "answered", ["old", "re: old"]), ("a", "answered", ["a", "re: a"])]
            assert requests(machine)[-1].messages[-1].images


async def test_every_tool_of_format_1_counts_as_a_side_effect(tmp_path):
    store = SQLiteStore(shutil.copy(Path(__file__).parents[1] / "stores/formats/1.db", tmp_path))
    async with AgentHost(rich.rich_agent([], renamed=True)[0], store=store) as host:
        machine = await host.open("rich")
        with pytest.raises(errors.RewindError, match="not known to be idempotent"):
            await machine.rewind(machine.exchanges[1].message_id)
        await machine.rewind(machine.exchanges[1].message_id, force=True)
        assert texts(machine.history) == ["Hello", "Hi"]


# Regenerating.


async def test_a_regeneration_repeats_only_the_last_model_call():
    settings = ModelSettings(tool_choice="required")
    machine = machine_for(call("refund"), "One.", "Two.", "Three.", tools=[REFUND], settings=settings)
    await machine.process_message("a", message_id="a", instructions="Be odd.", metadata={"who": "ada"})
    for _ in range(2):
        assert texts((await machine.regenerate(message_id="r")).messages) == ["Two."]
    assert requests(machine)[-1] == requests(machine)[-2]
    async with machine.stream_regeneration(message_id="s") as stream:
        assert "".join([each.text async for each in stream if isinstance(each, events.TextDelta)]) == "Three."
    assert shown(machine) == [("a", "answered", ["a", "", "refunded", "Three."])]
    assert machine.exchanges[0].reply_id == "s"
    assert (await journal(machine, events.MessageAccepted))[-1].metadata == {"who": "ada"}
    assert (await machine.process_message("a", message_id="a")).text == "One."
    assert len(await journal(machine, events.ToolStarted)) == 1


async def test_a_regeneration_goes_on_with_a_turn_that_failed_or_was_cancelled():
    gate = Gate()
    machine = machine_for(call("refund"), ModelError("no"), ["Half", gate], "Whole.", tools=[REFUND])
    with pytest.raises(ModelError):
        await say(machine, "a")
    assert machine.exchanges[0].error.kind == "ModelError"
    ticket = await machine.submit_regeneration()
    await gate.reached.wait()
    await ticket.cancel()
    assert shown(machine) == [("a", "cancelled", ["a", "", "refunded", "Half"])]
    await machine.regenerate()
    assert shown(machine) == [("a", "answered", ["a", "", "refunded", "Whole."])]


@pytest.mark.parametrize("cause", ["data has changed", "moved"])
async def test_an_answer_that_the_workflow_acted_on_is_not_regenerated(cause):
    states = [State("Judge", instructions="Judge.", into=None if cause == "moved" else "verdict")]
    moves = [Transition("next", "Judge", "End", by="auto" if cause == "moved" else "app")]
    machine = machine_for("No.", workflow=Workflow([*states, State("End", final=True)], moves, data=Data))
    await say(machine, "a")
    with pytest.raises(errors.RewindError, match=cause):
        await machine.regenerate()
    assert texts(machine.history) == ["a", "No."]


async def test_a_question_is_regenerated_with_no_second_prompt_and_confirmed_only_once_it_is_there():
    machine = confirming(ModelError("no"), "Really?", ModelError("no"), "Now?", "Thanks.")
    await say(machine, "a")
    with pytest.raises(ModelError):
        await machine.regenerate()
    await machine.regenerate()
    assert texts(machine.history)[-2:] == ["Ask them.", "Really?"] and seen(machine).count("Ask them.") == 1
    with pytest.raises(ModelError):
        await machine.regenerate()
    assert (await machine.process_message("yes")).workflow_state == "Ask"
    assert (await machine.process_message("yes")).workflow_state == "Done"


async def test_a_regeneration_does_not_repeat_an_action_that_was_cut_off():
    gate = Gate()
    machine = machine_for(workflow=Workflow([State("Work", run=gate)], []))
    await machine.submit("a")
    await gate.reached.wait()
    await machine.cancel()
    with pytest.raises(errors.ResumeError):
        await machine.regenerate()


async def test_what_can_not_be_regenerated():
    machine = machine_for("Hi.", hooks=Hooks(turn_start=lambda _, text: Cancel("No.") if text == "bad" else None))
    with pytest.raises(errors.InputError, match="nothing to regenerate"):
        await machine.regenerate()
    await machine.process_message("a", hooks=Hooks())
    with pytest.raises(errors.InputError, match="Pass them"):
        await machine.regenerate()
    await machine.add_message("A note.", role="assistant")
    with pytest.raises(errors.InputError, match="nothing to regenerate"):
        await machine.regenerate()
    with pytest.raises(errors.TurnCancelledError):
        await machine.add_message("bad")
    with pytest.raises(errors.InputError, match="withheld"):
        await machine.regenerate()
    with pytest.raises(errors.InputError, match="Unknown option 'files'"):
        await machine.regenerate(files=[PNG])


# Adding words, and ids.


async def test_added_words_wait_their_turn_and_call_no_model():
    machine, answers = machine_for([call("lookup"), call("risky")], "Done.", tools=[LOOKUP, RISKY]), []
    machine.set_response_callback(lambda reply: answers.append(reply.text))
    await machine.add_message("Welcome.", role="assistant", message_id="w")
    await say(machine, "a")
    for _ in range(2):
        ticket = await machine.add_message("Noted.", message_id="n")
    assert shown(machine) == [
        ("w", "answered", ["Welcome."]),
        ("a", "paused", ["a", "", "found"]),
        ("n", "queued", ["Noted."]),
    ]
    await machine.approve(machine.exchanges[1].pending_approvals[0].id)
    assert (await ticket).text == ""
    assert texts(machine.history)[-3:] == ["done", "Done.", "Noted."] and answers == ["Done."]
    with pytest.raises(errors.InputError, match="role must be"):
        await machine.add_message("x", role="system")


async def test_a_tool_may_add_a_message():
    async def note():
        await machine.add_message("A note.", role="assistant")

    machine = machine_for(call("note"), "Done.", tools=[note])
    await say(machine, "a")
    await machine.wait_until_idle()
    assert texts(machine.history)[-2:] == ["Done.", "A note."]


async def test_an_id_belongs_to_one_message():
    machine = machine_for("Hello.")
    for _ in range(2):
        await machine.process_message("Hi", files=[PNG], message_id="1")
    for again, cause in (
        (machine.submit("Bye", files=[PNG], message_id="1"), "other text"),
        (machine.submit("Hi", files=[PNG + b"x"], message_id="1"), "other attachments"),
        (machine.add_message("Hi", files=[PNG], message_id="1"), "another request"),
        (machine.regenerate(message_id="1"), "another request"),
    ):
        with pytest.raises(errors.ReusedIdError, match=cause):
            await again


async def test_a_stream_that_is_sent_again_replays_its_events_and_deltas():
    async def read():
        async with machine.stream("a", message_id="a") as stream:
            return [event async for event in stream], stream.reply

    machine = machine_for(call("lookup"), AssistantMessage("Hello.", reasoning="Hm."), "Bye.", tools=[LOOKUP])
    first = await read()
    await say(machine, "b")
    assert await read() == first
    assert [each.text for each in first[0] if isinstance(each, events.Delta)] == ["Hm.", "Hello."]
