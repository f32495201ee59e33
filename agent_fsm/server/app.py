"""The two ASGI apps: one that runs a host's conversations, and one that only reads a store."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Lifespan

from agent_fsm.core.errors import AgentError
from agent_fsm.core.events import Assignment
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.log import log
from agent_fsm.runtime.host import AgentHost
from agent_fsm.server import wire
from agent_fsm.server.access import Identify
from agent_fsm.server.commands import Commands
from agent_fsm.server.guard import Guard, Rules
from agent_fsm.server.queries import Queries
from agent_fsm.server.streams import Streams
from agent_fsm.stores.base import Store

MAX_BODY_BYTES = 8 * 2**20

_PAGE = Path(__file__).with_name("page")
_COMMANDS = ("messages", "cancel", "approve", "deny", "fire", "fork")


def create_app(
    host: AgentHost[Any],
    *,
    identify: Identify | None = None,
    origins: Sequence[str] = (),
    token: str | None = None,
    trusted_hosts: Sequence[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
) -> Starlette:
    """The API and the inspector for a host. A mounted app gets no lifespan, so enter `running(host)` in your own.

    Args:
        token: The bearer token that every request must carry. Without one, only loopback is served.
        trusted_hosts: Host names to serve without a token, as your own app or proxy authenticates every request.
    """

    def workflow_of(assignment: Assignment | None) -> Workflow | None:
        is_ours = assignment is None or assignment.name in host.agent.names
        return host.agent.workflow if is_ours else None

    commands = Commands(host, max_body_bytes)
    routes = [Route(f"/conversations/{{id}}/{name}", getattr(commands, name), methods=["POST"]) for name in _COMMANDS]
    queries = Queries(host.store, workflow_of, read_only=False)
    return _assemble(
        routes,
        queries,
        Streams(host.store, host),
        Rules(token, trusted_hosts, identify, origins),
        lambda _: running(host),
    )


def create_read_only_app(
    store: Store, workflow: Workflow | None = None, *, token: str | None = None, trusted_hosts: Sequence[str] = ()
) -> Starlette:
    """The inspector and the API's GET routes. It has no host, so it runs nothing and writes nothing."""

    async def refuse(request: Request) -> Response:
        raise HTTPException(405, "This server only reads its store. To act on it, use `agent-fsm serve`.")

    routes = [Route(f"/conversations/{{id}}/{name}", refuse, methods=["POST"]) for name in _COMMANDS]
    queries = Queries(store, lambda _: workflow, read_only=True)
    return _assemble(routes, queries, Streams(store, None), Rules(token, trusted_hosts), None)


@asynccontextmanager
async def running(host: AgentHost[Any]) -> AsyncIterator[None]:
    """Start a host and recover its unfinished work in the background. On leaving, finish what it has accepted."""

    async def recover() -> None:
        try:
            await host.recover()
        except AgentError as error:
            log(logging.ERROR, "recovery_failed", error=str(error))

    async with host:
        recovery = asyncio.create_task(recover())
        try:
            yield
        finally:
            recovery.cancel()  # This only stops waiting. The turns that it took up are the host's to finish.
            await asyncio.wait([recovery])


def _assemble(
    commands: list[Route],
    queries: Queries,
    streams: Streams,
    rules: Rules,
    lifespan: Lifespan[Starlette] | None,
) -> Starlette:
    index = (_PAGE / "index.html").read_bytes()

    async def page(request: Request) -> Response:
        return Response(index, media_type="text/html")

    app = Starlette(
        routes=[
            *commands,
            Route("/conversations/{id}/events", streams.events),
            Route("/conversations/{id}/attachments/{hash}", queries.attachment),
            Route("/conversations/{id}/state", queries.state),
            Route("/conversations/{id}/diagram", queries.diagram),
            Route("/conversations/{id}/view", queries.view),
            Route("/conversations/{id}", queries.state),
            Route("/conversations", queries.conversations),
            Route("/health", queries.health),
            Route("/", page),
            Mount("/static", StaticFiles(directory=_PAGE)),
        ],
        middleware=[Middleware(Guard, rules, index), Middleware(wire.KeepSlashesEncoded)],
        exception_handlers=dict.fromkeys((AgentError, HTTPException, ClientDisconnect, Exception), wire.on_error),
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False
    app.middleware_stack = app.build_middleware_stack()  # A bad token is refused now, not at the first request.
    return app
