"""From the value that a tool returns to what the model is told."""

import marshal
from dataclasses import dataclass

from pydantic_core import to_json

from agent_fsm.agents.content import File, Image
from agent_fsm.agents.values import Reader
from agent_fsm.core.view import TRUNCATED, clip

MAX_LAZY_CHARS = 10_000_000
"""Where the reading of lazy values stops if there is no limit, as one may be endless."""


@dataclass(slots=True)
class Rendered:
    text: str
    content: tuple[Image | File, ...] = ()
    is_error: bool = False


def render(value: object, limit: int | None) -> Rendered:
    """Consume a value in this thread. Its text is whole, or cut at `limit` characters with a marker."""
    if rendered := _render_builtin(value, limit):
        return rendered
    # Off the event loop a Reader never suspends, so one step runs it to its end.
    try:
        _render_any(value, limit, on_loop=False).send(None)
    except StopIteration as finished:
        result: Rendered = finished.value
    return result


async def render_async(value: object, limit: int | None) -> Rendered:
    """The same on the event loop."""
    return _render_builtin(value, limit) or await _render_any(value, limit, on_loop=True)


def _render_builtin(value: object, limit: int | None) -> Rendered | None:
    """The fast path, for a value that is made only of built-in types."""
    if type(value) is str:
        return Rendered(clip(value, limit))
    try:
        # Marshal refuses what to_json would get wrong, such as a named tuple or an endless iterator.
        marshal.dumps(value)  # type: ignore[arg-type]
        return Rendered(clip(_json(value), limit))
    except ValueError, TypeError:
        return None


async def _render_any(value: object, limit: int | None, *, on_loop: bool) -> Rendered:
    reader = Reader(MAX_LAZY_CHARS if limit is None else limit, on_loop=on_loop)
    items = value if isinstance(value, list | tuple) and not hasattr(value, "_fields") else [value]
    if any(isinstance(item, Image | File) for item in items):
        lines = []
        for item in items:
            if isinstance(item, Image | File):
                reader.content.append(item)
            else:
                lines.append(await _text(reader, item))
        text = "\n".join(lines)
    else:
        text = await _text(reader, value)

    if reader.stopped_early:
        text = text[:limit]
        text += f"\n{TRUNCATED} the first {len(text):,} characters are shown. There is more.]"
    else:
        text = clip(text, limit)
    if reader.refused:
        text = (
            f"The tool ran, but a value of type {', '.join(reader.refused)} can't be sent. "
            f"The rest of its result:\n{text}"
        )
    return Rendered(text, tuple(reader.content), is_error=bool(reader.refused))


async def _text(reader: Reader, value: object) -> str:
    return str.__str__(value) if isinstance(value, str) else _json(await reader.read(value))


def _json(data: object) -> str:
    return to_json(data, inf_nan_mode="strings").decode()
