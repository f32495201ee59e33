"""The library's logger: structlog over `logging`, silent until the application configures that."""

import logging
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

lazy import structlog  # It imports rich, which a program that logs nothing should not wait for.

from agent_fsm.core import events as ev

_logger = logging.getLogger("agent_fsm")
_logger.addHandler(logging.NullHandler())
_ids: ContextVar[tuple[str, str] | None] = ContextVar("agent_fsm_ids", default=None)


def bind_ids(conversation_id: str, turn_id: str) -> None:
    """Name the turn in all that is logged in the current context, by us or by a tool that uses structlog."""
    _ids.set((conversation_id, turn_id))
    if contextvars := sys.modules.get("structlog.contextvars"):
        contextvars.bind_contextvars(conversation_id=conversation_id, turn_id=turn_id)


@cache
def _structured() -> Any:
    def render(logger: Any, level: str, entry: Any) -> dict[str, Any]:
        """Put the fields in the message for plain handlers, and in the record for structured ones."""
        exc_info = entry.pop("exc_info", None)
        event = entry.pop("event")
        line = " ".join([event, *(f"{name}={value!r}" for name, value in entry.items())])
        return {"msg": line, "exc_info": exc_info, "extra": {"fields": entry}}

    return structlog.wrap_logger(
        _logger,
        processors=[structlog.contextvars.merge_contextvars, render],
        wrapper_class=structlog.stdlib.BoundLogger,
    ).bind()


def log(level: int, event: str, **fields: object) -> None:
    """Log an event. Fields must hold no prompt text and no key."""
    if _logger.isEnabledFor(level):
        if ids := _ids.get():
            fields = {"conversation_id": ids[0], "turn_id": ids[1], **fields}
        _structured().log(level, event, **fields)


def log_events(conversation_id: str, events: Iterable[ev.Event]) -> None:
    """Log outcomes at INFO, and moves and tool calls at DEBUG."""
    if not _logger.isEnabledFor(logging.INFO):
        return
    for event in events:
        ids = {"conversation_id": conversation_id, "turn_id": event.message_id}
        match event:
            case ev.TurnEnded():
                log(
                    logging.INFO, "turn_ended", **ids, status=event.status.value, error=event.error and event.error.kind
                )
            case ev.StateChanged():
                log(
                    logging.DEBUG,
                    "state_changed",
                    **ids,
                    source=event.source,
                    trigger=event.trigger,
                    target=event.target,
                )
            case ev.ToolFinished(result=result):
                log(logging.DEBUG, "tool_finished", **ids, tool=result.name, is_error=result.is_error)
