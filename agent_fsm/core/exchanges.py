"""The history as a chat shows it: divided among the messages that it came from."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agent_fsm.core import events as ev
from agent_fsm.core.errors import Failure
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import Message
from agent_fsm.core.state import ConversationState

Kind = Literal["message", "added", "workflow", "imported"]
Standing = Literal["queued", "running", "paused", "answered", "failed", "cancelled"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Exchange:
    """A message, how it stands, and its part of the history."""

    message_id: str | None = None
    """An imported history has none."""
    kind: Kind = "imported"
    """Whether it was sent, came from `add_message`, asked the workflow to move or start, or was imported."""
    status: Standing = "answered"
    error: Failure | None = None
    messages: tuple[Message, ...] = ()
    """Its own words, and what followed. A queued message has only the first, and a withdrawn one neither."""
    reply_id: str | None = None
    """The message that `status` and `error` are of: this one, or its latest regeneration."""
    pending_approvals: tuple[ev.Approval, ...] = ()
    metadata: dict[str, Any] | None = field(default=None, repr=False)


def exchanges(conversation: ConversationState) -> tuple[Exchange, ...]:
    """Every message that is not rewound, in the order of the history and then of the queue."""
    ledger, turn = conversation.ledger, conversation.turn
    history = [*conversation.transcript.messages, *(turn.early_results if turn else ())]
    parts: dict[str, tuple[Message, ...]] = {}
    for id, mark in reversed(ledger.visible.items()):
        if mark:
            parts[id] = tuple(history[mark.length :])
            del history[mark.length :]
    found = [Exchange(messages=tuple(history))] if history else []
    for id in [*ledger.visible, *conversation.queue.waiting]:
        message = ledger.accepted[id]
        exchange = _exchange(conversation, message, parts.get(id, ()))
        if not message.regenerate:
            found.append(exchange)
        elif id in parts or id in conversation.queue.waiting:
            _merge(found, exchange)
    return tuple(found)


def _exchange(
    conversation: ConversationState, message: ev.MessageAccepted, messages: tuple[Message, ...]
) -> Exchange:
    id, turn = message.message_id, conversation.turn
    outcome = conversation.outcomes.get(id)
    status: Standing = "running"
    approvals: tuple[ev.Approval, ...] = ()
    if outcome:
        status = outcome.status.value
    elif id in conversation.queue.waiting:
        status, messages = "queued", () if message.text is None else (message.said(),)
    elif turn:
        status = "paused" if conversation.state is AgentState.AWAITING_APPROVAL else "running"
        # They go with the last message to join, which has their calls.
        approvals = tuple(turn.pending_approvals) if id == (turn.id, *turn.joined)[-1] else ()
    return Exchange(
        message_id=id,
        kind="added" if message.role else "workflow" if message.text is None else "message",
        status=status,
        error=outcome.error if outcome else None,
        messages=messages,
        reply_id=id,
        pending_approvals=approvals,
        metadata=message.metadata,
    )


def _merge(found: list[Exchange], regeneration: Exchange) -> None:
    """A regeneration goes on with the last exchange that has a part of the history."""
    last = next((n for n in reversed(range(len(found))) if found[n].messages), -1)
    original = found[last]
    found[last] = replace(
        regeneration,
        message_id=original.message_id,
        kind=original.kind,
        messages=original.messages + regeneration.messages,
        metadata=original.metadata,
    )
