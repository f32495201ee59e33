"""Stored conversations as data: list, export, import, fork, delete and prune. None of this needs an agent."""

import io
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, NamedTuple

from agent_fsm.clock import SYSTEM_CLOCK, Clock
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import (
    ConfigurationError,
    ConflictError,
    InputError,
    StoreError,
    TurnCancelledError,
    UnknownConversationError,
)
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import is_storable_name
from agent_fsm.models.records import ModelCall, model_calls
from agent_fsm.runtime import export_format
from agent_fsm.runtime.inputs import MAX_ID_CHARS, check_id
from agent_fsm.stores.base import ConversationInfo, Query, Store, require_label_index

_PAGE = 1000
_MAX_LINKED_ID = 2 * MAX_ID_CHARS
_UNNAMED_CHILD = "unnamed child"
_NOT_RESUMED = "The conversation was copied while this was unfinished."


class Page(NamedTuple):
    conversations: Sequence[ConversationInfo]
    next: str | None
    """The `after` of the next page, or None if this is the last."""


class Archive:
    """What can be done to a store's conversations without running them. A host has one at `host.archive`."""

    def __init__(self, store: Store, clock: Clock = SYSTEM_CLOCK) -> None:
        if not hasattr(store, "ownership"):
            raise ConfigurationError(
                "store must be a Store, such as SQLiteStore(path), not its path or URL."
            )
        self._store, self._clock = store, clock

    async def page(
        self, query: Query = Query(), *, after: str | None = None, limit: int = 50
    ) -> Page:
        """Some of the conversations that match. For more, pass the page's `next` as `after`."""
        if type(limit) is not int or not 1 <= limit <= _PAGE:
            raise InputError(f"A page's limit must be a whole number from 1 to {_PAGE}.")
        if not (after is None or is_storable_name(after)):
            raise InputError("`after` is not a cursor. Pass the last page's `next`.")
        found = await self._list(query, after or "", limit + 1)
        return Page(found[:limit], query.cursor(found[limit - 1]) if len(found) > limit else None)

    async def scan(
        self, query: Query = Query(), *, children: bool = False
    ) -> AsyncIterator[ConversationInfo]:
        """Every conversation that matches, a page at a time. No lock is held between pages.

        Children have no labels to match. With `children`, each match is followed by its own, at any depth.
        """
        after = ""
        while page := await self._list(query, after, _PAGE):
            for info in page:
                yield info
                if children:
                    async for child in self.scan(Query(parent=info.id), children=True):
                        yield child
            after = query.cursor(page[-1])

    async def _list(self, query: Query, after: str, limit: int) -> Sequence[ConversationInfo]:
        """A store that ignored a label would show one user's conversations to another, or erase everyone's."""
        if query.labels or query.newest_first:
            require_label_index(self._store)
        found = await self._store.list(query, after=after, limit=limit)
        if not all(map(query.matches_labels, found)):
            raise StoreError(
                f"{type(self._store).__name__}.list() ignored Query.labels, so its answer was not used."
            )
        return found

    async def events(self, id: str, limit: int | None = None) -> Sequence[ev.Event]:
        """A conversation's journal."""
        if events := await self._store.read(
            check_id(id, "conversation", _MAX_LINKED_ID), limit=limit
        ):
            return events
        raise UnknownConversationError(f"There is no conversation {id!r} in the store.")

    async def model_calls(self, id: str) -> list[ModelCall]:
        """Each call that a conversation made to a model, with the request that it sent."""
        return list(model_calls(await self.events(id), f"Conversation {id!r}"))

    async def export(self, id: str, file: BinaryIO) -> None:
        """Write a conversation, and those of any agents that it called, as JSON Lines."""
        if isinstance(file, io.TextIOBase) or not hasattr(file, "writelines"):
            raise InputError(
                "export writes to a file that is open in binary mode, as by open(path, 'wb')."
            )
        written: set[str] = set()
        for member in await self._family(id):
            await export_format.write(file, member, await self.events(member), written)

    async def import_file(
        self, path: str | os.PathLike[str], id: str | None = None, *, resume: bool = False
    ) -> str:
        """Store an exported conversation, under its own id or a new one, and return that id.

        Work that was unfinished is closed as cancelled, as the original may have done it since, unless `resume`.
        """
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                family = export_format.read(file, str(path))
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"{path} can't be read as UTF-8 text: {getattr(error, 'strerror', None) or error}."
            ) from error
        original = next(iter(family))
        await self._copy(family, original, original if id is None else id, resume)
        return original if id is None else id

    async def fork(
        self, id: str, new_id: str, *, at: int | None = None, resume: bool = False
    ) -> None:
        """Copy a conversation up to the event `at`, with any that were decided together with it.

        Unfinished work is treated as in an import. The copy has the labels that the original has now.
        """
        events = await self.events(id)
        if at is not None and not 1 <= at <= len(events):
            raise InputError(
                f"Can't fork at event {at}: the events of {id!r} are 1 to {len(events)}."
            )
        end = len(events) if at is None else at
        while end < len(events) and events[end].continues:
            end += 1
        family = {id: events[:end]}
        for key in unfinished_children(Conversation.from_stored(id, family[id]), resume):
            # It goes on from where it has got to, and repeats nothing.
            child = f"{id}/{key}"
            if await self._store.read(child, limit=1):
                family |= {
                    member: await self.events(member) for member in await self._family(child)
                }
        await self._copy(family, id, new_id, resume, await self._labels(id))

    async def delete(self, id: str) -> None:
        """Erase a conversation for good, with those of any agents that it called."""
        await self.events(id, limit=1)
        await self._erase(id)

    async def delete_labelled(self, labels: Mapping[str, str]) -> int:
        """Erase every conversation that has all of these labels, as `delete` does. Return how many, less children."""
        query = Query(labels={} if labels is None else labels)  # It refuses an empty filter.
        count = 0
        async for info in self.scan(query):
            # It may have been given to someone else since its page was read.
            if any(map(query.matches_labels, await self._store.list(Query(id=info.id), limit=1))):
                count += await self._erase(info.id)
        return count

    async def _erase(self, id: str) -> bool:
        """Children go first, so that a second try finds what an interrupted one left."""
        for member in reversed((await self._family(id))[1:]):
            await self._store.delete(member)
        erased = await self._store.delete(id)
        for member in reversed((await self._family(id))[1:]):  # A running turn may have begun more.
            await self._store.delete(member)
        return erased

    async def prune(self, older_than: timedelta) -> int:
        """Delete conversations that have been Ready, with no deadline or debt, this long. Return how many."""
        if not isinstance(older_than, timedelta):
            raise InputError(f"prune takes an age, such as timedelta(days=90), not {older_than!r}.")
        query = Query(
            states=[AgentState.READY.value],
            updated_before=self._clock.now() - older_than.total_seconds(),
        )
        count = 0
        async for info in self.scan(query):
            if info.parent is None and info.deadline is None and info.owed_by is None:
                family = await self._family(info.id)
                # Not if it has just had a message.
                if await self._store.delete(info.id, seq=info.seq):
                    count += 1
                    for member in family[1:]:
                        await self._store.delete(member)
        return count

    async def drop_deliveries(self, id: str) -> None:
        """Give up the replies that a conversation owes. It owes no more until a callback is used on it."""
        batch = Batch(Conversation.from_stored(id, await self.events(id)), self._clock.now())
        batch.add([ev.DeliveriesDropped()])
        await self._store.append(id, batch.events)

    async def migrate(
        self, info: ConversationInfo, *, state: str | None = None, agent: str | None = None
    ) -> None:
        """Record a new name for a conversation's workflow state, for its agent, or for both."""
        events: list[ev.Event] = [] if state is None else [ev.StateRenamed(state)]
        if agent is not None:
            recorded = Conversation.from_stored(info.id, await self.events(info.id)).agent
            assignment = ev.Assignment(agent, swapped=bool(recorded and recorded.swapped))
            events.append(ev.AgentAssigned(agent=assignment))
        for seq, event in enumerate(events, info.seq + 1):
            ev.stamp(event, seq, self._clock.now())
        await self._store.append(info.id, events)

    async def _labels(self, id: str) -> Mapping[str, str]:
        """A conversation's labels, which for a child are its parent's."""
        for info in await self._store.list(Query(id=id), limit=1):
            return info.labels if info.parent is None else await self._labels(info.parent)
        return {}

    async def _family(self, id: str) -> list[str]:
        """A conversation, then those that are linked to it, at any depth."""
        family = [id]
        for parent in family:
            family += [info.id async for info in self.scan(Query(parent=parent))]
        return family

    async def _copy(
        self,
        family: dict[str, Sequence[ev.Event]],
        original: str,
        id: str,
        resume: bool,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        check_id(id, "conversation")
        copies = {}
        for member, events in family.items():
            name = id + member.removeprefix(original)
            parent = None if member == original else name.rpartition("/")[0]
            copies[name] = _settled(
                events,
                member,
                ev.JournalCopied(resume, parent),
                self._clock.now(),
                labels if parent is None else None,
            )
            if await self._store.read(name, limit=1):
                raise ConflictError(
                    f"There is already a conversation {name!r}. Choose another id, or delete that one."
                )
        for name, journal in reversed(copies.items()):
            # The parent comes last, so it never lacks a child.
            await self._store.append(name, journal)


def unfinished_children(conversation: Conversation, resume: bool) -> set[str]:
    """The keys of the children that a copy may go on with. Branches outlast their turn, and calls don't."""
    turn, visit = conversation.turn, conversation.visit
    keys = set(visit.fan_out.unanswered_keys() if visit and visit.fan_out else ())
    if turn:
        keys |= turn.branches.keys()
        keys |= {id for id, call in turn.calls.items() if resume and call.is_running}
    return keys


def _settled(
    events: Sequence[ev.Event],
    id: str,
    copied: ev.JournalCopied,
    now: float,
    labels: Mapping[str, str] | None,
) -> list[ev.Event]:
    """A journal marked as a copy. Unless it is resumed, its unfinished messages are cancelled."""
    original = Conversation.from_stored(id, events)
    batch = Batch(original, now)
    is_relabelled = labels is not None and labels != original.labels
    batch.add([copied, ev.LabelsChanged(dict(labels or {}))] if is_relabelled else [copied])
    if original.parent and not copied.parent and not (original.agent and original.agent.name):
        # Any agent with no name, such as its parent's, would take the copy for its own.
        batch.assign(ev.Assignment(_UNNAMED_CHILD))
    if not copied.resumed:
        cancels = decisions.cancel(batch.conversation, original.unsettled, _NOT_RESUMED)
        batch.add([event for event in cancels if type(event) is not ev.DeadlineSet])
        if original.turn:
            batch.add(decisions.deny_pending(batch.conversation, _NOT_RESUMED))
            batch.add(decisions.end(batch.conversation, TurnCancelledError(_NOT_RESUMED)))
    return [*events, *batch.events]
