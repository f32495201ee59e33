"""How far a tool call or an action has got, and the rule that neither runs twice."""

from enum import Enum, auto


class Progress(Enum):
    """The state of work that has no successful result yet."""

    NOT_STARTED = auto()
    RUNNING = auto()
    """Its start is in the journal. A process that finds it so on resuming can't know its outcome."""
    FAILED = auto()
    """It raised, so it is known to be over."""
    IN_DOUBT = auto()
    """It was cut off, and may or may not have taken effect."""


def may_start(progress: Progress, *, idempotent: bool) -> bool:
    """Work that may have taken effect starts again only if it is idempotent."""
    return idempotent or progress in (Progress.NOT_STARTED, Progress.FAILED)
