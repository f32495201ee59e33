"""Reads a reply of Anthropic's Messages API, and keeps its blocks in order so that they can be sent back."""

from collections import Counter
from dataclasses import dataclass, field
from zlib import crc32

from agent_fsm.core.errors import TransientModelError
from agent_fsm.core.messages import AssistantMessage, ToolCall
from agent_fsm.models.base import Request, Sink
from agent_fsm.models.citations import read_citation
from agent_fsm.models.counts import latest
from agent_fsm.models.data import Json, Quotes, as_object, as_objects, as_text, parse, storable
from agent_fsm.models.deadline import Activity
from agent_fsm.models.reader import Reader, arguments_text, check_call_count, tool_call

THINKING = ("thinking", "redacted_thinking")
_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_INDEXES = (int, type(None))


@dataclass(slots=True)
class _Block:
    """An open block. Its pieces are its text, its thinking, or the JSON of its input."""

    kind: str
    fields: Json
    pieces: list[str] = field(default_factory=list)


class MessagesReader(Reader):
    """If the request ends in a paused reply, this one carries on from it, and the result holds both."""

    def __init__(self, request: Request, sink: Sink, origin: str) -> None:
        super().__init__(request, sink, origin)
        self._blocks: list[_Block] = []
        self._open: dict[int | None, _Block] = {}
        self._counts: dict[str, int | None] = {}
        self._container = ""
        self._endings = {"text": "", "thinking": ""}
        """The last piece of each kind."""
        if paused := paused_reply(request):
            self._resume(paused)

    def _resume(self, paused: AssistantMessage) -> None:
        self.text.passed.append(paused.text)
        self.reasoning.passed.append(paused.reasoning)
        self._think = None
        self._endings = {"text": paused.text, "thinking": paused.reasoning}
        self._container = (paused.echo or {}).get("container", "")
        for fields in stored_blocks(paused, paused.echo or {}):
            kind = fields["type"]
            self._blocks.append(_Block(kind, fields, [fields[kind]] if kind in self._endings else []))

    def read_event(self, event: Json) -> None:
        kind, index = event.get("type"), event.get("index")
        index = index if isinstance(index, _INDEXES) else None
        if kind == "content_block_delta":
            if index not in self._open:
                raise TransientModelError("The stream has a piece of a block that is not open.")
            self._read_delta(self._open[index], as_object(event.get("delta")))
        elif kind == "content_block_start":
            self._open[index] = self._begin(as_object(event.get("content_block")))
        elif kind == "content_block_stop":
            self._open.pop(index, None)
        elif kind == "message_start":
            self._read_message(as_object(event.get("message")))
        elif kind == "message_delta":
            self._read_ending(as_object(event.get("delta")), event.get("usage"))
        elif kind == "message_stop":
            self.ended = self.ended or not self._open
            self.framer.done = True
        elif not self.framer.streamed and type(event.get("content")) is list:
            self._read_message(event)
            self.ended = True
        else:
            self.check_for_error(event)

    def activity(self) -> Activity:
        if self.ended or any(block.kind == "text" for block in self._open.values()):
            return Activity.ANSWERING
        # A call's arguments may be held back until one of them is whole, which for a file takes minutes.
        if not self._blocks or self._blocks[-1].kind in ("text", "tool_use"):
            return Activity.UNKNOWN
        return Activity.WORKING

    def _read_message(self, message: Json) -> None:
        self.identify(message)
        for fields in as_objects(message.get("content")):
            self._begin(fields)
        self._read_ending(message, message.get("usage"))

    def _read_ending(self, ending: Json, usage: object) -> None:
        if report := as_object(usage):
            counts = self._counts = {name: latest(report.get(name), self._counts.get(name)) for name in _INPUTS}
            known = [count for count in counts.values() if count is not None]
            thought = as_object(report.get("output_tokens_details")).get("thinking_tokens")
            common = {
                **counts,
                "input_tokens": sum(known) if known else None,  # The server's count leaves the cache out.
                "input_tokens_details": {"cached_tokens": counts["cache_read_input_tokens"]},
                "output_tokens_details": {"reasoning_tokens": thought},
            }
            self.count(report | common, "input", "output")
        self._container = as_text(as_object(ending.get("container")).get("id")) or self._container
        if reason := as_text(ending.get("stop_reason")):
            self.end(reason)
            self.paused = reason == "pause_turn"
            if reason == "refusal":
                self.say(self.refusal, as_object(ending.get("stop_details")).get("explanation"))

    def _begin(self, fields: Json) -> _Block:
        kind = as_text(fields.get("type"))
        block = _Block(kind, {key: value for key, value in self.keep(fields).items() if value is not None})
        self._blocks.append(block)
        if kind in self._endings:
            self._add(block, fields.get(kind))
        return block

    def _read_delta(self, block: _Block, delta: Json) -> None:
        kind = delta.get("type")
        if kind == "input_json_delta" and block.kind not in self._endings:
            self.say(block.pieces, delta.get("partial_json"))
        elif kind == "signature_delta":
            block.fields["signature"] = as_text(block.fields.get("signature")) + as_text(delta.get("signature"))
            self.keep(delta)
        elif kind == "citations_delta":
            notes = block.fields["citations"] = as_objects(block.fields.get("citations"))
            notes.append(self.keep(as_object(delta.get("citation"))))
        elif block.kind in self._endings:
            self._add(block, delta.get(block.kind))
        else:  # A kind that is newer than this reader, whose pieces are its fields.
            for key in self.keep(delta).keys() - {"type"}:
                block.fields[key] = as_text(block.fields.get(key)) + as_text(delta[key])

    def _add(self, block: _Block, piece: object) -> None:
        if not piece or type(piece) is not str:
            return
        channel = self.text if block.kind == "text" else self.reasoning
        if not block.pieces and self._endings[block.kind][-1:].strip() and not piece[0].isspace():
            # Citations cut one sentence into several text blocks. Anything else between two is a break.
            earlier = [other.kind for other in self._blocks[-2:-1]]
            if earlier != ["text"] or block.kind != "text":
                self.say(channel.fresh, "\n\n")
        self._endings[block.kind] = piece
        block.pieces.append(piece)
        self.say(channel.fresh, piece)

    def assemble(self, text: str, reasoning: str) -> tuple[list[ToolCall], Json]:
        if not self.ended:
            raise TransientModelError("The stream ended before the answer did.")
        quotes = {"text": Quotes(text), "thinking": Quotes(reasoning)}
        checks: Json = {"text": checksum(text), "thinking": checksum(reasoning)}
        calls: list[ToolCall] = []
        kept: list[Json] = []
        for block in self._blocks:
            kind, fields, whole = block.kind, block.fields, "".join(block.pieces)
            if kind == "tool_use":
                arguments = whole or arguments_text(fields.get("input"))
                calls.append(tool_call(as_text(fields.get("name")), arguments, as_text(fields.get("id")).strip()))
                check_call_count(len(calls))
                fields = {key: value for key, value in fields.items() if key not in ("id", "name", "input")}
            elif kind in quotes:
                place = quotes[kind].pack(storable(whole), "text")
                if whole and isinstance(place, str):  # Think tags were taken out. A copy would outlive an edit.
                    place, checks[kind] = "", None
                fields = fields | {kind: place}
                if kind == "text":
                    span = place["$span"] if place else ()
                    self.citations += [read_citation(note, *span) for note in as_objects(fields.get("citations"))]
            elif whole:
                fields = fields | {"input": as_object(parse(whole.encode(errors="replace")))}
            if kind:
                kept.append(fields)
        self.paused = self.paused and not calls
        if not self.paused and all(block["type"] in ("text", "tool_use") for block in kept):
            return calls, {}  # The message says it all.
        notes = {"loose": _loose_ids(kept), "container": self._container, "paused": self.paused}
        echo = {"blocks": kept, "checks": checks, "prefix": self.prefix}
        return calls, storable(echo | {name: value for name, value in notes.items() if value})


def checksum(text: str) -> int:
    return crc32(text.encode(errors="replace"))


def provider_call_id(block: Json) -> str:
    """The id of the call to a provider's own tool that a block makes or answers, if any."""
    return as_text(block.get("id") if block["type"].endswith("_tool_use") else block.get("tool_use_id"))


def _loose_ids(blocks: list[Json]) -> list[str]:
    """The provider's calls whose other half is in another reply. It waits for our tools before it runs its own."""
    halves = Counter(filter(None, map(provider_call_id, blocks)))
    return [call_id for call_id, count in halves.items() if count == 1]


def stored_blocks(message: AssistantMessage, echo: Json) -> list[Json]:
    """An echo's blocks, with the text and thinking that the message holds for them."""
    quotes = {"text": Quotes(message.text), "thinking": Quotes(message.reasoning)}
    return [
        block | {kind: quotes[kind].unpack(block[kind])} if (kind := block["type"]) in quotes else block
        for block in echo.get("blocks", ())
    ]


def paused_reply(request: Request) -> AssistantMessage | None:
    last = request.messages[-1] if request.messages else None
    return last if isinstance(last, AssistantMessage) and last.echo and last.echo.get("paused") else None
