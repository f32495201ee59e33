"""The one stream that both protocols encode: how an answer differs from what its client has."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace

from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError, Failure, MachineClosedError
from agent_fsm.core.exchanges import Exchange
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import well_formed
from agent_fsm.server.chat.view import CHANNELS, Answer, Call, CallState, Channel, Step, View
from agent_fsm.server.streams import KEEP_ALIVE_SECONDS

_BEHIND_APPROVAL = Failure("BusyError", "The message is stored, and waits until an earlier call is approved or denied.")


@dataclass(frozen=True, slots=True)
class Wrote:
    step: int
    channel: Channel
    text: str


@dataclass(frozen=True, slots=True)
class Retracted:
    """The words of the newest step were an attempt that failed, or that a hook replaced or withheld."""

    kept: Answer


@dataclass(frozen=True, slots=True)
class Called:
    """A tool call is new to the client, or has changed from `before`."""

    step: int | None
    """None for a child's call."""
    call: Call
    before: Call | None


@dataclass(frozen=True, slots=True)
class Moved:
    """The workflow is in another state."""


@dataclass(frozen=True, slots=True)
class Ended:
    status: ev.Status
    failure: Failure | None = None


type Change = Wrote | Retracted | Called | Moved | Ended


class Screen:
    """An answer as its client has it."""

    def __init__(self, shown: Answer) -> None:
        self._steps, self._asks = list(shown.steps), shown.asks
        self._answer: Answer | None = None

    def show(self, answer: Answer, draft: Step | None) -> Iterator[Change]:
        """Bring it up to date. `draft` is the reply that is being written, and None once none can follow."""
        if answer is not self._answer:
            self._answer = answer
            yield from self._show_stored(answer)
        yield from self._write(len(answer.steps), draft or Step(), is_draft=draft is not None)

    def _show_stored(self, answer: Answer) -> Iterator[Change]:
        for index, step in enumerate(answer.steps):
            yield from self._write(index, step, is_draft=False)
            yield from _calls(index, self._steps[index].calls, step.calls)
            self._steps[index] = replace(self._steps[index], calls=step.calls)
        yield from _calls(None, self._asks, answer.asks)
        self._asks = answer.asks

    def _write(self, index: int, step: Step, *, is_draft: bool) -> Iterator[Change]:
        if index == len(self._steps):
            self._steps.append(Step())
        if any(later != Step() for later in self._steps[index + 1 :]):
            return  # A protocol can add to the newest step alone.
        shown = self._steps[index]
        pairs = [(getattr(shown, channel), getattr(step, channel)) for channel in CHANNELS]
        # A retry often begins with the same words. Those stay, unless it turns out to differ.
        if not all(new.startswith(old) or (is_draft and old.startswith(new)) for old, new in pairs):
            yield Retracted(Answer(self._steps[:index]))
            shown = Step()
        for channel in CHANNELS:
            old, new = getattr(shown, channel), getattr(step, channel)
            if len(new) > len(old):
                yield Wrote(index, channel, new[len(old) :])
                shown = shown.plus(channel, new[len(old) :])
        self._steps[index] = shown


def _calls(step: int | None, shown: Sequence[Call], calls: Sequence[Call]) -> Iterator[Called]:
    before = {call.id: call for call in shown}
    for call in calls:
        if call != (old := before.pop(call.id, None)):
            yield Called(step, call, old)
    for old in before.values():
        if step is None and old.state is CallState.WAITING:
            yield Called(None, replace(old, state=CallState.ANSWERED, result="It is no longer waiting."), old)


class Follower:
    """Follows an answer. Make it before the request acts, so that it misses no delta."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._events = view.machine.subscribe(deltas=True)
        self._state = view.workflow_state
        self._drafted: tuple[str | None, int] | None = view.attempt
        """The attempt that the draft belongs to."""
        self._draft = view.written()
        """None if the attempt's first deltas are gone. Its text then comes whole, when it is stored."""

    async def changes(self, id: str | None, shown: Answer, *, drafts: bool) -> AsyncIterator[Change | None]:
        """The changes to a question's answer, until it ends or pauses. None stands for a long silence."""
        view, screen = self._view, Screen(shown)
        seq, state = -1, self._state
        try:
            while True:
                if seq != view.conversation.seq:
                    seq = view.conversation.seq
                    answer, ending, attempt = self._read(id)
                is_live = drafts and attempt and attempt == self._drafted
                draft = self._draft if is_live and self._draft else Step()
                changes = list(screen.show(answer, None if ending else draft)) if answer else []
                if state != view.workflow_state:
                    state = view.workflow_state
                    changes.insert(0, Moved())
                for change in changes:
                    yield change
                if ending:
                    break
                if not await self._wait():
                    yield None
        except AgentError as error:
            ending = Ended(ev.Status.FAILED, view.access.failure(error))
        finally:
            await self._events.aclose()
        yield ending

    def _read(self, id: str | None) -> tuple[Answer | None, Ended | None, tuple[str, int] | None]:
        """The answer so far, how it has ended, and the model call that may add to it."""
        view = self._view
        exchanges = view.exchanges()
        exchange = exchanges.get(id, Exchange())
        if exchange.status == "queued":
            if view.conversation.state is AgentState.AWAITING_APPROVAL:
                return None, Ended(ev.Status.FAILED, _BEHIND_APPROVAL), None
            return None, None, None  # If it is a regeneration, the answer that it will replace is still there.
        if exchange.status == "running":
            latest = next(each for each in reversed(exchanges.values()) if each.status != "queued")
            is_live = exchange is latest and not view.is_taking_notes
            return view.answer(exchange), None, view.attempt if is_live else None
        failure = exchange.error and view.access.failure(exchange.error)
        return view.answer(exchange), Ended(ev.Status(exchange.status), failure), None

    async def _wait(self) -> bool:
        """Wait for an event, and say whether one came. Stored events need no reading, as the view has them."""
        self._view.see_to_work()
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                event = await anext(self._events, None)
        except TimeoutError:
            return False
        if event is None:
            raise MachineClosedError("The server stopped before the answer was finished. Reconnect for the rest.")
        if isinstance(event, ev.TextDelta | ev.ReasoningDelta):
            self._add_to_draft(event)
        return True

    def _add_to_draft(self, delta: ev.Delta) -> None:
        attempt = delta.message_id, delta.attempt
        if attempt != self._drafted:
            self._drafted, self._draft = attempt, Step()
        if self._draft:
            channel: Channel = "text" if isinstance(delta, ev.TextDelta) else "reasoning"
            self._draft = self._draft.plus(channel, well_formed(delta.text))
