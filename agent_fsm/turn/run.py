"""One host's run of one turn: what the steps share, and how their events reach the journal.

A step `record`s what has happened, and that is committed together with whatever begins next. It is
committed before the application's code is called, before a wait, and before the turn ends. So
nothing outside can act on an event that a crash could still lose.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import count
from typing import Any

from agent_fsm.agents.context import Context, Scope
from agent_fsm.agents.overrides import LiveOptions, output_types, with_overrides
from agent_fsm.agents.prices import Prices
from agent_fsm.agents.roles import Toolset
from agent_fsm.core.batch import Batch, Decide
from agent_fsm.core.errors import AgentError, LimitError, TurnCancelledError
from agent_fsm.core.events import ChildProgressed, Event, KeyUsed, ProgressDelta
from agent_fsm.core.messages import well_formed
from agent_fsm.core.turn import Turn
from agent_fsm.core.view import clip
from agent_fsm.turn import user_code
from agent_fsm.turn.deps import TurnDeps
from agent_fsm.turn.family import Account, Caller
from agent_fsm.turn.gates import Ticket
from agent_fsm.turn.interrupts import Interruptible
from agent_fsm.turn.ports import TurnSession

_PROGRESS_CHARS = 1000
_ACTIONS_IN_A_ROW = 8


class FencedError(Exception):
    """Another host has taken the turn, so this run must stop and write nothing more."""


class Run:
    """A turn, for as long as this host holds its lease."""

    def __init__(
        self,
        session: TurnSession,
        turn: Turn,
        live: LiveOptions | None,
        release_places: Callable[[], None],
    ) -> None:
        self.session = session
        self.release_places = release_places
        """Gives up the turn's room among the host's turns, for good."""
        self.conversation = session.conversation
        self.turn = turn
        self.lease = turn.lease
        self.live = live
        self.agent = session.agent
        self.role = self.agent.roles.own
        caller = session.caller
        self.account = Account(
            self.conversation, turn, self.agent.limits, caller.account if caller else None
        )
        self.root = caller.root if caller else self.conversation
        self.opened = TurnDeps(self.agent.open_deps, session) if self.agent.open_deps else None
        self.tools: Toolset | None = None
        """The tools that the model was offered in this step."""
        self.withdrawn_tools: Collection[str] = ()
        """Those that a hook took out of the request."""
        self.ticket: Ticket | None = None
        """Its room for one call to a model that is in trouble."""
        self.written: tuple[int, Sequence[str], Sequence[str]] = 0, (), ()
        """The latest attempt's number, reasoning and text, for a reader that comes in mid reply."""
        self.partial_text = ""
        self.error: AgentError | None = None
        """The error that ended the turn, with its cause, which the journal does not keep."""
        self._unsaved: list[Sequence[Event] | Decide] = []
        self.commit_lock: asyncio.Lock | None = None
        """Set once calls run side by side. They take turns to commit, also while one is retried."""
        self.on_change: Callable[[], None] | None = None
        """Tells a step that follows the conversation's inputs to look at them again."""
        self._waits: set[Interruptible] = set()
        self._actions = count()
        self._time_limit_error: LimitError | None = None

    def use_current_agent(self) -> None:
        """Take up the agent and the workflow state as they are now. They hold for one step."""
        self.agent = self.session.agent
        self.account.limits = self.agent.limits
        self.role = self.agent.roles.in_state(self.conversation.workflow_state)
        if self.turn.message.overrides or self.live:
            self.role = with_overrides(self.role, self.agent.roles, self.turn.overrides, self.live)
        self.tools = None
        self.withdrawn_tools = ()

    # Children.

    @property
    def deps(self) -> Any:
        """A state's own deps come first, then what was opened for the turn."""
        if self.opened and self.agent.open_deps and self.role.deps is self.agent.deps:
            return self.opened.value
        return self.fixed_deps

    @property
    def fixed_deps(self) -> Any:
        caller = self.session.caller
        return caller.deps if caller and self.role.deps is None else self.role.deps

    @property
    def prices(self) -> Prices:
        caller = self.session.caller
        return {**caller.prices, **self.agent.prices} if caller else self.agent.prices

    def child_id(self, key: str) -> str:
        return f"{self.session.id}/{key}"

    def as_caller(self, child_id: str, task_id: str, progress_id: str) -> Caller:
        self.commit_lock = self.commit_lock or asyncio.Lock()
        return Caller(
            self.account,
            child_id,
            task_id,
            copy_context(),
            partial(self._progress, progress_id),
            self._note_success,
            self.root,
            self.deps,
            self.prices,
        )

    def _note_success(self) -> None:
        if self.turn.crashes.deaths:
            self.record(ChildProgressed(message_id=self.turn.id))
            self.save_soon()

    # Stopping.

    @property
    def owns_turn(self) -> bool:
        """False once the turn has ended, paused or been taken over, or its session has closed."""
        is_current = self.conversation.turn is self.turn and self.turn.lease is self.lease
        return is_current and not self.session.is_closed

    @property
    def stop_error(self) -> AgentError | None:
        """Why the turn must stop, if it has been cancelled or has run out of time."""
        reason = self.turn.cancel_reason
        return self._time_limit_error if reason is None else TurnCancelledError(reason)

    def raise_if_stopped(self) -> None:
        if error := self.stop_error:
            raise error

    def interruptible(self) -> Interruptible:
        """A block that waits for something outside. Only these are cut short when the turn stops."""
        block = Interruptible(self._waits)
        if self.stop_error:
            block.interrupt()
        return block

    def interrupt(self) -> None:
        for block in self._waits:
            block.interrupt()

    def follow(self) -> None:
        """The conversation has changed. Stop waiting, if that calls for it."""
        if self._waits and (self.turn.cancel_reason is not None or not self.owns_turn):
            self.interrupt()
        if self.on_change:
            self.on_change()

    def time_out(self) -> None:
        seconds = self.agent.limits.seconds
        self._time_limit_error = LimitError(f"The turn reached its limit of {seconds} seconds.")
        self.interrupt()

    async def share_loop(self) -> None:
        """A chain of actions that never wait must not starve other tasks, or a cancel."""
        if next(self._actions) % _ACTIONS_IN_A_ROW == 0:
            await asyncio.sleep(0)

    # Writing.

    def record(self, *events: Event) -> None:
        """Note what has happened. It goes into the next commit, whatever else does."""
        self._unsaved.append(events)

    def record_decision(self, decide: Decide) -> None:
        """The same, for events that depend on the conversation as it is at that commit."""
        self._unsaved.append(decide)

    async def commit[T](self, build: Callable[[Batch], T]) -> T:
        """Append what has been recorded, then what `build` adds. A stop does not interrupt this.

        If `build` raises, or clears the batch, what was recorded waits for the next commit.
        """

        def fenced(batch: Batch) -> tuple[T, int]:
            if not self.owns_turn:
                raise FencedError
            for entry in self._unsaved:
                batch.add(entry(batch.conversation) if callable(entry) else entry)
            return build(batch), len(self._unsaved) if batch.events else 0

        lock = self.commit_lock
        if lock:
            await lock.acquire()
        try:
            result, saved = await self.session.commit(fenced)
            del self._unsaved[:saved]
        finally:
            if lock:
                lock.release()
        return result

    async def save(self) -> None:
        """Commit what has been recorded, if anything has."""
        if self._unsaved:
            await self.commit(lambda _: None)

    def save_soon(self) -> None:
        """Save in a task of its own, which nothing cancels. Any thread may call this."""

        async def save() -> None:
            with suppress(FencedError, AgentError):
                # The turn meets the same at its own next commit.
                await self.save()

        self.session.call_soon(lambda: self.session.spawn(save()))

    async def begin(self, decide: Callable[[Batch], Sequence[Event]]) -> None:
        """Commit what is about to happen, unless the turn has been told to stop."""

        def build(batch: Batch) -> None:
            self.raise_if_stopped()
            batch.add(decide(batch))

        await self.commit(build)

    # Calling the application.

    def scope(self, call_id: str = "", origin: Event | None = None) -> Scope:
        return Scope(
            conversation_id=self.session.id,
            conversation=self.conversation,
            root=self.root,
            turn=self.turn,
            workflow=self.agent.workflow,
            output_type=output_types(self.agent.roles, self.turn.message.overrides, self.live),
            deps=self.deps,
            origin=origin or self.turn.message,
            call_id=call_id,
            progress=self._progress,
        )

    def watch_key(self, scope: Scope, name: str) -> None:
        """Record it if an idempotent tool or action relies on its key, which an edit would change."""
        scope.on_key = partial(self.record, KeyUsed(name, message_id=self.turn.id))

    def _progress(self, call_id: str, text: str) -> None:
        """Any thread may call this. What is said after the call or the turn has ended is dropped."""

        def emit() -> None:
            call = self.turn.calls.get(call_id)
            is_running = (call and call.result is None) or call_id in self.turn.branches
            if self.owns_turn and (is_running or not call_id):
                line = well_formed(clip(text, _PROGRESS_CHARS))
                attempt = self.turn.attempts.made + 1
                self.session.emit(ProgressDelta(line, attempt, call_id, message_id=self.turn.id))
                if caller := self.session.caller:
                    caller.progress(line)

        self.session.call_soon(emit)

    def hooks(self, name: str) -> list[Any]:
        """The hooks for a point of the turn: the agent's, then the message's."""
        every = self.role.hooks + self.live.hooks if self.live else self.role.hooks
        return [getattr(hooks, name) for hooks in every if getattr(hooks, name)] if every else []

    def end_hooks(self) -> list[Callable[..., Any]]:
        """The `turn_end` hooks, as functions of the reply. The caller must call them all, in order."""
        hooks: list[Callable[..., Any]] = [
            partial(hook, Context(self.scope())) for hook in self.hooks("turn_end")
        ]
        return [*hooks, self.opened.after_hooks()] if self.opened else hooks

    async def call(self, what: str, function: Callable[..., Any], *args: object) -> Any:
        """Call the application's code. If it raises, so does this, with a CallbackError."""
        await self.save()
        try:
            with self.interruptible():
                result = await user_code.call(self.session, function, *args)
        except Exception as error:
            raise user_code.blame(what, error) from error
        user_code.refuse_template(what, result)
        return result

    async def text(self, what: str, source: str | Callable[[Any], Any]) -> str:
        """Text that is given, or made by a function of the context."""
        if isinstance(source, str):
            return source
        return str(await self.call(what, source, Context(self.scope())) or "")
