import asyncio
import math
import random
from functools import partial
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from agent_fsm import (
    AgentError,
    AgentHost,
    BusyError,
    ChartError,
    ChatAgentStateMachine,
    Context,
    Hooks,
    IllegalTransitionError,
    LimitError,
    Limits,
    ModelError,
    State,
    ToolCall,
    TransientModelError,
    Transition,
    Workflow,
    errors,
    events,
    goal,
    never_after,
    only_after,
    tool,
)
from agent_fsm.testing import ScriptedModel, call
from tests.support import Gate, agent_for, assert_sound, echo, journal, machine_for, requests, texts, triggers, until


class Case(BaseModel):
    customer: str = ""
    reason: str = ""
    notes: list[str] = []


class Why(BaseModel):
    reason: str


def identify(name: str, context: Context[None, Case]):
    context.data.customer = name


def identified(case):
    return bool(case.customer)


def refund():
    return "refunded"


def hours():
    return "9 to 5"


SUPPORT = Workflow(
    [
        State("Identify", instructions="Ask who.", tools=[identify]),
        State("Help", instructions=lambda context: f"Help {context.data.customer}.", tools=[refund]),
        State("Human", when_busy="reject"),
        State("Done", final=True),
    ],
    [
        Transition("verified", "Identify", "Help", guard=identified),
        Transition("escalate", "Help", "Human", payload=Why),
        Transition("hand_back", "Human", "Help", by="app", payload=Why),
        Transition("close", "*", "Done", by="app"),
    ],
    data=Case,
)


def support(*script, **settings):
    return machine_for(*script, workflow=SUPPORT, tools=[hours, refund], instructions="Be kind.", **settings)


def offered(request):
    return [schema.name for schema in request.tools]


async def test_each_state_has_its_own_instructions_tools_and_legal_moves():
    machine = support(call("identify", name="Ada"), call("verified"), call("refund"), "Refunded.")
    changes = machine.subscribe_to_state_changes()
    assert (machine.workflow_state, [move.trigger for move in machine.legal_moves()]) == ("Identify", ["close"])
    reply = await machine.process_message("I am Ada; refund me")
    assert [(request.instructions, offered(request)) for request in requests(machine)[:3]] == [
        ("Be kind.\n\nAsk who.", ["hours", "identify"]),
        ("Be kind.\n\nAsk who.", ["hours", "identify", "verified"]),
        ("Be kind.\n\nHelp Ada.", ["hours", "refund", "escalate"]),
    ]
    assert (reply.text, reply.workflow_state, machine.workflow_data) == ("Refunded.", "Help", Case(customer="Ada"))
    await machine.aclose()
    assert "Identify --verified--> Help" in [str(change) async for change in changes if change.chart == "workflow"]
    assert "verified" in machine.diagram().mermaid and "dequeue" in machine.diagram("lifecycle").mermaid


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (call("verified"), "its guard identified does not hold"),
        (call("escalate", reason="x"), "no such transition leaves it"),
        (call("close"), "no tool 'close'"),
        (call("refund"), "no tool 'refund'"),
    ],
)
async def test_a_refused_move_or_tool_tells_the_model_why(line, why):
    machine = support(line, "ok")
    (result,) = (await machine.process_message("go")).tool_results
    assert result.is_error and why in result.text and machine.workflow_state == "Identify"


async def test_the_move_comes_after_the_steps_other_calls_and_there_is_one_at_most():
    machine = support([call("verified"), call("identify", name="Ada"), call("refund"), call("verified")], "ok")
    results = (await machine.process_message("go")).tool_results
    assert [result.is_error for result in results] == [False, False, True, True]
    assert triggers(machine, "workflow") == ["verified"]


async def escalated(*script):
    steps = (
        [call("identify", name="Ada"), call("verified")],
        call("escalate"),
        call("escalate", reason="angry"),
        "Wait.",
    )
    machine = support(*steps, *script)
    assert "reason: Field required" in (await machine.process_message("go")).tool_results[2].text
    return machine


async def test_payloads_are_validated_and_written_to_the_data():
    machine = await escalated()
    assert (machine.workflow_state, machine.workflow_data.reason) == ("Human", "angry")
    with pytest.raises(errors.InputError, match="reason"):
        await machine.fire("hand_back")
    reply = await machine.fire("hand_back", Why(reason="calm"))
    assert (reply.text, machine.workflow_state, machine.workflow_data.reason) == ("", "Help", "calm")


async def test_a_bad_move_by_the_application_raises_and_changes_nothing():
    machine = support()
    for trigger, why in [
        ("verified", "taken by 'model'"),
        ("clsoe", "Did you mean 'close'"),
        ("hand_back", "Legal now: close"),
    ]:
        with pytest.raises(IllegalTransitionError, match=f"'{trigger}'.*'Identify'.*{why}"):
            await machine.fire(trigger)
    assert await journal(machine) == []
    with pytest.raises(IllegalTransitionError, match="no workflow"):
        await machine_for().fire("close")


async def test_a_state_sets_the_busy_policy():
    gate = Gate()
    machine = await escalated([gate, "ok"], "ok")
    await machine.submit("one")
    with pytest.raises(BusyError):
        await machine.submit("two")
    await machine.submit("three", when_busy="queue")
    gate.open()
    await machine.aclose()


async def test_a_move_fired_during_a_turn_waits_for_the_step_and_a_final_state_takes_no_more_messages():
    gate = Gate()
    machine = support([gate, call("identify", name="Ada")], "Goodbye.")
    first, queued = await machine.submit("one"), await machine.submit("two")
    await gate.reached.wait()
    firing = [asyncio.create_task(machine.fire("close")) for _ in range(2)]
    await until(lambda: machine.queue_size == 3)
    assert machine.workflow_state == "Identify"
    gate.open()
    assert ((await first).text, (await firing[0]).workflow_state, machine.workflow_data.customer) == (
        "Goodbye.",
        "Done",
        "Ada",
    )
    with pytest.raises(IllegalTransitionError):
        await firing[1]
    for refused in (queued, machine.process_message("three")):
        with pytest.raises(errors.WorkflowFinishedError, match="'Done'"):
            await refused
    assert_sound(await journal(machine))


async def test_what_a_tool_writes_counts_only_if_it_succeeds_and_fits():
    async def write(note: str, context: Context):
        context.data.notes.append(note)
        await asyncio.sleep(0)
        if note == "raise":
            raise ValueError
        if note == "spoil":
            context.data.customer = 7

    step = [call("write", note=note) for note in ("a", "raise", "spoil", "b")]
    machine = machine_for(step, "ok", tools=[write], workflow=Workflow([State("Only")], data=Case), tool_concurrency=4)
    assert [result.is_error for result in (await machine.process_message("go")).tool_results] == [
        False,
        True,
        True,
        False,
    ]
    machine.workflow_data.notes.clear()
    assert machine.workflow_data == Case(notes=["a", "b"])


class Till(BaseModel):
    balance: int = 100
    paid: list[bool] = [False, False]
    picks: list[int] = Field([], max_length=1)


@pytest.mark.parametrize(
    ("change", "refused", "expected"),
    [
        (lambda till, n: till.paid.__setitem__(n, True), None, Till(paid=[True, True])),
        (lambda till, n: setattr(till, "balance", till.balance - 10), "balance", Till(balance=90)),
        (lambda till, n: till.picks.append(n), "picks", Till(picks=[0])),
    ],
)
async def test_concurrent_writes_merge_or_the_later_call_is_told_that_it_was_refused(store, change, refused, expected):
    both, heard = asyncio.Barrier(2), []

    async def write(n: int, context: Context):
        till = context.data
        await both.wait()
        await until(lambda: n == 0 or machine.workflow_data != Till())
        change(till, n)

    hooks = Hooks(after_tool=lambda _, result: heard.append(result))
    step, workflow = [call("write", n=0), call("write", n=1)], Workflow([State("Only")], data=Till)
    agent = agent_for(step, "ok", tools=[write], workflow=workflow, tool_concurrency=2, hooks=hooks)
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        first, second = (await machine.process_message("go")).tool_results
    assert heard == [first, second] and (first.is_error, second.is_error) == (False, bool(refused))
    assert not refused or ("refused" in second.text and refused in second.text)
    async with AgentHost(agent, store=store) as host:
        assert (await host.open("c")).workflow_data == expected


async def test_a_chart_that_only_moves_can_be_cancelled():
    moves = [Transition("on", "A", "B", by="auto"), Transition("back", "B", "A", by="auto")]
    machine = machine_for(workflow=Workflow([State("A"), State("B")], moves, max_laps=None))
    ticket = await machine.submit("go")
    await until(lambda: len(machine.state_history) > 200)
    assert await ticket.cancel()


async def test_actions_prompts_code_states_and_self_transitions_run_in_order():
    log = []
    other = ScriptedModel(['{"reason": "late"}'])

    def file(context):
        context.data.reason = context.output.reason
        return f"Filed as {context.data.reason}."

    workflow = Workflow(
        [
            State(
                "Listen",
                instructions="Listen.",
                on_enter=lambda _: log.append("enter"),
                on_exit=lambda _: log.append("exit"),
            ),
            State("Classify", prompt="Why?", model=other, output_type=Why),
            State("File", run=file, final=True),
        ],
        [
            Transition("again", "Listen", "Listen", by="app"),
            Transition("heard", "Listen", "Classify", by="auto"),
            Transition("classified", "Classify", "File", by="auto"),
        ],
        data=Case,
    )
    machine = machine_for("I see.", workflow=workflow)
    await machine.fire("again")
    assert (log, requests(machine), machine.workflow_state) == (["enter", "exit", "enter"], [], "Listen")
    reply = await machine.process_message("It is late")
    assert texts(reply.messages) == ["It is late", "I see.", "Why?", '{"reason": "late"}', "Filed as late."]
    assert (reply.text, reply.output, log[3:]) == ("I see.\n\nFiled as late.", None, ["exit"])


async def test_a_guarded_automatic_move_is_taken_between_steps():
    workflow = Workflow(
        [State("Identify", tools=[identify]), State("Help", instructions="Help.", final=True)],
        [Transition("verified", "Identify", "Help", by="auto", guard=identified)],
        data=Case,
    )
    machine = machine_for("Who?", call("identify", name="Ada"), "Hello.", workflow=workflow)
    assert (await machine.process_message("Hi")).workflow_state == "Identify"
    assert (await machine.process_message("Ada")).workflow_state == "Help"
    assert requests(machine)[-1].instructions == "Help."


async def test_a_code_state_answers_each_message():
    machine = machine_for(workflow=Workflow([State("Parrot", run=lambda context: context.history[-1].text.upper())]))
    assert [(await machine.process_message(text)).text for text in "ab"] == ["A", "B"]


def one_job(first, *more):
    states = [
        first,
        State("Done", final=True),
        State("Failed", run=lambda context: f"Sorry: {context.error.kind}", final=True),
    ]
    return Workflow(states[: 2 + len(more)], [Transition("done", "Work", "Done", by="auto"), *more])


@pytest.mark.parametrize(
    ("work", "kind"), [({"run": lambda _: 1 / 0}, "CallbackError"), ({"prompt": "Go"}, "ModelError")]
)
async def test_a_failure_takes_the_failure_transition_and_the_exit_action_runs(work, kind):
    released = []
    workflow = one_job(
        State("Work", on_exit=released.append, **work), Transition("failed", "Work", "Failed", by="failure")
    )
    machine = machine_for(ModelError("no"), workflow=workflow)
    assert (await machine.start()).text == f"Sorry: {kind}" and len(released) == 1
    assert triggers(machine) == ["enqueue", "dequeue", "fail", "retry", "finish"]


@pytest.mark.parametrize("in_code", [False, True])
async def test_without_one_the_turn_fails_and_the_work_is_not_skipped(in_code):
    divisors = [0, 1]
    work = {"run": lambda _: 1 / divisors.pop(0)} if in_code else {"prompt": "Go"}
    machine = machine_for(ModelError("no"), "Did it.", workflow=one_job(State("Work", **work)))
    with pytest.raises(AgentError):
        await machine.start()
    assert machine.workflow_state == "Work"
    assert (await machine.start()).workflow_state == "Done"
    assert divisors == [] if in_code else len(requests(machine)) == 2


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("how", ["crash", "cancel"])
async def test_code_that_was_cut_off_runs_again_only_if_idempotent_or_told_to_and_with_the_same_key(
    store, idempotent, how
):
    keys, gate = [], Gate()

    @tool(idempotent=idempotent)
    async def charge(context):
        keys.append(context.idempotency_key)
        await gate()

    agent = agent_for("ok", repeat=True, workflow=one_job(State("Work", run=charge)))
    host = AgentHost(agent, store=store)
    await (await host.open("c")).submit("go")
    await gate.reached.wait()
    if how == "cancel":
        await host.cancel("c")
    await host.aclose(grace=0)
    gate.open()
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        if not idempotent:
            with pytest.raises(errors.ResumeError, match="outcome is unknown"):
                await machine.process_message("hello?")
            with pytest.raises(errors.ResumeError, match="redo=True"):
                await machine.start()
            assert len(keys) == 1
        assert (await machine.start(redo=not idempotent)).workflow_state == "Done"
    assert keys == [keys[0]] * 2


async def test_a_state_whose_entry_failed_is_not_used_but_can_be_left():
    keys = [{}, {}, {"key": 1}]
    workflow = Workflow(
        [State("Vault", on_enter=lambda _: keys.pop(0)["key"], tools=[refund]), State("Out", final=True)],
        [Transition("leave", "Vault", "Out", by="app")],
    )
    machine, other = machine_for("ok", workflow=workflow), machine_for(workflow=workflow)
    for failing in (machine, other):
        with pytest.raises(errors.CallbackError):
            await failing.process_message("go")
    assert (requests(machine), (await other.fire("leave")).workflow_state) == ([], "Out")
    assert ((await machine.process_message("go")).text, keys) == ("ok", [])


async def test_a_failed_exit_fails_the_turn_and_is_not_blamed_on_the_next_state():
    entered = []
    workflow = Workflow(
        [State("A", on_exit=lambda _: 1 / 0), State("B", on_enter=entered.append), State("Failed", final=True)],
        [Transition("go", "A", "B", by="app"), Transition("failed", "B", "Failed", by="failure")],
    )
    machine = machine_for(workflow=workflow)
    with pytest.raises(errors.CallbackError, match="on_exit"):
        await machine.fire("go")
    assert ((await machine.start()).workflow_state, len(entered)) == ("B", 1)


async def test_a_final_states_prompt_can_be_tried_again():
    workflow = Workflow(
        [State("A"), State("End", prompt="Bye?", final=True)], [Transition("end", "A", "End", by="app")]
    )
    machine = machine_for(ModelError("no"), "Bye.", workflow=workflow)
    with pytest.raises(errors.InputError, match="no payload"):
        await machine.fire("end", {"why": "x"})
    with pytest.raises(ModelError):
        await machine.fire("end")
    assert (await machine.start()).text == "Bye."


async def test_a_guard_that_returns_a_coroutine_does_not_pass():
    move = Transition("end", "A", "End", by="app", guard=lambda _: asyncio.sleep(0))
    with pytest.raises(errors.CallbackError, match="guard of 'end'"):
        await machine_for(workflow=Workflow([State("A"), State("End", final=True)], [move])).fire("end")


class Fragile(BaseModel):
    secret: SecretStr | None = None
    hidden: int = Field(0, exclude=True)
    ratio: float | None = None
    items: list[int] = []


@pytest.mark.parametrize(
    ("name", "value"), [("secret", SecretStr("x")), ("hidden", 1), ("ratio", math.inf), ("items", (1,))]
)
async def test_data_that_would_come_back_changed_is_refused(name, value):
    machine = machine_for(
        workflow=Workflow([State("A", run=lambda context: setattr(context.data, name, value))], data=Fragile)
    )
    if name == "items":
        await machine.start()
        assert machine.workflow_data.items == [1]
    else:
        with pytest.raises(errors.InputError, match=f"'{name}' would not survive"):
            await machine.start()


async def test_an_answer_from_a_state_that_has_been_removed_can_still_be_had():
    workflow = Workflow([State("A", instructions="a"), State("B", final=True)], [Transition("on", "A", "B", by="auto")])
    machine = machine_for("ok", workflow=workflow)
    await machine.process_message("go", message_id="1")
    machine.agent = machine.agent.replace(workflow=Workflow([State("B")]))
    assert (await machine.process_message("go", message_id="1")).text == "ok"


async def test_agents_that_hand_a_task_back_and_forth_are_stopped_and_the_cycle_is_named():
    sales, billing = (agent_for(call("to_billing"), repeat=True), agent_for(call("to_sales"), repeat=True))
    workflow = Workflow(
        [State("Sales", agent=sales), State("Billing", agent=billing)],
        [Transition("to_billing", "Sales", "Billing"), Transition("to_sales", "Billing", "Sales")],
    )
    machine = machine_for(workflow=workflow)
    with pytest.raises(LimitError, match="Sales --to_billing--> Billing --to_sales--> Sales"):
        await machine.process_message("go")
    assert_sound(await journal(machine))


async def test_a_handoff_brings_the_other_agents_settings_and_keeps_the_history():
    billing = agent_for(call("refund"), '{"reason": "done"}', instructions="Bill.", tools=[refund], output_type=Why)
    workflow = Workflow(
        [State("Front"), State("Billing", agent=billing, final=True)], [Transition("hand", "Front", "Billing")]
    )
    reply = await machine_for(call("hand"), instructions="Greet.", tools=[hours], workflow=workflow).process_message(
        "money"
    )
    request = billing.model.requests[0]
    assert (request.instructions[:5], offered(request), request.messages[0].text) == ("Bill.", ["refund"], "money")
    assert reply.output == Why(reason="done")


async def test_a_stored_state_that_no_longer_exists_is_named_and_a_rename_map_moves_it(store):
    async with AgentHost(agent_for("ok", workflow=Workflow([State("Old")])), store=store) as host:
        await (await host.open("c")).process_message("go")
    for workflow in (Workflow([State("New")]), None):
        async with AgentHost(agent_for(workflow=workflow), store=store) as host:
            with pytest.raises(ChartError, match="'Old'"):
                await host.open("c")
    async with AgentHost(
        agent_for(echo, workflow=Workflow([State("New")], renamed={"Old": "New"})), store=store
    ) as host:
        assert (await host.open("c")).workflow_state == "New"
        await (await host.open("c")).process_message("go")
    assert (await store.list())[0].workflow_state == "New"


async def test_a_diagram_shows_the_path_that_was_taken_before_a_rename():
    def workflow(first, **settings):
        return Workflow(
            [State(first), State("End", final=True)], [Transition("end", first, "End", by="app")], **settings
        )

    async def ended(machine):
        await machine.fire("end")
        return machine

    renamed, fresh = (
        await ended(machine_for(workflow=workflow("Old"))),
        await ended(machine_for(workflow=workflow("New"))),
    )
    renamed.agent = agent_for(workflow=workflow("New", renamed={"Old": "New"}))
    assert renamed.diagram().dot == fresh.diagram().dot


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers())
def test_a_model_that_calls_anything_never_leaves_the_chart_or_runs_a_forbidden_tool(seed):
    chance, ran = random.Random(seed), []
    names = [f"s{n}" for n in range(chance.randint(2, 5))]

    def make_tool(name):
        def run(context: Context):
            ran.append((name, context.workflow_state))
            context.data.customer = chance.choice(["", "x"])

        return tool(run, name=name)

    tools = [make_tool(f"tool{n}") for n in range(4)]
    allowed = {name: chance.sample(tools, 2) for name in names}
    ring = zip(names, [*names[1:], names[0]], strict=True)
    edges = [*ring, *((chance.choice(names), chance.choice(names)) for _ in range(4))]
    moves = [
        Transition(f"t{n}", *edge, by=chance.choice(["model", "model", "app"]), guard=chance.choice([None, identified]))
        for n, edge in enumerate(edges)
    ]
    vocabulary = [*(item.name for item in tools), *(move.trigger for move in moves), *names, "to_s1"]

    def babble(_):
        calls = [
            ToolCall(chance.choice(vocabulary), chance.choice(["{}", "{}", "{}", "{"]))
            for _ in range(chance.randint(0, 4))
        ]
        return calls or "ok"

    async def converse():
        workflow = Workflow([State(name, tools=allowed[name]) for name in names], moves, data=Case)
        machine = machine_for(babble, repeat=True, workflow=workflow, tool_concurrency=chance.choice([1, 3]))
        outcomes = await asyncio.gather(*(machine.process_message("go") for _ in range(3)), return_exceptions=True)
        assert all(isinstance(outcome, LimitError) or outcome.text == "ok" for outcome in outcomes)
        return await journal(machine)

    recorded, state, customer = asyncio.run(converse()), names[0], ""
    for event in recorded:
        if isinstance(event, events.DataChanged):
            customer = event.patch[0][2]
        elif isinstance(event, events.StateChanged) and event.chart == "workflow":
            move = moves[int(event.trigger[1:])]
            assert (move.source, move.target, move.by) == (state, event.target, "model") and (
                customer or not move.guard
            )
            state = event.target
    assert all(name in [item.name for item in allowed[state]] for name, state in ran)
    assert_sound(recorded)


class Progress(BaseModel):
    total: int = 0


class Step(BaseModel):
    add: int


def add(progress, step):
    progress.total += step.add


COUNT = goal(Progress, Step, prompt=lambda p: f"At {p.total}.", apply=add, until=lambda p: p.total >= 30)


async def test_a_goal_repeats_steps_through_failures_and_a_crash_without_losing_progress(store):
    gate, three = Gate(), '{"add": 3}'
    host = AgentHost(agent_for(three, TransientModelError("net"), "junk", three, gate, workflow=COUNT), store=store)
    running = asyncio.create_task((await host.open("c")).start(message_id="run"))
    await gate.reached.wait()
    await host.aclose(grace=0)
    await asyncio.gather(running, return_exceptions=True)
    async with AgentHost(agent_for(three, repeat=True, workflow=COUNT), store=store) as host:
        machine = await host.open("c")
        assert machine.workflow_data.total == 6
        reply = await machine.start(message_id="run")
        assert (reply.workflow_state, machine.workflow_data.total, len(requests(machine))) == ("Reached", 30, 8)
        assert [event.patch[0][2] for event in await journal(machine, events.DataChanged)] == list(range(3, 31, 3))


@pytest.mark.parametrize("budget", [{"max_steps": 3}, {"limits": Limits(tokens=20)}])
async def test_a_goal_stops_at_its_budget_and_can_be_started_again(budget):
    machine = ChatAgentStateMachine(agent_for('{"add": 5}', repeat=True, workflow=COUNT, **budget))
    with pytest.raises(LimitError):
        await machine.start()
    assert machine.workflow_data.total == 15
    machine.agent = machine.agent.replace(max_steps=20, limits=Limits())
    await machine.start()
    assert machine.workflow_data.total == 30


@pytest.mark.parametrize("setting", [{"needs_approval": True}, {"idempotent": True}, {"timeout": 1}])
def test_listing_a_tool_twice_can_not_drop_a_setting(setting):
    def pay():
        pass

    for one, other in permutations([pay, tool(pay, **setting)]):
        workflow = Workflow([State("A", tools=[other]), State("Z", final=True)], [Transition("end", "A", "Z")])
        for twice in ({"tools": [one, other]}, {"tools": [one], "workflow": workflow}):
            with pytest.raises(errors.ConfigurationError, match=f"different settings for {next(iter(setting))}"):
                agent_for(**twice)


def test_a_rule_follows_a_function_under_another_name():
    def pay(amount: int):
        pass

    for alias in (tool(pay, name="quick_pay"), tool(partial(pay, amount=1), name="quick_pay")):
        states = [State("A", tools=[alias]), State("V", tools=[pay], final=True)]
        with pytest.raises(ChartError, match="'pay' only after 'V' is broken"):
            Workflow(states, [Transition("verify", "A", "V")], rules=[only_after(pay, "V")])


@pytest.mark.parametrize("wrap", [lambda code: code, tool, partial])
def test_an_exit_action_counts_as_after_the_state_that_the_move_enters(wrap):
    def charge(context):
        pass

    states = [State("Open", on_exit=wrap(charge)), State("Paid"), State("Cancelled", final=True)]
    moves = [Transition("pay", "Open", "Paid"), Transition("cancel", "Paid", "Cancelled")]
    Workflow(states, moves, rules=[never_after(charge, "Cancelled")])
    with pytest.raises(ChartError, match="Open --pay--> Paid, where 'charge'"):
        Workflow(states, moves, rules=[never_after(charge, "Paid")])


def test_a_rule_sees_the_actions_of_an_agent_that_is_a_tool():
    def charge(context):
        pass

    clerk = agent_for(workflow=Workflow([State("Charging", run=charge)])).as_tool("clerk", "Charges.")
    states = [State("A", tools=[clerk]), State("V", on_enter=charge, final=True)]
    with pytest.raises(ChartError, match="'charge' only after 'V' is broken"):
        Workflow(states, [Transition("verify", "A", "V")], rules=[only_after(charge, "V")])


class Hours(BaseModel):
    opens: int = 0


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ({"instructions": "Answer."}, '{"opens": 9}\n\nWas that helpful?'),
        ({"run": lambda context: "At nine."}, "At nine.\n\nWas that helpful?"),
        ({"output_type": Hours}, "Was that helpful?"),
        ({"prompt": "Draft an answer."}, "Was that helpful?"),
    ],
)
async def test_an_answer_to_the_sender_is_not_lost_when_the_next_state_speaks_too(first, expected):
    states = [State("Answering", **first), State("Survey", run=lambda context: "Was that helpful?", final=True)]
    workflow = Workflow(states, [Transition("answered", "Answering", "Survey", by="auto")])
    machine = ChatAgentStateMachine(agent_for('{"opens": 9}', workflow=workflow))
    assert (await machine.process_message("When do you open?")).text == expected


async def test_a_goal_may_apply_a_step_by_returning_new_data():
    def add(data, step):
        return Hours(opens=data.opens + step.opens)

    workflow = goal(Hours, Hours, prompt=str, apply=add, until=lambda data: data.opens == 4)
    machine = ChatAgentStateMachine(agent_for('{"opens": 2}', repeat=True, workflow=workflow))
    assert (await machine.start()).workflow_state == "Reached"
