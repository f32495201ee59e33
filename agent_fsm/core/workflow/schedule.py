"""A conversation's schedule: when each deadline of its state, and of that state's parents, falls due."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from agent_fsm.core import events as ev
from agent_fsm.core.visit import Visit
from agent_fsm.core.workflow.data import read
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import GuardError, State, Transition

_SLACK = 0.01
"""Seconds by which the time stamped on a state's entry may differ from its deadline's base."""


def announce(deadlines: Iterable[ev.Deadline], message_id: str | None) -> list[ev.Event]:
    """The event that sets a schedule. Deadlines that fall due together keep their order."""
    schedule = tuple(sorted(deadlines, key=lambda deadline: deadline.at))
    if not schedule:
        return []
    return [ev.DeadlineSet(schedule[0].trigger, schedule[0].at, schedule, message_id=message_id)]


def of(
    workflow: Workflow, state: State, entered: float, data: dict[str, Any] | None
) -> Iterator[ev.Deadline]:
    """A state's own deadlines. Without the data, only those of a fixed length."""
    parent = state.name if state.states else None
    for transition in workflow.timed.get(state.name, ()):
        if seconds := transition.seconds:
            yield ev.Deadline(transition.trigger, entered + seconds, seconds, parent)
        elif data is not None:
            at = due(transition, entered, read(workflow.data, data) if workflow.data else None)
            if at is not None:
                yield ev.Deadline(transition.trigger, at, None, parent)


def due(transition: Transition, entered: float, data: Any) -> float | None:
    """The time that a transition's `after` function gives, if it gives one."""
    assert callable(transition.after), "the deadline has a fixed length"
    what = f"The after function of '{transition.trigger}'"
    try:
        value = transition.after(data)
        if isinstance(value, datetime):
            return value.timestamp()
    except Exception as error:
        raise GuardError(f"{what} raised {type(error).__name__}.") from error
    if value is None:
        return None
    if isinstance(value, timedelta):
        return entered + value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return entered + value
    raise GuardError(
        f"{what} must give a finite number of seconds, a timedelta, a datetime or None, "
        f"but gave a {type(value).__name__}."
    )


def current(workflow: Workflow, visit: Visit) -> Sequence[ev.Deadline]:
    """The deadlines that have neither been taken nor dropped, soonest first."""
    event = visit.schedule
    if event is None or event.schedule is not None:
        return (event and event.schedule) or ()
    # Earlier releases recorded only the soonest.
    entered = visit.entry.time
    state = workflow.state(visit.state)
    known = sorted(of(workflow, state, entered, None), key=lambda each: each.at)
    named = [each for each in known if each.trigger == event.trigger]
    passed = [each for each in named if each.at <= event.at + _SLACK]
    unknown = ev.Deadline(event.trigger, event.at, event.at - entered)
    first = passed[-1] if passed else named[0] if named else unknown
    later = [each for each in known if each is not first and each.at >= first.at]
    return [replace(first, at=event.at), *later]


def regrouped(
    workflow: Workflow, visit: Visit, now: float, data: dict[str, Any]
) -> list[ev.Deadline]:
    """The schedule after a deploy has changed a state's parents.

    A deadline that a new parent has taken over keeps its time. Its others count from now.
    """
    state = workflow.state(visit.state)
    parents = workflow.parents[state.name]
    before = {workflow.renamed.get(name, name) for name in visit.parents}
    heirs = {
        transition.trigger: parent
        for parent in parents
        if parent not in before
        for transition in workflow.timed.get(parent, ())
    }
    still_own = {transition.trigger for transition in workflow.timed.get(state.name, ())}
    schedule = []
    for deadline in current(workflow, visit):
        parent = deadline.parent and workflow.renamed.get(deadline.parent, deadline.parent)
        if parent not in parents:
            parent = None if deadline.trigger in still_own else heirs.get(deadline.trigger)
        schedule.append(replace(deadline, parent=parent))
    taken_over = {(each.parent, each.trigger) for each in schedule}
    for name in (name for name in reversed(parents) if name not in before):
        added = of(workflow, workflow.states[name], now, data)
        schedule += [each for each in added if (name, each.trigger) not in taken_over]
    return schedule


def transitions_for(
    workflow: Workflow, state: str, deadline: ev.Deadline, now: float
) -> list[Transition]:
    """The transitions that a deadline stands for, in a workflow that may have changed since it was set."""
    owner = workflow.renamed.get(deadline.parent, deadline.parent) if deadline.parent else state
    inherited = workflow.exits[state].get("deadline", [])
    own = [each for each in workflow.timed.get(owner, ()) if each in inherited]
    length = deadline.seconds or 0
    for timed in (own, inherited):
        if named := [each for each in timed if each.trigger == deadline.trigger]:
            nearest = min(named, key=lambda each: abs((each.seconds or 0) - length))
            return [each for each in named if each.seconds == nearest.seconds]
    elapsed = length + now - deadline.at + _SLACK  # Its trigger was renamed: take what is overdue.
    if deadline.seconds is None:
        return [each for each in own if each.seconds is None]
    return [each for each in own or inherited if each.seconds and each.seconds <= elapsed]
