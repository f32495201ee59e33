"""The drill's verdict, from the journals, the senders' acknowledgements and the tool's own record."""

from collections import Counter

from agent_fsm import Status, events


def audit(acknowledged, journals, charges):
    """Each breach of a guarantee. `acknowledged` has each conversation's message ids, which are also its orders."""
    charged = Counter(charges)
    breaches = [f"{order} was charged {times} times" for order, times in charged.items() if times > 1]
    for id, sent in acknowledged.items():
        journal = journals.get(id, [])
        started = [e.message_id for e in journal if isinstance(e, events.TurnStarted)]
        ended = [e for e in journal if isinstance(e, events.TurnEnded)]
        answered = [e.message_id for e in ended if e.status is Status.ANSWERED]
        if lost := [message for message in sent if message not in answered]:
            breaches.append(f"{', '.join(lost)} had no answer")
        elif not sent == started == [e.message_id for e in ended]:
            breaches.append(f"the messages of {id} ran out of order, or more than once")
        results = [e.result for e in journal if isinstance(e, events.ToolFinished)]
        breaches += [f"{r.text} was never charged" for r in results if not r.is_error and r.text not in charged]
    return breaches


def takeovers(journals, since, until):
    """For each turn that changed owner in a period, the seconds from the period's start."""
    resumed = (e for journal in journals.values() for e in journal if isinstance(e, events.TurnResumed))
    return [event.time - since for event in resumed if since <= event.time < until]
