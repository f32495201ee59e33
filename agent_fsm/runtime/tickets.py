"""A sender's handles on its message."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Self

from typing_extensions import TypeVar

from agent_fsm.agents.reply import Reply
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError
from agent_fsm.runtime.drain import Sent
from agent_fsm.runtime.subscriptions import Subscription
from agent_fsm.runtime.worker import Worker

Output = TypeVar("Output", default=None, covariant=True)


class Ticket(Generic[Output]):
    """An accepted message. Await it, any number of times, for its Reply. Giving up the wait does not cancel it."""

    __slots__ = ("_sent", "_worker", "message_id")

    def __init__(self, worker: Worker, message_id: str, sent: Sent | None) -> None:
        self._worker, self._sent, self.message_id = worker, sent, message_id

    def __await__(self) -> Generator[Any, None, Reply[Output]]:
        return self._reply().__await__()

    async def _reply(self) -> Reply[Output]:
        await self._worker.wait(self.message_id)
        reply = self._worker.reply(self.message_id, self._sent)
        if reply.error:
            raise reply.error
        if reply.status is ev.Status.PAUSED:
            await asyncio.sleep(0)  # A caller that asks again and again must not keep the decision from coming.
        return reply

    async def cancel(self, reason: str = "Cancelled.") -> bool:
        """Withdraw the message, or end its turn, and wait for that. Say whether there was anything to cancel."""
        return await self._worker.cancel(self.message_id, reason)

    async def _reply_or_cancel(self) -> Reply[Output]:
        try:
            return await self._reply()
        except asyncio.CancelledError:
            await self._abandon("The sender was cancelled.")
            raise

    async def _abandon(self, reason: str) -> None:
        """The sender has gone. If it had only sent a known message again, that is not its to cancel."""
        if self._sent:
            await self._worker.withdraw(self.message_id, reason)


class TurnStream(Subscription[ev.Event], Generic[Output]):
    """One message's events, with token deltas. Leaving the `async with` block early cancels the message.

    The iteration ends when the message has a Reply, and raises if it failed.
    """

    def __init__(self, worker: Worker, message_id: str, send: Callable[[], Awaitable[Ticket[Output]]]) -> None:
        super().__init__(worker.home.store, _about({message_id}), deltas=True)
        self._worker, self._message_id, self._send = worker, message_id, send
        self._ticket: Ticket[Output] | None = None
        self._reply: Reply[Output] | None = None
        self._said: list[str] = []
        self._listening = False

    @property
    def reply(self) -> Reply[Output]:
        if self._reply is None:
            raise AgentError("The stream has no reply yet. Read it to its end first.")
        return self._reply

    async def __aenter__(self) -> Self:
        worker, turn = self._worker, self._worker.conversation.turn
        worker.refuse_if_caller("stream()")
        if turn and worker.conversation.knows(self._message_id):  # It is being sent again, perhaps in mid reply.
            self._missed[worker.id] = turn.id, turn.attempts.made + 1
        self._worker.feed.add(self)
        self._ticket = await self._send()
        worker.prepare_to_wait("stream()")
        return self

    async def __aexit__(self, *_: object) -> None:
        self._end()
        if self._reply is None and self._ticket:
            await self._ticket._abandon("The sender stopped reading the stream.")

    async def __anext__(self) -> ev.Event:
        if self._ticket is None:
            raise AgentError("Enter the stream first: async with machine.stream(text) as events.")
        try:
            if not self._buffer:
                await self._fill()
        except StopAsyncIteration:
            self._reply = await self._ticket
            raise
        event = self._buffer[0][1]
        if type(event) is ev.TextDelta:
            event = self._pop()[1]
            assert isinstance(event, ev.TextDelta)
            self._said.append(event.text)
            return event
        if type(event) is ev.ModelResponded:
            # Deltas may have been skipped, or left in another process. This reader still gets all of the text.
            said, text = "".join(self._said), event.message.text
            if len(text) > len(said) and text.startswith(said):
                self._said = [text]
                return ev.TextDelta(text[len(said) :], event.attempt, message_id=event.message_id)
        if type(event) in (ev.ModelResponded, ev.ModelFailed, ev.TurnResumed):
            self._said = []
        return self._pop()[1]

    def _is_over(self) -> bool:
        if self._ended or self._listening:
            return self._ended
        try:
            if self._worker.has_reply(self._message_id):
                return True
        except AgentError:
            return True  # Asking for the reply raises it again.
        self._listening = True
        self._worker.signals.listen(self._message_id, self._look_again)
        return False

    def _look_again(self) -> None:
        self._listening = False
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
