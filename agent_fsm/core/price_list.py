"""Vendors' list prices, from `genai-prices`. It is slow to import, so that waits until a price is asked for."""

import re
from bisect import bisect_left
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, NamedTuple

from annotated_types import Ge, Le
lazy from genai_prices import Usage
lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import ModelInfo, Provider

PERIOD_SECONDS = 1800
"""Listed prices change only on the hour or the half hour."""
TIERS = (32_000, 100_000, 128_000, 199_999, 200_000, 256_000, 272_000, 512_000, 524_288)
"""Every size of input above which some listed price changes."""

_MAKERS = (
    ("openai", r"gpt-\d|o\d"),
    ("anthropic", "claude-"),
    ("google", "gemini-"),
    ("x-ai", "grok-"),
)


class Calls(NamedTuple):
    """Model calls that are owed at one list price, with their counts added up."""

    vendor: str
    """A base URL, or a provider's name."""
    names: tuple[str, ...]
    """The first of these that the vendor lists is the model."""
    period: Annotated[int, Ge(0), Le(10**8)]
    """Of PERIOD_SECONDS since 1970."""
    number: Annotated[int, Ge(1)]
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    web_searches: int

    @property
    def rate(self) -> object:
        """This is equal for calls that are sure to have the same prices."""
        return self[:3], bisect_left(TIERS, self.input_tokens / self.number)

    def plus(self, other: Calls) -> Calls:
        counts = (ours + theirs for ours, theirs in zip(self[3:], other[3:], strict=True))
        return Calls(*self[:3], *counts)


@lru_cache(maxsize=1024)
def cost(calls: Calls) -> float | None:
    """US dollars, or None if the list lacks the model, or the price of a search that it ran."""
    provider = find_vendor(calls.vendor) or find_vendor(maker_of(calls.names) or calls.vendor)
    model = find_model(provider, calls.names) if provider else None
    if provider is None or model is None:
        return None

    def mean(count: int) -> Decimal:
        return Decimal(max(0, count) * 10**9 // calls.number) / 10**9

    # The tier depends on the size of one request, so price the mean call.
    read, written = mean(calls.cached_tokens), mean(calls.cache_write_tokens)
    fresh = mean(calls.input_tokens - calls.cached_tokens - calls.cache_write_tokens)
    usage = Usage(
        input_tokens=fresh + read + written,
        output_tokens=mean(calls.output_tokens),
        cache_read_tokens=read,
        cache_write_tokens=written,
        web_searches=mean(calls.web_searches),
    )
    time = datetime.fromtimestamp(calls.period * PERIOD_SECONDS, UTC)
    priced = model.calc_price(usage, provider, genai_request_timestamp=time)
    if calls.web_searches and priced.model_price.web_searches_kcount is None:
        return None
    return float(priced.total_price * calls.number)


def maker_of(names: tuple[str, ...]) -> str | None:
    """Who sells a model that nobody else can host, whatever gateway it is reached through."""
    found = (maker for name in names for maker, start in _MAKERS if re.match(start, name))
    return next(found, None)


def find_vendor(vendor: str) -> Provider | None:
    name, url = (None, vendor) if "://" in vendor else (vendor, None)
    try:
        provider = get_snapshot().find_provider(None, name, url)
    except LookupError:
        return None
    # Modal's addresses are also those of its customers' own servers.
    return None if url and provider.id == "modal" else provider


def find_model(provider: Provider, names: tuple[str, ...]) -> ModelInfo | None:
    for name in names:
        try:
            _, model = get_snapshot().find_provider_model(name, provider, None, None)
        except LookupError:
            continue
        # An entry with no price may be a free model, or a router to any other.
        if model.get_prices(datetime.fromtimestamp(0, UTC)).input_mtok is not None:
            return model
    return None
