"""What is known of a conversation, and the questions that can be asked of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agent_fsm.core import events as ev
from agent_fsm.core.chart import Edge
from agent_fsm.core.deliveries import NO_DELIVERIES, Deliveries
from agent_fsm.core.ledger import Ledger, Outcome
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import NO_USAGE, Message, Usage
from agent_fsm.core.queue import Queue
from agent_fsm.core.requests import RequestLog
from agent_fsm.core.transcript import Transcript
from agent_fsm.core.turn import Turn
from agent_fsm.core.visit import Visit


@dataclass(slots=True)
class ConversationState:
    """All that is known of a conversation after some number of events."""

    seq: int = 0
    time: float = 0.0
    agent: ev.Assignment | None = None
    parent: str | None = None
    state: AgentState = AgentState.READY
    queue: Queue = field(default_factory=Queue)
    turn: Turn | None = None
    visit: Visit | None = None
    data: dict[str, Any] = field(default_factory=dict)
    """The workflow's data, as JSON. It is replaced when it changes, and never changed in place."""
    timer: float | None = None
    """When the next deadline passes, its own or a paused child's. The stores' index has the same."""

    # The rest is the record of the past, which `next_step` does not read.
    transcript: Transcript = field(default_factory=Transcript)
    labels: dict[str, str] = field(default_factory=dict)
    changes: list[ev.StateChanged] = field(default_factory=list)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
    deliveries: Deliveries = NO_DELIVERIES
    requests: RequestLog | None = None
    usage: Usage = NO_USAGE
    tokens: int = 0
    """Tokens that count against limits: those reported, and estimates for the rest."""
    answer: tuple[str, str] | None = None
    """The model's latest answer in the workflow: the state, and the text."""
    released: dict[str | None, int] = field(default_factory=dict)
    """When each host last released its claims. None stands for every host."""

    @property
    def current(self) -> ev.MessageAccepted | None:
        """The message that is being handled, or else the next to be."""
        return self.turn.message if self.turn else next(iter(self.queue.waiting.values()), None)

    @property
    def unsettled(self) -> list[str]:
        """The accepted messages that have no outcome yet."""
        in_turn = [self.turn.id, *self.turn.joined] if self.turn else []
        return [*in_turn, *self.queue.waiting]

    @property
    def is_being_cancelled(self) -> bool:
        return self.turn is not None and self.turn.cancel_reason is not None

    @property
    def workflow_state(self) -> str | None:
        return self.visit.state if self.visit else None

    @property
    def workflow_path(self) -> tuple[str, ...]:
        return (*self.visit.parents, self.visit.state) if self.visit else ()

    @property
    def claimant(self) -> str | None:
        """The host that has first right to the current message, for as long as it lives."""
        if self.turn and self.turn.lease:
            return self.turn.lease.owner
        message = self.current
        return self._holder(message) if message else None

    def is_claimed_by(self, owner: str) -> bool:
        in_turn = [self.turn.message] if self.turn else []
        messages = [*in_turn, *self.queue.waiting.values()]
        return self.claimant == owner or any(self._holder(each) == owner for each in messages)

    def _holder(self, message: ev.MessageAccepted) -> str | None:
        """The host that has the message's hooks, unless it has released them since."""
        if message.holder is None:
            return None
        released_at = max(self.released.get(None, 0), self.released.get(message.holder, 0))
        return message.holder if message.seq > released_at else None

    def path_on(self, chart: str, renamed: Mapping[str, str]) -> list[Edge]:
        """The moves that it has made on a chart, under the present names of their states."""
        moves = (move for move in self.changes if move.chart == chart)
        now = renamed.get
        return [Edge(now(m.source, m.source), m.trigger, now(m.target, m.target)) for m in moves]

    def knows(self, message_id: str) -> bool:
        turn = self.turn
        in_turn = turn is not None and (message_id == turn.id or message_id in turn.joined)
        return in_turn or message_id in self.outcomes or message_id in self.queue.waiting

    def is_live_deadline(self, request: ev.MoveRequest | None) -> bool:
        """Whether a request is from a deadline of the current visit, and so has not lapsed."""
        return bool(request and self.visit and request.visit == self.visit.entry.seq)

    def messages_of(self, outcome: Outcome) -> tuple[Message, ...]:
        """What a message's turn added to the history, even if that has been rewound since."""
        return self.transcript.as_of(outcome.seq, outcome.start, outcome.end)
