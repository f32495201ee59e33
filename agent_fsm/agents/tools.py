"""Tools: functions that a model may call, with a schema made from their signature and docstring."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from types import MethodType
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    get_args,
    get_origin,
    overload,
)

from agent_fsm.agents.context import Context
from agent_fsm.agents.schemas import Shape
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.workflow.checks import TOOL_NAME
from agent_fsm.core.workflow.parts import Wrapper
from agent_fsm.models.base import Schema

P = ParamSpec("P")
R = TypeVar("R")

NeedsApproval: TypeAlias = bool | Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True)
class Signature:
    """How a function is offered and called."""

    schema: Schema
    parse: Callable[[str], dict[str, Any]]
    """From a call's JSON to keyword arguments. It raises a ValidationError."""
    context_parameter: str | None = None


@dataclass(frozen=True, eq=False)
class Tool(Wrapper, Generic[P, R]):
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

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        return (
            self
            if instance is None
            else replace(self, function=MethodType(self.function, instance))
        )

    def wrapped(self) -> list[object]:
        return [self.function]

    @cached_property
    def is_async(self) -> bool:
        function = self.function
        return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )

    @cached_property
    def signature(self) -> Signature:
        """Read when an agent takes the tool, by which time the names in its annotations exist."""
        if not TOOL_NAME.fullmatch(self.name):
            raise ConfigurationError(
                f"{self.name!r} can't be a tool's name. Use 1 to 64 letters, digits, '_' or '-': tool(f, name=...)."
            )
        try:
            return self.given_signature or _read_signature(self)
        except (AttributeError, NameError, SyntaxError, TypeError, ValueError) as error:
            raise ConfigurationError(
                f"The function '{self.name}' can't be a tool: {error}"
            ) from error


class ToolSource(Protocol):
    """Tools that are known only at run time, such as an MCP server's. It is asked before each step."""

    def list_tools(self) -> Awaitable[Sequence[Tool[..., Any]]]: ...


@overload
def tool(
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
def tool(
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
    return Tool(
        function,
        settings.pop("name", None) or getattr(named, "__name__", type(named).__name__),
        **settings,
    )


def _read_signature(tool: Tool[..., Any]) -> Signature:
    import docstring_parser

    function = tool.function
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("it yields, and a tool must return its result")
    bound = function.keywords if isinstance(function, partial) else {}
    offered, context_parameter = [], None
    for parameter in _parameters(function):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"a model passes arguments by name, which '{parameter}' does not allow")
        if (
            parameter.name == "context"
            and parameter.annotation is parameter.empty
            and "context" not in bound
        ):
            raise TypeError(
                "its 'context' needs a type: Context, or else the type that the model is to pass"
            )
        if _is_context(parameter.annotation):
            context_parameter = parameter.name
        elif parameter.name not in bound:
            offered.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    # Pydantic validates a call to this stand-in by the function's own rules, without running the function.
    def arguments(**values: Any) -> dict[str, Any]:
        return values

    arguments.__signature__ = inspect.Signature(offered)  # type: ignore[attr-defined]
    arguments.__annotations__ = {
        p.name: p.annotation for p in offered if p.annotation is not p.empty
    }
    docs = docstring_parser.parse(
        inspect.getdoc(function.func if isinstance(function, partial) else function) or ""
    )
    shape: Shape[dict[str, Any]] = Shape(
        arguments, tool.name, tool.description or (docs.description or "").strip()
    )
    for described in docs.params:
        if described.description and described.arg_name in (
            properties := shape.schema.json_schema["properties"]
        ):
            properties[described.arg_name].setdefault("description", described.description)
    return Signature(shape.schema, shape.parse, context_parameter)


def _parameters(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """With annotations resolved, but for those that need not be: they may name what only a type checker imports."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    names = getattr(inner, "__globals__", None) or vars(
        sys.modules[getattr(inner, "__module__", None) or "builtins"]
    )
    for parameter in inspect.signature(function).parameters.values():
        if isinstance(annotation := parameter.annotation, str):
            outer = annotation.partition("[")[0]
            is_context = names.get(outer) is Context
            parameter = parameter.replace(
                annotation=Context if is_context else eval(annotation, names)
            )
        yield parameter


def _is_context(annotation: Any) -> bool:
    return any(
        Context in (option, get_origin(option)) for option in (annotation, *get_args(annotation))
    )
