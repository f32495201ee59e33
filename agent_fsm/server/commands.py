"""The routes that write. What a request has set going is seen through, whether or not its client stays."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from agent_fsm.agents.content import Image, as_content
from agent_fsm.core.errors import AgentError, StoreError
from agent_fsm.ids import new_id
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.inputs import MessageOptions
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.runtime.tickets import Ticket
from agent_fsm.server import inputs, outputs, shown, wire
from agent_fsm.server.access import Access
from agent_fsm.server.routes import route

_REPLY = {200: outputs.Reply, 202: outputs.Accepted}
_TASKS: set[asyncio.Task[Any]] = set()
"""A loop holds its tasks only weakly."""


class Commands:
    def __init__(self, host: AgentHost[Any]) -> None:
        self._host = host

    @route("POST", "/conversations/{id}/messages", "user", _REPLY)
    async def send(self, request: Request, body: inputs.NewMessage, query: inputs.Waiting) -> Response:
        """Send a message, which may begin a conversation."""
        access = Access.of(request)
        id = access.message_id(body.message_id)
        options: MessageOptions = {"message_id": id}
        if body.when_busy:
            options["when_busy"] = body.when_busy
        if body.metadata:
            access.require_operator("metadata")
            options["metadata"] = body.metadata
        if body.images:
            if not all(url.startswith("data:") for url in body.images):
                access.require_operator("An image that the model's server must fetch")
            options["images"] = [Image(url) for url in body.images]
        if body.files:
            options["files"] = [as_content(file.url, file.name) for file in body.files]
        machine = await self._open(request, create=True)
        return await _answer(request, machine, machine.submit(body.text, **options), body.wait and query.wait, id)

    @route("POST", "/conversations/{id}/regenerate", "user", _REPLY)
    async def regenerate(self, request: Request, body: inputs.Sending, query: inputs.Waiting) -> Response:
        """Repeat the last model call, or go on with a turn that failed."""
        id, machine = Access.of(request).message_id(body.message_id), await self._open(request)
        return await _answer(request, machine, machine.submit_regeneration(message_id=id), body.wait and query.wait, id)

    @route("POST", "/conversations/{id}/rewind", "user", {204: None})
    async def rewind(self, request: Request, body: inputs.Rewind) -> Response:
        """Go back to just before a message."""
        if body.force:
            Access.of(request).require("force")
        machine = await self._open(request)
        await see_through(machine.rewind(body.message_id, force=body.force))
        return Response(status_code=204)

    @route("POST", "/conversations/{id}/cancel", "user", {200: outputs.Cancelled})
    async def cancel(self, request: Request, body: inputs.Cancel) -> Response:
        """End the current turn, or cancel one message."""
        machine = await self._open(request)
        cancelled = await see_through(machine.cancel(body.reason, message_id=body.message_id))
        return wire.json_response(outputs.Cancelled(cancelled=cancelled))

    @route("POST", "/conversations/{id}/approve", "approve", _REPLY)
    async def approve(self, request: Request, body: inputs.Approve, query: inputs.Waiting) -> Response:
        """Let a tool call run."""
        machine = await self._open(request)
        decision = machine.submit_decision(body.id, True, arguments=body.arguments)
        return await _answer(request, machine, decision, body.wait and query.wait)

    @route("POST", "/conversations/{id}/deny", "approve", _REPLY)
    async def deny(self, request: Request, body: inputs.Deny, query: inputs.Waiting) -> Response:
        """Refuse a tool call."""
        machine = await self._open(request)
        decision = machine.submit_decision(body.id, False, reason=body.reason)
        return await _answer(request, machine, decision, body.wait and query.wait)

    @route("POST", "/conversations/{id}/fire", "fire", _REPLY)
    async def fire(self, request: Request, body: inputs.Fire, query: inputs.Waiting) -> Response:
        """Take one of the application's transitions."""
        id, machine = Access.of(request).message_id(body.message_id), await self._open(request, create=True)
        move = machine.submit_move(body.trigger, body.payload, message_id=id)
        return await _answer(request, machine, move, body.wait and query.wait, id)

    @route("POST", "/conversations/{id}/start", "fire", _REPLY)
    async def start(self, request: Request, body: inputs.Start, query: inputs.Waiting) -> Response:
        """Run the workflow from where it stands, with no message."""
        if body.redo:
            Access.of(request).require("force")
        id, machine = Access.of(request).message_id(body.message_id), await self._open(request, create=True)
        run = machine.submit_start(redo=body.redo, message_id=id)
        return await _answer(request, machine, run, body.wait and query.wait, id)

    @route("PATCH", "/conversations/{id}/labels", "user", {200: outputs.Labels})
    async def label(self, request: Request, body: inputs.LabelChanges) -> Response:
        """Set or remove labels, which may begin a conversation."""
        access = Access.of(request)
        access.require_labels(body.labels)
        machine = await self._open(request, create=True)
        await see_through(machine.label(**body.labels))
        return wire.json_response(outputs.Labels(labels=access.labels(machine.labels)))

    @route("DELETE", "/conversations/{id}", "user", {204: None})
    async def delete(self, request: Request) -> Response:
        """Erase a conversation for good, with its children."""
        stored = await Access.of(request).find(self._host.store, self._host, wire.conversation_id(request))
        await see_through(self._host.archive.delete(stored.id))
        return Response(status_code=204)

    @route("POST", "/conversations/{id}/fork", "operator", {201: outputs.Forked})
    async def fork(self, request: Request, body: inputs.Fork) -> Response:
        """Copy a conversation."""
        copy = f"fork-{new_id(8)}" if body.id is None else body.id
        await see_through(self._host.archive.fork(wire.conversation_id(request), copy, at=body.at))
        return wire.json_response(outputs.Forked(id=copy), 201)

    async def _open(self, request: Request, *, create: bool = False) -> ChatAgentStateMachine[Any]:
        return await Access.of(request).open(self._host, wire.conversation_id(request), create=create)


async def _answer(
    request: Request,
    machine: ChatAgentStateMachine[Any],
    submit: Coroutine[Any, Any, Ticket[Any]],
    wait: bool,
    message_id: str | None = None,
) -> Response:
    access = Access.of(request)
    try:
        ticket = await see_through(submit)
    except StoreError as error:  # It may have been stored, so the client needs its id to send it again.
        return await wire.failure_response(error, access, message_id)
    if not wait:
        return wire.json_response(outputs.Accepted(status="accepted", message_id=ticket.message_id), 202)
    try:
        return wire.json_response(await shown.reply_json(access, machine, await ticket))
    except AgentError as error:
        return await wire.failure_response(error, access, ticket.message_id)


async def see_through[T](work: Coroutine[Any, Any, T]) -> T:
    """Some servers and middleware cancel a request whose client has left, and that would cancel its message."""
    task = asyncio.create_task(work)
    _TASKS.add(task)
    task.add_done_callback(_forget)
    await asyncio.wait([task])
    return task.result()


def _forget(task: asyncio.Task[Any]) -> None:
    _TASKS.discard(task)
    if not task.cancelled():
        task.exception()  # Its client may have gone, and asyncio would log the error as overlooked.
