"""The library's logger: structlog over `logging`, silent until the application configures that."""

import logging
from functools import cache
from typing import Any

_logger = logging.getLogger("agent_fsm")
_logger.addHandler(logging.NullHandler())


@cache
def _structured() -> Any:
    import structlog  # It imports rich, which a program that logs nothing should not wait for.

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
        _structured().log(level, event, **fields)
