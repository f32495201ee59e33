"""A conversation's work is done only by the agent that it belongs to."""

import pytest

from agent_fsm import Agent, AgentHost, Context, Hooks, Query, State, Transition, Workflow, errors, events, tool
from agent_fsm.testing import FakeClock, ScriptedModel, call
from tests.support import Gate, agent_for, assert_sound, echo, texts


async def cut_off(store, name):
    gate = Gate()
    host = AgentHost(agent_for(gate, name=name), store=store)
    await (await host.open("c")).submit("What are the salaries?", message_id="1")
    await gate.reached.wait()
    await host.aclose(grace=0)


@pytest.mark.parametrize(("first", "second"), [("public", "staff"), ("", "staff"), ("public", "")])
async def test_another_agents_host_reads_a_conversation_and_does_nothing_to_it(store, first, second):
    await cut_off(store, first)
    before = await store.read("c")
    async with AgentHost(agent_for(name=second), store=store) as host:
        assert await host.recover() == []
        machine = await host.open("c")
        assert texts(machine.history) == ["What are the salaries?"]
        for attempt in (
            machine.submit("More."),
            machine.process_message("Again.", message_id="1"),
            machine.cancel(),
            machine.deny("id"),
            machine.wait_until_idle(),
        ):
            with pytest.raises(errors.WrongAgentError, match=rf"former_names=\['{first}'\]"):
                await attempt
    assert await store.read("c") == before
    async with AgentHost(agent_for("No.", name=first), store=store) as host:
        assert await host.recover() == ["c"]


async def test_a_renamed_agent_takes_over_its_old_conversations(store):
    await cut_off(store, "old")
    async with AgentHost(agent_for("No.", name="new", former_names=["old"]), store=store) as host:
        assert await host.recover() == ["c"]
    assert [info.id for info in await store.list(Query(agent="new"))] == ["c"]
    assert [event.agent.name for event in await store.read("c") if event.agent] == ["old", "new"]


async def test_swapping_the_hosts_agent_for_one_of_another_name_keeps_its_conversations():
    async with AgentHost(agent_for(echo, name="old")) as host:
        await (await host.open("c")).process_message("one")
        host.agent = agent_for(echo, name="new")
        assert (await (await host.open("c")).process_message("two")).text == "re: two"


@pytest.mark.parametrize("settings", [{"name": "a\0"}, {"name": "x" * 513}, {"former_names": "old"}])
def test_a_name_that_cannot_be_stored_is_refused(settings):
    with pytest.raises(errors.ConfigurationError, match="name"):
        Agent("openai:gpt-5-mini", **settings)


def timed(entered, **settings):
    late = State("Late", on_enter=lambda context: entered.append(context.deps), final=True)
    workflow = Workflow([State("Waiting"), late], [Transition("expire", "Waiting", "Late", after=60)])
    return agent_for(workflow=workflow, **settings)


async def test_each_agent_fires_its_own_deadlines(store):
    clock, entered = FakeClock(), []
    for name in ("a", "b"):
        async with AgentHost(timed(entered, name=name, deps=name), store=store, clock=clock) as host:
            await (await host.open(name)).start()
    async with AgentHost(timed(entered, name="b", deps="b"), store=store, clock=clock):
        await clock.advance(60)
    assert entered == ["b"] and [info.id for info in await store.deadlines()] == ["a"]


async def test_a_swapped_agents_deadline_waits_for_that_agent(store):
    clock, entered = FakeClock(), []
    base = timed(entered, deps="default")
    async with AgentHost(base, store=store, clock=clock) as host:
        machine = await host.open("c")
        machine.agent = base.replace(deps="acme")
        await machine.start()
    async with AgentHost(base, store=store, clock=clock) as host:
        await clock.advance(60)
        machine = await host.open("c")
        assert not await machine.cancel() and machine.workflow_state == "Waiting"
        machine.agent = base.replace(deps="acme")
        await clock.advance(0)
    assert entered == ["acme"]


@pytest.mark.parametrize("then", ["swap again", "cancel"])
async def test_the_default_agent_never_goes_on_with_a_swapped_agents_turn(store, then):
    seen = []

    @tool(needs_approval=True)
    def refund(context: Context):
        seen.append(context.deps)

    hooks = Hooks(turn_end=lambda context, _: seen.append(f"end {context.deps}"))
    base = agent_for(call("refund"), "Done.", repeat=True, tools=[refund], hooks=hooks, deps="default")
    async with AgentHost(base, store=store) as host:
        machine = await host.open("c")
        machine.agent = base.replace(deps="acme", name="acme")
        (request,) = (await machine.process_message("Refund me")).pending_approvals
    async with AgentHost(base, store=store) as host:
        machine = await host.open("c")
        for attempt in (machine.approve(request.id), machine.submit("Hello?")):
            with pytest.raises(errors.WrongAgentError, match=r"Set machine\.agent"):
                await attempt
        if then == "cancel":
            assert await machine.cancel() and seen == []
            assert (await machine.process_message("Hello?")).text == "Done."
            assert seen == ["end default"]
        else:
            machine.agent = base.replace(deps="acme")
            await machine.approve(request.id)
            assert seen == ["acme", "end acme"]
    assert_sound(await store.read("c"))


async def test_recovery_leaves_a_turn_whose_agent_was_swapped_in_the_middle(store):
    before, after = Gate(), Gate()
    host = AgentHost(agent_for([before, call("missing")]), store=store)
    await (machine := await host.open("c")).submit("go")
    await before.reached.wait()
    machine.agent = agent_for(after)
    before.open()
    await after.reached.wait()
    await host.aclose(grace=0)
    async with AgentHost(agent_for(), store=store) as host:
        assert await host.recover() == []
        assert not any(isinstance(event, events.TurnResumed) for event in await store.read("c"))
        (machine := await host.open("c")).agent = agent_for("At last.")
    assert machine.history[-1].text == "At last."


async def test_a_cancel_frees_a_swapped_conversation_that_has_a_deadline_in_its_queue(store):
    clock, gate, base = FakeClock(), Gate(), timed([])
    host = AgentHost(base, store=store, clock=clock)
    (machine := await host.open("c")).agent = base.replace(model=ScriptedModel([gate]))
    await machine.submit("go")
    await gate.reached.wait()
    await clock.advance(60)
    await host.aclose(grace=0)
    async with AgentHost(base, store=store, clock=clock) as host:
        machine = await host.open("c")
        assert await machine.cancel()
        assert (await machine.start()).workflow_state == "Late"


async def test_a_sender_is_told_if_its_conversation_is_given_to_another_agent_while_it_waits(store):
    gate = Gate()
    async with AgentHost(agent_for([gate, "ok"], name="old"), store=store) as host:
        machine = await host.open("c")
        first, second = [await machine.submit(text) for text in ("one", "two")]
        await gate.reached.wait()
        await host.archive.migrate((await store.list())[0], agent="new")
        gate.open()
        assert (await first).text == "ok"
        with pytest.raises(errors.WrongAgentError, match="'new'"):
            await second
