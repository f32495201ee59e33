"""`by="limit"`: where a workflow goes when its turn has used up a budget."""

import pytest

from agent_fsm import Branch, ChatAgentStateMachine, LimitError, Limits, State, Transition, Workflow, events
from agent_fsm.testing import FakeClock, call, fault_sweep, replay
from tests.runtime.test_children import costing, noop, spender
from tests.support import Gate, agent_for, journal, triggers

SORRY = State("Sorry", run=lambda context: context.error.message, final=True)
GIVE_UP = Transition("give_up", "Work", "Sorry", by="limit")
WORK = State("Work", tools=[noop])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_steps": 2}, "2 steps"),
        ({"limits": Limits(tokens=15)}, "15 tokens"),
        ({"limits": Limits(cost=0.015)}, "cost"),
    ],
)
async def test_a_spent_budget_takes_it_and_replays(settings, words):
    agent = agent_for(costing(10, call("noop")), repeat=True, workflow=Workflow([WORK, SORRY], [GIVE_UP]), **settings)
    machine = ChatAgentStateMachine(agent)
    reply = await machine.process_message("Go.")
    assert words in reply.text and (reply.workflow_state, len(agent.model.requests)) == ("Sorry", 2)
    assert (await replay(agent, machine)).divergence is None


async def test_too_many_laps_take_it():
    again = Transition("again", "Work", "Work", by="auto")
    workflow = Workflow([State("Work", prompt="Try."), SORRY], [again, GIVE_UP], max_laps=2)
    assert "max_laps" in (await ChatAgentStateMachine(agent_for("No.", repeat=True, workflow=workflow)).start()).text


async def test_branches_are_stopped_before_it_is_taken():
    work = State("Work", branches=[Branch(spender(), each=lambda _: range(50))], concurrency=4)
    machine = ChatAgentStateMachine(agent_for(workflow=Workflow([work, SORRY], [GIVE_UP]), limits=Limits(tokens=100)))
    assert "100 tokens" in (await machine.start()).text
    assert len(await journal(machine, events.BranchStarted)) == len(await journal(machine, events.BranchFinished)) == 4


async def test_it_gives_the_target_no_more_budget():
    workflow = Workflow([WORK, State("Sorry", prompt="Sum up.", final=True)], [GIVE_UP])
    machine = ChatAgentStateMachine(agent_for(call("noop"), "So far.", workflow=workflow, max_steps=1))
    with pytest.raises(LimitError):
        await machine.process_message("Go.")
    assert (await machine.start()).text == "So far."


async def test_the_time_limit_ends_the_turn_where_it_is():
    gate, clock = Gate(), FakeClock()
    agent = agent_for([gate, "Late."], workflow=Workflow([WORK, SORRY], [GIVE_UP]), limits=Limits(seconds=5))
    machine = ChatAgentStateMachine(agent, clock=clock)
    ticket = await machine.submit("Go.")
    await gate.reached.wait()
    await clock.advance(5)
    with pytest.raises(LimitError):
        await ticket
    assert machine.workflow_state == "Work"


async def test_it_survives_a_fault_at_any_point():
    def make_agent(model):
        return agent_for(workflow=Workflow([WORK, SORRY], [GIVE_UP]), max_steps=2).replace(model=model)

    await fault_sweep(
        make_agent, ["Go."], lambda request: call("noop"), lambda machine: len(triggers(machine, "workflow")) <= 1
    )
