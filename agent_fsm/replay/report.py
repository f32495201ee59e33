"""What a replay found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import NamedTuple

from agent_fsm.core import events as ev
from agent_fsm.core.messages import Message
from agent_fsm.coverage import Coverage
from agent_fsm.models.changes import Change
from agent_fsm.replay.marks import Kind, Mark, shown

_CONTEXT_LINES = 12


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first place where an agent does not do what was recorded. As a string it is a timeline."""

    cause: str
    """Such as "a call is now refused", "another state" or "another outcome"."""
    name: str
    """The tool, the state or the error that it concerns, if one."""
    title: str
    """Both of those, as a summary groups them."""
    conversation: str
    """The id of the conversation, which may be a child of the one that was replayed."""
    seq: int
    """The number of the recorded event that was not repeated."""
    recorded: str
    replayed: str
    timeline: Sequence[str] = field(repr=False)
    """All that led up to it, a line each."""

    def __str__(self) -> str:
        lead = ["      …"] * (len(self.timeline) > _CONTEXT_LINES) + [
            *self.timeline[-_CONTEXT_LINES:]
        ]
        title = f"At event {self.seq} of {self.conversation!r}, {self.title}"
        return "\n".join([title, *lead, f"  was {self.recorded}", f"  now {self.replayed}"])


@dataclass(frozen=True, slots=True)
class Replay:
    """What `replay` found. As a string it is a report."""

    divergence: Divergence | None
    prompt_changes: tuple[Change, ...]
    """Each distinct change to what the model is told. The recorded replies can't show its effect."""
    notes: tuple[str, ...]
    """What could not be checked."""
    timeline: Sequence[str] = field(repr=False)
    """What happened in the replay, a line each, under the numbers of the recorded events."""
    history: tuple[Message, ...] = field(repr=False)
    events: Sequence[ev.Event] = field(repr=False)
    """The journal that the replay made, which no store has."""
    coverage: Coverage | None = field(repr=False)
    """What it took of the agent's workflow, if there is one."""

    def __str__(self) -> str:
        parts = [str(self.divergence or "Nothing differs."), *self.notes]
        for change in self.prompt_changes:
            lines = "\n".join(shown(line, None) for line in change.diff.split("\n"))
            parts.append(
                f"The prompt has changed, in its {shown(change.what)}:\n{indent(lines, '  ')}"
            )
        return "\n\n".join(parts)


class Cause(NamedTuple):
    words: str
    name: str = ""
    is_gone: bool = False
    """The name is of what was recorded, and no longer happens."""

    @property
    def title(self) -> str:
        return (
            f"{self.words}: {'not ' * self.is_gone}{shown(self.name)}" if self.name else self.words
        )


def cause_of(recorded: Mark, replayed: Mark | None) -> Cause:
    """A few words on how two marks differ."""
    was, now = recorded.kind, replayed.kind if replayed else None
    if replayed and type(ended := replayed.event) is ev.TurnEnded and ended.error:
        return Cause("another outcome", ended.error.kind)
    for kinds, words in _CAUSES:
        if replayed and kinds in ((was, now), (None, now)):
            return Cause(words, replayed.name)
        if kinds == (was, None):
            return Cause(words, recorded.name, is_gone=words.startswith(("another", "other")))
    return Cause("another outcome", recorded.name if was is Kind.OUTCOME else "", is_gone=True)


_CAUSES: list[tuple[tuple[Kind | None, Kind | None], str]] = [
    ((None, Kind.DEADLINE), "a deadline now passes"),
    ((Kind.DEADLINE, None), "a deadline no longer passes"),
    ((None, Kind.CORRECTION), "an answer is now invalid"),
    ((Kind.CORRECTION, None), "an answer is now valid"),
    ((None, Kind.REFUSAL), "a call is now refused"),
    ((Kind.REFUSAL, None), "a call is no longer refused"),
    ((None, Kind.APPROVAL), "a call now needs approval"),
    ((Kind.APPROVAL, Kind.CALL), "a call no longer needs approval"),
    ((Kind.CALL, Kind.CALL), "a call has other arguments"),
    ((Kind.RESULT, Kind.RESULT), "another result"),
    ((Kind.REPLY, Kind.REPLY), "another reply"),
    ((None, Kind.MOVE), "another state"),
    ((Kind.MOVE, None), "another state"),
    ((None, Kind.ACTION), "another action"),
    ((Kind.ACTION, None), "another action"),
    ((None, Kind.BRANCH), "other branches"),
    ((Kind.BRANCH, None), "other branches"),
]
