"""A chat site with two sample accounts, each with its own chats.

python examples/web_chat/app.py --model openai:gpt-5-mini
"""

import argparse
import os
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, get_args

import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.staticfiles import StaticFiles

from agent_fsm import Agent, AgentHost, Context, Model, SQLiteStore, tool
from agent_fsm.cli.terminal import plain_errors
from agent_fsm.server import User, create_app, running

Account = Literal["sample-1", "sample-2"]
PAGE = Path(__file__).with_name("page")
COOKIE = "web_chat_session"


def notes_file(context: Context[Path]) -> Path:
    """The server sets the label `owner`, so nothing that a model says can reach another account's notes."""
    return context.deps / f"{context.labels['owner']}.txt"


@tool(needs_approval=True)
def save_note(text: str, context: Context[Path]) -> str:
    """Save a note for the user."""
    with notes_file(context).open("a", encoding="utf-8") as file:
        print(text, file=file)
    return "Saved."


@tool(idempotent=True)
def read_notes(context: Context[Path]) -> str:
    """Read the user's notes."""
    file = notes_file(context)
    return file.read_text(encoding="utf-8") if file.exists() else "There are no notes."


def make_app(model: str | Model, folder: Path) -> FastAPI:
    folder.mkdir(parents=True, exist_ok=True)
    agent = Agent(model, instructions="You are a helpful assistant.", tools=[save_note, read_notes], deps=folder)
    host = AgentHost(agent, store=SQLiteStore(folder / "chats.db"))
    app = FastAPI(lifespan=lambda app: running(host), openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    # Put your own sign-in here. This one asks for no password, and a restart signs everyone out.
    sessions: dict[str, Account] = {}

    @app.get("/session")
    async def session(request: Request) -> dict[str, object]:
        return {"account": sessions.get(request.cookies.get(COOKIE, "")), "accounts": get_args(Account)}

    @app.post("/session")
    async def sign_in(account: Annotated[Account, Body(embed=True)], response: Response) -> None:
        key = secrets.token_urlsafe()
        sessions[key] = account
        response.set_cookie(COOKIE, key, httponly=True, samesite="strict")

    @app.delete("/session")
    async def sign_out(request: Request) -> None:
        sessions.pop(request.cookies.get(COOKIE, ""), None)

    async def identify(request: Request) -> User | None:
        account = sessions.get(request.cookies.get(COOKIE, ""))
        return User(account, may={"approve"}) if account else None

    app.mount("/agent", create_app(host, identify=identify))
    app.mount("/", StaticFiles(directory=PAGE, html=True))
    return app


def main() -> None:
    default_model = os.environ.get("AGENT_FSM_MODEL") or "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=default_model)
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--folder", type=Path, default=Path("out/web_chat"), help="where chats and notes are kept")
    options = parser.parse_args()
    app = make_app(options.model, options.folder)
    with socket.create_server(("127.0.0.1", options.port)) as listener, suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/", file=sys.stderr, flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    with plain_errors():
        main()
