"""A subscription to all of a host's conversations."""

from dataclasses import dataclass
from typing import Any

from agent_fsm.agents.reply import Reply
from agent_fsm.core import events as ev
from agent_fsm.runtime.registry import Registry
from agent_fsm.runtime.session import Session
from agent_fsm.runtime.subscriptions import Subscription

_KEPT = 128


@dataclass(frozen=True, slots=True)
class Update[Output = None]:
    """An event in one of a host's conversations."""

    conversation_id: str
    event: ev.Event
    reply: Reply[Output] | None = None
    """With a TurnEnded event, that message's reply, whatever its status."""


class Updates(Subscription[Update[Any]]):
    def __init__(self, registry: Registry, *, deltas: bool) -> None:
        super().__init__(registry.resources.store, registry.loop, None, deltas=deltas)
        self._registry = registry
        self._sessions: dict[str, Session] = {}
        """Conversations that were read for a reply, kept while the reader may need more from them."""

    def _on_deleted(self, id: str) -> None:
        """The other conversations go on."""

    async def _next(self) -> Update[Any]:
        await self._fill()
        id, event, _ = self._buffer[0]  # It stays in the buffer for now, in case this is cancelled.
        reply = await self._reply(id, event.message_id) if isinstance(event, ev.TurnEnded) else None
        return Update(*self._pop(), reply)

    async def _reply(self, id: str, message_id: str) -> Reply[Any] | None:
        session = self._sessions.pop(id, None) or self._registry.sessions.get(id)
        session = session or Session(id, self._registry.resources)
        conversation = session.conversation
        if message_id not in conversation.outcomes:
            await session.refresh()
        if len(self._buffer) > 1 or self._behind:
            self._sessions[id] = session
            if len(self._sessions) > _KEPT:
                del self._sessions[next(iter(self._sessions))]
        else:
            self._sessions.clear()
        # A child's answer is its parent's tool result, not something to send to a user.
        if message_id not in conversation.outcomes or conversation.parent:
            return None
        return session.reply(message_id)
