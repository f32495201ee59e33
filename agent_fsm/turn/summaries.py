"""The rolling summary."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from agent_fsm.agents.memory import Summary, clip, estimate_tokens, recall
from agent_fsm.core import events as ev
from agent_fsm.core.errors import CallbackError, Failure, ModelError, TurnCancelledError
from agent_fsm.core.messages import Message, UserMessage, has_attachments, well_formed
from agent_fsm.models.base import Model, Request
from agent_fsm.models.providers import resolve_model
from agent_fsm.turn.hooks import apply_hooks
from agent_fsm.turn.retries import complete
from agent_fsm.turn.run import Run

_INSTRUCTIONS = (
    "Summarise this conversation for the assistant that will continue it. Keep every fact, name, number, "
    "decision and open request, and say which tools were run and what they did. Write only the summary."
)
_MESSAGE_CHARS = 8000
_LEAST_PIECE = 2000


class _NoSink:
    def text(self, delta: str, /) -> None:
        pass

    reasoning = text


async def summarise(run: Run, policy: Summary, model: Model) -> None:
    """Fold old exchanges into the summary if the time has come."""
    transcript = run.conversation.transcript
    first, end = transcript.summarised, len(transcript.starts) - 1 - policy.keep_turns
    at_question = len(transcript.messages) - 1 == transcript.starts[-1]
    if (
        end <= first
        or not at_question
        or estimate_tokens(recall(transcript, policy, "")[0]) <= policy.after_tokens
    ):
        return
    # A backlog, left by failures or an import, goes in pieces: all at once it might never fit.
    lines = [transcript.summary.text] if transcript.summary else []
    size, upto = 0, first
    while upto < end and size // 4 <= max(2 * policy.after_tokens, _LEAST_PIECE):
        exchange = list(_lines(transcript.shown(upto)))
        lines += exchange
        size += sum(map(len, exchange))
        upto += 1
    writer = resolve_model(policy.model) if policy.model else model
    request = Request(_INSTRUCTIONS, (UserMessage("\n\n".join(lines)),))
    event: ev.Event
    try:
        request = await _checked(run, request)
        completion = await complete(run, writer, request, _NoSink())
        if not (text := completion.message.text.strip()):
            raise ModelError("The summary was empty.")
        event = ev.HistorySummarised(
            well_formed(text), upto, completion.usage, message_id=run.turn.id
        )
    except (ModelError, CallbackError, TurnCancelledError) as error:
        event = ev.SummaryFailed(Failure.of(error), message_id=run.turn.id)
    run.record(event)
    await run.save()


async def _checked(run: Run, request: Request) -> Request:
    """The request as the `before_model` hooks leave it. It still has to ask for a summary."""
    passed = await apply_hooks(run, "before_model", request)
    if _INSTRUCTIONS in passed.instructions:
        return passed
    return replace(passed, instructions=f"{passed.instructions}\n\n{_INSTRUCTIONS}")


def _lines(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        if message.text:
            speaker = f"result of {message.name}" if message.role == "tool" else message.role
            yield f"{speaker}: {clip(message.text, _MESSAGE_CHARS)}"
        if has_attachments(message):
            names = [file.name or file.media_type for file in message.files]
            yield f"attached: {', '.join([*names, *['an image'] * len(message.images)])}"
        if message.role == "assistant":
            yield from (
                f"assistant calls {c.name}: {clip(c.arguments, _MESSAGE_CHARS)}"
                for c in message.tool_calls
            )
