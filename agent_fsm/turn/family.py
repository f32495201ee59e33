"""What links a running turn to its children: one budget, and word of their progress.

A child's usage reaches its parent's journal only when the child reports. Until then the parent's
`Account` reads it from the child, so that children that run side by side see what the others spend.
"""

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


class Spending(NamedTuple):
    usage: Usage = NO_USAGE
    tokens: int = 0
    """What counts against limits: tokens that were reported, and estimates for the rest."""

    def plus(self, other: "Spending") -> "Spending":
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
    parent: "Account | None"
    children: dict[object, Callable[[], Spending]] = field(default_factory=dict)
    """For each child that has not reported, what it has spent so far."""

    def lineage(self) -> Iterator["Account"]:
        """This account, and all that pay for it."""
        account: Account | None = self
        while account:
            yield account
            account = account.parent

    def unreported(self) -> Spending:
        total = Spending()
        for spending in list(self.children.values()):  # A tool's thread may add one.
            total = total.plus(spending())
        return total


class Caller(NamedTuple):
    """The turn that a child works for."""

    account: Account
    context: Context
    """What the child's tools run in."""
    progress: Callable[[str], None]
    note_success: Callable[[], None]
    deps: Any
    prices: Prices
    """With `deps`, what the child uses where it has none."""

    def follow(self, events: Sequence[ev.Event]) -> None:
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


def spent_on(conversation: Conversation, message_id: str, running: Account | None) -> Spending:
    """What a child has spent on a task, with what its own children have yet to report."""
    total = running.unreported() if running else Spending()
    for id in messages_from(conversation, message_id):
        outcome = conversation.outcomes[id]
        total = total.plus(Spending(outcome.usage, outcome.tokens))
    turn = conversation.turn
    return total.plus(Spending(turn.spent.usage, turn.spent.tokens)) if turn else total
