"""Going back in a conversation: to before a message, or to before the last model call.

Theory of operation: only the dialogue goes back. The history is cut, and the current state forgets
the answers that went with it. The workflow's state, data and deadlines never go back, so its moves
remain one path through the chart, and whatever is proved of the chart still holds.
"""

from dataclasses import asdict, replace

from agent_fsm.core import events as ev
from agent_fsm.core.errors import BusyError, InputError, RewindError
from agent_fsm.core.ledger import Mark
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.state import ConversationState
from agent_fsm.core.turn import Turn, Unanswered
from agent_fsm.core.visit import Dialogue

# Decisions.


def rewind(conversation: ConversationState, message_id: str, *, force: bool) -> list[ev.Event]:
    message = conversation.ledger.accepted.get(message_id)
    if message is None:
        raise InputError(f"The conversation has no message {message_id!r} to rewind to.")
    if message.text is None:
        raise InputError(f"Can't rewind to {message_id!r}: it is a request, and has no words.")
    _refuse_if_busy(conversation, "rewind")
    if message_id not in conversation.ledger.visible:
        raise InputError(f"Message {message_id!r} has already been rewound.")
    mark = _rewind_point(conversation, message_id)
    cause = _effects_since(conversation, mark) if mark else ""
    if cause and not force:
        raise RewindError(
            f"Can't rewind to message {message_id!r}: since then, {cause}. "
            "force=True rewinds the history all the same, and undoes none of that."
        )
    return [ev.Rewound(bool(cause) or None, message_id=message_id)]


def regeneration(
    conversation: ConversationState, request: ev.MessageAccepted
) -> ev.MessageAccepted:
    """The request, with the options of the message whose model call it repeats."""
    _refuse_if_busy(conversation, "regenerate")
    messages, ledger = conversation.transcript.messages, conversation.ledger
    length, mark = _regeneration_point(conversation)
    has_question = length > 0 and messages[length - 1].role != "assistant"
    if not (has_question or len(messages) in ledger.stops):
        raise InputError(
            "There is nothing to regenerate: the history does not end in a model's answer "
            "to a message, or in an unfinished turn."
        )
    question = next((each for each in reversed(messages) if each.role == "user"), None)
    if has_question and question and question.withheld:
        raise InputError("The last message is withheld, so no model may answer it.")
    replaces_answer = length in ledger.answers
    if mark and replaces_answer and (cause := _effects_since(conversation, mark)):
        raise RewindError(f"The last answer can't be regenerated: with it or since, {cause}.")
    mark = mark or next(filter(None, reversed(ledger.visible.values())), None)
    return _inherit(request, mark.message) if mark and mark.message else request


def _inherit(request: ev.MessageAccepted, original: ev.MessageAccepted) -> ev.MessageAccepted:
    old, new = original.overrides or ev.Overrides(), request.overrides or ev.Overrides()
    if (original.holder and not request.holder) or (old.output_type and not new.output_type):
        raise InputError(
            f"Message {original.message_id!r} was sent with hooks, a model object or an output "
            "type, which are not stored. Pass them to regenerate() too."
        )
    given = {name: value for name, value in asdict(new).items() if value is not None}
    overrides = replace(old, **{"redo": None, **given})
    return replace(
        request,
        metadata=request.metadata or original.metadata,
        overrides=None if overrides == ev.Overrides() else overrides,
    )


def _refuse_if_busy(conversation: ConversationState, verb: str) -> None:
    if conversation.state is not AgentState.READY:
        raise BusyError(
            f"Can't {verb} while the conversation is busy ({conversation.state}). "
            "Wait for its messages, or cancel them."
        )


def _effects_since(conversation: ConversationState, mark: Mark) -> str:
    effects = conversation.ledger.side_effect, conversation.ledger.workflow_change
    return ", and ".join(effect.what for effect in effects if effect.seq > mark.seq)


def _rewind_point(conversation: ConversationState, message_id: str) -> Mark | None:
    """Where a message began. For one that was withdrawn, that is where the next one did, if any has."""
    ledger = conversation.ledger
    later = _visible_from(conversation, message_id)
    marks = (ledger.visible[id] for id in later if not ledger.accepted[id].regenerate)
    return next(filter(None, marks), None)


def _visible_from(conversation: ConversationState, message_id: str) -> list[str]:
    ids = list(conversation.ledger.visible)
    return ids[ids.index(message_id) :]


def _regeneration_point(conversation: ConversationState) -> tuple[int, Mark | None]:
    """How much of the history stays, and how the dialogue stood there, if that is known."""
    messages, ledger = conversation.transcript.messages, conversation.ledger
    length = len(messages)
    stop, last = ledger.stops.get(length), messages[-1] if messages else None
    if last and last.role == "assistant" and last.interrupted:
        return length - 1, stop
    if stop is None and length - 1 in ledger.answers:
        return length - 1, ledger.answers[length - 1]
    return length, stop


# Folds.


def apply_rewind(conversation: ConversationState, event: ev.Rewound) -> None:
    ledger, visit = conversation.ledger, conversation.visit
    mark = _rewind_point(conversation, event.message_id)
    for id in _visible_from(conversation, event.message_id):
        began = ledger.visible[id]
        if began is None or (mark and began.seq >= mark.seq):
            del ledger.visible[id]
    if mark is None:
        return
    _cut(conversation, mark.length)
    ledger.stops = {end: stop for end, stop in ledger.stops.items() if stop.seq < mark.seq}
    if visit is None:
        return
    if ledger.workflow_change.seq > mark.seq:
        # What the user was asked no longer stands, so the state must ask again before they can confirm.
        visit.dialogue, visit.answered_at = Dialogue.NOT_PROMPTED, None
    else:
        visit.dialogue, visit.answered_at = mark.dialogue, mark.answered_at
        conversation.answer = mark.answer
        visit.end_turn()
    # Unfinished branches may have a rewound message as their task. Starting over must repeat nothing.
    if visit.fan_out and ledger.side_effect.seq < mark.seq < visit.fan_out.start.seq:
        visit.fan_out = None


def begin_regeneration(conversation: ConversationState, turn: Turn) -> None:
    """Take the last reply out of the history, and have a new turn stand where its model call did."""
    ledger, transcript, visit = conversation.ledger, conversation.transcript, conversation.visit
    length, mark = _regeneration_point(conversation)
    if mark and ledger.workflow_change.seq > mark.seq:
        mark = None
    if visit and mark and length in ledger.answers:
        visit.answered_at = None  # Only a message that follows the new answer can confirm it.
        conversation.answer = mark.answer
    _cut(conversation, length)
    turn.start = length
    if length and transcript.messages[-1].role != "assistant":
        turn.unanswered = (mark and mark.unanswered) or Unanswered.MESSAGE
        turn.follows_reply = transcript.unanswered().start > transcript.starts[-1]
    if visit and mark:
        visit.dialogue = mark.dialogue
    if visit and turn.unanswered and visit.dialogue is Dialogue.ANSWERED:
        visit.dialogue = Dialogue.PROMPTED


def _cut(conversation: ConversationState, length: int) -> None:
    conversation.transcript.cut(length, conversation.seq)
    conversation.ledger.cut(length)
