"""What a model sees of the history.

Theory of operation: the history grows until it is rewound, and a `Trim` says what of it is out of view. To make
room, things give way in this order:

1. Old tool results, each for a marker. The most recent of them are spared at first.
2. Earlier exchanges, and then earlier steps of the current one. A cut is made only between steps,
   so it never parts a call from its result.

The task never gives way, nor does the newest step, whose results the model has yet to read.
Sizes are in bytes of text, of which a token is taken to have four.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.messages import Message, ToolResult, UserMessage, has_attachments
from agent_fsm.core.transcript import NO_TRIM, StoredSummary, Transcript, Trim, withheld_result

TRUNCATED = "[Truncated:"
TOKEN_BYTES = 4
_MESSAGE_BYTES = 16
_IMAGE_BYTES = 1000 * TOKEN_BYTES
_PDF_PAGE_BYTES = 100_000

_GAP = UserMessage("[Earlier messages and tool calls are left out here.]")
_OLD_RESULT = "[This result is left out to save room.]"
_NO_ARGUMENTS = '{"arguments": "[left out]"}'
_REFUSED = "[This is left out, as the model's server refused it.]"


@dataclass(slots=True)
class View:
    """The first `end` messages of a history, as a model is shown them."""

    transcript: Transcript
    end: int
    trim: Trim = NO_TRIM
    floor: int = 0
    """Nothing before this is shown, not even the task."""
    old_tools: bool = True
    summary: StoredSummary | None = None
    marks_gap: bool = False
    """Whether a marker stands for whole exchanges too. One always stands for steps."""

    def trimmed(self, trim: Trim) -> View:
        """The same view, with what a server has refused taken out of it."""
        if trim is NO_TRIM:
            return self
        marks_gap = self.marks_gap or trim.first > self.first
        return replace(self, trim=self.trim | trim, marks_gap=marks_gap)

    @property
    def first(self) -> int:
        return max(self.trim.first, self.floor, self.summary.end if self.summary else 0)

    @property
    def shown_summary(self) -> StoredSummary | None:
        return self.summary if self.summary and self.summary.seq != self.trim.summary else None

    @property
    def exchange(self) -> int:
        return self.transcript.exchange_of(self.end - 1)

    @property
    def task(self) -> set[int]:
        return {i for i in self.transcript.task(self.exchange) if self.floor <= i < self.end}

    @property
    def newest(self) -> int:
        """Where the newest step starts or, before the first, the question."""
        start, index = self.transcript.starts[self.exchange], self.end - 1
        while index > start and self.transcript.messages[index].role != "assistant":
            index -= 1
        return index

    def messages(self) -> Sequence[Message]:
        transcript, first = self.transcript, self.first
        if (
            self.trim is NO_TRIM
            and self.old_tools
            and not (transcript.has_withheld or self.summary)
        ):
            if not first and self.end == len(transcript.messages):
                return transcript.messages
            return transcript.messages[first : self.end]
        shown = self.entries()
        task = [message for index, message in shown.items() if index < first]
        return [*task, *self._gap(), *list(shown.values())[len(task) :]]

    def entries(self) -> dict[int, Message]:
        """The messages of the history that are in view, by index and in order."""
        return dict(self._shown(self.places()))

    def places(self) -> Iterator[int]:
        """The index of every message that may be in view, in order."""
        transcript, first = self.transcript, self.first
        tasks = self.task | transcript.task(transcript.exchange_of(first))
        yield from sorted(index for index in tasks if self.floor <= index < first)
        yield from range(first, self.end)

    def size(self) -> int:
        return size_of(self.messages())

    def older(self) -> dict[int, Message]:
        """The entries that can give way."""
        newest, task = self.newest, self.task
        return {i: each for i, each in self.entries().items() if i < newest and i not in task}

    def shrink(self, room: int) -> Trim:
        """The least further trim that brings what can give way down to `room`."""
        older = self.older()
        excess = size_of(older.values()) - room
        savings = {i: _saving(each) for i, each in older.items() if each.role == "tool"}
        to_save = min(excess, sum(savings.values()) - room // 2)
        results = self.trim.results
        for index, saving in savings.items():
            if to_save > 0 and saving:
                to_save -= saving
                results = index + 1
        return Trim(self.trimmed(Trim(results=results)).cut(room), results)

    def cut(self, room: int) -> int:
        """The first place from which what can give way fits in `room`, or else the last place."""
        older, place = self.older(), self.first
        left = size_of(older.values())
        if left <= room:
            return place
        questions = 0  # What a cut inside an earlier exchange keeps of it.
        for index, message in self.entries().items():
            starts_exchange = self.starts_exchange(index)
            if starts_exchange:
                questions = 0
            if index > place and self.can_cut_at(index):
                place = index
                if left + questions + (0 if starts_exchange else size_of([_GAP])) <= room:
                    break
            if index in older:
                left -= size_of([message])
                questions += size_of([message]) if message.role == "user" else 0
        return place

    def can_cut_at(self, index: int) -> bool:
        """Before an exchange, or before any of its steps but the first. An answer stays with its step."""
        message = self.transcript.messages[index]
        is_step = message.role == "assistant" and bool(message.tool_calls)
        return self.starts_exchange(index) or (is_step and not self.starts_exchange(index - 1))

    def starts_exchange(self, index: int) -> bool:
        return self.transcript.starts[self.transcript.exchange_of(index)] == index

    def _gap(self) -> list[Message]:
        summary, first = self.shown_summary, self.first
        if self.summary and not summary:
            return [_GAP]
        gap = [summary.message] if summary else []
        is_summarised = summary is not None and summary.end == first
        if self.marks_gap or not (is_summarised or self.starts_exchange(first)):
            gap.append(_GAP)
        return gap

    def _shown(self, indexes: Iterable[int]) -> Iterator[tuple[int, Message]]:
        """A reply that is left out takes its calls' results along. A result alone leaves a marker."""
        messages, trim = self.transcript.messages, self.trim
        tools_from = 0 if self.old_tools else self.transcript.starts[self.exchange]
        is_left_out = False
        for index in indexes:
            message = messages[index]
            if message.role == "user":
                is_left_out = bool(message.withheld)
            elif message.role == "assistant":
                is_old_step = index < tools_from and message.tool_calls
                is_left_out = bool(message.withheld or is_old_step)
            elif message.withheld:
                message = withheld_result(message)
            if is_left_out:
                continue
            if index in trim.omitted:
                message = _omit(message, trim.omitted[index])
            if index < trim.results and message.role == "tool" and _saving(message):
                message = self._marker(index, message)
            yield index, message

    def _marker(self, index: int, result: ToolResult) -> ToolResult:
        markers = self.transcript.markers
        if index not in markers:
            markers[index] = ToolResult(result.call_id, result.name, _OLD_RESULT, result.is_error)
        return markers[index]


def _saving(result: Message) -> int:
    """How much room a marker would save. A short result is better kept."""
    size = size_of([result])
    marker = _MESSAGE_BYTES + len(_OLD_RESULT)
    return size - marker if size > 2 * marker else 0


def _omit(message: Message, chars: int | None) -> Message:
    text = _REFUSED if chars == 0 else clip(message.text, chars)
    if message.role == "assistant":
        calls = tuple(
            replace(call, arguments=_NO_ARGUMENTS) if len(call.arguments) > (chars or 0) else call
            for call in message.tool_calls
        )
        return replace(message, text=text, tool_calls=calls, reasoning="", echo=None)
    if has_attachments(message) and chars != 0:
        names = ", ".join(attachment_names(message))
        text = f"{text}\n[Not shown, as the model's server refused it: {names}]".lstrip("\n")
    return replace(message, text=text, images=(), files=())


def attachment_names(message: UserMessage | ToolResult) -> list[str]:
    return [file.name or file.media_type for file in message.files] + ["an image"] * len(
        message.images
    )


def clip(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    return (
        f"{text[:limit]}\n{TRUNCATED} the first {limit:,} of {len(text):,} characters are shown.]"
    )


def estimate_tokens(messages: Iterable[Message]) -> int:
    return size_of(messages) // TOKEN_BYTES


def size_of(messages: Iterable[Message]) -> int:
    size = 0
    for message in messages:
        size += _MESSAGE_BYTES + _bytes(message.text)
        if message.role == "assistant":
            for call in message.tool_calls:
                size += len(call.name) + _bytes(call.arguments)
        elif message.images or message.files:
            size += _IMAGE_BYTES * len(message.images) + sum(map(_file_size, message.files))
    return size


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _file_size(file: Attachment) -> int:
    """How many bytes of text would cost as much. A PDF's pages are guessed from its size."""
    if file.media_type.startswith("text/"):
        return file.size
    return _IMAGE_BYTES * (1 if file.is_image else 1 + file.size // _PDF_PAGE_BYTES)
