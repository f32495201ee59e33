"""From requests to checked values, and from replies and errors to JSON."""

import codecs
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_fsm.agents.reply import Reply
from agent_fsm.core import errors
from agent_fsm.core.errors import AgentError, Failure, InputError
from agent_fsm.core.events import Status
from agent_fsm.core.messages import Usage
from agent_fsm.core.workflow.data import describe
from agent_fsm.runtime.inputs import check_id
from agent_fsm.turn.budgets import cost_of

_STATUSES: dict[type, int] = {
    errors.InputError: 400,
    errors.UnknownConversationError: 404,
    errors.BusyError: 409,
    errors.ChartError: 409,
    errors.ConflictError: 409,
    errors.IllegalTransitionError: 409,
    errors.ReusedIdError: 409,
    errors.RewindError: 409,
    errors.TurnCancelledError: 409,
    errors.WrongAgentError: 409,
    errors.QueueFullError: 429,
    errors.ModelError: 502,
    errors.MachineClosedError: 503,
    errors.StoreError: 503,
}
_COUNTS = [name for name in (*Usage.__slots__, "total_tokens") if name not in ("reported_cost", "bill")]
_LEFT_OUT = {"tool_results": {"__all__": {"files": {"__all__": {"data", "urls_before"}}}}}


class Input(BaseModel):
    """A body or a query string. A misspelt field is refused, not ignored."""

    model_config = ConfigDict(extra="forbid")


In = TypeVar("In", bound=Input)


class KeepSlashesEncoded:
    """ASGI decodes the path before it is routed, which would split an id at its %2F."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if b"%" in (raw := scope.get("raw_path") or b""):
            root, parts = scope.get("root_path", ""), raw.decode("latin-1").split("/")
            # Our routes have at most four parts. Any before those are a prefix, which may have been rewritten.
            for tail in ("/".join(["", *parts[-count:]]) for count in (2, 3, 4)):
                if tail.startswith("/conversations/") and unquote(tail) == route_path(scope):
                    scope = {**scope, "path": root + tail, "path_is_encoded": True}
                    break
        await self._app(scope, receive, send)


def route_path(scope: Scope) -> str:
    """The path below the prefix that the app is mounted at."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def conversation_id(request: Request) -> str:
    id = request.path_params["id"]
    try:
        return check_id(unquote(id, errors="strict") if "path_is_encoded" in request.scope else id, "conversation")
    except UnicodeError:
        raise InputError("The conversation id in the URL is not UTF-8.") from None


def query(request: Request, shape: type[In]) -> In:
    try:
        return shape.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise InputError(f"The query string is not valid. {describe(error)}") from None


async def body(request: Request, shape: type[In], limit: int) -> In:
    """A JSON body. An empty one is an empty object."""
    declared, content = request.headers.get("content-length", ""), bytearray()
    if fits := not declared.isdecimal() or int(declared) <= limit:
        async for chunk in request.stream():
            content += chunk
            if not (fits := len(content) <= limit):
                break
    if not fits:
        raise HTTPException(413, f"The body is larger than the limit of {limit:,} bytes.")
    # A page can post any other type to a foreign site without asking first.
    if content and request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "The body must be JSON, sent with `Content-Type: application/json`.")
    try:
        return shape.model_validate_json(content.removeprefix(codecs.BOM_UTF8) or b"{}", strict=True)
    except ValidationError as error:
        raise InputError(f"The body is not valid. {describe(error)}") from None


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


async def usage_json(usage: Usage) -> dict[str, float | None]:
    return {name: getattr(usage, name) for name in _COUNTS} | {"cost": await cost_of(usage)}


async def reply_response(reply: Reply[Any]) -> Response:
    names = "status", "text", "output", "message_id", "workflow_state", "pending_approvals", "tool_results", "reasoning"
    content = {name: getattr(reply, name) for name in (*names, "citations", "workflow_path")} | {
        "usage": await usage_json(reply.usage)
    }
    return Response(to_json(content, inf_nan_mode="null", exclude=_LEFT_OUT), media_type="application/json")


def error_response(error: Exception, **more: object) -> Response:
    if isinstance(error, HTTPException):
        return json_response({"error": Failure("HTTPError", error.detail)}, error.status_code, error.headers)
    if not isinstance(error, AgentError):
        return json_response({"error": Failure("ServerError", "The server broke. Its log says how.")}, 500)
    status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)
    if error.message_id is not None:
        cancelled = isinstance(error, errors.TurnCancelledError)
        more["status"] = Status.CANCELLED if cancelled else Status.FAILED
        status = status if cancelled or status == 502 else 500
    return json_response({**more, "error": Failure.of(error)}, status, {"retry-after": "1"} if status == 429 else None)


async def failure_response(error: Exception, **more: object) -> Response:
    """An error and, if it ended a turn, what the turn used."""
    if isinstance(error, AgentError) and error.message_id is not None:
        more["usage"] = await usage_json(error.turn_usage)
    return error_response(error, **more)


async def on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = InputError("The client left before it had sent the whole body.")
    elif isinstance(error, HTTPException) and error.detail == "Method Not Allowed":
        error.detail = f"{request.scope['path']} takes {(error.headers or {}).get('Allow')}, not {request.method}."
    elif isinstance(error, HTTPException) and error.detail == "Not Found":
        error.detail = f"There is no route {request.method} {request.scope['path']}. Write a slash in an id as %2F."
    return await failure_response(error)
