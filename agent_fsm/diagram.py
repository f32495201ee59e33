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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    "parent": _Look("#94a3b8", 1.2, "#475569"),
    "parent current": _Look("#1e40af", 2, "#1e40af", "#eff6ff"),
    "parent visited": _Look("#2563eb", 1.4, "#1e3a8a"),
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
    """A picture of a chart, with its current state and how often each edge was taken.

    A state that has `notes` counts as visited, and shows them under its name.
    """

    def __init__(
        self,
        chart: Chart,
        current: str | None = None,
        path: Iterable[Move] = (),
        notes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        if current is not None and current not in chart.states:
            raise InputError(f"The {chart.name} chart has no state '{current}'. It has: {', '.join(chart.states)}.")
        self.chart = chart
        self.current = current
        self._notes = notes or {}
        self._counts = [0] * len(chart.edges)
        self._visited = {name for state in self._notes for name in chart.paths.get(state, ())}
        for move, count in Counter((move.source, move.trigger, move.target) for move in path).items():
            # Edges that differ only in their guard can't be told apart by a move, so the first gets the count.
            if (index := chart.find(*move)) is not None:
                self._counts[index] += count
                self._visited.update(chart.paths[move[0]], chart.paths[move[2]])
        self._nodes = {state: f"s{index}" for index, state in enumerate(chart.states)}
        self._outermost = [state for state in chart.states if len(chart.paths[state]) == 1]
        self._histories: dict[str, dict[str, str]] = {}
        """For each parent, the nodes that its history edges point to, with their labels."""
        self._edges_in: dict[str | None, list[int]] = {}
        """The edges by the innermost parent that they don't leave."""
        self._bends: set[int] = set()
        """The edges that leave a parent and enter it again.

        Neither tool can draw such an edge in one piece, so it turns at a node just outside the box.
        """
        for index, edge in enumerate(chart.edges):
            outer, inner = sorted([chart.paths[edge.source], chart.paths[edge.target]], key=len)
            if outer[-1] in chart.children and outer[-1] in inner:
                self._bends.add(index)
            around = next((name for name in reversed(outer[:-1]) if name in inner), None)
            self._edges_in.setdefault(around, []).append(index)
            if edge.history:
                self._histories.setdefault(edge.target, {})[self._head(edge)] = "H*" if edge.history == "deep" else "H"

    @property
    def mermaid(self) -> str:
        """Mermaid source. It is a flowchart, since Mermaid's state diagrams can't style an edge."""
        lines = ["start((#160;)) --> s0", *self._mermaid_states(None)]
        dots = ["start", *(f"{self._nodes[parent]}_start" for parent in self.chart.children)]
        links = len(dots)
        styles = [f"style {dot} fill:{_LOOKS['plain'].line},stroke:none,font-size:1px" for dot in dots]
        for state, node in self._nodes.items():
            look = _LOOKS[self._state_kind(state)]
            if state in self.chart.children:  # It has no fill, so the text on it keeps the theme's colour.
                styles.append(f"style {node} fill:none,stroke:{look.line},stroke-width:{look.width}px")
            else:
                styles.append(f"style {node} fill:{look.fill},stroke:{look.line},color:{look.text}")
        for index, edge in enumerate(self.chart.edges):
            kind, tail, first = self._edge_kind(index), self._nodes[edge.source], links
            label = self._mermaid_caption(index)
            if index in self._bends:
                lines.append(f"{tail} {'-.-' if kind == 'untaken' else '---'} bend{index}")
                styles.append(f"style bend{index} fill:none,stroke:{_LOOKS[kind].line},stroke-dasharray:2")
                tail, label, links = f"bend{index}", "", links + 1
            lines.append(f"{tail} {'-.->' if kind == 'untaken' else '-->'}{label and f'|{label}|'} {self._head(edge)}")
            links += 1
            if kind == "taken":  # Other edges keep the colours of the page's theme.
                numbers = ",".join(map(str, range(first, links)))
                styles.append(f"linkStyle {numbers} stroke:{_LOOKS[kind].line},stroke-width:3px")
        return "flowchart TB\n" + "".join(f"    {line}\n" for line in lines + styles)

    @property
    def dot(self) -> str:
        """Graphviz source."""
        lines = [
            # An opaque background keeps the labels readable on a dark page.
            'graph [id="chart", bgcolor="#ffffff", pad=0.3, nodesep=0.45, ranksep=0.4]',
            *(["graph [compound=true]"] if self.chart.children else []),
            f'node [shape=box, style="rounded,filled", margin="0.22,0.12", fontname="{_FONT}", fontsize=14]',
            f'edge [arrowsize=0.75, fontname="{_FONT}", fontsize=11]',
            *self._dot_start("start", self._outermost[0]),
            *self._dot_states(None),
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
        is_current = state in self.chart.paths.get(self.current or "", ())
        if state in self.chart.children:
            return "parent current" if is_current else "parent visited" if state in self._visited else "parent"
        if is_current:
            return "current"
        return "visited" if state in self._visited else "unvisited" if self._visited else "plain"

    def _edge_kind(self, index: int) -> str:
        return "taken" if self._counts[index] else "untaken" if self._visited else "plain"

    def _caption(self, index: int) -> list[str]:
        count = f" \N{MULTIPLICATION SIGN}{self._counts[index]}" if self._counts[index] else ""
        return _lines(self.chart.edges[index].trigger + count)

    def _state_notes(self, state: str) -> list[str]:
        notes = *self.chart.notes.get(state, ()), *self._notes.get(state, ())
        return [line for note in notes for line in _lines(note)]

    def _head(self, edge: Edge) -> str:
        return self._nodes[edge.target] + (f"_{edge.history}" if edge.history else "")

    def _bends_in(self, parent: str | None) -> list[int]:
        return [index for index in self._edges_in.get(parent, ()) if index in self._bends]

    def _mermaid_caption(self, index: int) -> str:
        return _mermaid_label(self._caption(index) + _lines(self.chart.edges[index].note))

    def _mermaid_states(self, parent: str | None) -> Iterator[str]:
        yield from (f"bend{index}[{self._mermaid_caption(index)}]" for index in self._bends_in(parent))
        for state in self.chart.children[parent] if parent else self._outermost:
            node, label = self._nodes[state], _mermaid_label(_lines(state) + self._state_notes(state))
            if children := self.chart.children.get(state):
                inside = [
                    "direction TB",
                    *self._mermaid_states(state),
                    *(f"{name}(({_mermaid_label([mark])}))" for name, mark in self._histories.get(state, {}).items()),
                    f"{node}_start((#160;)) --> {self._nodes[children[0]]}",
                ]
                yield from (f"subgraph {node}[{label}]", *(f"    {line}" for line in inside), "end")
            else:
                yield f"{node}((({label})))" if state in self.chart.final else f"{node}({label})"

    def _dot_start(self, name: str, state: str) -> Iterator[str]:
        grey = _LOOKS["plain"].line
        head, clip = self._dot_end(state, "lhead", top=True)
        yield f'{name} [id="{name}", shape=point, width=0.16, color="{grey}", fillcolor="{grey}"]'
        yield f'{name} -> {head} [id="{name}-edge", color="{grey}", penwidth=1.2, weight=10{clip}]'

    def _dot_states(self, parent: str | None) -> Iterator[str]:
        for index in self._bends_in(parent):
            yield f'bend{index} [shape=point, width=0.02, color="{_LOOKS[self._edge_kind(index)].line}"]'
        states = self.chart.children[parent] if parent else self._outermost
        for state in states:
            node, kind, final = self._nodes[state], self._state_kind(state), state in self.chart.final
            classes = kind + " initial" * (state == states[0]) + " final" * final
            looks = f'id="state-{node[1:]}", class="{classes}", {_dot_colours(kind)}, fillcolor="{_LOOKS[kind].fill}"'
            notes = self._state_notes(state)
            below = f'<BR/><FONT POINT-SIZE="10"><I>{_dot_text(notes)}</I></FONT>' if notes else ""
            label = f"label=<{_dot_text(_lines(state))}{below}>"
            if children := self.chart.children.get(state):
                inside = [
                    f'graph [{looks}, style="rounded,filled", fontname="{_FONT}", labeljust=l, margin=14, {label}]',
                    *self._dot_start(f"{node}_start", children[0]),
                    *self._dot_states(state),
                    *self._dot_histories(state),
                ]
                yield from (f"subgraph cluster_{node} {{", *(f"    {line}" for line in inside), "}")
            else:
                yield f"{node} [{looks}, peripheries={1 + final}, {label}]"
        for index in self._edges_in.get(parent, ()):
            yield from self._dot_edge(index, self.chart.edges[index])

    def _dot_histories(self, parent: str) -> Iterator[str]:
        """They go at the bottom, as an edge that came up through the box would push others out of it."""
        looks = f'class="history", shape=circle, margin=0, width=0.3, fontsize=11, {_dot_colours("plain")}'
        bottom, _ = self._dot_end(parent, "ltail", top=False)
        for name, mark in self._histories.get(parent, {}).items():
            yield f'{name} [{looks}, fillcolor="#ffffff", label="{mark}"]'
            yield f"{bottom} -> {name} [style=invis, minlen=0]"

    def _dot_end(self, state: str, end: str, *, top: bool) -> tuple[str, str]:
        """Graphviz joins only nodes. So a parent's edge ends at its top or bottom node, and is cut off at its box."""
        node = self._nodes[state]
        if state not in self.chart.children:
            return node, ""
        while state in self.chart.children:
            state = self.chart.children[state][-1]
        return f"{node}_start" if top else self._nodes[state], f", {end}=cluster_{node}"

    def _dot_edge(self, index: int, edge: Edge) -> Iterator[str]:
        kind = self._edge_kind(index)
        rows = f"<TR><TD>{_dot_text(self._caption(index))}</TD></TR>"
        if note := _lines(edge.note):
            rows += f'<TR><TD><FONT POINT-SIZE="10"><I>{_dot_text(note)}</I></FONT></TD></TR>'
        # The table's border, drawn in no colour, holds the label off its line.
        label = f'<TABLE BORDER="4" COLOR="transparent" CELLBORDER="0" CELLPADDING="0" CELLSPACING="1">{rows}</TABLE>'
        looks = f'class="{kind}", {_dot_colours(kind)}'
        # The label is put halfway along the uncut edge, so each end is on the side that faces the other.
        is_upward = int(self._nodes[edge.target][1:]) < int(self._nodes[edge.source][1:])
        is_bent = index in self._bends
        tail, tail_clip = self._dot_end(edge.source, "ltail", top=is_upward or is_bent)
        head, head_clip = self._dot_end(edge.target, "lhead", top=is_bent or not is_upward)
        if edge.history:
            head, head_clip = self._head(edge), ""
        if is_bent:
            clip = tail_clip.replace("ltail", "lhead")
            yield f'bend{index} -> {tail} [id="stem-{index}", {looks}, arrowhead=none, label=<{label}>{clip}]'
            yield f'bend{index} -> {head} [id="edge-{index}", {looks}{head_clip}]'
        elif is_upward and (tail_clip or head_clip or edge.history):  # Written backwards, to keep the ranks.
            clips = tail_clip.replace("ltail", "lhead") + head_clip.replace("lhead", "ltail")
            yield f'{head} -> {tail} [id="edge-{index}", {looks}, dir=back, label=<{label}>{clips}]'
        else:
            yield f'{tail} -> {head} [id="edge-{index}", {looks}, label=<{label}>{tail_clip}{head_clip}]'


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
