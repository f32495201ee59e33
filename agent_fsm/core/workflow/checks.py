"""What is wrong with a workflow. Each check yields one sentence for each fault."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import Any, get_args

from agent_fsm.core.chart import Chart
from agent_fsm.core.errors import ChartError
from agent_fsm.core.events import WhenBusy
from agent_fsm.core.messages import is_storable_name
from agent_fsm.core.workflow.parts import State, Transition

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
        for fault in _state_faults(state):
            yield f"The state '{state.name}' {fault}."
    if states[0].final:
        yield f"The first state, '{states[0].name}', is where conversations start, so it can't be final."
    for transition in transitions:
        for fault in _transition_faults(transition, fields):
            yield f"The transition '{transition.trigger}' {fault}."


def _state_faults(state: State) -> Iterator[str]:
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
        if not _takes_one(getattr(value, "function", value)):
            yield f"needs a function of one argument, the context, as its {field}"
        elif getattr(value, "needs_approval", False):
            yield f"can't ask for approval of its {field}. Make it wait in a state that a by='app' transition leaves"


def _takes_one(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _transition_faults(transition: Transition, fields: Iterable[str]) -> Iterator[str]:
    sources = (
        transition.source if isinstance(transition.source, list | tuple) else [transition.source]
    )
    if not sources or not all(
        is_storable_name(name) for name in (transition.trigger, *sources, transition.target)
    ):
        yield "needs a name, the name of a state or a list of them as its source, and one name as its target"
        return
    if transition.by not in (None, "model", "app", "auto", "failure"):
        yield f"has by={transition.by!r}. Use 'model', 'app', 'auto' or 'failure'"
    if "model" in transition.takers and not TOOL_NAME.fullmatch(transition.trigger):
        yield "is offered to the model as a tool, so its name must be 1 to 64 letters, digits, '_' or '-'"
    if transition.guard is not None and (
        not _takes_one(transition.guard) or _is_async(transition.guard)
    ):
        yield "needs a plain function of the data as its guard, not a string or an async function"
    seconds = transition.seconds
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        yield f"has after={transition.after!r}. Give a positive number of seconds or a timedelta"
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


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def names(
    states: Mapping[str, State],
    arrows: Sequence[tuple[str, Transition]],
    renamed: Mapping[str, str],
) -> Iterator[str]:
    """Names of states that don't exist."""
    for source, transition in arrows:
        for name in (name for name in (source, transition.target) if name not in states):
            yield f"The transition '{transition.trigger}' names the unknown state '{name}'.{suggestion(name, states)}"
    for old, new in renamed.items():
        if old in states:
            yield f"The state '{old}' is renamed, but still exists."
        if new not in states:
            yield f"The state '{old}' is renamed to the unknown state '{new}'.{suggestion(new, states)}"


def shape(
    chart: Chart, states: Mapping[str, State], exits_of: Mapping[str, Sequence[Transition]]
) -> Iterator[str]:
    """States that can't be reached or left, and transitions that can't be taken."""
    reached = chart.paths([chart.initial])
    for name, state in states.items():
        exits = exits_of[name]
        if name not in reached:
            yield f"The state '{name}' is unreachable: no path leads to it from '{chart.initial}'."
        if state.final and exits:
            yield f"The state '{name}' is final, but the transition '{exits[0].trigger}' leaves it."
        if (
            not state.final
            and len(states) > 1
            and all(transition.target == name for transition in exits)
        ):
            yield f"The state '{name}' is a dead end. Give it a transition to another state, or final=True."
        for transition in (
            transition for transition in exits if state.run and transition.takers == ("model",)
        ):
            yield f"'{name}' runs code, so there is no model there to take '{transition.trigger}'. Give it by='auto'."
        for hidden, cause in _shadowed(state, exits):
            yield (
                f"The transition '{hidden.trigger}' from '{name}' to '{hidden.target}' is shadowed: "
                f"'{cause.trigger}' to '{cause.target}' has no guard and is always taken first."
            )


def _shadowed(state: State, exits: Sequence[Transition]) -> Iterator[tuple[Transition, Transition]]:
    """Pair each transition that none of its takers can ever take with one that stands in its way."""
    ahead: dict[tuple[str, str], Transition] = {}
    timed = [transition for transition in exits if transition.seconds and not transition.guard]
    soonest = min(timed, key=lambda transition: transition.seconds or 0, default=None)
    passing = None
    if not (state.run or state.converses):
        passing = next(
            (
                transition
                for transition in exits
                if transition.takers == ("auto",) and not transition.guard
            ),
            None,
        )
    for transition in exits:
        causes = []
        for taker in transition.takers:
            key = (taker, "" if taker in ("auto", "failure") else transition.trigger)
            cause = ahead.get(key)
            if taker == "deadline":
                cause = (
                    soonest
                    if soonest and soonest is not transition and _later(transition, soonest, exits)
                    else None
                )
            causes.append(cause or (passing if taker not in ("auto", "failure") else None))
            if not transition.guard:
                ahead.setdefault(key, transition)
        if all(causes) and causes[0]:
            yield transition, causes[0]


def _later(transition: Transition, other: Transition, exits: Sequence[Transition]) -> bool:
    return (transition.seconds or 0, exits.index(transition)) > (
        other.seconds or 0,
        exits.index(other),
    )
