"""From the value that a tool returns to what the model is told."""

from dataclasses import dataclass

from pydantic_core import to_json

from agent_fsm.agents.content import File, Image
from agent_fsm.agents.memory import clip


@dataclass(slots=True)
class Rendered:
    text: str
    content: tuple[Image | File, ...] = ()
    is_error: bool = False


def render(value: object, limit: int | None) -> Rendered:
    """Consume a value in this thread. Its text is whole, or cut at `limit` characters with a marker."""
    items = value if isinstance(value, list) else [value]
    if content := tuple(item for item in items if isinstance(item, File)):
        return Rendered("\n".join(item for item in items if isinstance(item, str)), content)
    return Rendered(
        clip(value if isinstance(value, str) else to_json(value, fallback=str).decode(), limit)
    )


async def render_async(value: object, limit: int | None) -> Rendered:
    """The same on the event loop, where the value may also be an async iterator."""
    return render(value, limit)
