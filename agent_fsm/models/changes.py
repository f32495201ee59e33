"""How one request differs from another, for a person to read."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import unified_diff

from agent_fsm.core.messages import Message
from agent_fsm.models.base import Request, Schema, given_settings

_LINE_CHARS = 160


@dataclass(frozen=True, slots=True)
class Change:
    """One part of a request that is not as it was."""

    what: str
    """Such as "instructions", "tool refund", "settings" or "messages"."""
    diff: str
    """Lines that begin with "-" if they went, "+" if they came, and otherwise a space."""

    @classmethod
    def of(cls, what: str, old: str, new: str) -> Change:
        _, _, _, *lines = unified_diff(old.split("\n") if old else [], new.split("\n") if new else [], n=1)
        return cls(what, "\n".join(" …" if line.startswith("@@") else line for line in lines))

    def __str__(self) -> str:
        return f"{self.what}:\n{self.diff}"


def changes(old: Request, new: Request) -> Iterator[Change]:
    yield from prompt_changes(old, new)
    if diff := "\n".join(_message_lines(old.messages, new.messages)):
        yield Change("messages", diff)


def prompt_changes(old: Request, new: Request) -> Iterator[Change]:
    """The changes in all but the messages."""
    if old.instructions != new.instructions:
        yield Change.of("instructions", old.instructions, new.instructions)
    had, has = ({tool.name: tool for tool in request.tools} for request in (old, new))
    if had.keys() != has.keys():
        went, came = [f"-{name}" for name in had if name not in has], [f"+{name}" for name in has if name not in had]
        yield Change("tools", "\n".join(went + came))
    for name in had:
        if name in has:
            yield from _schema_change(f"tool {name}", had[name], has[name])
    yield from _schema_change("output", old.output, new.output)
    if old.settings != new.settings and (before := settings_text(old)) != (after := settings_text(new)):
        yield Change.of("settings", before, after)


def _schema_change(what: str, *schemas: Schema | None) -> Iterator[Change]:
    old, new = (schema.as_json if schema else "" for schema in schemas)
    if old != new:
        yield Change.of(what, *(text and _spread(json.loads(text)) for text in (old, new)))


def settings_text(request: Request) -> str:
    return "\n".join(f"{name}: {_spread(value)}" for name, value in given_settings(request.settings).items())


def _spread(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)


def _message_lines(old: Sequence[Message], new: Sequence[Message]) -> Iterator[str]:
    """Messages keep their order, so it is enough to count them. A diff would take quadratic time."""
    for sign, these, those in (("-", old, new), ("+", new, old)):
        unmatched = Counter(map(_identity, those))
        for message in these:
            unmatched[identity := _identity(message)] -= 1
            if unmatched[identity] < 0:
                yield sign + _one_line(message)


def _identity(message: Message) -> object:
    if message.role == "assistant":
        return message.text, tuple((call.id, call.name, call.arguments) for call in message.tool_calls)
    return getattr(message, "call_id", None), message.text, message.images, message.files


def _one_line(message: Message) -> str:
    calls = [f"[calls {call.name}]" for call in message.tool_calls] if message.role == "assistant" else []
    text = " ".join([*message.text[:_LINE_CHARS].split(), *"…" * (len(message.text) > _LINE_CHARS), *calls])
    return f"{f'result of {message.name}' if message.role == 'tool' else message.role}: {text}"
