import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

from agent_fsm import AgentHost, ChatAgentStateMachine, SQLiteStore, State, Transition, Workflow, errors, events, tool
from agent_fsm.testing import FakeClock, call
from tests.support import Gate, agent_for, assert_sound, echo, journal, triggers, until

HOUR = 3600


class Data(BaseModel):
    urgent: bool = False


def waiting(after=timedelta(hours=1), *more, **late):
    return Workflow(
        [State("Waiting"), State("Busy"), State("Late", final=True, **late)],
        [
            *more,
            Transition("expire", "Waiting", "Late", after=after),
            Transition("leave", "Waiting", "Busy", by="app"),
            Transition("back", ["Busy", "Waiting"], "Waiting", by="app"),
        ],
        data=Data,
    )


async def started(*script, workflow=None, **settings):
    clock = FakeClock()
    machine = ChatAgentStateMachine(agent_for(*script, workflow=workflow or waiting(), **settings), clock=clock)
    await machine.start()

    async def wait(seconds):
        await clock.advance(seconds)
        await machine.wait_until_idle()
        return machine.workflow_state

    return machine, clock, wait


async def test_a_deadline_fires_on_its_own_and_what_follows_reaches_the_callback():
    before, heard = asyncio.all_tasks(), []
    machine, _, wait = await started("ok", echo, workflow=waiting(prompt="Say goodbye."))
    machine.set_response_callback(heard.append)
    await machine.process_message("A message does not restart it.")
    assert (await wait(HOUR - 1), asyncio.all_tasks()) == ("Waiting", before)
    assert (await wait(1), heard[-1].text) == ("Late", "re: Say goodbye.")


async def test_a_deadline_fires_on_the_real_clock():
    machine = ChatAgentStateMachine(agent_for(workflow=waiting(0.05)))
    await machine.start()
    await until(lambda: machine.workflow_state == "Late")
    await machine.aclose()


async def test_a_deadline_lapses_when_its_state_is_left_and_restarts_on_each_entry():
    machine, _, wait = await started()
    await machine.fire("leave")
    assert await wait(2 * HOUR) == "Busy"
    for _ in range(2):
        await machine.fire("back")
        assert await wait(HOUR - 1) == "Waiting"
    assert await wait(1) == "Late"


async def test_a_deadline_whose_guard_does_not_hold_gives_way_to_the_next():
    rush = Transition("rush", "Waiting", "Busy", after=60, guard=lambda data: data.urgent)
    machine, _, wait = await started(workflow=waiting(HOUR, rush))
    assert [await wait(60), await wait(HOUR - 61), await wait(1)] == ["Waiting", "Waiting", "Late"]
    assert_sound(await journal(machine))


@pytest.mark.parametrize(("trigger", "after"), [("rush", HOUR), ("expire", 60)])
async def test_deadlines_that_share_a_time_or_a_name_are_each_taken_at_their_own(trigger, after):
    other = Transition(trigger, "Waiting", "Busy", after=after, guard=lambda data: data.urgent)
    _, _, wait = await started(workflow=waiting(HOUR, other))
    assert [await wait(60), await wait(HOUR - 60)] == ["Waiting", "Late"]


async def test_a_deploy_whose_data_does_not_fit_leaves_a_guarded_deadline_for_the_next(store):
    class Other(BaseModel):
        urgent: list[int] = []

    def agent(data):
        expire = Transition("expire", "Waiting", "Late", after=HOUR, guard=lambda data: not data.urgent)
        return agent_for(workflow=Workflow([State("Waiting"), State("Late", final=True)], [expire], data=data))

    clock = FakeClock()
    async with AgentHost(agent(Data), store=store, clock=clock) as host:
        await (await host.open("c")).start()
    async with AgentHost(agent(Other), store=store, clock=clock) as host:
        await clock.advance(HOUR)
        with pytest.raises(errors.InputError, match="does not fit"):
            await (await host.open("c")).process_message("Hello?")
    async with AgentHost(agent(Data), store=store, clock=clock):
        await clock.advance(0)
    assert (await store.list())[0].workflow_state == "Late"


async def test_a_deadline_waits_for_the_steps_results():
    gate = Gate()
    machine, clock, _ = await started(call("work"), "ok", tools=[tool(gate.__call__, name="work")])
    ticket = await machine.submit("go")
    await gate.reached.wait()
    await clock.advance(HOUR)
    assert machine.workflow_state == "Waiting"
    gate.open()
    reply = await ticket
    assert (reply.workflow_state, reply.tool_results[0].is_error) == ("Late", False)


@pytest.mark.parametrize("already_paused", [True, False])
async def test_a_deadline_denies_pending_calls(already_paused):
    gate, ran = Gate(), []
    pay = tool(lambda: ran.append(1), name="pay", needs_approval=True)
    machine, clock, wait = await started([gate, call("pay")], echo, tools=[pay])
    await machine.submit("go")
    await gate.reached.wait()
    if already_paused:
        gate.open()
        await machine.wait_until_idle()
    await clock.advance(HOUR)
    gate.open()
    assert (await wait(0), ran) == ("Late", [])
    assert "deadline passed" in machine.history[-1].text
    assert_sound(await journal(machine))


async def test_a_deadline_whose_guard_does_not_hold_leaves_pending_calls_alone():
    rush = Transition("rush", "Waiting", "Busy", after=60, guard=lambda data: data.urgent)
    pay = tool(lambda: 0, name="pay", needs_approval=True)
    machine, _, wait = await started(call("pay"), echo, tools=[pay], workflow=waiting(HOUR, rush))
    await machine.process_message("go")
    assert (await wait(60), len(machine.pending_approvals)) == ("Waiting", 1)
    assert await wait(HOUR - 60) == "Late"
    assert_sound(await journal(machine))


async def test_a_deadline_outlives_the_renaming_of_its_trigger(store):
    clock = FakeClock()
    async with AgentHost(agent_for(workflow=waiting()), store=store, clock=clock) as host:
        await (await host.open("c")).start()
    renamed = Workflow(
        [State("Waiting"), State("Late", final=True)], [Transition("lapse", "Waiting", "Late", after=HOUR)]
    )
    async with AgentHost(agent_for(workflow=renamed), store=store, clock=clock) as host:
        await clock.advance(HOUR)
        machine = await host.open("c")
        await machine.wait_until_idle()
        assert triggers(machine, "workflow") == ["lapse"]


async def test_deadlines_are_absolute_and_fire_once_after_a_restart_for_conversations_not_in_memory(store):
    clock, entered = FakeClock(), []
    agent = agent_for(workflow=waiting(on_enter=lambda context: entered.append(context.conversation_id)))
    async with AgentHost(agent, store=store, clock=clock) as host:
        await asyncio.gather(*[(await host.open(f"c{n}")).start() for n in range(120)])
        await clock.advance(HOUR / 2)
        await (await host.open("later")).start()
    await clock.advance(HOUR / 2)
    async with AgentHost(agent, store=store, clock=clock, max_idle=0), AgentHost(agent, store=store, clock=clock):
        await until(lambda: len(entered) >= 120)
        assert "later" not in entered
        await clock.advance(HOUR / 2)
        await until(lambda: "later" in entered)
    assert len(entered) == len(set(entered)) == 121 and await store.deadlines() == []


def signed_in(**settings):
    """Only a session that has not expired may refund. The clock jumps past that, with no timer firing."""
    clock, refunds = FakeClock(), []
    refund = tool(lambda: refunds.append(1), name="refund")
    moves = [Transition("expire", "In", "Out", after=HOUR), Transition("sign_in", ["In", "Out"], "In", by="app")]
    workflow = Workflow([State("In", tools=[refund], **settings), State("Out")], moves)

    def jump():
        clock._now += HOUR

    def decide(request):
        return call("refund") if request.messages[-1].text == "Refund me" else "ok"

    return agent_for(decide, repeat=True, workflow=workflow), clock, jump, refunds


@pytest.mark.parametrize("before", ["queue", "interrupt", "reject", "steer", "a cancel", "a close"])
async def test_no_input_destroys_a_deadline_that_is_due(store, before):
    agent, clock, jump, refunds = signed_in()
    async with AgentHost(agent, store=store, clock=clock) as host:
        machine = await host.open("c")
        await machine.start()
        jump()
        if before == "a cancel":
            assert not await machine.cancel()
        elif before == "a close":
            await machine.submit("Hello")
            await machine.aclose(cancel=True)
            machine = await host.open("c")
        await machine.process_message("Refund me", when_busy="queue" if " " in before else before)
    assert (machine.workflow_state, refunds) == ("Out", [])
    assert_sound(await store.read("c"))


async def test_a_deadline_whose_turn_is_cancelled_before_its_move_fires_again_by_itself():
    gate = Gate()
    agent, clock, _, _ = signed_in(on_enter=gate)
    machine = ChatAgentStateMachine(agent, clock=clock)
    starting = asyncio.create_task(machine.start())
    await gate.reached.wait()
    await clock.advance(HOUR)
    await machine.cancel()
    await asyncio.gather(starting, return_exceptions=True)
    await machine.cancel()
    await until(lambda: machine.workflow_state == "Out")


async def test_a_queued_message_meets_a_deadline_whose_timer_is_late():
    gate = Gate()
    agent, clock, jump, refunds = signed_in()
    machine = ChatAgentStateMachine(agent, clock=clock)
    machine.set_response_callback(gate)
    tickets = [await machine.submit(text) for text in ("Hello", "Refund me")]
    await gate.reached.wait()
    jump()
    gate.open()
    assert ((await tickets[1]).workflow_state, refunds) == ("Out", [])


async def test_a_guard_that_raises_drops_its_deadline_and_is_logged(caplog):
    broken = Transition("rush", "Waiting", "Busy", after=60, guard=lambda data: 1 / 0)
    _, _, wait = await started(workflow=waiting(HOUR, broken))
    assert [await wait(60), await wait(HOUR - 60)] == ["Waiting", "Late"]
    assert caplog.text.count("ZeroDivisionError: division by zero") == 1


def test_an_overdue_deadline_goes_before_a_new_message():
    clock = FakeClock()
    machine = ChatAgentStateMachine(agent_for("ok", workflow=waiting()), clock=clock)
    machine.ask("one")
    clock._now += HOUR
    with pytest.raises(errors.WorkflowFinishedError):
        machine.ask("two")
    assert triggers(machine, "workflow") == ["expire"]


async def test_a_host_leaves_the_deadlines_of_other_agents_alone(store):
    clock = FakeClock()
    async with AgentHost(agent_for(workflow=waiting()), store=store, clock=clock) as host:
        await (await host.open("c")).start()
    async with AgentHost(agent_for(), store=store, clock=clock):
        await clock.advance(2 * HOUR)
    assert isinstance((await store.read("c"))[-3], events.DeadlineSet) and len(await store.deadlines()) == 1


class Counting(SQLiteStore):
    looks = 0

    async def deadlines(self, limit=100):
        self.looks += 1
        return await super().deadlines(limit)


@pytest.mark.parametrize("ours", [True, False])
async def test_overdue_deadlines_are_read_a_page_at_a_time_and_then_left_in_peace(tmp_path, ours):
    clock, agent = FakeClock(), agent_for(workflow=waiting())
    async with AgentHost(agent, store=SQLiteStore(tmp_path / "db"), clock=clock) as host:
        await asyncio.gather(*[(await host.open(f"c{n}")).start() for n in range(250)])
    await clock.advance(HOUR)
    async with AgentHost(agent if ours else agent_for(), store=(store := Counting(tmp_path / "db")), clock=clock):
        await clock.advance(0)
        assert 1 < store.looks <= 6
        assert len(await store.deadlines(1000)) == (0 if ours else 250)
