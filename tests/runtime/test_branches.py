import asyncio
from collections import Counter

import pytest
from pydantic import BaseModel, Field

from agent_fsm import (
    AgentHost,
    Branch,
    ChartError,
    ChatAgentStateMachine,
    Context,
    File,
    LimitError,
    Limits,
    ModelError,
    ProgressDelta,
    Query,
    State,
    Transition,
    TurnCancelledError,
    Workflow,
    errors,
    events,
    only_after,
    tool,
)
from agent_fsm.testing import FakeClock, call, replay
from tests.runtime.test_children import costing, payer, spender
from tests.support import Gate, agent_for, assert_sound, echo, journal, until


class Note(BaseModel):
    word_count: int = Field(alias="wordCount")


class Data(BaseModel):
    topics: list[str] = ["a", "b", "c", "d"]
    found: list[str] = []
    placed: list[str | None] = []
    notes: list[Note] = []
    one: str = "none"


def topics(data):
    return data.topics


def fan(*branches, after=600, limits=Limits(), **settings):
    """An agent that runs branches for each message, and then says how that went."""
    workflow = Workflow(
        [
            State("Work", branches=branches, **settings),
            State("Done", run=lambda _: "Done.", final=True),
            State("Failed", run=lambda context: str(context.error), final=True),
            State("Left", run=lambda _: "Left.", final=True),
        ],
        [
            Transition("done", "Work", "Done", by="auto"),
            Transition("failed", "Work", "Failed", by="failure"),
            Transition("leave", "Work", "Left", by="app", after=after),
        ],
        data=Data,
    )
    return agent_for(workflow=workflow, limits=limits, deps="shared")


class Worker:
    """An agent whose tasks can be held up, or made to fail."""

    def __init__(self, held="", failing=""):
        self.gates = {task: Gate() for task in held}
        self.failing = set(failing)
        self.asked = Counter()
        self.agent = agent_for(self.reply, repeat=True)

    async def reply(self, request):
        task = request.messages[-1].text
        self.asked[task] += 1
        if task in self.gates:
            await self.gates[task]()
        return ModelError(f"No {task}.") if task in self.failing else task.upper()

    async def reached(self):
        await asyncio.gather(*(gate.reached.wait() for gate in self.gates.values()))


async def run(agent, text="Go."):
    machine = ChatAgentStateMachine(agent)
    reply = await machine.process_message(text)
    assert_sound(await journal(machine))
    return reply, machine.workflow_data


async def at_rest(store):
    for info in await store.list():
        assert_sound(await store.read(info.id))


async def test_results_land_in_the_order_of_their_tasks_and_their_usage_adds_up(store):
    worker = Worker(held="a")
    async with AgentHost(fan(Branch(worker.agent, each=topics, into="found")), store=store, max_turns=1) as host:
        machine = await host.open("c")
        ticket = await machine.submit("Go.")
        await until(lambda: len(worker.asked) == 4 and len(machine._conversation.turn.branches) == 1)
        worker.gates["a"].open()
        assert (await ticket).text == "Done." and machine.workflow_data.found == ["A", "B", "C", "D"]
        assert machine.usage.total_tokens == 8 and len(await store.list(Query(parent="c"))) == 4
        await at_rest(store)


async def test_different_agents_with_workflows_types_and_the_callers_deps():
    def look(context: Context):
        return f"{context.deps} {context.history[0].text}"

    coded = agent_for(workflow=Workflow([State("Look", run=look)]))
    typed = agent_for('{"wordCount": 3}', repeat=True, output_type=Note)
    branches = [
        Branch(coded, into="one"),
        Branch(typed, each=lambda data: ({"topic": each} for each in data.topics[:2]), into="notes"),
        Branch(agent_for(echo), task="first", into="found"),
        Branch(agent_for(echo), task=lambda data: data.topics[3], into="found"),
        Branch(agent_for(echo), task="alone", into="placed"),
    ]
    _, data = await run(fan(*branches), "the question")
    assert (data.one, data.found, data.placed) == ("shared the question", ["re: first", "re: d"], ["re: alone"])
    assert data.notes == [Note(wordCount=3)] * 2 and typed.model.requests[0].messages[0].text == '{"topic":"a"}'


async def test_the_answer_of_a_childs_code_is_read_as_its_output_type():
    coded = agent_for(output_type=Note, workflow=Workflow([State("Say", run=lambda context: context.history[0].text)]))
    _, data = await run(fan(Branch(coded, each=lambda _: [{"wordCount": 1}, "prose"], into="notes", optional=True)))
    assert data.notes == [Note(wordCount=1)]


async def test_no_tasks_give_an_empty_list():
    reply, data = await run(fan(Branch(agent_for(), each=lambda _: [], into="topics")))
    assert (reply.text, data.topics) == ("Done.", [])


async def test_at_most_concurrency_run_at_once():
    running = Counter()

    async def reply(_):
        running["now"] += 1
        running["most"] = max(running.values())
        await asyncio.sleep(0.002)
        running["now"] -= 1
        return "ok"

    branch = Branch(agent_for(reply, repeat=True), each=lambda _: range(20), into="found")
    _, data = await run(fan(branch, concurrency=3))
    assert running["most"] == 3 and len(data.found) == 20


async def test_a_failed_branch_takes_the_failure_transition_and_cancels_the_rest(store):
    worker = Worker(held="a", failing="b")
    agent = fan(Branch(worker.agent, each=topics, into="found"), concurrency=2)
    async with AgentHost(agent, store=store) as host:
        reply = await (await host.open("c")).process_message("Go.")
        assert reply.text == "ModelError: Branch 2 of state 'Work' failed: No b." and set(worker.asked) <= {"a", "b"}
        await at_rest(store)


@pytest.mark.parametrize(("into", "expected"), [("found", ["A", "C", "D"]), ("placed", ["A", None, "C", "D"])])
async def test_an_optional_task_that_fails_is_left_out_or_is_none_if_the_list_allows(into, expected):
    worker = Worker(failing="b")
    lone = Branch(worker.agent, task="b", into="one", optional=True)
    _, data = await run(fan(Branch(worker.agent, each=topics, into=into, optional=True), lone))
    assert getattr(data, into) == expected and data.one == "none"


@pytest.mark.parametrize(("into", "expected"), [("one", "C"), ("found", ["C"])])
async def test_the_first_answer_wins_and_cancels_the_rest(into, expected):
    worker = Worker(held="ad", failing="b")
    _, data = await run(fan(Branch(worker.agent, each=topics, into=into, optional=True), wait="first"))
    assert getattr(data, into) == expected


async def test_waiting_for_the_first_fails_if_none_answers():
    reply, _ = await run(fan(Branch(Worker(failing="abcd").agent, each=topics, optional=True), wait="first"))
    assert reply.workflow_state == "Failed"


@pytest.mark.parametrize("by", ["app", "deadline"])
async def test_leaving_the_state_cancels_its_branches_first(store, by):
    worker, clock = Worker(held="bc"), FakeClock()
    async with AgentHost(fan(Branch(worker.agent, each=topics, into="found")), store=store, clock=clock) as host:
        machine = await host.open("c")
        ticket = await machine.submit("Go.")
        await worker.reached()
        await (machine.fire("leave") if by == "app" else clock.advance(600))
        assert (await ticket).text == "Left." and machine.workflow_data.found == []
        await at_rest(store)


async def test_a_deadline_that_is_not_legal_leaves_the_branches_running():
    worker, clock = Worker(held="b"), FakeClock()
    workflow = Workflow(
        [State("Work", branches=[Branch(worker.agent, each=topics, into="found")]), State("End", final=True)],
        [
            Transition("late", "Work", "End", after=5, guard=lambda _: False),
            Transition("done", "Work", "End", by="auto"),
        ],
        data=Data,
    )
    machine = ChatAgentStateMachine(agent_for(workflow=workflow), clock=clock)
    starting = asyncio.create_task(machine.start())
    await worker.reached()
    await clock.advance(5)
    await until(lambda: any(id.startswith("deadline") for id in machine._conversation.outcomes))
    worker.gates["b"].open()
    await starting
    assert machine.workflow_data.found == ["A", "B", "C", "D"] and max(worker.asked.values()) == 1


@pytest.mark.parametrize("how", ["crash", "cancel"])
async def test_no_finished_branch_runs_again(store, how):
    worker = Worker(held="cd")
    agent = fan(Branch(worker.agent, each=topics, into="found"), concurrency=2)
    host = AgentHost(agent, store=store)
    await (await host.open("c")).submit("Go.")
    await worker.reached()
    if how == "cancel":
        await host.cancel("c")
    await host.aclose(grace=0)
    worker.gates.clear()
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        await (host.recover() if how == "crash" else machine.start())
        assert machine.workflow_data.found == ["A", "B", "C", "D"]
        assert worker.asked == {"a": 1, "b": 1, "c": 2, "d": 2} and machine.usage.total_tokens >= 8
        await at_rest(store)


def without_failure_transition(*branches):
    states = [State("Work", branches=branches, concurrency=1), State("End", final=True)]
    return agent_for("ok", workflow=Workflow(states, [Transition("done", "Work", "End", by="auto")], data=Data))


async def test_after_a_failure_the_next_turn_runs_only_what_has_no_answer():
    worker = Worker(failing="c")
    machine = ChatAgentStateMachine(without_failure_transition(Branch(worker.agent, each=topics, into="found")))
    with pytest.raises(ModelError, match="No c"):
        await machine.start()
    worker.failing.clear()
    await machine.process_message("Try again.")
    assert machine.workflow_data.found == ["A", "B", "C", "D"] and worker.asked == {"a": 1, "b": 1, "c": 2, "d": 1}


async def test_a_new_message_is_not_answered_with_the_last_ones_results():
    branches = Branch(Worker().agent, into="found"), Branch(Worker(failing="a").agent, into="found")
    machine = ChatAgentStateMachine(without_failure_transition(*branches))
    with pytest.raises(ModelError):
        await machine.process_message("a")
    await machine.process_message("b")
    assert machine.workflow_data.found == ["B", "B"]


async def test_branches_that_a_deploy_has_changed_are_not_mixed_with_the_old_ones():
    machine = ChatAgentStateMachine(without_failure_transition(Branch(Worker(failing="c").agent, each=topics)))
    with pytest.raises(ModelError):
        await machine.start()
    renamed = Worker(failing="d").agent.replace(name="new", former_names=[""])
    machine.agent = without_failure_transition(Branch(renamed, each=topics))
    with pytest.raises(ModelError, match="No d"):
        await machine.start()
    machine.agent = without_failure_transition(Branch(Worker().agent, task="x", into="one"))
    with pytest.raises(errors.ResumeError, match="have changed"):
        await machine.start()
    await machine.start(redo=True)
    assert machine.workflow_data.one == "X"


@pytest.mark.parametrize("limits", [Limits(tokens=1000), Limits(cost=1)])
async def test_branches_share_their_parents_budget_even_if_they_are_optional(limits):
    machine = ChatAgentStateMachine(fan(Branch(spender(), each=lambda _: range(500), optional=True), limits=limits))
    with pytest.raises(LimitError):
        await machine.start()
    assert 1000 <= machine.usage.total_tokens <= 1000 + 32 * 10
    assert len(await journal(machine, events.BranchStarted)) == 32


async def test_what_finished_branches_spent_holds_back_the_later_ones():
    branch = Branch(agent_for(costing(100, text="ok"), repeat=True), each=lambda _: range(50))
    machine = ChatAgentStateMachine(fan(branch, concurrency=1, limits=Limits(tokens=1000)))
    with pytest.raises(LimitError):
        await machine.start()
    assert machine.usage.total_tokens == 1000


async def test_approvals_surface_on_the_parent_and_outlive_a_restart(store):
    paid = []

    def decide(request):
        last = request.messages[-1]
        return call("pay", name=last.text) if last.text in "bd" else last.text

    pay = tool(lambda name: paid.append(name) or "paid", name="pay", needs_approval=True)
    agent = fan(Branch(agent_for(decide, repeat=True, tools=[pay]), each=topics, into="found"), concurrency=1)
    async with AgentHost(agent, store=store) as host:
        first, second = (await (await host.open("c")).start()).pending_approvals
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        assert (await machine.deny(first.id, "No.")).pending_approvals == (second,)
        assert len(await journal(machine, events.BranchFinished)) == 3
        assert (await machine.approve(second.id, arguments={"name": "e"})).text == "Done."
        assert paid == ["e"] and [text[-4:] for text in machine.workflow_data.found] == ["a", " No.", "c", "paid"]
        await at_rest(store)


@pytest.mark.parametrize("paused", [False, True])
async def test_a_branchs_deadline_fires_by_itself(store, paused):
    worker, clock = Worker(held="" if paused else "a"), FakeClock()
    late = Branch(payer([], seconds=45), into="one")
    async with AgentHost(fan(late, Branch(worker.agent, task="a")), store=store, clock=clock) as host:
        machine = await host.open("c")
        ticket = await machine.submit("Go.")
        await until(lambda: any(when == clock.now() + 45 for when, _ in clock._timers.values()))
        await (ticket if paused else worker.reached())
        await clock.advance(45)
        if not paused:
            await until(lambda: len(machine._conversation.turn.branches) == 1)
            worker.gates["a"].open()
        await machine.wait_until_idle()
        assert machine.workflow_data.one == "Too late."


@pytest.mark.parametrize("how", ["cancel", "deadline", "fire"])
async def test_a_paused_branch_is_cancelled_with_its_parent(store, how):
    paid, clock = [], FakeClock()
    async with AgentHost(fan(Branch(payer(paid)), after=10), store=store, clock=clock) as host:
        machine = await host.open("c")
        await machine.process_message("Go.")
        await {"cancel": machine.cancel, "deadline": lambda: clock.advance(10), "fire": lambda: machine.fire("leave")}[
            how
        ]()
        await machine.wait_until_idle()
        assert not paid and machine.workflow_state == ("Work" if how == "cancel" else "Left")
        await at_rest(store)


async def test_a_cancel_reaches_the_branches_of_a_branch(store):
    worker = Worker(held="ab")
    async with AgentHost(fan(Branch(fan(Branch(worker.agent, each=topics)))), store=store) as host:
        ticket = await (await host.open("c")).submit("Go.")
        await worker.reached()
        await ticket.cancel()
        with pytest.raises(TurnCancelledError):
            await ticket
        await at_rest(store)


async def test_a_fork_goes_on_with_its_own_copies_of_the_branches(store):
    worker = Worker(held="d")
    async with AgentHost(fan(Branch(worker.agent, each=topics, into="found"), concurrency=1), store=store) as host:
        await (await host.open("c")).submit("Go.")
        await worker.reached()
        gate = worker.gates.pop("d")
        for id, resume in (("resumed", True), ("stopped", False)):
            await host.archive.fork("c", id, resume=resume)
            fork = await host.open(id)
            await (fork.wait_until_idle() if resume else fork.start())
            assert fork.workflow_data.found == ["A", "B", "C", "D"]
        gate.open()
    assert worker.asked == {"a": 1, "b": 1, "c": 1, "d": 3}


async def test_an_approved_branch_goes_on_without_its_siblings_whether_they_wait_or_work(store):
    paid, clock, busy = [], FakeClock(), Worker(held="a")
    payers = [Branch(payer(paid, seconds=45), task="Pay.", into="found") for _ in range(3)]
    async with AgentHost(fan(*payers, Branch(busy.agent, task="a")), store=store, clock=clock) as host:
        machine = await host.open("c")
        await machine.submit("Go.")
        await until(lambda: len(machine.pending_approvals) == 3)
        approving = asyncio.create_task(machine.approve(machine.pending_approvals[0].id))
        await until(lambda: paid and machine.current_state == "Processing")
        busy.gates["a"].open()
        second, _ = (await approving).pending_approvals
        assert len((await machine.approve(second.id)).pending_approvals) == 1 and len(paid) == 2
        await clock.advance(45)
        await machine.wait_until_idle()
        assert sorted(machine.workflow_data.found) == ["Paid.", "Paid.", "Too late."]
        await at_rest(store)


async def test_the_first_branch_to_be_approved_wins_alone():
    paid = []
    machine = ChatAgentStateMachine(fan(*[Branch(payer(paid), into="one") for _ in range(3)], wait="first"))
    _, second, _ = (await machine.process_message("Go.")).pending_approvals
    assert (await machine.approve(second.id)).text == "Done." and len(paid) == 1 and not machine.pending_approvals


async def test_a_child_that_was_stopped_while_it_waited_for_a_deadline_goes_on_from_there():
    ran, clock = [], FakeClock()
    states = [State("Soak", run=lambda _: ran.append(1)), State("Live", run=lambda _: "Live.", final=True)]
    soaker = agent_for(workflow=Workflow(states, [Transition("soaked", "Soak", "Live", after=45)]))
    machine = ChatAgentStateMachine(fan(Branch(soaker, into="one")), clock=clock)
    await machine.submit("Go.")
    await until(lambda: any(when == clock.now() + 45 for when, _ in clock._timers.values()))
    await machine.cancel()
    await clock.advance(45)
    await machine.start()
    assert machine.workflow_data.one == "Live." and ran == [1]


@pytest.mark.parametrize("resume", [False, True])
async def test_a_fork_repeats_no_tool_that_a_branch_has_run(store, resume):
    ran, gate = [], Gate()
    worker = agent_for(call("work"), gate, "ok", repeat=True, tools=[tool(lambda: ran.append(1), name="work")])
    async with AgentHost(fan(Branch(worker, into="one")), store=store) as host:
        await (await host.open("c")).submit("Go.")
        await gate.reached.wait()
        await host.archive.fork("c", "copy", resume=resume)
        fork = await host.open("copy")
        await (fork.wait_until_idle() if resume else fork.start())
        assert fork.workflow_data.one == "ok" and "work" in [
            m.name for m in worker.model.requests[-1].messages if m.role == "tool"
        ]
        await host.cancel("c")


async def test_a_subscriber_follows_the_branches_from_the_parent():
    async def work(context: Context):
        context.progress("Half way.")

    machine = ChatAgentStateMachine(fan(Branch(agent_for(call("work"), "ok", tools=[work]))))
    kinds = events.BranchesStarted, events.BranchStarted, ProgressDelta, events.BranchFinished
    async with machine.stream("Go.") as stream:
        begun, start, calling, half_way, finish = [event async for event in stream if isinstance(event, kinds)]
    assert begun.tasks[start.index].text == "Go." and (calling.text, half_way.text) == ("Calling work", "Half way.")
    assert start.key == half_way.call_id == finish.key and finish.output == "ok"


@pytest.mark.parametrize(
    ("branch", "fault"),
    [
        ({"each": lambda _: "abc"}, "must give a list"),
        ({"each": lambda _: ["a", " "]}, "can't be empty"),
        ({"each": lambda _: iter(int, 1)}, "at most 100,000"),
        ({"each": lambda _: (1 / 0 for _ in "a")}, "ZeroDivisionError"),
        ({"task": lambda _: 1 / 0}, "ZeroDivisionError"),
        ({"each": topics, "into": "notes"}, "can't be written"),
    ],
)
async def test_bad_tasks_and_results_take_the_failure_transition_and_say_why(branch, fault):
    reply, _ = await run(fan(Branch(agent_for("ok", repeat=True), **branch)))
    assert reply.workflow_state == "Failed" and fault in reply.text


@pytest.mark.parametrize(
    ("branch", "settings", "fault"),
    [
        ({"into": "fund"}, {}, "no such field"),
        ({"each": topics, "into": "one"}, {}, "must be a list"),
        ({"each": topics, "task": "x"}, {}, "both task= and each="),
        ({"each": ["a"]}, {}, "as a branch's each"),
        ({}, {"concurrency": 0}, "concurrency=0"),
        ({}, {"wait": "any"}, "wait='any'"),
        ({}, {"prompt": "Hi."}, "model's settings"),
    ],
)
def test_a_state_with_bad_branches_is_refused(branch, settings, fault):
    with pytest.raises(ChartError, match=fault):
        fan(Branch(agent_for(), **branch), **settings)


def test_rules_see_the_tools_of_branches_at_any_depth_and_diagrams_name_them():
    inner = fan(Branch(payer([]).replace(name="payer"), each=topics, into="found"))
    states = [State("Work", branches=[Branch(inner)]), State("Verified", final=True)]
    with pytest.raises(ChartError, match="'pay' only after 'Verified' is broken"):
        Workflow(states, [Transition("done", "Work", "Verified", by="auto")], rules=[only_after("pay", "Verified")])
    diagram = ChatAgentStateMachine(inner).diagram("workflow")
    assert "payer for each" in diagram.dot and "payer for each" in diagram.mermaid


@pytest.mark.parametrize("text", ["Check this.", ""])
async def test_a_task_that_is_the_users_message_has_its_attachments(store, text):
    def read(request):
        asked = request.messages[-1]
        return f"{asked.text.split()[-4]} {asked.images}"

    agent = fan(Branch(agent_for(read), into="one"), Branch(agent_for(echo), task="Mine.", into="found"))
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        await machine.process_message(text, files=[File(b"contents", name="a.txt")], images=["https://a.invalid/b"])
        assert machine.workflow_data.one == "contents ('https://a.invalid/b',)"
        assert machine.workflow_data.found == ["re: Mine."]
        assert (await replay(agent, "c", store=store)).divergence is None


async def test_the_same_words_with_another_file_are_a_new_task_and_a_retry_keeps_the_file(store):
    def read(request):
        if len(request.messages) == 1:
            raise ModelError("Not yet.")
        return request.messages[-1].text.split()[-4]

    workflow = Workflow([State("Work", branches=[Branch(agent_for(read, repeat=True), into="one")])], data=Data)
    async with AgentHost(agent_for(workflow=workflow), store=store) as host:
        machine = await host.open("c")
        for contents in (b"first", b"second"):
            with pytest.raises(ModelError):
                await machine.process_message("Check this.", files=[File(contents, name="a.txt")])
        await machine.start()
        assert machine.workflow_data.one == "second"
