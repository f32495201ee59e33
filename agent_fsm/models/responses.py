"""OpenAI's Responses API, with nothing stored on the server."""

from collections import Counter
from dataclasses import replace
from typing import ClassVar

from agent_fsm.core.errors import TransientModelError
from agent_fsm.core.messages import AssistantMessage, ToolCall, ToolResult, UserMessage
from agent_fsm.models.base import Request, Schema, Sink, legal_name
from agent_fsm.models.citations import read_annotation
from agent_fsm.models.data import Json, Quotes, as_object, as_objects, as_text, storable
from agent_fsm.models.deadline import Activity
from agent_fsm.models.media import file_fields
from agent_fsm.models.reader import Channel, Reader, arguments_text, check_call_count, tool_call
from agent_fsm.models.remote import (
    ECHO,
    MEDIA_IN_RESULTS,
    NAMED_TOOL,
    NAMED_TOOL_REFUSED,
    STRICT,
    RemoteModel,
)

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_FORMAT_REFUSED = r"text\.format|response.?format|json.schema"
_SUMMARY = "reasoning summary"
# The items of tools that the provider runs. Those that wait for the client's output would be refused without it.
_PROVIDER_ITEMS: tuple[str, ...] = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
)
_PROVIDER_ITEMS += ("mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output")


class _Paragraphs:
    """The items of one channel. Each arrives as deltas, whole at its end, or both."""

    def __init__(self, reader: Reader, channel: Channel) -> None:
        self._reader = reader
        self._channel = channel
        self._any = False
        self.current: list[str] = []

    def add(self, delta: object) -> None:
        if delta and type(delta) is str:
            if self._any and not self.current:
                self._reader.say(self._channel.fresh, "\n\n")
            self._any = True
            self.current.append(delta)
            self._reader.say(self._channel.fresh, delta)

    def close(self, whole: str = "") -> str:
        if whole.startswith(streamed := "".join(self.current)):
            self.add(whole[len(streamed) :])
        text = "".join(self.current)
        self.current.clear()
        return text


class ResponsesReader(Reader):
    def __init__(self, request: Request, sink: Sink, origin: str) -> None:
        super().__init__(request, sink, origin)
        self._said = _Paragraphs(self, self.text)
        self._thought = _Paragraphs(self, self.reasoning)
        self._thought_streamed = False
        self._items: list[Json] = []
        self._calls: list[ToolCall] = []
        self._open_calls: dict[str, tuple[Json, list[str]]] = {}
        self._seen: Counter[str] = Counter()
        self._last_opened = ""
        self._announced: list[Json] = []
        """The annotations of the message that is under way."""
        self._annotations: dict[int, list[tuple[Json, str, int]]] = {}
        """By item: each annotation, the text of its part, and where that begins in the item."""

    def read_event(self, event: Json) -> None:
        kind = as_text(event.get("type"))
        if kind == "response.output_text.delta":
            self._said.add(event.get("delta"))
        elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            self._thought_streamed = True
            self._thought.add(event.get("delta"))
        elif kind in ("response.reasoning_text.done", "response.reasoning_summary_text.done"):
            self._thought_streamed = True
            self._thought.close(as_text(event.get("text")))
        elif kind == "response.refusal.delta":
            self.say(self.refusal, event.get("delta"))
        elif kind == "response.output_text.annotation.added":
            self._announced.append(self.keep(as_object(event.get("annotation"))))
        elif kind == "response.output_item.added":
            item = self.keep(as_object(event.get("item")))
            self._last_opened = as_text(item.get("type"))
            if self._last_opened == "function_call":
                self._open_calls[_place(event)] = (item, [])
        elif kind == "response.function_call_arguments.delta" and _place(event) in self._open_calls:
            self.say(self._open_calls[_place(event)][1], event.get("delta"))
        elif kind == "response.output_item.done":
            self._read_item(as_object(event.get("item")), *self._open_calls.pop(_place(event), ({}, [])))
        elif kind in _ENDINGS:
            self._read_response(as_object(event.get("response")), kind.removeprefix("response."))
        elif not self.framer.streamed and "output" in event:
            self._read_response(event, "completed")
        elif not kind.startswith("response.") or event.get("error"):
            self.check_for_error(event)
        elif kind not in ("response.created", "response.in_progress", "response.queued"):
            self.size += 1

    def activity(self) -> Activity:
        if self._said.current or self._open_calls:
            return Activity.ANSWERING
        if self._thought.current or self._last_opened in ("reasoning", *_PROVIDER_ITEMS):
            return Activity.WORKING
        return Activity.UNKNOWN

    def _read_item(self, item: Json, opening: Json, deltas: list[str]) -> None:
        kind = as_text(item.get("type"))
        self._seen[kind] += 1
        self.size += len(kind) + 64
        if kind == "function_call":
            name, call_id = (as_text(item.get(key)) or as_text(opening.get(key)) for key in ("name", "call_id"))
            arguments = arguments_text(item.get("arguments")) or "".join(deltas)
            self._calls.append(tool_call(name, arguments, call_id.strip()))
            check_call_count(len(self._calls))
            self.size += len(name) + len(call_id) + (0 if deltas else len(arguments))
            self._items.append(self.keep({"type": kind, "id": as_text(item.get("id"))}))
        elif kind == "message":
            parts = as_objects(item.get("content"))
            for part in [] if self.refusal else parts:
                self.say(self.refusal, part.get("refusal"))
            if text := self._said.close("".join(as_text(part.get("text")) for part in parts)):
                kept = self.keep({key: as_text(item.get(key)) for key in ("type", "id", "phase")})
                self._add_message(kept | {"text": text}, parts)
        elif kind in _PROVIDER_ITEMS:
            self._items.append(self.keep({key: value for key, value in item.items() if value is not None}))
        elif kind == "reasoning":
            self._thought.close()
            for part in [] if self._thought_streamed else as_objects(item.get("content") or item.get("summary")):
                self._thought.close(as_text(part.get("text")))
            self._thought_streamed = False
            # With neither, the item only names something that the server did not store.
            if item.get("encrypted_content") or item.get("content"):
                self._items.append(self.keep({key: value for key, value in item.items() if key != "status"}))

    def _add_message(self, item: Json, parts: list[Json]) -> None:
        notes, offset = [], 0
        for part in parts:
            text = as_text(part.get("text"))
            notes += [(self.keep(note), text, offset) for note in as_objects(part.get("annotations"))]
            offset += len(text)
        self._annotations[len(self._items)] = notes or [(note, item["text"], 0) for note in self._announced]
        self._announced = []
        self._items.append(item)

    def _count_searches(self) -> None:
        """OpenAI's usage has no count of them. Opening or reading a page is free."""
        actions = [as_object(item.get("action")) for item in self._items if item["type"] == "web_search_call"]
        if actions and self.usage.web_searches is None:
            searches = sum(action.get("type", "search") == "search" for action in actions)
            self.usage = replace(self.usage, web_searches=searches)

    def _read_response(self, response: Json, ending: str) -> None:
        self.identify(response)
        self.count(response.get("usage"), "input", "output")
        seen = self._seen.copy()
        for item in as_objects(response.get("output")):  # Those that had no event of their own.
            kind = as_text(item.get("type"))
            seen[kind] -= 1
            if seen[kind] < 0:
                self._read_item(item, {}, [])
                if kind == "function_call":
                    self._open_calls.clear()
        self._count_searches()
        if response.get("error"):
            raise self.fail(response["error"])
        self.end(as_text(as_object(response.get("incomplete_details")).get("reason")))
        self.end(ending)
        status = as_text(response.get("status"))
        self.end("incomplete" if status in ("queued", "in_progress") else status)
        self.framer.done = True

    def assemble(self, text: str, reasoning: str) -> tuple[list[ToolCall], Json]:
        if not self.ended:  # A gateway may add [DONE] to a stream that its provider cut.
            raise TransientModelError("The stream ended before the answer did.")
        for opening, deltas in self._open_calls.values():
            self._read_item(opening | {"arguments": "".join(deltas) or opening.get("arguments")}, {}, deltas)
        if rest := self._said.close():
            self._add_message({"type": "message", "text": rest}, [])
        while self._items and self._items[-1]["type"] == "reasoning":  # The server wants an item after each.
            self._items.pop()
        quotes = {"message": Quotes(text), "reasoning": Quotes(reasoning)}
        items = [quotes[item["type"]].pack(item) if item["type"] in quotes else item for item in storable(self._items)]
        for number, notes in self._annotations.items():
            place = as_object(items[number]["text"]).get("$span")
            for note, part, offset in notes:
                self.citations.append(
                    read_annotation(note, part, place[0] + offset) if place else read_annotation(note, "")
                )
        if any(item["type"] == "message" and isinstance(item["text"], str) for item in items):
            return self._calls, {}  # A copy of the text would outlive a hook's edit of it.
        return self._calls, {"items": items, "length": len(text)}


def _place(event: Json) -> str:
    index = event.get("output_index")
    return str(index) if type(index) is int else ""


class OpenAIResponses(RemoteModel):
    """A model on a server that speaks the Responses API. It takes the same arguments as OpenAIChat."""

    _path = "/responses"
    _history_field = "input"
    _reader = ResponsesReader
    _optional: ClassVar = {
        "include": r"\binclude\b|encrypted.content.{0,20}not supported",
        STRICT: rf"\bstrict|{_FORMAT_REFUSED}",
        "text": _FORMAT_REFUSED,
        ECHO: r"encrypted.content|required (following|'reasoning') item|\bphase\b|not persisted",
        MEDIA_IN_RESULTS: r"invalid_union|function_call_output|\.output\b|(tool|function).(call.)?(output|result)",
        NAMED_TOOL: NAMED_TOOL_REFUSED,
        _SUMMARY: r"\breasoning\b|summar",
    }

    def _fields(self, request: Request, refused: frozenset[str]) -> Json:
        settings = request.settings
        # A summary shows the user, and the deadline, that a long spell of reasoning is getting on.
        reasoning = {} if _SUMMARY in refused or settings.reasoning_effort == "none" else {"summary": "auto"}
        if settings.reasoning_effort:
            reasoning["effort"] = settings.reasoning_effort
        fields: Json = {
            "model": self.name,
            "stream": True,
            "store": False,
            "include": None if "include" in refused else ["reasoning.encrypted_content"],
            "instructions": request.instructions or None,
            "temperature": settings.temperature,
            "max_output_tokens": settings.max_output_tokens,
            "reasoning": reasoning or None,
        }
        # The API takes no other kind of schema at the top.
        if request.output and request.output.json_schema.get("type") == "object" and "text" not in refused:
            name, schema = legal_name(request.output.name), dict(request.output.json_schema)
            strict = request.output.strict and STRICT not in refused
            fields["text"] = {"format": {"type": "json_schema", "name": name, "schema": schema, "strict": strict}}
        return fields

    def _tool(self, schema: Schema) -> Json:
        # Left unsaid, strict is on, and makes every optional parameter required.
        described = {"name": schema.name, "description": schema.description, "parameters": dict(schema.json_schema)}
        return {"type": "function", **described, "strict": False}

    def _tool_choice(self, choice: str, tool: Schema | None) -> Json | str:
        return {"type": "function", "name": tool.name} if tool else choice

    def _content(self, text: str, message: UserMessage | ToolResult) -> list[Json]:
        parts: list[Json] = [{"type": "input_text", "text": text}] if text.strip() else []
        parts += [{"type": "input_image", "image_url": url, "detail": "auto"} for url in message.images]
        return parts + [{"type": "input_file", **file_fields(file)} for file in message.files]

    def _assistant(self, message: AssistantMessage, calls: list[ToolCall], echo: Json) -> list[Json]:
        waiting = [
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
            for call in calls
        ]
        if not _describes(echo, message):  # From another server, or edited since.
            return ([{"role": "assistant", "content": message.text}] if message.text.strip() else []) + waiting
        items: list[Json] = []
        reasoned = False
        for kept in echo["items"]:
            # An item's id ties it to the reasoning before it, and is refused without that.
            tie = {"id": kept["id"]} if reasoned and kept.get("id") else {}
            if kept["type"] == "reasoning":
                reasoned = True
                items.append(Quotes(message.reasoning).unpack(kept))
            elif kept["type"] == "message":
                text = Quotes(message.text).unpack(kept["text"])
                item: Json = {"type": "message", "role": "assistant", "content": text}
                if tie:
                    part = {"type": "output_text", "text": text, "annotations": []}
                    item |= tie | {"status": "completed", "content": [part]}
                items.append(item | ({"phase": kept["phase"]} if kept.get("phase") else {}))
            elif kept["type"] == "function_call":
                items.append(waiting.pop(0) | tie)
            else:
                items.append(kept)
        return items

    def _result(self, call_id: str, content: str | list[Json], result: ToolResult) -> Json:
        return {"type": "function_call_output", "call_id": call_id, "output": content}


def _describes(echo: Json, message: AssistantMessage) -> bool:
    """Whether replaying the echo's items would give exactly the message's text and calls."""
    if echo.get("length") != len(message.text):
        return False
    texts = [Quotes(message.text).unpack(item["text"]) for item in echo["items"] if item["type"] == "message"]
    calls = sum(item["type"] == "function_call" for item in echo["items"])
    return "\n\n".join(texts) == message.text and calls == len(message.tool_calls)
