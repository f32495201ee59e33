"""A workflow: the user's chart of where a task stands, and so of which instructions and tools apply."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.errors import ChartError
from agent_fsm.core.events import WhenBusy
from agent_fsm.core.workflow import checks
from agent_fsm.core.workflow.rules import Rule, prove

if TYPE_CHECKING:
    from pydantic import BaseModel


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
    output_type: type | None = None
    """The type of answers here. Code in this or a later state finds the answer at `context.output`."""
    agent: Any = None
    """Another Agent that takes over here, with its model, instructions, tools and output type."""
    when_busy: WhenBusy | None = None
    on_enter: Callable[[Any], Any] | None = None
    on_exit: Callable[[Any], Any] | None = None
    final: bool = False

    @property
    def converses(self) -> bool:
        """Whether the state gives the model anything to do."""
        return any((self.instructions, self.tools, self.prompt, self.model, self.output_type, self.agent))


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
    def seconds(self) -> float | None:
        return self.after.total_seconds() if isinstance(self.after, timedelta) else self.after

    @property
    def takers(self) -> tuple[str, ...]:
        """Which of "model", "app", "auto", "failure" and "deadline" may take it."""
        if self.after is None:
            return (self.by or "model",)
        return ("deadline",) if self.by in (None, "auto") else (str(self.by), "deadline")


class Workflow:
    """States and transitions, checked on construction. The first state is the initial one.

    `data` is a pydantic model whose fields all have defaults. `renamed` maps the old names of states, which
    stored conversations may still be in, to the new. A turn may take one transition `max_laps` times.
    """

    def __init__(
        self,
        states: Sequence[State],
        transitions: Sequence[Transition] = (),
        *,
        data: "type[BaseModel] | None" = None,
        rules: Sequence[Rule] = (),
        renamed: Mapping[str, str] | None = None,
        max_laps: int | None = 8,
    ) -> None:
        if isinstance(rules, Rule) or isinstance(transitions, Transition) or isinstance(states, State):
            raise ChartError("A workflow's states, transitions and rules are lists: write [...] even for one.")
        self.data, self.rules, self.renamed, self.max_laps = data, tuple(rules), dict(renamed or {}), max_laps
        checks.report(checks.parts(states, transitions, data))
        self.states = {state.name: state for state in states}
        arrows = [(source, transition) for transition in transitions for source in self._sources(transition)]
        checks.report(checks.names(self, arrows))
        self.transitions = [transition for _, transition in arrows]
        """The transition behind each edge of the chart."""
        self.model_triggers = {move.trigger for move in transitions if "model" in move.takers}
        self.exits: dict[str, list[Transition]] = {name: [] for name in self.states}
        for source, transition in arrows:
            self.exits[source].append(transition)
        edges = (Edge(source, move.trigger, move.target, _note(move)) for source, move in arrows)
        self.chart = Chart("workflow", self.states, edges, final=(state.name for state in states if state.final))
        checks.report(checks.shape(self))
        self.prove({state.name: [*state.tools, *(state.agent.tools if state.agent else ())] for state in states})

    def prove(self, tools: Mapping[str, Iterable[Any]]) -> None:
        """Check the rules over every path, given the tools that each state offers."""
        names = {name: within_reach(state, tools[name]) for name, state in self.states.items()}
        checks.report(prove(self.chart, self.rules, names))

    def state(self, stored_name: str) -> State:
        """The state that a conversation is in, given the name that its journal has."""
        if state := self.states.get(self.renamed.get(stored_name, stored_name)):
            return state
        raise ChartError(
            f"A stored conversation is in the state '{stored_name}', which the workflow no longer has. "
            f"Restore it, or map it to another with Workflow(renamed={{{stored_name!r}: ...}})."
        )

    def _sources(self, transition: Transition) -> Iterator[str]:
        if transition.source == "*":
            needs_model = transition.takers == ("model",)
            states = (state for state in self.states.values() if not (state.final or (needs_model and state.run)))
            return (state.name for state in states if state.name != transition.target)
        return iter([transition.source] if isinstance(transition.source, str) else transition.source)


def within_reach(state: State, tools: Iterable[Any]) -> list[str]:
    """The names of a state's actions and tools, of the functions behind them, and the same for any agent among them."""
    found: list[Any] = [state.run, state.on_enter, state.on_exit, *tools]
    for item in found:
        if function := item.func if isinstance(item, partial) else getattr(item, "__dict__", {}).get("function"):
            found += [function, *getattr(function, "tools", ())]
    return [item.__name__ for item in found if hasattr(item, "__name__")]


def _note(transition: Transition) -> str:
    """Who takes a transition and when, as a diagram says it."""
    words = {"model": "by model", "app": "by app", "auto": "auto", "failure": "on failure"}
    if transition.seconds is not None:
        units = [(86400, "d"), (3600, "h"), (60, "min")]
        size, unit = next(((size, unit) for size, unit in units if transition.seconds % size == 0), (1, "s"))
        words["deadline"] = f"after {transition.seconds / size:g} {unit}"
    note = " or ".join(words[taker] for taker in transition.takers)
    if transition.guard:
        name = getattr(transition.guard, "__name__", "")
        note += f" if {name}" if name.isidentifier() else ", guarded"
    return note
