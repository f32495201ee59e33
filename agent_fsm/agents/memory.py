"""Memory policies: what of the history a model is shown. They never change what is kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.events import ContextTrimmed
from agent_fsm.core.messages import Message, has_attachments
from agent_fsm.core.transcript import Transcript
from agent_fsm.models.base import Model

_IMAGE_TOKENS = 1000
_PAGE_BYTES = 100_000
_EXCERPT = 500


@dataclass(frozen=True, slots=True, kw_only=True)
class Window:
    """Show the current turn, and as many whole earlier turns as fit. `Window(turns=0)` shows none."""

    turns: int | None = None
    tokens: int | None = None
    """An estimate for the messages shown, at four bytes a token."""
    old_tools: bool = True
    """Whether to show the tool calls and results of earlier turns."""

    def __post_init__(self) -> None:
        if min(self.turns or 0, self.tokens or 0) < 0:
            raise ConfigurationError("A Window's turns and tokens can't be negative.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """When what the model sees passes `after_tokens`, have it summarise all but the last `keep_turns` turns."""

    after_tokens: int = 16_000
    keep_turns: int = 2
    model: Model | str | None = None
    """The model that writes the summary, if not the agent's."""

    def __post_init__(self) -> None:
        if min(self.after_tokens, self.keep_turns) < 0:
            raise ConfigurationError("A Summary's after_tokens and keep_turns can't be negative.")


Memory: TypeAlias = Window | Summary | None


def estimate_tokens(messages: Iterable[Message]) -> int:
    size = 0
    for message in messages:
        size += 16 + len(message.text.encode())
        if message.role == "assistant":
            size += sum(
                len(call.name) + len(call.arguments.encode()) for call in message.tool_calls
            )
        elif message.images or message.files:
            size += 4 * _IMAGE_TOKENS * len(message.images) + sum(map(_size_in_view, message.files))
    return size // 4


def _size_in_view(file: Attachment) -> int:
    """How many bytes of text would cost as much. A PDF's pages are guessed from its size."""
    if file.media_type.startswith("text/"):
        return file.size
    return 4 * _IMAGE_TOKENS * (1 if file.is_image else 1 + file.size // _PAGE_BYTES)


def recall(
    transcript: Transcript, memory: Memory, model: str, trim: ContextTrimmed | None = None
) -> tuple[Sequence[Message], int]:
    """What a model is shown, and the index of the first exchange in it."""
    window = memory if isinstance(memory, Window) else None
    summary = transcript.summary if isinstance(memory, Summary) else None
    current = len(transcript.starts) - 1
    first = max(
        trim.exchanges if trim else transcript.floors.get(model, 0),
        transcript.summarised if summary else 0,
    )
    if not (first or window or transcript.abridged or transcript.has_withheld):
        return transcript.messages, 0
    if window and window.turns is not None:
        first = max(first, current - window.turns)
    shown = [transcript.shown(current)]
    room = (
        None
        if window is None or window.tokens is None
        else window.tokens - estimate_tokens(shown[0])
    )
    for index in range(current - 1, first - 1, -1):
        exchange = transcript.shown(index)
        if window and not window.old_tools:
            exchange = [
                m
                for m in exchange
                if m.role == "user" or (m.role == "assistant" and not m.tool_calls)
            ]
        if index in transcript.abridged:
            exchange = [_excerpt(message) for message in exchange]
        if room is not None and (room := room - estimate_tokens(exchange)) < 0:
            break
        shown.append(exchange)
    messages = [message for exchange in reversed(shown) for message in exchange]
    return ([summary, *messages] if summary else messages), current + 1 - len(shown)


def _excerpt(message: Message) -> Message:
    """Enough of an exchange that could not be sent whole to show what was asked and what was done."""
    text = clip(message.text, _EXCERPT)
    if has_attachments(message):
        return replace(
            message, text=f"{text}\n[Its attachments are left out.]", images=(), files=()
        )
    return message if text is message.text else replace(message, text=text)


def clip(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    return (
        f"{text[:limit]}\n[Truncated: the first {limit:,} of {len(text):,} characters are shown.]"
    )
