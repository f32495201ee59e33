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
from agent_fsm.core.messages import has_attachments
from agent_fsm.core.transcript import NO_TRIM, Trim
from agent_fsm.core.turn import Turn
from agent_fsm.core.view import TOKEN_BYTES, View, size_of

MAX_TRIES = 20
"""Further requests in one step."""
_FRACTIONS = (2, 4, 8, 32, 256)
_ONE_BY_ONE = 3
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
    for suspect in _suspects(view, turn, model, error):
        if view.trimmed(suspect).entries() == view.entries():
            continue
        trim = cure | suspect
        event = ev.ContextTrimmed(
            model,
            transcript.exchange_of(trim.first),
            first=trim.first or None,
            results=trim.results or None,
            omitted=tuple(ev.Omission(*each) for each in trim.omitted.items()) or None,
            refusal=kind,
            message_id=turn.id,
        )
        if event not in tried:
            return [event]
    return []


def _suspects(view: View, turn: Turn, model: str, error: ModelError) -> Iterator[Trim]:
    if isinstance(error, ContextOverflowError):
        return chain(_history(view), _newest_results(view))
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


def _newest_results(view: View) -> Iterator[Trim]:
    """They don't fit even alone, so they are cut short, and share the room with the history."""
    newest = view.newest
    results = {i: each for i, each in view.entries().items() if i > newest and each.role == "tool"}
    longest = max((len(result.text) for result in results.values()), default=0)
    for fraction in _FRACTIONS if results else ():
        chars = max(longest // fraction, 500)
        omitted = {
            index: chars
            for index, result in results.items()
            if len(result.text) > chars or has_attachments(result)
        }
        if omitted:
            room = size_of(results.values()) // fraction // 2
            yield view.shrink(room) | Trim(omitted=omitted)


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

    # Text that this model has taken before is suspected only once it has refused two turns running.
    # Otherwise one message that is refused in the light of its history would cost that history.
    if unanswered.start < turn.start or transcript.replied_by != model:
        yield Trim(results=view.newest)
        yield from _history(view)
        yield view.shrink(0) | everything_new


def _each_then_all(indexes: Sequence[int], chars: int | None) -> Iterator[Trim]:
    if len(indexes) <= _ONE_BY_ONE:
        yield from (_without([index], chars) for index in indexes)
    yield _without(indexes, chars)


def _without(indexes: Sequence[int], chars: int | None) -> Trim:
    return Trim(omitted=dict.fromkeys(indexes, chars))
