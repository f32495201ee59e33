import asyncio
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from agent_fsm import AgentHost, ChartError, ChatAgentStateMachine, History, SQLiteStore, Transition, Workflow
from agent_fsm.testing import FakeClock, ScriptedModel, call
from examples import support_bot
from tests.cli.shell import Shell, example
from tests.support import Gate
from tests.wire_server import HANG, WireServer, answer, stream, tool_calls

ADA = call("sign_in", email=" Ada@Example.com", pin="4821")
WRONG = call("sign_in", email="bob@example.com", pin="0000")
OUTERMOST = [
    support_bot.WORKFLOW.states[name]
    for name in ("Identify", "Session", "Refunding", "SignedOut", "Escalated", "Closed")
]
REFUNDED = "SELECT id FROM orders WHERE refund_key IS NOT NULL"


@pytest.fixture
def shop(tmp_path):
    return tmp_path / "shop.db"


def bot(shop, *script):
    return support_bot.make_agent(ScriptedModel(script), shop)


def rows(shop, query):
    with closing(sqlite3.connect(shop)) as database:
        return database.execute(query).fetchall()


def asks_refund(order):
    return call("start_refund", order=order), call("confirm"), call("refund", order=order)


def on_the_wire(*steps):
    return [tool_calls((step.name, step.arguments)) for step in steps]


async def ask_and_confirm(machine):
    assert (await machine.process_message("I want a refund.")).workflow_state == "Confirming"
    (request,) = (await machine.process_message("Yes.")).pending_approvals
    return request


async def test_a_refund_waits_for_approval_and_is_made_once(shop):
    script = ADA, *asks_refund(1001), "Done.", *asks_refund(1001), "No.", call("list_orders"), call("close"), "Bye."
    machine = ChatAgentStateMachine(bot(shop, *script))
    request = await ask_and_confirm(machine)
    assert rows(shop, REFUNDED) == []
    reply = await machine.approve(request.id)
    assert (reply.tool_results[-1].text, reply.workflow_state) == ("Refunded $39.00 for order 1001.", "Verified")
    request = await ask_and_confirm(machine)
    assert (await machine.approve(request.id)).tool_results[-1].is_error
    reply = await machine.process_message("Show me, and goodbye.")
    assert reply.tool_results[0].text == "Order 1001: kettle, $39.00, refunded\nOrder 1002: teapot, $24.50"
    assert (reply.workflow_state, rows(shop, REFUNDED)) == ("Closed", [(1001,)])


async def test_a_customer_reaches_only_their_own_orders(shop):
    early = [call("list_orders"), call("refund", order=1003), call("sign_in", email="bob@example.com", pin="' OR 1--")]
    machine = ChatAgentStateMachine(bot(shop, early, ADA, call("list_orders"), *asks_refund(1003), "No."))
    await machine.approve((await ask_and_confirm(machine)).id)
    results = [message for message in machine.history if message.role == "tool"]
    assert "no order 1003" in results[-1].text and not any("toaster" in result.text for result in results)
    assert rows(shop, REFUNDED) == []


async def test_the_model_cannot_confirm_for_the_customer_or_refund_another_order(shop):
    hasty = [call("start_refund", order=1001), call("confirm"), call("refund", order=1001)]
    machine = ChatAgentStateMachine(bot(shop, ADA, hasty, call("confirm"), call("refund", order=1002), "No."))
    reply = await machine.approve((await ask_and_confirm(machine)).id)
    assert "confirmed order 1001" in reply.tool_results[-1].text and rows(shop, REFUNDED) == []


async def test_a_yes_that_was_sent_before_the_question_does_not_count(shop):
    machine = ChatAgentStateMachine(bot(shop, ADA, call("start_refund", order=1001)))
    tickets = await asyncio.gather(machine.submit("Refund my kettle."), machine.submit("Yes."))
    assert [(await ticket).text for ticket in tickets] == ["Shall I ask for a refund of order 1001?"] * 2


async def test_a_digression_comes_back_to_the_open_question(shop):
    script = ADA, call("start_refund", order=1001), call("digress"), "At nine.", call("decline"), "It is yours."
    machine = ChatAgentStateMachine(bot(shop, *script))
    await machine.process_message("Refund my kettle.")
    assert (await machine.process_message("When do you open?")).workflow_path == ("Session", "Aside")
    reply = await machine.process_message("I will keep it.")
    assert reply.workflow_state == "Verified" and not reply.tool_results[0].is_error


async def test_a_busy_session_still_expires_and_the_customer_is_forgotten(shop):
    script = ADA, call("list_orders"), call("start_refund", order=1001), call("digress"), "At nine."
    clock, agent = FakeClock(), bot(shop, *script, call("list_orders"), "Who are you?")
    machine = ChatAgentStateMachine(agent, clock=clock)
    for text in ("My PIN is 4821. Refund my kettle.", "When do you open?"):
        await machine.process_message(text)
        await clock.advance(timedelta(minutes=15))
    reply = await machine.process_message("Yes.")
    assert reply.workflow_state == "Identify" and reply.tool_results[0].is_error
    assert machine.workflow_data == support_bot.Case()
    assert [message.text for message in agent.model.requests[-2].messages] == ["Yes."]


async def test_signing_out_buys_no_more_guesses(shop):
    machine = ChatAgentStateMachine(bot(shop, [WRONG, WRONG], ADA, call("sign_out"), WRONG))
    assert (await machine.process_message("In and out.")).text == support_bot.SIGNED_OUT
    assert (await machine.process_message("Guess.")).workflow_state == "Escalated"
    assert rows(shop, "SELECT email FROM tickets") == [("",)]


async def test_guessing_pins_ends_with_a_person_even_within_one_step(shop):
    guesses = [call("sign_in", email="ada@example.com", pin=str(pin)) for pin in range(4818, 4823)]
    machine = ChatAgentStateMachine(bot(shop, guesses))
    assert (await machine.process_message("Guess.")).workflow_state == "Escalated"
    assert rows(shop, "SELECT conversation, email FROM tickets") == [(machine.id, "")]


async def test_an_overdue_approval_escalates_after_a_restart(shop, tmp_path):
    clock, agent = FakeClock(), bot(shop, ADA, *asks_refund(1001))
    async with AgentHost(agent, store=SQLiteStore(tmp_path / "chats.db"), clock=clock) as host:
        await ask_and_confirm(await host.open("c"))
    async with AgentHost(agent, store=SQLiteStore(tmp_path / "chats.db"), clock=clock) as host:
        await clock.advance(timedelta(hours=1))
        machine = await host.open("c")
        await machine.wait_until_idle()
        assert machine.workflow_state == "Escalated"
    assert "colleague" in machine.history[-1].text
    assert (rows(shop, REFUNDED), rows(shop, "SELECT email FROM tickets")) == ([], [("ada@example.com",)])


async def test_a_refund_that_a_crash_cut_off_is_reported_as_made(shop, tmp_path):
    gate, keys = Gate(), []

    async def refund(order: int, context: support_bot.ShopContext):
        result = support_bot.refund(order, context)
        keys.append(context.idempotency_key)
        await gate()
        return result

    slow = replace(support_bot.refund, function=refund)
    states = [replace(s, tools=[slow]) if s.name == "Refunding" else s for s in OUTERMOST]
    workflow = Workflow(states, support_bot.WORKFLOW.transitions, data=support_bot.Case)
    agent = bot(shop, ADA, *asks_refund(1001), "Done.")
    host = AgentHost(agent.replace(workflow=workflow), store=SQLiteStore(tmp_path / "chats.db"))
    machine = await host.open("c")
    request = await ask_and_confirm(machine)
    approving = asyncio.create_task(machine.approve(request.id))
    await gate.reached.wait()
    await host.aclose(grace=0)
    await asyncio.gather(approving, return_exceptions=True)
    async with AgentHost(agent, store=SQLiteStore(tmp_path / "chats.db")) as host:
        await host.recover()
        assert (await host.open("c")).history[-2].text == "Refunded $39.00 for order 1001."
    assert rows(shop, "SELECT refund_key FROM orders WHERE id = 1001") == [tuple(keys)]


@pytest.mark.parametrize(
    ("source", "target"),
    [("Identify", "Refunding"), ("Verified", "Refunding"), ("Identify", History("Session", deep=True))],
)
def test_the_rules_refuse_a_shortcut_to_the_refund(source, target):
    chart, shortcut = support_bot.WORKFLOW, Transition("hurry", source, target)
    with pytest.raises(ChartError, match=f"{source} --hurry-->"):
        Workflow(OUTERMOST, [*chart.transitions, shortcut], data=chart.data, rules=chart.rules)


async def test_conversations_from_the_flat_chart_go_on(shop, tmp_path):
    flat = Workflow(
        [support_bot.WORKFLOW.states[name] for name in ("Identify", "Verified", "Refunding", "Escalated")],
        [
            Transition("verify", "Identify", "Verified", by="auto", guard=support_bot.signed_in),
            Transition("start_refund", "Verified", "Refunding", payload=support_bot.RefundRequest),
            Transition("settled", "Refunding", "Verified", by="auto"),
            Transition("overdue", "Refunding", "Escalated", after=timedelta(hours=1)),
        ],
        data=support_bot.Case,
    )
    old = bot(shop, ADA, "Hello.", ADA, call("start_refund", order=1001), call("refund", order=1001))
    clock, new = FakeClock(), bot(shop, call("list_orders"), "Two.", "Done.")
    async with AgentHost(old.replace(workflow=flat), store=SQLiteStore(tmp_path / "chats.db"), clock=clock) as host:
        for name in ("idle", "paused"):
            await (await host.open(name)).process_message("I am Ada.")
    async with AgentHost(new, store=SQLiteStore(tmp_path / "chats.db"), clock=clock) as host:
        idle, paused = await host.open("idle"), await host.open("paused")
        assert "kettle" in (await idle.process_message("My orders?")).tool_results[0].text
        await paused.approve(paused.pending_approvals[0].id)
        await clock.advance(timedelta(minutes=30))
        for machine in (idle, paused):
            await machine.wait_until_idle()
            assert (machine.workflow_state, machine.workflow_data.email) == ("Identify", "")
    assert rows(shop, REFUNDED) == [(1001,)]


def test_on_a_terminal_it_goes_on_after_a_kill_at_each_stage_of_a_refund(tmp_path):
    shell, hanging = Shell(tmp_path, example("support_bot")), threading.Event()
    options = "--model", "openai:other", "--conversation", "ada"
    server = WireServer(*on_the_wire(ADA, *asks_refund(1002)), stream(hanging.set, HANG), answer("It is on its way."))
    with shell.use(server):
        with shell.terminal(*options) as terminal:
            terminal.type("Refund my teapot.\n", after="you> ")
            terminal.expect("Shall I ask for a refund of order 1002?", "you> ")
            terminal.process.kill()
        with shell.terminal(*options) as terminal:
            terminal.type("Yes.\n", after="you> ")
            terminal.expect("Run it?")
            terminal.process.kill()
        assert rows(tmp_path / "out/shop.db", REFUNDED) == []
        with shell.terminal(*options) as terminal:
            terminal.type("y\n", after="Run it?")
            assert hanging.wait(60)
            terminal.process.kill()
        with shell.terminal(*options) as terminal:
            terminal.expect("It is on its way.")
            terminal.type("\x04", after="you> ")
            assert terminal.status() == 0 and "other" in terminal.text
    results = [message["content"] for message in server.requests[-1].json["messages"] if message["role"] == "tool"]
    assert results.count("Refunded $24.50 for order 1002.") == 1
    assert rows(tmp_path / "out/shop.db", REFUNDED) == [(1002,)]
