"""TemporalHost: a host that appends inputs and follows journals, and leaves every turn to the workers."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from temporalio.client import Client

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.hooks import Hooks
from agent_fsm.core import events as ev
from agent_fsm.core.errors import ConfigurationError, InputError
from agent_fsm.core.lifecycle import IDLE_STATES
from agent_fsm.integrations.temporal.dispatch import Dispatch, NoAlarm
from agent_fsm.runtime import user_code
from agent_fsm.runtime.drain import Sent
from agent_fsm.runtime.home import Home
from agent_fsm.runtime.host import UNFINISHED, AgentHost, Output
from agent_fsm.runtime.journal import Decide
from agent_fsm.runtime.worker import Worker
from agent_fsm.stores.postgres import PostgresStore


class TemporalHost(AgentHost[Output]):
    """An AgentHost whose turns run on `TemporalWorker`s, which must have the same agent and store.

    `temporal` is the server's host:port, or a connected client. Closing leaves accepted messages to the workers.
    """

    def __init__(
        self,
        agent: Agent[Output],
        *,
        store: PostgresStore,
        temporal: str | Client,
        max_idle: int = 1000,
        max_queue: int = 1000,
    ) -> None:
        self._dispatch = Dispatch(store, temporal)
        self._new_home = lambda *settings: _ClientHome(self._dispatch, *settings)
        super().__init__(agent, store=store, max_idle=max_idle, max_queue=max_queue)

    async def _start(self) -> None:
        await self._dispatch.connect()
        await super()._start()

    async def recover(self) -> list[str]:
        """Remind Temporal of every conversation that has work, and return their ids. This does not wait for it."""
        await self._start()
        ids = [info.id async for info in self.archive.scan(UNFINISHED) if info.parent is None]
        for id in ids:
            await self._dispatch.nudge(id)
        return ids


class _ClientHome(Home):
    def __init__(self, dispatch: Dispatch, *settings: Any) -> None:
        super().__init__(*settings)
        self.dispatch, self.alarm = dispatch, NoAlarm(self)

    def new_worker(self, id: str) -> Worker:
        return _Remote(id, self)


class _Remote(Worker):
    """A conversation whose turns run elsewhere."""

    home: _ClientHome

    def __init__(self, id: str, home: _ClientHome) -> None:
        super().__init__(id, home)
        self._calling_back: dict[str, asyncio.Task[None]] = {}

    def engage(self) -> None:
        pass

    async def input(self, decide: Decide) -> bool:
        appended = await super().input(decide)
        # Even if nothing was appended: this may be the second try of a sender who died before this line.
        if self.conversation.state not in IDLE_STATES:
            await self.home.dispatch.nudge(self.id)
        return appended

    async def send(
        self, message: ev.MessageAccepted, hooks: tuple[Hooks, ...], vet: Callable[[], object]
    ) -> Sent | None:
        if hooks:
            raise InputError("A message's hooks can't travel to a Temporal worker. Give them to the Agent.")
        return await super().send(message, hooks, vet)

    def pin(self) -> None:
        if self.own_agent is not None:
            self.own_agent = None
            raise ConfigurationError("Turns run on Temporal workers, with their agent. Change it there.")
        super().pin()

    async def close(self, *, cancel: bool) -> None:
        self.closing = True
        try:
            for message_id in reversed(list(self.drain.sent)) if cancel else ():
                await self.withdraw(message_id, "The machine was closed.")
            await self._called_back()
        finally:
            await super().close(cancel=False)

    # The response callback is here and the turn is not, so the journal is what calls it.

    def _on_events(self, events: Sequence[ev.Event]) -> None:
        turns: dict[int, list[str]] = {}
        for event in events if self.callback else ():
            if type(event) is ev.TurnEnded and (reply := self.reply(event.message_id)).text and not reply.error:
                turns.setdefault(self.conversation.outcomes[event.message_id].start, []).append(event.message_id)
        for ids in turns.values():
            task = self.home.spawn(self._call_back(ids, set(self._calling_back.values())))
            self._calling_back |= dict.fromkeys(ids, task)
        super()._on_events(events)

    async def _call_back(self, ids: list[str], earlier: set[asyncio.Task[None]]) -> None:
        try:
            if earlier:
                await asyncio.wait(earlier)
            if self.callback:
                await user_code.call(self, self.callback, self.reply(ids[-1]))
        except Exception as error:
            user_code.blame("The response callback", error)
        finally:
            for id in ids:
                del self._calling_back[id]
                self.signals.send(id)

    async def _called_back(self) -> None:
        if self._calling_back:
            await asyncio.wait(set(self._calling_back.values()))

    def has_reply(self, message_id: str) -> bool:
        return super().has_reply(message_id) and (message_id not in self._calling_back or self.is_caller)

    async def wait_until_idle(self) -> None:
        await super().wait_until_idle()
        await self._called_back()
