"""Draws the files in this folder: `python -m diagrams.generate`. To add a diagram, add a row to DIAGRAMS.

Those in `manual/` are drawn from the code on PAGES, wherever a block is followed by a picture from there.
"""

import asyncio
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from agent_fsm import Agent, ChatAgentStateMachine, ModelError, TransientModelError, tool
from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.diagram import Diagram
from agent_fsm.testing import FakeClock, ScriptedModel, call
from diagrams import pages

FOLDER = Path(__file__).parent
TEXT_FORMATS = (".mmd", ".dot")
"""These are the same on every machine. The pictures depend on its fonts and its Graphviz."""
PICTURE_FORMATS = (".svg", ".png")
PAGES = (FOLDER.parent / "README.md", FOLDER.parent / "docs/patterns.md")
PAGE_FORMATS = (".dot", ".svg")


async def eventful_run() -> Diagram:
    """A machine handles three queued messages, one with a retry, then one that fails and one that needs approval."""

    @tool(needs_approval=True)
    def send_invoice() -> str:
        """Send the invoice."""
        return "Sent."

    script = ["One.", TransientModelError("Overloaded."), "Two.", "Three.", ModelError("Bad request.")]
    model = ScriptedModel([*script, call("send_invoice"), "It is sent."])
    async with ChatAgentStateMachine(Agent(model, tools=[send_invoice]), clock=FakeClock()) as machine:
        for text in ("First.", "Second.", "Third."):
            await machine.submit(text)
        await machine.wait_until_idle()
        with suppress(ModelError):
            await machine.process_message("Fourth.")
        paused = await machine.process_message("Send the invoice.")
        await machine.approve(paused.pending_approvals[0].id)
        model.assert_finished()
        return machine.diagram()


def workflow_of(example: str) -> Diagram:
    examples = FOLDER.parent / "examples"
    sys.path.insert(0, str(examples))  # As for a script, so that it finds the modules beside it.
    try:
        return Diagram(runpy.run_path(str(examples / f"{example}.py"))["agent"].workflow.chart)
    finally:
        sys.path.remove(str(examples))


DIAGRAMS: dict[str, Callable[[], Diagram]] = {
    "lifecycle": lambda: Diagram(LIFECYCLE),
    "lifecycle_run": lambda: asyncio.run(eventful_run()),
    "research_assistant": lambda: workflow_of("research_assistant"),
    "support_bot": lambda: workflow_of("support_bot"),
    "data_pipeline": lambda: workflow_of("data_pipeline"),
    "autonomous_goal": lambda: workflow_of("autonomous_goal"),
}


def generate(folder: Path, formats: tuple[str, ...]) -> list[Path]:
    diagrams = {name: make() for name, make in DIAGRAMS.items()}
    saved = _save(diagrams, folder, formats)
    for page in PAGES:
        saved += _save(pages.diagrams(page), folder, [suffix for suffix in formats if suffix in PAGE_FORMATS])
    return saved


def _save(diagrams: dict[str, Diagram], folder: Path, formats: Sequence[str]) -> list[Path]:
    return [diagram.save(folder / f"{name}{suffix}") for name, diagram in diagrams.items() for suffix in formats]


if __name__ == "__main__":
    for path in generate(FOLDER, TEXT_FORMATS + PICTURE_FORMATS):
        print(path)
