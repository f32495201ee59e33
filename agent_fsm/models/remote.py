"""What the two wire formats share: building a request, and one attempt at it under an idle deadline."""

import asyncio
import gc
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic_core import from_json

from agent_fsm.core.errors import AuthenticationError, ConfigurationError, ModelError, TransientModelError
from agent_fsm.core.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from agent_fsm.models.base import Completion, Request, Schema, Sink, named_tool, require_named_tool
from agent_fsm.models.data import Json, serialise
from agent_fsm.models.endpoint import Endpoint
from agent_fsm.models.media import has_media, hide_media, move_media_out_of_results
from agent_fsm.models.pool import Pool
from agent_fsm.models.reader import Reader

if TYPE_CHECKING:
    from openai import AsyncOpenAI

ECHO = "echo"
ANY_ORDER = "any_order"
STRICT = "strict"
NAMED_TOOL = "named_tool"
MEDIA_IN_RESULTS = "media_in_results"
FILES = "files"
IMAGES = "images"
_NOT_FIELDS = (ECHO, ANY_ORDER, STRICT, NAMED_TOOL, MEDIA_IN_RESULTS, FILES, IMAGES)
_NOT_REMEMBERED = {ECHO, FILES, IMAGES}  # The fault may lie in one conversation's data.
_TEXT_ONLY = r"multi.?modal|content.{0,20}must be a string"
# Files come before images, as a server that refuses files often lists images among what it takes.
OPTIONAL_IN_BOTH = {
    NAMED_TOOL: r"tool.?choice",
    FILES: rf"pdf|[`'\"]file[`'\"]|input_file|file.(data|input|content|type)|type\W+file|{_TEXT_ONLY}",
    IMAGES: rf"image|\bvision|{_TEXT_ONLY}",
}
_LINGER_SECONDS = 0.25
_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NO_ANSWER = serialise({"role": "assistant", "content": "(no answer)"})


class RemoteModel(ABC):
    """A model behind an HTTP endpoint."""

    _path: ClassVar[str]
    _history_field: ClassVar[str]
    _reader: ClassVar[type[Reader]]
    _optional: ClassVar[Mapping[str, str]]
    """The parts of a request that it can do without, in the order to try, and the words that refuse each."""
    _never_taken: ClassVar[frozenset[str]] = frozenset()

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: "AsyncOpenAI | None" = None,
        idle_timeout: float = 120,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigurationError(f"{type(self).__name__} needs the name by which its server knows the model.")
        if not isinstance(idle_timeout, int | float) or not idle_timeout > 0:
            raise ConfigurationError(f"idle_timeout must be a positive number of seconds, not {idle_timeout!r}.")
        self.name = name
        self.idle_timeout = idle_timeout
        self.endpoint = Endpoint(base_url, api_key, client)
        self.origin = self.endpoint.url + self._path
        self._refused = self._never_taken
        self._has_connected = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self.endpoint.url!r})"

    @abstractmethod
    def _fields(self, request: Request, refused: frozenset[str]) -> Json:
        """The request's top-level fields, but for its history and tools. A None is not sent."""

    @abstractmethod
    def _tool(self, schema: Schema) -> Json: ...

    @abstractmethod
    def _tool_choice(self, name: str) -> Json: ...

    @abstractmethod
    def _content(self, text: str, message: UserMessage | ToolResult) -> list[Json]:
        """The parts of a message that has images or files."""

    @abstractmethod
    def _assistant(self, message: AssistantMessage, calls: list[ToolCall], echo: Json) -> list[Json]: ...

    @abstractmethod
    def _result(self, call_id: str, content: str | list[Json]) -> Json: ...

    def _preamble(self, request: Request) -> list[bytes]:
        return []

    async def complete(self, request: Request, sink: Sink) -> Completion:
        refused = self._refused
        body, offered = self._body(request, refused)
        while True:
            reader = self._reader(request, sink, self.origin)
            try:
                completion = await self._attempt(body, reader)
            except ModelError as error:
                for part in self._refusals(error, reader, offered):
                    smaller = self._body(request, refused | {part})
                    if smaller[0] != body:
                        refused, (body, offered) = refused | {part}, smaller
                        break
                else:
                    reader.abandon(error)
                    error.args = (self._explain(error),)
                    raise error from None  # The library's own errors may hold the key.
            else:
                self._refused |= refused - _NOT_REMEMBERED  # Only success proves that a part was at fault.
                return completion

    def _refusals(self, error: ModelError, reader: Reader, offered: list[str]) -> Iterator[str]:
        """The optional parts that the server may be complaining of."""
        if reader.complaint and not reader.size and (type(error) is ModelError or error.status in (500, 501)):
            for part, wording in self._optional.items():
                if part in offered and re.search(wording, reader.complaint.words):
                    yield part

    def _explain(self, error: ModelError) -> str:
        message = f"{self.name} at {self.endpoint.url}: {self.endpoint.safe_line(str(error))}"
        if isinstance(error, AuthenticationError):
            return f"{message.rstrip('.')}. {self.endpoint.key_advice()}"
        return message

    async def _attempt(self, body: bytes, reader: Reader) -> Completion:
        sdk = _sdk()
        pool = await Pool.current()
        client = self.endpoint.ready_client or await pool.client(self.endpoint, self.endpoint.make_client)
        response = None
        cut: ModelError | None = None
        try:
            async with pool.slots, _IdleDeadline(self.idle_timeout) as deadline:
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
                finally:
                    try:
                        await response.aclose()
                    finally:
                        await chunks.aclose()
        except ModelError:
            raise
        except TimeoutError:
            cut = TransientModelError(f"The server sent nothing of the answer for {self.idle_timeout:g} s.")
        except Exception as error:
            if complaint := sdk.complaint(error):
                reader.complaint = complaint
                raise complaint.error() from None
            cut = sdk.connection_error(error, answered=response is not None)
        return reader.finish(cut)

    def _body(self, request: Request, refused: frozenset[str]) -> tuple[bytes, list[str]]:
        """The request's bytes, and the names of the parts that we chose to put in it."""
        if NAMED_TOOL in refused:
            request = require_named_tool(request)
        fields = {name: value for name, value in self._fields(request, refused).items() if value is not None}
        if request.settings.tool_choice and request.tools:
            tool = named_tool(request)
            fields["tool_choice"] = self._tool_choice(tool.name) if tool else request.settings.tool_choice
        extra = dict(request.settings.extra_body or ())
        offered = [*_NOT_FIELDS, *(name for name in fields if name not in extra)]
        if self._history_field in extra or extra.get("n", 1) != 1:
            raise ConfigurationError(f"extra_body can't set {self._history_field!r}, or ask for several answers.")
        tools = [self._tool_bytes(schema) for schema in request.tools]
        try:
            tools += map(serialise, extra.pop("tools", None) or ())
            for name, value in extra.items():
                ours = fields.get(name)
                fields[name] = {**ours, **value} if isinstance(ours, dict) and isinstance(value, dict) else value
            head = serialise(fields)
        except (ValueError, TypeError) as error:
            raise ConfigurationError(f"The model settings must be JSON data: {error}") from None
        messages = request.messages
        if IMAGES in refused or FILES in refused:
            messages = list(hide_media(messages, images=IMAGES in refused, files=FILES in refused))
        history = b",".join(self._preamble(request) + self._history(messages, refused))
        tail = b',"tools":[%b]}' % b",".join(tools) if tools else b"}"
        return b'%b,"%b":[%b]%b' % (head[:-1], self._history_field.encode(), history, tail), offered

    def _tool_bytes(self, schema: Schema) -> bytes:
        if (wire := schema.wire.get(self._path)) is None:
            wire = schema.wire[self._path] = serialise(self._tool(schema))
        return wire

    def _history(self, messages: Sequence[Message], refused: frozenset[str]) -> list[bytes]:
        echoing, alternate = ECHO not in refused, ANY_ORDER in refused
        key = self.origin if echoing else f"{self.origin} without echo"
        parts = []
        caller, last_role = None, "assistant"
        for message in messages:
            role = message.role
            if role == "assistant":
                caller = message
            cached = getattr(message, "_wire", None)
            if cached is None or cached[0] != key:
                # A message with media is never cached, so a history with none pays nothing for this.
                if role == "tool" and MEDIA_IN_RESULTS in refused and has_media(message):
                    return self._history(list(move_media_out_of_results(messages)), refused)
                cached = (key, serialise(self._items(message, caller, echoing))[1:-1])
                if not has_media(message):
                    object.__setattr__(message, "_wire", cached)
            if cached[1]:
                if alternate and role == "user" and last_role != "assistant":
                    parts.append(_NO_ANSWER)
                parts.append(cached[1])
                last_role = role
        return parts

    def _items(self, message: Message, caller: Message | None, echoing: bool) -> list[Json]:
        if isinstance(message, UserMessage):
            content = self._content(message.text, message) if has_media(message) else message.text
            return [{"role": "user", "content": content}]
        if isinstance(message, ToolResult):
            call_id = message.call_id
            if isinstance(caller, AssistantMessage) and caller.origin == self.origin:
                call_id = next((call.server_id for call in caller.tool_calls if call.id == call_id), None) or call_id
            text = _result_text(message)
            return [self._result(call_id, self._content(text, message) if has_media(message) else text)]
        if not message.tool_calls and not message.text.strip():
            return []  # Interrupted before its first word. Servers refuse an empty message.
        ours = message.origin == self.origin
        calls = [
            ToolCall(
                legal_name(call.name),
                call.arguments if _is_json_object(call.arguments) else "{}",
                id=(ours and call.server_id) or call.id,
                echo=call.echo if ours and echoing else None,
            )
            for call in message.tool_calls
        ]
        return self._assistant(message, calls, (message.echo or {}) if ours and echoing else {})


@cache
def _sdk() -> Any:
    """Import the SDK with the collector paused: it would otherwise search its 100,000 new objects again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        from agent_fsm.models import sdk
    finally:
        if enabled:
            gc.enable()
            gc.collect(1)
    return sdk


class _IdleDeadline:
    """Raises TimeoutError once `progress` is too old. Its one timer is looked at only when it fires."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)
        self.now = self._loop.time

    async def __aenter__(self) -> "_IdleDeadline":
        await self._timeout.__aenter__()
        self._start()
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*error)

    def shorten(self, seconds: float) -> None:
        if seconds < self._seconds:
            self._seconds = seconds
            self._timer.cancel()
            self._start()

    def _start(self) -> None:
        self.progress = self.now()
        self._timer = self._loop.call_later(self._seconds, self._check, self.progress)

    def _check(self, progress: float, last_chance: bool = False) -> None:
        if self.progress != progress:
            self._timer = self._loop.call_at(self.progress + self._seconds, self._check, self.progress)
        elif last_chance:
            self._timeout.reschedule(0)
        else:  # If something blocked the loop, what arrived meanwhile has yet to be read.
            self._timer = self._loop.call_later(0.01, self._check, progress, True)


def legal_name(name: str) -> str:
    """A name that every server accepts, though a model may have made up one that they don't."""
    return _ILLEGAL_IN_NAME.sub("_", name)[:64] or "_"


def _is_json_object(text: str) -> bool:
    try:
        return type(from_json(text.encode(), allow_inf_nan=False)) is dict
    except ValueError:
        return False


def _result_text(result: ToolResult) -> str:
    text = result.text if result.text.strip() or has_media(result) else "(no output)"
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text
