"""An agent's `open_deps`, held open for one run of a turn.

Theory of operation: it is entered and left in the turn's own task, as cancel scopes and context variables require.
The `turn_end` hooks run in another task, which holds back the sender. So `after_hooks` goes at the end of those
hooks: it tells the turn's task that they are done, and waits for the close.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any
from weakref import WeakSet

from agent_fsm.agents.context import NOT_OPEN, Context
from agent_fsm.core.errors import CallbackError
from agent_fsm.turn import user_code
from agent_fsm.turn.interrupts import Interrupted, Interruptible
from agent_fsm.turn.ports import Child

CLOSE_SECONDS = 30.0
"""How long a close may hold up the conversation. The same goes for an opening that a cancel can't interrupt."""


class TurnDeps:
    def __init__(self, function: Callable[[Context], Any], session: object) -> None:
        self.value: Any = NOT_OPEN
        self.children: WeakSet[Child] = WeakSet()
        """They share the value. After a takeover or a stop, some may still be running."""
        self._function = function
        self._session = session
        self._manager: AbstractAsyncContextManager[Any] | None = None
        self._hooks_done: asyncio.Event | None = None
        self._closed = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._manager is not None

    async def open(self, context: Context) -> None:
        try:
            manager = await user_code.call(self._session, self._function, context)
            if isinstance(manager, AbstractAsyncContextManager):
                self.value = await user_code.call(self._session, manager.__aenter__)
                self._manager = manager
        except Exception as error:
            raise user_code.blame("open_deps", error) from error
        if not self.is_open:
            raise CallbackError(
                f"open_deps returned a {type(manager).__name__}, not an async context manager. "
                "Decorate an async generator with contextlib.asynccontextmanager."
            )

    def after_hooks(self) -> Callable[[object], Any]:
        """One more `turn_end` hook. Once this has been called, the close waits for that hook."""
        done = self._hooks_done = asyncio.Event()

        async def wait_for_close(_: object) -> None:
            done.set()
            await self._closed.wait()

        return wait_for_close

    async def wait_for_hooks(self) -> None:
        if self._hooks_done:
            await self._hooks_done.wait()

    async def _wait_for_children(self) -> None:
        running = [task for child in self.children if (task := child.running_task)]
        if running:
            await asyncio.wait(running, timeout=CLOSE_SECONDS)

    async def close(self, failure: BaseException | None) -> None:
        """The turn's outcome is stored by now, so an error here is only logged, and none can be suppressed."""
        try:
            if self._manager:
                details = (
                    (type(failure), failure, failure.__traceback__)
                    if failure
                    else (None, None, None)
                )
                await self._wait_for_children()
                with Interruptible(set(), after=CLOSE_SECONDS):
                    await user_code.call(self._session, self._manager.__aexit__, *details)
        except Interrupted:
            user_code.log_failure(
                "Closing open_deps", TimeoutError(f"It took over {CLOSE_SECONDS} seconds.")
            )
        except Exception as error:
            if error is not failure:
                user_code.log_failure("Closing open_deps", error)
        finally:
            self.value, self._manager = NOT_OPEN, None
            self._closed.set()
