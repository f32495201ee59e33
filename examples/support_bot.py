"""A shop's support chat: a session that times out, and refunds that the customer confirms and a person approves.

python examples/support_bot.py --model openai:gpt-5-mini    # Say: Sign in as ada@example.com, PIN 4821
"""

import os
import sqlite3
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from agent_fsm import Agent, Context, History, Model, State, ToolError, Transition, Workflow, cli, only_between, tool

MAX_TRIES = 3
SIGNED_OUT = "You are signed out. To go on, give your email address and PIN."
SAMPLE_SHOP = """
CREATE TABLE IF NOT EXISTS customers (email TEXT PRIMARY KEY, pin TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, email TEXT, item TEXT, price TEXT, refund_key TEXT);
CREATE TABLE IF NOT EXISTS tickets (key TEXT PRIMARY KEY, conversation TEXT, email TEXT);
INSERT OR IGNORE INTO customers VALUES ('ada@example.com', '4821'), ('bob@example.com', '7730');
INSERT OR IGNORE INTO orders (id, email, item, price) VALUES (1001, 'ada@example.com', 'kettle', '$39.00'),
    (1002, 'ada@example.com', 'teapot', '$24.50'), (1003, 'bob@example.com', 'toaster', '$52.00');
"""


class Case(BaseModel):
    email: str = ""  # Only `sign_in` fills it, so nothing that the model says can reach another customer's orders.
    failed_tries: int = 0
    order: int | None = None


class RefundRequest(BaseModel):
    order: int


ShopContext = Context[Path, Case]


def sql(context: ShopContext, statement: str, *values: object) -> list[tuple]:
    with closing(sqlite3.connect(context.deps)) as database, database:
        return database.execute(statement, values).fetchall()


@tool(idempotent=True)
def create_sample_shop(context: ShopContext) -> None:
    context.deps.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(context.deps)) as database:
        database.executescript(SAMPLE_SHOP)


@tool(idempotent=True)
def sign_in(email: str, pin: str, context: ShopContext) -> str:
    """Sign in with an email address and a PIN."""
    case, email = context.data, email.strip().lower()
    if not locked_out(case) and sql(context, "SELECT 1 FROM customers WHERE email = ? AND pin = ?", email, pin):
        case.email = email
        return "Signed in."
    case.failed_tries += 1
    return "Wrong email address or PIN."  # Not raised: what a failed tool wrote is dropped, and this try must count.


@tool(idempotent=True)
def sign_out(context: ShopContext) -> str:
    context.data.email, context.data.order = "", None  # `failed_tries` stays, or signing out would buy more guesses.
    return SIGNED_OUT


def since_sign_out(messages: list) -> list:
    """What the model sees. An earlier session has the customer's orders, and the PIN to sign in again with."""
    ends = [n + 1 for n, each in enumerate(messages) if each.role == "assistant" and each.text == SIGNED_OUT]
    return messages[max(ends, default=0) :]


@tool(idempotent=True)
def list_orders(context: ShopContext) -> str:
    """List the customer's orders."""
    orders = sql(context, "SELECT id, item, price, refund_key FROM orders WHERE email = ?", context.data.email)
    return "\n".join(f"Order {id}: {item}, {price}{', refunded' if key else ''}" for id, item, price, key in orders)


@tool(idempotent=True)
def ask_to_confirm(context: ShopContext) -> str:
    return f"Shall I ask for a refund of order {context.data.order}?"


@tool(needs_approval=True, idempotent=True)
def refund(order: int, context: ShopContext) -> str:
    """Refund an order, given its number."""
    if order != context.data.order:
        raise ToolError(f"The customer confirmed order {context.data.order}, and no other.")
    # After a crash this call runs again with the same key, and finds its own refund. Any other call finds none.
    statement = """UPDATE orders SET refund_key = ?
        WHERE id = ? AND email = ? AND (refund_key IS NULL OR refund_key = ?) RETURNING price"""
    key = context.idempotency_key
    if not (refunded := sql(context, statement, key, order, context.data.email, key)):
        raise ToolError(f"The customer has no order {order} that can be refunded.")
    return f"Refunded {refunded[0][0]} for order {order}."


@tool(idempotent=True)
def open_ticket(context: ShopContext) -> str:
    ticket = context.idempotency_key, context.conversation_id, context.data.email
    sql(context, "INSERT OR IGNORE INTO tickets VALUES (?, ?, ?)", *ticket)
    return "I have passed this conversation to a colleague."


def signed_in(case: Case) -> bool:
    return bool(case.email)


def locked_out(case: Case) -> bool:
    return case.failed_tries >= MAX_TRIES


ORDERS = State(
    "Orders",
    states=[
        State("Verified", instructions="Help the customer with their orders.", tools=[list_orders]),
        State("Confirming", run=ask_to_confirm),
        State("Deciding", instructions=lambda context: f"Does the customer want order {context.data.order} refunded?"),
    ],
)
WORKFLOW = Workflow(
    states=[
        State("Identify", instructions="Ask for an email and PIN.", tools=[sign_in], on_enter=create_sample_shop),
        State("Session", states=[ORDERS, State("Aside", instructions="Answer, then offer to go back to the order.")]),
        # Outside the session, whose timeout would deny an approval that still has time.
        State("Refunding", prompt=lambda context: f"Refund order {context.data.order}.", tools=[refund]),
        # A `run` is tried until it succeeds. As the session's `on_exit`, a cancel could skip it.
        State("SignedOut", run=sign_out),
        State("Escalated", run=open_ticket, final=True),
        State("Closed", instructions="Say goodbye.", final=True),
    ],
    transitions=[
        Transition("verify", "Identify", "Session", by="auto", guard=signed_in),
        Transition("lock_out", "Identify", "Escalated", by="auto", guard=locked_out),
        # A refund: the customer answers a question, and then a person approves.
        Transition("start_refund", "Verified", "Confirming", payload=RefundRequest, description="Ask for a refund."),
        Transition("replied", "Confirming", "Deciding", by="user"),
        Transition("confirm", "Deciding", "Refunding", description="The customer said yes to this refund."),
        Transition("decline", "Deciding", "Verified", description="The customer said no, or means another order."),
        Transition("settled", "Refunding", "Session", by="auto"),
        Transition("overdue", "Refunding", "Escalated", after=timedelta(hours=1)),
        # A digression: the next message goes back to where the customer was.
        Transition("digress", "Orders", "Aside", description="The customer asks about something other than orders."),
        Transition("resume", "Aside", History("Orders"), by="user"),
        # The ways out of a session, from any state in it.
        Transition("expire", "Session", "SignedOut", after=timedelta(minutes=30)),
        Transition("sign_out", "Session", "SignedOut", description="The customer asks to sign out."),
        Transition("escalate", "Session", "Escalated", description="The customer asks for a human."),
        Transition("close", "Session", "Closed", description="The customer says goodbye."),
        Transition("forgotten", "SignedOut", "Identify", by="auto"),
    ],
    data=Case,
    rules=[
        only_between(list_orders, "Verified", "SignedOut"),
        only_between(refund, "Verified", "SignedOut"),
        only_between(refund, "Deciding", "Verified"),  # Each refund needs an answer of its own.
    ],
)


def make_agent(model: Model | str, database: Path) -> Agent:
    instructions = "You are a shop's support agent. Be brief."
    return Agent(model, instructions=instructions, workflow=WORKFLOW, memory=since_sign_out, deps=database)


MODEL = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
agent = make_agent(MODEL, Path("out/shop.db"))

if __name__ == "__main__":
    sys.argv[1:1] = ["chat", f"{__file__}:agent"]  # The rest are `agent-fsm chat` options.
    cli.main()
