"""A turn's limits."""

from agent_fsm.core.errors import LimitError
from agent_fsm.turn.run import Run


def check_budgets(run: Run) -> None:
    spent, limits = run.turn.spent, run.agent.limits
    for used, limit, unit in (
        (spent.steps, run.turn.overrides.max_steps or run.agent.max_steps, "steps (max_steps)"),
        (spent.tokens, limits.tokens, "tokens"),
        (run.conversation.tokens, limits.conversation_tokens, "tokens for the whole conversation"),
    ):
        if limit is not None and used >= limit:
            raise LimitError(f"The turn reached its limit of {limit} {unit}.")
