"""One owner's run of one turn: what the executor's parts share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import anyio

from agent_fsm.core import decisions
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, Failure, LimitError, TurnCancelledError
from agent_fsm.core.events import Event, Status
from agent_fsm.core.turn import Turn
from agent_fsm.runtime import user_code
from agent_fsm.runtime.context import Context
from agent_fsm.runtime.hooks import Cancel, Deny, Hooks
from agent_fsm.runtime.journal import Decide
from agent_fsm.runtime.roles import Role, Toolset

if TYPE_CHECKING:
    from agent_fsm.runtime.worker import Worker


class FencedError(Exception):
    """Another owner has taken the turn, so this one must stop without a word."""


class Run:
    """A turn while this process owns it. All of its progress is appended through here."""

    def __init__(self, worker: "Worker", turn: Turn, hooks: tuple[Hooks, ...]) -> None:
        self.worker, self.turn, self.conversation = worker, turn, worker.conversation
        self.agent = worker.agent
        self.role: Role = self.agent._roles[None]
        self.tools: Toolset | None = None
        """The tools that the model was offered in this step."""
        self.scope = anyio.CancelScope()
        self.unsaved: Callable[[], list[Event]] | None = None
        """What the model has said in a call that is under way, should the turn end there."""
        self.ended: tuple[str, ...] = ()
        self.error: AgentError | None = None
        self._epoch, self._hooks = turn.epoch, hooks

    @property
    def owns(self) -> bool:
        """False once the turn has ended, paused or been taken over."""
        return self.conversation.turn is self.turn and self.turn.epoch == self._epoch

    def cast(self) -> None:
        """Take up the agent and the workflow state as they are now. They hold for one step."""
        visit = self.conversation.visit
        self.agent, self.tools = self.worker.agent, None
        self.role = self.agent._role(visit.state if visit else None)

    @property
    def told_to_stop(self) -> bool:
        return self.turn.cancel_reason is not None or self.scope.cancel_called

    def check(self) -> None:
        """Raise if the turn has been told to stop."""
        if self.turn.cancel_reason is not None:
            raise TurnCancelledError(self.turn.cancel_reason)
        if self.scope.cancel_called:
            raise LimitError(f"The turn reached its limit of {self.agent.limits.seconds} seconds.")

    async def decide(self, decide: Decide) -> None:
        """Append progress. It is never interrupted: what has been done must be recorded."""

        def fenced(conversation: Conversation) -> Sequence[Event]:
            if not self.owns:
                raise FencedError
            return decide(conversation)

        with anyio.CancelScope(shield=True):
            await self.worker.drain.persist(fenced)

    async def record(self, *events: Event) -> None:
        """Append what has happened."""
        await self.decide(lambda _: events)

    async def begin(self, *events: Event) -> None:
        """Append what is about to happen, unless the turn has been told to stop."""

        def checked(_: Conversation) -> Sequence[Event]:
            self.check()
            return events

        await self.decide(checked)

    async def end(self, error: AgentError | None, last: Sequence[Event] = ()) -> None:
        """Give the turn its outcome, after some last events. A cancel that has been accepted always wins."""

        def ending(conversation: Conversation) -> list[Event]:
            reason = self.turn.cancel_reason
            self.error = error if reason is None else TurnCancelledError(reason)
            self.ended = (self.turn.id, *self.turn.joined)
            if self.error is None:
                return [*last, *decisions.end(conversation, Status.ANSWERED)]
            status = Status.CANCELLED if isinstance(self.error, TurnCancelledError) else Status.FAILED
            return [*last, *decisions.end(conversation, status, Failure.of(self.error))]

        await self.decide(ending)

    def listeners(self, name: str) -> list[Callable[..., Any]]:
        """The hooks for a point of the turn: the agent's, then the message's."""
        return [function for hooks in self.role.hooks + self._hooks if (function := getattr(hooks, name))]

    async def hook(self, name: str, subject: object, key: str = "") -> Deny | None:
        for function in self.listeners(name):
            verdict = await self.call(f"The {name} hook", function, Context(self, key), subject)
            if isinstance(verdict, Deny) and name == "before_tool":
                return verdict
            if isinstance(verdict, Cancel | Deny):
                raise TurnCancelledError(verdict.reason)
        return None

    async def call(self, what: str, function: Callable[..., Any], *args: object) -> Any:
        """Call the application's code. If it raises, so does this, with a CallbackError."""
        try:
            return await user_code.call(self.worker, function, *args)
        except Exception as error:
            raise user_code.blame(what, error) from error

    async def text(self, what: str, source: str | Callable[[Any], Any]) -> str:
        """Text that is given, or made by a function of the context."""
        return source if isinstance(source, str) else str(await self.call(what, source, Context(self)) or "")
