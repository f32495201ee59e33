"""Connecting to an MCP server, and connecting again.

Connections live on one background event loop. A server may hold state, such as an open browser, which must
outlast each `asyncio.run`; and a loop that ends cancels every task, which would cut the SDK's shutdown short.
"""

import asyncio
import atexit
import logging
import math
import re
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from contextvars import Context, ContextVar
from typing import Any

import anyio
from anyio.abc import TaskStatus
from anyio.streams.memory import MemoryObjectSendStream
from pydantic_core import ValidationError

from agent_fsm.core.decisions import unknown_outcome
from agent_fsm.core.errors import AgentError, ToolError
from agent_fsm.core.messages import ToolCall
from agent_fsm.core.workflow.data import describe
from agent_fsm.credentials import safe_line
from agent_fsm.extras import needs_extra
from agent_fsm.log import log
from agent_fsm.loop_thread import LoopThread, after_fork, keep_inherited

with needs_extra("mcp"):
    import httpx2
    import mcp
    from mcp import types
    from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError


START_SECONDS = 60.0
"""To connect and list the tools. A launcher such as npx may have to download the server first."""
MAX_PAGES = 1000
MAX_EVENT_BYTES = 64 * 2**20

type Transport = Callable[[Connection], AbstractAsyncContextManager[Any]]
# The SDK gives these codes to faults of the transport too, such as a gateway's 504, so the call may have run.
_AMBIGUOUS = {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.INTERNAL_ERROR}
_AMBIGUOUS |= {types.INVALID_REQUEST, types.PARSE_ERROR}
_REFUSALS = {401: "it wants valid credentials", 403: "it is not permitted", 429: "there are too many requests"}
# The SDK sends a request in its caller's context, so calls that run at once each see their own responses.
_responses: ContextVar[list[httpx2.Response]] = ContextVar("responses")

logging.getLogger("mcp.client").addHandler(logging.NullHandler())


class Link:
    """One server through all of its connections."""

    def __init__(self, name: str, transport: Transport, secrets: Iterable[str]) -> None:
        self.name, self._transport = name, transport
        self._secrets = list(secrets)
        self.listed: Sequence[types.Tool] | None = None
        self.instructions = ""
        self.forget()
        _links.add(self)

    def forget(self) -> None:
        self._connection: Connection | None = None
        self._attempt: asyncio.Task[None] | None = None
        self._fault: str | None = None
        """Why the last attempt failed."""

    @property
    def is_current(self) -> bool:
        connection, attempt = self._connection, self._attempt
        return bool(connection and not connection.stale and attempt and attempt.done() and not self._fault)

    @property
    def has_expired(self) -> bool:
        connection = self._connection
        return bool(connection and time.monotonic() >= connection.expires)

    async def update(self) -> None:
        """A server that has been up keeps its last tools, so that the model can hear what became of its calls."""
        if self._connection and self.has_expired:
            self._connection.stale = True
        if self.listed is not None and self._fault:
            self._try()  # Known to be down, so no step waits for it.
        elif not await self._connected() and self.listed is None:
            raise AgentError(self._fault)

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        if not (connection := await self._connected()):
            raise ToolError(f"Not run. {self._fault}")
        connection.calls += 1
        responses: list[httpx2.Response] = []
        _responses.set(responses)
        try:
            return await connection.client.call_tool(name, arguments)
        except Exception as error:
            # After a request that was accepted, a refusal is of a later round of the call.
            status = responses[-1].status_code if responses and not any(r.is_success for r in responses) else 0
            if status != 429:
                connection.stale = True  # Listing the tools again shows whether the connection is still good.
            cause, unsent = self._cause(error), (httpx2.ConnectError, httpx2.ConnectTimeout)
            if status in _REFUSALS:
                text = f"Not run: the MCP server refused the call, as {_REFUSALS[status]} (HTTP {status}: {cause})."
                if re.fullmatch(r"[0-9]{1,9}", wait := responses[-1].headers.get("retry-after", "")):
                    text += f" It asks for a wait of {wait} seconds."
            elif isinstance(error, SessionNotFoundError):
                text = "Not run: the session with the MCP server had ended. Another call starts a new one."
            elif isinstance(error.__cause__, unsent) and str(error).startswith("HTTP request failed"):
                # The same cause under another message is a failure to resume the answer to a call that did arrive.
                text = f"Not run: the MCP server can't be reached ({cause})."
            elif isinstance(error, MCPError) and error.code not in _AMBIGUOUS:
                text = cause
            else:
                text = unknown_outcome(ToolCall(name), f"the MCP server gave no result ({cause}).").text
            raise ToolError(text) from None
        finally:
            connection.calls -= 1

    async def _connected(self) -> Connection | None:
        if not self.is_current:
            await asyncio.wait([self._try()])
        return None if self._fault else self._connection

    def _try(self) -> asyncio.Task[None]:
        """Callers share one attempt, which goes on if they are cancelled."""
        if self._attempt is None or self._attempt.done():
            self._attempt = asyncio.create_task(self._refresh(), context=Context())
        return self._attempt

    async def _refresh(self) -> None:
        old = self._connection
        # A new connection would not lift a rate limit, and would lose the session's state.
        if old and not old.ended.is_set() and (await self._list(old) or old.calls or old.status == 429):
            return
        if old:
            await old.close()
        self._connection = new = Connection(self._transport)
        if not await self._list(new):
            await new.close()

    async def _list(self, connection: Connection) -> bool:
        try:
            with anyio.fail_after(START_SECONDS):
                listed = await connection.list_tools()
            if listed != self.listed:  # Callers keep what they made of the list for as long as it is the same object.
                self.listed = listed
            self.instructions, self._fault = (connection.client.instructions or "").strip(), None
        except Exception as error:
            cause = self._cause(error).rstrip(".:")
            cause += f" (HTTP {connection.status})" if connection.status >= 400 else ""
            self._fault = f"Can't use the MCP server {self.name!r}: {cause}."
            log(logging.WARNING, "mcp_server_failed", server=self.name, cause=cause)
        return not self._fault

    def _cause(self, error: BaseException) -> str:
        """One short line, with no secret and no control character."""
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        text = str(error) or type(error).__name__
        if isinstance(error, ConnectionClosedError):
            text = f"{text}: {error.__cause__}" if error.__cause__ else "it exited or closed the connection"
        elif isinstance(error, TimeoutError):
            text = f"it did not answer in {START_SECONDS:g} seconds"
        elif isinstance(error, OSError):
            text = f"{error.strerror}. Check the command and cwd; each argument is a string of its own"
        elif isinstance(error, ValidationError):
            text = f"its answer is not valid MCP: {describe(error)}"
        return safe_line(text, self._secrets)

    async def close(self) -> None:
        connection = self._connection
        if self._attempt and self._attempt.cancel():
            self._fault = f"The MCP server {self.name!r} was closed while it was connecting."
            await asyncio.wait([self._attempt])
        if connection:
            await connection.close()

    def abandon(self) -> None:
        if self._connection:
            _thread.submit(self.close())


class Connection:
    """One task opens it, holds it and closes it, as the SDK's cancel scopes require. Any task may send on it."""

    client: mcp.Client

    def __init__(self, transport: Transport) -> None:
        self.stale = True
        """Whether the tools may have changed since they were listed."""
        self.expires = math.inf
        """When the list's `ttlMs` has passed, on the monotonic clock."""
        self.calls = 0
        self.status = 0
        """Of the last HTTP POST. The SDK's errors leave it out."""
        self.ended, self._settled = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        self._listening = False
        self._scope = anyio.CancelScope()
        self._owner = asyncio.create_task(self._own(transport))

    async def _own(self, transport: Transport) -> None:
        relayed, received = anyio.create_memory_object_stream[Any]()
        try:
            with self._scope, relayed, received:
                async with transport(self) as (read, write), anyio.create_task_group() as self._group:
                    self._group.start_soon(self._relay, read, relayed)
                    # A tool has had its effect by the time that its result could fail validation.
                    client = mcp.Client(nullcontext((received, write)), cache=None, validate_tool_results=False)
                    async with client as self.client:
                        self._settled.set()
                        await self.ended.wait()
                        self._scope.cancel()
        except Exception as error:
            self._error = error
        finally:
            self._end()
            self._settled.set()

    async def _relay(self, read: Any, relayed: MemoryObjectSendStream[Any]) -> None:
        """See a change before the result that follows it, and see an idle server exit, which the SDK doesn't report."""
        with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in read:
                if getattr(getattr(item, "message", None), "method", None) == "notifications/tools/list_changed":
                    self.stale = True
                await relayed.send(item)
        self._end()

    async def _listen(self, task_status: TaskStatus[None]) -> None:
        """Since protocol 2026-07-28 a server tells only subscribers of changes. Earlier ones refuse this."""
        with suppress(Exception), anyio.move_on_after(5) as unacknowledged:
            async with self.client.listen(tools_list_changed=True) as changes:
                unacknowledged.deadline, self._listening = float("inf"), True
                task_status.started()
                async for _ in changes:
                    pass
        if self._listening:
            self._listening, self.stale = False, True
        else:
            task_status.started()

    async def list_tools(self) -> list[types.Tool]:
        await self._settled.wait()
        if self.ended.is_set():
            raise self._error or ConnectionClosedError(types.CONNECTION_CLOSED, "")
        if not self._listening and (offer := self.client.server_capabilities.tools) and offer.list_changed:
            await self._group.start(self._listen)
        self.stale = False  # Before asking, so that a change during the listing is not missed.
        self.expires = expires = math.inf
        self.status = 0
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self.client.list_tools(cursor=cursor)
            tools += page.tools
            # Zero is what SDKs send by default. A server that announces its changes needn't be asked at each step.
            if page.ttl_ms or ("ttl_ms" in page.model_fields_set and not self._listening):
                expires = min(expires, time.monotonic() + min(page.ttl_ms, 2**53) / 1000)
            if not (cursor := page.next_cursor):
                self.expires = expires
                return tools
        raise AgentError(f"its list of tools goes on past {MAX_PAGES} pages")

    async def note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.status = response.status_code
            _responses.get([]).append(response)

    def _end(self) -> None:
        self.stale = True
        self.ended.set()

    async def close(self) -> None:
        self._end()
        self._scope.cancel()
        await asyncio.wait([self._owner])


_links: weakref.WeakSet[Link] = weakref.WeakSet()
_thread = LoopThread("agent_fsm mcp")


def in_background[T](work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(_thread.submit(work))


@atexit.register
def _close_the_rest() -> None:
    for closing in [_thread.submit(link.close()) for link in list(_links) if _thread.has_started]:
        closing.result()


@after_fork
def _forget_the_parents_connections() -> None:
    for link in _links:
        keep_inherited(vars(link).copy())
        link.forget()
