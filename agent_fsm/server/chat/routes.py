"""The chat routes, for `create_app` and for a route of the application's own."""

import re
from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from agent_fsm.core.errors import AgentError, UnknownConversationError
from agent_fsm.runtime.host import AgentHost
from agent_fsm.server import wire
from agent_fsm.server.access import SCOPE_KEY, Access, User
from agent_fsm.server.attachments import attachment_response
from agent_fsm.server.chat import ag_ui, ai_sdk
from agent_fsm.server.chat.actions import Aim, Intent, carry_out
from agent_fsm.server.chat.changes import Change, Follower
from agent_fsm.server.chat.view import Answer, View
from agent_fsm.server.commands import see_through
from agent_fsm.server.routes import operations_of, route
from agent_fsm.server.streams import one_line
from agent_fsm.server.wire import MAX_BODY_BYTES

_EVENTS = ["text/event-stream"]
_OWN_PATH = re.compile(r"/(?P<id>.+?)(?P<end>/stream|/attachments/(?P<hash>\w+))?", re.DOTALL)


class ChatRoutes:
    def __init__(self, host: AgentHost[Any], base: str | None = None) -> None:
        self._host, self._base = host, base

    @route("POST", "/ai-sdk", "user", {200: _EVENTS})
    async def ai_sdk_run(self, request: Request, body: ai_sdk.AISDKRequest) -> Response:
        """Send, edit, regenerate or approve, and get the answer as the AI SDK's UI message stream."""
        intent = body.intent()
        view = await self.view(request, body.id, create=intent.may_create)
        return await _answer_ai_sdk(view, intent, body.shown(view))

    @route("GET", "/ai-sdk/{id}/stream", "user", {200: _EVENTS, 204: None})
    async def ai_sdk_stream(self, request: Request) -> Response:
        """The latest answer from its start, whether or not it has ended. This is what `resumeStream` asks for."""
        try:
            view = await self.view(request, wire.conversation_id(request))
        except UnknownConversationError:
            return Response(status_code=204)
        return await _answer_ai_sdk(view, Intent(), Answer()) if view.exchanges() else Response(status_code=204)

    @route("GET", "/ai-sdk/{id}", "user", {200: ai_sdk.AISDKHistory})
    async def ai_sdk_history(self, request: Request) -> Response:
        """The history, as the AI SDK's UI messages."""
        return wire.json_response(ai_sdk.history(await self.view(request, wire.conversation_id(request))))

    @route("POST", "/ag-ui", "user", {200: _EVENTS})
    async def ag_ui_run(self, request: Request, body: ag_ui.AGUIRequest) -> Response:
        """Send, edit, regenerate, approve or reconnect, and get an AG-UI run."""
        try:
            view = await self.view(request, body.thread_id, create=body.intent().may_create)
        except UnknownConversationError:
            if body.messages or body.resume:
                raise
            return Response(b"".join(map(_frame, ag_ui.empty_run(body))), media_type=_EVENTS[0])
        intent = body.intent(view.last_turn)
        id = intent.subject(view)
        # What has been stored goes in the opening snapshot, unless the client is asking for that very answer.
        exchange = view.exchanges().get(id) if intent.aim is Aim.SEND else None
        shown = view.answer(exchange) if exchange else Answer()
        follower = Follower(view)
        await see_through(carry_out(intent, view))
        return _stream(ag_ui.Encoder(view, body, id, shown), follower.changes(id, shown, drafts=True), {})

    @route("GET", "/ag-ui/{id}", "user", {200: ag_ui.AGUIHistory})
    async def ag_ui_history(self, request: Request) -> Response:
        """The history, as AG-UI's messages, state and interrupts."""
        return wire.json_response(ag_ui.history(await self.view(request, wire.conversation_id(request))))

    async def view(self, request: Request, id: str, *, create: bool = False) -> View:
        access = Access.of(request)
        base = f"{request.scope.get('root_path', '')}/conversations" if self._base is None else self._base
        return View(await access.open(self._host, id, create=create), access, id, base)


async def _answer_ai_sdk(view: View, intent: Intent, shown: Answer) -> Response:
    id, follower = intent.subject(view), Follower(view)
    await see_through(carry_out(intent, view))
    # Version 6 can't take words back, so those that may be stopped wait until they have passed.
    changes = follower.changes(id, shown, drafts=not view.checks_answers)
    return _stream(ai_sdk.Encoder(id, shown, intent.decisions), changes, ai_sdk.HEADERS)


def _stream(
    encoder: ai_sdk.Encoder | ag_ui.Encoder, changes: AsyncIterator[Change | None], headers: dict[str, str]
) -> Response:
    """Unlike the event stream, this one ends with its turn, so a server that is stopping can wait for it."""

    async def frames() -> AsyncIterator[bytes]:
        yield b"".join(map(_frame, encoder.start()))
        async for change in changes:
            yield b"".join(map(_frame, encoder.encode(change))) if change else b": ping\n\n"

    return StreamingResponse(frames(), headers=headers | {"x-accel-buffering": "no"}, media_type=_EVENTS[0])


def _frame(data: bytes) -> bytes:
    return b"data: %s\n\n" % one_line(data)


async def serve_ai_sdk(
    request: Request, host: AgentHost[Any], *, user: User | str | None, max_body_bytes: int = MAX_BODY_BYTES
) -> Response:
    """Answer the AI SDK from a route of your own, such as "/api/chat{path:path}" for GET and POST.

    Args:
        user: Whose request it is, as `identify` would say. None gets a 401.
    """
    return await _serve("/ai-sdk", request, host, user, max_body_bytes)


async def serve_ag_ui(
    request: Request, host: AgentHost[Any], *, user: User | str | None, max_body_bytes: int = MAX_BODY_BYTES
) -> Response:
    """The same as `serve_ai_sdk`, for AG-UI."""
    return await _serve("/ag-ui", request, host, user, max_body_bytes)


async def _serve(root: str, request: Request, host: AgentHost[Any], user: User | str | None, limit: int) -> Response:
    try:
        if not user:
            raise HTTPException(401, "You are not signed in.")
        request.scope[SCOPE_KEY] = user if isinstance(user, User) else User(user)
        response = await _dispatch(root, request, host, limit)
    except (AgentError, HTTPException, ClientDisconnect) as error:
        response = await wire.on_error(request, error)
    response.headers.update({"cache-control": "no-store", "x-content-type-options": "nosniff"})
    return response


async def _dispatch(root: str, request: Request, host: AgentHost[Any], limit: int) -> Response:
    """The application's one route stands for all of a protocol's, and for the attachments that they link to."""
    path = request.path_params.get("path", "")
    routes = ChatRoutes(host, request.scope["path"].removesuffix(path))
    wanted = root + path
    if found := _OWN_PATH.fullmatch(path):
        request.scope["path_params"] = {"id": found["id"]}
        wanted = f"{root}/{{id}}{found['end'] or ''}"
    for operation in operations_of(routes):
        if (operation.method, operation.path) == (request.method, wanted):
            return await operation.respond(request, limit)
    if request.method == "GET" and found and found["hash"]:
        view = await routes.view(request, found["id"])
        if file := view.attachment(view.attachments + found["hash"]):
            return await attachment_response(file)
    raise HTTPException(404, f"There is nothing at {request.method} {request.url.path}.")
