"""What to take out of view when a server refuses a request for its size or its content.

Theory of operation: a refusal seldom says which part is at fault, and the first request that is
taken gives the answer. So the suspects are tried in an order, those that cost least to lose first.
Each try starts again from the refused view, and only the one that gets a reply is kept. The task is
never a suspect: if it is what the server refuses, every try fails, and so does its turn.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

from agent_fsm.core import events as ev
from agent_fsm.core.errors import ContentFilterError, ContextOverflowError, ModelError
from agent_fsm.core.messages import Message, has_attachments
from agent_fsm.core.transcript import NO_TRIM, Transcript, Trim
from agent_fsm.core.turn import Turn
from agent_fsm.core.view import TOKEN_BYTES, View, size_of

MAX_TRIES = 24
"""Further requests in one step."""
_FRACTIONS = (2, 4, 8, 32, 256)
_ONE_BY_ONE = 3
_SHORTEST_CUT = 50
_SMALLEST_CONTEXT = 2000 * TOKEN_BYTES


def next_trim(view: View, turn: Turn, model: str, error: ModelError) -> list[ev.Event]:
    """The next trim to try, if there is one. `view` is without any of this step's tries."""
    transcript, tried = view.transcript, turn.attempts.trims
    if len(tried) >= MAX_TRIES:
        return []
    # A refusal of another kind means that the try before it cured something, so that one stays.
    kind = type(error).__name__
    cures = [transcript.trim_of(each) for each in tried if each.refusal != kind]
    cure = cures[-1] if cures else NO_TRIM
    view = view.trimmed(cure)
    refused = view.messages()
    new = transcript.unanswered().start
    for suspect in _suspects(view, turn, model, error):
        if view.trimmed(suspect).messages() == refused:
            continue
        # A server may refuse by mistake, and that must not cost what it has taken before.
        is_old = suspect.first or suspect.results or min(suspect.omitted, default=new) < new
        tries_unchanged = is_old and type(error) is ModelError
        for trim in [cure, cure | suspect] if tries_unchanged else [cure | suspect]:
            event = _event(transcript, trim, model, kind, turn.id)
            if event not in tried:
                return [event]
    return []


def _event(
    transcript: Transcript, trim: Trim, model: str, refusal: str, turn_id: str
) -> ev.ContextTrimmed:
    return ev.ContextTrimmed(
        model,
        transcript.exchange_of(trim.first),
        first=trim.first or None,
        results=trim.results or None,
        omitted=tuple(ev.Omission(*each) for each in trim.omitted.items()) or None,
        summary=trim.summary or None,
        refusal=refusal,
        message_id=turn_id,
    )


def _suspects(view: View, turn: Turn, model: str, error: ModelError) -> Iterator[Trim]:
    if isinstance(error, ContextOverflowError):
        return chain(_history(view), _newest_step(view), [view.shrink(0) | _no_summary(view)])
    was_answered = error.partial_text or error.usage.output_tokens
    is_filtered = isinstance(error, ContentFilterError) and error.status
    if (type(error) is ModelError or is_filtered) and not was_answered:
        return _content(view, turn, model, error)
    return iter(())


def _history(view: View) -> Iterator[Trim]:
    """Less and less of what is old, until what is left of it is too small to matter."""
    older, whole = size_of(view.older().values()), view.size()
    for fraction in _FRACTIONS:
        if older // fraction >= (whole - older) // 20:
            yield view.shrink(older // fraction)
    yield view.shrink(0)


def _newest_step(view: View) -> Iterator[Trim]:
    """It does not fit even alone, so its longest parts are cut, and share the room with the history."""
    newest, task = view.newest, view.task
    step = {i: each for i, each in view.entries().items() if i >= newest and i not in task}
    lengths = {index: _longest_part(message) for index, message in step.items()}
    for fraction in _FRACTIONS if step else ():
        chars = max(max(lengths.values()) // fraction, _SHORTEST_CUT)
        long = [i for i, each in step.items() if lengths[i] > chars or has_attachments(each)]
        if long:
            yield view.shrink(size_of(step.values()) // fraction // 2) | _without(long, chars)


def _longest_part(message: Message) -> int:
    calls = message.tool_calls if message.role == "assistant" else ()
    return max(map(len, [message.text, *(call.arguments for call in calls)]))


def _no_summary(view: View) -> Trim:
    return Trim(summary=view.summary.seq) if view.summary else NO_TRIM


def _content(view: View, turn: Turn, model: str, error: ModelError) -> Iterator[Trim]:
    transcript, task = view.transcript, view.task
    shown = {index: each for index, each in view.entries().items() if index not in task}
    unanswered = transcript.unanswered()
    new = [index for index in unanswered if index in shown]
    attached = [index for index, message in shown.items() if has_attachments(message)]
    linked = [i for i, message in shown.items() if has_attachments(message) and message.images]

    yield _without([index for index in new if index in attached], None)
    yield from _each_then_all(linked, None)  # A URL that was good may have expired since.
    yield _without(attached, None)
    if error.status in (None, 404):  # Nothing says that the request's text was read.
        return

    left_over = [index for index in new if index < turn.start]
    yield from _each_then_all(left_over, 0)
    if type(error) is ModelError and view.size() > _SMALLEST_CONTEXT:
        # It may be an overflow in words that we don't know.
        yield view.shrink(size_of(view.older().values()) // 2)
    yield from _each_then_all([index for index in new if index >= turn.start], 0)
    everything_new = _without(attached, None) | _without(new, 0)
    yield everything_new
    if (
        new
        and shown.keys() >= {unanswered.start - 1}
        and transcript.messages[new[0]].role == "tool"
    ):
        everything_new |= _without([unanswered.start - 1], 0)  # The calls' arguments.
        yield everything_new
    if view.summary and view.summary.made_at >= unanswered.start:
        yield _no_summary(view)

    # Text that this model has taken before is suspected only once it has refused two turns running.
    # Otherwise one message that is refused in the light of its history would cost that history.
    if unanswered.start < turn.start or transcript.replied_by != model:
        yield Trim(results=view.newest)
        yield from _history(view)
        yield _no_summary(view)
        yield view.shrink(0) | everything_new | _no_summary(view)


def _each_then_all(indexes: Sequence[int], chars: int | None) -> Iterator[Trim]:
    if len(indexes) <= _ONE_BY_ONE:
        yield from (_without([index], chars) for index in indexes)
    yield _without(indexes, chars)


def _without(indexes: Sequence[int], chars: int | None) -> Trim:
    return Trim(omitted=dict.fromkeys(indexes, chars))
