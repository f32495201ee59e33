"""What links a running turn to its children: one budget, and word of their progress.

A child's usage reaches its parent's journal only when the child reports. Until then it is noted
in the `Account` of every turn above it, so that children that run side by side see what the others spend.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent_fsm.agents.limits import Limits
from agent_fsm.agents.prices import Prices
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.turn import Turn
from agent_fsm.core.usage import NO_USAGE, Usage

_lock = threading.Lock()


class Spending(NamedTuple):
    usage: Usage = NO_USAGE
    tokens: int = 0
    """What counts against limits: tokens that were reported, and estimates for the rest."""

    def plus(self, other: Spending) -> Spending:
        return Spending(self.usage + other.usage, self.tokens + other.tokens)

    @property
    def estimate(self) -> int | None:
        """The tokens for an event to record, if its usage has none."""
        return None if self.usage.total_tokens else self.tokens or None


@dataclass(slots=True, eq=False)
class Account:
    """What a running turn may spend."""

    conversation: Conversation
    turn: Turn
    limits: Limits
    parent: Account | None
    unreported_tokens: int = 0
    unreported_dollars: float = 0.0
    _by_child: dict[str, tuple[int, float]] = field(default_factory=dict)

    def lineage(self) -> Iterator[Account]:
        """This account, and all that pay for it."""
        account: Account | None = self
        while account:
            yield account
            account = account.parent

    def note(self, child_id: str, spending: Spending) -> None:
        """Say what a child, at any depth, has spent and not reported. A sync tool's thread may call this."""
        for account in self.lineage():
            # A cost that is unknown fails the child's turn, and this one when it is reported.
            dollars = (spending.usage.cost or 0.0) if account.limits.bounds_cost else 0.0
            with _lock:
                old_tokens, old_dollars = account._by_child.pop(child_id, (0, 0.0))
                if spending.tokens or dollars:
                    account._by_child[child_id] = spending.tokens, dollars
                account.unreported_tokens += spending.tokens - old_tokens
                account.unreported_dollars += dollars - old_dollars

    def clear(self, child_id: str) -> None:
        """A child's usage is going into the journal."""
        self.note(child_id, Spending())


class Caller(NamedTuple):
    """The turn that a child works for."""

    account: Account
    child_id: str
    task_id: str
    """The id of the child's message."""
    context: Context
    """What the child's tools run in."""
    progress: Callable[[str], None]
    note_success: Callable[[], None]
    root: Conversation
    """The outermost conversation, whose labels the child sees."""
    deps: Any
    prices: Prices
    """With `deps`, what the child uses where it has none."""

    def note_spending(self, child: Conversation) -> None:
        self.account.note(self.child_id, spent_on(child, self.task_id))

    def follow(self, child: Conversation, events: Sequence[ev.Event]) -> None:
        if any(getattr(event, "usage", None) for event in events):
            self.note_spending(child)
        for event in events:
            if type(event) is ev.ToolStarted:
                self.progress(f"Calling {event.name}")
            elif type(event) is ev.StateChanged and event.chart == "workflow":
                self.progress(f"Now in {event.target}")
            elif _is_success(event):
                self.note_success()


def _is_success(event: ev.Event) -> bool:
    if type(event) is ev.ToolFinished:
        return not event.result.is_error
    return type(event) is ev.ChildProgressed or (
        type(event) is ev.ActionFinished and not event.error
    )


def messages_from(conversation: Conversation, message_id: str) -> list[str]:
    """A message that has an outcome, and those that have had one since."""
    ids = list(conversation.outcomes)
    return ids[ids.index(message_id) :] if message_id in conversation.outcomes else []


def spent_on(conversation: Conversation, message_id: str) -> Spending:
    """What a child has spent on a task."""
    total = Spending()
    for id in messages_from(conversation, message_id):
        outcome = conversation.outcomes[id]
        total = total.plus(Spending(outcome.usage, outcome.tokens))
    turn = conversation.turn
    return total.plus(Spending(turn.spent.usage, turn.spent.tokens)) if turn else total
