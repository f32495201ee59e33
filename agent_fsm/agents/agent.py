"""An agent: everything about a conversation that is not the conversation."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NoReturn, Self, TypeForm

from agent_fsm.agents.context import Context
from agent_fsm.agents.hooks import Hooks, as_hooks
from agent_fsm.agents.limits import Limits
from agent_fsm.agents.memory import Memory, Summary, Window, takes_context
from agent_fsm.agents.prices import Prices, prepare_prices
from agent_fsm.agents.reply import Reply
from agent_fsm.agents.retry import RetryPolicy
from agent_fsm.agents.roles import Instructions, Role, Roles, Toolset, output_shape, prepare_tools
from agent_fsm.agents.tools import Tool, ToolSource
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.messages import is_storable_name
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import Wrapper
from agent_fsm.models.base import Model, ModelSettings
from agent_fsm.models.providers import resolve_model

MAX_NAME_CHARS = 512

_KINDS: dict[str, Any] = {
    "name": str,
    "former_names": list | tuple,
    "instructions": str | Callable,
    "workflow": Workflow | None,
    "open_deps": Callable | None,
    "memory": Window | Summary | Callable | None,
    "settings": ModelSettings,
    "retry": RetryPolicy,
    "limits": Limits,
    "prices": Mapping,
    "max_steps": int | None,
    "tool_concurrency": int,
}


@dataclass(frozen=True, eq=False)
class Agent[Output = None]:
    """A model with its instructions, tools and policies. It is immutable, and any number of machines share it."""

    model: Model | str
    """A Model, or a string such as "openai:gpt-5-mini", "ollama:qwen3" or "local"."""
    _: KW_ONLY
    name: str = ""
    """What traces call it, and what its stored conversations are recorded as belonging to."""
    former_names: Sequence[str] = ()
    """Earlier names, whose conversations are this agent's too. An unnamed agent's name is ""."""
    instructions: Instructions = ""
    tools: Sequence[Callable[..., Any] | ToolSource] = ()
    output_type: TypeForm[Output] = None  # type: ignore[assignment]
    """A pydantic model that answers must fit, which makes `reply.output` one."""
    workflow: Workflow | None = None
    deps: Any = field(default=None, repr=False)
    """Anything that tools and hooks need. They find it at `context.deps`."""
    open_deps: Callable[[Context], AbstractAsyncContextManager[Any]] | None = field(
        default=None, repr=False
    )
    """Opened for each turn, whoever starts or resumes it. Its value takes the place of `deps`, which it is given."""
    hooks: Hooks | Sequence[Hooks] = ()
    memory: Memory = None
    settings: ModelSettings = ModelSettings()
    retry: RetryPolicy = RetryPolicy()
    limits: Limits = Limits()
    prices: Prices = field(default_factory=dict)
    """By model name, for models that have no list price, or another for you."""
    max_steps: int | None = 20
    """Model replies in one turn. None is no limit."""
    tool_concurrency: int = 1
    """Calls of one step that may run at once. At 1, side effects happen in the order of the calls."""
    roles: Roles = field(init=False, repr=False)
    runner: ClassVar[Callable[..., Awaitable[Reply[Any]]]]
    """What `run` calls. The runtime is built on agents, so `api.py` puts the two together."""

    def __post_init__(self) -> None:
        for name, kind in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind):
                raise ConfigurationError(
                    f"An agent's {name} can't be of type {type(value).__name__}."
                )
        if (self.max_steps is not None and self.max_steps < 1) or self.tool_concurrency < 1:
            raise ConfigurationError(
                "An agent's max_steps and tool_concurrency must be at least 1."
            )
        if isinstance(self.memory, type):
            raise ConfigurationError(f"memory takes an object: write {self.memory.__name__}(...).")
        if callable(self.memory):
            takes_context(self.memory)
        for name in (self.name, *self.former_names):
            if not is_storable_name(name) or len(name) > MAX_NAME_CHARS:
                raise ConfigurationError(
                    f"An agent's name must be text of at most {MAX_NAME_CHARS} characters, "
                    "with no NUL or lone surrogate."
                )
        for state in self.workflow.states.values() if self.workflow else ():
            if state.agent and state.agent.open_deps not in (None, self.open_deps):
                raise ConfigurationError(
                    f"The agent of state '{state.name}' has its own open_deps, but a turn opens only one. "
                    "Give it to the agent that has the workflow."
                )
        # Keep the prepared forms, so that a copy made by `replace` shares their clients and schemas.
        prepared = vars(self)
        prepared["model"] = resolve_model(self.model)
        prepared["tools"] = prepare_tools(self.tools)
        prepared["prices"] = prepare_prices(self.prices)
        prepared["retry"] = dataclasses.replace(
            self.retry, fallbacks=tuple(map(resolve_model, self.retry.fallbacks))
        )
        if isinstance(self.memory, Summary) and self.memory.model:
            prepared["memory"] = dataclasses.replace(
                self.memory, model=resolve_model(self.memory.model)
            )
        prepared["roles"] = Roles(self._own_role(), self.workflow)

    def _own_role(self) -> Role:
        return Role(
            models=tuple(map(resolve_model, [self.model, *self.retry.fallbacks])),
            instructions=(self.instructions,),
            tools=Toolset.of(prepare_tools(self.tools)),
            output=output_shape(self.output_type),
            settings=self.settings,
            retry=self.retry,
            hooks=as_hooks(self.hooks),
            deps=self.deps,
        )

    @property
    def names(self) -> set[str]:
        """The names under which a stored conversation is this agent's."""
        return {self.name, *self.former_names}

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    async def run(self, text: str, **options: Any) -> Reply[Output]:
        """Answer one message, in a conversation that is not kept. It takes the options of `process_message`.

        In a tool, a hook or an action, what it spends counts toward that turn's limits.
        """
        return await Agent.runner(self, text, **options)

    def as_tool(self, name: str, description: str) -> Tool[..., Any]:
        """This agent as a tool for another. Each call starts a child conversation."""
        return Tool(Subagent(self), name, description=description, idempotent=True)


class Subagent(Wrapper):
    """Hand a task to another agent.

    Args:
        task: What to do, with all that is needed to do it. The agent sees nothing else of this conversation.
    """

    def __init__(self, agent: Agent[Any]) -> None:
        self.agent = agent

    def __call__(self, task: str) -> NoReturn:
        # This gives the tool its schema. The executor runs the agent itself, in a child conversation.
        raise ConfigurationError(
            "An agent's as_tool() is for a model to call. List it in tools=[...]."
        )

    def wrapped(self) -> Sequence[object]:
        return self.agent.roles.code()


def check_agent(agent: Agent[Any]) -> Agent[Any]:
    if not isinstance(agent, Agent):
        raise ConfigurationError(
            f"Expected an Agent, such as Agent('openai:gpt-5-mini'), not {agent!r}."
        )
    return agent
