"""Comparing what the agent does with the script, and keeping the findings."""

import asyncio
from dataclasses import replace
from enum import Enum, auto

from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError
from agent_fsm.models.changes import Change
from agent_fsm.replay.marks import Kind, Mark, Marker, input_line, shown
from agent_fsm.replay.recording import Recording
from agent_fsm.replay.report import Cause, Divergence, cause_of
from agent_fsm.replay.script import Entry, Script
from agent_fsm.turn.tools import INVALID, NO_TOOL

_MOST_UNRECORDED = 10_000
"""A loop whose actions are skipped may never meet its guard."""
_ERROR_CHARS = 60
"""Other frameworks mark a failed call only by saying so at the start of its result."""


class Phase(Enum):
    FOLLOWING = auto()
    """The agent has done as recorded so far."""
    FREE = auto()
    """A real model has left the recording, and may finish its turn."""
    OVER = auto()


class Judge:
    def __init__(self, recording: Recording, script: Script, live_from: int | None) -> None:
        self.phase = Phase.FOLLOWING
        self.divergence: Divergence | None = None
        self.prompt_changes: dict[Change, None] = {}
        self.notes: dict[str, None] = {}
        self.branch_keys: dict[int, str] = {}
        """What the children of the latest branches were recorded under."""
        self.deadline_ids: dict[str | None, str | None] = {}
        """The id of each deadline's request in the replay, by its recorded id."""
        self.wake = asyncio.Event()
        """Set whenever the player may have something to do."""
        self._recording, self._script, self._live_from = recording, script, live_from
        self._marker = Marker()
        self._matched_at = 0
        self.timeline: list[str] = []

    @property
    def is_live(self) -> bool:
        """Whether the place has been reached from which a real model answers."""
        if self._live_from is None:
            return False
        upcoming = next(self._script.expected(), None)
        return self.phase is Phase.FREE or upcoming is None or upcoming.event.seq >= self._live_from

    def fed(self, entry: Entry) -> None:
        entry.is_done = True
        if line := input_line(entry.event):
            self.timeline.append(f"{entry.event.seq:5} {line}")

    def see(self, event: ev.Event, error: AgentError | None) -> None:
        """Check one event of the replay. `error` is what is ending its turn, if anything is."""
        mark = self._marker.mark(event)
        if mark is None or self.phase is Phase.OVER:
            return
        if self.phase is Phase.FREE:
            self.timeline.append(f"      {mark.line}")
            if mark.kind in (Kind.OUTCOME, Kind.APPROVAL):
                self.stop()
            return
        entry = self._script.counterpart(mark)
        recorded = entry.mark if entry else None
        if entry and recorded and self._repeats(mark, recorded):
            entry.is_done, self._matched_at = True, event.seq
            self._note_pair(recorded.event, event)
            if mark.kind is not Kind.TURN:
                self.timeline.append(f"{entry.event.seq:5} {mark.line}")
        elif self._is_beyond_recording(mark):
            self.timeline.append(f"      {mark.line}")
            if event.seq > self._matched_at + _MOST_UNRECORDED:
                self.differ(entry, "the workflow goes round without end", "another state")
        elif not (mark.is_aftermath or (entry and self._has_recorded_result(mark, entry))):
            if error and error.__cause__:  # A turn's own error leaves out what its code said.
                mark = replace(mark, line=f"{mark.line}, from {shown(repr(error.__cause__))}")
            self.differ(entry, mark)

    def _repeats(self, mark: Mark, recorded: Mark) -> bool:
        if mark.kind is Kind.REPLY and self.is_live:  # A model never says the same words twice.
            return mark.key == recorded.key
        return mark.repeats(recorded)

    def _is_beyond_recording(self, mark: Mark) -> bool:
        """Whether it is of a kind that the recording could not have had."""
        if mark.kind is Kind.APPROVAL:
            return self._recording.transcript is not None
        return mark.is_workflows and not self._script.has_workflow

    def _has_recorded_result(self, mark: Mark, call: Entry) -> bool:
        """Messages don't say whether a call ran. It did not if it is refused in the same words, or was invalid."""
        if not (self._recording.transcript and isinstance(mark.event, ev.ToolFinished)):
            return False
        results = (each for each in self._script.expected() if each is not call)
        result = next(
            (each for each in results if each.mark and each.mark.strand == mark.strand), None
        )
        if not (result and isinstance(result.event, ev.ToolFinished)):
            return False
        old, new = result.event.result, mark.event.result
        had_failed = old.is_error or "error" in old.text[:_ERROR_CHARS].lower()
        if old.text == new.text or (had_failed and new.text.startswith((NO_TOOL, INVALID))):
            call.is_done = result.is_done = True
            self.timeline.append(f"{result.event.seq:5} {mark.line}")
        return result.is_done

    def _note_pair(self, recorded: ev.Event, event: ev.Event) -> None:
        """Keep what may differ between two events without the behaviour differing."""
        pairs: list[tuple[str, str, str]] = []
        if type(recorded) is ev.BranchStarted:
            self.branch_keys[recorded.index] = recorded.key
        elif type(recorded) is ev.MessageAccepted:
            self.deadline_ids[recorded.message_id] = event.message_id
        elif type(recorded) is type(event) is ev.ModelPrompted and not recorded.correction:
            pairs = [("state's prompt", recorded.text, getattr(event, "text", ""))]
        elif isinstance(recorded, ev.BranchesStarted) and isinstance(event, ev.BranchesStarted):
            tasks = zip(recorded.tasks, event.tasks, strict=True)
            pairs = [("branch's task", old.text, new.text) for old, new in tasks]
        self.prompt_changes |= {Change.of(*each): None for each in pairs if each[1] != each[2]}

    def differ(self, entry: Entry | None, replayed: Mark | str, cause: str | None = None) -> None:
        """The agent has left the script at an entry or, for None, has come to the end of it."""
        may_go_on = (
            self.is_live and isinstance(replayed, Mark) and replayed.kind is not Kind.OUTCOME
        )
        if entry and self._may_lack_options(entry, replayed):
            self.note(
                "It was replayed only up to a message whose own hooks or output type are not stored."
            )
        elif entry and self.divergence is None:
            self.divergence = self._divergence(entry, replayed, cause)
        if self.is_live and isinstance(replayed, Mark):
            self.timeline.append(f"      {replayed.line}")
        if may_go_on:
            self.phase = Phase.FREE
        else:
            self.stop()

    def _may_lack_options(self, entry: Entry, replayed: Mark | str) -> bool:
        """Whether a message's own hooks or output type, which are not stored, could explain a difference."""
        recorded = entry.mark
        if recorded is None or entry.event.message_id not in self._script.with_own_options:
            return False
        kinds = recorded.kind, replayed.kind if isinstance(replayed, Mark) else None
        was_stopped = (
            recorded.kind is Kind.REFUSAL
            or recorded.is_aftermath
            or getattr(entry.event, "error", None)
        )
        return bool(was_stopped) or Kind.CORRECTION in kinds or kinds == (Kind.CALL, Kind.CALL)

    def _divergence(self, entry: Entry, replayed: Mark | str, cause: str | None) -> Divergence:
        mark, recorded = replayed if isinstance(replayed, Mark) else None, entry.mark
        found = cause_of(recorded, mark) if recorded and not cause else Cause(cause or "")
        was = recorded.in_full if recorded else input_line(entry.event) or ""
        now = replayed.in_full if isinstance(replayed, Mark) else replayed
        place = self._recording.id, entry.event.seq
        return Divergence(
            found.words, found.name, found.title, *place, was, now, tuple(self.timeline)
        )

    def note(self, text: str) -> None:
        self.notes[text] = None

    def adopt(self, child: Judge) -> None:
        """Take on what the replay of a child found."""
        self.prompt_changes |= child.prompt_changes
        self.notes |= child.notes
        if child.divergence:
            self.divergence = child.divergence
            self.stop()

    def stop(self) -> None:
        self.phase = Phase.OVER
        self.wake.set()
