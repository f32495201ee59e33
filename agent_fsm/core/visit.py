"""The fold of one stay in a workflow state."""

from agent_fsm.core import events as ev


def replaces_deadline(event: ev.Event) -> bool:
    """Whether the deadline that was set before this event no longer needs a timer."""
    if type(event) is ev.StateChanged:
        return event.chart == "workflow"
    if type(event) is ev.MessageAccepted:
        return event.move is not None and event.move.visit is not None
    if type(event) is ev.JournalCopied:
        return not event.resumed
    return type(event) is ev.DeadlineSet
