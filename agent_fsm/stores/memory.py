"""A store that lasts as long as its process."""

import asyncio
import heapq
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from agent_fsm.core.errors import ConflictError
from agent_fsm.core.events import Delta, Event
from agent_fsm.stores.base import ConversationInfo, Listener, Notice, Query, info_changes


class MemoryStore:
    """Keeps journals in a dictionary. It is what a machine or a host uses unless it is given a store."""

    __slots__ = ("_children", "_hosts", "_infos", "_journals", "_listeners")

    def __init__(self) -> None:
        self._journals: dict[str, list[Event]] = {}
        self._infos: dict[str, ConversationInfo] = {}
        self._listeners: list[Listener] = []
        self._hosts: list[str] = []
        self._children: dict[str, set[str]] = {}

    def add(self, id: str, events: Sequence[Event]) -> None:
        """`append`, with no event loop."""
        if (length := len(self._journals.get(id, ()))) != events[0].seq - 1:
            raise ConflictError(f"Conversation {id!r} ends at event {length}, not {events[0].seq - 1}.")
        self._journals.setdefault(id, []).extend(events)
        if length == 0 and (parent := info_changes(events).get("parent")):
            self._children.setdefault(parent, set()).add(id)
        if self._listeners:
            self._notify(Notice(id, events[-1].seq, info_changes(events).get("deadline")))

    def append(self, id: str, events: Sequence[Event]) -> Awaitable[None]:
        self.add(id, events)
        # A finished future lets the turn go on without a trip round the event loop.
        done = asyncio.get_running_loop().create_future()
        done.set_result(None)
        return done

    async def read(self, id: str, after: int = 0, limit: int | None = None) -> Sequence[Event]:
        return self._journals.get(id, [])[after : None if limit is None else after + limit]

    async def list(self, query: Query = Query(), *, after: str = "", limit: int = 100) -> Sequence[ConversationInfo]:
        ids = self._journals if query.parent is None else self._children.get(query.parent, ())
        matches = (
            info
            for info in self._current_infos(ids if query.id is None else [query.id])
            if info.id > after
            and (query.states is None or info.state in query.states)
            and query.workflow_state in (None, info.workflow_state)
            and (query.updated_before is None or info.updated < query.updated_before)
            and query.parent in (None, info.parent)
        )
        return heapq.nsmallest(limit, matches, key=lambda info: info.id)

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        timed = (
            info for info in self._current_infos(self._journals) if info.deadline is not None and info.parent is None
        )
        return heapq.nsmallest(limit, timed, key=lambda info: info.deadline or 0)

    async def delete(self, id: str, *, seq: int | None = None) -> bool:
        if id not in self._journals or seq not in (None, len(self._journals[id])):
            return False
        del self._journals[id]
        self._infos.pop(id, None)
        self._notify(Notice(id, 0))
        return True

    async def watch(self, listener: Listener) -> Callable[[], None]:
        self._listeners.append(listener)
        return partial(self._listeners.remove, listener)

    def relay(self, id: str, seq: int, delta: Delta) -> None:
        pass

    def ownership(self) -> "_Membership":
        return _Membership(self)

    async def aclose(self) -> None:
        pass

    def _notify(self, notice: Notice) -> None:
        for listener in self._listeners:
            listener(notice)

    def _current_infos(self, ids: Iterable[str]) -> Iterator[ConversationInfo]:
        """Bring each conversation's info up to date only when it is asked for, which most never are."""
        for id in (id for id in ids if id in self._journals):
            journal = self._journals[id]
            info = self._infos.get(id) or ConversationInfo(id)
            if info.seq < len(journal):
                info = self._infos[id] = replace(info, **info_changes(journal[info.seq :]))
            yield info


class _Membership:
    """Among hosts in one process, a host is alive until it is closed."""

    __slots__ = ("_hosts", "_name")

    def __init__(self, store: MemoryStore) -> None:
        self._hosts, self._name = store._hosts, secrets.token_hex(6)
        self._hosts.append(self._name)

    async def name(self) -> str:
        return self._name

    async def may_take(self, conversation_id: str, claimant: str | None) -> bool:
        return claimant == self._name or claimant not in self._hosts

    async def aclose(self) -> None:
        if self._name in self._hosts:
            self._hosts.remove(self._name)
