"""The tools of an MCP server, over stdio or streamable HTTP.

Connections live on one background event loop. A server may hold state, such as an open browser, which must
outlast the loop of each `ask()`; and a loop that ends cancels every task, which would cut the SDK's shutdown short.
"""

import asyncio
import atexit
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from contextvars import Context
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias, TypedDict, TypeVar, Unpack
from urllib.parse import parse_qsl, unquote, urlsplit

import anyio
from anyio.abc import TaskStatus
from anyio.streams.memory import MemoryObjectSendStream
from pydantic import AfterValidator, TypeAdapter
from pydantic_core import ValidationError, from_json, to_json

from agent_fsm.core.checks import TOOL_NAME
from agent_fsm.core.decisions import unknown_outcome
from agent_fsm.core.errors import AgentError, ConfigurationError, ToolError
from agent_fsm.core.messages import ToolCall
from agent_fsm.extras import needs_extra
from agent_fsm.log import log
from agent_fsm.models.base import Schema
from agent_fsm.runtime.data import describe, read_back
from agent_fsm.runtime.tools import Signature, Tool

with needs_extra("mcp"):
    import httpx2
    import mcp
    from mcp import types
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

T = TypeVar("T")

START_SECONDS = 60.0
"""To connect and list the tools. A launcher such as npx may have to download the server first."""
MAX_PAGES = 1000
MAX_EVENT_BYTES = 64 * 2**20

_Transport: TypeAlias = Callable[["_Connection"], AbstractAsyncContextManager[Any]]
# The SDK gives these codes to faults of the transport too, such as a gateway's 504, so the call may have run.
_AMBIGUOUS = {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.INTERNAL_ERROR}
_AMBIGUOUS |= {types.INVALID_REQUEST, types.PARSE_ERROR}

logging.getLogger("mcp.client").addHandler(logging.NullHandler())


class MCPOptions(TypedDict, total=False):
    """Tools are named here as the server names them."""

    prefix: str
    """Put before each name, to tell two servers' tools apart."""
    only: Collection[str] | Callable[[str], object]
    """The tools to offer, or a predicate on their names."""
    needs_approval: bool | Collection[str]
    idempotent: bool | Collection[str]
    """The tools that may run again after this process dies under them. The server's own hints are ignored."""
    timeout: float | None
    """Seconds for one call."""


class MCPServer:
    """Make one with `stdio` or `http`, and list it among an agent's tools.

    It connects on first use, and closes at `aclose()`, when it is garbage or at exit.
    """

    def __init__(self, link: "_Link", options: MCPOptions) -> None:
        _check(options)
        self._link, self._options = link, options
        self._offered: tuple[Sequence[types.Tool] | None, Sequence[Tool[..., Any]]] = None, ()
        weakref.finalize(self, link.abandon).atexit = False

    @classmethod
    def stdio(
        cls,
        command: str | Path,
        *args: str | Path,
        env: Mapping[str, str] | None = None,
        cwd: str | Path = ".",
        **options: Unpack[MCPOptions],
    ) -> Self:
        """A server that runs as a child process. Its environment is `env`, and basics such as PATH and HOME."""
        program, words, env = str(command), [str(arg) for arg in args], _texts("env", env)
        parameters = mcp.StdioServerParameters(command=program, args=words, env=env, cwd=Path(cwd).absolute())
        # Arguments may be secrets, and so may the rest of a whole command line that was passed as the program.
        shown = [program if shutil.which(program) else program.partition(" ")[0]]
        shown += [word for word in words if word.endswith((".py", ".js"))]
        name = " ".join(Path(word).name for word in shown)
        # A notebook's sys.stderr has no file descriptor.
        transport = lambda _: mcp.stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)  # noqa: E731
        secrets = [*env.values(), *(word.rpartition("=")[2] for word in words if word not in shown)]
        return cls(_Link(name, transport, secrets), options)

    @classmethod
    def http(cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[MCPOptions]) -> Self:
        """A server that speaks streamable HTTP."""
        sent = {name: value.strip() for name, value in _texts("headers", headers).items()}
        if bad := next((name for name, value in sent.items() if not (value.isascii() and value.isprintable())), None):
            raise ConfigurationError(f"The header {bad!r} has a line break or another character that it can't carry.")
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ConfigurationError("An MCP server's URL must be http or https, such as http://localhost:8000/mcp.")

        @asynccontextmanager
        async def transport(connection: _Connection) -> AsyncIterator[Any]:
            async with (
                httpx2.AsyncClient(
                    headers=sent,
                    timeout=httpx2.Timeout(None, connect=10),
                    limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2),
                    event_hooks={"response": [connection.note_status]},
                ) as client,
                # Otherwise one request's network error would end every conversation's calls.
                streamable_http_client(
                    url, http_client=client, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams

        secrets = [value.rpartition(" ")[2] for value in sent.values()] + [value for _, value in parse_qsl(parts.query)]
        secrets += [unquote(parts.password or parts.username or ""), parts.query]
        secrets += [segment for segment in parts.path.split("/") if len(segment) > 7]
        return cls(_Link(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", transport, secrets), options)

    async def list_tools(self) -> Sequence[Tool[..., Any]]:
        """The tools as the model is offered them. The server is asked only if they may have changed."""
        if not self._link.is_current:
            await _in_background(self._link.update())
        listed, (source, tools) = self._link.listed or (), self._offered
        if listed is not source:
            if source is None:
                self._check_names({item.name for item in listed})
            chosen = (self._tool(item) for item in listed if self._applies("only", item.name, default=True))
            tools = tuple({item.name: item for item in chosen}.values())
            self._offered = listed, tools
        return tools

    def _check_names(self, known: set[str]) -> None:
        """A misspelt name would let a tool run without approval."""
        for option in ("only", "needs_approval", "idempotent"):
            if isinstance(names := self._options.get(option), Collection) and (missing := set(names) - known):
                fault = f"{option} names {sorted(missing)}, but the MCP server's tools are {sorted(known)}."
                raise ConfigurationError(fault)

    def _applies(self, option: str, name: str, default: bool = False) -> bool:
        rule: Any = self._options.get(option, default)
        return rule if isinstance(rule, bool) else bool(rule(name)) if callable(rule) else name in rule

    def _tool(self, listed: types.Tool) -> Tool[..., Any]:
        async def call(**arguments: Any) -> str:
            result = await _in_background(self._link.call(listed.name, arguments))
            if result.is_error:
                raise ToolError(_as_text(result) or "The tool failed, and gave no reason.")
            return _as_text(result)

        name = _safe_name(self._options.get("prefix", "") + listed.name)
        # OpenAI refuses an object schema that has no properties.
        schema = Schema(name, listed.description or listed.title or "", {"properties": {}, **listed.input_schema})
        return Tool(
            call,
            name,
            description=schema.description,
            idempotent=self._applies("idempotent", listed.name),
            needs_approval=self._applies("needs_approval", listed.name),
            timeout=self._options.get("timeout", 120),
            given_signature=Signature(schema, _ARGUMENTS.validate_json),
        )

    async def aclose(self) -> None:
        """Disconnect, and stop the child process if there is one. A later use connects again."""
        await asyncio.shield(_in_background(self._link.close()))

    async def __aenter__(self) -> Self:
        try:
            await self.list_tools()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<MCPServer {self._link.name!r}>"


def _check(options: MCPOptions) -> None:
    valid: object
    for option, value in options.items():
        if option == "prefix":
            valid, wanted = isinstance(value, str) and TOOL_NAME.fullmatch(value + "x"), "letters, digits, '_' or '-'"
        elif option == "timeout":
            valid, wanted = value is None or (isinstance(value, int | float) and value > 0), "a positive number"
        elif option in MCPOptions.__annotations__:
            valid = isinstance(value, Collection) and not isinstance(value, str | Mapping)
            valid = valid or (callable(value) if option == "only" else isinstance(value, bool))
            wanted = f"a list of tool names, or {'a predicate' if option == 'only' else 'True'}"
        else:
            raise ConfigurationError(f"MCPServer has no option {option!r}. It has {list(MCPOptions.__annotations__)}.")
        if not valid:
            raise ConfigurationError(f"An MCP server's {option} must be {wanted}, not {value!r}.")


def _texts(option: str, values: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (values or {}).items():
        if not isinstance(value, str):
            raise ConfigurationError(f"{option}[{name!r}] must be text, not {type(value).__name__}.")
    return dict(values or {})


def _safe_name(name: str) -> str:
    """It depends on no other tool's name, so a stored or approved call can't come to mean another tool."""
    if TOOL_NAME.fullmatch(name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _sendable(arguments: dict[str, Any]) -> Any:
    """Refuse NaN, which would arrive as null, and nesting that is too deep to be read inside a request."""
    return read_back(json.dumps(arguments, allow_nan=False).encode())


_ARGUMENTS: TypeAdapter[dict[str, Any]] = TypeAdapter(Annotated[dict[str, Any], AfterValidator(_sendable)])


def _as_text(result: types.CallToolResult) -> str:
    parts, data = [_block_text(block) for block in result.content], result.structured_content
    if data is not None and not _already_said(parts, data):
        parts.append(to_json(data).decode())
    return "\n".join(filter(None, parts))


def _already_said(parts: list[str], data: Any) -> bool:
    """Most servers send it as text too: whole, or the value of its only key, with a block for each item of a list."""
    value = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    items = value if isinstance(value, list) else [value]
    itemised = 0 < len(parts) == len(items) and all(map(_spells, parts, items))
    return itemised or any(_spells(part, data) for part in parts)


def _spells(text: str, data: object) -> bool:
    with suppress(ValueError):
        return bool(text == data or from_json(text) == data)
    return False


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[Link to {block.name}: {block.uri}] {block.description or ''}".strip()
    if not isinstance(block, types.EmbeddedResource):
        return f"[Not shown: {block.mime_type} content]"
    if isinstance(block.resource, types.TextResourceContents):
        return f"[Resource {block.resource.uri}]\n{block.resource.text}"
    return f"[Not shown: {block.resource.mime_type or 'binary'} content of {block.resource.uri}]"


# Coroutines from here on run on the background loop.


class _Link:
    """One server through all of its connections."""

    def __init__(self, name: str, transport: _Transport, secrets: Iterable[str]) -> None:
        self.name, self._transport = name, transport
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self.listed: Sequence[types.Tool] | None = None
        self.forget()
        _links.add(self)

    def forget(self) -> None:
        self._connection: _Connection | None = None
        self._attempt: asyncio.Task[None] | None = None
        self._fault: str | None = None
        """Why the last attempt failed."""

    @property
    def is_current(self) -> bool:
        connection, attempt = self._connection, self._attempt
        return bool(connection and not connection.stale and attempt and attempt.done() and not self._fault)

    async def update(self) -> None:
        """A server that has been up keeps its last tools, so that the model can hear what became of its calls."""
        if self.listed is not None and self._fault:
            self._try()  # Known to be down, so no step waits for it.
        elif not await self._connected() and self.listed is None:
            raise AgentError(self._fault)

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        if not (connection := await self._connected()):
            raise ToolError(f"Not run. {self._fault}")
        connection.calls += 1
        try:
            return await connection.client.call_tool(name, arguments)
        except Exception as error:
            connection.stale = True  # Listing the tools again shows whether the connection is still good.
            cause, unsent = self._cause(error), (httpx2.ConnectError, httpx2.ConnectTimeout)
            if isinstance(error, SessionNotFoundError):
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

    async def _connected(self) -> "_Connection | None":
        if not self.is_current:
            await asyncio.wait([self._try()])
        return None if self._fault else self._connection

    def _try(self) -> asyncio.Task[None]:
        """Callers share one attempt, which goes on if they are cancelled."""
        if self._attempt is None or self._attempt.done():
            self._attempt = asyncio.create_task(self._refresh(), context=Context())
        return self._attempt

    async def _refresh(self) -> None:
        if (old := self._connection) and not old.ended.is_set() and (await self._list(old) or old.calls):
            return
        if old:
            await old.close()
        self._connection = new = _Connection(self._transport)
        if not await self._list(new):
            await new.close()

    async def _list(self, connection: "_Connection") -> bool:
        try:
            with anyio.fail_after(START_SECONDS):
                self.listed, self._fault = await connection.list_tools(), None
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
        for secret in self._secrets:
            text = re.sub(re.escape(secret) if len(secret) > 7 else rf"\b{re.escape(secret)}\b", "***", text)
        return " ".join("".join(c if c.isprintable() else " " for c in text[:600]).split())

    async def close(self) -> None:
        connection = self._connection
        if self._attempt and self._attempt.cancel():
            self._fault = f"The MCP server {self.name!r} was closed while it was connecting."
            await asyncio.wait([self._attempt])
        if connection:
            await connection.close()

    def abandon(self) -> None:
        if self._connection:
            _submit(self.close())


class _Connection:
    """One task opens it, holds it and closes it, as the SDK's cancel scopes require. Any task may send on it."""

    client: mcp.Client

    def __init__(self, transport: _Transport) -> None:
        self.stale = True
        """Whether the tools may have changed since they were listed."""
        self.calls = 0
        self.status = 0
        """Of the last HTTP POST. The SDK's errors leave it out."""
        self.ended, self._settled = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        self._listening = False
        self._scope = anyio.CancelScope()
        self._owner = asyncio.create_task(self._own(transport))

    async def _own(self, transport: _Transport) -> None:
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
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self.client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise AgentError(f"its list of tools goes on past {MAX_PAGES} pages")

    async def note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.status = response.status_code

    def _end(self) -> None:
        self.stale = True
        self.ended.set()

    async def close(self) -> None:
        self._end()
        self._scope.cancel()
        await asyncio.wait([self._owner])


_links: weakref.WeakSet[_Link] = weakref.WeakSet()
_inherited: list[object] = []  # Collecting a parent's connections would run their cleanup in the child.
_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.RLock()  # A finalizer may run while it is held.


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    global _loop
    with _starting:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="agent_fsm mcp", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, _loop)


def _in_background(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(_submit(work))


@atexit.register
def _close_the_rest() -> None:
    for closing in [_submit(link.close()) for link in list(_links) if _loop]:
        closing.result()


def _after_fork() -> None:
    """The child has no background thread, and the connections are its parent's."""
    global _loop, _starting
    _inherited.append((_loop, [vars(link).copy() for link in _links]))
    _loop, _starting = None, threading.RLock()
    for link in _links:
        link.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
