"""The parts of a workflow: states and transitions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from agent_fsm.core.events import WhenBusy

if TYPE_CHECKING:
    from pydantic import BaseModel


class Wrapper:
    """A callable of ours that stands for other code: a tool with settings, or an agent as a tool."""

    idempotent: bool = False

    def wrapped(self) -> Iterable[object]:
        """What calling this can run, for the rules to see."""
        raise NotImplementedError


def is_idempotent(function: object) -> bool:
    inner = function.func if isinstance(function, partial) else function
    return isinstance(inner, Wrapper) and inner.idempotent


@dataclass(frozen=True, eq=False)
class State:
    """A state of a workflow. Functions may be sync or async, and take the Context."""

    name: str
    _: KW_ONLY
    instructions: str | Callable[[Any], Any] | None = None
    """Added to the agent's instructions."""
    tools: Sequence[Any] = ()
    """Added to the agent's tools. A tool that any state lists is available only in the states that list it."""
    prompt: str | Callable[[Any], Any] | None = None
    """Said to the model on entry. Without a prompt or `run`, a state waits for the user."""
    run: Callable[[Any], Any] | None = None
    """Code in place of the model, run on entry and for each message. Text that it returns is the answer."""
    model: Any = None
    output_type: Any = None
    """The type of answers here. Code in this or a later state finds the answer at `context.output`."""
    agent: Any = None
    """Another Agent that takes over here, with its model, instructions, tools and output type."""
    when_busy: WhenBusy | None = None
    on_enter: Callable[[Any], Any] | None = None
    on_exit: Callable[[Any], Any] | None = None
    final: bool = False

    @property
    def actions(self) -> list[Callable[[Any], Any]]:
        return [action for action in (self.on_enter, self.run, self.on_exit) if action]

    @cached_property
    def converses(self) -> bool:
        """Whether the state gives the model anything to do."""
        return any(
            (self.instructions, self.tools, self.prompt, self.model, self.output_type, self.agent)
        )


@dataclass(frozen=True, eq=False)
class Transition:
    """A move from one state, from several, or from "*": every state but the target in which it could be taken."""

    trigger: str
    source: str | Sequence[str]
    target: str
    _: KW_ONLY
    by: Literal["model", "app", "auto", "failure"] | None = None
    """Who takes it. The default is the model or, with `after`, the deadline alone."""
    guard: Callable[[Any], object] | None = None
    """A plain function of the workflow's data. The move is legal only while it holds."""
    after: float | timedelta | None = None
    """Take it this many seconds after the source state was entered."""
    payload: "type[BaseModel] | None" = None
    """What the model or the application must supply. Its fields are written to the data."""
    description: str = ""
    """Tells the model when to take it."""

    @property
    def guard_name(self) -> str:
        """The name of the guard, unless it has none, as a lambda has none."""
        name: str = getattr(self.guard, "__name__", "")
        return name if name.isidentifier() else ""

    @cached_property
    def seconds(self) -> float | None:
        return self.after.total_seconds() if isinstance(self.after, timedelta) else self.after

    @cached_property
    def takers(self) -> tuple[str, ...]:
        """Which of "model", "app", "auto", "failure" and "deadline" may take it."""
        if self.after is None:
            return (self.by or "model",)
        return ("deadline",) if self.by in (None, "auto") else (str(self.by), "deadline")
