"""The fold of a state's branches: their tasks, and how each has ended.

It belongs to the visit and not to the turn. So when a turn is cancelled or fails, the next one goes
on with the same tasks, and runs none that has been answered.
"""

from dataclasses import dataclass, field

from agent_fsm.core import events as ev

type _Link = tuple[ev.BranchFinished, _Link] | None


@dataclass(frozen=True, slots=True)
class FanOut:
    start: ev.BranchesStarted
    _finished: _Link = field(default=None, compare=False, repr=False)
    """A linked list, newest first, which a preview can extend for free."""

    def after(self, event: ev.BranchFinished) -> FanOut:
        return FanOut(self.start, (event, self._finished))

    def key(self, index: int) -> str:
        """What a task's child is known by."""
        return f"{self.start.key}-{index}"

    def outcomes(self, turn_id: str) -> dict[int, ev.BranchFinished]:
        """By task, in the order in which they came: every answer, and this turn's failures."""
        return {
            event.index: event
            for event in self._events()
            if event.status is ev.Status.ANSWERED
            or (event.status is ev.Status.FAILED and event.message_id == turn_id)
        }

    def unanswered_keys(self) -> list[str]:
        """The children that have reported without an answer, and that a later turn would go on with."""
        last = {event.key: event.status for event in self._events()}
        return [key for key, status in last.items() if status is not ev.Status.ANSWERED]

    def _events(self) -> list[ev.BranchFinished]:
        events, link = [], self._finished
        while link:
            event, link = link
            events.append(event)
        return events[::-1]
