"""`agent-fsm diagram`."""

import asyncio
import sys
from dataclasses import replace
from pathlib import Path

from agent_fsm.cli.loading import load_agent, open_archive
from agent_fsm.cli.terminal import Screen
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError
from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.core.workflow.definition import Workflow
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
    conversation = Conversation()
    async with open_archive(location, "read") as archive:
        conversation.apply_stored(await archive.events(id), f"Conversation {id!r}")
    return conversation


def _diagram(workflow: Workflow | None, conversation: Conversation | None) -> Diagram:
    chart = workflow.chart if workflow else LIFECYCLE
    if conversation is None:
        return Diagram(chart)
    path = [move for move in conversation.changes if move.chart == chart.name]
    if workflow is None:
        return Diagram(chart, conversation.state.value, path)
    new = workflow.renamed
    path = [replace(m, source=new.get(m.source, m.source), target=new.get(m.target, m.target)) for m in path]
    return Diagram(chart, workflow.state(conversation.visit.state if conversation.visit else chart.initial).name, path)
