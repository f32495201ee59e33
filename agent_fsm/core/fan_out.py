"""The fold of a state's branches: their tasks, and how each has ended.

It belongs to the visit and not to the turn. So when a turn is cancelled or fails, the next one goes
on with the same tasks, and runs none that has been answered.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from agent_fsm.core import events as ev

_Link: TypeAlias = "tuple[ev.BranchFinished, _Link] | None"


@dataclass(frozen=True, slots=True)
class FanOut:
    start: ev.BranchesStarted
    _finished: _Link = field(default=None, compare=False, repr=False)
    """A linked list, newest first, which a preview can extend for free."""

    def after(self, event: ev.BranchFinished) -> "FanOut":
        return FanOut(self.start, (event, self._finished))

    def key(self, index: int) -> str:
        """What a task's child is known by."""
        return f"{self.start.key}-{index}"

    def outcomes(self, turn_id: str) -> dict[int, ev.BranchFinished]:
        """By task, in the order in which they came: every answer, and this turn's failures."""
        found = []
        link = self._finished
        while link:
            event, link = link
            is_failure = event.status is ev.Status.FAILED and event.message_id == turn_id
            if is_failure or event.status is ev.Status.ANSWERED:
                found.append(event)
        return {event.index: event for event in reversed(found)}
