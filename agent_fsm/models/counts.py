"""Reads a server's report of what a call used, in the spellings that OpenAI's two formats have grown."""

from agent_fsm.core.usage import Usage
from agent_fsm.models.data import Json, as_object

_TICKS_PER_DOLLAR = 10**10


def read_usage(report: Json, old: Usage, read: str, written: str) -> Usage:
    """`old`, brought up to date. `read` and `written` are the format's words for input and output."""
    details = as_object(report.get(f"{read}_tokens_details"))
    inputs, outputs = report.get(f"{read}_tokens"), report.get(f"{written}_tokens")
    cached = details.get("cached_tokens") or report.get("prompt_cache_hit_tokens", report.get("num_cached_tokens"))
    cached = details.get("cached_tokens") if cached is None else cached
    stored = details.get("cache_write_tokens", report.get("cache_creation_input_tokens"))
    thought = as_object(report.get(f"{written}_tokens_details")).get("reasoning_tokens")
    total = report.get("total_tokens")
    if type(inputs) is type(outputs) is type(total) is int and (gap := total - inputs - outputs) > 0:
        if gap == (latest(cached, 0) or 0) + (latest(stored, 0) or 0):
            inputs += gap  # A gateway has passed on Anthropic's count, which leaves the cache out.
        else:
            outputs += gap  # Gemini and xAI bill thinking as output, and leave it out of that count.
            thought = thought or gap
    new = Usage(
        latest(inputs, old.input_tokens),
        latest(outputs, old.output_tokens),
        latest(cached, old.cached_tokens),
        latest(thought, old.reasoning_tokens),
        latest(stored, old.cache_write_tokens),
        latest(_searches(report), old.web_searches),
        _dollars(report, old.reported_cost),
    )
    return new if new.input_tokens or new.output_tokens else old  # All zeros is a placeholder.


def latest(new: object, old: int | None) -> int | None:
    """A count, unless it is none, or a zero that would overwrite one."""
    amount = _amount(new)
    return int(amount) if amount or (amount == 0 and old is None) else old


def _amount(value: object) -> float | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**53:
        return value
    return None


def _searches(report: Json) -> object:
    if tools := report.get("server_tool_use") or report.get("server_tool_use_details"):
        return as_object(tools).get("web_search_requests")
    return as_object(report.get("server_side_tool_usage_details")).get("web_search_calls")  # xAI


def _dollars(report: Json, old: float | None) -> float | None:
    """OpenRouter's credits and Perplexity's total are dollars. xAI counts in ticks."""
    if (ticks := _amount(report.get("cost_in_usd_ticks"))) is not None:
        return ticks / _TICKS_PER_DOLLAR
    given = report.get("cost")
    cost = _amount(given.get("total_cost") if type(given) is dict else given)
    if cost is None or not report.get("is_byok"):
        return old if cost is None else float(cost)
    # With the user's own key, that is only OpenRouter's fee, and the provider bills the rest.
    upstream = _amount(as_object(report.get("cost_details")).get("upstream_inference_cost"))
    return old if upstream is None else float(cost + upstream)
