"""Which price a model has: the one that the user gave, none on this machine, or its vendor's."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import NamedTuple

from agent_fsm.core import price_list
from agent_fsm.core.bills import UNKNOWN, Bill
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.messages import well_formed
from agent_fsm.core.price_list import PERIOD_SECONDS, Calls
from agent_fsm.core.usage import Usage
from agent_fsm.models.base import Model
from agent_fsm.models.ollama import is_cloud_model
from agent_fsm.models.providers import PROVIDERS


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars for a million tokens."""

    input: float
    output: float
    cache_read: float | None = None
    """None is the price of input."""
    cache_write: float | None = None
    """None is the price of input."""
    search: float | None = None
    """US dollars for one web search. With None, the cost of a call that searched is unknown."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            left_out = value is None and name not in ("input", "output")
            if not (left_out or (isinstance(value, int | float) and 0 <= value < math.inf)):
                raise ConfigurationError(
                    f"Price({name}={value!r}) must be a finite number, and can't be negative."
                )

    def bill(self, usage: Usage) -> Bill:
        read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        parts = (
            (usage.input_tokens and max(0, usage.input_tokens - read - written), self.input),
            (usage.output_tokens, self.output),
            (read, self.input if self.cache_read is None else self.cache_read),
            (written, self.input if self.cache_write is None else self.cache_write),
            ((usage.web_searches or 0) * 1e6, self.search),
        )
        dollars = 0.0
        for count, price in parts:
            if count == 0 or price == 0:
                continue
            if count is None or price is None:
                return UNKNOWN
            dollars += count * price
        return dollars / 1e6


class ListPrice(NamedTuple):
    """Whatever a vendor's list says of a model."""

    vendor: str
    names: tuple[str, ...]

    def bill(self, usage: Usage, time: float) -> Bill:
        if usage.input_tokens is None or usage.output_tokens is None:
            return UNKNOWN
        calls = Calls(
            self.vendor,
            self.names,
            int(time // PERIOD_SECONDS),
            1,
            usage.input_tokens,
            usage.output_tokens,
            usage.cached_tokens or 0,
            usage.cache_write_tokens or 0,
            usage.web_searches or 0,
        )
        return (calls,)

    def is_missing(self) -> bool:
        """Whether a call is sure to have an unknown cost. This loads the list."""
        vendor = price_list.find_vendor(self.vendor)
        if "://" in self.vendor and (vendor is None or vendor.id == "openrouter"):
            return False  # The server may give its own figure.
        return vendor is None or price_list.find_model(vendor, self.names) is None


type Prices = Mapping[str, Price | str]
"""By a model's name: its price, or the listed model whose price it has, such as "openai:gpt-5-mini"."""

_FREE = Price(0, 0, search=0)
_MAX_NAME_CHARS = 200
_NO_ADDRESS = "://"
"""A custom model, or a server that is no vendor's."""


def prepare_prices(prices: Prices) -> Prices:
    """A checked copy, in which a model that is keyed as "openai:gpt-5-mini" is also found by its name."""
    by_name = {}
    for key, price in prices.items():
        is_listed = isinstance(price, str) and all(price.partition(":")) and "://" not in price
        if not (isinstance(key, str) and (is_listed or isinstance(price, Price))):
            raise ConfigurationError(
                "prices maps a model's name to a Price, or to a listed model such as "
                f'"openai:gpt-5-mini", not {key!r} to {price!r}.'
            )
        prefix, _, name = key.partition(":")
        if prefix in PROVIDERS and name:
            by_name[name] = price
    return {**by_name, **prices}


def price_of(model: Model, given: Prices, answered: str | None = None) -> Price | ListPrice | None:
    """`answered` is the server's name for the model, which for an alias says more than ours."""
    name = model.name
    price = given.get(name)
    if isinstance(price, str):
        vendor, _, name = price.partition(":")
        return ListPrice(vendor, (name,))
    if price:
        return price
    endpoint = getattr(model, "endpoint", None)
    is_local = getattr(endpoint, "direct", False) and not is_cloud_model(name)
    if is_local or getattr(model, "is_free", False):
        return _FREE
    url = getattr(endpoint, "url", None)
    return _vendors_price(url if isinstance(url, str) else _NO_ADDRESS, name, answered)


@lru_cache(maxsize=256)
def _vendors_price(url: str, name: str, answered: str | None) -> ListPrice | None:
    """It is cached so that calls share their names, which a conversation keeps."""
    answered = answered and well_formed(answered[:_MAX_NAME_CHARS])
    names = (answered, name) if answered and answered != name else (name,)
    if url.startswith("https://"):
        return ListPrice(url, names)
    return ListPrice(_NO_ADDRESS, names) if price_list.maker_of(names) else None
