"""Which events an input or an ending calls for. Each function only reads the conversation.

What one of them returns is appended whole or not at all, so the lifecycle always agrees with the
queue and the turn.
"""

from collections.abc import Iterable

from agent_fsm.core import edits, lifecycle
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import (
    AgentError,
    BusyError,
    Failure,
    InputError,
    QueueFullError,
    ReusedIdError,
    TurnCancelledError,
)
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import ToolCall, ToolResult, well_formed
from agent_fsm.core.turn import Turn

DENIAL = "Not run: approval was denied."
"""How the result of a denied call begins."""
TURN_ENDED = "Not run: the turn ended"


def work_in_hand(conversation: Conversation) -> ev.MessageAccepted | None:
    """The message that makes a conversation busy, and that a cancel or an interrupt is aimed at.

    A deadline that is only waiting for its turn doesn't count: it goes first whatever comes.
    """
    if conversation.turn:
        return conversation.turn.message
    waiting = conversation.queue.waiting.values()
    return next((message for message in waiting if not message.is_deadline), None)


def accept(
    conversation: Conversation, message: ev.MessageAccepted, max_queue: int | None
) -> list[ev.Event]:
    """Take a message in, unless it has been taken before."""
    if conversation.knows(message.message_id):
        # A preview has no record of the past, and is given only ids of our own.
        _refuse_if_other(conversation.ledger.accepted.get(message.message_id, message), message)
        return []
    if message.regenerate:
        message = edits.regeneration(conversation, message)
    state, waiting = conversation.state, conversation.queue.waiting
    busy_with = work_in_hand(conversation)
    if busy_with and message.when_busy == "reject":
        raise BusyError(
            f"The conversation is busy ({state}), so the message was rejected. Send it again later."
        )
    if max_queue is not None and len(waiting) >= max_queue:
        raise QueueFullError(
            f"The queue already holds {max_queue} messages. Send this one later, or raise max_queue."
        )
    events: list[ev.Event] = []
    if busy_with and message.when_busy == "interrupt":
        events += cancel(conversation, [busy_with.message_id], "Interrupted by a newer message.")
        if conversation.turn is None and len(waiting) == 1:
            state = AgentState.READY
    elif message.move and conversation.turn and conversation.turn.branches:
        # A move does not wait for branches.
        events += _end_pause(conversation, conversation.turn.id)
    events.append(message)
    if state is AgentState.READY:
        events += lifecycle.fire(state, "enqueue", message_id=message.message_id)
    return events


def _refuse_if_other(first: ev.MessageAccepted, again: ev.MessageAccepted) -> None:
    # Format 1 kept an image's bytes in a data URL, where the same message now has a file.
    is_inline = any(url.startswith("data:") for url in first.images or ())
    if (first.role, first.regenerate, first.move) != (again.role, again.regenerate, again.move):
        other = "another request"
    elif first.text != again.text:
        other = "a message with other text"
    elif (first.images, first.files) != (again.images, again.files) and not is_inline:
        other = "a message with other attachments"
    else:
        return
    raise ReusedIdError(
        f"The id {again.message_id!r} has been used for {other}. Give this one an id of its own."
    )


def cancel(conversation: Conversation, message_ids: Iterable[str], reason: str) -> list[ev.Event]:
    """Withdraw those of the messages that wait, and ask the turn to end if it is one of them."""
    turn, waiting = conversation.turn, conversation.queue.waiting
    chosen = dict.fromkeys(message_ids)
    withdrawn = [id for id in chosen if id in waiting or (turn and id in turn.joined)]
    error = Failure.of(TurnCancelledError(reason))
    events: list[ev.Event] = []
    for id in withdrawn:
        events += keep_deadline(conversation, waiting.get(id))
        events.append(ev.TurnEnded(ev.Status.CANCELLED, error, message_id=id))
    if turn is None and withdrawn and len(withdrawn) == len(waiting):
        events += lifecycle.fire(conversation.state, "cancel", message_id=withdrawn[-1])
    elif turn and turn.id in chosen and turn.cancel_reason is None:
        events.append(ev.CancelRequested(error.message, message_id=turn.id))
        events += deny_pending(conversation, error.message)
    return events


def keep_deadline(conversation: Conversation, message: ev.MessageAccepted | None) -> list[ev.Event]:
    """A message is ending early. If it is a deadline whose move is not made, set that again."""
    last = conversation.visit.schedule if conversation.visit else None
    if last and message and conversation.is_live_deadline(message.move):
        return [ev.DeadlineSet(last.trigger, last.at, last.schedule, message_id=message.message_id)]
    return []


def decide(conversation: Conversation, decisions: list[ev.ApprovalDecided]) -> list[ev.Event]:
    """Record decisions, and let the turn go on once a step, or a branch, has all of its own."""
    turn = conversation.turn
    pending = [request.id for request in turn.pending_approvals] if turn else []
    for decision in decisions:
        if decision.approval_id not in pending:
            raise InputError(
                f"No call is waiting for approval {decision.approval_id!r}: it is unknown or "
                f"already decided. Waiting now: {', '.join(pending) or 'none'}."
            )
    if turn is None or not decisions:
        return []
    decided = {decision.approval_id for decision in decisions}
    is_free = [
        all(request.id in decided for request in each.pending_approvals)
        for each in turn.waiting.values()
    ]
    goes_on = any(is_free) if turn.branches else all(is_free)
    return [*decisions, *(_end_pause(conversation, turn.id) if goes_on else ())]


def watch_children(conversation: Conversation, now: float) -> list[ev.Event]:
    """Have a paused turn woken for its children's next deadline or, if that has passed, wake it."""
    turn = conversation.turn
    if turn is None or conversation.state is not AgentState.AWAITING_APPROVAL:
        return []
    expires = min((each.expires for each in turn.waiting.values() if each.expires), default=None)
    if expires is None:
        return []
    if expires <= now:
        return [*withdraw_expired(turn, now), *_end_pause(conversation, turn.id)]
    is_sooner = conversation.timer is None or expires < conversation.timer
    return [ev.TimerSet(expires, message_id=turn.id)] if is_sooner else []


def withdraw_expired(turn: Turn, now: float) -> list[ev.Event]:
    """Branches wait each for itself. The calls of a step are asked for together, so all of them go."""
    return [
        ev.ApprovalsWithdrawn(id, message_id=turn.id)
        for id, each in turn.waiting.items()
        if turn.calls or (each.expires and each.expires <= now)
    ]


def _end_pause(conversation: Conversation, turn_id: str) -> list[ev.Event]:
    """Children that run watch their own deadlines, so the timer goes back to the workflow's."""
    if conversation.state is not AgentState.AWAITING_APPROVAL:
        return []
    events = lifecycle.fire(conversation.state, "decide", message_id=turn_id)
    deadline = conversation.visit.deadline if conversation.visit else None
    own = deadline.at if deadline else None
    return events if conversation.timer == own else [*events, ev.TimerSet(own, message_id=turn_id)]


def deny_pending(conversation: Conversation, reason: str) -> list[ev.Event]:
    turn = conversation.turn
    if turn is None:
        return []
    denials = [
        ev.ApprovalDecided(request.id, False, reason, message_id=turn.id)
        for request in turn.pending_approvals
    ]
    return decide(conversation, denials)


def take(
    conversation: Conversation,
    message_id: str,
    owner: str,
    *,
    alone: bool = False,
    checks: bool = False,
) -> list[ev.Event]:
    """Become the owner of a message's turn, new or unfinished."""
    if conversation.turn:
        return [ev.TurnResumed(owner, alone or None, checks or None, message_id=message_id)]
    dequeue = lifecycle.fire(conversation.state, "dequeue", message_id=message_id)
    return [*dequeue, ev.TurnStarted(owner, checks or None, message_id=message_id)]


def outcome(message_id: str, error: AgentError | None) -> ev.TurnEnded:
    if error is None:
        return ev.TurnEnded(ev.Status.ANSWERED, message_id=message_id)
    status = ev.Status.CANCELLED if isinstance(error, TurnCancelledError) else ev.Status.FAILED
    return ev.TurnEnded(status, Failure.of(error), message_id=message_id)


def refusal(call: ToolCall, text: str) -> ToolResult:
    return ToolResult(call.id, call.name, well_formed(text), is_error=True)


def unknown_outcome(call: ToolCall, cause: str) -> ToolResult:
    advice = "It may or may not have taken effect, so check before repeating it."
    return refusal(call, f"Outcome unknown: {cause} {advice}")


def end(conversation: Conversation, error: AgentError | None = None) -> list[ev.Event]:
    """Give the turn's messages their outcome, and a result to whatever it left open."""
    turn, state = conversation.turn, conversation.state
    assert turn, "there is no turn to end"
    ending = outcome(turn.id, error)
    events: list[ev.Event] = []
    for call in turn.calls.values():
        if call.is_running:
            cause = f"the turn ended ({ending.status}) while the tool was running."
            events.append(ev.ToolFinished(unknown_outcome(call.call, cause), message_id=turn.id))
        elif call.result is None:
            result = refusal(call.call, f"{TURN_ENDED} ({ending.status}) first.")
            events.append(ev.ToolFinished(result, message_id=turn.id))
    action = conversation.visit.running if conversation.visit else None
    if action:
        events.append(
            ev.ActionFinished(action.kind, None, ending.error, action.parent, message_id=turn.id)
        )
    if ending.status is ev.Status.FAILED and state is AgentState.PROCESSING:
        events += lifecycle.fire(state, "fail", message_id=turn.id, error=ending.error)
        state = AgentState.ERROR
    events += [outcome(id, error) for id in turn.joined]
    return [*events, ending, *_leave_turn(conversation, state, ending)]


def _leave_turn(
    conversation: Conversation, state: AgentState, ending: ev.TurnEnded
) -> list[ev.Event]:
    """The lifecycle's way from the end of a turn to the next message, or to Ready."""
    following = next(iter(conversation.queue.waiting), None)
    if ending.status is ev.Status.ANSWERED:
        trigger = "next_message" if following else "finish"
        return lifecycle.fire(state, trigger, message_id=ending.message_id)
    trigger = "cancel" if ending.status is ev.Status.CANCELLED else "recover"
    events = lifecycle.fire(state, trigger, message_id=ending.message_id)
    if following:
        events += lifecycle.fire(AgentState.READY, "enqueue", message_id=following)
    return events
