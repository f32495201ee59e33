"""What every event has, and the move that both charts make."""

from dataclasses import dataclass, field
from typing import Literal

from agent_fsm.core.errors import Failure
from agent_fsm.core.frozen import frozen
from agent_fsm.core.values import (
    Assignment,
)

WhenBusy = Literal["queue", "steer", "interrupt", "reject"]
Action = Literal["on_exit", "on_enter", "run"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """Something that happened in a conversation."""

    seq: int = field(default=0, compare=False)
    """Its place in the journal, from 1. It is 0 on events that are live only: deltas and the move to Closed."""
    time: float = field(default=0.0, repr=False, compare=False)
    """When it was appended, in seconds since the epoch."""
    message_id: str | None = None
    """The message that it concerns. A turn's events carry the id of the message that started it."""
    continues: bool | None = field(default=None, repr=False, compare=False)
    """True if it was decided together with the event before it. A fork never cuts between the two."""
    agent: Assignment | None = field(default=None, repr=False, compare=False)
    """The conversation's agent from here on. Only a first event has it, and one at which the agent changes."""


@frozen
class StateChanged(Event):
    """A move along one edge of the lifecycle chart or of the workflow, between innermost states."""

    source: str
    trigger: str
    target: str
    error: Failure | None = None
    chart: Literal["lifecycle", "workflow"] = "lifecycle"
    left: tuple[str, ...] | None = field(default=None, repr=False)
    """The parents that it left, from the inside out."""
    entered: tuple[str, ...] | None = field(default=None, repr=False)
    """The parents that it entered, from the outside in."""

    def __str__(self) -> str:
        return f"{self.source} --{self.trigger}--> {self.target}" + (
            f" ({self.error})" if self.error else ""
        )


_set_seq, _set_time, _set_continues = (
    vars(Event)[name].__set__ for name in ("seq", "time", "continues")
)


def stamp(event: Event, seq: int, time: float, *, continues: bool = False) -> None:
    """Give a new event its place and time, before anyone else has seen it."""
    _set_seq(event, seq)
    _set_time(event, time)
    if continues:
        _set_continues(event, True)
