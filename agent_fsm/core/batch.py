"""The events of one commit, while they are being decided."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation

type Decide = Callable[[Conversation], Sequence[ev.Event]]
"""Which events to append, given all that has happened. It runs again if another host got in first."""

_CHANGE_THE_QUEUE = (ev.MessageAccepted, ev.TurnStarted, ev.MessageJoined, ev.TurnEnded)


class Batch:
    """Decisions that will be appended together, each made in view of those before it.

    The stored conversation is left alone until the commit succeeds. Later decisions read a preview.
    """

    __slots__ = ("_preview", "_stored", "_time", "events", "now")

    def __init__(self, conversation: Conversation, now: float) -> None:
        self.now = now
        self.events: list[ev.Event] = []
        self._stored = conversation
        self._time = round(now * 1e6) / 1e6  # Whole microseconds. `round(now, 6)` is slower.
        self._preview: Conversation | None = None

    @property
    def conversation(self) -> Conversation:
        """The conversation as it will be. Once the batch has events, this has no history."""
        if not self.events:
            return self._stored
        stored = self._stored
        preview = self._preview = self._preview or stored.preview()
        for event in self.events[preview.seq - stored.seq :]:
            if preview.queue is stored.queue and isinstance(event, _CHANGE_THE_QUEUE):
                preview.queue = stored.queue.copy()
            preview.apply(event)
        return preview

    def add(self, events: Sequence[ev.Event]) -> bool:
        """Add the events of one decision, which no fork will part. Say whether there were any."""
        seq = self._stored.seq + len(self.events) + 1
        for index, event in enumerate(events):
            if event.seq:  # An earlier try stamped it, and the store may still have that object.
                event = replace(event, continues=None, agent=None)
            ev.stamp(event, seq + index, self._time, continues=index > 0)
            self.events.append(event)
        return bool(events)

    def decide(self, decide: Decide) -> bool:
        return self.add(decide(self.conversation))

    def assign(self, agent: ev.Assignment) -> None:
        """Record with the first event that the conversation now belongs to this agent."""
        object.__setattr__(self.events[0], "agent", agent)

    def clear(self) -> None:
        """Take the events out again. No store has seen them, so they can be added as they are."""
        for event in self.events:
            ev.stamp(event, 0, 0.0)
        self.events = []
        self._preview = None
