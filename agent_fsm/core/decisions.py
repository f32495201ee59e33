"""Which events an input or an ending calls for. Each function reads a conversation and changes nothing.

What one of them returns is appended whole or not at all, so the lifecycle never disagrees with the
queue and the turn. Every lifecycle move in the library is made by `moves`.
"""

from collections.abc import Iterable

from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, BusyError, Failure, InputError, QueueFullError, TurnCancelledError
from agent_fsm.core.lifecycle import LIFECYCLE, AgentState
from agent_fsm.core.messages import ToolCall, ToolResult

DEADLINE_PASSED = "The deadline passed before anyone decided."


def moves(state: str, *triggers: str, message_id: str | None = None, error: Failure | None = None) -> list[ev.Event]:
    """Fire triggers on the lifecycle chart, one after another. An illegal one raises."""
    changes: list[ev.Event] = []
    source = str(state)
    for trigger in triggers:
        target = LIFECYCLE.fire(source, trigger)
        cause = error if trigger == "fail" else None
        changes.append(ev.StateChanged(source, trigger, target, cause, message_id=message_id))
        source = target
    return changes


def accept(conversation: Conversation, message: ev.MessageAccepted, max_queue: int | None) -> list[ev.Event]:
    """Take a message in, unless it has been taken before."""
    state, turn = conversation.state, conversation.turn
    if conversation.knows(message.message_id):
        return []
    if message.when_busy == "reject" and state is not AgentState.READY:
        raise BusyError(f"The conversation is busy ({state}), so the message was rejected. Send it again later.")
    if max_queue is not None and len(conversation.queue.waiting) >= max_queue:
        raise QueueFullError(f"The queue already holds {max_queue} messages. Send this one later, or raise max_queue.")
    if state is AgentState.READY:
        return [message, *moves(state, "enqueue", message_id=message.message_id)]
    if message.when_busy == "interrupt" and (current := conversation.current):
        ending = cancel(conversation, [current.message_id], "Interrupted by a newer message.")
        emptied = turn is None and len(conversation.queue.waiting) == 1
        return [
            *ending,
            message,
            *(moves(AgentState.READY, "enqueue", message_id=message.message_id) if emptied else []),
        ]
    return [message]


def cancel(conversation: Conversation, message_ids: Iterable[str], reason: str) -> list[ev.Event]:
    """Withdraw those of the messages that wait, and ask the turn to end if it is one of them."""
    turn, waiting = conversation.turn, conversation.queue.waiting
    chosen = dict.fromkeys(message_ids)
    withdrawn = [id for id in chosen if id in waiting or (turn and id in turn.joined)]
    error = Failure.of(TurnCancelledError(reason))
    events: list[ev.Event] = [ev.TurnEnded(ev.Status.CANCELLED, error, message_id=id) for id in withdrawn]
    if turn is None and withdrawn and len(withdrawn) == len(waiting):
        events += moves(conversation.state, "cancel", message_id=withdrawn[-1])
    elif turn and turn.id in chosen and turn.cancel_reason is None:
        events += [ev.CancelRequested(error.message, message_id=turn.id), *deny_pending(conversation, error.message)]
    return events


def decide(conversation: Conversation, decisions: list[ev.ApprovalDecided]) -> list[ev.Event]:
    """Record decisions, and let the turn go on once no call is left waiting."""
    turn = conversation.turn
    pending = [request.id for request in turn.pending_approvals] if turn else []
    for decision in decisions:
        if decision.approval_id not in pending:
            raise InputError(
                f"No call is waiting for approval {decision.approval_id!r}: it is unknown or already decided. "
                f"Waiting now: {', '.join(pending) or 'none'}."
            )
    if turn is None or not decisions or len(decisions) < len(pending):
        return [*decisions]
    return [*decisions, *moves(conversation.state, "decide", message_id=turn.id)]


def deny_pending(conversation: Conversation, reason: str) -> list[ev.Event]:
    if (turn := conversation.turn) is None:
        return []
    denials = [ev.ApprovalDecided(call.id, False, reason, message_id=turn.id) for call in turn.pending_approvals]
    return decide(conversation, denials)


def take(conversation: Conversation, message_id: str, owner: str) -> list[ev.Event]:
    """Become the owner of a message's turn, new or unfinished."""
    if conversation.turn:
        return [ev.TurnResumed(owner, message_id=message_id)]
    return [*moves(conversation.state, "dequeue", message_id=message_id), ev.TurnStarted(owner, message_id=message_id)]


def status_of(error: AgentError) -> ev.Status:
    return ev.Status.CANCELLED if isinstance(error, TurnCancelledError) else ev.Status.FAILED


def refusal(call: ToolCall, text: str) -> ToolResult:
    return ToolResult(call.id, call.name, text, is_error=True)


def unknown_outcome(call: ToolCall, cause: str) -> ToolResult:
    return refusal(call, f"Outcome unknown: {cause} It may or may not have taken effect, so check before repeating it.")


def end(conversation: Conversation, status: ev.Status, error: Failure | None = None) -> list[ev.Event]:
    """Give the turn's messages their outcome, and whatever it left open a result."""
    turn, state, visit = conversation.turn, conversation.state, conversation.visit
    assert turn, "there is no turn to end"
    events: list[ev.Event] = []
    for call in turn.calls.values():
        if call.result is None:
            if call.started:
                result = unknown_outcome(call.call, f"the turn ended ({status}) while the tool was running.")
            else:
                result = refusal(call.call, f"Not run: the turn ended ({status}) first.")
            events.append(ev.ToolFinished(result, message_id=turn.id))
    if visit and visit.running:
        events.append(ev.ActionFinished(visit.running.action, error=error, message_id=turn.id))
    if status is ev.Status.FAILED and state is AgentState.PROCESSING:
        events += moves(state, "fail", message_id=turn.id, error=error)
        state = AgentState.ERROR
    events += [ev.TurnEnded(status, error, message_id=id) for id in [*turn.joined, turn.id]]
    return events + _leave(conversation, state, status, turn.id)


def _leave(conversation: Conversation, state: AgentState, status: ev.Status, message_id: str | None) -> list[ev.Event]:
    """The moves from the end of a turn to the next message, or to rest."""
    following = next(iter(conversation.queue.waiting), None)
    if status is ev.Status.ANSWERED:
        return moves(state, "next_message" if following else "finish", message_id=message_id)
    events = moves(state, "cancel" if status is ev.Status.CANCELLED else "recover", message_id=message_id)
    return events + (moves(AgentState.READY, "enqueue", message_id=following) if following else [])


def complete(conversation: Conversation) -> list[ev.Event]:
    """The next lifecycle moves that a journal lacks because it was cut inside an append, as a fork can be."""
    turn, state, waiting = conversation.turn, conversation.state, conversation.queue.waiting
    if turn and turn.pending_approvals:
        if turn.cancel_reason is not None and state is AgentState.AWAITING_APPROVAL:
            return deny_pending(conversation, turn.cancel_reason)
        return moves(state, "request_approval", message_id=turn.id) if state is AgentState.PROCESSING else []
    if turn:
        return moves(state, "decide", message_id=turn.id) if state is AgentState.AWAITING_APPROVAL else []
    if state is AgentState.READY:
        return moves(state, "enqueue") if waiting else []
    if state is AgentState.PROCESSING_QUEUE:
        return [] if waiting else moves(state, "cancel")
    return _leave(conversation, state, ev.Status.FAILED if state is AgentState.ERROR else ev.Status.ANSWERED, None)
