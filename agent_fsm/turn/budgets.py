"""A turn's limits, and those of the turns that it works for."""

import asyncio
from collections.abc import Iterator

from agent_fsm.core.bills import in_dollars
from agent_fsm.core.errors import ConfigurationError, LimitError
from agent_fsm.core.usage import NO_USAGE, Usage
from agent_fsm.turn.family import Account
from agent_fsm.turn.run import Run


def check_budgets(run: Run) -> None:
    """Raise if no model call is left."""
    limit = run.turn.overrides.max_steps or run.agent.max_steps
    if limit is not None and run.turn.spent.steps >= limit:
        raise LimitError(f"The turn reached its limit of {limit} steps (max_steps).")
    check_spending(run)


def check_spending(run: Run, under_way: Usage = NO_USAGE) -> None:
    """Raise if the tokens or the money are spent. A cost that has yet to be looked up is left to `check_costs`.

    `under_way` is what a model call that has not ended has used so far.
    """
    for account in run.account.lineage():
        limits = account.limits
        if limits.bounds_tokens:
            unreported = account.unreported_tokens + (under_way.total_tokens or 0)
            for used, limit, unit in (
                (account.turn.spent.tokens, limits.tokens, "tokens"),
                (
                    account.conversation.tokens,
                    limits.conversation_tokens,
                    "tokens for the whole conversation",
                ),
            ):
                if limit is not None and used + unreported >= limit:
                    raise LimitError(f"The turn reached its limit of {limit} {unit}.")
    for name, dollars, usage, account in _cost_limits(run, under_way):
        if not usage.needs_price_list:
            _check_cost(name, dollars, usage.cost, account)


async def check_costs(run: Run, under_way: Usage = NO_USAGE) -> None:
    """Raise if a cost limit has been reached, or can't be kept."""
    for name, limit, usage, account in _cost_limits(run, under_way):
        _check_cost(name, limit, await cost_of(usage), account)


def bounds_tokens(run: Run) -> bool:
    return any(account.limits.bounds_tokens for account in run.account.lineage())


def bounds_cost(run: Run) -> bool:
    return any(account.limits.bounds_cost for account in run.account.lineage())


async def cost_of(usage: Usage) -> float | None:
    """`usage.cost`, without blocking the event loop."""
    return await asyncio.to_thread(lambda: usage.cost) if usage.needs_price_list else usage.cost


def _check_cost(name: str, limit: float, cost: float | None, account: Account) -> None:
    whose = "turn" if name == "cost" else "conversation"
    if cost is None:
        raise ConfigurationError(
            f"Limits({name}=) can't be kept: this {whose} has a model call whose cost is unknown, "
            "as it had no price or no reported usage. Agent(prices=) gives later calls a price."
        )
    cost = round(cost + account.unreported_dollars, 10)
    if cost >= limit:
        raise LimitError(
            f"The {whose} reached its cost limit of {in_dollars(limit)}, "
            f"having spent {in_dollars(cost)}."
        )


def _cost_limits(run: Run, under_way: Usage) -> Iterator[tuple[str, float, Usage, Account]]:
    for account in run.account.lineage():
        limits = account.limits
        if limits.bounds_cost:
            for name, limit, usage in (
                ("cost", limits.cost, account.turn.spent.usage),
                ("conversation_cost", limits.conversation_cost, account.conversation.usage),
            ):
                if limit is not None:
                    yield name, limit, usage + under_way, account
