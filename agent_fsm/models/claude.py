"""Anthropic's Messages API."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar
from zlib import crc32

from agent_fsm.core.attachments import data_url
from agent_fsm.core.errors import AgentError, ConfigurationError, ModelError, TruncatedError
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, ToolCall, ToolResult, UserMessage, has_attachments
from agent_fsm.models.base import Completion, Request, Schema, Sink, add_usage, legal_name
from agent_fsm.models.caching import MARK
from agent_fsm.models.claude_history import Turns, assistant_blocks, marked, text_block, unpaired_ids, without
from agent_fsm.models.claude_reader import MessagesReader, paused_reply
from agent_fsm.models.data import Json, as_object, serialise
from agent_fsm.models.endpoint import AnthropicEndpoint
from agent_fsm.models.remote import CACHE, ECHO, Body, RemoteModel

MAX_PAUSES = 5
_OUTPUT_LIMITS = (32_000, 8192, 4096)
"""The API needs one. Every model since Claude 3.7 takes the first, and output that is not written is not billed."""
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_000, "xhigh": 24_000, "max": 24_000}
_HAS_ONLY_BUDGETS = re.compile(r"claude-(3|4-|[a-z]+-4($|@|[-.]([015]\b|20)))")
_ADAPTIVE = "adaptive"
_STALE_THINKING = "stale_thinking"
_FORMAT = "format"
_BRANCHES = ("anyOf", "oneOf", "allOf")
_UNENFORCED = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}


class AnthropicMessages(RemoteModel):
    """A model on a server that speaks Anthropic's Messages API.

    With no `base_url` it follows ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY. With one, which may end in /v1 or not,
    it sends only the `api_key` that it is given. `betas` names features for the `anthropic-beta` header.
    """

    _path = "/messages"
    _history_field = "messages"
    _endpoint = AnthropicEndpoint
    _reader = MessagesReader
    _optional: ClassVar = {
        CACHE: r"cache_control",
        _ADAPTIVE: r"adaptive|support the effort param",
        **{str(limit): r"max_tokens.{0,40}(>|maximum|range|too large|at most)" for limit in _OUTPUT_LIMITS[:-1]},
        _FORMAT: r"output.(config.)?format|output_config: |structured output|schema|grammar",
        _STALE_THINKING: r"bound to a different conversation",
        ECHO: r"signature|thinking.{0,20}block|encrypted_|citation|server_tool_use|srvtoolu_",
    }

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        idle_timeout: float = 120,
        betas: Sequence[str] = (),
    ) -> None:
        super().__init__(name, base_url=base_url, api_key=api_key, idle_timeout=idle_timeout)
        if isinstance(betas, str) or not all(isinstance(b, str) and re.fullmatch(r"[\w.-]+", b, re.A) for b in betas):
            raise ConfigurationError(f"betas is a list of the names of Anthropic's beta features, not {betas!r}.")
        if betas:
            self.endpoint.headers["anthropic-beta"] = ",".join(betas)
        if _HAS_ONLY_BUDGETS.search(name):
            self._refused |= {_ADAPTIVE}

    async def complete(self, request: Request, sink: Sink) -> Completion:
        """The server pauses a long run of its own tools, and carries on when it is sent what it has written."""
        history, used = request.messages, NO_USAGE
        for pauses in range(MAX_PAUSES + 1):
            try:
                if pauses and request.check_budget:
                    await request.check_budget(used)
                completion = await super().complete(request, sink)
            except ModelError as error:
                error.usage = used + error.usage
                raise
            except (asyncio.CancelledError, AgentError) as stop:
                add_usage(stop, used)
                raise
            used += completion.usage
            if "paused" not in (completion.message.echo or ()):
                return replace(completion, usage=used)
            request = replace(request, messages=[*history, completion.message])
        raise TruncatedError(
            f"{self.name} at {self.endpoint.url}: It was still using its provider's tools after {MAX_PAUSES + 1} "
            "requests. Set max_uses on the tool, or ask for less.",
            partial_text=completion.message.text,
            usage=used,
        )

    def _fields(self, request: Request, refused: frozenset[str]) -> Json:
        settings = request.settings
        limit = settings.max_output_tokens or next(each for each in _OUTPUT_LIMITS if str(each) not in refused)
        effort, thinking = settings.reasoning_effort, None
        config: Json = {}
        if effort == "none":
            thinking = {"type": "disabled"}
        elif effort and _ADAPTIVE in refused:
            thinking = self._budgeted_thinking(effort, limit)
        elif effort:
            # Newer models keep their thinking to themselves unless they are asked for it.
            thinking = {"type": "adaptive", "display": "summarized"}
            config["effort"] = "low" if effort == "minimal" else effort
        if request.output and request.output.strict and _FORMAT not in refused:
            config["format"] = {"type": "json_schema", "schema": _enforceable(dict(request.output.json_schema))}
        return {
            "model": self.name,
            "stream": True,
            "max_tokens": limit,
            "temperature": settings.temperature,
            "thinking": None if "thinking" in (settings.extra_body or ()) else thinking,
            "output_config": config or None,
        }

    def _budgeted_thinking(self, effort: str, limit: int) -> Json:
        least = _BUDGETS["minimal"]
        if effort not in _BUDGETS:
            raise ConfigurationError(
                f"reasoning_effort for {self.name} is none or one of {list(_BUDGETS)}: {effort!r}."
            )
        if limit <= least:
            raise ConfigurationError(f"{self.name} needs max_output_tokens above {least} for a reasoning_effort.")
        return {"type": "enabled", "budget_tokens": max(least, min(_BUDGETS[effort], limit * 3 // 4))}

    def _tool(self, schema: Schema) -> Json:
        parameters = {"type": "object", **schema.json_schema}
        description = schema.description
        if branches := {key: parameters.pop(key) for key in _BRANCHES if key in parameters}:  # Refused at the top.
            description += f"\nThe arguments must also fit this schema: {serialise(branches).decode()}"
        return {"name": schema.name, "description": description, "input_schema": parameters}

    def _tool_choice(self, choice: str, tool: Schema | None) -> Json:
        return {"type": "tool", "name": tool.name} if tool else {"type": "any" if choice == "required" else choice}

    def _content(self, text: str, message: UserMessage | ToolResult) -> list[Json]:
        blocks = [text_block(text)] if text.strip() else []
        blocks += [{"type": "image", "source": _source(url)} for url in message.images]
        for file in message.files:
            source = _source(data_url(file.media_type, file.data or b""))
            blocks.append({"type": "document", "source": source} | ({"title": file.name} if file.name else {}))
        return blocks

    def _user(self, message: UserMessage) -> list[Json]:
        return self._content(message.text, message) or [text_block("(empty message)")]

    def _assistant(self, message: AssistantMessage, calls: list[ToolCall], echo: Json) -> list[Json]:
        return assistant_blocks(message, calls, echo)

    def _result(self, call_id: str, content: str | list[Json], result: ToolResult) -> Json:
        block: Json = {"type": "tool_result", "tool_use_id": legal_name(call_id), "content": content}
        # An error may hold only text. Its text says what it is anyway.
        return block | {"is_error": True} if result.is_error and not has_attachments(result) else block

    def _add_history(self, body: Body, request: Request, refused: frozenset[str]) -> None:
        fields, paused = body.fields, paused_reply(request)
        has_provider_tools = len(body.tools) > len(request.tools)
        if not body.tools:
            _declare_called_tools(body, request)
        body.prefix = crc32(serialise(fields.get("system", request.instructions)) + b"".join(body.tools))
        turns = self._turns(body, request, refused, can_run=has_provider_tools)
        if paused is None:
            turns.end_with_user()
        elif blocks := assistant_blocks(paused, [], paused.echo or {}):
            turns.add("assistant", serialise(blocks)[1:-1])
        last = next((message for message in reversed(request.messages) if message.role == "assistant"), None)
        echo = last.echo if last and last.origin == self.origin and last.echo else {}
        if "container" in echo and ("paused" in echo or ("loose" in echo and request.messages[-1].role == "tool")):
            fields.setdefault("container", echo["container"])  # The provider's unfinished call runs there.
        is_forced = as_object(fields.get("tool_choice")).get("type") in ("any", "tool")
        if as_object(fields.get("thinking")).get("type") == "enabled" and (is_forced or turns.loop_lacks_thinking()):
            del fields["thinking"]  # With a budget, it is refused beside a forced call, or from the middle of a loop.
        cache = CACHE in body.offered and CACHE not in refused
        if request.instructions.strip():
            fields.setdefault("system", [text_block(request.instructions) | (MARK if cache else {})])
        elif cache and request.tools:
            place = len(request.tools) - 1
            body.tools[place] = marked(body.tools[place])
        body.history = turns.serialised(cache=cache)

    def _turns(self, body: Body, request: Request, refused: frozenset[str], *, can_run: bool) -> Turns:
        """The history but for a paused reply. `body.prefix` goes on to cover it.

        Newer models refuse thinking unless all that came before it is unchanged, which memory and workflows don't
        allow for. Once a model has said so, a reply's thinking is sent only after the prefix that it first had.
        """
        turns, key, caller = Turns(), self._wire_key(refused), None
        unpaired = unpaired_ids(request.messages, self.origin, can_run=can_run)
        for message in request.messages[:-1] if paused_reply(request) else request.messages:
            if message.role == "assistant":
                caller = message
                if message.origin == self.origin and (echo := message.echo) and "blocks" in echo:
                    is_stale = _STALE_THINKING in refused and echo["prefix"] != body.prefix
                    if is_stale or unpaired.intersection(echo.get("loose", ())):
                        message = replace(message, echo=without(echo, thinking=is_stale, call_ids=unpaired))
            if blocks := self._serialised(message, caller, refused, key):
                turns.add(message.role, blocks)
                body.prefix = crc32(blocks, body.prefix)
        return turns


def _declare_called_tools(body: Body, request: Request) -> None:
    """A history with calls is refused unless the request has tools. Name those, and forbid their use."""
    calls = (call for message in request.messages if message.role == "assistant" for call in message.tool_calls)
    for name in sorted({legal_name(call.name) for call in calls}):
        body.tools.append(
            serialise({"name": name, "description": "Not available.", "input_schema": {"type": "object"}})
        )
        body.fields["tool_choice"] = {"type": "none"}


def _source(url: str) -> Json:
    head, _, data = url.partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        return {"type": "base64", "media_type": head.removeprefix("data:").partition(";")[0], "data": data}
    return {"type": "url", "url": url}


def _enforceable(node: Json) -> Json:
    """A strict schema without the bounds that the API refuses. The instructions and our own check still have them."""
    kept: dict[str, Any] = {key: value for key, value in node.items() if key not in _UNENFORCED}
    for key in kept.keys() & {"properties", "$defs"}:
        kept[key] = {name: _enforceable(child) for name, child in kept[key].items()}
    if "anyOf" in kept:
        kept["anyOf"] = [_enforceable(child) for child in kept["anyOf"]]
    if "items" in kept:
        kept["items"] = _enforceable(kept["items"])
    return kept
