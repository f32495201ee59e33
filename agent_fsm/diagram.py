"""A chart and the path taken through it, as Mermaid, DOT, SVG or PNG.

Names, triggers and notes are arbitrary text, so they appear only in labels, escaped. Nodes and edges
are identified by their index in the chart.
"""

import html
import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.errors import AgentError, ConfigurationError, InputError, MissingExtraError
from agent_fsm.extras import needs_extra


class Move(Protocol):
    """One step along an edge, such as a `StateChanged` event."""

    @property
    def source(self) -> str: ...

    @property
    def trigger(self) -> str: ...

    @property
    def target(self) -> str: ...


class _Look(NamedTuple):
    line: str
    width: float
    text: str
    fill: str = "#ffffff"


# The keys are also the CSS classes in the SVG.
_LOOKS = {
    "plain": _Look("#64748b", 1.2, "#1e293b", "#f1f5f9"),
    "current": _Look("#1e40af", 2, "#ffffff", "#2563eb"),
    "visited": _Look("#2563eb", 1.4, "#1e3a8a", "#dbeafe"),
    "unvisited": _Look("#a8b3c4", 1.2, "#64748b", "#f8fafc"),
    "taken": _Look("#2563eb", 2, "#1e40af"),
    "untaken": _Look("#b4bfce", 1, "#64748b"),
}
_FONT = "Helvetica,Arial,DejaVu Sans,sans-serif"
_LABEL_COLUMNS = 28
_DRAW = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot", args=sys.argv[2]))
"""


class Diagram:
    """A picture of a chart, with its current state and how often each edge was taken."""

    def __init__(self, chart: Chart, current: str | None = None, path: Iterable[Move] = ()) -> None:
        if current is not None and current not in chart.states:
            raise InputError(f"The {chart.name} chart has no state '{current}'. It has: {', '.join(chart.states)}.")
        self.chart = chart
        self.current = current
        moves = Counter((move.source, move.trigger, move.target) for move in path)
        # Edges that differ only in their guard can't be told apart by a move, so the first gets the count.
        self._counts = [moves.pop((edge.source, edge.trigger, edge.target), 0) for edge in chart.edges]
        taken = [edge for edge, count in zip(chart.edges, self._counts, strict=True) if count]
        self._visited = {state for edge in taken for state in (edge.source, edge.target)}
        self._nodes = {state: f"s{index}" for index, state in enumerate(chart.states)}

    @property
    def mermaid(self) -> str:
        """Mermaid source. It is a flowchart, since Mermaid's state diagrams can't style an edge."""
        lines = ["start((#160;)) --> s0"]
        styles = [f"style start fill:{_LOOKS['plain'].line},stroke:none,font-size:1px"]
        for state, node in self._nodes.items():
            label, look = _mermaid_label(_lines(state)), _LOOKS[self._state_kind(state)]
            lines.append(f"{node}((({label})))" if state in self.chart.final else f"{node}({label})")
            styles.append(f"style {node} fill:{look.fill},stroke:{look.line},color:{look.text}")
        for index, edge in enumerate(self.chart.edges):
            kind = self._edge_kind(index)
            label = _mermaid_label(self._caption(index) + _lines(edge.note))
            arrow = "-.->" if kind == "untaken" else "-->"
            lines.append(f"{self._nodes[edge.source]} {arrow}|{label}| {self._nodes[edge.target]}")
            if kind == "taken":  # Other edges keep the colours of the page's theme. Link 0 is the start arrow.
                styles.append(f"linkStyle {index + 1} stroke:{_LOOKS[kind].line},stroke-width:3px")
        return "flowchart TB\n" + "".join(f"    {line}\n" for line in lines + styles)

    @property
    def dot(self) -> str:
        """Graphviz source."""
        grey = _LOOKS["plain"].line
        lines = [
            # An opaque background keeps the labels readable on a dark page.
            'graph [id="chart", bgcolor="#ffffff", pad=0.3, nodesep=0.45, ranksep=0.4]',
            f'node [shape=box, style="rounded,filled", margin="0.22,0.12", fontname="{_FONT}", fontsize=14]',
            f'edge [arrowsize=0.75, fontname="{_FONT}", fontsize=11]',
            f'start [id="start", shape=point, width=0.16, color="{grey}", fillcolor="{grey}"]',
            f'start -> s0 [id="start-edge", color="{grey}", penwidth=1.2, weight=10]',
            *(self._dot_state(index, state) for index, state in enumerate(self.chart.states)),
            *(self._dot_edge(index, edge) for index, edge in enumerate(self.chart.edges)),
        ]
        return "digraph {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"

    @property
    def svg(self) -> str:
        """An `<svg>` element, fit for a file or a page. Needs the `diagrams` extra."""
        svg = _draw(self.dot, "svg").decode()
        # Graphviz's titles would show our node numbers as tooltips, and it escapes even the hyphen in an id.
        return re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", svg[svg.index("<svg") :]).replace("&#45;", "-")

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the diagram in the format that the suffix names, creating the folder if need be."""
        path = Path(path)
        formats: dict[str, Callable[[], bytes]] = {
            ".mmd": lambda: self.mermaid.encode(),
            ".md": lambda: self._markdown().encode(),
            ".dot": lambda: self.dot.encode(),
            ".gv": lambda: self.dot.encode(),
            ".svg": lambda: self.svg.encode(),
            ".png": self._png,
        }
        if path.suffix.lower() not in formats:
            raise InputError(f"Can't tell a diagram format from '{path}'. End it with one of: {', '.join(formats)}.")
        content = formats[path.suffix.lower()]()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise InputError(f"Can't write the diagram to '{path}': {error}") from error
        return path

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.svg}
        except MissingExtraError:
            return {"text/markdown": self._markdown()}

    def __repr__(self) -> str:
        return f"<Diagram of {self.chart.name!r}, current={self.current!r}, moves={sum(self._counts)}>"

    def _markdown(self) -> str:
        return f"```mermaid\n{self.mermaid}```\n"

    def _png(self) -> bytes:
        # With no font at all, as in a slim container, Graphviz silently draws every letter as the same box.
        if _draw("graph { i }", "png") == _draw("graph { W }", "png"):
            raise ConfigurationError(
                "Can't draw a PNG, as no font is installed. Install one (on Debian, fonts-dejavu-core) or save as .svg."
            )
        return _draw(self.dot, "png", "-Gdpi=144")

    def _state_kind(self, state: str) -> str:
        if state == self.current:
            return "current"
        return "visited" if state in self._visited else "unvisited" if self._visited else "plain"

    def _edge_kind(self, index: int) -> str:
        return "taken" if self._counts[index] else "untaken" if self._visited else "plain"

    def _caption(self, index: int) -> list[str]:
        count = f" \N{MULTIPLICATION SIGN}{self._counts[index]}" if self._counts[index] else ""
        return _lines(self.chart.edges[index].trigger + count)

    def _dot_state(self, index: int, state: str) -> str:
        kind, final = self._state_kind(state), state in self.chart.final
        classes = kind + " initial" * (index == 0) + " final" * final
        return (
            f'{self._nodes[state]} [id="state-{index}", class="{classes}", {_dot_colours(kind)}, '
            f'fillcolor="{_LOOKS[kind].fill}", peripheries={1 + final}, label=<{_dot_text(_lines(state))}>]'
        )

    def _dot_edge(self, index: int, edge: Edge) -> str:
        kind = self._edge_kind(index)
        rows = f"<TR><TD>{_dot_text(self._caption(index))}</TD></TR>"
        if note := _lines(edge.note):
            rows += f'<TR><TD><FONT POINT-SIZE="10"><I>{_dot_text(note)}</I></FONT></TD></TR>'
        # The table's border, drawn in no colour, holds the label off its line.
        label = f'<TABLE BORDER="4" COLOR="transparent" CELLBORDER="0" CELLPADDING="0" CELLSPACING="1">{rows}</TABLE>'
        return (
            f'{self._nodes[edge.source]} -> {self._nodes[edge.target]} [id="edge-{index}", class="{kind}", '
            f"{_dot_colours(kind)}, label=<{label}>]"
        )


def _draw(dot: str, format: str, options: str = "") -> bytes:
    """Run Graphviz in a child process: it is not thread-safe, and its font library prints warnings."""
    with needs_extra("diagrams"):
        import pygraphviz  # type: ignore[import-untyped]  # noqa: F401
    run = subprocess.run([sys.executable, "-Pc", _DRAW, format, options], input=dot.encode(), capture_output=True)
    if run.returncode:
        raise AgentError(f"Graphviz could not draw the diagram: {run.stderr.decode(errors='replace').strip()}")
    return run.stdout


def _lines(text: str) -> list[str]:
    """The lines of a label, with the characters that XML forbids or that show nothing spelt out as escapes."""
    lines = [wrapped for line in text.splitlines() for wrapped in textwrap.wrap(line, _LABEL_COLUMNS)]
    unprintable = "[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
    return [re.sub(unprintable, lambda match: ascii(match[0])[1:-1], line) for line in lines]


def _mermaid_label(lines: list[str]) -> str:
    # Even inside quotes Mermaid acts on HTML, Markdown, `$$`, `%%`, `fa:` and "direction LR". So everything
    # but words and the spaces between them becomes an entity, as does an underscore that could be emphasis.
    special = r"[^\w \N{MULTIPLICATION SIGN}]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) |^ "
    escaped = (re.sub(special, lambda match: f"#{ord(match[0])};", line) for line in lines)
    return f'"{"<br>".join(escaped) or "#160;"}"'


def _dot_text(lines: list[str]) -> str:
    # Graphviz expands \N, \G and the like even in an HTML label, and refuses an empty one.
    return "<BR/>".join(html.escape(line).replace("\\", "\\\\").replace("]", "&#93;") for line in lines) or " "


def _dot_colours(kind: str) -> str:
    look = _LOOKS[kind]
    return f'color="{look.line}", fontcolor="{look.text}", penwidth={look.width}'
