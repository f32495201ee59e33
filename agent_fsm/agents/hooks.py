"""Hooks: the application's say at each point of a turn."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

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


Verdict: TypeAlias = Cancel | Deny | Awaitable[Cancel | Deny | None] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Hooks:
    """Functions, sync or async, that a turn calls and waits for. One that raises fails the turn."""

    turn_start: Callable[[Context, str], Verdict] | None = None
    """Gets the message's text."""
    before_model: Callable[[Context, Request], Verdict] | None = None
    after_model: Callable[[Context, AssistantMessage], Verdict] | None = None
    before_tool: Callable[[Context, ToolCall], Verdict] | None = None
    """Has been called for every call of a step before the first of them starts."""
    after_tool: Callable[[Context, ToolResult], Verdict] | None = None
    turn_end: Callable[[Context, Reply[Any]], object] | None = None
    """Gets the outcome, whatever it is. It is too late to change, so an error here is only logged."""


def as_hooks(hooks: Hooks | Sequence[Hooks]) -> tuple[Hooks, ...]:
    listed = tuple(hooks) if isinstance(hooks, Sequence) else (hooks,)
    if not all(isinstance(item, Hooks) for item in listed):
        raise ConfigurationError(
            "hooks must be a Hooks object, such as Hooks(before_tool=f), or a list of them."
        )
    return listed
