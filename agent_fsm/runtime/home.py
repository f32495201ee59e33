"""What conversations in one process share: a host's, or a lone machine's and those of the agents that it calls."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import anyio

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.core.errors import ConfigurationError, MachineClosedError
from agent_fsm.log import log
from agent_fsm.runtime.alarm import Alarm
from agent_fsm.runtime.clock import Clock
from agent_fsm.runtime.subscriptions import Feed
from agent_fsm.runtime.tasks import start
from agent_fsm.runtime.worker import Worker
from agent_fsm.stores.base import Notice, Ownership, Store


class Home:
    """Gives one worker for each conversation id, for as long as anything refers to it."""

    feed: Feed | None = None
    slots: anyio.Semaphore | None = None
    closed = False

    def __init__(self, agent: Agent[Any], store: Store, ownership: Ownership, clock: Clock, max_queue: int) -> None:
        check_agent(agent)
        if max_queue < 1:
            raise ConfigurationError("max_queue must be at least 1.")
        self.agent, self.store, self.ownership, self.clock, self.max_queue = agent, store, ownership, clock, max_queue
        self.workers: WeakValueDictionary[str, Worker] = WeakValueDictionary()
        self.pinned: set[Worker] = set()
        self.alarm = Alarm(self)
        self._chores: set[asyncio.Task[None]] = set()

    def new_worker(self, id: str) -> Worker:
        return Worker(id, self)

    async def open(self, id: str) -> Worker:
        """A conversation's worker, up to date with the store. This only reads."""
        if self.closed:
            raise MachineClosedError("The host is closed.")
        if (worker := self.workers.get(id)) is None:
            worker = self.workers[id] = self.new_worker(id)
        if not await worker.journal.is_current():
            await worker.refresh()
        if worker.stopped:  # It had been deleted, so the id is free again.
            return await self.open(id)
        if (visit := worker.conversation.visit) and worker.conversation.parent is None:
            worker.agent._role(visit.state)
        return worker

    def forget(self, worker: Worker) -> None:
        self.pinned.discard(worker)
        if self.workers.get(worker.id) is worker:
            del self.workers[worker.id]

    def hear(self, notice: Notice | None) -> None:
        """Follow a change to the store, or any number that may have been missed."""
        if notice is None:
            for stale in list(self.workers.values()):
                self.spawn(stale.refresh())
            self.alarm.expect(self.clock.now())
            return
        if notice.seq == 0 and self.feed:
            self.feed.forget(notice.id)
        if notice.deadline is not None:
            self.alarm.expect(notice.deadline)
        if (worker := self.workers.get(notice.id)) is None:
            return
        if notice.delta:
            worker.hear(notice.seq, notice.delta)
        elif worker.journal.lags(notice.seq):
            self.spawn(worker.refresh())

    def spawn(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run something in the background until it ends or this closes."""
        task = start(chore, None, self._chore_done)
        self._chores.add(task)
        return task

    def _chore_done(self, task: asyncio.Task[None]) -> None:
        self._chores.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log(logging.ERROR, "background_task_failed", exc_info=error)

    async def close(self, *, cancel: bool) -> None:
        """Close every worker. Linked conversations go last, as the turns that are finishing may need them."""
        try:
            await self._close(
                [worker for worker in self.workers.values() if worker.conversation.parent is None], cancel
            )
        finally:
            self.closed = True
            self.alarm.disarm()
            with anyio.CancelScope(shield=True):
                for worker in (left := list(self.workers.values())):
                    worker.stop(MachineClosedError("The host was closed before this message had an outcome."))
                for worker in left:
                    await worker.join()
                for chore in self._chores:
                    chore.cancel()
                await asyncio.gather(*self._chores, return_exceptions=True)
                await self.ownership.aclose()

    async def _close(self, workers: list[Worker], cancel: bool) -> None:
        for worker in workers:
            worker.closing = True
        async with anyio.create_task_group() as group:
            for worker in workers:
                group.start_soon(partial(worker.close, cancel=cancel))
