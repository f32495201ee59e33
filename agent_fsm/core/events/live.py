"""Events that are published and never stored."""

from agent_fsm.core.events.base import Event
from agent_fsm.core.frozen import frozen


@frozen
class Delta(Event):
    """A piece of a reply. `attempt` numbers the model calls of a turn, from 1."""

    text: str
    attempt: int


@frozen
class TextDelta(Delta):
    """A piece of the model's text."""


@frozen
class ReasoningDelta(Delta):
    """A piece of the model's reasoning."""


@frozen
class ProgressDelta(Delta):
    """A whole line from `context.progress`. It is no part of the reply, and is never merged."""

    call_id: str = ""
    """The tool call that it is about. It is empty for an action or a hook."""
