"""An agent as it applies in one workflow state, worked out once."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from agent_fsm.agents.hooks import Hooks
from agent_fsm.agents.retry import RetryPolicy
from agent_fsm.agents.schemas import Shape
from agent_fsm.agents.tools import Tool, ToolSource, tool
from agent_fsm.core.errors import ChartError, ConfigurationError
from agent_fsm.core.workflow.definition import State, Transition, Workflow
from agent_fsm.models.base import Model, ModelSettings, Schema
from agent_fsm.models.providers import resolve_model

if TYPE_CHECKING:
    from agent_fsm.agents.agent import Agent, Instructions

_SETTINGS = ("needs_approval", "idempotent", "timeout")


@dataclass(frozen=True)
class Toolset:
    by_name: dict[str, Tool[..., Any]] = field(default_factory=dict)
    schemas: tuple[Schema, ...] = ()
    sources: tuple[ToolSource, ...] = ()

    @classmethod
    def of(cls, tools: Iterable[Tool[..., Any] | ToolSource]) -> "Toolset":
        by_name: dict[str, Tool[..., Any]] = {}
        sources = []
        for item in tools:
            if not isinstance(item, Tool):
                sources.append(item)
            elif (first := by_name.setdefault(item.name, item)).function != item.function:
                raise ConfigurationError(
                    f"Two tools are named '{item.name}'. Use tool(f, name=...), or a server's prefix=."
                )
            elif differing := [name for name in _SETTINGS if getattr(first, name) != getattr(item, name)]:
                raise ConfigurationError(
                    f"The tool '{item.name}' is listed twice, with different settings for {differing[0]}. "
                    "Make it once with tool(...), and list that in both places."
                )
        return cls(by_name, tuple(item.signature.schema for item in by_name.values()), tuple(sources))


@dataclass(frozen=True)
class Role:
    models: tuple[Model, ...]
    """The model, then its fallbacks."""
    instructions: "tuple[Instructions, ...]"
    """The agent's, then the state's."""
    tools: Toolset
    output: Shape[Any] | None
    settings: ModelSettings
    retry: RetryPolicy
    hooks: tuple[Hooks, ...]
    deps: Any
    state: State | None = None
    offers: dict[Transition, Schema] = field(default_factory=dict)
    """The model's transitions out of the state, as it sees them: as tools."""


def prepare_tools(tools: Sequence[Any]) -> tuple[Tool[..., Any] | ToolSource, ...]:
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise ConfigurationError("tools is a list: write tools=[...] even for one.")
    return tuple(item if hasattr(item, "list_tools") else tool(item) for item in tools)


def as_hooks(hooks: Hooks | Sequence[Hooks]) -> tuple[Hooks, ...]:
    listed = tuple(hooks) if isinstance(hooks, Sequence) else (hooks,)
    if not all(isinstance(item, Hooks) for item in listed):
        raise ConfigurationError("hooks must be a Hooks object, such as Hooks(before_tool=f), or a list of them.")
    return listed


def output_instructions(output: Shape[Any]) -> str:
    schema = to_json(output.schema.json_schema).decode()
    return f"Give your final answer as one JSON object, with no other text, that fits this JSON Schema:\n{schema}"


def cast_roles(agent: "Agent[Any]") -> dict[str | None, Role]:
    """The agent's own role under None, and its role in each state of its workflow."""
    own = Role(
        models=tuple(map(resolve_model, [agent.model, *agent.retry.fallbacks])),
        instructions=(agent.instructions,),
        tools=Toolset.of(prepare_tools(agent.tools)),
        output=_output(agent.output_type),
        settings=agent.settings,
        retry=agent.retry,
        hooks=as_hooks(agent.hooks),
        deps=agent.deps,
    )
    if (workflow := agent.workflow) is None:
        return {None: own}
    listed = {_identity(item) for state in workflow.states.values() for item in prepare_tools(state.tools)}
    offers = {move: _offer(move) for move in workflow.transitions if "model" in move.takers}
    roles = {name: _in_state(own, state, workflow, listed, offers) for name, state in workflow.states.items()}
    workflow.prove({name: role.tools.by_name.values() for name, role in roles.items()})
    return {None: own} | roles


def _in_state(
    own: Role, state: State, workflow: Workflow, listed: set[object], offers: dict[Transition, Schema]
) -> Role:
    if state.run:
        return replace(own, state=state, tools=Toolset(), output=None)
    role = own
    if state.agent:
        if state.agent.workflow:
            raise ChartError(f"The agent of state '{state.name}' has a workflow of its own. Use it with as_tool().")
        role = state.agent._role(None)
        role = replace(role, hooks=own.hooks + role.hooks, deps=own.deps if role.deps is None else role.deps)
    inherited: list[Tool[..., Any] | ToolSource] = [*role.tools.by_name.values(), *role.tools.sources]
    everywhere = [item for item in inherited if state.agent or _identity(item) not in listed]
    here = prepare_tools(state.tools)
    # The agent's copy of a tool is listed too, so that the state's can't quietly drop its settings.
    twins = [twin for item in here if (twin := role.tools.by_name.get(getattr(item, "name", "")))]
    tools = Toolset.of([*everywhere, *here, *twins])
    exits = {move: offers[move] for move in workflow.exits[state.name] if move in offers}
    if clash := next((move.trigger for move in exits if move.trigger in tools.by_name), None):
        raise ChartError(f"In the state '{state.name}', '{clash}' is both a tool and a trigger. Rename one.")
    return replace(
        role,
        models=(resolve_model(state.model), *role.models[1:]) if state.model else role.models,
        instructions=(*role.instructions, state.instructions or ""),
        tools=tools,
        output=_output(state.output_type) or role.output,
        state=state,
        offers=exits,
    )


def _identity(item: Tool[..., Any] | ToolSource) -> object:
    return item.name if isinstance(item, Tool) else id(item)


def _output(kind: type | None) -> Shape[Any] | None:
    return (
        None if kind is None else Shape(kind, re.sub(r"[^A-Za-z0-9_-]", "_", getattr(kind, "__name__", "answer"))[:64])
    )


def _offer(transition: Transition) -> Schema:
    description = transition.description or f"Move the conversation on to the state '{transition.target}'."
    if transition.payload is None:
        return Schema(transition.trigger, description, {"type": "object", "properties": {}})
    return Shape(transition.payload, transition.trigger, description).schema
