"""The half of `chat` that runs on the event loop: one conversation, and showing what happens in it."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, cast

from agent_fsm.cli import wording
from agent_fsm.cli.keyboard import Keyboard
from agent_fsm.cli.terminal import Screen
from agent_fsm.cli.view import View
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError
from agent_fsm.core.lifecycle import IDLE_STATES
from agent_fsm.core.workflow import deadlines
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.runtime.updates import Update
from agent_fsm.stores.base import ConversationInfo, Store


class _OwnDeadlines:
    def __init__(self, store: Store, id: str) -> None:
        self._store, self._id = store, id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def deadlines(self, limit: int = 100) -> Sequence[ConversationInfo]:
        return [info for info in await self._store.deadlines(sys.maxsize) if info.id == self._id]


def narrowed(store: Store, id: str) -> Store:
    """A host fires all of its agent's deadlines, and agents with no name may share this store."""
    return cast(Store, _OwnDeadlines(store, id))


class Session:
    """On a terminal, answers stream. Otherwise each is written once it is whole, so none is a failed attempt's."""

    machine: ChatAgentStateMachine[Any]

    def __init__(self, keyboard: Keyboard, *, verbose: bool | None) -> None:
        self.failed = False
        """Whether any message was refused, or ended without an answer."""
        self._keyboard, self._out, self._err = keyboard, Screen(sys.stdout), Screen(sys.stderr)
        self._tells_outages = verbose is None and not self._err.is_terminal
        self._outage: float | None = None
        verbose = self._err.is_terminal if verbose is None else verbose
        self._view = View(self._out if self._out.is_terminal else None, self._err if verbose else None)
        self._shown, self._progress = 0, asyncio.Event()
        self._reported: set[str] = set()

    @asynccontextmanager
    async def open(self, host: AgentHost[Any], id: str) -> AsyncIterator[None]:
        updates = host.subscribe(deltas=True)
        async with AsyncExitStack() as last, host:
            self.machine = await host.open(id)
            self._shown = self._last_move()
            self._watcher = asyncio.create_task(self._watch(updates))
            self._watcher.add_done_callback(lambda _: self._progress.set())
            last.push_async_callback(lambda: self._watcher)  # It ends once it has shown all that the host finished.
            yield

    async def perform(self, action: Callable[[], Awaitable[object]]) -> None:
        """Do something to the machine, and return when all that follows from it has happened and been shown."""
        refusal = None
        self._reported.clear()
        try:
            await action()
        except AgentError as error:
            refusal = error
        await self.machine.wait_until_idle()
        last = self._last_move()
        while self._shown < last and not self._watcher.done():
            self._progress.clear()
            await self._progress.wait()
        if self._watcher.done():
            self._watcher.result()
        if refusal and str(refusal) not in self._reported:
            self.report(refusal)

    def report(self, error: object) -> None:
        self.failed = True
        self._reported.add(str(error))
        self._err.error(error)

    def _last_move(self) -> int:
        """Every turn ends or pauses with a move, so whoever has seen this event has seen it all."""
        moves = self.machine.state_history
        return moves[-1].seq if moves else 0

    async def _watch(self, updates: AsyncIterator[Update[Any]]) -> None:
        barged_in = False  # A deadline or another process can act while the prompt is up.
        async for update in updates:
            if update.conversation_id != self.machine.id:
                continue
            event = update.event
            if self._keyboard.prompt and not barged_in:
                barged_in = True
                self._err.say()
            self._view.show(event)
            if (
                isinstance(event, ev.ModelFailed)
                and self._tells_outages
                and event.give_up_at not in (None, self._outage)
            ):
                self._outage = event.give_up_at  # Minutes of silence would look like a hang.
                self._err.say(*wording.describe(event), lead="  ")
            if isinstance(event, ev.TurnEnded):
                self._conclude(event, update.reply.text if update.reply else "")
                if update.reply and (parts := wording.withheld(update.reply.messages)):
                    self._err.say(*parts, lead="  ")
                if update.reply:
                    self._view.sum_up(update.reply.usage, self.machine.usage)
            if barged_in and isinstance(event, ev.StateChanged) and event.chart == "lifecycle":
                barged_in = event.target not in IDLE_STATES
                if not barged_in:
                    self._keyboard.repeat_prompt()
            self._shown = max(self._shown, event.seq)
            self._progress.set()

    def _conclude(self, ending: ev.TurnEnded, answer: str) -> None:
        if ending.error and ending.status is ev.Status.CANCELLED:
            # A deadline that lapses is cancelled too, and that is nobody's failure.
            self.failed |= not ending.message_id.startswith(deadlines.ID_PREFIX)
            self._reported.add(ending.error.message)
            self._err.say((ending.error.message, "yellow"), lead="  ")
        elif ending.error:
            self.report(ending.error.message)
        elif answer and not self._out.is_terminal:
            self._out.write(answer.removesuffix("\n") + "\n")
