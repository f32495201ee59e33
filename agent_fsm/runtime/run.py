"""One owner's run of one turn: what the executor's parts share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from agent_fsm.agents.context import Context
from agent_fsm.agents.hooks import Cancel, Deny, Hooks
from agent_fsm.agents.roles import Role, Toolset
from agent_fsm.core import decisions
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, CallbackError, Failure, LimitError, TurnCancelledError
from agent_fsm.core.events import Event, Status
from agent_fsm.core.turn import Turn
from agent_fsm.runtime import user_code
from agent_fsm.runtime.interrupts import Interruptible
from agent_fsm.runtime.journal import Decide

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
        self.unsaved: Callable[[], list[Event]] | None = None
        """What the model has said in a call that is under way, should the turn end there."""
        self.partial_text = ""
        self.ended: tuple[str, ...] = ()
        self.error: AgentError | None = None
        self._epoch, self._hooks = turn.epoch, hooks
        self._waits: set[Interruptible] = set()
        self._out_of_time = False

    @property
    def owns(self) -> bool:
        """False once the turn has ended, paused, been taken over or been dropped."""
        return self.conversation.turn is self.turn and self.turn.epoch == self._epoch and not self.worker.stopped

    def cast(self) -> None:
        """Take up the agent and the workflow state as they are now. They hold for one step."""
        visit = self.conversation.visit
        self.agent, self.tools = self.worker.agent, None
        self.role = self.agent._role(visit.state if visit else None)

    @property
    def told_to_stop(self) -> bool:
        return self.turn.cancel_reason is not None or self._out_of_time

    def waiting(self) -> Interruptible:
        """A block that waits for something outside. Only these are cut short when the turn must stop."""
        block = Interruptible(self._waits)
        if self.told_to_stop and not self.ended:
            block.interrupt()
        return block

    def interrupt(self) -> None:
        for block in self._waits:
            block.interrupt()

    def time_out(self) -> None:
        self._out_of_time = True
        self.interrupt()

    def check(self) -> None:
        """Raise if the turn has been told to stop."""
        if self.turn.cancel_reason is not None:
            raise TurnCancelledError(self.turn.cancel_reason)
        if self._out_of_time:
            raise LimitError(f"The turn reached its limit of {self.agent.limits.seconds} seconds.")

    async def decide(self, decide: Decide) -> None:
        """Append progress. It is never interrupted: what has been done must be recorded."""

        def fenced(conversation: Conversation) -> Sequence[Event]:
            if not self.owns:
                raise FencedError
            return decide(conversation)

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
            self.error.partial_text = self.error.partial_text or self.partial_text
            return [*last, *decisions.end(conversation, decisions.status_of(self.error), Failure.of(self.error))]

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
            if isinstance(verdict, bool | str | type):  # It may well be meant as a refusal.
                kind = type(verdict).__name__
                raise CallbackError(f"The {name} hook returned a {kind}. Return None, Deny(reason) or Cancel(reason).")
        return None

    async def call(self, what: str, function: Callable[..., Any], *args: object) -> Any:
        """Call the application's code. If it raises, so does this, with a CallbackError."""
        try:
            with self.waiting():
                return await user_code.call(self.worker, function, *args)
        except Exception as error:
            raise user_code.blame(what, error) from error

    async def text(self, what: str, source: str | Callable[[Any], Any]) -> str:
        """Text that is given, or made by a function of the context."""
        return source if isinstance(source, str) else str(await self.call(what, source, Context(self)) or "")
