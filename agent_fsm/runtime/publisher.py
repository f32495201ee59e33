"""Passing one conversation's events and deltas to its subscribers and to its host's."""

from collections.abc import Sequence

from agent_fsm.core import events as ev
from agent_fsm.core import lifecycle
from agent_fsm.core.conversation import Conversation
from agent_fsm.log import log_events
from agent_fsm.runtime.subscriptions import Feed


class Publisher:
    __slots__ = ("_conversation", "_early", "_host_feed", "_id", "feed", "shutdown")

    def __init__(self, id: str, conversation: Conversation, host_feed: Feed) -> None:
        self.feed = Feed()
        self.shutdown: ev.StateChanged | None = None
        """The move to Closed, which is published and never stored."""
        self._id = id
        self._conversation = conversation
        self._host_feed = host_feed
        self._early: list[tuple[int, ev.Delta]] = []

    def publish(self, events: Sequence[ev.Event]) -> None:
        self.feed.publish(self._id, events)
        self._host_feed.publish(self._id, events)
        if self._early:
            self._release_early_deltas()
        log_events(self._id, events)

    def publish_delta(self, delta: ev.Delta) -> None:
        self.feed.publish_delta(self._id, delta)
        self._host_feed.publish_delta(self._id, delta)

    def publish_relayed(self, seq: int, delta: ev.Delta) -> None:
        """A delta from another process is held back until the events before it are published."""
        self._early.append((seq, delta))
        self._release_early_deltas()

    def close(self, now: float) -> None:
        """End the subscriptions. A conversation that was stopped with work left makes no move."""
        state = self._conversation.state
        if "shutdown" in lifecycle.LIFECYCLE.triggers(state):
            (change,) = lifecycle.fire(state, "shutdown")
            assert isinstance(change, ev.StateChanged)
            ev.stamp(change, 0, now)
            self.shutdown = change
        self.feed.close((self._id, self.shutdown) if self.shutdown else None)

    def _release_early_deltas(self) -> None:
        early, self._early = self._early, []
        turn = self._conversation.turn
        for seq, delta in early:
            if seq > self._conversation.seq:
                self._early.append((seq, delta))
            elif turn and turn.id == delta.message_id and delta.attempt > turn.attempts.made:
                self.publish_delta(delta)
