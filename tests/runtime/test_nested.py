"""Parents and their children, as a conversation meets them."""

import asyncio
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AgentHost,
    ChatAgentStateMachine,
    History,
    MemoryStore,
    State,
    Transition,
    Window,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.testing import FakeClock, ScriptedModel, call, fault_sweep
from tests.stores.unfinished import unfinished_agent
from tests.support import Gate, agent_for, assert_sound, echo, journal, machine_for, requests, triggers, until


class Data(BaseModel):
    flag: bool = False


def app(trigger, source, target, **more):
    return Transition(trigger, source, target, by="app", **more)


def logged(log, name, *children, **settings):
    actions = {"on_enter": lambda _: log.append(f"+{name}"), "on_exit": lambda _: log.append(f"-{name}")}
    return State(name, states=children, **{**actions, **settings})


async def test_a_parents_settings_apply_throughout_and_the_innermost_wins():
    def outer(): ...

    def inner(): ...

    seen, theirs = [], ScriptedModel(["7", '{"flag": true}'])
    children = [
        State("A", instructions=lambda context: seen.append(context.workflow_path) or "A.", tools=[inner]),
        State("B", output_type=Data, memory=Window(), when_busy="queue"),
        State("C", agent=agent_for("handed", instructions="Clerk.")),
    ]
    settings = {"model": theirs, "output_type": int, "memory": Window(turns=0), "when_busy": "reject"}
    parent = State("P", states=children, instructions="P.", tools=[outer], **settings)
    moves = [app("in", "Out", "P"), app("on", "A", "B"), app("on", "B", "C"), Transition("leave", "P", "Out")]
    machine = machine_for("out", instructions="Own.", tools=[outer], workflow=Workflow([State("Out"), parent], moves))
    outputs = []
    for trigger in ("in", "on", "on", None):
        reply = await machine.process_message("Hi")
        outputs.append(reply.output or reply.text)
        if trigger:
            await machine.fire(trigger)
    assert (outputs, seen) == (["out", 7, Data(flag=True), "handed"], [("P", "A")])
    asked = [*requests(machine), *theirs.requests, *children[2].agent.model.requests]
    assert [
        (each.instructions.split("\n\nGive")[0], [t.name for t in each.tools], len(each.messages)) for each in asked
    ] == [
        ("Own.", [], 1),
        ("Own.\n\nP.\n\nA.", ["outer", "inner", "leave"], 1),
        ("Own.\n\nP.", ["outer", "leave"], 5),
        ("Clerk.\n\nP.", ["outer", "leave"], 1),
    ]
    sent = [each.when_busy for each in await journal(machine, events.MessageAccepted) if each.text]
    assert [policy or "queue" for policy in sent] == ["queue", "reject", "queue", "reject"]


async def test_a_final_child_ends_its_parent_and_not_the_workflow():
    job = State("Job", instructions="Work.", states=[State("Do"), State("Done", run=lambda _: "Did.", final=True)])
    moves = [
        Transition("do", "Do", "Done"),
        Transition("passed", "Job", "End", by="auto", guard=lambda data: data.flag),
        app("flag", "Job", "Job", payload=Data),
    ]
    machine = machine_for(call("do"), call("do"), workflow=Workflow([job, State("End", final=True)], moves, data=Data))
    for _ in range(2):
        reply = await machine.process_message("Go")
        assert (reply.text, reply.workflow_path) == ("Did.", ("Job", "Done"))
    assert (await machine.fire("flag", {"flag": True})).workflow_state == "Do"
    assert (await machine.process_message("Go")).workflow_path == ("End",)
    with pytest.raises(errors.WorkflowFinishedError):
        await machine.process_message("More")


async def test_a_parent_with_no_final_child_reads_its_guards_between_steps():
    def work(context):
        context.data.flag = True

    loop = State("Loop", states=[State("A", run=work), State("B", run=lambda _: 1 / 0)])
    moves = [Transition("next", *pair, by="auto") for pair in ("AB", "BA")]
    stop = Transition("stop", "Loop", "End", by="auto", guard=lambda data: data.flag)
    machine = machine_for(workflow=Workflow([loop, State("End", final=True)], [*moves, stop], data=Data))
    await machine.start()
    assert triggers(machine, "workflow") == ["next", "stop"]


async def test_history_from_inside_leaves_the_parent_and_comes_back_to_the_same_child():
    log = []
    parent = logged(log, "P", logged(log, "A"), logged(log, "B"))
    moves = [app("on", "A", "B"), app("on", "B", "A"), app("renew", "P", History("P"))]
    machine = machine_for(workflow=Workflow([parent], moves))
    await machine.fire("on")
    await machine.fire("renew")
    assert " ".join(log) == "+P +A -A +B -B -P +P +B"


async def test_the_model_is_told_where_history_led():
    moves = [Transition("on", "A", "B"), Transition("aside", "P", "Aside"), Transition("back", "Aside", History("P"))]
    workflow = Workflow([State("P", states=[State("A"), State("B")]), State("Aside")], moves)
    machine = machine_for(call("on"), call("aside"), call("back"), echo, workflow=workflow)
    assert (await machine.process_message("Hi")).text == "re: The conversation is now in the state 'B'."


@pytest.mark.parametrize("way_out", ["failure", "inner move", "retry"])
async def test_the_children_of_a_parent_whose_entry_fails_are_not_entered(way_out):
    log, faults = [], [1]

    def enter(_):
        if faults and faults.pop():
            raise RuntimeError
        log.append("+P")

    parent = logged(log, "P", logged(log, "A"), logged(log, "B"), on_enter=enter)
    out = Transition("out", "P", "Out", by="failure" if way_out == "failure" else "app")
    moves = [Transition("inner", "A", "B", by="failure"), app("on", "A", "B"), out]
    machine = machine_for(workflow=Workflow([parent, logged(log, "Out", final=True)], moves))
    await asyncio.gather(machine.start(), return_exceptions=True)
    await (machine.fire("on") if way_out == "inner move" else machine.start())
    assert " ".join(log) == {"failure": "-P +Out", "inner move": "+P +B", "retry": "+P +A"}[way_out]


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize("action", ["on_exit", "on_enter"])
async def test_a_crash_in_a_parents_action_repeats_only_that_and_only_if_it_may(action, idempotent):
    log, keys, gate, store = [], [], Gate(), MemoryStore()

    async def cut_off(context):
        keys.append(context.idempotency_key)
        await gate()

    own = {action: tool(cut_off, idempotent=idempotent)}
    left = logged(log, "P", logged(log, "A"), **(own if action == "on_exit" else {}))
    entered = logged(log, "Q", logged(log, "B"), **(own if action == "on_enter" else {}))
    agent = agent_for(workflow=Workflow([left, entered], [app("go", "P", "Q"), app("go", "Q", "P")]))
    host = AgentHost(agent, store=store)
    moving = asyncio.create_task((await host.open("c")).fire("go"))
    await gate.reached.wait()
    await host.aclose(grace=0)
    await asyncio.gather(moving, return_exceptions=True)
    gate.open()
    async with AgentHost(agent, store=store) as host:
        await host.recover()
        machine = await host.open("c")
        await machine.wait_until_idle()
        assert (len(keys), "+B" in log) == (1 + idempotent, idempotent)
        await machine.start(redo=True)
    assert " ".join(log) == ("+P +A -A +Q +B" if action == "on_exit" else "+P +A -A -P +B")
    assert (len(keys), len(set(keys))) == (1 + (idempotent or action == "on_enter"), 1)
    assert_sound(await store.read("c"))


def session(*more, inner=30, group=50, guard=None, log=None):
    """Three levels of deadlines. The outermost is at 100."""
    a, b, c = (logged([] if log is None else log, name) for name in "ABC")
    return Workflow(
        [State("Session", states=[State("Group", states=[a, b]), c]), State("Out", final=True)],
        [
            Transition("nudge", "A", "B", after=inner),
            app("swap", "A", "B"),
            app("swap", "B", "A"),
            Transition("hurry", "Group", "C", after=group, guard=guard),
            Transition("expire", "Session", "Out", after=100),
            *more,
        ],
        data=Data,
    )


async def test_deadlines_of_several_levels_fire_in_time_order_while_out_of_memory(store):
    clock = FakeClock()
    async with AgentHost(agent_for(workflow=session()), store=store, clock=clock, max_idle=0) as host:
        await (await host.open("c")).start()
        await clock.advance(10)
        for _ in range(2):
            await (await host.open("c")).fire("swap")
    for seconds, state in [(29, "A"), (1, "B"), (9, "B"), (1, "C"), (49, "C"), (1, "Out")]:
        async with AgentHost(agent_for(workflow=session()), store=store, clock=clock, max_idle=0):
            await clock.advance(seconds)
        assert (await store.list())[0].workflow_state == state
    assert await store.deadlines() == []
    assert_sound(await store.read("c"))


async def started(*script, workflow, **settings):
    clock = FakeClock()
    machine = ChatAgentStateMachine(agent_for(*script, workflow=workflow, **settings), clock=clock)
    await machine.start()
    return machine, clock


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({}, ["nudge", "hurry", "expire"]),
        ({"inner": 50}, ["nudge", "hurry", "expire"]),
        ({"inner": 60}, ["hurry", "expire"]),
        ({"inner": 200, "group": 200}, ["expire"]),
        ({"guard": lambda data: False}, ["nudge", "expire"]),
    ],
)
async def test_every_overdue_deadline_goes_in_time_order_before_a_request(times, expected):
    machine, clock = await started(workflow=session(app("reset", "Session", "Session"), **times))
    clock._now += 500
    with pytest.raises(errors.IllegalTransitionError):
        await machine.fire("reset")
    assert triggers(machine, "workflow") == expected


async def test_a_parents_deadline_survives_an_inner_move_by_the_model_in_the_step_that_it_waits_for():
    gate, workflow = Gate(), session(Transition("on", "A", "B"), inner=200, group=200)
    machine, clock = await started([gate, call("on")], "Bye.", workflow=workflow)
    ticket = await machine.submit("Hi")
    await gate.reached.wait()
    await clock.advance(100)
    gate.open()
    assert (await ticket).workflow_state == "Out"
    assert triggers(machine, "workflow") == ["on", "expire"]


async def test_a_dropped_deadline_stays_dropped_after_an_inner_move():
    parent = State("P", states=[State("A"), State("B")])
    moves = [app("on", "A", "B", payload=Data), Transition("late", "P", "A", after=10, guard=lambda data: data.flag)]
    machine, clock = await started(workflow=Workflow([parent], moves, data=Data))
    await clock.advance(10)
    await machine.wait_until_idle()
    assert (await machine.fire("on", {"flag": True})).workflow_state == "B"


def grouped(parent, log, **options):
    """A and B have a deadline, which is their parent's if they have one."""
    inside = [State("A"), State("B")]
    sources = parent or ["A", "B"]
    moves = [
        app("swap", "A", "B"),
        app("swap", "B", "A"),
        app("aside", sources, "Aside"),
        app("back", "Aside", History(parent) if parent else "B"),
        Transition("expire", sources, "Out", after=100),
    ]
    states = [logged(log, parent, *inside)] if parent else inside
    return agent_for(workflow=Workflow([*states, State("Aside"), State("Out", final=True)], moves, **options))


@pytest.mark.parametrize(
    ("old", "new", "options"), [(None, "P", {}), ("P", None, {}), ("P", "Q", {}), ("P", "Q", {"renamed": {"P": "Q"}})]
)
async def test_stored_conversations_go_on_when_their_parent_is_added_removed_or_renamed(old, new, options):
    store, clock, log = MemoryStore(), FakeClock(), []
    async with AgentHost(grouped(old, []), store=store, clock=clock) as host:
        for id in ("idle", "moving", "away"):
            await (await host.open(id)).fire("swap")
        await (await host.open("away")).fire("aside")
    await clock.advance(60)
    async with AgentHost(grouped(new, log, **options), store=store, clock=clock) as host:
        idle, moving, away = [await host.open(id) for id in ("idle", "moving", "away")]
        assert idle.workflow_path == (*filter(None, [new]), "B")
        assert ((await moving.fire("swap")).workflow_path, log) == ((*filter(None, [new]), "A"), [])
        assert (await away.fire("back")).workflow_state == "B"
        await clock.advance(40)
    assert [each.workflow_state for each in (idle, moving, away)] == ["Out", "Out" if new else "A", "B"]
    assert log == ([f"+{new}", f"-{new}", f"-{new}"] if new else [])


async def test_a_state_that_gains_children_and_a_deadline_goes_on_in_the_first():
    machine, clock = await started(workflow=Workflow([State("Session")]))
    await clock.advance(1000)
    machine.agent = agent_for(echo, workflow=session())
    assert (await machine.process_message("Hi")).workflow_path == ("Session", "Group", "A")
    await clock.advance(100)
    await until(lambda: machine.workflow_state == "Out")


async def test_a_conversation_of_format_1_goes_on_when_its_state_is_wrapped():
    store, flat = MemoryStore(), unfinished_agent().workflow
    inside = [state for state in flat.states.values() if not state.final]
    moves = [
        each if each.after is None else Transition("lapse", "All", each.target, after=each.after)
        for each in flat.transitions
    ]
    workflow = Workflow([State("All", states=inside), flat.states["Expired"]], moves, data=flat.data)
    agent, file = unfinished_agent().replace(workflow=workflow), "../stores/formats/1-unfinished-deadline.jsonl"
    async with AgentHost(agent, store=store, clock=FakeClock(0)) as host:
        await host.archive.import_file(Path(__file__).parent / file, resume=True)
    clock = FakeClock((await store.deadlines())[0].deadline - 1)
    async with AgentHost(agent, store=store, clock=clock) as host:
        machine = await host.open("deadline")
        assert machine.workflow_path == ("All", "Held")
        await clock.advance(2)
    assert machine.workflow_path == ("Expired",)


async def test_the_fault_sweep_passes_on_a_nested_chart():
    def make_agent(model):
        log = []

        async def note(context):
            log.append(context.idempotency_key)

        pay = State("Pay", on_enter=note, instructions="Say that it is paid.")
        flow = State("Flow", states=[State("Confirm", prompt="Ask."), pay], on_enter=note, on_exit=note)
        moves = [
            Transition("confirmed", "Confirm", "Pay", by="user"),
            Transition("aside", "Flow", "Aside"),
            Transition("back", "Aside", History("Flow"), by="auto"),
            Transition("expire", "Session", "Out", after=100),
        ]
        states = [State("Session", states=[flow, State("Aside", instructions="Answer.")]), State("Out", final=True)]
        return Agent(model, workflow=Workflow(states, moves), deps=log)

    def invariant(machine):
        assert len(machine.agent.deps) == len(set(machine.agent.deps))

    steps = ["Buy", "Yes", "Hours?", timedelta(seconds=100)]
    assert await fault_sweep(make_agent, steps, {"Hours?": [call("aside"), "Nine."]}, invariant) > 50


@pytest.mark.parametrize(("seconds", "state"), [(59, "Inside"), (61, "Out")])
async def test_a_parents_deadline_does_not_wake_a_fork_and_binds_it_once_it_is_used(seconds, state):
    states = [State("Session", states=[State("Inside")]), State("Out", run=lambda _: "Signed out.", final=True)]
    workflow, clock = Workflow(states, [Transition("expire", "Session", "Out", after=60)]), FakeClock()
    async with AgentHost(agent_for("Hi.", repeat=True, workflow=workflow), clock=clock) as host:
        await (await host.open("c")).process_message("Hello.")
        await host.archive.fork("c", "copy")
        await clock.advance(seconds)
        copy = await host.open("copy")
        assert copy.workflow_state == "Inside"
        assert (await copy.process_message("Still there?")).workflow_state == state
        await clock.advance(2)
        await copy.wait_until_idle()
        assert copy.workflow_state == "Out"
