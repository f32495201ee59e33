"""An agent as it applies in one workflow state, worked out once."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, get_origin

from pydantic_core import to_json
lazy from pydantic import BaseModel

from agent_fsm.agents.context import Context
from agent_fsm.agents.hooks import Hooks
from agent_fsm.agents.json_schemas import as_parameters, options
from agent_fsm.agents.memory import Memory, Summary, Window, takes_context
from agent_fsm.agents.retry import RetryPolicy
from agent_fsm.agents.schemas import Shape, Validator
from agent_fsm.agents.tools import Tool, ToolSource, tool
from agent_fsm.core.errors import ChartError, ConfigurationError
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import History, State, Transition
from agent_fsm.models.base import Model, ModelSettings, Schema, legal_name
from agent_fsm.models.providers import resolve_model

type Instructions = str | Callable[[Context], str | Awaitable[str]]

_SETTINGS = ("needs_approval", "idempotent", "timeout")


@dataclass(frozen=True)
class Toolset:
    by_name: dict[str, Tool[..., Any]] = field(default_factory=dict)
    schemas: tuple[Schema, ...] = ()
    sources: tuple[ToolSource, ...] = ()

    @classmethod
    def of(cls, tools: Iterable[Tool[..., Any] | ToolSource]) -> Toolset:
        by_name: dict[str, Tool[..., Any]] = {}
        sources = []
        for item in tools:
            if not isinstance(item, Tool):
                sources.append(item)
            elif (first := by_name.setdefault(item.name, item)).function != item.function:
                raise ConfigurationError(
                    f"Two tools are named '{item.name}'. Use tool(f, name=...), or a server's prefix=."
                )
            elif differing := [
                name for name in _SETTINGS if getattr(first, name) != getattr(item, name)
            ]:
                raise ConfigurationError(
                    f"The tool '{item.name}' is listed twice, with different settings for {differing[0]}. "
                    "Make it once with tool(...), and list that in both places."
                )
        return cls(
            by_name, tuple(item.signature.schema for item in by_name.values()), tuple(sources)
        )


@dataclass(frozen=True)
class Role:
    models: tuple[Model, ...]
    """The model, then its fallbacks."""
    instructions: tuple[Instructions, ...]
    """The agent's, then those of the state's parents, then the state's."""
    tools: Toolset
    output: Shape[Any] | None
    settings: ModelSettings
    retry: RetryPolicy
    hooks: tuple[Hooks, ...]
    deps: Any
    path: tuple[State, ...] = ()
    """The state's parents from the outside in, then the state."""
    memory: Memory = None
    """The state's policy. None leaves it to the agent."""
    offers: dict[Transition, Schema] = field(default_factory=dict)
    """The model's transitions out of the state, as it sees them: as tools."""

    @property
    def state(self) -> State | None:
        return self.path[-1] if self.path else None


def prepare_tools(tools: Sequence[Any]) -> tuple[Tool[..., Any] | ToolSource, ...]:
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise ConfigurationError("tools is a list: write tools=[...] even for one.")
    return tuple(item if hasattr(item, "list_tools") else tool(item) for item in tools)


def output_schema(output: Shape[Any] | None) -> Schema | None:
    """What a request says of the answer."""
    return None if output is None or output.is_text else output.schema


def output_instructions(output: Shape[Any]) -> str:
    if output.is_text:
        return ""
    schema = to_json(output.schema.json_schema).decode()
    return f"Give your final answer as one JSON object, with no other text, that fits this JSON Schema:\n{schema}"


class Roles:
    """An agent's own role, and its role in each state of its workflow."""

    def __init__(self, own: Role, workflow: Workflow | None) -> None:
        self.own = own
        self._workflow = workflow
        self._by_state: dict[str, Role] = {}
        self.actions: dict[int, Tool[..., Any]] = {}
        """Each action with its settings, by the `id` of the function, which the workflow keeps alive."""
        if workflow is None:
            return
        if workflow.data:
            _check_defined(workflow.data)
        states = workflow.states.values()
        self.actions = {id(action): tool(action) for state in states for action in state.actions}
        tools = {state: prepare_tools(state.tools) for state in states}
        listed = {_identity(item) for items in tools.values() for item in items}
        offers = {each: _offer(each) for each in workflow.transitions if "model" in each.takers}
        settings: dict[State, Role] = {}
        for name, path in workflow.paths.items():
            role = own
            for state in path:
                role = settings[state] = settings.get(state) or _within(role, state, own)
            here = [item for state in path for item in tools[state]]
            exits = {each: offers[each] for each in workflow.exits[name].get("model", ())}
            if path[-1].replaces_model:
                self._by_state[name] = replace(own, path=path, tools=Toolset(), output=None)
            else:
                self._by_state[name] = _with_tools(role, here, listed, exits)
        workflow.prove({name: role.tools.by_name.values() for name, role in self._by_state.items()})

    def in_state(self, stored_name: str | None) -> Role:
        """The role in a conversation's state. It raises a ChartError if there is no such state."""
        workflow = self._workflow
        if workflow:
            return self._by_state[workflow.state(stored_name or workflow.chart.initial).name]
        if stored_name is not None:
            raise ChartError(
                f"The conversation is in the workflow state '{stored_name}', "
                "but this agent has no workflow."
            )
        return self.own

    def output_type(self, stored_name: str | None) -> Shape[Any] | None:
        """The type of the answers that were given in a state, if there still is such a state."""
        try:
            return self.in_state(stored_name).output
        except ChartError:
            return None

    def answers_with_data(self, stored_name: str | None) -> bool:
        """Whether a state's answers are forms that it fills in for the workflow's data."""
        if self.output_type(stored_name) is None:
            return False
        state = self.in_state(stored_name).state
        return bool(state and state.into)

    def code(self) -> list[object]:
        """Every tool, action and branch that the agent can run, in any state."""
        roles = [self.own, *self._by_state.values()]
        tools = [item for role in roles for item in role.tools.by_name.values()]
        states = self._workflow.states.values() if self._workflow else ()
        return [
            *tools,
            *(action for state in states for action in (*state.actions, *state.branches)),
        ]


def _check_defined(data: type[BaseModel]) -> None:
    """Pydantic would wait for the first message to say that an annotation names nothing."""
    try:
        data.model_rebuild(_types_namespace={})
    except NameError as error:
        raise ConfigurationError(
            f"The workflow's data model {data.__name__} uses '{error.name}', which is not defined "
            "when the program runs. Import it outside of TYPE_CHECKING."
        ) from error


def _within(outer: Role, state: State, own: Role) -> Role:
    """The settings inside a state, given those around it. Its tools are added later."""
    role = outer
    if state.agent:
        if state.agent.workflow:
            raise ChartError(
                f"The agent of state '{state.name}' has a workflow of its own. Use it with as_tool()."
            )
        role = state.agent.roles.own
        role = replace(
            role,
            instructions=(*role.instructions, *outer.instructions[1:]),
            hooks=own.hooks + role.hooks,
            deps=own.deps if role.deps is None else role.deps,
        )
    return replace(
        role,
        models=(resolve_model(state.model), *role.models[1:]) if state.model else role.models,
        instructions=(*role.instructions, state.instructions or ""),
        output=output_shape(state.output_type) or role.output,
        path=(*outer.path, state),
        memory=outer.memory if state.memory is None else _memory(state),
    )


def _memory(state: State) -> Memory:
    memory: Memory = state.memory
    if isinstance(memory, type) or not (callable(memory) or isinstance(memory, Window | Summary)):
        raise ChartError(
            f"The state '{state.name}' needs a Window(...), a Summary(...) or a function as its memory."
        )
    if callable(memory):
        takes_context(memory)
    elif isinstance(memory, Summary) and memory.model:
        return replace(memory, model=resolve_model(memory.model))
    return memory


def _with_tools(
    role: Role,
    here: Sequence[Tool[..., Any] | ToolSource],
    listed: set[object],
    exits: dict[Transition, Schema],
) -> Role:
    """`here` are the tools of the state and its parents, and `listed` those of any state."""
    inherited: list[Tool[..., Any] | ToolSource] = [
        *role.tools.by_name.values(),
        *role.tools.sources,
    ]
    is_handed_over = any(state.agent for state in role.path)
    everywhere = [item for item in inherited if is_handed_over or _identity(item) not in listed]
    # The agent's copy of a tool is listed too, so that the state's can't quietly drop its settings.
    twins = [twin for item in here if (twin := role.tools.by_name.get(getattr(item, "name", "")))]
    tools = Toolset.of([*everywhere, *here, *twins])
    if clash := next((each.trigger for each in exits if each.trigger in tools.by_name), None):
        raise ChartError(
            f"In the state '{role.path[-1].name}', '{clash}' is both a tool and a trigger. Rename one."
        )
    return replace(role, tools=tools, offers=exits)


def _identity(item: Tool[..., Any] | ToolSource) -> object:
    return item.name if isinstance(item, Tool) else id(item)


def output_shape(kind: Any) -> Shape[Any] | None:
    """The shape of any type that pydantic takes. It is cached, as each message may name one."""
    if kind is None:
        return None
    try:
        hash(kind)
    except TypeError:
        return _shape.__wrapped__(kind, repr(kind))
    return _shape(kind, repr(kind))


@lru_cache(maxsize=256)
def _shape(kind: Any, spelling: str) -> Shape[Any]:
    """The spelling tells `A | B` from `B | A`, which are equal but validate differently."""
    if not (callable(kind) or get_origin(kind) or hasattr(kind, "__value__")):
        raise ConfigurationError(f"An output_type must be a type, not {spelling}.")
    return Shape(kind, legal_name(getattr(kind, "__name__", "answer")))


def _offer(transition: Transition) -> Schema:
    way = "back to where it left" if isinstance(transition.target, History) else "on to"
    default = f"Move the conversation {way} the state '{transition.target_name}'."
    description = transition.description or default
    payload = (
        Validator(transition.payload, transition.trigger).json_schema if transition.payload else {}
    )
    if any(each.get("type", "object") != "object" for each in options(payload, payload)):
        raise ConfigurationError(
            f"The payload of '{transition.trigger}' must be a model with fields."
        )
    return Schema(transition.trigger, description, as_parameters(payload))
