"""When a failed model call is made again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from agent_fsm.core.errors import ConfigurationError, ModelError, TransientModelError
from agent_fsm.models.base import Model

_jitter = random.SystemRandom()


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryPolicy:
    """Transient failures are retried with jittered exponential backoff. Others never are."""

    attempts: int = 4
    """Calls to one model in one step, counting the first."""
    first_wait: float = 0.5
    max_wait: float = 60.0
    """A server that asks for a longer wait is not retried."""
    fallbacks: Sequence[Model | str] = ()
    """Models to go on with, in order, when one is exhausted. The next turn starts from the first again."""

    def __post_init__(self) -> None:
        if self.attempts < 1 or self.first_wait < 0 or self.max_wait < 0:
            raise ConfigurationError(
                "A RetryPolicy needs at least 1 attempt, and waits that are not negative."
            )
        if isinstance(self.fallbacks, str):
            raise ConfigurationError(
                f"fallbacks is a list of models: write fallbacks=[{self.fallbacks!r}]."
            )

    def wait(self, error: ModelError, earlier_failures: int) -> float | None:
        """Seconds to wait before calling the same model again, or None if it is exhausted."""
        if not isinstance(error, TransientModelError) or earlier_failures + 1 >= self.attempts:
            return None
        asked = error.retry_after or 0
        if asked > self.max_wait:
            return None
        backoff = min(self.first_wait * 2.0 ** min(earlier_failures, 30), self.max_wait)
        return max(backoff * _jitter.uniform(0.5, 1), asked * _jitter.uniform(1, 1.1))
