"""The two ASGI apps: one that runs a host's conversations, and one that only reads a store."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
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

from agent_fsm.core.errors import AgentError, ConfigurationError
from agent_fsm.core.events import Assignment
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.log import log
from agent_fsm.runtime.host import AgentHost
from agent_fsm.server import wire
from agent_fsm.server.access import Identify
from agent_fsm.server.chat.routes import ChatRoutes
from agent_fsm.server.commands import Commands
from agent_fsm.server.guard import Guard, Rules
from agent_fsm.server.openapi import Description
from agent_fsm.server.queries import Queries
from agent_fsm.server.routes import Operation, declared, operations_of, starlette_routes
from agent_fsm.server.store_coverage import StoreCoverage
from agent_fsm.server.streams import Streams
from agent_fsm.stores.base import Store, require_label_index

_PAGE = Path(__file__).with_name("page")


def create_app(
    host: AgentHost[Any],
    *,
    identify: Identify | None = None,
    origins: Sequence[str] = (),
    token: str | None = None,
    trusted_hosts: Sequence[str] = (),
    max_body_bytes: int = wire.MAX_BODY_BYTES,
) -> Starlette:
    """The API and the inspector for a host. A mounted app gets no lifespan, so enter `running(host)` in your own.

    Args:
        identify: Gives a request's `User`, or the user's id, or None for nobody. It may be async.
        origins: The sites whose pages may call, such as "https://app.example.com".
        token: The operator's bearer token. With neither this nor `identify`, only loopback is served.
        trusted_hosts: Host names to serve without a token, as your own app or proxy authenticates every request.
    """

    def workflow_of(assignment: Assignment | None) -> Workflow | None:
        is_ours = assignment is None or assignment.name in host.agent.names
        return host.agent.workflow if is_ours else None

    if type(max_body_bytes) is not int or max_body_bytes < 1:
        raise ConfigurationError(f"max_body_bytes must be a whole number of at least 1, not {max_body_bytes!r}.")
    if identify:
        require_label_index(host.store)
    # Each object's @route methods are served and documented.
    operations = operations_of(
        Commands(host),
        Queries(host.store, workflow_of, host),
        StoreCoverage(host.store, workflow_of),
        Streams(host.store, host),
        ChatRoutes(host),
    )
    rules = Rules(token, trusted_hosts, identify, origins)
    return _assemble(operations, rules, max_body_bytes, lambda _: running(host))


def create_read_only_app(
    store: Store, workflow: Workflow | None = None, *, token: str | None = None, trusted_hosts: Sequence[str] = ()
) -> Starlette:
    """The inspector and the API's GET routes. It has no host, so it runs nothing and writes nothing."""

    async def refuse(request: Request) -> Response:
        """Refused, as this server only reads."""
        raise HTTPException(405, "This server only reads its store. To act on it, use `agent-fsm serve`.")

    refusals = [replace(each, handler=refuse, gives={}, body=None, query=None) for each in declared(Commands)]
    operations = operations_of(
        Queries(store, lambda _: workflow, None), StoreCoverage(store, lambda _: workflow), Streams(store, None)
    )
    return _assemble([*refusals, *operations], Rules(token, trusted_hosts), wire.MAX_BODY_BYTES, None)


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
    operations: list[Operation], rules: Rules, max_body_bytes: int, lifespan: Lifespan[Starlette] | None
) -> Starlette:
    index = (_PAGE / "index.html").read_bytes()

    async def page(request: Request) -> Response:
        return Response(index, media_type="text/html")

    app = Starlette(
        routes=[
            *starlette_routes(Description(operations, rules).operations, max_body_bytes),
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
