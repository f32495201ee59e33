"""What model calls have used."""

from dataclasses import field
from math import inf

from agent_fsm.core import bills
from agent_fsm.core.bills import Bill, StoredBill
from agent_fsm.core.frozen import frozen


@frozen
class Usage:
    """Tokens that servers reported, and their cost. A count that none reported is None, not zero."""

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
    """US dollars, by the server's own figure. In a sum it covers only the calls that had one."""
    bill: StoredBill | None = field(default=None, compare=False, repr=False, kw_only=True)
    """What `cost` is worked out from, where the other fields don't say. The turn sets it."""

    @property
    def total_tokens(self) -> int | None:
        return _sum(self.input_tokens, self.output_tokens)

    @property
    def cost(self) -> float | None:
        """US dollars, or None if any part is unknown. The first list price takes a moment to load."""
        return bills.total(self._bill())

    @property
    def needs_price_list(self) -> bool:
        """Whether reading `cost` may be slow."""
        return self.bill is not None and bills.needs_price_list(self.bill)

    def with_bill(self, bill: Bill) -> Usage:
        """`dataclasses.replace`, in half the time."""
        return Usage(
            self.input_tokens,
            self.output_tokens,
            self.cached_tokens,
            self.reasoning_tokens,
            self.cache_write_tokens,
            self.web_searches,
            self.reported_cost,
            bill=bill,
        )

    def _bill(self) -> Bill:
        if self.bill is not None:
            return self.bill
        if self.reported_cost is not None:
            return float(self.reported_cost) if 0 <= self.reported_cost < inf else bills.UNKNOWN
        used = self.input_tokens or self.output_tokens or self.web_searches
        return bills.UNKNOWN if used else 0.0

    def __add__(self, other: Usage) -> Usage:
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
            bill=bills.add(self._bill(), other._bill()),
        )


NO_USAGE = Usage()


def _sum[N: (int, float)](left: N | None, right: N | None) -> N | None:
    return right if left is None else left + (right or 0)
