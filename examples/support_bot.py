"""A shop's support chat: identify the customer, help, refund with approval, and escalate when that is overdue.

python examples/support_bot.py --model openai:gpt-5-mini    # Say: Sign in as ada@example.com, PIN 4821
"""

import os
import sqlite3
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from agent_fsm import Agent, Context, Model, State, ToolError, Transition, Workflow, cli, only_after, tool

MAX_TRIES = 3
SAMPLE_SHOP = """
CREATE TABLE IF NOT EXISTS customers (email TEXT PRIMARY KEY, pin TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, email TEXT, item TEXT, price TEXT, refund_key TEXT);
CREATE TABLE IF NOT EXISTS tickets (key TEXT PRIMARY KEY, conversation TEXT, email TEXT);
INSERT OR IGNORE INTO customers VALUES ('ada@example.com', '4821'), ('bob@example.com', '7730');
INSERT OR IGNORE INTO orders (id, email, item, price) VALUES (1001, 'ada@example.com', 'kettle', '$39.00'),
    (1002, 'ada@example.com', 'teapot', '$24.50'), (1003, 'bob@example.com', 'toaster', '$52.00');
"""


class Case(BaseModel):
    email: str = ""  # Only `sign_in` writes it, so nothing that the model says can reach another customer's orders.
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
def list_orders(context: ShopContext) -> str:
    """List the customer's orders."""
    orders = sql(context, "SELECT id, item, price, refund_key FROM orders WHERE email = ?", context.data.email)
    return "\n".join(f"Order {id}: {item}, {price}{', refunded' if key else ''}" for id, item, price, key in orders)


@tool(needs_approval=True, idempotent=True)
def refund(order: int, context: ShopContext) -> str:
    """Refund an order, given its number."""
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


WORKFLOW = Workflow(
    states=[
        State("Identify", instructions="Ask for an email and PIN.", tools=[sign_in], on_enter=create_sample_shop),
        State("Verified", instructions="Help the customer with their orders.", tools=[list_orders]),
        State("Refunding", prompt=lambda context: f"Refund order {context.data.order}.", tools=[refund]),
        State("Escalated", run=open_ticket, final=True),
        State("Closed", instructions="Say goodbye.", final=True),
    ],
    transitions=[
        Transition("verify", "Identify", "Verified", by="auto", guard=signed_in),
        Transition("lock_out", "Identify", "Escalated", by="auto", guard=locked_out),
        Transition("start_refund", "Verified", "Refunding", payload=RefundRequest, description="Ask for a refund."),
        Transition("escalate", "Verified", "Escalated", description="The customer asks for a human."),
        Transition("close", "Verified", "Closed", description="The customer says goodbye."),
        Transition("settled", "Refunding", "Verified", by="auto"),
        Transition("overdue", "Refunding", "Escalated", after=timedelta(hours=1)),
    ],
    data=Case,
    rules=[only_after(refund, "Verified"), only_after(list_orders, "Verified")],
)


def make_agent(model: Model | str, database: Path) -> Agent:
    return Agent(model, instructions="You are a shop's support agent. Be brief.", workflow=WORKFLOW, deps=database)


MODEL = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
agent = make_agent(MODEL, Path("out/shop.db"))

if __name__ == "__main__":
    sys.argv[1:1] = ["chat", f"{__file__}:agent"]  # The rest are `agent-fsm chat` options.
    cli.main()
