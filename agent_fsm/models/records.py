"""Requests as the journal keeps them, and as they are rebuilt from it.

Theory of operation: a request is taken apart into texts: each paragraph of its instructions, each
tool, its settings, and each message that the history does not have. A text is stored by the first
call that uses it, and known by its number from then on. A call's event says only what differs from
the call before, so in a plain chat every event but the first says nothing.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter
from pydantic_core import from_json, to_json, to_jsonable_python

from agent_fsm.core import events as ev
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError, StoreError
from agent_fsm.core.messages import Message
from agent_fsm.core.requests import WHOLE_HISTORY, RequestLog
from agent_fsm.core.values import Numbers, RequestRecord, Shown
from agent_fsm.models.base import ModelSettings, Request, Schema, given_settings
from agent_fsm.models.changes import Change, changes

_PARAGRAPH = "\n\n"
_SECRET = re.compile(r"(?i)((?<!cache_)key|token|secret|password|authorization|headers|connection_string)$")
_NOT_STORED = "[not stored]"

# Writing.


def record_of(
    conversation: Conversation, model: str, request: Request, places: Iterable[int] = ()
) -> RequestRecord | None:
    """How a request differs from the last, if it does. `places` are the history's indexes that may be in it."""
    last = conversation.requests or RequestLog()
    new: dict[str, int] = {}

    def number(text: str) -> int:
        known = last.numbers.get(hash(text))
        return new.setdefault(text, last.count + len(new)) if known is None else known

    instructions = _ranges(map(number, _paragraphs(request.instructions)))
    if last.numbered_tools and last.numbered_tools[0] is request.tools:
        tools = last.numbered_tools[1]
    else:
        tools = _ranges([number(tool.as_json) for tool in request.tools])
        last.numbered_tools = None if new else (request.tools, tools)
    options = number(_options(model, request))
    history, messages = conversation.transcript.messages, WHOLE_HISTORY
    if request.messages is not history:
        parts = _parts(request.messages, history, places)
        messages = tuple(part if isinstance(part, tuple) else number(_as_json(part)) for part in parts)
    if (instructions, tools, options, messages) == (last.instructions, last.tools, last.options, last.messages):
        return None
    pairs = enumerate(zip(messages, last.messages, strict=False))
    kept = next((index for index, (one, other) in pairs if one != other), min(len(messages), len(last.messages)))
    is_same_view = messages == last.messages
    return RequestRecord(
        tuple(new) or None,
        None if instructions == last.instructions else instructions,
        None if tools == last.tools else tools,
        None if options == last.options else options,
        None if is_same_view else messages[kept:],
        None if is_same_view else kept or None,
    )


def _ranges(numbers: Iterable[int]) -> Numbers:
    ranges: list[tuple[int, int]] = []
    for number in numbers:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == number else number
        ranges.append((start, number + 1))
    return tuple(ranges)


@lru_cache(maxsize=32)
def _paragraphs(instructions: str) -> list[str]:
    """It is cached so that conversations in memory share one copy."""
    return instructions.split(_PARAGRAPH) if instructions else []


def _options(model: str, request: Request) -> str:
    settings = given_settings(stored_settings(request.settings))
    output = request.output and request.output.as_json
    return to_json({"model": model, "settings": settings, "output": output}, fallback=str).decode()


def stored_settings(settings: ModelSettings) -> ModelSettings:
    """Some servers take credentials in the body, such as those of a search index or an MCP server."""
    return replace(settings, extra_body=_without_secrets(settings.extra_body)) if settings.extra_body else settings


def _without_secrets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _NOT_STORED if _SECRET.search(str(key)) else _without_secrets(each) for key, each in value.items()}
    return [_without_secrets(each) for each in value] if isinstance(value, list | tuple) else value


def _parts(
    messages: Sequence[Message], history: Sequence[Message], places: Iterable[int]
) -> list[tuple[int, int | None] | Message]:
    """The messages as slices of the history, with those that it lacks between them."""
    indexes = {id(history[index]): index for index in places}
    parts: list[tuple[int, int | None] | Message] = []
    index = min(indexes.values(), default=len(history)) - 1
    for message in messages:
        # A hook may give back a copy, which is most likely of the message that comes next.
        index = indexes.get(id(message), index + 1)
        if index >= len(history) or not (history[index] is message or history[index] == message):
            parts.append(message)
            continue
        start, end = index, None if index + 1 == len(history) else index + 1
        if parts and isinstance(before := parts[-1], tuple) and before[1] == index:
            start = before[0]
            parts.pop()
        parts.append((start, end))
    return parts


def _as_json(message: Message) -> str:
    if message.role != "assistant" and message.files:
        message = replace(message, files=tuple(replace(file, data=None) for file in message.files))
    return to_json(message, fallback=str).decode()


# Reading.


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One call to a model, as the journal has it."""

    event: ev.ModelResponded | ev.ModelFailed | ev.HistorySummarised | ev.SummaryFailed
    """What came of it."""
    _stored: _Stored | None = field(repr=False)
    _before: _Stored | None = field(repr=False)

    @property
    def seq(self) -> int:
        return self.event.seq

    @property
    def model(self) -> str:
        return self._stored.model if self._stored else getattr(self.event, "model", "")

    @cached_property
    def request(self) -> Request | None:
        """What the model was given. It is None if the call was stored in format 1, which did not say."""
        return self._stored.request(self._stored.log.messages) if self._stored else None

    @property
    def prompt(self) -> Request | None:
        """The same without its messages, which costs nothing however many there are."""
        return self._stored.request(()) if self._stored else None

    @property
    def message_count(self) -> int | None:
        if self._stored is None:
            return None
        parts, length = self._stored.log.messages, self._stored.length
        return sum((part[1] or length) - part[0] if isinstance(part, tuple) else 1 for part in parts)

    @cached_property
    def changes(self) -> tuple[Change, ...]:
        """How that differs from the call before, not counting calls for summaries."""
        if not (self.request and self._before):
            return ()
        switch = [Change.of("model", self._before.model, self.model)] if self._before.model != self.model else []
        return (*switch, *changes(self._before.request(self._before.log.messages), self.request))

    def as_dict(self) -> dict[str, Any]:
        """All of it, in JSON's types. Attachments are named by their hash."""
        request = self.request
        parts = request and {
            "instructions": request.instructions,
            "tools": [from_json(tool.as_json) for tool in request.tools],
            "output": request.output and from_json(request.output.as_json),
            "settings": given_settings(request.settings),
            "messages": [from_json(_as_json(message)) for message in request.messages],
        }
        return {"seq": self.seq, "model": self.model, "request": parts, "changes": to_jsonable_python(self.changes)}


def model_calls(events: Iterable[ev.Event], source: str = "The journal") -> Iterator[ModelCall]:
    """Every model call in a journal. A request is put together only when it is read."""
    conversation, log, texts = Conversation(), RequestLog(), _Texts(source)
    before: _Stored | None = None
    for event in events:
        if isinstance(event, ev.ModelResponded | ev.ModelFailed | ev.HistorySummarised | ev.SummaryFailed):
            if event.request:
                texts.all += event.request.texts or ()
                log.apply(event.request)
            history = conversation.transcript.messages
            stored = None if log.options is None else _Stored(texts, replace(log), history, len(history))
            is_step = isinstance(event, ev.ModelResponded | ev.ModelFailed)
            yield ModelCall(event, stored, before if is_step else None)
            before = stored if is_step else before
        conversation.apply_stored([event], source)


def call_at(calls: Sequence[ModelCall], id: str, at: int | None) -> ModelCall:
    """A conversation's call at an event, or else its last."""
    if not calls:
        raise InputError(f"Conversation {id!r} has made no model call.")
    nearest = sorted(calls, key=lambda call: -call.seq if at is None else abs(call.seq - at))
    if at not in (None, nearest[0].seq):
        others = ", ".join(map(str, sorted(call.seq for call in nearest[:5])))
        raise InputError(f"Event {at} of {id!r} is not a model call. The nearest are at: {others}.")
    return nearest[0]


@dataclass(slots=True)
class _Texts:
    source: str
    all: list[str] = field(default_factory=list)
    _schemas: dict[str, Schema] = field(default_factory=dict)

    def among(self, numbers: Numbers) -> list[str]:
        return [self.all[number] for start, stop in numbers for number in range(start, stop)]

    def schema(self, text: str) -> Schema:
        if text not in self._schemas:
            self._schemas[text] = Schema(**from_json(text))
        return self._schemas[text]


@dataclass(frozen=True, slots=True)
class _Stored:
    """All that one request is made from. A history only grows until a rewind, which makes another."""

    texts: _Texts
    log: RequestLog
    history: Sequence[Message]
    length: int

    @property
    def model(self) -> str:
        return str(self._options()["model"])

    def request(self, parts: Iterable[Shown]) -> Request:
        texts, options = self.texts, self._options()
        try:
            return Request(
                _PARAGRAPH.join(texts.among(self.log.instructions)),
                tuple(message for part in parts for message in self._messages(part)),
                tuple(map(texts.schema, texts.among(self.log.tools))),
                texts.schema(options["output"]) if options.get("output") else None,
                ModelSettings(**options["settings"]),
            )
        except (LookupError, TypeError, ValueError) as error:
            raise self._damage(error) from error

    def _options(self) -> dict[str, Any]:
        try:
            return {"model": "", **from_json(self.texts.all[self.log.options or 0])}
        except (LookupError, TypeError, ValueError) as error:
            raise self._damage(error) from error

    def _damage(self, error: Exception) -> StoreError:
        return StoreError(f"{self.texts.source} is damaged: a request can't be rebuilt ({type(error).__name__}).")

    def _messages(self, part: Shown) -> Sequence[Message]:
        if isinstance(part, tuple):
            return self.history[part[0] : part[1] or self.length]
        message = _message_reader().validate_json(self.texts.all[part])
        if message.role != "assistant" and message.files:
            message = replace(message, files=tuple(map(self._readable, message.files)))
        return [message]

    def _readable(self, file: Attachment) -> Attachment:
        """The history's own copy of an attachment, which knows where its bytes are."""
        kept = (each for message in self.history if message.role != "assistant" for each in message.files)
        return next((each for each in kept if each == file), file)


@cache
def _message_reader() -> TypeAdapter[Message]:
    return TypeAdapter(Annotated[Message, Field(discriminator="role")])
