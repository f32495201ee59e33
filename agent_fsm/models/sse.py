"""Turns a response body into JSON events, however it is split into reads.

`httpx2.EventSource` can't do this job: it drops `error:` lines and an unterminated last event, refuses a plain
JSON body, and wakes its reader for each event, not for each read.
"""

import re
from collections.abc import Callable

from agent_fsm.core.errors import ModelError, TransientModelError
from agent_fsm.models.data import Json, as_objects, parse

MAX_EVENT_BYTES = 16 * 2**20
_TROUBLE = re.compile(rb"error|fail|exception|time.?out|timed out", re.IGNORECASE)
_JSON_MARKS = re.compile(rb'[{}"]')


class Framer:
    """Passes each event to `emit`. An error, however it was framed, arrives as `{"error": ...}`."""

    def __init__(self) -> None:
        self.done = False
        """The stream has said that it is over. What follows is ignored."""
        self.streamed = False
        """The body is an event stream, not one document."""
        self._tail = bytearray()
        self._data = bytearray()  # An event that is spread over several data lines.
        self._stray = bytearray()  # Lines that are no field of an event: a plain JSON body, or a page.
        self._is_error = False
        self._after_cr = False

    def feed(self, data: bytes, emit: Callable[[Json], None]) -> None:
        if self.done or not data:
            return
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()  # Unlike str, bytes split on CR and LF only.
        rest = lines.pop() if lines and data[-1] not in b"\r\n" else b""
        if lines and self._tail:
            self._keep(self._tail, lines[0])
            lines[0] = bytes(self._tail)
            self._tail.clear()
        for line in lines:
            if line.startswith(b"data: {") and not (self._data or self._is_error) and (event := parse(line[6:])):
                self.streamed = True
                emit(event)
            elif line or self._data or self._is_error:
                self._line(line, emit)
            if self.done:
                return
        if rest:
            self._keep(self._tail, rest)

    def close(self, emit: Callable[[Json], None], *, whole: bool) -> None:
        """The body is over. If the answer is already `whole`, a last event that was cut short is no loss."""
        if whole and self._tail and parse(bytes(self._tail).partition(b":")[2]) is None:
            self._tail.clear()
        self.feed(b"\n\n\n", emit)
        if stray := bytes(self._stray).strip():
            events = as_objects(parse(stray))
            if not events and not self.streamed and stray.startswith((b"{", b"[")):
                raise TransientModelError("The answer was cut short, or is not valid JSON.")
            if not events and not self.streamed:
                events = [{"error": stray.decode(errors="replace")}]
            for event in events:
                emit(event)

    def _line(self, line: bytes, emit: Callable[[Json], None]) -> None:
        line = line.removeprefix(b"\xef\xbb\xbf")
        field, _, value = line.partition(b":")
        value = value.strip()
        if not line:
            data = bytes(self._data).strip()
            self._data.clear()
            if data or self._is_error:
                self._dispatch(data, emit)
        elif field in (b"data", b"error"):
            self.streamed = True
            self._is_error |= field == b"error"
            if value == b"[DONE]":
                self._line(b"", emit)
                self.done = True
            elif self._data or (value.startswith((b"{", b"[")) and parse(value) is None):
                self._keep(self._data, value + b"\n")
            else:  # Some servers put no blank line between events.
                self._dispatch(value, emit)
        elif field in (b"", b"event", b"id", b"retry"):
            self.streamed = True
            self._is_error |= field == b"event" and value == b"error"
        elif line.startswith(b"{") and (event := parse(line)):
            emit(event)
        else:
            self._keep(self._stray, line + b"\n")

    def _dispatch(self, data: bytes, emit: Callable[[Json], None]) -> None:
        value = parse(data)
        if self._is_error or (type(value) not in (dict, list) and not data.startswith(b"{") and _TROUBLE.search(data)):
            self._is_error = False
            emit({"error": value or data.decode(errors="replace") or "The stream reported an error."})
        elif value is None and _JSON_MARKS.search(data):
            # Skipping it would leave a hole in the answer.
            raise TransientModelError("An event of the stream was cut short, or is not valid JSON.")
        else:
            for event in as_objects(value):
                emit(event)

    @staticmethod
    def _keep(buffer: bytearray, more: bytes) -> None:
        if len(buffer) + len(more) > MAX_EVENT_BYTES:
            raise ModelError(f"One event of the answer is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB.")
        buffer += more
