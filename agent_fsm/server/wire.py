"""From requests to checked values, and from replies and errors to JSON."""

import codecs
import logging
from collections.abc import Mapping
from typing import cast, get_origin
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_fsm.core import errors
from agent_fsm.core.errors import AgentError, Failure, InputError
from agent_fsm.core.events import Status
from agent_fsm.core.messages import Usage
from agent_fsm.core.workflow.data import describe
from agent_fsm.log import log
from agent_fsm.runtime.inputs import check_id
from agent_fsm.server import outputs
from agent_fsm.server.access import SCOPE_KEY, Access
from agent_fsm.turn.budgets import cost_of

MAX_BODY_BYTES = 8 * 2**20
NO_NUL = r"^[^\x00]*$"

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
_COUNTS = [name for name in outputs.Usage.__annotations__ if name != "cost"]


class Input(BaseModel):
    """A body or a query string. A misspelt field is refused, not ignored."""

    model_config = ConfigDict(extra="forbid")


class KeepSlashesEncoded:
    """ASGI decodes the path before it is routed, which would split an id at its %2F."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if b"%" in (raw := scope.get("raw_path") or b""):
            root, parts = scope.get("root_path", ""), raw.decode("latin-1").split("/")
            # Our routes have at most four parts. Any before those are a prefix, which may have been rewritten.
            for tail in ("/".join(["", *parts[-count:]]) for count in (2, 3, 4)):
                if not tail.startswith("/static/") and unquote(tail) == route_path(scope):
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


def query[In: BaseModel](request: Request, shape: type[In]) -> In:
    given: dict[str, object] = {}
    for name in request.query_params if request.scope["query_string"] else ():
        values, field = request.query_params.getlist(name), shape.model_fields.get(name)
        takes_many = field is not None and get_origin(field.annotation) is list
        given[name] = values if takes_many or len(values) > 1 else values[0]
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        raise InputError(f"The query string is not valid. {describe(error)}") from None


async def body[In: BaseModel](request: Request, shape: type[In], limit: int) -> In:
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


async def usage_json(usage: Usage) -> outputs.Usage:
    return cast(outputs.Usage, {name: getattr(usage, name) for name in _COUNTS} | {"cost": await cost_of(usage)})


def error_response(error: Exception) -> Response:
    """For an error that is not the library's. Only an HTTPException has words that are meant for the client."""
    if isinstance(error, HTTPException):
        return json_response({"error": Failure("HTTPError", str(error.detail))}, error.status_code, error.headers)
    return json_response({"error": Failure("ServerError", "The server broke. Its log says how.")}, 500)


async def failure_response(error: AgentError, access: Access, message_id: str | None = None) -> Response:
    """An error and, if it ended a turn, how that ended and what it used."""
    status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)
    content: outputs.ErrorBody = {"error": access.failure(error)}
    if message_id := message_id or error.message_id:
        content["message_id"] = message_id
    if error.message_id is not None:
        cancelled = isinstance(error, errors.TurnCancelledError)
        content["status"] = Status.CANCELLED if cancelled else Status.FAILED
        status = status if cancelled or status == 502 else 500
        if access.is_operator:
            content["usage"] = await usage_json(error.turn_usage)
    elif not access.is_operator and (status >= 500 or content["error"].kind == AgentError.__name__):
        log(logging.ERROR, "request_failed", error=str(error))  # Neither the user nor the journal is told.
    return json_response(content, status, {"retry-after": "1"} if status == 429 else None)


async def on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = InputError("The client left before it had sent the whole body.")
    elif isinstance(error, HTTPException) and error.detail == "Method Not Allowed":
        error.detail = f"{request.scope['path']} takes {(error.headers or {}).get('Allow')}, not {request.method}."
    elif isinstance(error, HTTPException) and error.detail == "Not Found":
        error.detail = f"There is no route {request.method} {request.scope['path']}. Write a slash in an id as %2F."
    if isinstance(error, AgentError) and SCOPE_KEY in request.scope:  # Otherwise `identify` raised it.
        return await failure_response(error, Access.of(request))
    return error_response(error)
