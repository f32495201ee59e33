"""What Anthropic's API asks of a request: the types of its official SDK, and the rules that its errors state."""

import json
import types
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin, get_type_hints

from anthropic.types.message_create_params import MessageCreateParamsStreaming
from typing_extensions import is_typeddict


@cache
def _hints(kind):
    return get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Whether JSON data is of an SDK type. Unlike pydantic, it refuses unknown keys and checks an Iterable at once."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return fits(value, arguments[0])
    if origin in (Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if is_typeddict(kind):
        hints = _hints(kind)
        needed = {name for name, hint in hints.items() if get_origin(hint) is Required}
        is_shaped = isinstance(value, dict) and needed <= value.keys() <= hints.keys()
        return is_shaped and all(fits(item, hints[name]) for name, item in value.items())
    if origin is dict:
        return isinstance(value, dict)
    if origin in (list, Iterable, Sequence):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return kind in (Any, object) or (origin is None and isinstance(value, kind))


def check(body):
    assert fits(body, MessageCreateParamsStreaming)
    turns = body["messages"]
    assert [turn["role"] for turn in turns] == [("user", "assistant")[n % 2] for n in range(len(turns))]
    assert json.dumps(body).count('"cache_control"') <= 4
    asked, running = [], set()
    for turn in turns:
        blocks = turn["content"]
        assert blocks and all(block["text"].strip() for block in blocks if block["type"] == "text")
        assert [block.get("tool_use_id") for block in blocks[: len(asked)]] == asked
        assert sum(block["type"] == "tool_result" for block in blocks) == len(asked)
        assert not running or turn["role"] == "assistant" or len(blocks) == len(asked)
        for block in blocks:
            if block["type"] == "server_tool_use":
                running.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                running.remove(block["tool_use_id"])
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
        assert not asked or body["tools"]
    assert not running or any("type" in tool for tool in body["tools"])
    assert turns[-1]["role"] == "user" or turns[-1]["content"][-1]["type"] == "server_tool_use"
    return body


def unmarked(value):
    """JSON data without its cache marks."""
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value
