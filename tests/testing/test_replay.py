import codecs
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from agent_fsm import (
    AgentHost,
    Archive,
    Branch,
    Cancel,
    ChatAgentStateMachine,
    Context,
    Deny,
    Hooks,
    Limits,
    MemoryStore,
    ModelError,
    Price,
    State,
    Transition,
    Window,
    Workflow,
    errors,
    tool,
)
from agent_fsm.testing import Coverage, FakeClock, call, replay
from tests import rich
from tests.cli.shell import HOSTILE
from tests.support import Gate, agent_for, machine_for, texts

FORMATS = Path(__file__).parents[1] / "stores/formats"


class Case(BaseModel):
    tier: int = 0


class Other(BaseModel):
    level: int = 0


def shop(*script, ran=None, tier=1, target="Known", timeout=60, refund=None, **settings):
    """Without a script, any call to its model fails, and so does any tool or action."""

    def sign_in(context: Context) -> str:
        ran.append("sign_in")
        context.data.tier = 1
        return "Signed in."

    def pay(amount: int) -> str:
        ran.append("pay")
        return "Paid."

    states = [
        State("New", tools=[sign_in]),
        State(target, tools=[refund or tool(pay, name="refund")], on_enter=lambda _: ran.append("enter")),
        State("Done", final=True),
    ]
    transitions = [
        Transition("verify", "New", target, by="auto", guard=lambda case: case.tier >= tier),
        Transition("expire", target, "New", after=timeout, guard=lambda case: True),
        Transition("close", target, "Done"),
    ]
    renamed = {"Known": target} if target == "Member" else {}
    workflow = Workflow(states, transitions, data=Case, renamed=renamed)
    return agent_for(*script, **{"instructions": "Help.", "workflow": workflow, **settings})


@pytest.fixture
async def refunded():
    script = [call("sign_in"), "Welcome.", call("refund", amount=500), "Refunded."]
    machine = ChatAgentStateMachine(shop(*script, ran=[]), clock=(clock := FakeClock()))
    await machine.process_message("I am Ada.")
    await clock.advance(30)
    await machine.process_message("Refund me.")
    return machine


def deny(*_):
    return Deny("Too much.")


def small(amount: int = Field(le=100)) -> str:
    raise AssertionError


async def test_the_same_agent_repeats_it_with_nothing_run(refunded):
    result = await replay(agent := shop(), refunded)
    assert (result.divergence, result.prompt_changes, str(result)) == (None, (), "Nothing differs.")
    assert result.history == refunded.history
    assert agent.model.requests == []


@pytest.mark.parametrize(
    ("change", "title", "now"),
    [
        ({"hooks": Hooks(before_tool=deny)}, "a call is now refused: sign_in", "Too much."),
        ({"refund": tool(small, name="refund")}, "a call is now refused: refund", "less than or equal to 100"),
        ({"refund": tool(small, name="other")}, "a call is now refused: refund", "There is no tool 'refund'"),
        (
            {"refund": tool(lambda amount: 1, name="refund", needs_approval=True)},
            "a call now needs approval: refund",
            "waits for approval",
        ),
        ({"tier": 2}, "another state: not Known", "model: 'Welcome.'|the model is called"),
        ({"target": "Other"}, "another state: Other", "New --verify--> Other"),
        ({"timeout": 10}, "a deadline now passes: expire", "'expire' passes"),
        ({"max_steps": 1}, "another outcome: LimitError", "limit of 1 steps"),
        ({"limits": Limits(tokens=1)}, "another outcome: LimitError", "limit of 1 tokens"),
        ({"hooks": Hooks(turn_start=lambda *_: Cancel("No."))}, "another outcome: TurnCancelledError", "No."),
        ({"hooks": Hooks(before_tool=lambda *_: 1 / 0)}, "another outcome: CallbackError", "before_tool.*by zero"),
        ({"hooks": Hooks(after_model=lambda *_: Cancel("Rude."))}, "another outcome: TurnCancelledError", "Rude."),
        ({"limits": Limits(result_chars=5)}, "another result: sign_in", "Truncated"),
        ({"output_type": Case}, "an answer is now invalid", "sent back"),
        (
            {"hooks": Hooks(before_tool=lambda _, c: replace(c, arguments=c.arguments.replace("500", "5")))},
            "a call has other arguments: refund",
            '"amount":5}',
        ),
        ({"hooks": Hooks(after_tool=lambda _, r: replace(r, text="***"))}, "another result: sign_in", r"\*\*\*"),
        ({"hooks": Hooks(after_model=lambda _, m: replace(m, text="Hi."))}, "another reply", "Hi."),
    ],
)
async def test_the_first_difference_is_named(refunded, change, title, now):
    found = (await replay(shop(**change), refunded)).divergence
    assert found.title == title
    with pytest.raises(AssertionError, match=now):
        raise AssertionError(found.replayed)


async def test_a_divergence_reads_as_a_timeline(refunded):
    found = (await replay(shop(refund=tool(small, name="refund")), refunded)).divergence
    assert str(found).replace(refunded.id, "c").splitlines() == [
        "At event 22 of 'c', a call is now refused: refund",
        "    1 user: 'I am Ada.'",
        "    5 the workflow starts in 'New'",
        "    6 model: calls sign_in",
        "    7 sign_in runs with {}",
        "    9 sign_in returns 'Signed in.'",
        "   10 New --verify--> Known",
        "   12 the on_enter of 'Known' runs",
        "   13 the on_enter is done",
        "   14 model: 'Welcome.'",
        "   15 the turn is answered",
        "   17 user: 'Refund me.'",
        "   21 model: calls refund",
        '  was refund runs with {"amount":500}',
        "  now refund is refused: 'Not run: the arguments are not valid. "
        "amount: Input should be less than or equal to 100'",
    ]


async def test_a_changed_prompt_is_reported_apart(refunded):
    def pay(amount: int) -> str:
        """Give money back."""

    result = await replay(shop(instructions="Help, briefly.", refund=tool(pay, name="refund")), refunded)
    assert result.divergence is None
    assert [change.what for change in result.prompt_changes] == ["instructions", "tool refund"]
    assert "  -Help.\n  +Help, briefly." in str(result)


async def test_a_renamed_state_is_the_same_state(refunded):
    assert (await replay(shop(target="Member"), refunded)).divergence is None


async def test_a_deadline_is_replayed_by_the_recorded_time():
    machine = ChatAgentStateMachine(shop(call("sign_in"), "Welcome.", ran=[]), clock=(clock := FakeClock()))
    await machine.process_message("I am Ada.")
    await clock.advance(61)
    await machine.wait_until_idle()
    assert (await replay(shop(), machine)).divergence is None
    assert (await replay(shop(timeout=120), machine)).divergence.cause == "a deadline no longer passes"


async def test_a_deadline_that_passed_while_a_turn_had_no_process_goes_before_its_model_call():
    workflow = Workflow(
        [State("Busy", instructions="Work."), State("Late", run=lambda _: "Too late.", final=True)],
        [Transition("hurry", "Busy", "Late", after=60)],
    )
    gate, clock, store = Gate(), FakeClock(), MemoryStore()
    agent = agent_for(gate, workflow=workflow)
    dying = AgentHost(agent, store=store, clock=clock)
    await (await dying.open("c")).submit("Go.")
    await gate.reached.wait()
    await dying.aclose(grace=0)
    await clock.advance(61)
    async with AgentHost(agent, store=store, clock=clock) as host:
        await host.recover()
        await (await host.open("c")).wait_until_idle()
    journal = await store.read("c")
    assert "hurry" in [getattr(event, "trigger", None) for event in journal[-8:]]
    assert (await replay(agent, journal)).divergence is None


async def test_a_time_limit_is_too():
    gate, clock, limits = Gate(), FakeClock(), Limits(seconds=5)
    machine = ChatAgentStateMachine(agent_for(gate, limits=limits), clock=clock)
    await machine.submit("Go.")
    await gate.reached.wait()
    await clock.advance(6)
    await machine.wait_until_idle()
    assert (await replay(agent_for(limits=limits), machine)).divergence is None
    assert (await replay(agent_for(), machine)).divergence.replayed == "the model is called"


async def test_every_prefix_of_a_journal_with_every_event_replays():
    store, effects = MemoryStore(), []
    await rich.play(lambda agent: AgentHost(agent, store=store), [])
    agent, journal = rich.rich_agent(effects, renamed=True)[0], await store.read("rich")
    for id in ("rich", "left", "fork"):
        result = await replay(agent, id, store=store)
        assert result.divergence is None and not result.notes, str(result)
    for length in range(1, len(journal), 3):
        result = await replay(agent, journal[:length])
        assert result.divergence is None, str(result)
    assert "lacks its journal" in result.notes[0]
    assert effects == agent.model.requests == []


async def test_a_fork_at_any_event_replays():
    store = MemoryStore()
    await rich.play(lambda agent: AgentHost(agent, store=store), [])
    agent = rich.rich_agent([], renamed=True)[0]
    for event in await store.read("rich"):
        if not event.continues and event.seq % 3 != 1:
            await Archive(store).fork("rich", id := f"at-{event.seq}", at=event.seq)
            result = await replay(agent, id, store=store)
            assert result.divergence is None, str(result)


@pytest.mark.parametrize("point", ["after_model", "after_tool"])
async def test_taking_away_a_hook_that_withheld_something_is_a_divergence(point):
    tools, hooks = [tool(lambda: "Secret.", name="find")], Hooks(hold_answer=True, **{point: lambda *_: Cancel("No.")})
    machine = machine_for(call("find"), tools=tools, hooks=hooks)
    with pytest.raises(errors.TurnCancelledError):
        await machine.process_message("Go.")
    kept = await replay(agent_for(tools=tools, hooks=hooks), machine)
    assert kept.divergence is None and "not stored" in kept.notes[0]
    assert (await replay(agent_for(tools=tools), machine)).divergence.cause == "a hook is gone"


async def test_a_shorter_timeout_a_smaller_memory_and_a_renamed_field_are_found(refunded):
    async def slow():
        await clock.advance(3)

    machine = ChatAgentStateMachine(agent_for(call("slow"), "Done.", tools=[slow]), clock=(clock := FakeClock()))
    await machine.process_message("Go.")
    assert (await replay(agent_for(tools=[tool(slow, timeout=4)]), machine)).divergence is None
    assert "2 seconds" in (await replay(agent_for(tools=[tool(slow, timeout=2)]), machine)).divergence.replayed

    (change,) = (await replay(shop(memory=Window(turns=0)), refunded)).prompt_changes
    assert change.diff == "+fewer messages are in view"

    flow = shop().workflow
    other = Workflow(
        list(flow.states.values()), [replace(each, guard=lambda _: False) for each in flow.transitions], data=Other
    )
    assert "writes to 'tier'" in (await replay(shop(workflow=other), refunded)).notes[0]


async def test_a_messages_own_output_type_gives_a_note():
    machine = machine_for("No JSON.", '{"tier": 1}')
    await machine.process_message("Go.", output_type=Case)
    result = await replay(agent_for(), machine)
    assert result.divergence is None and "not stored" in result.notes[0]
    strict = agent_for(hooks=Hooks(turn_start=lambda *_: Cancel("No.")))
    assert (await replay(strict, machine)).divergence.name == "TurnCancelledError"


async def test_a_loop_that_no_recorded_action_ends_is_given_up():
    states = [State("Work", run=lambda _: 1 / 0), State("Done", final=True)]
    moves = [Transition("end", "Work", "Done", by="auto", guard=lambda case: case.tier)]
    moves.append(Transition("again", "Work", "Work", by="auto"))
    agent = agent_for(workflow=Workflow(states, moves, data=Case, max_laps=None))
    assert "without end" in (await replay(agent, MESSAGES[2:])).divergence.replayed


async def test_an_export_in_format_1_replays_up_to_a_change():
    result = await replay(rich.rich_agent([], renamed=True)[0], FORMATS / "1.jsonl")
    assert result.divergence.recorded == "the on_exit of 'Open' runs"  # It is its parent's now.
    assert result.divergence.seq > 120


async def test_a_stored_conversation_and_its_export_replay_and_nothing_is_written(store, tmp_path):
    async with AgentHost(shop(call("sign_in"), "Welcome.", ran=[]), store=store) as host:
        await (await host.open("c")).process_message("I am Ada.", files=[b"GIF89a"])
        before = await store.read("c")
        await host.archive.export("c", file := io.BytesIO())
        assert (await replay(shop(tier=2), "c", store=store)).divergence.cause == "another state"
        assert (await replay(shop(), "c", store=store)).divergence is None
        assert (await store.read("c"), len(await store.list())) == (before, 1)
    (path := tmp_path / "c.jsonl").write_bytes(codecs.BOM_UTF8 + file.getvalue().replace(b"\n", b"\r\n"))
    for export in (path, str(path), file.getvalue(), io.BytesIO(file.getvalue())):
        assert texts((await replay(shop(), export)).history)[-1] == "Welcome."


async def test_a_change_to_a_child_is_found():
    def team(*script, **change):
        child = agent_for(*script, repeat=True, tools=[tool(lambda: "Found.", name="find")], **change)
        states = [State("Fan", branches=[Branch(child, each=lambda _: ["a", "b"])]), State("Ask", instructions="Ask.")]
        workflow = Workflow(states, [Transition("join", "Fan", "Ask", by="auto"), Transition("again", "Ask", "Fan")])
        return agent_for(call("expert", task="c"), "Done.", tools=[child.as_tool("expert", "Ask.")], workflow=workflow)

    machine = ChatAgentStateMachine(team(lambda request: "Here." if request.messages[1:] else call("find")))
    await machine.process_message("Go.")
    changed = await replay(team(instructions="New."), machine)
    assert changed.divergence is None and [each.diff for each in changed.prompt_changes] == ["+New."]
    found = (await replay(team(hooks=Hooks(before_tool=deny)), machine)).divergence
    assert found.title == "a call is now refused: find" and found.conversation.startswith(f"{machine.id}/")


async def test_a_hook_that_edits_is_not_blamed_for_editing_twice():
    def sign(_, said):
        return replace(said, text=f"{said.text} (checked)")

    settings = {"tools": [tool(lambda: "Found.", name="find")], "hooks": Hooks(after_model=sign, after_tool=sign)}
    machine = machine_for(call("find"), "Done.", **settings)
    await machine.process_message("Go.")
    assert (await replay(agent_for(**settings), machine)).divergence is None


async def test_turn_end_hooks_and_models_behind_hooks_are_not_called(refunded):
    judge, ended = agent_for("Fine."), []

    async def guard(_, text):
        await judge.run(text)

    assert (await replay(shop(hooks=Hooks(turn_end=ended.append)), refunded)).divergence is None
    assert (await replay(shop(hooks=Hooks(turn_start=guard)), refunded)).divergence.cause == "a hook needs a model"
    assert judge.model.requests == ended == []


async def test_text_in_a_report_stays_text():
    machine = machine_for(call(HOSTILE[:20]), HOSTILE, instructions=HOSTILE)
    await machine.process_message(HOSTILE)
    report = str(await replay(agent_for(max_steps=1), machine))
    assert "title" in report and report.replace("\n", "").isprintable()


# A real model.


async def test_a_real_model_takes_over_and_may_agree(refunded):
    agent = shop(call("refund", amount=500), "In other words.")
    result = await replay(agent, refunded, live_from=17)
    assert result.divergence is None
    assert texts(result.history)[-2:] == ["Paid.", "In other words."]
    assert texts(agent.model.requests[0].messages)[-2:] == ["Welcome.", "Refund me."]


async def test_a_real_model_that_differs_finishes_its_turn_and_runs_no_tool(refunded):
    result = await replay(shop("Sorry.", refund=tool(small, name="refund")), refunded, live_from=22)
    assert result.divergence.cause == "a call is now refused" and texts(result.history)[-1] == "Sorry."
    result = await replay(shop(call("refund", amount=5), "Never said."), refunded, live_from=21)
    assert result.divergence.cause == "another reply" and result.timeline[-1].endswith('refund runs with {"amount":5}')
    assert (result.divergence.recorded[-4:], result.divergence.replayed[-3:]) == ("500}", ":5}")
    result = await replay(shop(ModelError("Down.")), refunded, live_from=21)
    assert "Down." in result.divergence.replayed


# Chat Completions messages.


def asks(name, id="call_1", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": id, "type": "function", "function": function}]}


MESSAGES = [
    {"role": "system", "content": "Help."},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "Hi."},
    {"role": "user", "content": "I am Ada."},
    asks("sign_in"),
    {"role": "tool", "tool_call_id": "call_1", "content": "Signed in."},
    {"role": "user", "content": "Hurry."},
    asks("refund", amount=500),
    {"role": "tool", "tool_call_id": "call_1", "content": "Paid."},
    {"role": "assistant", "content": "Refunded."},
    {"role": "user", "content": "Thanks."},
]
TOOLS = [tool(lambda: 1 / 0, name="sign_in"), tool(lambda amount: 1 / 0, name="refund", needs_approval=True)]


@pytest.mark.parametrize("length", range(1, len(MESSAGES) + 1))
async def test_messages_are_replayed_as_far_as_they_go(length):
    result = await replay(agent_for(tools=TOOLS, instructions="Help."), MESSAGES[:length])
    assert (result.divergence, result.prompt_changes) == (None, ())
    assert texts(result.history) == [each["content"] or "" for each in MESSAGES[1:length]]


async def test_messages_meet_the_charts_guards_through_writes(tmp_path):
    def writes(case, call, result):
        case.tier += call.name == "sign_in"

    assert (await replay(shop(), MESSAGES)).divergence.title == "a call is now refused: refund"
    (path := tmp_path / "chat.json").write_text(json.dumps({"messages": MESSAGES}, indent=2), encoding="utf-8-sig")
    result = await replay(shop(instructions="Sell."), path, writes=writes)
    assert result.divergence is None and result.prompt_changes[0].diff == "-Help.\n+Sell."
    assert list(result.coverage.states) == ["New", "Known"]


async def test_messages_may_split_a_reply_and_hold_calls_that_their_framework_refused():
    failed = {"role": "tool", "tool_call_id": "call_1", "content": "Error: zz is not a valid tool."}
    messages = [MESSAGES[2], {"role": "assistant", "content": "One moment."}, asks("zz"), failed, MESSAGES[9]]
    assert (await replay(agent_for(tools=TOOLS), messages)).divergence is None
    failed["content"] = "Done."
    assert (await replay(agent_for(tools=TOOLS), messages)).divergence.cause == "a call is now refused"


async def test_a_machines_own_history_replays_with_its_moves_and_refusals():
    script = [call("refund", amount=1), call("sign_in"), call("close"), "Bye."]
    machine = ChatAgentStateMachine(shop(*script, ran=[]))
    await machine.process_message("Go.")
    result = await replay(shop(), machine.history, writes=lambda case, *_: setattr(case, "tier", 1))
    assert result.divergence is None and result.history == machine.history


async def test_messages_are_held_to_a_step_limit_only_if_the_agent_chose_one():
    messages = [MESSAGES[2], *MESSAGES[4:6] * 25, MESSAGES[9]]
    result = await replay(agent_for(tools=TOOLS), messages)
    assert result.divergence is None and "26 steps" in result.notes[0]
    assert (await replay(agent_for(tools=TOOLS, max_steps=21), messages)).divergence.name == "LimitError"


@pytest.mark.parametrize(
    ("recording", "words"),
    [
        ([], "empty"),
        (7, "This is a int"),
        ({"chat": []}, "This is a dict"),
        ("no-such-id", "pass store="),
        (b"\xff\xfe", "UTF-8"),
        (b"{}", "not the header"),
        (b"7", "come in a list"),
        ([{"role": "robot", "content": "Hi"}], "Message 0"),
        ([asks("sign_in")], "no user's message"),
    ],
)
async def test_what_is_no_recording_is_refused(recording, words):
    with pytest.raises(errors.InputError, match=words):
        await replay(agent_for(), recording)


# Coverage.


async def test_coverage_has_counts_time_cost_and_what_was_never_taken():
    prices = {"scripted": Price(1_000_000, 0)}
    coverage, clock = Coverage(shop().workflow), FakeClock()
    async with AgentHost(
        shop(call("sign_in"), "Hi.", "Yes.", ModelError("No."), ran=[], prices=prices), clock=clock
    ) as host:
        first, second = await host.open("a"), await host.open("b")
        await first.process_message("One")
        await clock.advance(20)
        await first.process_message("Two")
        with pytest.raises(ModelError):
            await second.process_message("Three")
        for id in "ab":
            coverage.add((await replay(shop(), id, store=host.store)).coverage)
        stored = Coverage()
        stored.add(await host.archive.events("a"))
    new, known = coverage.states["New"], coverage.states["Known"]
    assert (new.visits, new.failures, new.resting, new.usage.cost) == (2, 1, 1, 1)
    assert (known.visits, known.seconds, known.usage.cost) == (1, 20, first.usage.cost - 1)
    assert stored.states["Known"] == known and stored.chart.states == ("New", "Known")
    assert (coverage.unvisited, [edge.trigger for edge in coverage.untaken]) == (["Done"], ["expire", "close"])
    for words in ("2 visits", "1 failed, 1 here now", "20.0 s each", "$1.00", "verify \N{MULTIPLICATION SIGN}1"):
        assert words in coverage.diagram().dot
