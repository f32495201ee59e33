"""What the wire formats share: building a request, and one attempt at it under a deadline."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic_core import from_json
lazy from openai import AsyncOpenAI

from agent_fsm.core.errors import AuthenticationError, ConfigurationError, ModelError, TransientModelError
from agent_fsm.core.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage, has_attachments
from agent_fsm.models.base import (
    Completion,
    Request,
    Schema,
    Sink,
    add_usage,
    legal_name,
    named_tool,
    require_named_tool,
)
from agent_fsm.models.data import Json, serialise
from agent_fsm.models.deadline import Activity, Deadline
from agent_fsm.models.endpoint import Endpoint
from agent_fsm.models.importing import load_sdk
from agent_fsm.models.media import move_media_out_of_results
from agent_fsm.models.ollama import OllamaCheck
from agent_fsm.models.pool import Pool
from agent_fsm.models.reader import Reader

ECHO = "echo"
ANY_ORDER = "any_order"
STRICT = "strict"
NAMED_TOOL = "named_tool"
MEDIA_IN_RESULTS = "media_in_results"
CACHE = "cache_control"
NAMED_TOOL_REFUSED = r"tool.?choice"
_LINGER_SECONDS = 0.25
_NO_ANSWER = serialise({"role": "assistant", "content": "(no answer)"})


@dataclass(slots=True)
class Body:
    """A request in the making. Its tools and history are serialised piece by piece, so that each is done once."""

    fields: Json
    tools: list[bytes]
    offered: list[str]
    """The optional parts that are ours to drop, as the user did not set them."""
    history: list[bytes] = field(default_factory=list)
    prefix: int = 0
    """A checksum of all that the answer follows, for a format that ties reasoning to it."""
    data: bytes = b""
    """The whole, once it is put together."""


class RemoteModel(ABC):
    """A model behind an HTTP endpoint."""

    _path: ClassVar[str]
    _history_field: ClassVar[str]
    _endpoint: ClassVar[type[Endpoint]] = Endpoint
    _reader: ClassVar[type[Reader]]
    _optional: ClassVar[Mapping[str, str]]
    """The parts of a request that it can do without, in the order to try, and the words that refuse each."""
    _never_taken: ClassVar[frozenset[str]] = frozenset()
    _rewriting: ClassVar[frozenset[str]] = frozenset({ECHO})
    """The optional parts that change how a message is written."""
    _starts_at_once: ClassVar[bool] = True
    """The response begins before the model reasons, so a server that has sent nothing is not at work."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: AsyncOpenAI | None = None,
        idle_timeout: float = 120,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigurationError(f"{type(self).__name__} needs the name by which its server knows the model.")
        if not isinstance(idle_timeout, int | float) or not idle_timeout > 0:
            raise ConfigurationError(f"idle_timeout must be a positive number of seconds, not {idle_timeout!r}.")
        self.name = name
        self.idle_timeout = idle_timeout
        self.endpoint = self._endpoint(base_url, api_key, client)
        self.origin = self.endpoint.url + self._path
        self.ollama = OllamaCheck(self.endpoint, name, idle_timeout)
        self._refused = self._never_taken
        self._has_connected = False
        self._has_reasoned = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self.endpoint.url!r})"

    @abstractmethod
    def _fields(self, request: Request, refused: frozenset[str]) -> Json:
        """The request's top-level fields, but for its history and tools. A None is not sent."""

    @abstractmethod
    def _tool(self, schema: Schema) -> Json: ...

    @abstractmethod
    def _tool_choice(self, choice: str, tool: Schema | None) -> Json | str: ...

    @abstractmethod
    def _content(self, text: str, message: UserMessage | ToolResult) -> list[Json]:
        """The parts of a message that has images or files."""

    @abstractmethod
    def _assistant(self, message: AssistantMessage, calls: list[ToolCall], echo: Json) -> list[Json]: ...

    @abstractmethod
    def _result(self, call_id: str, content: str | list[Json], result: ToolResult) -> Json: ...

    def _user(self, message: UserMessage) -> list[Json]:
        content = self._content(message.text, message) if has_attachments(message) else message.text
        return [{"role": "user", "content": content}]

    def _amended(self, items: list[Json], refused: frozenset[str]) -> list[Json]:
        """An assistant message's items, as a server with these refusals needs them."""
        return items

    def _add_history(self, body: Body, request: Request, refused: frozenset[str]) -> None:
        body.history = self._history(request.messages, refused)

    async def complete(self, request: Request, sink: Sink) -> Completion:
        refused = self._refused
        body = self._body(request, refused)
        effort = request.settings.reasoning_effort
        will_reason = effort != "none" if effort else self._has_reasoned
        while True:
            reader = self._reader(request, sink, self.origin)
            reader.prefix = body.prefix
            try:
                was_checked = await self.ollama.before(body.data)
                completion = await self._attempt(body.data, reader, will_reason)
                await self.ollama.after(body.data, completion.usage, was_checked=was_checked)
            except asyncio.CancelledError as cancel:
                add_usage(cancel, reader.usage)
                raise
            except ModelError as error:
                for part in self._refusals(error, reader, body.offered):
                    smaller = self._body(request, refused | {part})
                    if smaller.data != body.data:
                        refused, body = refused | {part}, smaller
                        break
                else:
                    reader.abandon(error)
                    error.args = (self._explain(error),)
                    raise error from None  # The library's own errors may hold the key.
            else:
                # Only success proves that a part was at fault. A refused echo is one conversation's fault.
                self._refused |= refused - {ECHO}
                self._has_reasoned = self._has_reasoned or bool(completion.usage.reasoning_tokens)
                return completion

    def _refusals(self, error: ModelError, reader: Reader, offered: list[str]) -> Iterator[str]:
        """The optional parts that the server may be complaining of."""
        if reader.complaint and not reader.size and (type(error) is ModelError or error.status in (500, 501)):
            for part in offered:
                if re.search(self._optional[part], reader.complaint.words):
                    yield part

    def _explain(self, error: ModelError) -> str:
        message = f"{self.name} at {self.endpoint.url}: {self.endpoint.safe_line(str(error))}"
        if isinstance(error, AuthenticationError):
            return f"{message.rstrip('.')}. {self.endpoint.key_advice()}"
        return message

    async def _attempt(self, body: bytes, reader: Reader, will_reason: bool) -> Completion:
        sdk = load_sdk()
        pool = await Pool.current()
        client = self.endpoint.ready_client or await pool.client(self.endpoint, self.endpoint.make_client)
        response = None
        cut: ModelError | None = None

        def activity() -> Activity:
            if reader.framer.done:
                return Activity.ANSWERING
            if will_reason and not reader.size and (response is not None or not self._starts_at_once):
                return Activity.WORKING
            return reader.activity()

        deadline = Deadline(self.idle_timeout, activity, lambda: response and sdk.probe(response))
        try:
            async with pool.slots, deadline:
                response = await sdk.post(client, self._path, self.name, body, may_be_stale=self._has_connected)
                self._has_connected = True
                chunks = sdk.chunks(response)
                try:
                    size = 0
                    async for data in chunks:
                        reader.feed(data)
                        if reader.framer.done:
                            # Reading to the end frees the connection for reuse, but is not worth a long wait.
                            deadline.shorten(_LINGER_SECONDS)
                        elif reader.size != size:
                            size = reader.size
                            deadline.progress = deadline.now()
                        else:
                            deadline.heard = deadline.now()
                finally:
                    try:
                        await response.aclose()
                    finally:
                        await chunks.aclose()
        except ModelError:
            raise
        except TimeoutError:
            cut = deadline.error()
        except Exception as error:
            if complaint := sdk.complaint(error):
                reader.complaint = complaint
                raise complaint.error() from None
            cut = sdk.connection_error(error, answered=response is not None)
            if response is None and isinstance(cut, TransientModelError):
                cut.unreachable = self.origin
        if reader.fingerprint == "fp_ollama":
            self.ollama.enable()
        return reader.finish(cut)

    def _body(self, request: Request, refused: frozenset[str]) -> Body:
        if NAMED_TOOL in refused:
            request = require_named_tool(request)
        fields = {name: value for name, value in self._fields(request, refused).items() if value is not None}
        extra = dict(request.settings.extra_body or ())
        if (choice := request.settings.tool_choice) and (request.tools or extra.get("tools")):
            tool = named_tool(request)
            if tool or choice in ("auto", "none", "required"):
                fields["tool_choice"] = self._tool_choice(choice, tool)
        if self._history_field in extra or extra.get("n", 1) != 1:
            raise ConfigurationError(f"extra_body can't set {self._history_field!r}, or ask for several answers.")
        offered = [part for part in self._optional if part not in extra]
        body = Body(fields, [self._tool_bytes(schema) for schema in request.tools], offered)
        if extra:
            _add_extra(body, extra)
        self._add_history(body, request, refused)
        head, history = _settings_bytes(fields)[:-1], b",".join(body.history)
        tail = b',"tools":[%b]}' % b",".join(body.tools) if body.tools else b"}"
        body.data = b'%b,"%b":[%b]%b' % (head, self._history_field.encode(), history, tail)
        return body

    def _tool_bytes(self, schema: Schema) -> bytes:
        if (wire := schema.wire.get(self._path)) is None:
            wire = schema.wire[self._path] = serialise(self._tool(schema))
        return wire

    def _history(self, messages: Sequence[Message], refused: frozenset[str]) -> list[bytes]:
        key, alternate = self._wire_key(refused), ANY_ORDER in refused
        parts = []
        caller, last_role = None, "assistant"
        for message in messages:
            role = message.role
            if role == "assistant":
                caller = message
            cached = getattr(message, "_wire", None)
            if cached is not None and cached[0] == key:
                wire = cached[1]
            elif role == "tool" and MEDIA_IN_RESULTS in refused and has_attachments(message):
                # A message with media is never cached, so a history with none pays nothing for this.
                return self._history(list(move_media_out_of_results(messages)), refused)
            else:
                wire = self._serialised(message, caller, refused, key)
            if wire:
                if alternate and role == "user" and last_role != "assistant":
                    parts.append(_NO_ANSWER)
                parts.append(wire)
                last_role = role
        return parts

    def _wire_key(self, refused: frozenset[str]) -> str:
        """Tells apart the forms in which a message may have been serialised."""
        rewritten = refused & self._rewriting
        return f"{self.origin} {sorted(rewritten)}" if rewritten else self.origin

    def _serialised(self, message: Message, caller: Message | None, refused: frozenset[str], key: str) -> bytes:
        """The message's items, with commas between."""
        cached = getattr(message, "_wire", None)
        if cached is None or cached[0] != key:
            cached = (key, serialise(self._items(message, caller, refused))[1:-1])
            if not has_attachments(message):
                object.__setattr__(message, "_wire", cached)
        return cached[1]

    def _items(self, message: Message, caller: Message | None, refused: frozenset[str]) -> list[Json]:
        if isinstance(message, UserMessage):
            return self._user(message)
        if isinstance(message, ToolResult):
            call_id = message.call_id
            if isinstance(caller, AssistantMessage) and caller.origin == self.origin:
                call_id = next((call.server_id for call in caller.tool_calls if call.id == call_id), None) or call_id
            text = _result_text(message)
            return [self._result(call_id, self._content(text, message) if has_attachments(message) else text, message)]
        if not message.tool_calls and not message.text.strip():
            return []  # Interrupted before its first word. Servers refuse an empty message.
        ours = message.origin == self.origin
        echoing = ours and ECHO not in refused
        calls = [
            ToolCall(
                legal_name(call.name),
                call.arguments if _is_json_object(call.arguments) else "{}",
                id=(ours and call.server_id) or call.id,
                echo=call.echo if echoing else None,
            )
            for call in message.tool_calls
        ]
        return self._amended(self._assistant(message, calls, (message.echo or {}) if echoing else {}), refused)


def _add_extra(body: Body, extra: Json) -> None:
    tools = extra.pop("tools", None) or ()
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise ConfigurationError('"tools" in extra_body must be a list of the provider\'s own tools, each a dict.')
    body.tools += map(_settings_bytes, tools)
    if CACHE in body.offered and any(CACHE in tool for tool in tools):
        body.offered.remove(CACHE)  # The user places the marks, of which there may be only four.
    if extra.get(CACHE) is None:
        extra.pop(CACHE, None)
    for name, value in extra.items():
        ours = body.fields.get(name)
        body.fields[name] = {**ours, **value} if isinstance(ours, dict) and isinstance(value, dict) else value


def _settings_bytes(value: object) -> bytes:
    try:
        return serialise(value)
    except (ValueError, TypeError) as error:
        raise ConfigurationError(f"The model settings must be JSON data: {error}") from None


def _is_json_object(text: str) -> bool:
    try:
        return type(from_json(text.encode(), allow_inf_nan=False)) is dict
    except ValueError:
        return False


def _result_text(result: ToolResult) -> str:
    text = result.text if result.text.strip() or has_attachments(result) else "(no output)"
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text
