import pytest

from agent_fsm import AgentHost, Context, Limits, ModelError, Query, TurnCancelledError, errors, events, tool
from agent_fsm.testing import call
from tests.support import Gate, agent_for, assert_sound, echo, machine_for, requests, texts


def boss(expert, *script):
    return agent_for(*script, tools=[expert.as_tool("expert", "Ask the expert.")], deps="shared")


async def test_an_agent_as_a_tool_has_its_own_linked_conversation_and_its_usage_adds_up(store):
    def look(context: Context):
        return f"{context.deps} {context.metadata['sender']}"

    expert = agent_for(call("look"), echo, tools=[look])
    async with AgentHost(boss(expert, call("expert", task="find it"), echo), store=store, max_turns=1) as host:
        updates = host.subscribe()
        reply = await (await host.open("c")).process_message("private", metadata={"sender": "ada"})
        (info,) = await store.list(Query(parent="c"))
        child = await host.open(info.id)
    assert reply.text == "re: re: shared ada" and texts(child.history)[0] == "find it"
    own = sum(e.usage.total_tokens for e in await store.read("c") if isinstance(e, events.ModelResponded))
    assert reply.usage.total_tokens == own + child.usage.total_tokens
    assert [update.conversation_id async for update in updates if update.reply] == ["c"]


async def test_the_model_sees_a_task_parameter_and_a_failure_as_an_error_result():
    machine = machine_for(
        call("expert", task="x"), "ok", tools=[agent_for(ModelError("down")).as_tool("expert", "Ask.")]
    )
    (result,) = (await machine.process_message("go")).tool_results
    assert result.is_error and "down" in result.text
    assert requests(machine)[0].tools[0].json_schema["required"] == ["task"]


@pytest.mark.parametrize("paused", [False, True])
async def test_a_cancel_reaches_the_other_agent(store, paused):
    gate = Gate()
    expert = agent_for(call("work"), tools=[tool(gate.__call__, name="work", needs_approval=paused)])
    async with AgentHost(boss(expert, call("expert", task="x")), store=store) as host:
        machine = await host.open("c")
        ticket = await machine.submit("go")
        await (ticket if paused else gate.reached.wait())
        await machine.cancel()
        with pytest.raises(TurnCancelledError):
            await ticket
        assert [info.state for info in await store.list()] == ["Ready", "Ready"]
    for info in await store.list():
        assert [outcome.status for outcome in assert_sound(await store.read(info.id)).outcomes.values()] == [
            "cancelled"
        ]
    assert machine.usage.output_tokens == 2


async def test_approvals_surface_through_two_levels_and_a_restart(store):
    paid = []

    @tool(needs_approval=True)
    def pay(amount: int):
        paid.append(amount)

    clerk = agent_for(call("pay", amount=1), call("pay", amount=2), "Paid once.", tools=[pay])
    agent = boss(boss(clerk, call("expert", task="pay"), echo), call("expert", task="have it paid"), echo)
    async with AgentHost(agent, store=store) as host:
        (request,) = (await (await host.open("c")).process_message("go")).pending_approvals
    assert (request.name, request.arguments) == ("pay", {"amount": 1})
    async with AgentHost(agent, store=store) as host:
        with pytest.raises(errors.InputError, match="parent"):
            await (await host.open((await store.list())[-1].id)).approve(request.id)
        machine = await host.open("c")
        (request,) = (await machine.approve(request.id, arguments={"amount": 5})).pending_approvals
        assert (await machine.deny(request.id)).text == "re: re: Paid once."
    assert paid == [5]


async def test_the_callers_token_limit_binds_the_other_agent():
    expert = agent_for(call("missing"), repeat=True)
    machine = machine_for(call("expert", task="x"), tools=[expert.as_tool("expert", "Ask.")], limits=Limits(tokens=30))
    with pytest.raises(errors.LimitError):
        await machine.process_message("go")
    assert len(expert.model.requests) < 5


async def test_a_crash_resumes_the_other_agent_where_it_was(store):
    gate, paid = Gate(), []
    expert = agent_for(call("pay"), gate, "Paid.", tools=[tool(lambda: paid.append(1), name="pay")])
    agent = boss(expert, call("expert", task="pay"), echo)
    host = AgentHost(agent, store=store)
    await (await host.open("c")).submit("go")
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with AgentHost(agent, store=store) as host:
        assert await host.recover() == ["c"]
        assert ((await host.open("c")).history[-1].text, paid) == ("re: Paid.", [1])
