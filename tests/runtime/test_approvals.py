import asyncio

import pytest

from agent_fsm import AgentHost, AgentState, Approval, Deny, Hooks, ToolCall, TurnCancelledError, errors, tool
from agent_fsm.testing import call
from tests.support import agent_for, assert_sound, echo, journal, machine_for, texts, triggers


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    async def note(text: str):
        ran.append(text)

    @tool(needs_approval=lambda arguments: arguments["amount"] > 10)
    async def pay(amount: int, key: str = "secret"):
        ran.append(amount)
        return f"paid {amount}"

    return [note, pay]


async def test_a_call_that_needs_approval_parks_the_turn_and_holds_no_task(tools, ran):
    before, heard = asyncio.all_tasks(), []
    machine = machine_for(call("pay", amount="50"), "Paid.", tools=tools)
    machine.set_response_callback(heard.append)
    reply = await machine.process_message("pay")
    (request,) = reply.pending_approvals
    assert (reply.status, request) == ("paused", Approval(request.id, "pay", {"amount": 50}))
    await machine.wait_until_idle()
    assert (machine.current_state, ran, heard, asyncio.all_tasks()) == ("AwaitingApproval", [], [], before)
    assert (await machine.approve(request.id)).text == "Paid."
    assert (ran, texts(heard)) == ([50], ["Paid."])
    assert triggers(machine) == ["enqueue", "dequeue", "request_approval", "decide", "finish"]


async def test_a_predicate_lets_small_calls_through(tools):
    assert (await machine_for(call("pay", amount=5), "Paid.", tools=tools).process_message("pay")).text == "Paid."


async def test_a_denial_reaches_the_model_with_its_reason(tools, ran):
    machine = machine_for(call("pay", amount=50), echo, tools=tools)
    (request,) = (await machine.process_message("pay")).pending_approvals
    assert (await machine.deny(request.id, "Too dear.")).text == "re: Not run: approval was denied. Too dear."
    assert ran == []


async def test_edited_arguments_are_checked_run_and_shown_to_the_model(tools, ran):
    machine = machine_for(call("pay", amount=50), echo, tools=tools)
    (request,) = (await machine.process_message("pay")).pending_approvals
    with pytest.raises(errors.InputError, match="amount"):
        await machine.approve(request.id, arguments={"amount": "lots"})
    reply = await machine.approve(request.id, arguments={"amount": 20})
    assert ran == [20] and '{"amount":20}' in reply.text


async def test_a_hook_sees_edited_arguments(tools, ran):
    hooks = Hooks(before_tool=lambda context, call: Deny("No.") if "999" in call.arguments else None)
    machine = machine_for(call("pay", amount=50), echo, tools=tools, hooks=hooks)
    (request,) = (await machine.process_message("pay")).pending_approvals
    await machine.approve(request.id, arguments={"amount": 999})
    assert ran == []


async def test_calls_that_share_a_servers_id_are_decided_apart_and_only_once(tools, ran):
    step = [ToolCall("pay", f'{{"amount": {amount}}}', server_id="same") for amount in (20, 30)]
    machine = machine_for(step, "ok", tools=tools)
    first, second = (await machine.process_message("pay")).pending_approvals
    assert (await machine.approve(second.id)).pending_approvals == (first,)
    for id in (second.id, "same"):
        with pytest.raises(errors.InputError, match=f"unknown or already decided.*{first.id}"):
            await machine.deny(id)
    assert (await machine.deny(first.id)).text == "ok"
    assert ran == [30]


async def test_a_pause_survives_closing_and_no_sibling_runs_twice_or_out_of_order(store, tools, ran):
    step = [call("note", text="before"), call("pay", amount=50), call("note", text="after")]
    async with AgentHost(agent_for(step, tools=tools), store=store) as host:
        machine = await host.open("c")
        paused = await machine.process_message("pay")
        behind = await machine.process_message("and then?")
        assert (behind.status, behind.pending_approvals, ran) == ("paused", paused.pending_approvals, ["before"])
    assert machine.current_state is AgentState.CLOSED
    async with AgentHost(agent_for("Paid.", "Next.", tools=tools), store=store) as host:
        assert await host.recover() == []
        machine, heard = await host.open("c"), []
        machine.set_response_callback(heard.append)
        assert (await machine.approve(machine.pending_approvals[0].id)).text == "Paid."
        await machine.wait_until_idle()
    assert (ran, texts(heard)) == (["before", 50, "after"], ["Paid.", "Next."])
    assert_sound(await store.read("c"))


async def test_two_hosts_that_approve_at_once_pay_once(store, tools, ran):
    agent = agent_for(call("pay", amount=50), "Paid.", tools=tools)
    async with AgentHost(agent, store=store) as one, AgentHost(agent, store=store) as other:
        (request,) = (await (await one.open("c")).process_message("pay")).pending_approvals
        machines = [await one.open("c"), await other.open("c")]
        results = await asyncio.gather(*(m.approve(request.id) for m in machines), return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["InputError", "Reply"] and ran == [50]


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
async def test_a_cancel_or_an_interrupt_denies_the_pending_calls(how, tools, ran):
    machine = machine_for(call("pay", amount=50), echo, tools=tools)
    ticket = await machine.submit("pay")
    (request,) = (await ticket).pending_approvals
    if how == "cancel":
        await machine.cancel()
    assert (await machine.process_message("stop", when_busy="interrupt")).text == "re: stop"
    with pytest.raises(TurnCancelledError):
        await ticket
    with pytest.raises(errors.InputError):
        await machine.approve(request.id)
    assert ran == []
    assert_sound(await journal(machine))


async def test_a_stream_ends_at_a_pause_and_leaves_the_turn_alone(tools):
    machine = machine_for(call("pay", amount=50), tools=tools)
    async with machine.stream("pay") as stream:
        seen = [event async for event in stream]
    assert seen[-1].target == machine.current_state == "AwaitingApproval" and stream.reply.status == "paused"


async def test_a_paused_message_goes_on_with_its_hooks_while_they_live_and_fails_once_they_are_gone(store, tools, ran):
    seen = []
    agent = agent_for(call("pay", amount=50), call("pay", amount=60), tools=tools)
    async with AgentHost(agent, store=store) as other:
        async with AgentHost(agent, store=store, max_idle=0) as sender:
            hooks = Hooks(after_tool=lambda context, result: seen.append(result.text))
            reply = await (await sender.open("c")).process_message("pay", hooks=hooks)
            reply = await (await other.open("c")).approve(reply.pending_approvals[0].id)
        with pytest.raises(errors.ResumeError, match="hooks"):
            await (await other.open("c")).approve(reply.pending_approvals[0].id)
    assert (seen, ran) == (["paid 50"], [50])
