"""A server for the real chat clients, which a test can kill: python chat_bot.py LISTENING_SOCKET [checked]."""

import asyncio
import socket
import sys
from itertools import count
from pathlib import Path

import uvicorn

from agent_fsm import (
    Agent,
    AgentHost,
    AssistantMessage,
    Cancel,
    Hooks,
    ModelError,
    RetryPolicy,
    SQLiteStore,
    TransientModelError,
    tool,
)
from agent_fsm.server import User, create_app
from agent_fsm.testing import ScriptedModel, call

tries = count(1)


@tool(needs_approval=True)
def refund(amount: int) -> str:
    with Path("refunds").open("a") as file:
        file.write(f"{amount}\n")
    return f"refunded {amount}"


@tool(idempotent=True)
def look() -> str:
    return "seen"


async def held(_):
    while not Path("go").exists():
        await asyncio.sleep(0.01)


def reply(request):
    last = request.messages[-1]
    match last.text:
        case _ if last.role == "tool":
            return "Not done." if last.is_error else "Done."
        case "refund":
            return ["Checking.", call("refund", amount=5), call("look")]
        case "delegate":
            return call("clerk", task="refund")
        case "count":
            return AssistantMessage(f"Try {next(tries)}.", reasoning="Counting.")
        case "slow":
            return ["The start", held, " and the rest."]
        case "flaky" if next(tries) == 1:
            return ["A false start", held, TransientModelError("Overloaded.")]
        case "broken":
            return ModelError("A secret address.")
    return f"re: {last.text}" + " with a file" * len(last.images + last.files)


def no_secrets(context, message):
    return Cancel("Withheld.") if "secret" in message.text else None


if __name__ == "__main__":
    model = ScriptedModel([reply], repeat=True)
    clerk = Agent(model, tools=[refund, look]).as_tool("clerk", "Gives refunds.")
    hooks = [Hooks(after_model=no_secrets)] if "checked" in sys.argv else []
    agent = Agent(model, tools=[refund, look, clerk], hooks=hooks, retry=RetryPolicy(first_wait=0.001))
    app = create_app(
        AgentHost(agent, store=SQLiteStore("chats.db")),
        identify=lambda request: User(request.headers["x-user"], may={"approve"}),
    )
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])
