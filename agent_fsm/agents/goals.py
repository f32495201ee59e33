"""An autonomous run, as a workflow of four states."""

import inspect
from collections.abc import Callable
from typing import Any

lazy from pydantic import BaseModel

from agent_fsm.agents.context import Context
from agent_fsm.agents.tools import tool
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import State, Transition


def goal[Data: BaseModel, Step](
    data: type[Data],
    step: type[Step],
    *,
    prompt: Callable[[Data], str],
    apply: Callable[[Data, Step], object],
    until: Callable[[Data], object],
) -> Workflow:
    """A workflow that asks the model for a `step` and applies it to the `data`, until the data is as wanted.

    `machine.start()` runs it, within the agent's `max_steps` and `limits`. `apply` changes the data or
    returns new data. It runs again if its process dies under it, so side effects belong in tools.
    """

    @tool(idempotent=True)
    async def advance(context: Context[Any, Data]) -> None:
        if inspect.isawaitable(result := apply(context.data, context.output)):
            result = await result
        if isinstance(result, data) and result is not context.output:
            context.data = result

    return Workflow(
        [
            State("Checking"),
            State("Thinking", prompt=lambda context: prompt(context.data), output_type=step),
            State("Applying", run=advance),
            State("Reached", final=True),
        ],
        [
            Transition("reached", "Checking", "Reached", by="auto", guard=until),
            Transition("not_yet", "Checking", "Thinking", by="auto"),
            Transition("proposed", "Thinking", "Applying", by="auto"),
            Transition("applied", "Applying", "Checking", by="auto"),
        ],
        data=data,
        max_laps=None,
    )
