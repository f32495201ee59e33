"""Tools: functions that a model may call, with a schema made from their signature and docstring."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from types import MethodType
from typing import Any, Protocol, overload

from agent_fsm.agents.signatures import Signature as Signature
from agent_fsm.agents.signatures import local_names, read_signature, with_repairs
from agent_fsm.core.annotations import is_async
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.workflow.checks import TOOL_NAME
from agent_fsm.core.workflow.parts import Wrapper

type NeedsApproval = bool | Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True, eq=False)
class Tool[**P, R](Wrapper):
    """A function with its settings. Calling it calls the function."""

    function: Callable[P, R]
    name: str
    _: KW_ONLY
    description: str | None = None
    idempotent: bool = False
    needs_approval: NeedsApproval = False
    timeout: float | None = None
    given_signature: Signature | None = field(default=None, repr=False)
    """For a tool whose schema does not come from its function."""
    scope: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Local names for the function's annotations, which may be gone by the time they are read."""

    def __post_init__(self) -> None:
        vars(self)["__doc__"] = self.function.__doc__
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and self.timeout > 0
        ):
            raise ConfigurationError(
                f"The timeout of tool '{self.name}' must be a positive number of seconds."
            )

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        return (
            self
            if instance is None
            else replace(self, function=MethodType(self.function, instance))
        )

    def wrapped(self) -> list[object]:
        return [self.function]

    @cached_property
    def is_async(self) -> bool:
        """If not, it needs a thread."""
        return is_async(self.function)

    @cached_property
    def signature(self) -> Signature:
        """Read when an agent takes the tool, by which time the names in its annotations exist."""
        if not TOOL_NAME.fullmatch(self.name):
            raise ConfigurationError(
                f"{self.name!r} can't be a tool's name. Use 1 to 64 letters, digits, '_' or '-': tool(f, name=...)."
            )
        try:
            if self.given_signature:
                return with_repairs(self.given_signature)
            return read_signature(self.function, self.name, self.description, self.scope)
        except (AttributeError, NameError, SyntaxError, TypeError, ValueError) as error:
            raise ConfigurationError(
                f"The function '{self.name}' can't be a tool: {error}"
            ) from error


class ToolSource(Protocol):
    """Tools that are known only at run time, such as an MCP server's. It is asked before each step."""

    def list_tools(self) -> Awaitable[Sequence[Tool[..., Any]]]: ...


@overload
def tool[**P, R](
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    needs_approval: NeedsApproval = False,
    timeout: float | None = None,
) -> Tool[P, R]: ...


@overload
def tool[**P, R](
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    needs_approval: NeedsApproval = False,
    timeout: float | None = None,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...


def tool(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Give a tool settings. A plain function is a tool without this.

    Args:
        idempotent: Running it twice is harmless, so it may run again if its process died under it.
        needs_approval: True, or a predicate on the dictionary of validated arguments.
        timeout: Seconds after which the model is told that the outcome is unknown.
    """
    if function is None:
        return partial(tool, **settings)
    if isinstance(function, Tool):
        return replace(function, **settings) if settings else function
    if not callable(function):
        raise ConfigurationError(f"A tool must be a function, not {function!r}.")
    named = function.func if isinstance(function, partial) else function
    if isinstance(named, Tool) and isinstance(function, partial):
        return replace(
            named, function=partial(named.function, *function.args, **function.keywords), **settings
        )
    if isinstance(wrapped := inspect.unwrap(named), Tool):
        raise ConfigurationError(
            f"A decorator hides the settings of the tool '{wrapped.name}'. Put @tool above it."
        )
    name = settings.pop("name", None) or getattr(named, "__name__", type(named).__name__)
    return Tool(function, name, scope=local_names(function), **settings)
