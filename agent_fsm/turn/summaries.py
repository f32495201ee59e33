"""The rolling summary."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from agent_fsm.agents.memory import Summary, recall, summary_end
from agent_fsm.core import events as ev
from agent_fsm.core.errors import (
    CallbackError,
    ContextOverflowError,
    Failure,
    ModelError,
    TurnCancelledError,
)
from agent_fsm.core.messages import Message, UserMessage, has_attachments, well_formed
from agent_fsm.core.transcript import Trim
from agent_fsm.core.view import TOKEN_BYTES, View, attachment_names
from agent_fsm.models.base import Completion, Model, Request
from agent_fsm.models.providers import resolve_model
from agent_fsm.turn.budgets import check_budgets
from agent_fsm.turn.hooks import apply_hooks
from agent_fsm.turn.request import with_content
from agent_fsm.turn.retries import complete
from agent_fsm.turn.run import Run

_INSTRUCTIONS = (
    "Summarise this conversation for the assistant that will continue it. Keep every fact, name, number, "
    "decision and open request, and say which tools were run and what they did. Write only the summary."
)
_LEAST_PIECE = 8000 * TOKEN_BYTES
"""Below this, a longer text is split only if the writer's context is too small for it."""
_SMALLEST_PIECE = 500


class _NoSink:
    def text(self, delta: str, /) -> None:
        pass

    reasoning = text


class _Backlog:
    """All that is to be summarised, as one text that is read in pieces."""

    def __init__(self, start: int) -> None:
        self.text = ""
        self.position = 0
        self._offsets = [0]
        self._indexes = [start]
        """With `_offsets`, each place where the history can be cut, and where that is in the text."""

    async def load(self, run: Run, view: View, end: int) -> None:
        parts, length = [], 0
        for index, message in view.entries().items():
            if index >= end:
                break
            if index > view.first and view.can_cut_at(index):
                self._offsets.append(length)
                self._indexes.append(index)
            for line in _lines(message, await _full_text(run, message)):
                parts.append(f"{line}\n\n")
                length += len(parts[-1])
        self.text = "".join(parts)
        self._offsets.append(length)
        self._indexes.append(end)

    def piece(self, size: int) -> str:
        """The next piece. It ends where the history can be cut, or else between words."""
        start, limit = self.position, self.position + size
        place = self._offsets[bisect_right(self._offsets, limit) - 1]
        if place <= start:
            space = max(self.text.rfind(blank, start + size // 2, limit) for blank in " \n")
            place = space + 1 or limit
        return self.text[start:place]

    def advance(self, piece: str) -> int:
        """Move past a piece, and return the index before which the history has been read."""
        self.position += len(piece)
        return self._indexes[bisect_right(self._offsets, self.position) - 1]


async def summarise(run: Run, policy: Summary, model: Model) -> None:
    """Fold what is old into the summary if the time has come."""
    transcript = run.conversation.transcript
    # What the model had no room for is still summarised, but not what its server refused.
    view = recall(transcript, policy).trimmed(Trim(omitted=transcript.trim(model.name).omitted))
    end = summary_end(view, policy)
    if end is None:
        return
    backlog = _Backlog(view.first)
    await backlog.load(run, view, end)
    writer = resolve_model(policy.model) if policy.model else model
    try:
        await _fold(run, writer, backlog, max(2 * policy.after_tokens * TOKEN_BYTES, _LEAST_PIECE))
    except (ModelError, CallbackError, TurnCancelledError) as error:
        usage = error.usage if isinstance(error, ModelError) else None
        run.record(ev.SummaryFailed(Failure.of(error), usage, message_id=run.turn.id))
        await run.save()
    check_budgets(run)


async def _fold(run: Run, writer: Model, backlog: _Backlog, size: int) -> None:
    """Each piece gives a summary of its own, so that a crash or a limit loses no more than one."""
    transcript = run.conversation.transcript
    while piece := backlog.piece(size):
        check_budgets(run)
        try:
            completion = await _write(run, writer, piece)
        except ContextOverflowError:
            size = len(piece) // 2
            if size < _SMALLEST_PIECE:
                raise
            continue
        text, end = well_formed(completion.message.text.strip()), backlog.advance(piece)
        exchanges = transcript.exchange_of(end)
        first = None if transcript.starts[exchanges] == end else end
        run.record(
            ev.HistorySummarised(text, exchanges, completion.usage, first, message_id=run.turn.id)
        )
        await run.save()


async def _write(run: Run, writer: Model, piece: str) -> Completion:
    summary = run.conversation.transcript.summary
    text = f"{summary.message.text}\n\n{piece}" if summary else piece
    request = await _checked(run, Request(_INSTRUCTIONS, (UserMessage(text.rstrip() or "."),)))
    completion = await complete(run, writer, request, _NoSink())
    if not completion.message.text.strip():
        raise ModelError("The summary was empty.", usage=completion.usage)
    return completion


async def _checked(run: Run, request: Request) -> Request:
    """The request as the `before_model` hooks leave it. It still has to ask for a summary."""
    passed = await apply_hooks(run, "before_model", request)
    if _INSTRUCTIONS in passed.instructions:
        return passed
    return replace(passed, instructions=f"{passed.instructions}\n\n{_INSTRUCTIONS}")


async def _full_text(run: Run, message: Message) -> str:
    """A message's text, with that of its text files."""
    if not has_attachments(message):
        return message.text
    files = tuple(file for file in message.files if file.media_type.startswith("text/"))
    (loaded,) = await with_content(run, [replace(message, files=files)])
    return loaded.text


def _lines(message: Message, text: str) -> Iterator[str]:
    if text:
        speaker = f"result of {message.name}" if message.role == "tool" else message.role
        yield f"{speaker}: {text}"
    if has_attachments(message):
        yield f"attached: {', '.join(attachment_names(message))}"
    if message.role == "assistant":
        yield from (f"assistant calls {c.name}: {c.arguments}" for c in message.tool_calls)
