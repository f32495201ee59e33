"""Keeps the SDK clients that we make: one for each endpoint and event loop, closed when that loop shuts down."""

import asyncio
import atexit
import os
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

lazy from openai import AsyncOpenAI

_PAUSE_SECONDS = 0.02
_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


class Pool:
    """One loop's clients. It has no task: the loop finalises a suspended generator when it shuts down."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        open_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self.slots = asyncio.Semaphore(open_files * 3 // 4 if open_files > 0 else 4096)
        """Calls wait here, outside their deadline, where more sockets would exhaust the process's files."""
        self._loop = loop
        self._last_call = loop.time()
        self._clients: dict[weakref.ref[object], AsyncOpenAI] = {}
        self._dropped: list[weakref.ref[object]] = []
        self._keeper = self._keep()

    @classmethod
    async def current(cls) -> Pool:
        loop = asyncio.get_running_loop()
        if (pool := _pools.get(loop)) is None:
            pool = _pools[loop] = cls(loop)
            await anext(pool._keeper)
            for other in list(_pools.values()):
                if other._loop.is_closed():  # Closed by hand, with no shutdown_asyncgens.
                    await other._close()
        last_call, pool._last_call = pool._last_call, loop.time()
        if pool._last_call - last_call > _PAUSE_SECONDS:
            # A loop that was blocked, as by input(), has yet to notice which connections the server closed.
            for _ in range(3):
                await asyncio.sleep(0)
        return pool

    async def client(self, owner: object, make: Callable[[], AsyncOpenAI]) -> AsyncOpenAI:
        # Closing as soon as an owner is collected would need a task, which a stopping loop might never run.
        while self._dropped:
            if dropped := self._clients.pop(self._dropped.pop(), None):
                await dropped.close()
        if (client := self._clients.get(weakref.ref(owner))) is None:
            client = self._clients[weakref.ref(owner, self._dropped.append)] = make()
        return client

    async def _keep(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            await self._close()

    async def _close(self) -> None:
        if _pools.pop(self._loop, None):
            while self._clients:
                await self._clients.popitem()[1].close()


@atexit.register
def _close_the_rest() -> None:
    """Close the pools of loops that were never shut down."""
    for loop, pool in list(_pools.items()):
        with suppress(Exception):
            if loop.is_closed():
                asyncio.run(pool._close())
            elif loop.is_running():
                asyncio.run_coroutine_threadsafe(pool._close(), loop).result(timeout=1)
            else:
                loop.run_until_complete(pool._close())
