"""Draws the first table of docs/performance.md as bars: `python benchmarks/chart.py`."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PICTURE = DOCS / "images/performance.svg"
COLUMNS, WIDTH, HEIGHT, LABEL, BAR, ROW = 2, 400, 130, 130, 200, 18


def table():
    text = re.search(r"^\|.*?\n\n", (DOCS / "performance.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.strip().splitlines())
    return header, rows


def panel(title, figures):
    """Bars on a scale of their own, from zero."""
    values = {name: float(figure) for name, figure in figures.items() if figure[0].isdigit()}
    yield f'<text y="14" font-weight="bold" font-size="13">{escape(title)}</text>'
    for row, (name, figure) in enumerate(figures.items()):
        y, length = 24 + row * ROW, BAR * values.get(name, 0) / max(values.values())
        yield f'<text y="{y + 11}">{escape(name)}</text>'
        yield f'<rect x="{LABEL}" y="{y}" width="{length:.1f}" height="13" fill="{"#b4b9c4" if row else "#4650dd"}"/>'
        yield f'<text x="{LABEL + length + 6:.1f}" y="{y + 11}">{escape(figure)}</text>'


def draw():
    header, rows = table()
    size = f'width="{COLUMNS * WIDTH + 20}" height="{-(-len(rows) // COLUMNS) * HEIGHT + 20}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11" fill="#1c2030">']
    lines.append(f'<rect {size} fill="white"/>')
    for index, (workload, unit, *figures, _lead, _goal) in enumerate(rows):
        lines.append(f'<g transform="translate({20 + index % COLUMNS * WIDTH} {16 + index // COLUMNS * HEIGHT})">')
        lines += [*panel(f"{workload}: {unit}", dict(zip(header[2:-2], figures, strict=True))), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(draw(), "utf-8")
