"""What one message sets in place of the agent's settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from agent_fsm.agents.hooks import Hooks
from agent_fsm.agents.roles import Role, Roles
from agent_fsm.agents.schemas import OutputType, Shape
from agent_fsm.core.errors import ChartError
from agent_fsm.core.events import Overrides
from agent_fsm.models.base import Model
from agent_fsm.models.providers import resolve_model

_resolvers: WeakKeyDictionary[Roles, Callable[[str], Model]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class LiveOptions:
    """The options of a message that can't be stored, and so stay in the process that sent it."""

    hooks: tuple[Hooks, ...] = ()
    model: Model | None = None
    output: Shape[Any] | None = None


def with_overrides(role: Role, roles: Roles, stored: Overrides, live: LiveOptions | None) -> Role:
    """A role for one message. A workflow state's own model or output type is left as it is."""
    model = named_model(roles, stored.model) if stored.model else live and live.model
    if model and role.models[0] is roles.own.models[0]:
        role = replace(role, models=(model, *role.models[1:]))
    if stored.output_type and _takes_agents_output(role):
        role = replace(role, output=live.output if live else None)
    if stored.settings:
        role = replace(role, settings=replace(role.settings, **stored.settings))
    return role


def output_types(roles: Roles, stored: Overrides | None, live: LiveOptions | None) -> OutputType:
    """The types of one message's answers. Without its own type at hand, its answer stays text."""
    if stored is None or stored.output_type is None:
        return roles.output_type

    only_output = Overrides(output_type=stored.output_type)

    def in_state(state: str | None) -> Shape[Any] | None:
        try:
            return with_overrides(roles.in_state(state), roles, only_output, live).output
        except ChartError:
            return None

    return in_state


def _takes_agents_output(role: Role) -> bool:
    return not any(
        each.output_type or each.into or each.agent or each.replaces_model for each in role.path
    )


def named_model(roles: Roles, name: str) -> Model:
    """Each agent keeps the models that its messages last named, so that they share connections."""
    if roles not in _resolvers:
        _resolvers[roles] = lru_cache(maxsize=64)(resolve_model)
    return _resolvers[roles](name)
