"""`agent-fsm check`. A workflow checks itself as it is made, so whatever loads has passed."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from agent_fsm.agents.agent import Agent, Subagent
from agent_fsm.cli.loading import load_agent, named_store, open_archive
from agent_fsm.cli.terminal import Screen, one_line
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConflictError, InputError
from agent_fsm.core.units import count
from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.core.workflow.data import ignored
from agent_fsm.runtime.archive import Archive, unfinished_children
from agent_fsm.stores.base import ConversationInfo
from agent_fsm.turn.branches import has_changed

_PASSED, _WARNED, _FAILED = ("  ✓ ", "green"), ("  ! ", "yellow"), ("  ✗ ", "red")
_FIELDS_SHOWN = 20
_ALWAYS_PROVED = (
    "Every transition joins states that exist.",
    "Every state can be reached.",
    "Every state is final or has a way out.",
    "No transition is shadowed by another.",
)


@dataclass
class _Survey:
    """A store, and what has been learnt of it so far."""

    archive: Archive
    children: dict[str, dict[str, ConversationInfo]] = field(default_factory=dict)
    """By their parent's id, and then by their own."""
    ignored: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By data model and field, how many conversations have a value that the model makes no use of."""


def check(target: str, location: str | None, *, migrate: bool) -> bool:
    """Say what holds, and whether every stored conversation can go on."""
    location = named_store(location)  # Never the default store, which any number of agents share.
    if migrate and location is None:
        raise InputError("--migrate needs the store to change: pass --store FILE.")
    agent, screen = load_agent(target), Screen(sys.stdout)
    workflow = agent.workflow
    if workflow is None:
        screen.say((target, "bold"), " loads. It has no workflow, so there is nothing to prove.")
    else:
        chart = workflow.chart
        screen.say((target, "bold"), f": {count(len(chart.states), 'state')}, {count(len(chart.edges), 'transition')}")
        for claim in (*_ALWAYS_PROVED, *(f"On every path, {rule}." for rule in workflow.rules)):
            screen.say(one_line(claim), lead=_PASSED)
    return location is None or asyncio.run(_check_store(agent, location, screen, migrate=migrate))


class _Finding(Enum):
    FITS = auto()
    OUTDATED = auto()
    """It goes on, under a name that has since changed."""
    MIGRATED = auto()
    FOREIGN = auto()
    LOST = auto()
    RACED = auto()


async def _check_store(agent: Agent[Any], location: str, screen: Screen, *, migrate: bool) -> bool:
    found: Counter[_Finding] = Counter()
    async with open_archive(location, "write" if migrate else "read") as archive:
        survey = _Survey(archive)
        async for info in archive.scan():
            if info.parent is not None:
                survey.children.setdefault(info.parent, {})[info.id] = info
        async for info in archive.scan():
            if info.parent is None:  # A child is checked with its parent, which knows its agent.
                found[await _check_one(agent, survey, info, screen, migrate=migrate)] += 1
    has_passed = not (found[_Finding.LOST] or found[_Finding.RACED])
    if found[_Finding.FITS] or not found.total():
        screen.say(f"{count(found[_Finding.FITS], 'stored conversation')} needed no change.", lead=_PASSED)
    for (model, name), number in sorted(survey.ignored.items())[:_FIELDS_SHOWN]:
        unused = f"{model} ignores {name!r} in {count(number, 'conversation')}, and the next write drops it."
        screen.say(one_line(f"{unused} If it was renamed, read it in a validator."), lead=_WARNED)
    if found[_Finding.FOREIGN]:
        others = count(found[_Finding.FOREIGN], "conversation")
        screen.say(f"Passed over {others} of other agents. After a rename, set former_names.", lead=_WARNED)
    if found[_Finding.LOST]:
        advice = (
            "Restore the state or its branches, or map it with Workflow(renamed=...), "
            "and have the data model read the old data."
        )
        screen.say(f"{count(found[_Finding.LOST], 'conversation')} can't go on. {advice}")
    return has_passed


async def _check_one(
    agent: Agent[Any], survey: _Survey, info: ConversationInfo, screen: Screen, *, migrate: bool
) -> _Finding:
    if info.agent not in (None, *agent.names):
        return _Finding.FOREIGN
    workflow, old = agent.workflow, info.workflow_state
    where = f"{info.id!r} is in {old!r}"
    state = workflow.state(old) if workflow and old and workflow.find(old) else None
    if fault := await _fault(agent, survey, info):
        screen.say(one_line(fault), lead=_FAILED)
        return _Finding.LOST

    new_state = state.name if state and state.name != old else None
    new_agent = agent.name if agent.name != info.agent else None
    if not migrate:
        if new_state:
            screen.say(f"{where}, which is renamed to {new_state!r}. --migrate moves it.", lead=_WARNED)
        elif new_agent is not None and info.agent is not None:
            screen.say(f"{info.id!r} has the former name {info.agent!r}. --migrate changes it.", lead=_WARNED)
        else:
            return _Finding.FITS
        return _Finding.OUTDATED
    if new_state is None and new_agent is None:
        return _Finding.FITS
    try:
        await survey.archive.migrate(info, state=new_state, agent=new_agent)
    except ConflictError:
        screen.say(f"{where}, and changed while it was being moved. Run this again.", lead=_FAILED)
        return _Finding.RACED
    if new_state:
        screen.say(f"Moved {info.id!r} from {old!r} to {new_state!r}.", lead=_PASSED)
    if new_agent is not None:
        screen.say(f"Gave {info.id!r} to the agent {new_agent!r}.", lead=_PASSED)
    return _Finding.MIGRATED


async def _fault(agent: Agent[Any], survey: _Survey, info: ConversationInfo) -> str | None:
    """Why a conversation can't go on, or a child that it still waits for."""
    workflow, old = agent.workflow, info.workflow_state
    where = f"{info.id!r} is in {old!r}"
    if old and not (workflow and workflow.find(old)):
        return f"{where}, which no longer exists.{suggestion(old, workflow.states if workflow else ())}"
    data_model = workflow.data if workflow and old not in (None, *workflow.endings) else None
    if not (data_model or info.id in survey.children):
        return None
    conversation = Conversation.from_stored(info.id, await survey.archive.events(info.id))
    try:
        if data_model:
            survey.ignored.update((data_model.__name__, name) for name in ignored(data_model, conversation.data))
    except InputError as error:
        return f"{where}. {error}"
    fan_out = conversation.visit.fan_out if conversation.visit else None
    if workflow and old and fan_out and has_changed(workflow.state(old), fan_out.start):
        return f"{where}, whose branches have changed since they were started."
    for key, worker in _workers(agent, conversation):
        child = survey.children.get(info.id, {}).get(f"{info.id}/{key}")
        if child and (fault := await _fault(worker, survey, child)):
            return fault
    return None


def _workers(agent: Agent[Any], conversation: Conversation) -> Iterator[tuple[str, Agent[Any]]]:
    """The key of each unfinished child, and the agent that would go on with it."""
    role, unfinished = agent.roles.in_state(conversation.workflow_state), unfinished_children(conversation, resume=True)
    fan_out = conversation.visit.fan_out if conversation.visit else None
    if fan_out and role.state:
        for index, task in enumerate(fan_out.start.tasks):
            if fan_out.key(index) in unfinished:
                yield fan_out.key(index), role.state.branches[task.branch].agent
    for key, call in conversation.turn.calls.items() if conversation.turn else ():
        tool = role.tools.by_name.get(call.call.name)
        if key in unfinished and tool and isinstance(tool.function, Subagent):
            yield key, tool.function.agent
