"""The drill's verdict, from the journals, the senders' acknowledgements and the workers' own records.

`acknowledged` has each conversation's message ids, which are also its orders. `journals` includes the children.
"""

from collections import Counter, defaultdict
from itertools import groupby
from typing import NamedTuple

from agent_fsm import Status, events
from benchmarks.drill_agent import parts_of


class Delivery(NamedTuple):
    conversation_id: str
    message_id: str
    text: str
    pid: int


def only(kind, journal):
    return [event for event in journal if isinstance(event, kind)]


def check_turns(acknowledged, journals):
    for id, sent in acknowledged.items():
        journal = journals.get(id, [])
        started = [event.message_id for event in only(events.TurnStarted, journal)]
        ended = only(events.TurnEnded, journal)
        answered = [event.message_id for event in ended if event.status is Status.ANSWERED]
        if lost := [message for message in sent if message not in answered]:
            yield f"{', '.join(lost)} had no answer"
        elif not sent == started == [event.message_id for event in ended]:
            yield f"the messages of {id} ran out of order, or more than once"


def check_charges(journals, charges):
    charged = Counter(charges)
    yield from (f"{order} was charged {times} times" for order, times in charged.items() if times > 1)
    for journal in journals.values():
        results = [event.result for event in only(events.ToolFinished, journal) if event.result.name == "charge"]
        yield from (f"{r.text} was never charged" for r in results if not r.is_error and r.text not in charged)


def check_branches(acknowledged, journals):
    for id, sent in acknowledged.items():
        expected = Counter(part for order in sent for part in parts_of(order) if part != order)
        finished = only(events.BranchFinished, journals.get(id, []))
        answered = Counter(event.output for event in finished if event.status is Status.ANSWERED)
        yield from (f"the branch {part} had no answer" for part in expected - answered)
        yield from (f"the branch {part} had an answer too many" for part in answered - expected)


def check_deliveries(acknowledged, deliveries, killed):
    """Delivery is at least once: the call that the process `killed` was making may be repeated, and no other."""
    received = defaultdict(list)
    for delivery in deliveries:
        received[delivery.conversation_id].append(delivery)
    for id, sent in acknowledged.items():
        calls = [list(same) for _, same in groupby(received[id], key=lambda delivery: delivery.message_id)]
        delivered = [first.message_id for first, *_ in calls]
        if lost := [message for message in sent if message not in delivered]:
            yield f"{', '.join(lost)} had no delivery"
        elif delivered != sent:
            yield f"the replies of {id} were delivered out of order"
        for same in calls:
            order, by_killed = same[0].message_id, [delivery.pid == killed for delivery in same]
            if len(same) > 1 and by_killed != [True, False]:
                yield f"{order} was delivered {len(same)} times"
            if any(delivery.text.split() != parts_of(order) for delivery in same):
                yield f"{order} was delivered with the wrong text"


def takeovers(journals, since, until):
    """For each turn that changed owner in a period, the seconds from the period's start."""
    resumed = (event for journal in journals for event in only(events.TurnResumed, journal))
    return [event.time - since for event in resumed if since <= event.time < until]
