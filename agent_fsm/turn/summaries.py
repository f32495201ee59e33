"""The rolling summary."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from agent_fsm.agents.memory import Summary, recall, summary_end
from agent_fsm.core import events as ev
from agent_fsm.core.errors import (
    CallbackError,
    ContentFilterError,
    ContextOverflowError,
    Failure,
    ModelError,
    RefusalError,
    TurnCancelledError,
)
from agent_fsm.core.messages import Message, UserMessage, has_attachments, well_formed
from agent_fsm.core.transcript import SUMMARY_HEADING
from agent_fsm.core.usage import NO_USAGE, Usage
from agent_fsm.core.view import TOKEN_BYTES, View, attachment_names
from agent_fsm.models.base import Completion, Model, ModelSettings, NoSink, Request
from agent_fsm.models.providers import resolve_model
from agent_fsm.models.records import record_of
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
_MAX_REFUSALS = 30
_PASSED_OVER = "[A part that the server refused to summarise is left out.]"
_SETTINGS = ModelSettings(extra_body={"cache_control": None})
"""No later request begins as this one does, so writing it to a cache would only cost more."""


class _Backlog:
    """All that is to be summarised, as one text that is read in pieces."""

    def __init__(self, view: View) -> None:
        shown = view.shown_summary
        self.summary = shown.message.text.removeprefix(SUMMARY_HEADING) if shown else ""
        """That of all before `position`."""
        self.text = ""
        self.position = 0
        self.request: ev.RequestRecord | None = None
        """The record of the latest call, until an event has taken it."""
        self._offsets = [0]
        self._indexes = [view.first]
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
    trim = transcript.trim(model.name)
    for tried in run.turn.attempts.trims[-1:]:
        if tried.refusal == ContextOverflowError.__name__:
            trim |= transcript.trim_of(tried)
    # What the model had no room for is still summarised, but not what its server refused.
    view = recall(transcript, policy).trimmed(
        replace(transcript.trim(model.name), first=0, results=0)
    )
    end = summary_end(view, policy, trim.first)
    if end is None:
        return
    backlog = _Backlog(view)
    await backlog.load(run, view, end)
    writer = resolve_model(policy.model) if policy.model else model
    try:
        await _fold(run, writer, backlog, max(2 * policy.after_tokens * TOKEN_BYTES, _LEAST_PIECE))
    except (ModelError, CallbackError, TurnCancelledError) as error:
        usage = error.usage if isinstance(error, ModelError) else None
        run.record(
            ev.SummaryFailed(Failure.of(error), usage, backlog.request, message_id=run.turn.id)
        )
        await run.save()
    check_budgets(run)


async def _fold(run: Run, writer: Model, backlog: _Backlog, largest: int) -> None:
    """Each piece gives a summary of its own, so that a crash or a limit loses no more than one.

    A piece that is refused is halved. The smallest one whose content is still refused is passed over.
    """
    size, refusals = largest, 0
    while piece := backlog.piece(size):
        check_budgets(run)
        try:
            completion = await _write(run, writer, backlog, piece)
        except (ContextOverflowError, ContentFilterError, RefusalError) as error:
            size, refusals = len(piece) // 2, refusals + 1
            is_overflow = isinstance(error, ContextOverflowError)
            may_pass_over = not is_overflow and len(piece) < len(backlog.text) // 2
            if refusals > _MAX_REFUSALS or (size < _SMALLEST_PIECE and not may_pass_over):
                raise
            if error.usage.total_tokens:
                run.record(ev.UsageAdded(error.usage, message_id=run.turn.id))
            if is_overflow:
                largest = size
            elif size < _SMALLEST_PIECE:
                await _record(run, backlog, piece, f"{backlog.summary}\n{_PASSED_OVER}", NO_USAGE)
                size = largest
        else:
            await _record(run, backlog, piece, completion.message.text, completion.usage)


async def _record(run: Run, backlog: _Backlog, piece: str, text: str, usage: Usage) -> None:
    transcript = run.conversation.transcript
    backlog.summary, end = well_formed(text.strip()), backlog.advance(piece)
    exchanges = transcript.exchange_of(end)
    first = None if transcript.starts[exchanges] == end else end
    request, backlog.request = backlog.request, None
    run.record(
        ev.HistorySummarised(
            backlog.summary, exchanges, usage, first, request, message_id=run.turn.id
        )
    )
    await run.save()


async def _write(run: Run, writer: Model, backlog: _Backlog, piece: str) -> Completion:
    text = f"{SUMMARY_HEADING}{backlog.summary}\n\n{piece}" if backlog.summary else piece
    request = Request(_INSTRUCTIONS, (UserMessage(text.rstrip() or "."),), settings=_SETTINGS)
    request = await _checked(run, request)
    backlog.request = record_of(run.conversation, writer.name, request)
    completion = await complete(run, writer, request, NoSink())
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
