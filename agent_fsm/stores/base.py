"""The Store protocol, and the policy for who may run a stored conversation's turn."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from agent_fsm.core import events as ev
from agent_fsm.core.deliveries import DELIVERY_EVENTS, index_changes
from agent_fsm.core.errors import ConfigurationError, InputError
from agent_fsm.core.labels import check_labels
from agent_fsm.core.messages import is_storable_name
from agent_fsm.core.visit import DEADLINE_EVENTS, replaces_deadline, timer_after


@dataclass(frozen=True, slots=True)
class ConversationInfo:
    """What a store knows of a conversation without reading its journal."""

    id: str
    seq: int = 0
    """The number of its last event."""
    updated: float = 0.0
    state: str = "Ready"
    workflow_state: str | None = None
    deadline: float | None = None
    parent: str | None = None
    agent: str | None = None
    """The name of its agent, which is "" for an unnamed one. None means that it has never been assigned one."""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    """A child has none of its own."""
    owed_by: str | None = None
    """None unless it owes a delivery. Then it is the host that has taken that, or "" if none is known to have."""


INFO_FIELDS = tuple(each.name for each in fields(ConversationInfo))


_INDEXED = {
    *DEADLINE_EVENTS,
    *DELIVERY_EVENTS,
    ev.WorkflowStarted,
    ev.StateRenamed,
    ev.ConversationLinked,
    ev.LabelsChanged,
}


def info_changes(events: Sequence[ev.Event]) -> dict[str, Any]:
    """The fields of a ConversationInfo that an append sets."""
    changes: dict[str, Any] = {"seq": events[-1].seq, "updated": events[-1].time}
    for event in events:
        if event.agent is not None:
            changes["agent"] = event.agent.name
        if type(event) not in _INDEXED:
            continue
        if replaces_deadline(event):
            changes["deadline"] = timer_after(event)
        if type(event) is ev.StateChanged:
            changes["state" if event.chart == "lifecycle" else "workflow_state"] = event.target
        elif isinstance(event, (ev.WorkflowStarted, ev.StateRenamed)):
            changes["workflow_state"] = event.state
        elif isinstance(event, (ev.ConversationLinked, ev.JournalCopied)):
            changes["parent"] = event.parent
        elif isinstance(event, ev.LabelsChanged):
            changes["labels"] = dict(event.labels)
        if type(event) in DELIVERY_EVENTS or type(event) is ev.JournalCopied:
            changes |= index_changes(event, changes.get("owed_by"))
    return changes


@dataclass(frozen=True, slots=True)
class Query:
    """Which conversations to list. A field that is None matches all."""

    states: Sequence[str] | None = None
    workflow_state: str | None = None
    updated_before: float | None = None
    parent: str | None = None
    id: str | None = None
    agent: str | None = None
    labels: Mapping[str, str] | None = field(default=None, hash=False)
    """A conversation must have all of these."""
    newest_first: bool = False
    """In descending order of `(updated, id)`, and not in order of id."""
    owing: bool = False
    """Only those that owe a delivery."""

    def __post_init__(self) -> None:
        if isinstance(self.states, str):
            raise InputError(f"states is a list: write states=[{self.states!r}].")
        if self.labels is not None:
            object.__setattr__(self, "labels", check_labels(self.labels))
            if not self.labels:
                raise InputError("The label filter is empty, so it would match every conversation. Give a label.")

    def matches_labels(self, info: ConversationInfo) -> bool:
        return self.labels is None or self.labels.items() <= info.labels.items()

    def cursor(self, info: ConversationInfo) -> str:
        """The `after` of the page that follows a conversation. It holds whatever becomes of that conversation."""
        return f"{info.updated!r}_{info.id}" if self.newest_first else info.id


def read_cursor(after: str) -> tuple[float, str]:
    """The `(updated, id)` that all of a newest-first page is less than."""
    if not after:
        return math.inf, ""
    time, _, id = after.partition("_")
    try:
        updated = float(time)
    except ValueError:
        updated = math.nan
    if not (math.isfinite(updated) and id and is_storable_name(id)):
        raise InputError("`after` is not a cursor of a newest-first listing. Pass the last page's `next`.")
    return updated, id


@dataclass(slots=True)
class Notice:
    """A conversation's journal now ends at `seq`, which is 0 if it was deleted."""

    id: str
    seq: int
    deadline: float | None = None
    delta: ev.Delta | None = None
    """A delta that another process relayed when the journal ended there."""


type Listener = Callable[[Notice | None], None]
"""Called on the event loop that called `watch`. None means that notices may have been missed."""


class Write(asyncio.Future[Any]):
    """Work that goes on whatever becomes of the task that awaits it. That task meets its cancellation afterwards."""

    def cancel(self, msg: object = None) -> bool:
        return False


class Ownership(Protocol):
    """One host's identity among those that share a store.

    Any event loop may call it. In a forked child it is another host, with a name of its own.
    """

    async def name(self) -> str:
        """What the journal calls this host. From the first call on, other hosts can tell that it is alive.

        If it raises StoreError, it may be called again.
        """

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        """Whether this host may run the conversation's turn now, given the host that last claimed it."""

    async def aclose(self) -> None:
        """Be dead to the other hosts."""


class Store(Protocol):
    """Journals by conversation id. Any event loop may call it. Every method raises StoreError when it fails."""

    @property
    def indexes_labels(self) -> bool:
        """True, to say that `list` heeds `Query.labels` and `Query.newest_first`. Older stores would ignore them."""

    def append(self, id: str, events: Sequence[ev.Event]) -> Awaitable[None]:
        """Store all of the events durably, or none. Raise ConflictError unless they are numbered from the end.

        That includes the bytes of their attachments, which `codec.encode` writes inline and `content.py` keeps apart.
        """

    async def read(self, id: str, after: int = 0, limit: int | None = None) -> Sequence[ev.Event]:
        """The events that follow a sequence number. An unknown conversation has none."""

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        """A page of conversations in the query's order. For the next page, pass `query.cursor(last)` as `after`."""

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        """The conversations with the earliest deadlines, earliest first, leaving out linked ones."""

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        """Erase a conversation for good, provided that it ends at `seq` if that is given. Say whether it did."""

    async def watch(self, listener: Listener) -> Callable[[], None]:
        """Tell a listener of every later append and deletion, by any process, until the result is called.

        Any thread may call the result. A store may leave out the deletion of a conversation that it has never read,
        written or given a notice of.
        """

    def relay(self, id: str, seq: int, delta: ev.Delta) -> None:
        """Pass a delta to the watchers in other processes, if this store can. It never blocks or raises."""

    def ownership(self) -> Ownership:
        """A new identity for a host, held by a lock that dies with its process."""

    async def aclose(self) -> None:
        """Release files and connections. Using the store again reopens them."""


def require_label_index(store: Store) -> None:
    if getattr(store, "indexes_labels", None) is not True:
        raise ConfigurationError(
            f"{type(store).__name__} does not index labels. Have its list() heed Query.labels and "
            "Query.newest_first, and give ConversationInfo.labels. Then set indexes_labels = True on it."
        )
