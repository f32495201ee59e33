"""`agent-fsm check`. A workflow checks itself as it is made, so whatever loads has passed."""

import asyncio
import sys
from collections import Counter
from enum import Enum, auto
from typing import Any

from agent_fsm.agents.agent import Agent
from agent_fsm.cli.loading import load_agent, named_store, open_archive
from agent_fsm.cli.terminal import Screen, one_line
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConflictError, InputError
from agent_fsm.core.units import count
from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.core.workflow.data import read
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.runtime.archive import Archive
from agent_fsm.stores.base import ConversationInfo

_PASSED, _WARNED, _FAILED = ("  ✓ ", "green"), ("  ! ", "yellow"), ("  ✗ ", "red")
_ALWAYS_PROVED = (
    "Every transition joins states that exist.",
    "Every state can be reached.",
    "Every state is final or has a way out.",
    "No transition is shadowed by another.",
)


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
        async for info in archive.scan():
            if info.parent is None:  # A child belongs to an agent that was called as a tool.
                found[await _check_one(agent, archive, info, screen, migrate=migrate)] += 1
    has_passed = not (found[_Finding.LOST] or found[_Finding.RACED])
    if found[_Finding.FITS] or not found.total():
        screen.say(f"{count(found[_Finding.FITS], 'stored conversation')} needed no change.", lead=_PASSED)
    if found[_Finding.FOREIGN]:
        others = count(found[_Finding.FOREIGN], "conversation")
        screen.say(f"Passed over {others} of other agents. After a rename, set former_names.", lead=_WARNED)
    if found[_Finding.LOST]:
        advice = "Restore the state or map it with Workflow(renamed=...), and have the data model read the old data."
        screen.say(f"{count(found[_Finding.LOST], 'conversation')} can't go on. {advice}")
    return has_passed


async def _check_one(
    agent: Agent[Any], archive: Archive, info: ConversationInfo, screen: Screen, *, migrate: bool
) -> _Finding:
    if info.agent not in (None, *agent.names):
        return _Finding.FOREIGN
    workflow, old = agent.workflow, info.workflow_state
    where = f"{info.id!r} is in {old!r}"
    state = workflow.state(old) if workflow and old and workflow.find(old) else None
    misfit = await _misfit(workflow, archive, info) if workflow else None
    if misfit:
        screen.say(one_line(f"{where}. {misfit}"), lead=_FAILED)
        return _Finding.LOST
    if old and state is None:
        hint = suggestion(old, workflow.states if workflow else ())
        screen.say(f"{where}, which no longer exists.{hint}", lead=_FAILED)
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
        await archive.migrate(info, state=new_state, agent=new_agent)
    except ConflictError:
        screen.say(f"{where}, and changed while it was being moved. Run this again.", lead=_FAILED)
        return _Finding.RACED
    if new_state:
        screen.say(f"Moved {info.id!r} from {old!r} to {new_state!r}.", lead=_PASSED)
    if new_agent is not None:
        screen.say(f"Gave {info.id!r} to the agent {new_agent!r}.", lead=_PASSED)
    return _Finding.MIGRATED


async def _misfit(workflow: Workflow, archive: Archive, info: ConversationInfo) -> str | None:
    """Why the data model can't read the data of a conversation that has yet to end."""
    if workflow.data and info.workflow_state not in (None, *workflow.endings):
        data = Conversation.replay(await archive.events(info.id)).data
        try:
            read(workflow.data, data)
        except InputError as error:
            return str(error)
    return None
