"""Writing to a terminal. What a model, a user or a file said is only ever shown, never obeyed."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, TextIO

lazy from rich.console import Console
lazy from rich.text import Text

from agent_fsm.core.errors import AgentError

type Part = str | tuple[str, str]
"""Text, or text and its rich style."""

# Control characters but tab and newline, those that reorder or break a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text with its control characters spelt out as escapes. A carriage return is dropped, as CRLF is common."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def one_line(text: str, limit: int | None = None) -> str:
    """The same, for text that must stay on its line, cut short at `limit` characters."""
    shown = printable(text[:limit]).replace("\n", "\\n").replace("\t", "\\t")
    return shown if limit is None or len(text) <= limit else f"{shown}… ({len(text):,} characters)"


class Screen:
    """Standard output or standard error. It reads no markup, and makes all that it is given printable."""

    def __init__(self, file: TextIO) -> None:
        self.is_terminal = file.isatty()
        self._file, self._console = file, Console(file=file, soft_wrap=True)
        self._console.on_broken_pipe = _raise_broken_pipe  # type: ignore[method-assign]

    def write(self, text: str, style: str = "") -> None:
        """Add to the current line."""
        if style:
            self._console.print(_styled((text, style)), end="")
        else:  # rich would turn tabs into spaces.
            self._file.write(printable(text))
            self._file.flush()

    def say(self, *parts: Part, lead: Part = "") -> None:
        """Write a line. After a `lead`, further lines are indented to match, and on a terminal long ones wrap."""
        text, first = _styled(*parts), _styled(lead)
        if not first:
            self._console.print(text)
            return
        room = max(20, self._console.width - first.cell_len)
        lines = text.wrap(self._console, room) if self.is_terminal else text.split(allow_blank=True)
        for line in lines:
            line.rstrip()
        self._console.print(first + _styled("\n" + " " * first.cell_len).join(lines))

    def error(self, message: object) -> None:
        self.say(("error: ", "bold red"), str(message))


def _styled(*parts: Part) -> Text:
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts))


def _raise_broken_pipe() -> NoReturn:
    raise BrokenPipeError  # rich would exit on the spot, from inside whichever task was writing.


@contextmanager
def plain_errors() -> Iterator[None]:
    """End a program with one line for an error that is not a bug, and quietly for Ctrl-C or a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (AgentError, OSError) as error:
        if not isinstance(error, BrokenPipeError):
            Screen(sys.stderr).error(error)
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
