"""A route is declared once, on its handler. That admits, validates, routes and documents it.

A handler takes `request`, and may take `body` and `query`, whose annotations are their shapes.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_type_hints

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_fsm.server import wire
from agent_fsm.server.access import Access, Right

type Handler = Callable[..., Awaitable[Response]]
Caller = Literal["user", "operator"] | Right
"""Who may call a route: any user, the operator alone, or a user with a right. The operator always may."""
type Content = type | Sequence[str] | None
"""What a response holds: JSON of a shape, one of some media types, or nothing."""


@dataclass(frozen=True, slots=True)
class Operation:
    method: str
    path: str
    caller: Caller
    gives: Mapping[int, Content]
    handler: Handler
    body: type[BaseModel] | None
    query: type[BaseModel] | None

    async def respond(self, request: Request, max_body_bytes: int) -> Response:
        """A refusal comes before any look at the store, so it says nothing of what is there."""
        if self.caller == "operator":
            Access.of(request).require_operator("This route")
        elif self.caller != "user":
            Access.of(request).require(self.caller)
        given = {"query": wire.query(request, self.query)} if self.query else {}
        if self.body:
            given["body"] = await wire.body(request, self.body, max_body_bytes)
        return await self.handler(request, **given)


def route[H: Handler](method: str, path: str, caller: Caller, gives: Mapping[int, Content]) -> Callable[[H], H]:
    """Declare a method as a route. Its docstring describes the route to clients."""

    def declare(handler: H) -> H:
        hints = get_type_hints(handler)
        operation = Operation(method, path, caller, gives, handler, hints.get("body"), hints.get("query"))
        vars(handler).setdefault("operations", []).insert(0, operation)
        return handler

    return declare


def declared(kind: type) -> list[Operation]:
    return [operation for member in vars(kind).values() for operation in getattr(member, "operations", ())]


def operations_of(*services: object) -> list[Operation]:
    """The routes that some objects' classes declare, each bound to its object."""
    return [
        replace(operation, handler=getattr(service, operation.handler.__name__))
        for service in services
        for operation in declared(type(service))
    ]


def by_path(operations: Iterable[Operation]) -> dict[str, dict[str, Operation]]:
    paths: dict[str, dict[str, Operation]] = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method] = operation
    return paths


def starlette_routes(operations: Iterable[Operation], max_body_bytes: int) -> list[Route]:
    """One for each path, so that a 405 names all of the path's methods."""

    def endpoint(methods: Mapping[str, Operation]) -> Callable[[Request], Any]:
        async def respond(request: Request) -> Response:
            method = "GET" if request.method == "HEAD" else request.method
            return await methods[method].respond(request, max_body_bytes)

        return respond

    return [Route(path, endpoint(methods), methods=list(methods)) for path, methods in by_path(operations).items()]
