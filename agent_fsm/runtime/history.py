"""From a history as an application has kept it to the event that begins a conversation with it.

An entry is one of our messages, a Chat Completions message or a Responses item. What a message of
ours has no field for is said in its text, in square brackets. The rest is refused.
"""

import json
import re
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, cast

from agent_fsm.agents.content import File, Image, as_content, split
from agent_fsm.core import events as ev
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.decisions import unknown_outcome
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    UserMessage,
    well_formed,
)
from agent_fsm.core.view import clip
from agent_fsm.ids import new_call_id
from agent_fsm.models.data import Json
from agent_fsm.runtime.inputs import as_read_back

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = ("image_url", "input_image", "file", "input_file", "input_audio")
# Other libraries keep what was said in these. To pass over them would lose it.
_UNREAD_FIELDS = ("text", "parts", "message", "images", "files", "attachments")
_MAX_NOTE_CHARS = 4000
NO_RESULT = "The history has no result."


def build_history(given: Iterable[Message | Mapping[str, Any]]) -> ev.HistoryImported:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"A history is a list of messages, not {type(given).__name__}.")
    messages: list[tuple[int, Message]] = []
    step: AssistantMessage | None = None  # The last message, if a Responses item may add to it.
    for index, entry in enumerate(given):
        what = f"Message {index} of the history"
        try:
            item = _plain(entry)
            message = _storable(item if isinstance(item, Message) else _from_item(item))
        except KeyError as error:
            raise InputError(f"{what} can't be imported: the field {error} is missing.") from error
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"{what} can't be imported: {str(error).rstrip('.')}.") from error
        if step and message.role == "assistant" and isinstance(item, dict) and "type" in item:
            message = _joined(step, message)
            messages.pop()
        messages.append((index, message))
        step = message if message.role == "assistant" and isinstance(item, dict) else None
    return ev.HistoryImported(_paired(messages))


def _joined(first: AssistantMessage, second: AssistantMessage) -> AssistantMessage:
    """The Responses API writes one step as several items."""
    return AssistantMessage(
        text=_lines(first.text, second.text),
        tool_calls=first.tool_calls + second.tool_calls,
        reasoning=_lines(first.reasoning, second.reasoning),
    )


def _storable(message: Message) -> Message:
    """A copy as a store will return it, whose attachments can still be read."""
    message = replace(message, text=well_formed(message.text))
    if message.role == "assistant":
        return _read_back(message)
    inline = [url for url in message.images if str(url)[:5].lower() == "data:"]
    files = (*map(_copy, message.files), *split(map(Image, inline))[1])
    bare = replace(
        message,
        images=tuple(url for url in message.images if url not in inline),
        files=tuple(replace(file, data=None) for file in files),
    )
    return replace(_read_back(bare), files=files)


def _read_back[M: Message](message: M) -> M:
    return cast(M, as_read_back(ev.HistoryImported((message,)), "it").messages[0])


def _copy(file: Attachment) -> Attachment:
    """A store changes the attachment that it is given, so it must not get another conversation's."""
    if file.data is None and not file.is_stored:
        raise ValueError(f"the bytes of {file.name or file.hash} did not come with it")
    return copy(file)


# Calls and their results.


def _paired(messages: list[tuple[int, Message]]) -> tuple[Message, ...]:
    """Put one result directly after each call, in call order, under an id that every server accepts."""
    history: list[Message] = []
    used: set[str] = set()
    # For each step: the calls that lack a result, as given, by the place that is kept for it.
    waiting: list[dict[int, ToolCall]] = []
    for index, message in messages:
        if message.role == "tool":
            place = _take_place(waiting, message)
            if place is None:
                raise InputError(
                    f"Message {index} of the history is a tool result, but no call before it "
                    f"is waiting for one with the id {message.call_id!r}."
                )
            unknown = cast(ToolResult, history[place])
            history[place] = replace(message, call_id=unknown.call_id, name=unknown.name)
        elif message.role == "assistant" and message.tool_calls:
            calls = [replace(call, id=_unique_id(call.id, used)) for call in message.tool_calls]
            history.append(replace(message, tool_calls=tuple(calls)))
            waiting.append(dict(enumerate(message.tool_calls, len(history))))
            history += [unknown_outcome(call, NO_RESULT) for call in calls]
        else:
            history.append(message)
    return tuple(history)


def _take_place(waiting: list[dict[int, ToolCall]], result: ToolResult) -> int | None:
    """Find the latest call with the result's id. Where ids don't tell, names do, and then order."""
    for step in reversed(waiting):
        places = [place for place, call in step.items() if call.id == result.call_id] or [
            place for place, call in step.items() if not (call.id and result.call_id)
        ]
        named = [place for place in places if step[place].name == result.name]
        if result.name and not result.call_id:
            places = named
        if places:
            place = (named or places)[0]
            del step[place]
            return place
    return None


def _unique_id(id: str, used: set[str]) -> str:
    if id in used or not re.fullmatch(r"[A-Za-z0-9]{9}", id):
        id = new_call_id()
    used.add(id)
    return id


# Other people's formats.


@dataclass(slots=True)
class _Body:
    """What a message's content holds."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    content: list[Image | File] = field(default_factory=list)


def _plain(value: Any) -> Any:
    """Dictionaries and lists in place of the SDK's objects, at any depth."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _from_item(item: Any) -> Message:
    if not isinstance(item, dict):
        raise TypeError(f"it is a {type(item).__name__}, not a message or a dictionary")
    kind = item.get("type") or "message"
    if kind == "message" or item.get("role"):
        return _from_message(item)
    if kind == "reasoning":
        return AssistantMessage(reasoning=_thought(item))
    if kind in ("function_call", "custom_tool_call"):
        return AssistantMessage(tool_calls=(_call(item, item.get("call_id")),))
    if kind in ("function_call_output", "custom_tool_call_output"):
        return _result(item, item["output"], item.get("call_id"))
    if kind.endswith(("_call", "_output")) or kind.startswith("mcp_"):
        return AssistantMessage(f"[Built-in tool: {clip(_as_text(item), _MAX_NOTE_CHARS)}]")
    raise ValueError(f"an item of type {kind!r} is not supported")


def _from_message(item: Json) -> Message:
    role, name = item["role"], item.get("name")
    for key in _UNREAD_FIELDS:
        if item.get(key) and item[key] != item.get("content"):
            raise ValueError(f"its {key!r} field is not read; put what it holds in 'content'")
    if role in ("tool", "function"):
        return _result(item, item.get("content"), item.get("tool_call_id"))
    if role not in ("user", "assistant", "system", "developer"):
        raise ValueError(f"the role is {role!r}, not system, developer, user, assistant or tool")
    body = _body(item.get("content"))
    if name or role in ("system", "developer"):
        body.texts.insert(0, f"[{role.title()} message{f' from {name}' if name else ''}]")
    if role == "assistant":
        return _assistant(item, body)
    return UserMessage(_lines(*body.texts, *body.thoughts), *split(body.content))


def system_text(message: Message) -> str:
    """An imported system message, without the line that says whose it is."""
    return message.text.partition("\n")[2]


def _assistant(item: Json, body: _Body) -> AssistantMessage:
    texts = [*body.texts, item.get("refusal"), *_citations(item)]
    texts += ["[An image or a file was left out.]"] * len(body.content)
    if item.get("audio"):
        texts += [item["audio"].get("transcript"), "[The audio was left out.]"]
    calls = [
        _call(call.get("custom") or call["function"], call.get("id"))
        for call in item.get("tool_calls") or ()
    ]
    if item.get("function_call"):
        calls.append(_call(item["function_call"], None))
    # A server may send the same reasoning under several names.
    names = "reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks"
    thoughts = dict.fromkeys([*(_thought(item.get(name)) for name in names), *body.thoughts])
    return AssistantMessage(_lines(*texts), tuple(calls), _lines(*thoughts))


def _call(function: Json, id: object) -> ToolCall:
    # A custom tool takes free text, and servers accept only an object as a function's arguments.
    arguments = {"input": function["input"]} if "input" in function else function.get("arguments")
    return ToolCall(well_formed(function["name"]), _as_text(arguments) or "{}", _as_text(id))


def _result(item: Json, output: Any, id: object) -> ToolResult:
    has_parts = isinstance(output, list) and any(
        isinstance(part, dict) and part.get("type") in _TEXT_PARTS + _MEDIA_PARTS for part in output
    )
    body = _body(output if has_parts else _as_text(output))
    text, is_error = _lines(*body.texts, *body.thoughts), bool(item.get("is_error"))
    name = _as_text(item.get("name"))
    return ToolResult(_as_text(id), name, text, is_error, *split(body.content))


def _body(content: Any) -> _Body:
    body = _Body()
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            body.texts.append(_as_text(part))
        elif (kind := part["type"]) in _TEXT_PARTS:
            body.texts += [part["refusal" if kind == "refusal" else "text"], *_citations(part)]
        elif kind in ("thinking", "reasoning"):
            body.thoughts.append(_thought(part))
        elif kind not in _MEDIA_PARTS:
            raise ValueError(f"a content part of type {kind!r} is not supported")
        elif isinstance(media := _media(part), str):
            body.texts.append(media)
        else:
            body.content.append(media)
    return body


def _media(part: Json) -> Image | File | str:
    """An image or a file, or a note if the part has neither. Nothing in a history is taken for a path."""
    if part["type"] == "input_audio":
        return "[The audio was left out.]"
    fields = part.get("file") or part
    name = fields.get("filename") or ""
    if data := fields.get("file_data"):
        return as_content(data if data[:5].lower() == "data:" else f"data:;base64,{data}", name)
    if url := fields.get("image_url"):
        url = url["url"] if isinstance(url, dict) else url
        if not url[:8].lower().startswith(("http://", "https://", "data:")):
            raise ValueError(f"the image {url[:80]!r} is not an http, https or data URL")
        return Image(url)
    place = fields.get("file_url") or fields["file_id"]
    return f"[A file that is kept elsewhere was left out: {f'{name} {place}'.strip()}]"


def _citations(holder: Json) -> list[str]:
    cited = (note.get(note.get("type")) or note for note in holder.get("annotations") or ())
    sources = (each.get("url") or each.get("filename") or _as_text(each) for each in cited)
    return [f"[Source: {source}]" for source in dict.fromkeys(sources)]


def _thought(value: Any) -> str:
    """The text of reasoning, however a server has wrapped it."""
    if isinstance(value, list):
        return _lines(*map(_thought, value))
    if not isinstance(value, dict):
        return _as_text(value)
    keys = "text", "thinking", "reasoning", "summary", "content"
    text = _lines(*(_thought(value.get(key)) for key in keys))
    is_encrypted = value.get("encrypted_content") or value.get("data")
    return text or ("[Encrypted reasoning was left out.]" if is_encrypted else "")


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return well_formed(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _lines(*texts: str | None) -> str:
    return well_formed("\n".join(text for text in texts if text))
