"""What a session adds to a commit, whoever decided it: whose conversation it is, and what it owes."""

from collections.abc import Iterator, Sequence

from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.debts import OwingSession


def record_agent(session: OwingSession, batch: Batch, *, swapped: bool) -> None:
    """Have a commit say which agent the conversation belongs to, if that changes with it."""
    recorded, name = session.conversation.agent, session.resources.agent.name
    if recorded and recorded.name == name and recorded.swapped == swapped:
        return
    if _is_child(session.conversation, batch):
        if recorded is None:
            batch.assign(ev.Assignment(session.agent.name))
    elif session.fit is Fit.OURS or (session.fit is Fit.NEEDS_SWAP and _takes_over(batch.events)):
        batch.assign(ev.Assignment(name, swapped))


def _takes_over(events: Sequence[ev.Event]) -> bool:
    """A message that is accepted with no swapped agent gives the conversation back to the host's."""
    return any(type(event) is ev.MessageAccepted for event in events)


def _is_child(conversation: Conversation, batch: Batch) -> bool:
    return bool(conversation.parent) or type(batch.events[0]) is ev.ConversationLinked


def record_debts(session: OwingSession, batch: Batch) -> None:
    """Add to a commit the deliveries that it requests or makes owed."""
    conversation, resources, delivery = session.conversation, session.resources, session.delivery
    if resources.is_private or _is_child(conversation, batch):
        return
    deliveries, run = conversation.deliveries, session.scheduler.run
    added: list[ev.Event] = []
    if resources.courier and not deliveries.host_wants_all:
        added.append(ev.DeliveryRequested("host"))
    if delivery.callback:
        accepted = (event for event in batch.events if type(event) is ev.MessageAccepted)
        added += [ev.DeliveryRequested("machine", message_id=each.message_id) for each in accepted]

    # This host takes a debt in the same commit, unless `on_reply` must first get an earlier one.
    owner = run.lease.owner if run and run.lease else None
    host_owner = owner if resources.courier and not any(deliveries.owed_to("host")) else None
    machine_owner = owner if delivery.callback else None
    for id, status in _replies(conversation, batch.events):
        if resources.courier or deliveries.host_wants_all:
            added.append(ev.DeliveryOwed("host", status, host_owner, message_id=id))
            host_owner = None
        # If it was sent from here and there is no callback now, the application has taken that away.
        is_wanted = delivery.callback or (
            id in deliveries.machine_wants and id not in delivery.senders
        )
        if is_wanted and status is ev.Status.ANSWERED:
            added.append(ev.DeliveryOwed("machine", status, machine_owner, message_id=id))
    batch.add(added)


def _replies(before: Conversation, events: Sequence[ev.Event]) -> Iterator[tuple[str, ev.Status]]:
    """The messages that these events end or pause. One that joined a turn shares that turn's reply."""
    joined = set(before.turn.joined if before.turn else ())
    for event in events:
        if type(event) is ev.MessageJoined:
            joined.add(event.message_id)
        elif type(event) is ev.TurnEnded and event.message_id not in joined:
            yield event.message_id, event.status
        elif type(event) is ev.StateChanged and event.message_id and _is_pause(event):
            yield event.message_id, ev.Status.PAUSED


def _is_pause(change: ev.StateChanged) -> bool:
    return change.chart == "lifecycle" and change.target == AgentState.AWAITING_APPROVAL
