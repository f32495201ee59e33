"""All that a turn may ask of the runtime."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.context import Scope
from agent_fsm.agents.reply import Reply
from agent_fsm.clock import Clock
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch, Decide
from agent_fsm.core.conversation import Conversation
from agent_fsm.models.base import Completion, Model, Request, Sink
from agent_fsm.turn.family import Caller


class Child(Protocol):
    """A conversation that serves a tool call or a branch of another."""

    @property
    def conversation(self) -> Conversation: ...

    @property
    def running_task(self) -> asyncio.Task[None] | None: ...

    async def commit[T](self, build: Callable[[Batch], T]) -> T: ...

    async def take_from_parent(self, decide: Decide) -> None: ...

    async def cancel(self, message_id: str, reason: str) -> bool: ...

    async def wait_for_reply(self, message_id: str) -> None: ...

    def reply(self, message_id: str) -> Reply[Any]: ...


class StandIn(Protocol):
    """Answers in place of all that a turn calls outside, but for hooks. A replay has one.

    Each method takes the run, and gives what the function that it stands for would.
    """

    async def complete(
        self, run: Any, model: Model, request: Request, sink: Sink
    ) -> Completion | None:
        """An error is final. None stands for an attempt that was retried."""

    async def run_tool(self, run: Any, item: Any, scope: Scope) -> Any: ...

    async def run_action(self, run: Any, scope: Scope) -> str | None: ...

    async def drive(self, run: Any, task: Any) -> Any: ...

    def stop(self, run: Any, task: Any) -> Any: ...

    def run_agent(self) -> None:
        """A hook is about to call `Agent.run`. Raise if it may not."""


class TurnSession(Protocol):
    """The conversation that a turn runs in."""

    @property
    def stand_in(self) -> StandIn | None: ...

    @property
    def caller(self) -> Caller | None: ...

    @property
    def id(self) -> str: ...

    @property
    def conversation(self) -> Conversation:
        """The fold of all that has been committed."""

    @property
    def agent(self) -> Agent[Any]: ...

    @property
    def clock(self) -> Clock: ...

    @property
    def is_closed(self) -> bool: ...

    async def commit[T](self, build: Callable[[Batch], T]) -> T:
        """Append what `build` adds to a batch, however long the store takes, and return its result."""

    def emit(self, delta: ev.Delta) -> None:
        """Tell subscribers of something that is not stored."""

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call a function on the turn's event loop, from any thread."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run something that may outlast the turn, but not the host."""

    async def open_child(self, agent: Agent[Any], caller: Caller) -> Child: ...
