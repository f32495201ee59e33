"""An MCP tool's result as text, images and files for the model."""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from agent_fsm.agents.content import File, Image
from agent_fsm.core.errors import InputError, ToolError
from agent_fsm.extras import needs_extra

with needs_extra("mcp"):
    from mcp import types

_FILE_TYPES = ("application/pdf", "application/json", "text/")


def as_value(result: types.CallToolResult) -> str | list[str | Image | File]:
    """What the tool's function returns: text, or a list if there is more than text. A failure is raised."""
    parts = [part for block in result.content for part in _parts(block, text_only=result.is_error)]
    data = result.structured_content
    if data is not None and not _already_said([part for part in parts if isinstance(part, str)], data):
        parts.append(_without_blobs(to_json(data).decode(), result))
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        return [part for part in parts if part != ""]
    text = "\n".join(filter(None, texts))
    if result.is_error:
        raise ToolError(text or "The tool failed, and gave no reason.")
    return text


def _already_said(parts: list[str], data: Any) -> bool:
    """Most servers send it as text too: whole, or the value of its only key, with a block for each item of a list."""
    value = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    items = value if isinstance(value, list) else [value]
    itemised = 0 < len(parts) == len(items) and all(map(_spells, parts, items, strict=False))
    return itemised or any(_spells(part, data) for part in parts)


def _spells(text: str, data: object) -> bool:
    with suppress(ValueError):
        return bool(text == data or from_json(text) == data)
    return False


def _without_blobs(text: str, result: types.CallToolResult) -> str:
    """Structured content may repeat a block's base64, which would crowd out the rest."""
    for block in result.content:
        blob = getattr(block.resource, "blob", "") if block.type == "resource" else getattr(block, "data", "")
        if len(blob) > 64:
            text = text.replace(blob, "[base64 of the content above]")
    return text


def _parts(block: types.ContentBlock, *, text_only: bool) -> Iterator[str | Image | File]:
    if isinstance(block, types.TextContent):
        yield block.text
    elif isinstance(block, types.ResourceLink):
        yield f"[Link to {block.name}: {block.uri}] {block.description or ''}".strip()
    elif not isinstance(block, types.EmbeddedResource):
        content = None if text_only else _decoded(block.data, block.mime_type, "")
        yield content or f"[Not shown: {block.mime_type} content]"
    elif isinstance(block.resource, types.TextResourceContents):
        yield f"[Resource {block.resource.uri}]\n{block.resource.text}"
    else:
        uri, kind = block.resource.uri, block.resource.mime_type or "binary"
        content = None if text_only else _decoded(block.resource.blob, kind, uri.rpartition("/")[2])
        yield from (f"[Resource {uri}]", content) if content else [f"[Not shown: {kind} content of {uri}]"]


def _decoded(blob: str, media_type: str, name: str) -> Image | File | None:
    with suppress(ValueError, InputError):
        if media_type.lower().startswith("image/"):
            return Image(b64decode(blob), name=name)
        if media_type.lower().startswith(_FILE_TYPES):
            return File(b64decode(blob), name=name)
    return None
