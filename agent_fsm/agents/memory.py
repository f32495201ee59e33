"""Memory policies: what of the history a model is shown. They never change what is kept."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from agent_fsm.core.annotations import signature_of, takes
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.transcript import NO_TRIM, Transcript, Trim
from agent_fsm.core.view import TOKEN_BYTES, View, size_of
from agent_fsm.models.base import Model


@dataclass(frozen=True, slots=True, kw_only=True)
class Window:
    """Show what is most recent. `Window(turns=0)` shows the current turn alone.

    When the window is full, about half of it goes at once. So most requests begin as the last one
    did, and a provider's cache keeps working.
    """

    turns: int | None = None
    """The most earlier turns to show."""
    tokens: int | None = None
    """An estimate for the messages shown, at four bytes a token."""
    old_tools: bool = True
    """Whether to show the tool calls and results of earlier turns."""

    def __post_init__(self) -> None:
        if min(self.turns or 0, self.tokens or 0) < 0:
            raise ConfigurationError("A Window's turns and tokens can't be negative.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """When what the model sees passes `after_tokens`, have it summarise all but the last `keep_turns` turns.

    A turn that is long by itself has its earlier steps summarised too.
    """

    after_tokens: int = 16_000
    keep_turns: int = 2
    model: Model | str | None = None
    """The model that writes the summary, if not the agent's."""

    def __post_init__(self) -> None:
        if min(self.after_tokens, self.keep_turns) < 0:
            raise ConfigurationError("A Summary's after_tokens and keep_turns can't be negative.")


type Memory = Window | Summary | Callable[..., Any] | None


def takes_context(function: Callable[..., Any]) -> bool:
    """Whether a memory function takes the context before the messages."""
    if takes(function, 1):
        return False
    if takes(function, 2):
        return True
    raise ConfigurationError(
        f"A memory function takes (messages) or (context, messages), not {signature_of(function)}."
    )


def recall(transcript: Transcript, memory: Memory) -> View:
    """The view that a policy gives. A user's function has the last word, so it starts from everything."""
    end = len(transcript.messages)
    if isinstance(memory, Window):
        return (
            _turn_window(transcript, memory, end)
            if memory.tokens is None
            else _token_window(transcript, memory)
        )
    return View(
        transcript, end, summary=transcript.summary if isinstance(memory, Summary) else None
    )


def _turn_window(transcript: Transcript, window: Window, end: int, trim: Trim = NO_TRIM) -> View:
    floor = 0
    if window.turns is not None:
        too_many = max(0, transcript.exchange_of(end - 1) - window.turns)
        stride = window.turns // 2 + 1
        floor = transcript.starts[too_many + -too_many % stride]
    return View(transcript, end, trim, floor, window.old_tools)


@dataclass(slots=True)
class _Filling:
    """How a token window stood after the first `end` messages."""

    trim: Trim
    end: int = 0
    size: int = 0
    """At least the size of the view. It is exact whenever it is over the limit."""


def _token_window(transcript: Transcript, window: Window) -> View:
    """Go through the history as it grew, and halve the view each time that it was full.

    So the view depends on nothing but the history, and is the same after a restart.
    """
    messages, limit = transcript.messages, (window.tokens or 0) * TOKEN_BYTES
    transcript.cache = transcript.cache or {}
    filling = transcript.cache.setdefault(window, _Filling(transcript.trim(None)))
    for index in range(filling.end, len(messages)):
        end = filling.end = index + 1
        filling.size += size_of([messages[index]])
        is_mid_step = end < len(messages) and messages[end].role == "tool"
        if filling.size > limit and messages[index].role != "assistant" and not is_mid_step:
            filling.trim |= _make_room(_turn_window(transcript, window, end, filling.trim), limit)
            filling.size = _turn_window(transcript, window, end, filling.trim).size()
    view = _turn_window(transcript, window, len(messages), filling.trim)
    if filling.size > limit:
        return replace(view, trim=view.trim | Trim(first=transcript.starts[-1]))
    return view


def _make_room(view: View, limit: int) -> Trim:
    older = size_of(view.older().values())
    room = limit - (view.size() - older)
    if room < 0:
        # No trim can meet the limit, and a model that saw none of its steps would repeat them.
        room = limit
    return view.shrink(room // 2) if older > room else NO_TRIM


def summary_end(view: View, policy: Summary, dropped: int) -> int | None:
    """Where a new summary should end, if it is time for one. The model had no room for what is before `dropped`."""
    if view.transcript.summary_failed_at == view.end:
        return None
    end = _end_by_size(view, policy)
    if dropped > max(view.first, view.transcript.summary_failed_at, end or 0):
        return dropped
    return end


def _end_by_size(view: View, policy: Summary) -> int | None:
    transcript, limit = view.transcript, policy.after_tokens * TOKEN_BYTES
    if view.size() // TOKEN_BYTES <= policy.after_tokens:
        return None
    start = transcript.starts[-1]
    end = transcript.start_of(max(0, view.exchange - policy.keep_turns))
    if view.newest > start:
        cut = view.cut(limit // 2)
        end = cut if cut > start else end
        # Inside a turn, wait until there is enough to be worth a call, or each step would make one.
        untried = range(transcript.summary_failed_at, end)
        folded = [message for index, message in view.older().items() if index in untried]
        if not folded or size_of(folded) < limit // 4:
            return None
    return end if end > view.first else None
