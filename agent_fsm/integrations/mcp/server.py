"""MCPServer: which of a server's tools are offered, and how."""

import asyncio
import hashlib
import json
import shutil
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict, Unpack
from urllib.parse import parse_qsl, unquote

from pydantic import AfterValidator, TypeAdapter

from agent_fsm.agents.content import File, Image
from agent_fsm.agents.tools import Signature, Tool
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.view import clip
from agent_fsm.core.workflow.checks import TOOL_NAME
from agent_fsm.core.workflow.data import read_back
from agent_fsm.credentials import origin_of, split_http_url
from agent_fsm.extras import needs_extra
from agent_fsm.integrations.mcp.link import MAX_EVENT_BYTES, Connection, Link, in_background
from agent_fsm.integrations.mcp.results import as_value
from agent_fsm.models.base import Schema, legal_name

with needs_extra("mcp"):
    import httpx2
    import mcp
    from mcp import types
    from mcp.client.streamable_http import streamable_http_client

MAX_INSTRUCTION_CHARACTERS = 8000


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
    instructions: bool
    """Whether the model is given the server's own instructions."""


class MCPServer:
    """Make one with `stdio` or `http`, and list it among an agent's tools.

    It connects on first use, and closes at `aclose()`, when it is garbage or at exit.
    """

    def __init__(self, link: Link, options: MCPOptions) -> None:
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
        return cls(Link(name, transport, secrets), options)

    @classmethod
    def http(cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[MCPOptions]) -> Self:
        """A server that speaks streamable HTTP."""
        sent = {name: value.strip() for name, value in _texts("headers", headers).items()}
        if bad := next((name for name, value in sent.items() if not (value.isascii() and value.isprintable())), None):
            raise ConfigurationError(f"The header {bad!r} has a line break or another character that it can't carry.")
        parts = split_http_url(url)
        if parts is None:
            raise ConfigurationError("An MCP server's URL must be http or https, such as http://localhost:8000/mcp.")

        @asynccontextmanager
        async def transport(connection: Connection) -> AsyncIterator[Any]:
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
        return cls(Link(origin_of(parts), transport, secrets), options)

    @property
    def instructions(self) -> str:
        """What the server tells a model about its tools, as of the last `list_tools()`."""
        if not (self._options.get("instructions", True) and self._link.instructions):
            return ""
        text, prefix = clip(self._link.instructions, MAX_INSTRUCTION_CHARACTERS), self._options.get("prefix")
        return f"{text}\n(Here the names of these tools begin with {prefix}.)" if prefix else text

    async def list_tools(self) -> Sequence[Tool[..., Any]]:
        """The tools as the model is offered them. The server is asked only if they may have changed."""
        if not self._link.is_current or self._link.has_expired:
            await in_background(self._link.update())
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
        async def call(**arguments: Any) -> str | list[str | Image | File]:
            return as_value(await in_background(self._link.call(listed.name, arguments)))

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
        await asyncio.shield(in_background(self._link.close()))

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
        elif option == "instructions":
            valid, wanted = isinstance(value, bool), "True or False"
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
    return f"{legal_name(name)[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _sendable(arguments: dict[str, Any]) -> Any:
    """Refuse NaN, which would arrive as null, and nesting that is too deep to be read inside a request."""
    return read_back(json.dumps(arguments, allow_nan=False).encode())


_ARGUMENTS: TypeAdapter[dict[str, Any]] = TypeAdapter(Annotated[dict[str, Any], AfterValidator(_sendable)])
