"""Hooks: the application's say at each point of a turn."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agent_fsm.agents.context import Context
from agent_fsm.agents.reply import Reply
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.messages import AssistantMessage, ToolCall, ToolResult
from agent_fsm.models.base import Request


@dataclass(frozen=True, slots=True)
class Cancel:
    """Return this from a hook to end the turn. The sender gets a TurnCancelledError with the reason."""

    reason: str


@dataclass(frozen=True, slots=True)
class Deny:
    """Return this from `before_tool` to refuse one call. The model is told the reason."""

    reason: str


type Verdict[T] = T | Cancel | Deny | Awaitable[T | Cancel | Deny | None] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Hooks:
    """Functions, sync or async, that a turn calls and waits for.

    Each returns None, Cancel, Deny, or a changed copy of the request, answer, call or result that
    it was given. One that raises, or returns anything else, fails the turn.
    """

    turn_start: Callable[[Context, str], Verdict[None]] | None = None
    """Gets the message's text. No model sees a message that it did not pass."""
    before_model: Callable[[Context, Request], Verdict[Request]] | None = None
    after_model: Callable[[Context, AssistantMessage], Verdict[AssistantMessage]] | None = None
    before_tool: Callable[[Context, ToolCall], Verdict[ToolCall]] | None = None
    """Has been called for every call of a step before the first of them starts."""
    after_tool: Callable[[Context, ToolResult], Verdict[ToolResult]] | None = None
    turn_end: Callable[[Context, Reply[Any]], object] | None = None
    """Gets the outcome, whatever it is. It is too late to change, so an error here is only logged."""
    hold_answer: bool = False
    """Stream and store nothing of a reply until `after_model` has passed it."""


def as_hooks(hooks: Hooks | Sequence[Hooks]) -> tuple[Hooks, ...]:
    listed = tuple(hooks) if isinstance(hooks, Sequence) else (hooks,)
    if not all(isinstance(item, Hooks) for item in listed):
        raise ConfigurationError(
            "hooks must be a Hooks object, such as Hooks(before_tool=f), or a list of them."
        )
    return listed
