"""When a failed model call is made again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.models.base import Model

_ATTEMPTS = 4
_MAX_WAIT = 60.0
_MAX_OPEN_ENDED_BACKOFF = 30.0
_jitter = random.SystemRandom()


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryPolicy:
    """Transient failures are retried with jittered exponential backoff. Others never are."""

    attempts: int | Literal["auto"] | None = "auto"
    """Calls to one model in one step, counting the first. None sets no limit.

    "auto" is 4, but the last model's outages and rate limits are waited out for `outage_wait`.
    """
    first_wait: float = 0.5
    max_wait: float | None = None
    """A server that asks for a longer wait is not retried. None is 60 s, or the rest of an outage's wait."""
    outage_wait: float = 300.0
    fallbacks: Sequence[Model | str] = ()
    """Models to go on with, in order, when one is exhausted. The next turn starts from the first again."""

    def __post_init__(self) -> None:
        attempts = self.attempts
        if attempts not in ("auto", None) and not (isinstance(attempts, int) and attempts >= 1):
            raise ConfigurationError(
                f'A RetryPolicy needs at least 1 attempt, or "auto" or None, not {attempts!r}.'
            )
        for name in ("first_wait", "max_wait", "outage_wait"):
            seconds = getattr(self, name)
            is_valid = isinstance(seconds, int | float) and seconds >= 0
            if not is_valid and (name, seconds) != ("max_wait", None):
                raise ConfigurationError(
                    f"{name} must be a number of seconds that is not negative, not {seconds!r}."
                )
        if self.outage_wait == float("inf"):
            raise ConfigurationError("To wait without a limit, write attempts=None.")
        if isinstance(self.fallbacks, str):
            raise ConfigurationError(
                f"fallbacks is a list of models: write fallbacks=[{self.fallbacks!r}]."
            )

    def allows(self, failures: int) -> bool:
        """Whether another attempt may follow this many failures."""
        limit = _ATTEMPTS if self.attempts == "auto" else self.attempts
        return limit is None or failures < limit

    def wait(self, failures: int, asked: float, time_left: float | None = None) -> float | None:
        """Seconds to wait after this many failures, or None if the server has `asked` for too many.

        `time_left` is what remains of the wait for an outage.
        """
        default = _MAX_WAIT if time_left is None else time_left
        longest = default if self.max_wait is None else self.max_wait
        if asked > longest or (time_left is not None and asked >= time_left):
            return None
        first = self.first_wait
        if failures >= _ATTEMPTS and not isinstance(self.attempts, int):
            # No count bounds these attempts, so waits of zero would flood the journal.
            first, longest = max(first, 0.01), min(max(longest, 1), _MAX_OPEN_ENDED_BACKOFF)
        backoff = min(first * 2.0 ** min(failures - 1, 30), longest)
        wait = max(backoff * _jitter.uniform(0.5, 1), asked * _jitter.uniform(1, 1.1))
        return wait if time_left is None else min(wait, time_left)
