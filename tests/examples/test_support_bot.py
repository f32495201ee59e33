import asyncio
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from agent_fsm import AgentHost, ChartError, ChatAgentStateMachine, SQLiteStore, Transition, Workflow
from agent_fsm.testing import FakeClock, ScriptedModel, call
from examples import support_bot
from tests.cli.shell import Shell, example
from tests.support import Gate
from tests.wire_server import WireServer, answer, tool_calls

ADA = call("sign_in", email=" Ada@Example.com", pin="4821")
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
    return call("start_refund", order=order), call("refund", order=order)


async def test_a_refund_waits_for_approval_and_is_made_once(shop):
    script = ADA, *asks_refund(1001), "Done.", *asks_refund(1001), "No.", call("list_orders"), call("close"), "Bye."
    machine = ChatAgentStateMachine(bot(shop, *script))
    (request,) = (await machine.process_message("Refund my kettle.")).pending_approvals
    assert rows(shop, REFUNDED) == []
    reply = await machine.approve(request.id)
    assert (reply.tool_results[-1].text, reply.workflow_state) == ("Refunded $39.00 for order 1001.", "Verified")
    (request,) = (await machine.process_message("Again.")).pending_approvals
    assert (await machine.approve(request.id)).tool_results[-1].is_error
    reply = await machine.process_message("Show me, and goodbye.")
    assert reply.tool_results[0].text == "Order 1001: kettle, $39.00, refunded\nOrder 1002: teapot, $24.50"
    assert (reply.workflow_state, rows(shop, REFUNDED)) == ("Closed", [(1001,)])


async def test_a_customer_reaches_only_their_own_orders(shop):
    early = [call("list_orders"), call("refund", order=1003), call("sign_in", email="bob@example.com", pin="' OR 1--")]
    machine = ChatAgentStateMachine(bot(shop, early, ADA, call("list_orders"), *asks_refund(1003), "No."))
    (request,) = (await machine.process_message("Refund the toaster.")).pending_approvals
    results = (await machine.approve(request.id)).tool_results
    assert "no order 1003" in results[-1].text and not any("toaster" in result.text for result in results)
    assert rows(shop, REFUNDED) == []


async def test_guessing_pins_ends_with_a_person_even_within_one_step(shop):
    guesses = [call("sign_in", email="ada@example.com", pin=str(pin)) for pin in range(4818, 4823)]
    machine = ChatAgentStateMachine(bot(shop, guesses))
    assert (await machine.process_message("Guess.")).workflow_state == "Escalated"
    assert rows(shop, "SELECT conversation, email FROM tickets") == [(machine.id, "")]


async def test_an_overdue_approval_escalates_after_a_restart(shop, tmp_path):
    clock, agent = FakeClock(), bot(shop, ADA, *asks_refund(1001))
    async with AgentHost(agent, store=SQLiteStore(tmp_path / "chats.db"), clock=clock) as host:
        await (await host.open("c")).process_message("Refund my kettle.")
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
    states = [replace(s, tools=[slow]) if s.name == "Refunding" else s for s in support_bot.WORKFLOW.states.values()]
    workflow = Workflow(states, support_bot.WORKFLOW.transitions, data=support_bot.Case)
    agent = bot(shop, ADA, *asks_refund(1001), "Done.")
    host = AgentHost(agent.replace(workflow=workflow), store=SQLiteStore(tmp_path / "chats.db"))
    machine = await host.open("c")
    (request,) = (await machine.process_message("Refund my kettle.")).pending_approvals
    approving = asyncio.create_task(machine.approve(request.id))
    await gate.reached.wait()
    await host.aclose(grace=0)
    await asyncio.gather(approving, return_exceptions=True)
    async with AgentHost(agent, store=SQLiteStore(tmp_path / "chats.db")) as host:
        await host.recover()
        assert (await host.open("c")).history[-2].text == "Refunded $39.00 for order 1001."
    assert rows(shop, "SELECT refund_key FROM orders WHERE id = 1001") == [tuple(keys)]


def test_the_rule_refuses_a_shortcut_to_the_refund():
    chart, shortcut = support_bot.WORKFLOW, Transition("hurry", "Identify", "Refunding")
    with pytest.raises(ChartError, match="Identify --hurry--> Refunding"):
        Workflow(list(chart.states.values()), [*chart.transitions, shortcut], data=chart.data, rules=chart.rules)


def test_it_takes_an_approval_on_a_terminal(tmp_path):
    shell = Shell(tmp_path, example("support_bot"))
    steps = [tool_calls((step.name, step.arguments)) for step in (ADA, *asks_refund(1002))]
    with shell.use(WireServer(*steps, answer("Refunded."))), shell.terminal("--model", "openai:other") as terminal:
        terminal.type("Refund my teapot.\n", after="you> ")
        terminal.type("y\n", after="Run it?")
        terminal.expect("Refunded.")
        terminal.type("\x04", after="you> ")
        assert terminal.status() == 0 and "other" in terminal.text
    assert rows(tmp_path / "out/shop.db", REFUNDED) == [(1002,)]
