"""A recording as a list of what to feed the agent and what to expect of it, with a place in that list."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError
from agent_fsm.core.patches import Patch
from agent_fsm.replay.marks import Kind, Mark, Marker

_INPUTS = (
    ev.MessageAccepted,
    ev.CancelRequested,
    ev.ApprovalDecided,
    ev.ApprovalsWithdrawn,
    ev.Rewound,
    ev.LabelsChanged,
    ev.HistoryImported,
    ev.ConversationLinked,
    ev.JournalCopied,
    ev.ClaimsReleased,
    ev.ChildProgressed,
    ev.UsageAdded,
)
_STOPS = (ev.TurnResumed, ev.ClaimsReleased, ev.JournalCopied)
"""After one of these, whatever the turn was waiting for never came."""


@dataclass(slots=True, eq=False)
class Entry:
    """An input or a mark. A deadline is both: it is fed as the passing of time, and must then pass."""

    event: ev.Event
    is_input: bool
    mark: Mark | None = None
    patch: Patch = ()
    """What the tool or the action wrote, if this is its result."""
    follows_retry: bool = False
    """A model call was retried since the last mark, so the turn had one more look at its queue."""
    is_done: bool = field(default=False, init=False)


class Script:
    def __init__(self, events: Sequence[ev.Event], renamed: Mapping[str, str], source: str) -> None:
        self.entries = list(_entries(events, renamed, source))
        self.has_workflow = any(type(event) is ev.WorkflowStarted for event in events)
        self.with_own_options = {
            event.message_id
            for event in events
            if type(event) is ev.MessageAccepted and event.holder
        }
        """The messages that came with hooks, a model or an output type that is not stored."""
        self.plain_until = next((event.seq for event in events if _changes_view(event)), math.inf)
        """Up to here, what was in a model's view depended on the agent alone."""
        self._first = 0

    def pending(self) -> Iterator[Entry]:
        entries = self.entries
        while self._first < len(entries) and entries[self._first].is_done:
            self._first += 1
        return (entries[i] for i in range(self._first, len(entries)) if not entries[i].is_done)

    @property
    def head(self) -> Entry | None:
        return next(self.pending(), None)

    def expected(self) -> Iterator[Entry]:
        """What the agent is to do next: any marks of calls and branches, and the one after them."""
        for entry in self.pending():
            if entry.mark and not entry.is_input:
                yield entry
                if entry.mark.strand is None:
                    return

    def counterpart(self, mark: Mark) -> Entry | None:
        """What a replay's mark must repeat. It is None if the recording has stopped."""
        for entry in self.pending():
            recorded = entry.mark
            if recorded is None or (entry.is_input and mark.kind is not Kind.DEADLINE):
                continue
            if None in (mark.strand, recorded.strand) or mark.strand == recorded.strand:
                return entry
        return None

    def result(self, strand: str | int | None) -> Entry | None:
        """The next mark of a call or a branch or else of the turn, unless its process died first."""
        for entry in self.pending():
            if isinstance(entry.event, _STOPS):
                return None
            if entry.mark and not entry.is_input and entry.mark.strand in (strand, None):
                return entry if entry.mark.strand == strand else None
        return None

    def approvals(self, first: Entry) -> list[ev.ApprovalRequested]:
        """What a child asked for at one time."""
        asked: list[ev.ApprovalRequested] = []
        for entry in self.expected():
            event = entry.event
            if isinstance(event, ev.ApprovalRequested) and event.seq == first.event.seq + len(
                asked
            ):
                is_same_child = not asked or event.call_id == asked[0].call_id
                asked += [event] * is_same_child
        return asked

    def ending(self, after: Entry | None = None) -> AgentError | None:
        """The error with which the turn ends, if it does nothing more of its own."""
        for entry in self.pending():
            event, mark = entry.event, entry.mark
            if isinstance(event, _STOPS):
                break
            if mark and mark.strand is None and not (entry.is_input or entry is after):
                return (
                    event.error.to_error() if type(event) is ev.TurnEnded and event.error else None
                )
        return None

    def goes_on_after(self, entry: Entry) -> bool:
        return any(each.mark and each is not entry for each in self.pending())

    def is_cancelled_before(self, later: Entry) -> bool:
        for entry in self.pending():
            if entry is later or isinstance(entry.event, ev.CancelRequested):
                return entry is not later
        return False

    def next_among(self, awaited: Collection[Entry | None]) -> list[Entry]:
        """What comes next when the turn is waiting: an input, or some of the results that it waits for."""
        if early := self._early_pause(awaited) or self._branches_in_time(awaited):
            return early
        for entry in self.pending():
            if entry.is_input or entry in awaited:
                return [entry]
            if entry.mark and entry.mark.strand is None:
                break
        return []

    def _early_pause(self, awaited: Collection[Entry | None]) -> list[Entry]:
        """An agent's pause keeps further calls from starting, but is recorded after the others end."""
        for entry in self.expected():
            if type(entry.event) is ev.ToolStarted:
                break
            is_calls = entry.mark and isinstance(entry.mark.strand, str)
            if is_calls and type(entry.event) is ev.ApprovalRequested and entry in awaited:
                return [entry]
        return []

    def _branches_in_time(self, awaited: Collection[Entry | None]) -> list[Entry]:
        """Branches that had reported before any input that is recorded first, as what follows shows."""
        results: list[Entry] = []
        for entry in self.expected():
            event = entry.event
            if entry in awaited and type(event) is ev.BranchFinished:
                results.append(entry)
            elif entry in awaited and type(event) is ev.ApprovalRequested:
                return [*results, entry]
            else:
                return results if _acts_on_branches(event, results) else []
        return []

    def awaited_input(self) -> Entry | None:
        """An input that the agent's next mark answers, so that it had come before the agent decided."""
        inputs: list[Entry] = []
        for entry in self.pending():
            if entry.is_input:
                inputs.append(entry)
                continue
            for each in inputs:
                event, is_its_own = each.event, each.event.message_id == entry.event.message_id
                if isinstance(event, ev.MessageAccepted) and entry.mark:
                    if is_its_own or (event.move and entry.mark.kind is Kind.MOVE):
                        return each
                elif type(event) is ev.CancelRequested and type(entry.event) is ev.TurnEnded:
                    return each
            break
        return None


def _acts_on_branches(event: ev.Event, results: Sequence[Entry]) -> bool:
    """Whether an event follows from branches' results: a join, a start, or the failure that one caused."""
    if type(event) is ev.TurnEnded and event.status is ev.Status.FAILED:
        return any(getattr(each.event, "error", None) for each in results)
    return isinstance(event, ev.ActionFinished | ev.BranchStarted)


def _changes_view(event: ev.Event) -> bool:
    return isinstance(
        event, ev.ContextTrimmed | ev.HistorySummarised | ev.CancelRequested | ev.TurnResumed
    ) or (type(event) is ev.TurnEnded and event.error is not None)


def _entries(
    events: Sequence[ev.Event], renamed: Mapping[str, str], source: str
) -> Iterator[Entry]:
    names = _present_names(events, renamed)
    conversation, marker = Conversation(), Marker(lambda name: names.get(name, name))
    patch: Patch = ()
    was_retried = False
    for event in events:
        turn = conversation.turn
        is_crash = type(event) is ev.TurnResumed and bool(turn and turn.lease)
        conversation.apply_stored([event], source)
        mark = marker.mark(event)
        is_withdrawal = type(event) is ev.TurnEnded and event.status is ev.Status.CANCELLED
        usage = getattr(event, "usage", None)
        if isinstance(event, _INPUTS) or is_crash or (is_withdrawal and not mark):
            yield Entry(event, True, mark)
        elif type(event) is ev.HistorySummarised:
            yield Entry(replace(event, request=None), True)
        elif usage and usage.total_tokens and not (mark and mark.key != "cut off"):
            # A failed attempt or a cancelled child is not replayed, but it counts toward the limits.
            spent = ev.UsageAdded(
                usage, seq=event.seq, time=event.time, message_id=event.message_id
            )
            yield Entry(spent, True)
        if mark and mark.kind is not Kind.DEADLINE:
            # What a hook was given is not kept, so it is not known what it should make of its own edit.
            known = replace(mark, words=None) if getattr(event, "edited", None) else mark
            yield Entry(event, False, known, patch, was_retried)
            was_retried = False
        was_retried |= type(event) is ev.ModelFailed and mark is None
        patch = event.patch if type(event) is ev.DataChanged else ()


def _present_names(events: Sequence[ev.Event], renamed: Mapping[str, str]) -> dict[str, str]:
    """Former names of states, by the workflow's list and by the journal's own renamings."""
    names, state = dict(renamed), ""
    for event in events:
        if type(event) is ev.StateRenamed and event.state != state:
            new = renamed.get(event.state, event.state)
            names = {old: new if name == state else name for old, name in names.items()}
            names[state] = new
        if isinstance(event, ev.WorkflowStarted | ev.StateRenamed):
            state = event.state
        elif type(event) is ev.StateChanged and event.chart == "workflow":
            state = event.target
    return names
