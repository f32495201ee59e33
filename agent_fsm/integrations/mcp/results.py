"""An MCP tool's result as text for the model."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from agent_fsm.extras import needs_extra

with needs_extra("mcp"):
    from mcp import types


def as_text(result: types.CallToolResult) -> str:
    parts, data = [_block_text(block) for block in result.content], result.structured_content
    if data is not None and not _already_said(parts, data):
        parts.append(to_json(data).decode())
    return "\n".join(filter(None, parts))


def _already_said(parts: list[str], data: Any) -> bool:
    """Most servers send it as text too: whole, or the value of its only key, with a block for each item of a list."""
    value = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    items = value if isinstance(value, list) else [value]
    itemised = 0 < len(parts) == len(items) and all(map(_spells, parts, items))
    return itemised or any(_spells(part, data) for part in parts)


def _spells(text: str, data: object) -> bool:
    with suppress(ValueError):
        return bool(text == data or from_json(text) == data)
    return False


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[Link to {block.name}: {block.uri}] {block.description or ''}".strip()
    if not isinstance(block, types.EmbeddedResource):
        return f"[Not shown: {block.mime_type} content]"
    if isinstance(block.resource, types.TextResourceContents):
        return f"[Resource {block.resource.uri}]\n{block.resource.text}"
    return f"[Not shown: {block.resource.mime_type or 'binary'} content of {block.resource.uri}]"
