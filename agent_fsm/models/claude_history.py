"""Makes a valid Messages history of ours, which other providers, hooks and memory may all have had a hand in."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pydantic_core import from_json

from agent_fsm.core.messages import AssistantMessage, Message, ToolCall
from agent_fsm.models.base import legal_name
from agent_fsm.models.caching import MARK, breakpoints
from agent_fsm.models.claude_reader import THINKING, checksum, provider_call_id, stored_blocks
from agent_fsm.models.data import Json, as_objects, serialise

_MARK = b"," + serialise(MARK)[1:]
_THINKING_STARTS = tuple(b'{"type":"%b"' % kind.encode() for kind in THINKING)


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def marked(blocks: bytes) -> bytes:
    """Serialised blocks, with a cache mark on the last."""
    return blocks[:-1] + _MARK


def assistant_blocks(message: AssistantMessage, calls: list[ToolCall], echo: Json) -> list[Json]:
    """The blocks as they came, if the echo still describes the message. If not, its text and calls."""
    uses = [
        {"type": "tool_use", "id": legal_name(call.id), "name": call.name, "input": from_json(call.arguments)}
        for call in calls
    ]
    stored = stored_blocks(message, echo)
    if stored and echo["checks"]["thinking"] != checksum(message.reasoning):
        stored = [block for block in stored if block["type"] not in THINKING]
    if not is_intact(message, echo):
        leading = next((place for place, block in enumerate(stored) if block["type"] not in THINKING), 0)
        stored = [*stored[:leading], text_block(message.text), *({"type": "tool_use"} for _ in uses)]
    # A citation is refused without its source, and memory may have dropped another message's.
    has_sources = any(map(provider_call_id, stored))
    blocks: list[Json] = []
    for block in stored:
        kind = block["type"]
        if kind == "tool_use":
            blocks.append(uses.pop(0) | block)
        elif kind != "text":
            blocks.append({"type": kind} | block)
        elif block["text"].strip():
            notes = [_citation(note) for note in as_objects(block.get("citations")) if has_sources]
            blocks.append(text_block(block["text"]) | ({"citations": notes} if notes else {}))
        elif blocks and blocks[-1]["type"] == "text":  # A blank block is refused.
            blocks[-1]["text"] += block["text"]
    return blocks


def _citation(note: Json) -> Json:
    return {key: value for key, value in note.items() if key != "file_id"}  # Only replies have that field.


def is_intact(message: AssistantMessage, echo: Json) -> bool:
    if "blocks" not in echo or echo["checks"]["text"] != checksum(message.text):
        return False
    return sum(block["type"] == "tool_use" for block in echo["blocks"]) == len(message.tool_calls)


def unpaired_ids(messages: Sequence[Message], origin: str, *, can_run: bool) -> set[str]:
    """Calls to the provider's tools of which the history has only half, and which it will not finish now."""
    halves: Counter[str] = Counter()
    waiting: list[str] = []
    for message in messages:
        if message.role != "tool":
            waiting = []
        if message.role == "assistant" and message.origin == origin:
            echo = message.echo or {}
            if "loose" in echo and is_intact(message, echo):
                halves.update(echo["loose"])
                if can_run and (message.tool_calls or "paused" in echo):
                    waiting = [provider_call_id(block) for block in echo["blocks"] if "tool_use_id" not in block]
    return {call_id for call_id, count in halves.items() if count == 1 and call_id not in waiting}


def without(echo: Json, *, thinking: bool, call_ids: Collection[str]) -> Json:
    """The echo with no blocks of those calls, and with no thinking if that is to go."""
    blocks = [block for block in echo["blocks"] if provider_call_id(block) not in call_ids]
    return echo | {"blocks": [block for block in blocks if not (thinking and block["type"] in THINKING)]}


@dataclass(slots=True)
class _Turn:
    role: str
    """That of its first message, so "tool" for a user's turn that begins with results."""
    blocks: list[bytes] = field(default_factory=list)


class Turns:
    """Serialised blocks, joined into turns that alternate, and that begin with the user."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add(self, role: str, blocks: bytes) -> None:
        if role == "assistant" and not self._turns:
            self.add("user", serialise(text_block("(start of the conversation)")))
        if not self._turns or (role == "assistant") != (self._turns[-1].role == "assistant"):
            self._turns.append(_Turn(role))
        self._turns[-1].blocks.append(blocks)

    def end_with_user(self) -> None:
        """A last message of the assistant's would be taken for the start of its answer, which newer models refuse."""
        if not self._turns or self._turns[-1].role == "assistant":
            self.add("user", serialise(text_block("(continue)")))

    def loop_lacks_thinking(self) -> bool:
        """Whether a tool loop is under way whose first step has no thinking."""
        first = None
        for turn in reversed(self._turns):
            if turn.role == "user":
                break
            if turn.role == "assistant":
                first = turn
        return first is not None and not first.blocks[0].startswith(_THINKING_STARTS)

    def serialised(self, *, cache: bool) -> list[bytes]:
        marks = breakpoints([turn.role for turn in self._turns]) if cache else ()
        return [
            b'{"role":"%b","content":[%b]}'
            % (
                b"assistant" if turn.role == "assistant" else b"user",
                marked(b",".join(turn.blocks)) if place in marks else b",".join(turn.blocks),
            )
            for place, turn in enumerate(self._turns)
        ]
