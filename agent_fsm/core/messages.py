"""What a conversation's history is made of."""

from dataclasses import field
from typing import Any, Literal, TypeGuard

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.frozen import frozen
from agent_fsm.core.usage import NO_USAGE as NO_USAGE
from agent_fsm.core.usage import Usage as Usage


def well_formed(text: str) -> str:
    """Spell out lone surrogates, which no store or server accepts, as escapes."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def is_storable_name(name: object) -> TypeGuard[str]:
    """Whether every store can keep this in an indexed column: text with no NUL or lone surrogate."""
    return isinstance(name, str) and "\0" not in name and well_formed(name) == name


class _Message:
    # A model keeps its serialised form of the message in this slot, so that history is serialised once.
    __slots__ = ("_wire",)


@frozen
class ToolCall:
    """A model's request to run a tool."""

    name: str
    arguments: str = "{}"
    """JSON text, as the model wrote it. It may be invalid."""
    id: str = ""
    """Our own id: nine letters and digits, unique in the conversation. Results and approvals are keyed on it."""
    server_id: str | None = field(default=None, repr=False)
    """The server's id for the call, unless that was blank or had been used before."""
    echo: dict[str, Any] | None = field(default=None, repr=False)
    """Fields that the message's origin wants back with this call."""


@frozen
class Citation:
    """A source that a provider gave for part of an answer. Its text comes from the web or a file: don't trust it."""

    url: str = ""
    title: str = ""
    quote: str = field(default="", repr=False)
    """The words of the source, if the provider gave them."""
    start: int | None = None
    end: int | None = None
    """With `start`, the slice of the answer's text that it belongs to, if that is known."""


@frozen
class UserMessage(_Message):
    """What was said to the agent."""

    text: str
    images: tuple[str, ...] = field(default=(), repr=False)
    """An http, https or data URL for each image."""
    files: tuple[Attachment, ...] = field(default=(), repr=False)
    """Images and documents that are stored with the conversation."""
    withheld: bool | None = field(default=None, repr=False, compare=False, kw_only=True)
    """True if a hook or a filter did not pass it, so that no model is shown it."""
    source: Literal["prompt", "correction"] | None = field(
        default=None, repr=False, compare=False, kw_only=True
    )
    """None for the user's own words. Otherwise it is a state's prompt, or a correction of invalid output."""
    role: Literal["user"] = field(default="user", repr=False, kw_only=True)


@frozen
class AssistantMessage(_Message):
    """What the model said in one step."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = field(default="", repr=False)
    interrupted: bool = False
    """The turn was cancelled or failed on this message, so it is not an answer."""
    origin: str | None = field(default=None, repr=False)
    """The server that wrote it. Server ids and echo fields are replayed only there."""
    echo: dict[str, Any] | None = field(default=None, repr=False)
    citations: tuple[Citation, ...] = field(default=(), repr=False, kw_only=True)
    withheld: bool | None = field(default=None, repr=False, compare=False, kw_only=True)
    """True if a hook did not pass it, so that no model is shown it or its calls."""
    role: Literal["assistant"] = field(default="assistant", repr=False, kw_only=True)

    @property
    def is_answer(self) -> bool:
        """Whether it is whole, and asks for no tool."""
        return not (self.tool_calls or self.interrupted)


@frozen
class ToolResult(_Message):
    """What the model is told of one tool call."""

    call_id: str
    name: str
    text: str
    is_error: bool = False
    images: tuple[str, ...] = field(default=(), repr=False)
    files: tuple[Attachment, ...] = field(default=(), repr=False)
    withheld: bool | None = field(default=None, repr=False, compare=False, kw_only=True)
    """True if a hook did not pass it, so that a model is told only that the tool ran."""
    role: Literal["tool"] = field(default="tool", repr=False, kw_only=True)


Message = UserMessage | AssistantMessage | ToolResult


def has_attachments(message: Message) -> TypeGuard[UserMessage | ToolResult]:
    return message.role != "assistant" and bool(message.images or message.files)
