"""Tasks that outlive the call that starts them."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

_running: set["Task"] = set()


class Task(asyncio.Task[None]):
    outlived_its_loop = False

    def cancel(self, msg: object = None) -> bool:
        # `asyncio.run` cancels what is left while the loop stands still. Nothing else does.
        self.outlived_its_loop |= not self.get_loop().is_running()
        return super().cancel(msg)


def start(work: Coroutine[Any, Any, None], context: Context | None, when_done: Callable[[Task], None]) -> Task:
    """Start a task in the given context or an empty one, never in that of whoever happens to be calling."""

    def done(_: object) -> None:
        _running.discard(task)
        when_done(task)

    # Made directly, so that an application's eager task factory can't run it before it has been recorded.
    task = Task(work, context=Context() if context is None else context, name="agent_fsm")
    _running.add(task)  # The loop holds tasks only weakly.
    task.add_done_callback(done)
    return task
