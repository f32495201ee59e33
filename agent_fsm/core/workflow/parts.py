"""The parts of a workflow: states and transitions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any, Literal, cast

lazy from pydantic import BaseModel

from agent_fsm.core.errors import CallbackError
from agent_fsm.core.events import WhenBusy


class GuardError(CallbackError):
    """A guard or an `after` function failed. The core can't log, so whoever acts on this logs its cause."""


class Wrapper:
    """A callable of ours that stands for other code: a tool with settings, or an agent as a tool."""

    idempotent: bool = False

    def wrapped(self) -> Iterable[object]:
        """What calling this can run, for the rules to see."""
        raise NotImplementedError


def is_idempotent(function: object) -> bool:
    inner = function.func if isinstance(function, partial) else function
    return isinstance(inner, Wrapper) and inner.idempotent


def plain[T](name: T) -> T:
    """A member of a string enum as its value, which is what the journal would give back."""
    if isinstance(name, list | tuple):
        return cast(T, type(name)(map(plain, name)))
    return cast(T, str.__str__(name)) if isinstance(name, str) else name


def _make_plain(part: object, *fields: str) -> None:
    for field in fields:
        object.__setattr__(part, field, plain(getattr(part, field)))


@dataclass(frozen=True, eq=False)
class Branch(Wrapper):
    """An agent that works on a task, or on several, beside a state's other branches."""

    agent: Any
    _: KW_ONLY
    task: str | Callable[[Any], Any] | None = None
    """Its one task, or a function of the data that gives it. The default is the user's last message."""
    each: Callable[[Any], Any] | None = None
    """A function of the data that gives its tasks. Each has a conversation of its own."""
    into: str | None = None
    """The field of the data that its results are written to, in the order of their tasks."""
    optional: bool = False
    """If a task fails, go on without its result."""

    @property
    def label(self) -> str:
        return self.label_as(self.agent.name)

    def label_as(self, agent_name: str) -> str:
        words = agent_name or "agent", self.each and "for each", self.into and f"into {self.into}"
        return " ".join(str(each) for each in words if each)

    def wrapped(self) -> Iterable[object]:
        code: Iterable[object] = self.agent.roles.code()
        return code


@dataclass(frozen=True, eq=False)
class State:
    """A state of a workflow. Functions may be sync or async, and take the Context."""

    name: str
    _: KW_ONLY
    states: Sequence[State] = ()
    """Its children, throughout which its settings and transitions apply. The first is the initial one."""
    instructions: str | Callable[[Any], Any] | None = None
    """Added to the agent's instructions."""
    tools: Sequence[Any] = ()
    """Added to the agent's tools. A tool that any state lists is available only in the states that list it."""
    prompt: str | Callable[[Any], Any] | None = None
    """Said to the model on entry. Without a prompt or `run`, a state waits for the user."""
    run: Callable[[Any], Any] | None = None
    """Code in place of the model, run on entry and for each message. Text that it returns is the answer."""
    branches: Sequence[Branch] = ()
    """Agents that work side by side in place of the model, on entry and for each message."""
    concurrency: int | None = 32
    """How many of the branches' tasks may run at once. None is no limit."""
    wait: Literal["all", "first"] = "all"
    """With "first", the first answer is the result, and the other tasks are cancelled."""
    model: Any = None
    output_type: Any = None
    """The type of answers here. Code in this or a later state finds the answer at `context.output`."""
    into: str | None = None
    """The field of the data that each answer here is written to, before any guard is read."""
    memory: Any = None
    """What of the history the model is shown here, in place of the agent's policy."""
    agent: Any = None
    """Another Agent that takes over here, with its model, instructions, tools and output type."""
    when_busy: WhenBusy | None = None
    on_enter: Callable[[Any], Any] | None = None
    on_exit: Callable[[Any], Any] | None = None
    final: bool = False
    """The workflow ends here or, in a parent, that parent's automatic transitions are tried."""

    def __post_init__(self) -> None:
        _make_plain(self, "name")

    @property
    def actions(self) -> list[Callable[[Any], Any]]:
        return [action for action in (self.on_enter, self.run, self.on_exit) if action]

    @cached_property
    def replaces_model(self) -> bool:
        """Whether code or branches do its work."""
        return bool(self.run or self.branches)

    @cached_property
    def converses(self) -> bool:
        """Whether the state itself gives the model anything to do."""
        settings = self.model, self.output_type, self.into, self.memory, self.agent
        return any((self.instructions, self.tools, self.prompt, *settings))

    @cached_property
    def can_finish(self) -> bool:
        return any(child.final for child in self.states)


@dataclass(frozen=True)
class History:
    """A transition's target: the child in which a parent was last left, or else its initial one.

    With `deep`, it is the innermost state in which the parent was left.
    """

    parent: str
    deep: bool = False

    def __post_init__(self) -> None:
        _make_plain(self, "parent")


@dataclass(frozen=True, eq=False)
class Transition:
    """A move from one state, from several, or from "*": every state but the target in which it could be taken."""

    trigger: str
    source: str | Sequence[str]
    target: str | History
    _: KW_ONLY
    by: Literal["model", "app", "user", "auto", "failure", "limit"] | None = None
    """Who takes it. The default is the model or, with `after`, the deadline alone."""
    guard: Callable[[Any], object] | None = None
    """A plain function of the workflow's data. The move is legal only while it holds."""
    after: float | timedelta | Callable[[Any], float | timedelta | datetime | None] | None = None
    """Take it this many seconds after the source state was entered, or when a function of the data says."""
    payload: type[BaseModel] | None = None
    """What the model or the application must supply. Its fields are written to the data."""
    description: str = ""
    """Tells the model when to take it."""

    def __post_init__(self) -> None:
        _make_plain(self, "trigger", "source", "target")

    @property
    def guard_name(self) -> str:
        """The name of the guard, unless it has none, as a lambda has none."""
        name: str = getattr(self.guard, "__name__", "")
        return name if name.isidentifier() else ""

    @property
    def target_name(self) -> str:
        """The state that the target names. For a History, that is the parent."""
        return self.target.parent if isinstance(self.target, History) else self.target

    @cached_property
    def seconds(self) -> float | None:
        """The length of its deadline, if that is fixed."""
        if callable(self.after):
            return None
        return self.after.total_seconds() if isinstance(self.after, timedelta) else self.after

    @cached_property
    def takers(self) -> tuple[str, ...]:
        """Which of "model", "app", "user", "auto", "failure", "limit" and "deadline" may take it."""
        if self.after is None:
            return (self.by or "model",)
        return ("deadline",) if self.by in (None, "auto") else (str(self.by), "deadline")
