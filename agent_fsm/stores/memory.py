"""A store that lasts as long as its process."""

import asyncio
import heapq
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import ConflictError
from agent_fsm.core.events import Delta, Event
from agent_fsm.stores import content
from agent_fsm.stores.base import ConversationInfo, Listener, Notice, Ownership, Query, info_changes, read_cursor
from agent_fsm.stores.delivery import Listeners
from agent_fsm.stores.per_process import ProcessKey, fork_safe_lock, this_process

_lock = fork_safe_lock()
"""Guards every store's journals and indexes. Nothing waits while it is held, so one serves them all."""


class MemoryStore:
    """Keeps journals in a dictionary. It is what a machine or a host uses unless it is given a store."""

    __slots__ = (
        "_by_agent",
        "_by_label",
        "_children",
        "_contents",
        "_done",
        "_hosts",
        "_infos",
        "_journals",
        "_listeners",
        "_owing",
    )

    indexes_labels = True

    def __init__(self) -> None:
        self._journals: dict[str, list[Event]] = {}
        self._contents: dict[str, content.Contents] = {}
        self._infos: dict[str, ConversationInfo] = {}
        self._listeners = Listeners()
        self._done: asyncio.Future[None] | None = None
        self._hosts: dict[str, ProcessKey] = {}
        self._children: dict[str, set[str]] = {}
        self._by_label: dict[tuple[str, str], set[str]] = {}
        self._owing: set[str] = set()
        self._by_agent: dict[str, set[str]] | None = None
        """The conversations that each agent has had. It is built by the first query that needs it."""

    def add(self, id: str, events: Sequence[Event]) -> None:
        """`append`, with no event loop. Bytes that are in another conversation are borrowed, not copied."""
        changes = info_changes(events)
        files = content.attachments_in(events)
        with _lock:
            length = len(self._journals.get(id, ()))
            if length != events[0].seq - 1:
                raise ConflictError(f"Conversation {id!r} ends at event {length}, not {events[0].seq - 1}.")
            if "labels" in changes:
                self._index_labels(id, changes["labels"])
            self._journals.setdefault(id, []).extend(events)
            if files:
                self._keep(id, files, {file.hash: file.data for file in files if file.data is not None})
            if length == 0 and changes.get("parent"):
                self._children.setdefault(changes["parent"], set()).add(id)
            if "owed_by" in changes:
                (self._owing.discard if changes["owed_by"] is None else self._owing.add)(id)
            if self._by_agent is not None:
                _index_agents(self._by_agent, id, events)
        self._listeners.notify([Notice(id, events[-1].seq, changes.get("deadline"))])

    def append(self, id: str, events: Sequence[Event]) -> Awaitable[None]:
        files = content.attachments_in(events)
        if files:
            return self._append_with_content(id, events, files)
        self.add(id, events)
        # A finished future lets the turn go on without a trip round the event loop.
        if self._done is None:
            done = asyncio.get_running_loop().create_future()
            done.set_result(None)
            self._done = done
        return self._done

    async def read(self, id: str, after: int = 0, limit: int | None = None) -> Sequence[Event]:
        return self._journals.get(id, [])[after : None if limit is None else after + limit]

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        with _lock:
            infos = self._current_infos(self._candidates(query))
            matches = (info for info in infos if _matches(info, query))
            if query.newest_first:
                start = read_cursor(after)
                return heapq.nlargest(limit, (info for info in matches if _recency(info) < start), key=_recency)
            return heapq.nsmallest(limit, (info for info in matches if info.id > after), key=lambda info: info.id)

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        with _lock:
            infos = self._current_infos(self._journals)
            timed = (info for info in infos if info.deadline is not None and info.parent is None)
            return heapq.nsmallest(limit, timed, key=lambda info: info.deadline or 0)

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        with _lock:
            if id not in self._journals or seq not in (None, len(self._journals[id])):
                return False
            self._index_labels(id, {})
            del self._journals[id]
            self._contents.pop(id, {}).clear()  # Attachments that are still in use refer to this dictionary.
            self._infos.pop(id, None)
            self._owing.discard(id)
            for ids in (self._by_agent or {}).values():
                ids.discard(id)
        self._listeners.notify([Notice(id, 0)])
        return True

    async def watch(self, listener: Listener) -> Callable[[], None]:
        return self._listeners.add(listener)

    def relay(self, id: str, seq: int, delta: Delta) -> None:
        pass

    def ownership(self) -> Ownership:
        return _MemoryOwnership(self._hosts)

    async def aclose(self) -> None:
        pass

    async def _append_with_content(self, id: str, events: Sequence[Event], files: Sequence[Attachment]) -> None:
        contents = await content.gather(files, f"Conversation {id!r}")
        borrowed = [file for file in files if file.data is None]
        self.add(id, events)
        with _lock:
            if id in self._journals:  # Another thread may have deleted it by now.
                self._keep(id, borrowed, contents)

    def _keep(self, id: str, files: Sequence[Attachment], contents: content.Contents) -> None:
        kept = self._contents.setdefault(id, {})
        for hash, data in contents.items():
            kept.setdefault(hash, data)
        content.bind([file for file in files if file.hash in contents], partial(_fetch, kept), f"Conversation {id!r}")

    def _index_labels(self, id: str, labels: dict[str, str]) -> None:
        """Call this before the journal changes, while it still says which labels are in the index."""
        for info in self._current_infos([id]) if self._by_label else ():
            for label in info.labels.items():
                self._by_label[label].discard(id)
                if not self._by_label[label]:
                    del self._by_label[label]
        for label in labels.items():
            self._by_label.setdefault(label, set()).add(id)

    def _candidates(self, query: Query) -> Iterable[str]:
        """The ids that may match, from the narrowest index."""
        if query.id is not None:
            return [query.id]
        if query.parent is not None:
            return self._children.get(query.parent, ())
        if query.labels:
            return min((self._by_label.get(label, ()) for label in query.labels.items()), key=len)
        if query.owing:
            return self._owing
        if query.agent is None:
            return self._journals
        if self._by_agent is None:
            self._by_agent = {}
            for id, journal in self._journals.items():
                _index_agents(self._by_agent, id, journal)
        return self._by_agent.get(query.agent, ())

    def _current_infos(self, ids: Iterable[str]) -> Iterator[ConversationInfo]:
        """Bring each conversation's info up to date only when it is asked for, which most never are."""
        for id in (id for id in ids if id in self._journals):
            journal = self._journals[id]
            info = self._infos.get(id) or ConversationInfo(id)
            if info.seq < len(journal):
                info = self._infos[id] = replace(info, **info_changes(journal[info.seq :]))
            yield info


async def _fetch(contents: content.Contents, hash: str) -> bytes | None:
    return contents.get(hash)


def _index_agents(index: dict[str, set[str]], id: str, events: Sequence[Event]) -> None:
    for event in events:
        if event.agent is not None:
            index.setdefault(event.agent.name, set()).add(id)


def _recency(info: ConversationInfo) -> tuple[float, str]:
    return info.updated, info.id


def _matches(info: ConversationInfo, query: Query) -> bool:
    return (
        (query.states is None or info.state in query.states)
        and query.workflow_state in (None, info.workflow_state)
        and (query.updated_before is None or info.updated < query.updated_before)
        and query.parent in (None, info.parent)
        and query.agent in (None, info.agent)
        and query.matches_labels(info)
        and not (query.owing and info.owed_by is None)
    )


class _MemoryOwnership:
    """A host is alive until it is closed.

    A forked child has a copy of the store, in which the parent's hosts can never finish a turn. They are dead there.
    """

    __slots__ = ("_hosts", "_name")

    def __init__(self, hosts: dict[str, ProcessKey]) -> None:
        self._hosts = hosts
        self._name = ""

    async def name(self) -> str:
        with _lock:
            if not self._is_alive(self._name):
                self._name = secrets.token_hex(6)
                self._hosts[self._name] = this_process()
            return self._name

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        return claimant is None or claimant == self._name or not self._is_alive(claimant)

    async def aclose(self) -> None:
        self._hosts.pop(self._name, None)

    def _is_alive(self, name: str) -> bool:
        return self._hosts.get(name) == this_process()
