"""Runs the code on a page of the manual, for the tests and for the diagrams that the page shows of it."""

import ast
import asyncio
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agent_fsm.diagram import Diagram

_BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n\n!\[[^]]*\]\([./]*diagrams/(manual/[\w-]+)\.svg\))?", re.M | re.S)


class Block(NamedTuple):
    code: str
    """Padded, so that a traceback gives its line in the page."""
    picture: str | None
    """The name of the diagram that comes directly after it."""


def blocks(page: Path) -> list[Block]:
    text = page.read_text(encoding="utf-8")
    return [Block("\n" * text.count("\n", 0, found.start(1)) + found[1], found[2]) for found in _BLOCK.finditer(text)]


def run(page: Path, names: dict[str, Any]) -> Iterator[Block]:
    """Run the blocks in order, in one namespace and one event loop, and yield each when it has run."""
    with asyncio.Runner() as runner:
        for block in blocks(page):
            code = compile(block.code, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(awaitable := eval(code, names)):
                runner.run(awaitable)
            yield block


def diagrams(page: Path) -> dict[str, Diagram]:
    """Each picture shows its block's `machine` or, before there is one, its `workflow`.

    Blocks after the last picture are not run, as they may call a real model.
    """
    names: dict[str, Any] = {"__name__": __name__}
    drawn: dict[str, Diagram] = {}
    pictures = [block.picture for block in blocks(page) if block.picture]
    for block in run(page, names):
        if block.picture:
            drawn[block.picture] = (
                names["machine"].diagram() if "machine" in names else Diagram(names["workflow"].chart)
            )
        if len(drawn) == len(pictures):
            break
    return drawn
