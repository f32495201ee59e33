"""What is wrong with a workflow. Each check yields one sentence for each fault."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import Any, get_args

from agent_fsm.core.annotations import is_async, takes
from agent_fsm.core.chart import Edge
from agent_fsm.core.errors import ChartError
from agent_fsm.core.events import WhenBusy
from agent_fsm.core.messages import is_storable_name
from agent_fsm.core.workflow.branches import field_faults
from agent_fsm.core.workflow.exits import contest, passing
from agent_fsm.core.workflow.parts import Branch, State, Transition
from agent_fsm.core.workflow.search import Graph

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_SHOWN = 20


def report(faults: Iterable[str]) -> None:
    """Raise one error for all of the faults, if there are any."""
    sentences = list(dict.fromkeys(islice(faults, _SHOWN)))
    if len(sentences) > 1:
        raise ChartError("\n- ".join(["The workflow has several faults:", *sentences]))
    if sentences:
        raise ChartError(sentences[0])


def suggestion(name: str, known: Iterable[str]) -> str:
    by_folded = {word.casefold(): word for word in known}
    close = get_close_matches(str(name).casefold(), by_folded, n=1)
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


def parts(states: Sequence[State], transitions: Sequence[Transition], data: Any) -> Iterator[str]:
    """Faults in one state, one transition or the data model, taken alone."""
    if not states or not all(isinstance(state, State) for state in states):
        yield "A workflow needs a list of at least one State, such as [State('Start')]."
        return
    if not all(isinstance(transition, Transition) for transition in transitions):
        yield "Each of a workflow's transitions must be a Transition, such as Transition('go', 'Start', 'End')."
        return
    if data is not None and not _is_model(data):
        yield f"The workflow's data must be a pydantic model class, not {data!r}."
        return
    states = list(states)
    for state in states:
        children = state.states
        if not (isinstance(children, list | tuple) and all(isinstance(c, State) for c in children)):
            yield f"The state '{state.name}' needs a list of States as its states, such as [State('Child')]."
            return
        states += children
    fields = data.model_fields if data else {}
    for name in (name for name, field in fields.items() if field.is_required()):
        yield f"The data field '{name}' needs a default, as a conversation starts with none given."
    for name in (
        name for name, count in Counter(state.name for state in states).items() if count > 1
    ):
        yield f"The state '{name}' is defined more than once."
    for state in states:
        if not state.name or not is_storable_name(state.name) or state.name == "*":
            yield f"{state.name!r} can't be the name of a state."
        for fault in _state_faults(state, fields):
            yield f"The state '{state.name}' {fault}."
    if states[0].final:
        yield f"The first state, '{states[0].name}', is where conversations start, so it can't be final."
    for transition in transitions:
        for fault in _transition_faults(transition, fields):
            yield f"The transition '{transition.trigger}' {fault}."


def _state_faults(state: State, fields: Mapping[str, Any]) -> Iterator[str]:
    yield from _branch_faults(state, fields)
    for field in ("run", "branches", "prompt", "into", "final") if state.states else ():
        if getattr(state, field):
            yield f"has children, so it can't have {field}=. Give that to one of them"
    if state.into is not None and not (isinstance(state.into, str) and state.into in fields):
        yield f"has into={state.into!r}, but the workflow's data has no such field to write to"
    if state.run and state.converses:
        yield "runs code in place of a model, so it can't also have a model's settings"
    if state.when_busy not in (None, *get_args(WhenBusy)):
        yield f"has when_busy={state.when_busy!r}. Use one of {get_args(WhenBusy)}"
    if not isinstance(state.tools, list | tuple):
        yield "needs a list as its tools: write tools=[...] even for one"
    if state.agent is not None and not hasattr(state.agent, "as_tool"):
        yield f"needs an Agent as its agent, not {state.agent!r}"
    for field in ("run", "on_enter", "on_exit", "instructions", "prompt"):
        value = getattr(state, field)
        if value is None or (isinstance(value, str) and field in ("instructions", "prompt")):
            continue
        if not takes(getattr(value, "function", value), 1):
            yield f"needs a function of one argument, the context, as its {field}"
        elif getattr(value, "needs_approval", False):
            yield f"can't ask for approval of its {field}. Make it wait in a state that a by='app' transition leaves"


def _branch_faults(state: State, fields: Mapping[str, Any]) -> Iterator[str]:
    branches, limit = state.branches, state.concurrency
    if not (isinstance(branches, list | tuple) and all(isinstance(b, Branch) for b in branches)):
        yield "needs a list as its branches, such as [Branch(agent)]"
        return
    if branches and (state.run or state.converses):
        yield "has branches, so it can't also have run= or a model's settings"
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        yield f"has concurrency={limit!r}. Give a whole number of at least 1, or None"
    if state.wait not in ("all", "first"):
        yield f"has wait={state.wait!r}. Use 'all' or 'first'"
    for branch in branches:
        if not hasattr(branch.agent, "as_tool"):
            yield f"needs an Agent in each Branch, not {branch.agent!r}"
        if branch.each is not None and branch.task is not None:
            yield "has a branch with both task= and each=. Give one"
        if branch.each is not None and not takes(branch.each, 1):
            yield "needs a function of one argument, the data, as a branch's each"
        is_text = isinstance(branch.task, str) and branch.task.strip()
        if not (branch.task is None or is_text or takes(branch.task, 1)):
            yield "needs text, or a function of the data, as a branch's task"
    yield from field_faults(state, fields)


def _transition_faults(transition: Transition, fields: Iterable[str]) -> Iterator[str]:
    sources = (
        transition.source if isinstance(transition.source, list | tuple) else [transition.source]
    )
    if not sources or not all(
        is_storable_name(name) for name in (transition.trigger, *sources, transition.target_name)
    ):
        yield "needs a name, the name of a state or a list of them as its source, and one name as its target"
        return
    if transition.by not in (None, "model", "app", "user", "auto", "failure", "limit"):
        yield f"has by={transition.by!r}. Use 'model', 'app', 'user', 'auto', 'failure' or 'limit'"
    if "model" in transition.takers and not TOOL_NAME.fullmatch(transition.trigger):
        yield "is offered to the model as a tool, so its name must be 1 to 64 letters, digits, '_' or '-'"
    if transition.guard is not None and (
        not takes(transition.guard, 1) or is_async(transition.guard)
    ):
        yield "needs a plain function of the data as its guard, not a string or an async function"
    seconds = transition.seconds
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        yield f"has after={transition.after!r}. Give a positive number of seconds, a timedelta or a function"
    if callable(transition.after) and (
        not takes(transition.after, 1) or is_async(transition.after)
    ):
        yield "needs a plain function of the data as its after, not an async function or one of other arguments"
    if transition.payload is None:
        return
    if transition.takers not in (("model",), ("app",)):
        yield "has a payload, which only the model or the application can supply"
    elif not _is_model(transition.payload):
        yield "needs a pydantic model class as its payload"
    else:
        for name in (name for name in transition.payload.model_fields if name not in fields):
            yield f"has the payload field '{name}', but the workflow's data has no such field to write it to"


def _is_model(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_fields")


def names(
    states: Mapping[str, State],
    arrows: Sequence[tuple[str, Transition]],
    renamed: Mapping[str, str],
) -> Iterator[str]:
    """Names of states that don't exist."""
    for source, transition in arrows:
        for name in (name for name in (source, transition.target_name) if name not in states):
            yield f"The transition '{transition.trigger}' names the unknown state '{name}'.{suggestion(name, states)}"
        target = states.get(transition.target_name)
        if target and not target.states and not isinstance(transition.target, str):
            yield f"'{transition.trigger}' leads to the History of '{target.name}', which has no children."
    for old, new in renamed.items():
        if old in states:
            yield f"The state '{old}' is renamed, but still exists."
        if new not in states:
            yield f"The state '{old}' is renamed to the unknown state '{new}'.{suggestion(new, states)}"


def shape(
    graph: Graph,
    states: Mapping[str, State],
    own: Mapping[str, Sequence[Transition]],
    usable: Mapping[str, Mapping[Transition, Edge]],
) -> Iterator[str]:
    """States that can't be reached or left, and transitions that can't be taken.

    `own` has the transitions that name each state, and `usable` those that can be taken in each
    innermost one.
    """
    chart, reached = graph.chart, graph.reachable()
    used = {(edge.source, each) for exits in usable.values() for each, edge in exits.items()}
    for name, state in states.items():
        exits, path = own[name], chart.paths[name]
        if name not in reached:
            yield f"The state '{name}' is unreachable: no path leads to it from '{chart.initial}'."
        if state.final and exits:
            yield f"The state '{name}' is final, but the transition '{exits[0].trigger}' leaves it."
        if len(usable) > 1 and name in usable and not _has_way_out(graph, name):
            if not state.final:
                yield f"The state '{name}' is a dead end. Give it a transition to another state, or final=True."
            elif len(path) > 1:
                yield f"'{name}' is a dead end, as it ends only '{path[-2]}'. Give that a by='auto' transition."
        for transition in exits:
            what = f"The transition '{transition.trigger}' from '{name}'"
            if state.replaces_model and transition.takers == ("model",):
                yield f"{what} can't be taken: that has code or branches in place of a model. Give it by='auto'."
            elif outer := next((each for each in path[:-1] if transition in own[each]), None):
                yield f"{what} also has the source '{outer}', which includes that state. List only one."
            elif (name, transition) not in used:
                yield f"{what} can never be taken: {_why_unused(state, transition)}."
            elif callable(transition.after) and _shares_its_trigger(transition, exits):
                yield f"{what} has a function as its after, so another deadline there needs another trigger."
        for hidden, cause in _shadowed(state, exits):
            yield (
                f"The transition '{hidden.trigger}' from '{name}' to '{hidden.target_name}' is shadowed: "
                f"'{cause.trigger}' to '{cause.target_name}' has no guard and is always taken first."
            )


def _has_way_out(graph: Graph, state: str) -> bool:
    path = graph.chart.paths[state]
    return any(
        edge.target not in path or graph.chart.landing(edge, state) != state
        for edge in graph.edges[state]
    )


def _why_unused(parent: State, transition: Transition) -> str:
    if transition.takers == ("auto",) and not (parent.can_finish or transition.guard):
        return "it waits for a final child, and there is none. Add one, or give it a guard"
    return "in each state inside, another is always taken first or there is no model to take it"


def _shares_its_trigger(transition: Transition, exits: Sequence[Transition]) -> bool:
    namesakes = (each for each in exits if each.trigger == transition.trigger)
    return any(each.after not in (None, transition.after) for each in namesakes)


def _shadowed(state: State, exits: Sequence[Transition]) -> Iterator[tuple[Transition, Transition]]:
    """Pair each transition that none of its takers can ever take with one that stands in its way."""
    ahead: dict[tuple[str, str], Transition] = {}
    timed = [transition for transition in exits if transition.seconds and not transition.guard]
    soonest = min(timed, key=lambda transition: transition.seconds or 0, default=None)
    at_once = passing(state, exits)
    automatic = (each for each in exits if each.takers == ("auto",) and not each.guard)
    on_answer = None if state.states else next(automatic, None)
    for transition in exits:
        causes = []
        for taker in transition.takers:
            key = contest(taker, transition)
            cause = ahead.get(key)
            if taker == "deadline":
                cause = soonest if soonest and _later(transition, soonest, exits) else None
            elif taker == "user":
                cause = cause or on_answer
            causes.append(cause or (at_once if taker not in ("auto", "failure", "limit") else None))
            if not transition.guard:
                ahead.setdefault(key, transition)
        if all(causes) and causes[0]:
            yield transition, causes[0]


def _later(transition: Transition, other: Transition, exits: Sequence[Transition]) -> bool:
    return (transition.seconds or 0, exits.index(transition)) > (
        other.seconds or 0,
        exits.index(other),
    )
