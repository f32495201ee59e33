"""The Chat Completions API, as OpenAI and the many compatible servers speak it."""

from typing import Any, ClassVar

from pydantic_core import from_json

from agent_fsm.core.messages import AssistantMessage, ToolCall, ToolResult, UserMessage
from agent_fsm.models.base import Request, Schema, Sink, legal_name
from agent_fsm.models.caching import MARK, breakpoints
from agent_fsm.models.calls import Calls
from agent_fsm.models.citations import read_annotation
from agent_fsm.models.data import Json, Quotes, as_object, as_objects, as_text, serialise, storable
from agent_fsm.models.deadline import Activity
from agent_fsm.models.faults import reported
from agent_fsm.models.media import file_fields
from agent_fsm.models.reader import Reader
from agent_fsm.models.remote import (
    ANY_ORDER,
    CACHE,
    ECHO,
    MEDIA_IN_RESULTS,
    NAMED_TOOL,
    NAMED_TOOL_REFUSED,
    STRICT,
    Body,
    RemoteModel,
)

_NOTHING: Json = {}
_DETAIL_TEXTS = ("text", "summary")
_FORMAT_REFUSED = r"response.?format|json.schema|structured output"
_MISSING = r"(missing|required|must be passed)"
_PLAIN_REASONING = "reasoning field"
# Some servers need a field of their own on each earlier step, even one that another provider took.
_NO_REASONING_CONTENT = "no reasoning_content"
_NO_SIGNATURE = "no signature"
_STAND_IN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatReader(Reader):
    def __init__(self, request: Request, sink: Sink, origin: str) -> None:
        super().__init__(request, sink, origin)
        self._calls = Calls(request.tools)
        self._echo: Json = {}
        self._details: list[tuple[Json, dict[str, list[str]]]] = []
        self._annotations: list[Json] = []
        self._begun = False

    def read_event(self, event: Json) -> None:
        if not self._begun:
            self.identify(event)
        if usage := event.get("usage") or ("x_groq" in event and as_object(event["x_groq"]).get("usage")):
            self.count(usage, "prompt", "completion")
        choices = event.get("choices")
        if type(choices) is not list:
            if event.get("error") or not usage:
                self.check_for_error(event)
            return
        for choice in choices:
            if type(choice) is not dict:
                continue
            delta = choice.get("delta")
            only = delta if type(delta) is dict and len(delta) == 1 else _NOTHING
            if type(text := only.get("content")) is str and text:
                self.text.fresh.append(text)  # Nearly every event is this one, or the next.
                self.size += len(text)
                self._begun, self.ended = True, False
            elif size := self._calls.extend(only.get("tool_calls")):
                self.size += size
                self._begun, self.ended = True, False
            elif delta:
                self._read_delta(as_object(delta), whole=False)
            elif not self._begun and (message := as_object(choice.get("message"))):
                self._read_delta(message, whole=True)
                self.ended = not self.framer.streamed
            if (reason := choice.get("finish_reason")) and as_text(reason).strip() not in ("", "null"):
                self.fingerprint = event.get("system_fingerprint")
                self.end(reason)
                self.end(as_text(choice.get("native_finish_reason")))
            if "usage" in choice:
                self.count(choice["usage"], "prompt", "completion")
            if "error" in choice and reported(choice["error"]):
                raise self.fail(choice["error"])
        if "error" in event and reported(event["error"]):
            raise self.fail(event["error"])

    def activity(self) -> Activity:
        if self.ended or self._calls.has_begun or any(map(str.strip, self.text.passed)):
            return Activity.ANSWERING
        is_thinking = self._think is not None and self._think.place == "inside"
        return Activity.WORKING if self.reasoning.passed or self._details or is_thinking else Activity.UNKNOWN

    def _read_delta(self, delta: Json, *, whole: bool) -> None:
        size = self.size
        details = delta.get("reasoning_details")
        thought = "".join(map(self._read_detail, as_objects(details))) if details else ""
        if type(echoed := delta.get("reasoning_content")) is str:
            self._echo["reasoning_content"] = True  # The text is the message's reasoning.
        elif as_text(delta.get("reasoning")):
            self._echo["reasoning"] = True
        # A server may send the same reasoning under several names.
        self.say(self.reasoning.fresh, as_text(echoed) or as_text(delta.get("reasoning")) or thought)
        content = delta.get("content")
        if type(content) is str:
            self.say(self.text.fresh, content)
        elif content:
            self._read_parts(content)
        self.say(self.refusal, delta.get("refusal"))
        if fragments := delta.get("tool_calls"):
            self.size += self._calls.add(as_objects(fragments), whole=whole)
        elif function := delta.get("function_call"):
            self.size += self._calls.add([{"function": function}], whole=whole)
        if extra := delta.get("extra_content"):
            self._echo.update(self.keep({"extra_content": extra}))
        if self.size != size:
            self._begun, self.ended = True, False  # A finish reason that more of the answer follows was no ending.
        elif self._begun:
            self.size += 1
        if annotations := delta.get("annotations"):  # They may follow the finish reason.
            self._annotations += map(self.keep, as_objects(annotations))

    def _read_parts(self, content: object) -> None:
        for part in content if isinstance(content, list) else [content]:
            part = {"text": part} if isinstance(part, str) else as_object(part)
            if part.get("type") in ("thinking", "reasoning"):
                thought = part.get("thinking") or part.get("reasoning") or part.get("text")
                pieces = (as_text(piece.get("text")) for piece in as_objects(thought))
                self.say(self.reasoning.fresh, as_text(thought) or "".join(pieces))
            else:
                self.say(self.text.fresh, part.get("text"))
                self.say(self.refusal, part.get("refusal"))

    def _read_detail(self, fragment: Json) -> str:
        """Merge a fragment of `reasoning_details` into the block that it continues, and return its text."""
        fields = {key: value for key, value in fragment.items() if key not in _DETAIL_TEXTS}
        for block, texts in reversed(self._details[-8:]):  # noqa: B007
            if all(fields.get(key) in (None, "", block.get(key)) for key in ("type", "index")):
                # A block has one id, signature and payload, so a second one starts the next block.
                rivals = (key for key in ("id", "signature", "data") if block.get(key) and fields.get(key))
                if all(block[key] == fields[key] for key in rivals):
                    break
        else:
            self._details.append((block := {}, texts := {}))
        for key, value in fields.items():
            if key not in block or (value and not block[key]):
                block.update(self.keep({key: value}))
        for key in _DETAIL_TEXTS:
            if type(fragment.get(key)) is str:
                self.say(texts.setdefault(key, []), fragment[key])
        self.size += 1
        return as_text(fragment.get("text")) or as_text(fragment.get("summary"))

    def assemble(self, text: str, reasoning: str) -> tuple[list[ToolCall], Json]:
        if self._details:
            self._echo["reasoning_details"] = [
                block | {key: "".join(pieces) for key, pieces in texts.items()} for block, texts in self._details
            ]
        calls = self._calls.finish()
        if self._details or not calls:  # Plain reasoning is of use only to carry a tool loop on.
            self._echo.pop("reasoning", None)
        if self._annotations:
            self.citations += [read_annotation(note, text) for note in self._annotations]
        return calls, self._echo and Quotes(reasoning).pack(storable(self._echo))


class OpenAIChat(RemoteModel):
    """A model on any server that speaks Chat Completions.

    With no `base_url` it follows OPENAI_BASE_URL and OPENAI_API_KEY. With one, it sends only the `api_key` that
    it is given. A ready `client` replaces both. `idle_timeout` is the longest wait, in seconds, for the next event.
    """

    _path = "/chat/completions"
    _history_field = "messages"
    _reader = ChatReader
    _optional: ClassVar = {
        "stream_options": r"stream_?options|include_usage",
        STRICT: rf"\bstrict|{_FORMAT_REFUSED}",
        "response_format": _FORMAT_REFUSED,
        "max_tokens": r"max_completion_tokens",
        "max_completion_tokens": r"max_completion_tokens",
        CACHE: r"cache_control",
        _NO_REASONING_CONTENT: rf"reasoning_content.{{0,60}}{_MISSING}|missing.{{0,20}}reasoning_content",
        _NO_SIGNATURE: rf"thought.?signature.{{0,30}}{_MISSING}|missing.{{0,20}}thought.?signature",
        _PLAIN_REASONING: r"\breasoning\b",
        ECHO: r"reasoning_content|reasoning_details|extra_content|signature",
        ANY_ORDER: r"must alternate|after role|successive user",
        NAMED_TOOL: NAMED_TOOL_REFUSED,
    }
    _never_taken = frozenset({MEDIA_IN_RESULTS})
    _rewriting = frozenset({ECHO, _PLAIN_REASONING, _NO_REASONING_CONTENT, _NO_SIGNATURE})
    _starts_at_once = False

    def _fields(self, request: Request, refused: frozenset[str]) -> Json:
        settings = request.settings
        # The output limit is never dropped. When one spelling is refused, it goes under the other.
        modern = self.endpoint.is_openai or self.endpoint.host.endswith(".azure.com") or "max_tokens" in refused
        limit = "max_completion_tokens" if modern and "max_completion_tokens" not in refused else "max_tokens"
        fields: dict[str, Any] = {
            "model": self.name,
            "stream": True,
            "stream_options": None if "stream_options" in refused else {"include_usage": True},
            "temperature": settings.temperature,
            "reasoning_effort": settings.reasoning_effort,
            limit: settings.max_output_tokens,
        }
        # Several servers never call a tool under a response format.
        if request.output and not request.tools and "response_format" not in refused:
            schema: Json = {"name": legal_name(request.output.name), "schema": dict(request.output.json_schema)}
            if request.output.strict and STRICT not in refused:
                schema["strict"] = True
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields

    def _add_history(self, body: Body, request: Request, refused: frozenset[str]) -> None:
        system = [serialise({"role": "system", "content": request.instructions})] if request.instructions else []
        history = body.history = system + self._history(request.messages, refused)
        # This is how OpenRouter and other gateways name Claude, which caches nothing unless it is asked to.
        if self.name.startswith(("anthropic/", "~anthropic/")) and CACHE in body.offered and CACHE not in refused:
            roles = [item[:32].split(b'"')[3].decode() for item in history]  # Each begins {"role":"…
            for place in breakpoints(roles).union(range(len(system))):
                history[place] = _marked(history[place])

    def _tool(self, schema: Schema) -> Json:
        function = {"name": schema.name, "description": schema.description, "parameters": dict(schema.json_schema)}
        return {"type": "function", "function": function}

    def _tool_choice(self, choice: str, tool: Schema | None) -> Json | str:
        return {"type": "function", "function": {"name": tool.name}} if tool else choice

    def _content(self, text: str, message: UserMessage | ToolResult) -> list[Json]:
        parts: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
        parts += [{"type": "image_url", "image_url": {"url": url}} for url in message.images]
        return parts + [{"type": "file", "file": file_fields(file)} for file in message.files]

    def _assistant(self, message: AssistantMessage, calls: list[ToolCall], echo: Json) -> list[Json]:
        item: Json = {"role": "assistant", "content": message.text if message.text.strip() else ""}
        if echo:
            item |= Quotes(message.reasoning).unpack(echo)
            item |= {name: message.reasoning for name in ("reasoning_content", "reasoning") if name in echo}
        if calls:
            item["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | (call.echo or {})
                for call in calls
            ]
        return [item]

    def _amended(self, items: list[Json], refused: frozenset[str]) -> list[Json]:
        (item,) = items
        if _PLAIN_REASONING in refused:
            item.pop("reasoning", None)
        if _NO_REASONING_CONTENT in refused:
            item["reasoning_content"] = item.get("reasoning_content") or " "  # Some take an empty one for none.
        calls = item.get("tool_calls", ())
        if _NO_SIGNATURE in refused and calls and not any("extra_content" in call for call in calls):
            calls[0]["extra_content"] = _STAND_IN_SIGNATURE  # Of a step's calls, only the first is ever signed.
        return items

    def _result(self, call_id: str, content: str | list[Json], result: ToolResult) -> Json:
        return {"role": "tool", "tool_call_id": call_id, "content": content}


def _marked(serialised: bytes) -> bytes:
    """A message with a cache mark, which only a text part can carry."""
    message = from_json(serialised)
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    texts = [part for part in parts if part["type"] == "text" and part["text"].strip()]
    if not texts:
        return serialised
    texts[-1].update(MARK)
    return serialise(message | {"content": parts})
