"""What model calls have used."""

from dataclasses import dataclass
from typing import TypeVar

N = TypeVar("N", int, float)


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens that servers reported. A count that none reported is None, not zero."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    """The part of the input that the server had cached."""
    reasoning_tokens: int | None = None
    """The part of the output that was reasoning."""
    cache_write_tokens: int | None = None
    """The part of the input that the server wrote to its cache."""
    web_searches: int | None = None
    """Searches that the provider ran, and charges for."""
    reported_cost: float | None = None
    """US dollars, by the server's own figure."""

    @property
    def total_tokens(self) -> int | None:
        return _sum(self.input_tokens, self.output_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        if self is NO_USAGE:
            return other
        return Usage(
            _sum(self.input_tokens, other.input_tokens),
            _sum(self.output_tokens, other.output_tokens),
            _sum(self.cached_tokens, other.cached_tokens),
            _sum(self.reasoning_tokens, other.reasoning_tokens),
            _sum(self.cache_write_tokens, other.cache_write_tokens),
            _sum(self.web_searches, other.web_searches),
            _sum(self.reported_cost, other.reported_cost),
        )


NO_USAGE = Usage()


def _sum(left: N | None, right: N | None) -> N | None:
    return right if left is None else left + (right or 0)
