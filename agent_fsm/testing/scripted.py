"""A model that says what it is told to."""

import asyncio
import inspect
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from agent_fsm.core.errors import AgentError
from agent_fsm.core.messages import AssistantMessage, ToolCall, Usage
from agent_fsm.core.transcript import history_fault
from agent_fsm.models.base import Completion, Request, Sink

type Line = str | ToolCall | Exception | AssistantMessage | Completion | Sequence[Line] | Callable[[Request], Any]


class ScriptError(AgentError, AssertionError):
    """The model was called in a way that the script did not expect."""


def call(name: str, /, **arguments: object) -> ToolCall:
    """A line of a script that calls a tool, or takes a workflow transition."""
    if not isinstance(name, str):
        raise ScriptError(f"call() takes a tool's name as text, not {name!r}.")
    return ToolCall(name, to_json(arguments).decode())


class ScriptedModel:
    """Gives one line of its script to each call, and fails the turn on a call too many or an invalid history.

    A line is text, which is streamed word by word; a `call(...)`; an exception to raise; a sync or async
    function from the Request to a line; or a list of these, which make one reply. A word counts as a token.
    With `repeat=True`, the last line answers every later call.
    """

    def __init__(self, script: Sequence[Line], *, repeat: bool = False, name: str = "scripted") -> None:
        if isinstance(script, str):
            raise ScriptError(f"A script is a list of replies: write ScriptedModel([{script!r}]).")
        self.name = name
        self.requests: list[Request] = []
        """What it has been asked, oldest first."""
        self._lines, self._repeat = deque(script), repeat

    def assert_finished(self) -> None:
        if left := len(self._lines) - self._repeat:
            raise ScriptError(f"{left} of the script's lines were never used, starting with {self._lines[0]!r}.")

    async def complete(self, request: Request, sink: Sink) -> Completion:
        request = replace(request, messages=tuple(request.messages))
        self.requests.append(request)
        if fault := history_fault(request.messages):
            raise ScriptError(f"The model was sent an invalid history: {fault}.")
        if not self._lines:
            raise ScriptError(f"The script has no line for call {len(self.requests)}, after {request.messages[-1]!r}.")
        line = self._lines[0] if self._repeat and len(self._lines) == 1 else self._lines.popleft()
        words: list[str] = []
        calls: list[ToolCall] = []
        parts: deque[Any] = deque([line])
        while parts:
            match part := parts.popleft():
                case str():
                    await _stream(part, sink.text, words)
                case ToolCall():
                    calls.append(part)
                case BaseException():
                    raise part
                case AssistantMessage():
                    await _stream(part.reasoning, sink.reasoning, [])
                    await _stream(part.text, sink.text, words)
                    return Completion(part)
                case Completion():
                    await _stream(part.message.text, sink.text, words)
                    return part
                case list() | tuple():
                    parts.extendleft(reversed(part))
                case _ if callable(part):
                    made = part(request)
                    parts.appendleft((await made if inspect.isawaitable(made) else made) or "")
                case _:
                    raise ScriptError(f"{part!r} can't be a line of a script.")
        heard = sum(len(message.text.split()) for message in request.messages)
        return Completion(AssistantMessage("".join(words), tuple(calls)), Usage(heard, len(words) + len(calls)))


async def _stream(text: str, emit: Callable[[str], None], words: list[str]) -> None:
    for word in re.findall(r"\s*\S+|\s+", text):
        emit(word)
        words.append(word)
        await asyncio.sleep(0)
