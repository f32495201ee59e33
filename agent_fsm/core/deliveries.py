"""The deliveries that a conversation owes, as a fold of its events."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from agent_fsm.core import events as ev

DELIVERY_EVENTS = frozenset(
    {
        ev.DeliveryRequested,
        ev.DeliveryOwed,
        ev.DeliveryStarted,
        ev.DeliveryFailed,
        ev.DeliveryEnded,
        ev.DeliveriesDropped,
    }
)


@dataclass(frozen=True, slots=True)
class Debt:
    """One reply that one callback has yet to get."""

    event: ev.DeliveryOwed
    owner: str | None
    """The host that alone may deliver it, for as long as it lives."""
    unfinished_calls: int
    """How many hosts in a row took it and reported nothing. Once the owner is dead, each is a crash."""
    last_was_alone: bool = False


@dataclass(frozen=True, slots=True)
class Deliveries:
    """It is replaced when it changes, so conversations with no callback all share `NO_DELIVERIES`."""

    debts: tuple[Debt, ...] = ()
    host_wants_all: bool = False
    machine_wants: frozenset[str | None] = frozenset()
    """The unfinished messages that were sent through a machine with a callback."""

    def owed_to(self, recipient: ev.Recipient) -> Iterator[Debt]:
        return (debt for debt in self.debts if debt.event.to == recipient)

    def holds(self, debt: Debt) -> bool:
        """Whether it is still owed, by any host. The time tells a new conversation under an old id."""
        key = debt.event.seq, debt.event.time
        return any((each.event.seq, each.event.time) == key for each in self.debts)

    def after(self, event: ev.Event) -> Deliveries:
        match event:
            case ev.DeliveryRequested(to="host"):
                return replace(self, host_wants_all=True)
            case ev.DeliveryRequested():
                return replace(self, machine_wants=self.machine_wants | {event.message_id})
            case ev.TurnEnded():
                return replace(self, machine_wants=self.machine_wants - {event.message_id})
            case ev.DeliveriesDropped() | ev.JournalCopied(resumed=False):
                return NO_DELIVERIES
            case ev.JournalCopied() if not self.debts:
                return self
        return Deliveries(tuple(self._debts_after(event)), self.host_wants_all, self.machine_wants)

    def _debts_after(self, event: ev.Event) -> Iterator[Debt]:
        for debt in self.debts:
            match event:
                case ev.DeliveryStarted() if event.owed == debt.event.seq:
                    yield Debt(
                        debt.event, event.owner, debt.unfinished_calls + 1, bool(event.alone)
                    )
                case ev.DeliveryFailed() if event.owed == debt.event.seq:
                    yield Debt(debt.event, debt.owner, 0)
                case ev.DeliveryEnded() if event.owed == debt.event.seq:
                    pass
                case ev.JournalCopied():
                    yield Debt(debt.event, None, 0)
                case _:
                    yield debt
        if type(event) is ev.DeliveryOwed:
            yield Debt(event, event.owner, 0 if event.owner is None else 1)


NO_DELIVERIES = Deliveries()


def index_changes(event: ev.Event, before: str | None) -> dict[str, str | None]:
    """What an event sets `ConversationInfo.owed_by` to, given what its append has set so far."""
    match event:
        case ev.DeliveryOwed(to="host") | ev.DeliveryStarted(to="host"):
            return {"owed_by": event.owner or ""}
        case ev.DeliveryOwed():
            return {"owed_by": ""}
        case ev.DeliveryEnded():
            return {"owed_by": "" if event.remaining else None}
        case ev.DeliveriesDropped():
            return {"owed_by": None}
        case ev.JournalCopied() if before is not None:  # A copy is one append.
            return {"owed_by": "" if event.resumed else None}
    return {}
