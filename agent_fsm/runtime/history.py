"""From a history as an application has kept it to the event that begins a conversation with it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from agent_fsm.core import events as ev
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    UserMessage,
    well_formed,
)
from agent_fsm.core.transcript import history_fault
from agent_fsm.ids import new_call_id
from agent_fsm.runtime.inputs import as_read_back


def build_history(given: Iterable[Message | Mapping[str, Any]]) -> ev.Event:
    """Take our own messages, or Chat Completions dictionaries. Calls get ids that every server accepts."""
    messages: list[Message] = []
    names: dict[str, str] = {}
    for index, item in enumerate(given):
        try:
            message = item if isinstance(item, Message) else _from_chat(item, names)
            messages.append(replace(message, text=well_formed(message.text)))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"Message {index} of the history can't be read: {error!r}.") from error
        if message.role == "assistant":
            names = {call.id: call.name for call in message.tool_calls}
    if fault := history_fault(messages):
        raise InputError(f"The history is not valid: {fault}.")
    ids: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "assistant" and message.tool_calls:
            calls = tuple(replace(call, id=new_call_id()) for call in message.tool_calls)
            messages[index], ids = (
                replace(message, tool_calls=calls),
                [call.id for call in reversed(calls)],
            )
        elif message.role == "tool":
            messages[index] = replace(message, call_id=ids.pop())
    return as_read_back(ev.HistoryImported(tuple(messages)), "The history")


def _from_chat(item: Mapping[str, Any], names: Mapping[str, str]) -> Message:
    content = item.get("content") or ""
    parts: Any = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = "".join(part["text"] for part in parts if part["type"] != "image_url")
    match item["role"]:
        case "user":
            return UserMessage(
                text,
                tuple(part["image_url"]["url"] for part in parts if part["type"] == "image_url"),
            )
        case "assistant":
            calls = [(call["function"], call["id"]) for call in item.get("tool_calls") or ()]
            return AssistantMessage(
                text, tuple(ToolCall(f["name"], well_formed(f["arguments"]), id) for f, id in calls)
            )
        case "tool":
            return ToolResult(item["tool_call_id"], names.get(item["tool_call_id"], ""), text)
    raise ValueError(
        f"the role is {item['role']!r}, not user, assistant or tool; give instructions to the Agent"
    )
