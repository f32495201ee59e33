"""The lifecycle chart: what a machine is doing.

Theory of operation: a message that finds the machine Ready moves it to ProcessingQueue, and one that
finds it busy only joins the queue. Each turn runs in Processing. Any failure passes through Error,
where backoff is spent, and leaves by `retry` or, if the turn is lost, by `recover`. A turn that
needs a person's decision rests in AwaitingApproval. Whenever a move reaches Ready with messages
waiting, `enqueue` follows in the same append, so Ready always means idle. Closed ends one object
and is never stored.
"""

from enum import StrEnum
from functools import cache

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.errors import Failure
from agent_fsm.core.events import Event, StateChanged


class AgentState(StrEnum):
    """A state of the lifecycle chart."""

    READY = "Ready"
    PROCESSING_QUEUE = "ProcessingQueue"
    PROCESSING = "Processing"
    ERROR = "Error"
    AWAITING_APPROVAL = "AwaitingApproval"
    CLOSED = "Closed"


_TABLE = [
    ("Ready",            "enqueue",          "ProcessingQueue"),
    ("ProcessingQueue",  "dequeue",          "Processing"),
    ("Processing",       "next_message",     "ProcessingQueue"),
    ("Processing",       "finish",           "Ready"),
    ("Processing",       "fail",             "Error"),
    ("Error",            "retry",            "Processing"),
    ("Error",            "recover",          "Ready"),
    ("Processing",       "request_approval", "AwaitingApproval"),
    ("AwaitingApproval", "decide",           "Processing"),
    ("ProcessingQueue",  "cancel",           "Ready"),
    ("Processing",       "cancel",           "Ready"),
    ("Error",            "cancel",           "Ready"),
    ("Ready",            "shutdown",         "Closed"),
    ("AwaitingApproval", "shutdown",         "Closed"),
]  # fmt: skip

LIFECYCLE = Chart(
    "lifecycle",
    (state.value for state in AgentState),
    (Edge(*row) for row in _TABLE),
    final=["Closed"],
)

_target = cache(LIFECYCLE.fire)

IDLE_STATES = frozenset({AgentState.READY, AgentState.AWAITING_APPROVAL})
"""The states in which there is no work to do, and so no task runs."""


def fire(
    state: str, *triggers: str, message_id: str | None = None, error: Failure | None = None
) -> list[Event]:
    """The events of firing triggers one after another. An illegal trigger raises."""
    changes: list[Event] = []
    source = str(state)
    for trigger in triggers:
        target = _target(source, trigger)
        cause = error if trigger == "fail" else None
        changes.append(StateChanged(source, trigger, target, cause, message_id=message_id))
        source = target
    return changes
