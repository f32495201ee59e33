"""A conversation's history, and the marks on it that decide what a model may be shown."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from agent_fsm.core.events import ContextTrimmed
from agent_fsm.core.messages import AssistantMessage, Message, ToolResult


@dataclass(frozen=True, slots=True)
class Trim:
    """What is out of a model's view. Each number is an index in the history."""

    first: int = 0
    """Messages before this one are left out, but for the task."""
    results: int = 0
    """Tool results before this one are markers."""
    omitted: Mapping[int, int | None] = field(default_factory=dict)
    """Messages that lose their attachments, and how many characters each keeps. None keeps all."""
    summary: int = 0
    """The number of the event that holds a summary that is left out."""

    def __or__(self, other: Trim) -> Trim:
        """What either leaves out."""
        if self is NO_TRIM or other is NO_TRIM:
            return other if self is NO_TRIM else self
        omitted = {**self.omitted}
        for index, chars in other.omitted.items():
            limits = [limit for limit in (chars, omitted.get(index)) if limit is not None]
            omitted[index] = min(limits, default=None)
        first, results = max(self.first, other.first), max(self.results, other.results)
        return Trim(first, results, omitted, max(self.summary, other.summary))


NO_TRIM = Trim()
SUMMARY_HEADING = "A summary of our conversation so far:\n\n"


@dataclass(frozen=True, slots=True)
class StoredSummary:
    """The rolling summary, which stands for the messages before `end`."""

    message: Message
    end: int
    seq: int
    made_at: int
    """How long the history was when it was written."""


class _Before(NamedTuple):
    """The summary and the trims, before one of them changed in a history of this length."""

    length: int
    summary: StoredSummary | None
    trims: dict[str | None, Trim]


class _Cut(NamedTuple):
    """What the event `seq` took off the history, leaving `length` messages."""

    seq: int
    length: int
    removed: list[Message]


@dataclass(slots=True)
class Transcript:
    """Messages, divided into exchanges. An exchange is a question and all that was done to answer it."""

    messages: list[Message] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Where each exchange starts in `messages`."""
    tasks: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For an exchange whose task is more than its first message, where the rest is."""
    server_ids: set[str] = field(default_factory=set)
    replied_by: str | None = None
    """The model that last took the history."""
    summary: StoredSummary | None = None
    summary_failed_at: int = 0
    """How long the history was when a summary last failed."""
    trims: dict[str | None, Trim] = field(default_factory=dict)
    """What each model's refusals have put out of its view. None stands for every model."""
    has_withheld: bool = False
    has_files: bool = False
    """With `has_withheld`, this saves a look at every message in the usual case."""
    markers: dict[int, ToolResult] = field(default_factory=dict, compare=False)
    """What stands for old results. Each is made once, so that it is serialised once."""
    cache: Any = field(default=None, compare=False)
    """What a memory policy has worked out so far. It holds for as long as messages are only added."""
    _undo: list[_Before] = field(default_factory=list)
    _cuts: list[_Cut] = field(default_factory=list)

    def add(self, message: Message, *, opens: bool = False) -> None:
        if opens or not self.messages:
            self.starts.append(len(self.messages))
        elif message.role == "user":
            self.add_to_task(len(self.messages))
        self.messages.append(message)
        if message.withheld:
            self.has_withheld = True
        if message.role != "assistant" and message.files:
            self.has_files = True
        if isinstance(message, AssistantMessage) and message.tool_calls:
            self.server_ids.update(call.server_id for call in message.tool_calls if call.server_id)

    def add_to_task(self, index: int) -> None:
        exchange = len(self.starts) - 1
        self.tasks[exchange] = (*self.tasks.get(exchange, ()), index)

    def task(self, exchange: int) -> set[int]:
        """An exchange's question, the messages that steered it, and the one that began its turn."""
        indexes = (self.starts[exchange], *self.tasks.get(exchange, ()))
        return {index for index in indexes if self.messages[index].role == "user"}

    def exchange_of(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def start_of(self, exchange: int) -> int:
        return self.starts[exchange] if exchange < len(self.starts) else len(self.messages)

    def unanswered(self, start: int = 0) -> range:
        """The messages after the last reply, but none before `start`."""
        index = len(self.messages)
        while index > start and self.messages[index - 1].role != "assistant":
            index -= 1
        return range(index, len(self.messages))

    def withhold(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            self.messages[index] = replace(self.messages[index], withheld=True)
            self.has_withheld = True
        self.cache = None

    def trim(self, model: str | None) -> Trim:
        """What is out of a model's view for good."""
        return self.trims.get(None, NO_TRIM) | self.trims.get(model, NO_TRIM)

    def keep_trim(self, model: str | None, trim: Trim) -> None:
        self._undo.append(_Before(len(self.messages), self.summary, self.trims))
        self.trims = {**self.trims, model: self.trims.get(model, NO_TRIM) | trim}
        if model is None:
            self.cache = None

    def keep_summary(self, summary: StoredSummary) -> None:
        self._undo.append(_Before(len(self.messages), self.summary, self.trims))
        self.summary = summary

    def cut(self, length: int, seq: int) -> None:
        """Go back to the first `length` messages, and to the summary and the trims that they had."""
        self._cuts.append(_Cut(seq, length, self.messages[length:]))
        self.messages = self.messages[:length]
        self.starts = [start for start in self.starts if start < length]
        self.tasks = {
            exchange: tuple(index for index in indexes if index < length)
            for exchange, indexes in self.tasks.items()
            if exchange < len(self.starts)
        }
        # A summary's `end` is not enough to go by: its writer may have read past that.
        while self._undo and self._undo[-1].length > length:
            _, self.summary, self.trims = self._undo.pop()
        if self.summary_failed_at > length:
            self.summary_failed_at = 0
        self.markers = {index: each for index, each in self.markers.items() if index < length}
        self.cache = None

    def as_of(self, seq: int, start: int, end: int) -> tuple[Message, ...]:
        """A part of the history as it was at an event, whatever has been cut since."""
        messages = self.messages[start:end]
        for cut in reversed(self._cuts):
            if cut.seq < seq:
                break
            if cut.length < end:
                removed = cut.removed[max(0, start - cut.length) : end - cut.length]
                messages = messages[: max(0, cut.length - start)] + removed
        return tuple(messages)

    def trim_of(self, event: ContextTrimmed) -> Trim:
        omitted = {each.message: each.chars for each in event.omitted or ()}
        first = event.first or self.start_of(event.exchanges)
        return Trim(first, event.results or 0, omitted, event.summary or 0)


def opens_withheld(turn: Sequence[Message]) -> bool:
    """Whether the message that began a turn is withheld. That follows from how the turn ended."""
    return bool(turn and turn[0].role == "user" and turn[0].withheld)


def withheld_result(result: ToolResult) -> ToolResult:
    text = "The tool ran, but its result was withheld."
    return ToolResult(result.call_id, result.name, text, result.is_error, withheld=True)


def history_fault(messages: Iterable[Message]) -> str | None:
    """Say how a history breaks the rule that each call has one result, directly after it, in call order."""
    owed: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            if not owed or message.call_id != owed.pop():
                return f"message {index} is a tool result, but not for the call whose result is due"
        elif owed:
            return f"message {index} comes before the result of call {owed[-1]!r}"
        elif message.role == "assistant":
            owed = [call.id for call in reversed(message.tool_calls)]
    return f"call {owed[-1]!r} has no result" if owed else None
