"""The small values that events hold. Like the events' own, their field names are the stored format."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from agent_fsm.core.attachments import Attachment

Numbers = tuple[tuple[int, int], ...]
"""A list of numbers, as the start and the stop of each range in it."""
Shown = tuple[int, int | None] | int
"""Part of a request's messages: a slice of the history, or the number of a text that holds one message."""


class Status(StrEnum):
    """How a message ended or, for PAUSED, that it has not ended yet."""

    ANSWERED = "answered"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PAUSED = "paused"


@dataclass(frozen=True, slots=True)
class Overrides:
    """The agent's settings that one message replaces."""

    instructions: str | None = None
    tools: bool | None = None
    max_steps: int | None = None
    tool_concurrency: int | None = None
    redo: bool | None = None
    """Run an action again although its outcome is unknown."""
    model: str | None = None
    """A model that was given by name. One that was given as an object stays with the `holder`."""
    output_type: str | None = None
    """The name of the message's output type, which itself stays with the `holder`."""
    settings: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class MoveRequest:
    """A request for a workflow move, from the application or from a deadline."""

    trigger: str
    payload: dict[str, Any] | None = None
    visit: int | None = None
    """For a deadline, the visit to a state that set it. It lapses with that visit."""


@dataclass(frozen=True, slots=True)
class Deadline:
    """When a transition falls due."""

    trigger: str
    at: float
    seconds: float | None = None
    """Its `after`, which tells it from others with the same trigger. None if that is a function."""
    parent: str | None = None
    """The parent that it belongs to, if it is not the innermost state's own."""


@dataclass(frozen=True, slots=True)
class Approval:
    """A tool call that waits for a person's decision."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class BranchTask:
    """What one child of a state is asked."""

    branch: int
    """Which of the state's branches it belongs to."""
    text: str
    images: tuple[str, ...] = field(default=(), repr=False)
    files: tuple[Attachment, ...] = field(default=(), repr=False)
    """With `images`, the attachments of the user's message, if that is the task."""


@dataclass(frozen=True, slots=True)
class Omission:
    """A message of the history that a model is shown without its attachments."""

    message: int
    """Its index in the history."""
    chars: int | None = None
    """How much of its text is shown. None is all of it."""


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """How a request differed from the one before. None means no change, and each int is a text's number."""

    texts: tuple[str, ...] | None = None
    """Those that no earlier request had. They are numbered from 0 through the whole journal."""
    instructions: Numbers | None = None
    """A text for each paragraph."""
    tools: Numbers | None = None
    options: int | None = None
    """The model's name, the settings and the output schema."""
    messages: tuple[Shown, ...] | None = None
    kept: int | None = None
    """How many parts of the last request's messages come before those."""


@dataclass(frozen=True, slots=True)
class Assignment:
    """Which agent a conversation belongs to."""

    name: str
    swapped: bool = False
    """The application set `machine.agent`, so the host's agent of that name is not the one that was running."""
