"""What children share with their parents: a budget, deadlines and progress. And `Agent.run`."""

import asyncio
from contextlib import suppress

import pytest

from agent_fsm import (
    AgentError,
    AgentHost,
    AssistantMessage,
    Context,
    Hooks,
    LimitError,
    Limits,
    MemoryStore,
    ModelError,
    ProgressDelta,
    State,
    Transition,
    Usage,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.models.base import Completion
from agent_fsm.testing import FakeClock, call
from tests.support import FailingStore, Gate, agent_for, assert_sound, echo, journal, machine_for, until

noop = tool(lambda: "ok", name="noop")
LIMITS = pytest.mark.parametrize(
    "limits", [Limits(tokens=1000), Limits(conversation_tokens=1000), Limits(cost=1), Limits(conversation_cost=1)]
)


def costing(tokens, *calls, text=""):
    return Completion(AssistantMessage(text, calls), Usage(tokens, 0, reported_cost=tokens / 1000))


def spender():
    return agent_for(costing(10, call("noop")), repeat=True, tools=[noop], max_steps=None)


@LIMITS
async def test_children_side_by_side_and_their_children_share_one_budget(limits):
    def four_at_once(agent):
        script = costing(0, *[call("child", task="Go.")] * 4)
        return agent_for(script, repeat=True, tools=[agent.as_tool("child", "Works.")], tool_concurrency=4)

    async with AgentHost(four_at_once(four_at_once(spender())).replace(limits=limits)) as host:
        machine = await host.open("c")
        with pytest.raises(LimitError):
            await machine.process_message("Go.")
    assert 1000 <= machine.usage.total_tokens <= 1000 + 16 * 10


async def test_a_child_that_needs_more_than_an_equal_share_gets_it():
    child = agent_for(*[costing(100, call("noop"))] * 8, costing(0, text="Done."), repeat=True, tools=[noop])
    idle = agent_for(costing(0, text="Done."), repeat=True)
    script = costing(0, call("child", task="Go."), call("idle", task="Go.")), costing(0, text="Done.")
    tools = [child.as_tool("child", "Works."), idle.as_tool("idle", "Rests.")]
    reply = await machine_for(*script, tools=tools, tool_concurrency=2, limits=Limits(cost=1)).process_message("Go.")
    assert [result.text for result in reply.tool_results] == ["Done.", "Done."]


async def test_a_child_whose_server_reports_no_usage_still_spends_its_parents_tokens():
    child = agent_for(AssistantMessage("word " * 400), repeat=True)
    script = AssistantMessage("", (call("child", task="Go."),))
    machine = machine_for(script, repeat=True, tools=[child.as_tool("child", "Works.")], limits=Limits(tokens=1500))
    with pytest.raises(LimitError, match="tokens"):
        await machine.process_message("Go.")
    assert len(child.model.requests) == 2


def payer(paid, seconds=60, guard=None):
    """An agent whose approval lapses."""
    workflow = Workflow(
        [State("Paying", instructions="Pay."), State("Late", run=lambda _: "Too late.", final=True)],
        [Transition("lapse", "Paying", "Late", after=seconds, guard=guard)],
    )
    pay = tool(lambda: paid.append(1), name="pay", needs_approval=True)
    return agent_for(call("pay"), "Paid.", tools=[pay], workflow=workflow)


def caller_of(agent, **settings):
    return agent_for(call("child", task="Go."), echo, tools=[agent.as_tool("child", "Works.")], **settings)


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_paused_childs_deadline_fires_by_itself_after_a_restart(store, depth):
    clock, paid = FakeClock(), []
    agent = caller_of(caller_of(payer(paid))) if depth == 2 else caller_of(payer(paid))
    async with AgentHost(agent, store=store, clock=clock) as host:
        (request,) = (await (await host.open("c")).process_message("Go.")).pending_approvals
    async with AgentHost(agent, store=store, clock=clock) as host:
        await clock.advance(60)
        machine = await host.open("c")
        await machine.wait_until_idle()
        assert machine.history[-1].text == "re: " * depth + "Too late." and not paid
        with pytest.raises(errors.InputError):
            await machine.approve(request.id)
        assert await store.deadlines() == []
        assert_sound(await store.read("c"))


async def test_an_approval_that_comes_after_a_childs_deadline_is_refused_even_if_the_timer_is_late():
    clock, paid = FakeClock(), []
    async with AgentHost(caller_of(payer(paid)), clock=clock) as host:
        machine = await host.open("c")
        (request,) = (await machine.process_message("Go.")).pending_approvals
        clock._now += 61
        with pytest.raises(errors.InputError):
            await machine.approve(request.id)
        await machine.wait_until_idle()
    assert not paid and machine.history[-1].text == "re: Too late."


async def test_a_childs_deadline_that_is_not_legal_leaves_its_approval_and_the_parents_deadline(store):
    clock, paid = FakeClock(), []
    workflow = Workflow(
        [State("Open", instructions="Hi."), State("Shut", final=True)], [Transition("shut", "Open", "Shut", after=600)]
    )
    agent = caller_of(payer(paid, guard=lambda _: False), workflow=workflow)
    async with AgentHost(agent, store=store, clock=clock) as host:
        machine = await host.open("c")
        (request,) = (await machine.process_message("Go.")).pending_approvals
        await clock.advance(60)
        await machine.wait_until_idle()
        assert machine.pending_approvals == (request,) and await journal(machine, events.ApprovalsWithdrawn)
        assert (await machine.approve(request.id)).text == "re: Paid."
        await clock.advance(540)
        await machine.wait_until_idle()
        assert machine.workflow_state == "Shut"


async def test_a_child_that_waits_for_a_deadline_before_it_answers_is_waited_for():
    workflow = Workflow(
        [State("Waiting", run=lambda _: None), State("Done", run=lambda _: "Ready now.", final=True)],
        [Transition("wake", "Waiting", "Done", after=30)],
    )
    clock = FakeClock()
    async with AgentHost(caller_of(agent_for(workflow=workflow)), clock=clock) as host:
        ticket = await (await host.open("c")).submit("Go.")
        await until(lambda: any(when == clock.now() + 30 for when, _ in clock._timers.values()))
        await clock.advance(30)
        assert (await ticket).text == "re: Ready now."


async def test_the_progress_of_a_child_and_of_its_child_reaches_the_parents_subscribers():
    async def work(context: Context):
        context.progress("Half way.")

    machine = machine_for()
    machine.agent = caller_of(caller_of(agent_for(call("work"), "Done.", tools=[work])))
    async with machine.stream("Go.") as stream:
        lines = [(event.text, event.call_id) async for event in stream if isinstance(event, ProgressDelta)]
    call_id = stream.reply.tool_results[0].call_id
    assert lines == [("Calling child", call_id), ("Calling work", call_id), ("Half way.", call_id)]


async def test_run_answers_one_message_and_remembers_nothing():
    agent = agent_for(echo, '{"value": 3}', ModelError("down"))
    assert (await agent.run("one")).text == "re: one"
    assert (await agent.run("two", output_type=int)).output == 3
    assert len(agent.model.requests[-1].messages) == 1
    with pytest.raises(ModelError, match="down"):
        await agent.run("three")


async def test_run_says_so_if_a_tool_needs_approval():
    paid = []
    with pytest.raises(errors.ConfigurationError, match="'pay' needs approval"):
        await payer(paid).run("Go.")
    assert not paid


@LIMITS
@pytest.mark.parametrize("place", ["tool", "thread", "hook", "action"])
async def test_what_run_spends_inside_a_turn_counts_toward_its_limits(limits, place):
    helper = agent_for(costing(100, text="ok"), repeat=True)

    async def work(*_):
        with suppress(LimitError):
            for _ in range(50):
                await asyncio.gather(helper.run("a"), helper.run("b"), return_exceptions=True)

    acting = Workflow(
        [State("A", on_enter=work, instructions="Hi."), State("B", final=True)], [Transition("end", "A", "B")]
    )
    settings = {
        "tool": {"tools": [tool(work, name="work")]},
        "thread": {"tools": [tool(lambda: asyncio.run(work()), name="work")]},
        "hook": {"hooks": Hooks(turn_start=work)},
        "action": {"workflow": acting},
    }[place]
    machine = machine_for(costing(0, call("work")), limits=limits, **settings)
    with pytest.raises(LimitError) as raised:
        await machine.process_message("Go.")
    assert 1000 <= machine.usage.total_tokens == raised.value.turn_usage.total_tokens <= 1100
    assert machine.usage.total_tokens == 100 * len(helper.model.requests)
    assert_sound(await journal(machine))


async def test_a_cancel_reaches_run_and_what_it_had_spent_is_kept(store):
    gate = Gate()
    helper = agent_for(costing(70, call("noop")), gate, tools=[noop])

    async def work():
        await helper.run("Go.")

    async with AgentHost(agent_for(costing(0, call("work")), tools=[work]), store=store) as host:
        machine = await host.open("c")
        ticket = await machine.submit("Go.")
        await gate.reached.wait()
        await machine.cancel()
        with pytest.raises(AgentError):
            await ticket
    assert assert_sound(await store.read("c")).usage.total_tokens == 70


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_child_that_makes_progress_between_crashes_is_not_given_up(depth):
    store, gates = MemoryStore(), [Gate() for _ in range(5)]
    agent = agent_for(*[line for gate in gates for line in (call("noop"), gate)], "Done.", tools=[noop])
    for _ in range(depth):
        agent = caller_of(agent)
    for gate in gates:
        host = AgentHost(agent, store=store)
        await (await host.open("c")).submit("Go.", message_id="m")
        await asyncio.wait_for(gate.reached.wait(), 10)
        await until(lambda: host._registry.sessions["c"].conversation.turn.crashes.deaths == 0)  # noqa: B023
        await host.aclose(grace=0)
    async with AgentHost(agent, store=store) as host:
        assert (await (await host.open("c")).process_message("Go.", message_id="m")).text.endswith("Done.")


@pytest.mark.parametrize("lands", [False, True])
async def test_a_write_that_fails_as_a_child_starts_is_tried_again(lands):
    store = FailingStore()
    store.kind, store.times, store.lands = events.ConversationLinked, 1, lands
    async with AgentHost(caller_of(agent_for("Done.")), store=store) as host:
        assert (await (await host.open("c")).process_message("Go.")).text == "re: Done."


async def test_a_close_that_comes_as_a_child_is_opened_lets_it_finish():
    gate = Gate()

    class SlowToOpen(MemoryStore):
        async def read(self, id, *args, **options):
            if "/" in id:
                await gate()
            return await super().read(id, *args, **options)

    host = AgentHost(caller_of(agent_for("Done.")), store=SlowToOpen())
    machine = await host.open("c")
    await machine.submit("Go.")
    await gate.reached.wait()
    closing = asyncio.create_task(host.aclose())
    await until(lambda: machine._session.phase.name != "OPEN")
    gate.open()
    await closing
    assert machine.history[-1].text == "re: Done."
