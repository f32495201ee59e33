"""A sender's handles on its message."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from enum import Enum, auto
from functools import partial
from typing import Any, Self

from agent_fsm.agents.reply import Reply
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError
from agent_fsm.runtime.delivery import Sender
from agent_fsm.runtime.loop import on_host_loop
from agent_fsm.runtime.session import Session
from agent_fsm.runtime.subscriptions import Subscription


class Ticket[Output = None]:
    """An accepted message. Await it, any number of times, for its Reply.

    Giving up the wait does not cancel the message.
    """

    __slots__ = ("_loop", "_sender", "_session", "message_id")

    def __init__(self, session: Session, message_id: str, sender: Sender | None) -> None:
        self.message_id = message_id
        self._session = session
        self._loop = session.resources.loop
        self._sender = sender

    def __await__(self) -> Generator[Any, None, Reply[Output]]:
        wait = partial(wait_for_reply, self._session, self.message_id, self._sender)
        return self._loop.run(wait).__await__()

    @on_host_loop
    async def cancel(self, reason: str = "Cancelled.") -> bool:
        """Withdraw the message or end its turn, and wait. Say whether there was anything to cancel."""
        return await self._session.cancel(self.message_id, reason)


async def wait_for_reply(session: Session, message_id: str, sender: Sender | None) -> Reply[Any]:
    """A message's reply. If it failed or was cancelled, raise its error."""
    await session.wait_for_reply(message_id)
    reply = session.reply(message_id, sender)
    if reply.error:
        raise reply.error
    if reply.status is ev.Status.PAUSED:
        await asyncio.sleep(0)  # A caller that asks again and again must let the decision come.
    return reply


async def wait_or_withdraw(session: Session, message_id: str, sender: Sender) -> Reply[Any]:
    """The same, for a caller whose own cancellation cancels the message, unless it only resent it."""
    try:
        return await wait_for_reply(session, message_id, sender)
    except asyncio.CancelledError:
        if not sender.is_resend:
            await session.withdraw(message_id, "The sender was cancelled.")
        raise


class _Reading(Enum):
    NOT_ENTERED = auto()
    LOOKING = auto()
    """It has yet to ask whether the message has a reply."""
    WAITING = auto()
    """It has none, and the session will say when that may have changed."""


class TurnStream[Output = None](Subscription[ev.Event]):
    """One message's events, with token deltas. Leaving the `async with` early cancels the message.

    The iteration ends when the message has a Reply, and raises if it failed.
    """

    def __init__(
        self, session: Session, message_id: str, send: Callable[[], Awaitable[Sender]]
    ) -> None:
        resources = session.resources
        super().__init__(resources.store, resources.loop, _about({message_id}), deltas=True)
        self._session = session
        self.message_id = message_id
        self._send = send
        self._sender: Sender | None = None
        self._state = _Reading.NOT_ENTERED
        self._reply: Reply[Output] | None = None
        self._text: list[str] = []
        """The text that the reader has had of the current attempt."""
        self._has_reasoning = False

    @property
    def reply(self) -> Reply[Output]:
        if self._reply is None:
            raise AgentError("The stream has no reply yet. Read it to its end first.")
        return self._reply

    @on_host_loop
    async def __aenter__(self) -> Self:
        session = self._session
        session.refuse_if_caller("stream()")
        session.publisher.feed.add(self)
        self._sender = await self._send()
        if self._sender.is_resend:
            self._replay()
        self._state = _Reading.LOOKING
        session.prepare_to_wait("stream()")
        return self

    def _replay(self) -> None:
        """Start again from the message's first event, in place of whatever has come since subscribing."""
        id, conversation = self._session.id, self._session.conversation
        last, outcome = conversation.seq, conversation.outcomes.get(self.message_id)
        if outcome and (ending := conversation.outcomes.get(outcome.turn or self.message_id)):
            last = min(last, ending.seq + 1)  # The lifecycle's move follows the outcome.
        self._buffer.clear()
        self._behind.clear()
        self._wants = _about({self.message_id})
        self.read_from_store(id, conversation.ledger.accepted[self.message_id].seq, last)
        if turn := conversation.turn:  # It may be in mid reply.
            self._missed[id] = turn.id, turn.attempts.made + 1

    @on_host_loop
    async def __aexit__(self, *_: object) -> None:
        self.end()
        if self._reply is None and self._sender and not self._sender.is_resend:
            await self._session.withdraw(self.message_id, "The sender stopped reading the stream.")

    async def _next(self) -> ev.Event:
        if self._state is _Reading.NOT_ENTERED:
            raise AgentError("Enter the stream first: async with machine.stream(text) as events.")
        try:
            if not self._buffer:
                await self._fill()
        except StopAsyncIteration:
            self._reply = await wait_for_reply(self._session, self.message_id, self._sender)
            raise
        event = self._buffer[0][1]
        if type(event) is ev.ModelResponded and not event.message.withheld:
            # Deltas may have been skipped, or left in another process. The reader still gets it all.
            had, text, reasoning = "".join(self._text), event.message.text, event.message.reasoning
            if reasoning and not (had or self._has_reasoning):
                self._has_reasoning = True
                return ev.ReasoningDelta(reasoning, event.attempt, message_id=event.message_id)
            if len(text) > len(had) and text.startswith(had):
                self._text = [text]
                return ev.TextDelta(text[len(had) :], event.attempt, message_id=event.message_id)
        event = self._pop()[1]
        if type(event) is ev.TextDelta:
            self._text.append(event.text)
        elif type(event) is ev.ReasoningDelta:
            self._has_reasoning = True
        elif type(event) in (ev.ModelResponded, ev.ModelFailed, ev.TurnResumed):
            self._text, self._has_reasoning = [], False
        return event

    def _is_over(self) -> bool:
        if self.is_ended or self._state is _Reading.WAITING:
            return self.is_ended
        try:
            if self._session.has_reply(self.message_id):
                return True
        except AgentError:
            return True  # Asking for the reply raises it again.
        self._state = _Reading.WAITING
        self._session.delivery.waiters.add(self.message_id, self._look_again)
        return False

    def _look_again(self) -> None:
        self._state = _Reading.LOOKING
        self._wake()


def _about(ids: set[str | None]) -> Callable[[ev.Event], bool]:
    """A filter for a message's events, which from the moment that it joins a turn include that turn's."""

    def wants(event: ev.Event) -> bool:
        if event.message_id not in ids:
            return False
        if type(event) is ev.MessageJoined:
            ids.add(event.turn)
        return True

    return wants
