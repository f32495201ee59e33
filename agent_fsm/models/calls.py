"""Joins Chat Completions tool-call fragments into calls, although no index, id or name can be trusted alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from agent_fsm.core.messages import ToolCall
from agent_fsm.models.base import Schema
from agent_fsm.models.data import Json, as_object, as_text, parse, serialise
from agent_fsm.models.reader import arguments_text, check_call_count, tool_call

_PLACEHOLDERS = re.compile(r"(?:\s*\{\s*\})+\s*(?=\{)")
_STRUCTURE = re.compile(r'\\.?|[{}"]', re.DOTALL)
_MAX_NAME = 1024


@dataclass(eq=False)
class _Call:
    index: str | None
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    started: bool = False
    """Its arguments are more than blanks and placeholders."""
    echo: Json = field(default_factory=dict)
    follows: _Call | None = None
    """The call of which this may turn out to be a mere repeat."""
    _scan: tuple[int, int, bool, str] = (0, 0, False, "")

    def closed(self) -> bool:
        """Whether the arguments so far close their braces. Each piece is scanned once."""
        seen, depth, quoted, escape = self._scan
        marks = _STRUCTURE.findall(escape + "".join(self.pieces[seen:]))
        for mark in marks:
            if mark == '"':
                quoted = not quoted
            elif not quoted:
                depth += (mark == "{") - (mark == "}")
        self._scan = (len(self.pieces), depth, quoted, "\\" if marks[-1:] == ["\\"] else "")
        return self.started and depth <= 0 and not quoted

    def arguments(self) -> str:
        text = "".join(self.pieces)
        placeholders = _PLACEHOLDERS.match(text)
        return text[placeholders.end() :] if placeholders else text

    def is_repeat(self) -> bool:
        if not self.follows:
            return False
        if not self.started:
            return True
        ours, theirs = (parse(call.arguments().encode(errors="replace")) for call in (self, self.follows))
        return bool(self.follows.id) and ours is not None and ours == theirs


class Calls:
    def __init__(self, tools: Sequence[Schema]) -> None:
        self._tools = tools
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._by_id: dict[str, _Call] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._calls)

    def add(self, fragments: list[Json], *, whole: bool) -> int:
        """Take one chunk's fragments, or its `whole` calls, and return their size."""
        size = 0
        previous = None
        for fragment in fragments:
            function = as_object(fragment.get("function"))
            index, given_id = fragment.get("index"), fragment.get("id")
            index = str(index) if isinstance(index, int | str) else None
            call_id = str(given_id) if type(given_id) is int else as_text(given_id).strip()
            name, arguments = as_text(function.get("name")), arguments_text(function.get("arguments"))
            call = None if whole else self._continued(index, call_id, name, arguments)
            if call is None or (name and call.name and self._opens(call, call_id, name, arguments, call is previous)):
                repeats = call and call.name == name and call.started and call_id in ("", call.id)
                call = _Call(index, follows=call if repeats else None)
                self._calls.append(call)
                check_call_count(len(self._calls))
            self._by_index[index] = self._by_index[None] = previous = call
            if call_id:
                call.id = call.id or call_id
                self._by_id[call_id] = call
            if name and not call.name.endswith(name):
                call.name = (name if name.startswith(call.name) else call.name + name)[:_MAX_NAME]
            blank = arguments.strip() in ("", "{}")
            if arguments and not (blank and call.closed()):
                call.pieces.append(arguments)
                call.started |= not blank
            if extra := fragment.get("extra_content"):
                call.echo["extra_content"] = extra
                size += len(serialise(extra))
            size += len(call_id) + len(name) + len(arguments) + len(index or "")
        return size

    def extend(self, fragments: object) -> int:
        """Take the commonest chunk, which is only more of a call's arguments, and return its size. Others give 0."""
        if type(fragments) is list and len(fragments) == 1 and len(fragment := as_object(fragments[0])) == 2:
            function, index = as_object(fragment.get("function")), fragment.get("index")
            call, text = self._by_index.get(str(index)), as_text(function.get("arguments"))
            if call and type(index) is int and len(function) == 1 and text.strip() not in ("", "{}"):
                self._by_index[None], call.started = call, True
                call.pieces.append(text)
                return len(text)
        return 0

    def _continued(self, index: str | None, call_id: str, name: str, arguments: str) -> _Call | None:
        """The call that a fragment belongs to, unless it opens another."""
        call, known = self._by_index.get(index), self._by_id.get(call_id)
        if call:
            # Calls that share an index, or have none, are told apart by the ids that opened them.
            return known if known and known.id == call_id != call.id and index in (None, known.index) else call
        if name or not self._calls:
            return None
        # A new index with no name: the server numbers fragments, or numbers only some of them.
        last = self._calls[-1]
        return known or (last if arguments and not call_id and not last.closed() else None)

    def _opens(self, call: _Call, call_id: str, name: str, arguments: str, same_chunk: bool) -> bool:
        """Whether a fragment with a name starts another call, or repeats or completes this one's name."""
        start = arguments.lstrip()[:1]
        new_id = bool(call_id) and self._by_id.get(call_id) is not call
        if name == call.name and start not in ("", "{"):
            return new_id and call.closed()  # No call's arguments begin like that.
        if call.started:
            return call.closed() or not call.name.endswith(name) or (new_id and start == "{")
        if new_id:
            return bool(call.id) or name != call.name
        if name == call.name:
            return not call.id and (same_chunk or (bool(call.pieces) and arguments.strip() == "{}"))
        offered = {tool.name for tool in self._tools}
        return call.name + name not in offered and (call.name in offered or bool(call.pieces))

    def finish(self) -> list[ToolCall]:
        calls = []
        for call in reversed(self._calls):
            if call.follows and call.is_repeat():
                call.follows.echo.update(call.echo)
            elif call.name or call.started:
                calls.append(tool_call(call.name, call.arguments(), call.id, call.echo))
        return calls[::-1]
