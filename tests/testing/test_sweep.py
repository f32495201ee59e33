from datetime import timedelta

import pytest
from pydantic import BaseModel

from agent_fsm import Agent, AgentHost, Context, MemoryStore, State, ToolResult, Transition, Workflow, events, tool
from agent_fsm.runtime.subscriptions import Feed
from agent_fsm.testing import SweepError, call, fault_sweep
from agent_fsm.testing.guarantees import broken_guarantees
from tests.support import journal, machine_for

REPLIES = {"Pay 5": [call("charge", amount=5), "Paid."]}


def shop(**settings):
    @tool(**settings)
    async def charge(amount: int, context: Context[list]):
        context.deps.append(amount)

    return lambda model: Agent(model, tools=[charge], deps=[])


def charged_at_most_once(machine):
    assert len(machine.agent.deps) <= 1, f"charged {machine.agent.deps}"


@pytest.mark.parametrize("needs_approval", [False, True])
async def test_a_sound_agent_passes_every_fault_at_every_point(needs_approval):
    endings = set()

    def invariant(machine):
        charged_at_most_once(machine)
        endings.add(tuple(message.text.split(":")[0] for message in machine.history))

    assert await fault_sweep(shop(needs_approval=needs_approval), ["Pay 5"], REPLIES, invariant) >= 25
    assert endings >= {
        (),
        ("Pay 5",),
        ("Pay 5", "", "null", "Paid."),
        ("Pay 5", "", "Outcome unknown", "Paid."),
        ("Pay 5", "", "null", "Paid.", "One more thing.", "OK."),
    }


async def test_a_tool_wrongly_marked_idempotent_is_caught_with_a_timeline():
    with pytest.raises(SweepError) as caught:
        await fault_sweep(shop(idempotent=True), ["Pay 5"], REPLIES, charged_at_most_once)
    headline, _, *timeline = str(caught.value).splitlines()
    assert "a crash before event 7 (ToolFinished)" in headline and "charged [5, 5]" in headline
    marker = next(index for index, line in enumerate(timeline) if line.startswith(">>>>"))
    assert [timeline[marker + offset].split()[1] for offset in (-1, 1, 2)] == [
        "ToolStarted",
        "TurnResumed",
        "ToolStarted",
    ]


async def test_steps_may_fire_moves_and_let_time_pass_and_agents_may_be_tools():
    workflow = Workflow(
        [State("Open"), State("Waiting"), State("Done", final=True)],
        [Transition("wait", "Open", "Waiting", by="app"), Transition("expire", "Waiting", "Done", after=60)],
    )

    def make(model):
        clerk = shop(needs_approval=True)(model)
        return Agent(model, tools=[clerk.as_tool("clerk", "Pays.")], workflow=workflow, deps=clerk.deps)

    states = set()
    steps = ["Go", lambda machine: machine.fire("wait"), timedelta(hours=1)]
    replies = {"Go": [call("clerk", task="Pay 5")], **REPLIES}
    await fault_sweep(make, steps, replies, lambda m: charged_at_most_once(m) or states.add(m.workflow_state))
    assert "Done" in states


async def test_a_script_that_fails_without_any_fault_is_reported_as_such():
    with pytest.raises(SweepError, match="With no fault: A step raised IllegalTransitionError"):
        await fault_sweep(shop(), [lambda machine: machine.fire("nothing")], {})
    with pytest.raises(SweepError, match="With no fault: The invariant returned False"):
        await fault_sweep(shop(), ["Hi"], {}, lambda machine: False)


async def test_a_journal_that_breaks_a_guarantee_is_found_out():
    machine = machine_for(call("missing"), "ok")
    await machine.process_message("go")
    whole = await journal(machine)
    cut = whole[: 1 + next(i for i, event in enumerate(whole) if isinstance(event, events.ModelResponded))]
    assert list(broken_guarantees(whole)) == []
    assert [problem.split()[-2:] for problem in broken_guarantees(cut)] == [
        ["in", "Processing."],
        ["0", "outcomes."],
        ["no", "result."],
    ]


@pytest.mark.parametrize(
    ("steps", "replies", "cause"),
    [
        (["Pay 5"], {"Pay 5.": REPLIES["Pay 5"]}, "never asked 'Pay 5.'.*Did you mean 'Pay 5'"),
        (["Pay 5"], {"Pay 5": [call("charge", sum=5)]}, "arguments are not valid"),
        (["Pay 5"], {"Pay 5": [call("chrage", amount=5)]}, "no tool 'chrage'"),
        (["Pay 5"], {"Pay 5": "Paid."}, "even for one"),
        ("Pay 5", REPLIES, "even for one"),
    ],
)
async def test_a_script_that_would_test_nothing_is_refused(steps, replies, cause):
    with pytest.raises(AssertionError, match=cause):
        await fault_sweep(shop(idempotent=True), steps, replies, charged_at_most_once)


async def test_replies_go_on_after_a_correction():
    class Count(BaseModel):
        n: int

    assert await fault_sweep(
        lambda model: Agent(model, output_type=Count), ["a"], {"a": ["{}", '{"n": 1}'], "One more thing.": ['{"n": 2}']}
    )


async def test_a_late_result_that_lands_after_the_close_is_not_a_missed_event(monkeypatch):
    async def close_then_land(host, *, grace, close=AgentHost.aclose):
        await close(host, grace=grace)
        (info,) = await host.store.list() or [None]
        if info and info.state == "Ready":
            events.stamp(late := events.ToolFinishedLate(ToolResult("1", "charge", "")), info.seq + 1, info.updated)
            MemoryStore.add(host.store, info.id, [late])

    monkeypatch.setattr(AgentHost, "aclose", close_then_land)
    assert await fault_sweep(shop(), ["Pay 5"], REPLIES, charged_at_most_once) >= 25


@pytest.mark.parametrize("lost", [events.ToolStarted, events.TurnEnded])
async def test_a_subscriber_that_misses_events_is_found_out(monkeypatch, lost):
    def lossy(feed, id, appended, publish=Feed.publish):
        if not any(isinstance(event, lost) for event in appended):
            publish(feed, id, appended)

    monkeypatch.setattr(Feed, "publish", lossy)
    with pytest.raises(SweepError, match="A subscriber missed an event"):
        await fault_sweep(shop(), ["Pay 5"], REPLIES)
