"""What a conversation owes to the application's callbacks. With no callback there are none of these."""

from dataclasses import field
from typing import Literal

from agent_fsm.core.errors import Failure
from agent_fsm.core.events.base import Event
from agent_fsm.core.frozen import frozen
from agent_fsm.core.values import Status

Recipient = Literal["host", "machine"]
"""A host's `on_reply`, or a machine's response callback."""


@frozen
class DeliveryRequested(Event):
    """A host's callback wants every reply from now on, or a machine's wants this message's answer."""

    to: Recipient


@frozen
class DeliveryOwed(Event):
    """A message ended or paused in this commit, and a callback has yet to hear of it."""

    message_id: str = field(kw_only=True)
    to: Recipient
    status: Status
    owner: str | None = None
    """The host that begins to deliver it at once, which saves a `DeliveryStarted`."""


@frozen
class DeliveryStarted(Event):
    """A host took a delivery. `owed`, here and below, is the `seq` of its `DeliveryOwed`."""

    to: Recipient
    owed: int
    owner: str
    alone: bool | None = None
    """True if its host resumes no other crashed work beside it."""


@frozen
class DeliveryFailed(Event):
    """The callback raised, ran out of time or was stopped. The reply is still owed."""

    to: Recipient
    owed: int
    error: Failure


@frozen
class DeliveryEnded(Event):
    """The reply is owed no longer. With an error, it was given up."""

    to: Recipient
    owed: int
    remaining: int
    """How many deliveries the conversation still owes, for the stores' index."""
    error: Failure | None = None


@frozen
class DeliveriesDropped(Event):
    """The application gave up all that was owed or requested."""
