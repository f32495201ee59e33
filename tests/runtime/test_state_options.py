"""`into`, `by="user"`, a state's memory, and deadlines that the data decides."""

import asyncio
from datetime import UTC, datetime, timedelta
from enum import Enum, StrEnum

import pytest
from pydantic import BaseModel, Field

from agent_fsm import (
    AgentHost,
    Cancel,
    ChatAgentStateMachine,
    Context,
    History,
    Hooks,
    MemoryStore,
    Query,
    State,
    Summary,
    Transition,
    Workflow,
    errors,
    events,
    only_after,
    tool,
)
from agent_fsm.testing import FakeClock, ScriptedModel, call
from tests.support import Gate, agent_for, echo, journal, machine_for, requests, texts, triggers

DAY = 86400
END = State("End", final=True)


class Verdict(BaseModel):
    passed: bool = False


class Data(BaseModel):
    draft: str = Field("", max_length=10)
    verdict: Verdict | None = None
    due: datetime | None = None
    seconds: float | None = None


JUDGED = Workflow(
    [
        State("Write", prompt="Write.", into="draft"),
        State("Judge", prompt="Judge.", output_type=Verdict, into="verdict"),
        END,
    ],
    [
        Transition("written", "Write", "Judge", by="auto"),
        Transition("publish", "Judge", "End", by="auto", guard=lambda data: data.verdict.passed),
        Transition("redo", "Judge", "Write", by="auto"),
    ],
    data=Data,
)


async def test_an_answer_is_written_with_its_own_commit_before_guards_are_read():
    machine = machine_for("bad", '{"passed": false}', "good", "junk", '{"passed": true}', workflow=JUDGED)
    assert (await machine.start()).workflow_state == "End"
    assert machine.workflow_data == Data(draft="good", verdict=Verdict(passed=True))
    stored = await journal(machine)
    writes = [(type(stored[e.seq - 2]), e.continues) for e in stored if isinstance(e, events.DataChanged)]
    assert writes == [(events.ModelResponded, True)] * 4


async def test_a_verdict_that_ends_the_turn_is_its_output_and_no_part_of_its_text():
    states = [State("Say", instructions="Help."), JUDGED.states["Judge"], END]
    moves = [Transition("said", "Say", "Judge", by="auto"), Transition("judged", "Judge", "End", by="auto")]
    machine = machine_for("Try tea.", '{"passed": true}', workflow=Workflow(states, moves, data=Data))
    reply = await machine.process_message("Help.")
    assert (reply.text, reply.output) == ("Try tea.", Verdict(passed=True))


async def test_a_verdict_that_ends_a_childs_turn_is_its_result():
    judge = agent_for("good", '{"passed": true}', workflow=JUDGED).as_tool("judge", "Judges.")
    reply = await machine_for(call("judge", task="Go."), "Done.", tools=[judge]).process_message("Judge.")
    assert reply.tool_results[0].text == '{"passed": true}'


async def test_an_answer_that_its_field_refuses_is_a_failure():
    machine = machine_for("Far too long a draft.", workflow=JUDGED)
    with pytest.raises(errors.OutputError, match=r"'Write' can't be written to 'draft'.* at most 10"):
        await machine.start()
    assert (machine.workflow_state, machine.workflow_data.draft) == ("Write", "")


async def test_prompts_and_corrections_are_told_from_the_users_words_also_in_a_copy(tmp_path):
    async with AgentHost(agent_for("good", "junk", '{"passed": true}', workflow=JUDGED)) as host:
        await (await host.open("c")).process_message("Write.")
        given = await host.open("given")
        await given.import_history((await host.open("c")).history)
        for id in ("c", "given"):
            with (tmp_path / id).open("wb") as file:
                await host.archive.export(id, file)
            copy = await host.open(await host.archive.import_file(tmp_path / id, f"{id} again"))
            sources = [message.source for message in copy.history if message.role == "user"]
            assert sources == [None, "prompt", "prompt", "correction"]


def confirming(*more, guard=None, **ask):
    states = [State("Ask", **(ask or {"instructions": "Ask."})), State("Pay", run=lambda _: "Paid.", final=True), END]
    moves = [Transition("yes", "Ask", "Pay", by="user", guard=guard), Transition("late", "Ask", "End", after=60)]
    return Workflow(states, [*moves, *more], data=Data)


@pytest.mark.parametrize("ask", [{}, {"prompt": "Ask."}, {"run": lambda _: "Sure?"}])
async def test_the_message_after_the_answer_moves_before_the_model_is_called_also_after_a_restart(ask):
    store = MemoryStore()
    for script, text, expected in [(["Sure?"], "Buy", ("Sure?", "Ask")), ([], "Yes", ("Paid.", "Pay"))]:
        async with AgentHost(agent_for(*script, workflow=confirming(**ask)), store=store) as host:
            machine = await host.open("c")
            reply = await machine.process_message(text)
            assert (reply.text, (await machine.start()).workflow_state) == expected


@pytest.mark.parametrize("when_busy", ["queue", "steer", "interrupt"])
async def test_a_message_that_was_sent_before_the_answer_does_not_count(when_busy):
    gate = Gate()
    machine = machine_for([gate, "Sure?"], "Sure?", workflow=confirming())
    await machine.submit("Buy")
    await gate.reached.wait()
    early = await machine.submit("Yes", when_busy=when_busy)
    gate.open()
    assert (await early).workflow_state == "Ask"
    assert (await machine.process_message("Yes")).text == "Paid."


@pytest.mark.parametrize(("when_busy", "expected"), [("steer", "Pay"), ("queue", "Ask")])
async def test_a_message_counts_only_while_the_answer_before_it_is_the_latest(when_busy, expected):
    first, second = Gate(), Gate()
    script = [first, "Sure?"], call("work"), "Twice as much. Sure?", "Sure?"
    machine = machine_for(*script, tools=[tool(second.__call__, name="work")], workflow=confirming())
    await machine.submit("Buy")
    await first.reached.wait()
    await machine.submit("Make it two")
    first.open()
    await second.reached.wait()
    ticket = await machine.submit("Yes", when_busy=when_busy)
    second.open()
    assert (await ticket).workflow_state == expected


async def test_an_invalid_answer_a_blocked_message_and_a_late_one_do_not_count():
    gate, clock = Gate(), FakeClock()
    hooks = Hooks(turn_start=lambda _, text: Cancel("No.") if text == "Blocked" else None)
    script = "junk", [gate, errors.ModelError("Down.")], "{}", "Too late."
    machine = ChatAgentStateMachine(
        agent_for(*script, hooks=hooks, workflow=confirming(output_type=Verdict)), clock=clock
    )
    await machine.submit("Buy")
    await gate.reached.wait()
    ticket = await machine.submit("Yes")
    gate.open()
    assert (await ticket).workflow_state == "Ask"
    await asyncio.gather(machine.process_message("Blocked"), return_exceptions=True)
    assert (await machine.start()).workflow_state == "Ask"
    clock._now += 60
    await asyncio.gather(machine.process_message("Yes"), return_exceptions=True)
    assert triggers(machine, "workflow") == ["late"]


async def test_the_guard_of_a_users_move_is_read_when_the_message_comes():
    def draft(context: Context):
        context.data.draft = "ready"

    machine = machine_for("What?", call("draft"), "Sure?", tools=[draft], workflow=confirming(guard=lambda d: d.draft))
    assert [(await machine.process_message(text)).text for text in ("Buy", "Tea", "Yes")] == ["What?", "Sure?", "Paid."]


@pytest.mark.parametrize("kind", ["function", "summary"])
async def test_a_states_memory_replaces_the_agents(kind):
    summary = Summary(after_tokens=0, keep_turns=0, model=ScriptedModel(["So far."]))
    states = [State("A"), State("B", memory=summary if kind == "summary" else lambda messages: messages[-1:])]
    moves = [Transition("swap", *pair, by="app") for pair in ("AB", "BA")]
    machine = machine_for(echo, repeat=True, workflow=Workflow(states, moves))
    for text in "123":
        await machine.process_message(text)
        await machine.fire("swap")
    shown = [texts(request.messages) for request in requests(machine)]
    assert [len(each) for each in shown] == [1, 1 + (kind == "summary"), 5]
    with pytest.raises(errors.ChartError, match="'A' needs a Window"):
        agent_for(workflow=Workflow([State("A", memory=Summary)]))


@pytest.mark.parametrize("where", ["run", "on_exit", "on_enter"])
async def test_a_daily_run_does_not_drift_whichever_action_says_when_it_is_due(where):
    clock = FakeClock(10 * DAY)

    def plan(context):
        context.data.due = (context.data.due or datetime.fromtimestamp(10 * DAY, UTC)) + timedelta(days=1)

    work = State("Work", **{"run": lambda _: None, **({} if where == "on_enter" else {where: plan})})
    sleep = State("Sleep", on_enter=plan if where == "on_enter" else None)
    moves = [Transition("rest", "Work", "Sleep", by="auto"), Transition("wake", "Sleep", "Work", after=lambda d: d.due)]
    async with AgentHost(agent_for(workflow=Workflow([work, sleep], moves, data=Data)), clock=clock) as host:
        machine = await host.open("c")
        await machine.start()
        for day in (1, 2, 3):
            await clock.advance(DAY + 100)
            await machine.wait_until_idle()
            assert triggers(machine, "workflow").count("wake") == day
            assert (await host.store.deadlines())[0].deadline == (11 + day) * DAY


class Wait(BaseModel):
    seconds: float | None


async def waiting(after, seconds):
    parent = State("P", states=[State("A"), State("B")])
    moves = [
        Transition("wait", "Start", "P", by="app", payload=Wait),
        Transition("on", "A", "B", by="app", payload=Wait),
        Transition("late", "P", "End", after=after),
    ]
    clock = FakeClock()
    agent = agent_for(workflow=Workflow([State("Start"), parent, END], moves, data=Data))
    machine = ChatAgentStateMachine(agent, clock=clock)
    await machine.fire("wait", {"seconds": seconds})
    return machine, clock


@pytest.mark.parametrize(
    ("first", "then", "expected"), [(10, 99, "End"), (11, 1, "B"), (None, 1, "B"), (10, None, "B")]
)
async def test_a_deadline_is_computed_on_entry_from_the_payload_and_none_is_no_deadline(first, then, expected):
    machine, clock = await waiting(lambda data: data.seconds, first)
    await machine.fire("on", {"seconds": then})
    await clock.advance(10)
    await machine.wait_until_idle()
    assert machine.workflow_state == expected


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (lambda _: 1 / 0, "raised ZeroDivisionError"),
        (lambda _: "soon", "gave a str"),
        (lambda _: float("inf"), "finite"),
    ],
)
async def test_an_after_function_that_gives_no_time_is_an_error(after, cause):
    with pytest.raises(errors.CallbackError, match=f"after function of 'late' .*{cause}"):
        await waiting(after, 1)


@pytest.mark.parametrize("base", [(StrEnum,), (str, Enum)])
async def test_names_may_be_members_of_a_string_enum(base, store):
    class Name(*base):
        FLOW, ASK, ASIDE, LEAVE, BACK = "flow", "ask", "aside", "leave", "back"

    workflow = Workflow(
        [State(Name.FLOW, states=[State(Name.ASK)]), State(Name.ASIDE)],
        [
            Transition(Name.LEAVE, [Name.FLOW], Name.ASIDE),
            Transition(Name.BACK, Name.ASIDE, History(Name.FLOW), by="app"),
        ],
        rules=[only_after(Name.ASIDE, Name.ASK)],
    )
    async with AgentHost(agent_for(call("leave"), echo, workflow=workflow), store=store) as host:
        machine = await host.open("c")
        assert (await machine.process_message("Go.")).workflow_state == Name.ASIDE
        assert [each.id for each in await store.list(Query(workflow_state=Name.ASIDE))] == ["c"]
        assert (await machine.fire(Name.BACK)).workflow_state == Name.ASK
        assert "Name." not in f"{machine.diagram()} {machine.history} {await store.read('c')}"


def acting(action):
    return machine_for(workflow=Workflow([State("Only", run=action)], data=Data))


@pytest.mark.parametrize("result", [{"draft": "new"}, Data(draft="new")])
async def test_an_action_that_returns_new_data_is_told_where_to_write_it(result):
    with pytest.raises(errors.CallbackError, match=r"new data for \['draft'\].*context.data"):
        await acting(lambda _: result).process_message("Go.")


async def test_an_action_may_replace_the_data_and_return_what_it_wrote():
    def replace(context):
        context.data = context.data.model_copy(update={"draft": "new"})
        return context.data

    machine = acting(replace)
    await machine.process_message("Go.")
    assert machine.workflow_data == Data(draft="new")
    assert (await acting(lambda _: {"draft": "x", "receipt": 1}).process_message("Go.")).text == ""
    with pytest.raises(errors.CallbackError, match="takes a Data, not a dict"):
        await acting(lambda context: setattr(context, "data", {})).process_message("Go.")
