"""The POST routes. What a request has set going is seen through, whether or not its client stays."""

import asyncio
from collections.abc import Coroutine
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from agent_fsm.agents.content import MAX_NAME_CHARS, as_content
from agent_fsm.core.errors import AgentError, StoreError
from agent_fsm.core.events import WhenBusy
from agent_fsm.ids import new_id
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.server import wire

T = TypeVar("T")

MAX_FILES = 100


def _only_url(image: str) -> str:
    """The library would take anything else for the path of a file on the server."""
    if not image.startswith(("http://", "https://", "data:")):
        raise ValueError("an image must be an http, https or data URL")
    return image


def _only_data(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("a file must be a data URL, such as data:application/pdf;base64,JVBERi0x")
    return url


class _File(wire.Input):
    url: Annotated[str, AfterValidator(_only_data)]
    name: str = Field("", max_length=MAX_NAME_CHARS)


_FileOrUrl = Annotated[_File, BeforeValidator(lambda file: {"url": file} if isinstance(file, str) else file)]


class _Waiting(wire.Input):
    wait: bool = True


class _Message(_Waiting):
    text: str = ""
    message_id: str | None = None
    when_busy: WhenBusy | None = None
    metadata: dict[str, Any] | None = None
    images: list[Annotated[str, AfterValidator(_only_url)]] | None = None
    files: list[_FileOrUrl] | None = Field(None, max_length=MAX_FILES)


class _Cancel(wire.Input):
    reason: str = "Cancelled."


class _Decision(wire.Input):
    id: str = Field(validation_alias=AliasChoices("id", "approval_id"))


class _Approve(_Decision):
    arguments: dict[str, Any] | None = None


class _Deny(_Decision):
    reason: str = ""


class _Fire(wire.Input):
    trigger: str
    payload: dict[str, Any] | None = None
    message_id: str | None = None


class _Fork(wire.Input):
    id: str | None = None
    at: int | None = None


class Commands:
    def __init__(self, host: AgentHost[Any], max_body_bytes: int) -> None:
        self._host, self._limit = host, max_body_bytes
        self._tasks: set[asyncio.Task[Any]] = set()

    async def messages(self, request: Request) -> Response:
        message = await wire.body(request, _Message, self._limit)
        wait = message.wait and wire.query(request, _Waiting).wait
        options = {name: value for name, value in message if name not in ("text", "wait") and value is not None}
        if message.files:
            options["files"] = [as_content(file.url, file.name) for file in message.files]
        machine = await self._host.open(wire.conversation_id(request))
        message_id = options.setdefault("message_id", new_id())
        try:
            ticket = await self._see_through(machine.submit(message.text, **options))
        except StoreError as error:  # It may have been stored, so the client needs its id to send it again.
            return wire.error_response(error, message_id=message_id)
        if not wait:
            return wire.json_response({"status": "accepted", "message_id": ticket.message_id}, 202)
        try:
            return await wire.reply_response(await ticket)
        except AgentError as error:
            return await wire.failure_response(error, message_id=ticket.message_id)

    async def cancel(self, request: Request) -> Response:
        cancel, machine = await wire.body(request, _Cancel, self._limit), await self._begun(request)
        return wire.json_response({"cancelled": await self._see_through(machine.cancel(cancel.reason))})

    async def approve(self, request: Request) -> Response:
        decision, machine = await wire.body(request, _Approve, self._limit), await self._begun(request)
        return await wire.reply_response(
            await self._see_through(machine.approve(decision.id, arguments=decision.arguments))
        )

    async def deny(self, request: Request) -> Response:
        decision, machine = await wire.body(request, _Deny, self._limit), await self._begun(request)
        return await wire.reply_response(await self._see_through(machine.deny(decision.id, decision.reason)))

    async def fire(self, request: Request) -> Response:
        move = await wire.body(request, _Fire, self._limit)
        machine = await self._host.open(wire.conversation_id(request))
        reply = await self._see_through(machine.fire(move.trigger, move.payload, message_id=move.message_id))
        return await wire.reply_response(reply)

    async def fork(self, request: Request) -> Response:
        fork, id = await wire.body(request, _Fork, self._limit), wire.conversation_id(request)
        copy = f"fork-{new_id(8)}" if fork.id is None else fork.id
        await self._see_through(self._host.archive.fork(id, copy, at=fork.at))
        return wire.json_response({"id": copy}, 201)

    async def _begun(self, request: Request) -> ChatAgentStateMachine[Any]:
        id = wire.conversation_id(request)
        await self._host.archive.events(id, limit=1)
        return await self._host.open(id)

    async def _see_through(self, work: Coroutine[Any, Any, T]) -> T:
        """Some servers and middleware cancel a request whose client has left, and that would cancel its message."""
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The loop holds tasks only weakly.
        task.add_done_callback(self._forget)
        await asyncio.wait([task])
        return task.result()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Its client may have gone, and asyncio would log the error as overlooked.
