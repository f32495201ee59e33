"""A workflow: the user's chart of where a task stands, and so of which instructions and tools apply."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.errors import ChartError
from agent_fsm.core.workflow import checks
from agent_fsm.core.workflow.parts import State, Transition
from agent_fsm.core.workflow.rules import Rule, prove

if TYPE_CHECKING:
    from pydantic import BaseModel


class Workflow:
    """States and transitions, checked on construction. The first state is the initial one.

    `data` is a pydantic model whose fields all have defaults. `renamed` maps the old names of
    states, which stored conversations may still be in, to the new. A turn may take one transition
    `max_laps` times.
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
        if (
            isinstance(rules, Rule)
            or isinstance(transitions, Transition)
            or isinstance(states, State)
        ):
            raise ChartError(
                "A workflow's states, transitions and rules are lists: write [...] even for one."
            )
        if max_laps is not None and not (isinstance(max_laps, int | float) and max_laps >= 1):
            raise ChartError(f"max_laps must be at least 1, or None, not {max_laps!r}.")
        self.data = data
        self.rules = tuple(rules)
        self.renamed = dict(renamed or {})
        self.max_laps = max_laps
        checks.report(checks.parts(states, transitions, data))

        self.states = {state.name: state for state in states}
        arrows = [(source, each) for each in transitions for source in self._sources(each)]
        checks.report(checks.names(self.states, arrows, self.renamed))

        self.transitions = [transition for _, transition in arrows]
        """The transition behind each edge of the chart."""
        self.model_triggers = {each.trigger for each in transitions if "model" in each.takers}
        self.exits: dict[str, list[Transition]] = {name: [] for name in self.states}
        for source, transition in arrows:
            self.exits[source].append(transition)
        edges = (Edge(source, each.trigger, each.target, _note(each)) for source, each in arrows)
        final = (state.name for state in states if state.final)
        self.chart = Chart("workflow", self.states, edges, final)
        checks.report(checks.shape(self.chart, self.states, self.exits))

        self.prove({each.name: [*each.tools, *getattr(each.agent, "tools", ())] for each in states})

    def prove(self, tools: Mapping[str, Iterable[Any]]) -> None:
        """Check the rules over every path, given the tools that each state offers."""
        checks.report(prove(self.chart, self.rules, self.states, tools))

    def find(self, stored_name: str) -> State | None:
        """The state that a journal means by a name, if there still is one."""
        return self.states.get(self.renamed.get(stored_name, stored_name))

    def state(self, stored_name: str) -> State:
        """The state that a conversation is in, given the name that its journal has."""
        state = self.find(stored_name)
        if state is None:
            raise ChartError(
                f"A stored conversation is in the state '{stored_name}', which the workflow no "
                "longer has. Restore it, or map it to another with "
                f"Workflow(renamed={{{stored_name!r}: ...}})."
            )
        return state

    def _sources(self, transition: Transition) -> Sequence[str]:
        if transition.source != "*":
            return [transition.source] if isinstance(transition.source, str) else transition.source
        needs_model = transition.takers == ("model",)
        return [
            name
            for name, state in self.states.items()
            if name != transition.target and not state.final and not (needs_model and state.run)
        ]


def _note(transition: Transition) -> str:
    """Who takes a transition and when, as a diagram says it."""
    words = {"model": "by model", "app": "by app", "auto": "auto", "failure": "on failure"}
    if transition.seconds is not None:
        units = [(86400, "d"), (3600, "h"), (60, "min")]
        size, unit = next(
            ((size, unit) for size, unit in units if transition.seconds % size == 0), (1, "s")
        )
        words["deadline"] = f"after {transition.seconds / size:g} {unit}"
    note = " or ".join(words[taker] for taker in transition.takers)
    if transition.guard:
        note += f" if {transition.guard_name}" if transition.guard_name else ", guarded"
    return note
