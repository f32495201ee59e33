"""`agent-fsm diagram`."""

import asyncio
import sys
from pathlib import Path

from agent_fsm.cli.loading import load_agent, open_archive
from agent_fsm.cli.terminal import Screen
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError
from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.position import Position
from agent_fsm.diagram import Diagram

_SUFFIXES = {"mermaid": (".mmd", ".md"), "dot": (".dot", ".gv"), "svg": (".svg",), "png": (".png",)}


def draw(target: str | None, output: Path | None, format: str | None, id: str | None, location: str | None) -> None:
    if output and format:
        output = output if output.suffix else Path(f"{output}{_SUFFIXES[format][0]}")
        if output.suffix.lower() not in _SUFFIXES[format]:
            raise InputError(f"--format {format} does not match {output}. End it with {_SUFFIXES[format][0]}.")
    elif format == "png":
        raise InputError("A PNG needs a file: pass -o FILE.png.")
    workflow = None if target is None else load_agent(target).workflow
    diagram = _diagram(workflow, None if id is None else asyncio.run(_read(id, location)))
    if output:
        Screen(sys.stderr).say(f"Saved {diagram.save(output)}")
    else:
        Screen(sys.stdout).write(getattr(diagram, format or "mermaid"))


async def _read(id: str, location: str | None) -> Conversation:
    async with open_archive(location, "read") as archive:
        return Conversation.from_stored(id, await archive.events(id))


def _diagram(workflow: Workflow | None, conversation: Conversation | None) -> Diagram:
    chart = workflow.chart if workflow else LIFECYCLE
    if conversation is None:
        return Diagram(chart)
    if workflow is None:
        return Diagram(chart, conversation.state.value, conversation.path_on(chart.name, {}))
    current = Position(workflow, conversation).state.name
    return Diagram(chart, current, conversation.path_on(chart.name, workflow.renamed))
