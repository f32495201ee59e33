"""`agent-fsm check`. A workflow checks itself as it is made, so whatever loads has passed."""

import asyncio
import sys

from agent_fsm.cli.loading import load_agent, named_store, open_archive
from agent_fsm.cli.terminal import Screen, count, one_line
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConflictError, InputError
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
    workflow, screen = load_agent(target).workflow, Screen(sys.stdout)
    if workflow is None:
        screen.say((target, "bold"), " loads. It has no workflow, so there is nothing to prove.")
    else:
        chart = workflow.chart
        screen.say((target, "bold"), f": {count(len(chart.states), 'state')}, {count(len(chart.edges), 'transition')}")
        for claim in (*_ALWAYS_PROVED, *(f"On every path, {rule}." for rule in workflow.rules)):
            screen.say(one_line(claim), lead=_PASSED)
    return location is None or asyncio.run(_check_store(workflow, location, screen, migrate=migrate))


async def _check_store(workflow: Workflow | None, location: str, screen: Screen, *, migrate: bool) -> bool:
    states, renamed = (workflow.states, workflow.renamed) if workflow else ({}, {})
    fitting = lost = raced = 0
    async with open_archive(location, "write" if migrate else "read") as archive:
        async for info in archive.scan():
            if info.parent:  # It belongs to an agent that was called as a tool.
                continue
            old = info.workflow_state
            where = f"{info.id!r} is in {old!r}"
            if misfit := workflow and await _misfit(workflow, archive, info):
                lost += 1
                screen.say(one_line(f"{where}. {misfit}"), lead=_FAILED)
            elif old is None or old in states:
                fitting += 1
            elif old not in renamed:
                lost += 1
                screen.say(f"{where}, which no longer exists.{suggestion(old, states)}", lead=_FAILED)
            elif not migrate:
                screen.say(f"{where}, which is renamed to {renamed[old]!r}. --migrate moves it.", lead=_WARNED)
            else:
                try:
                    await archive.rename_state(info, renamed[old])
                    screen.say(f"Moved {info.id!r} from {old!r} to {renamed[old]!r}.", lead=_PASSED)
                except ConflictError:
                    raced += 1
                    screen.say(f"{where}, and changed while it was being moved. Run this again.", lead=_FAILED)
    if fitting or not (lost or raced):
        screen.say(f"{count(fitting, 'stored conversation')} needed no change.", lead=_PASSED)
    if lost:
        advice = "Restore the state or map it with Workflow(renamed=...), and have the data model read the old data."
        screen.say(f"{count(lost, 'conversation')} can't go on. {advice}")
    return not (lost or raced)


async def _misfit(workflow: Workflow, archive: Archive, info: ConversationInfo) -> str | None:
    """Why the data model can't read the data of a conversation that has yet to end."""
    if workflow.data and info.workflow_state not in (None, *workflow.chart.final):
        data = Conversation.replay(await archive.events(info.id)).data
        try:
            read(workflow.data, data)
        except InputError as error:
            return str(error)
    return None
