"""A turn's limits."""

import asyncio

from agent_fsm.core.bills import in_dollars
from agent_fsm.core.errors import ConfigurationError, LimitError
from agent_fsm.core.usage import Usage
from agent_fsm.turn.run import Run


def check_budgets(run: Run) -> None:
    """Raise if no model call is left. A cost that has yet to be looked up is left to `check_costs`."""
    spent, limits = run.turn.spent, run.agent.limits
    for used, limit, unit in (
        (spent.steps, run.turn.overrides.max_steps or run.agent.max_steps, "steps (max_steps)"),
        (spent.tokens, limits.tokens, "tokens"),
        (run.conversation.tokens, limits.conversation_tokens, "tokens for the whole conversation"),
    ):
        if limit is not None and used >= limit:
            raise LimitError(f"The turn reached its limit of {limit} {unit}.")
    if limits.bounds_cost:
        for name, dollars, usage in _cost_limits(run):
            if not usage.needs_price_list:
                _check_cost(name, dollars, usage.cost)


def _check_cost(name: str, limit: float, cost: float | None) -> None:
    whose = "turn" if name == "cost" else "conversation"
    if cost is None:
        raise ConfigurationError(
            f"Limits({name}=) can't be kept: this {whose} has a model call whose cost is unknown, "
            "as it had no price or no reported usage. Agent(prices=) gives later calls a price."
        )
    if cost >= limit:
        raise LimitError(
            f"The {whose} reached its cost limit of {in_dollars(limit)}, "
            f"having spent {in_dollars(cost)}."
        )


def _cost_limits(run: Run) -> list[tuple[str, float, Usage]]:
    limits = run.agent.limits
    both = (
        ("cost", limits.cost, run.turn.spent.usage),
        ("conversation_cost", limits.conversation_cost, run.conversation.usage),
    )
    return [(name, limit, usage) for name, limit, usage in both if limit is not None]


async def cost_of(usage: Usage) -> float | None:
    """`usage.cost`, without blocking the event loop."""
    return await asyncio.to_thread(lambda: usage.cost) if usage.needs_price_list else usage.cost


async def check_costs(run: Run) -> None:
    """Raise if a cost limit has been reached, or can't be kept."""
    for name, limit, usage in _cost_limits(run):
        _check_cost(name, limit, await cost_of(usage))


async def cost_left(run: Run) -> float | None:
    """What the turn may still spend, if it has a limit. After an unknown cost that is nothing."""
    left = []
    for _, limit, usage in _cost_limits(run):
        cost = await cost_of(usage)
        left.append(0.0 if cost is None else max(0.0, round(limit - cost, 12)))
    return min(left, default=None)


def tokens_left(run: Run) -> int | None:
    limits = run.agent.limits
    budgets = [
        (limits.tokens, run.turn.spent.tokens),
        (limits.conversation_tokens, run.conversation.tokens),
    ]
    left = [max(0, limit - spent) for limit, spent in budgets if limit is not None]
    return min(left, default=None)
