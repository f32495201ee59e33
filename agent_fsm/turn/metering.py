"""Putting a price on each model call, and making none that a cost limit could not count."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from agent_fsm.agents.agent import Agent, Subagent
from agent_fsm.agents.prices import ListPrice, Prices, price_of
from agent_fsm.agents.roles import Role
from agent_fsm.core.bills import UNKNOWN, Bill
from agent_fsm.core.errors import ConfigurationError, ModelError
from agent_fsm.core.messages import AssistantMessage
from agent_fsm.core.usage import NO_USAGE, Usage
from agent_fsm.core.view import estimate_tokens
from agent_fsm.core.workflow.parts import Branch
from agent_fsm.models.base import Completion, Model, Request, Sink
from agent_fsm.turn import tracing
from agent_fsm.turn.budgets import bounds_cost, bounds_tokens, check_costs, check_spending
from agent_fsm.turn.run import Run

_found: set[ListPrice] = set()
"""Prices that have been checked, so that the list is loaded and they need no thread again."""


async def metered_call(run: Run, model: Model, request: Request, sink: Sink) -> Completion:
    """One call to a model. The usage of its reply, or of its error, has a cost."""
    is_limited = bounds_cost(run)
    if is_limited:
        await _require_prices(run, model)
        await check_costs(run)
    if is_limited or bounds_tokens(run):
        request = replace(request, check_budget=partial(_check_under_way, run, model))
    try:
        completion = await tracing.tracer.model(run, model, request, model.complete(request, sink))
    except ModelError as error:
        error.usage = unfinished_usage(run, model, request, error.partial_text, error.usage)
        raise
    usage = completion.usage
    bill = _bill(run, model, usage, completion.model)
    if bill is None or (bill == UNKNOWN and usage.total_tokens):
        return completion  # Its usage says as much by itself.
    usage = usage.with_bill(bill)
    if is_limited and usage.needs_price_list:
        cost = usage.cost  # The list was loaded before the call.
        usage = usage.with_bill(UNKNOWN if cost is None else cost)
    return Completion(completion.message, usage, completion.model, completion.id)


async def _check_under_way(run: Run, model: Model, usage: Usage) -> None:
    """Raise if what a call has used so far leaves nothing for another of its requests."""
    bill = _bill(run, model, usage, None)
    usage = usage if bill is None else usage.with_bill(bill)
    require_cost(run, model, usage)
    check_spending(run, usage)
    await check_costs(run, usage)


def unfinished_usage(
    run: Run, model: Model, request: Request, text: str, usage: Usage = NO_USAGE
) -> Usage:
    """The usage of a call that failed or was interrupted, after it had said `text`.

    Servers send their counts last, so those that never came are estimated for the bill. Otherwise
    one lost connection would leave a conversation's cost unknown for good.
    """
    if not text and usage.total_tokens is None:
        return usage
    said = estimate_tokens([AssistantMessage(text)]) if text else 0
    # A count that is far too low is one that came at the start of the stream, as Anthropic's does.
    is_final = usage.output_tokens is not None and 4 * usage.output_tokens >= said
    counted = usage if is_final else replace(usage, output_tokens=said)
    if usage.input_tokens is None:
        schemas = sum(len(f"{tool.description}{tool.json_schema}") for tool in request.tools)
        sent = estimate_tokens(request.messages) + (len(request.instructions) + schemas) // 4
        counted = replace(counted, input_tokens=sent)
    bill = _bill(run, model, counted, None)
    return usage if bill is None else usage.with_bill(bill)


def require_cost(run: Run, model: Model, usage: Usage) -> None:
    """Under a cost limit, fail the turn on a reply whose cost is unknown, even if it is the last."""
    if not bounds_cost(run) or usage.cost is not None:
        return
    if usage.input_tokens is None or usage.output_tokens is None:
        raise ConfigurationError(
            f"The cost limit can't be kept, as the model {model.name!r} did not report its usage. "
            "Have its server report it, or use Limits(tokens=), which estimates."
        )
    raise _no_price(model, searched=bool(usage.web_searches))


def _bill(run: Run, model: Model, usage: Usage, answered: str | None) -> Bill | None:
    """None if the server, or a model that wraps others, has already said what the call cost."""
    if usage.reported_cost is not None or (usage.bill and usage.bill != UNKNOWN):
        return None
    price = price_of(model, _prices(run.prices, run.role), answered)
    if isinstance(price, ListPrice):
        return price.bill(usage, run.session.clock.now())
    return price.bill(usage) if price else UNKNOWN


def _prices(agents: Prices, role: Role) -> Prices:
    """The agent's prices, and over them those of the agent that its state has handed off to."""
    for state in role.path:
        agents = {**agents, **state.agent.prices} if state.agent else agents
    return agents


async def _require_prices(run: Run, model: Model) -> None:
    """Check a model's price. Before a turn's first call, check all that the turn might come to."""
    agent = run.agent
    models = [(model, _prices(run.prices, run.role))]
    if run.turn.attempts.made == 0:
        # The agent's own model is checked when it is called, as a message may name another.
        models += [each for each in _models(agent, run.prices) if each[0] is not agent.model]
    for each, given in models:
        price = price_of(each, given)
        if isinstance(price, ListPrice) and price not in _found:
            if await asyncio.to_thread(price.is_missing):
                raise _no_price(each)
            _found.add(price)


def _models(agent: Agent[Any], callers: Prices) -> Iterator[tuple[Model, Prices]]:
    """Each model that an agent may call, in any state and through other agents, and its prices."""
    prices = {**callers, **agent.prices}
    for state in agent.workflow.paths if agent.workflow else [None]:
        role = agent.roles.in_state(state)
        if not (role.state and role.state.replaces_model):
            yield from ((model, _prices(prices, role)) for model in role.models)
        if summariser := getattr(role.memory or agent.memory, "model", None):
            yield summariser, prices
        tools = [tool.function for tool in role.tools.by_name.values()]
        for child in [*tools, *(role.state.branches if role.state else ())]:
            if isinstance(child, Subagent | Branch):
                yield from _models(child.agent, prices)


def _no_price(model: Model, *, searched: bool = False) -> ConfigurationError:
    price = "Price(input, output, search=...)" if searched else "Price(input, output)"
    return ConfigurationError(
        f"The cost limit can't be kept, as the price of the model {model.name!r} is unknown. "
        f"Give it, in dollars for a million tokens: Agent(prices={{{model.name!r}: {price}}})."
    )
