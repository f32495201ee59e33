"""ChatAgentStateMachine: one conversation, as the application sees it."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, Unpack

import anyio
from pydantic_core import ValidationError, to_json
from typing_extensions import TypeVar

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.agents.reply import Reply
from agent_fsm.agents.roles import as_hooks
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConfigurationError, IllegalTransitionError, InputError
from agent_fsm.core.lifecycle import LIFECYCLE, AgentState
from agent_fsm.core.messages import Message, Usage, well_formed
from agent_fsm.core.workflow.data import describe
from agent_fsm.core.workflow.definition import Transition
from agent_fsm.runtime import flow, inputs, user_code
from agent_fsm.runtime.clock import SYSTEM_CLOCK, Clock
from agent_fsm.runtime.home import Home
from agent_fsm.runtime.ids import new_id
from agent_fsm.runtime.inputs import MessageOptions
from agent_fsm.runtime.moves import Position, parse_payload
from agent_fsm.runtime.subscriptions import Subscription
from agent_fsm.runtime.tickets import Ticket, TurnStream
from agent_fsm.runtime.worker import Worker
from agent_fsm.stores.memory import MemoryStore

if TYPE_CHECKING:
    from agent_fsm.diagram import Diagram

Output = TypeVar("Output", default=None)


class ChatAgentStateMachine(Generic[Output]):
    """Handles an agent's messages one at a time, in order, and tells subscribers of every move.

    Made directly, it keeps its conversation in memory; `AgentHost.open` gives one that is stored. It runs a
    task only while it has work. `history` is an existing conversation to go on from.
    """

    _alone = True

    def __init__(
        self,
        agent: Agent[Output],
        *,
        history: Iterable[Message | Mapping[str, Any]] = (),
        max_queue: int = 1000,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        store, id = MemoryStore(), new_id()
        home = Home(agent, store, store.ownership(), clock, max_queue)
        self._worker = home.workers[id] = Worker(id, home)
        if history:
            imported = inputs.build_history(history)
            ev.stamp(imported, 1, clock.now())
            store.add(id, [imported])
            self._worker.conversation.apply(imported)

    @classmethod
    def _of(cls, worker: Worker) -> "ChatAgentStateMachine[Any]":
        if worker.facade is None:
            worker.facade = machine = cls.__new__(cls)
            machine._worker, machine._alone = worker, False
        return worker.facade  # type: ignore[no-any-return]

    # Sending.

    async def process_message(self, text: str, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """Send a message and wait for its reply. Cancelling this call cancels that message and no other."""
        self._worker.refuse_if_caller("process_message()")
        return await (await self.submit(text, **options))._reply_or_cancel()

    def ask(self, text: str, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """`process_message` for scripts: it blocks, on an event loop of its own."""
        if asyncio._get_running_loop():
            raise ConfigurationError("ask() would block the running event loop. Use `await process_message(...)`.")
        with vars(self).setdefault("_asking", threading.Lock()):  # A machine is on one loop at a time.
            return asyncio.run(self.process_message(text, **options))

    async def submit(self, text: str, **options: Unpack[MessageOptions]) -> Ticket[Output]:
        """Send a message, and return as soon as it has been accepted."""
        worker, hooks = self._worker, as_hooks(options.get("hooks") or ())
        holder = await worker.home.ownership.name() if hooks else None
        when_busy = self._position().state.when_busy if self.agent.workflow else None
        message = inputs.build_message(text, options, when_busy=when_busy, holder=holder)
        return Ticket(worker, message.message_id, await worker.send(message, hooks, self._refuse_if_finished))

    def stream(self, text: str, **options: Unpack[MessageOptions]) -> TurnStream[Output]:
        """Send a message on entering `async with`, and iterate over its events, with token deltas."""
        id = options["message_id"] = inputs.message_id(options.get("message_id"))
        return TurnStream(self._worker, id, partial(self.submit, text, **options))

    async def import_history(self, history: Iterable[Message | Mapping[str, Any]]) -> None:
        """Begin a new stored conversation with an existing history."""
        imported = inputs.build_history(history)

        def if_empty(conversation: Conversation) -> list[ev.Event]:
            if conversation.seq:
                raise InputError(f"Conversation {self.id!r} has already begun, so it can't be given a history.")
            return [imported]

        await self._worker.input(if_empty)

    async def cancel(self, reason: str = "Cancelled.") -> bool:
        """End the current turn and leave the queue alone. With nothing to cancel, do nothing and return False."""
        return await self._worker.cancel(None, reason)

    async def wait_until_idle(self) -> None:
        """Wait until the queue has drained, or the turn has paused for approval."""
        await self._worker.wait_until_idle()

    # Approvals.

    @property
    def pending_approvals(self) -> tuple[ev.Approval, ...]:
        turn = self._worker.conversation.turn
        return tuple(turn.pending_approvals) if turn else ()

    async def approve(self, id: str, *, arguments: Mapping[str, Any] | None = None) -> Reply[Output]:
        """Let a call run, with other arguments if they are given. The turn goes on once no call is left waiting."""
        edited = None if arguments is None else inputs.as_json(arguments, "arguments")
        return await self._decide(id, True, None, edited)

    async def deny(self, id: str, reason: str = "") -> Reply[Output]:
        """Refuse a call. The model is told the reason."""
        return await self._decide(id, False, well_formed(str(reason)) or None, None)

    async def _decide(self, id: str, approved: bool, reason: str | None, arguments: Any) -> Reply[Output]:
        worker, turn_id = self._worker, ""
        worker.refuse_if_caller("A decision")
        if not isinstance(id, str):
            raise InputError(f"A decision takes an approval's id, such as approval.id, not a {type(id).__name__}.")

        def decide(conversation: Conversation) -> list[ev.Event]:
            nonlocal turn_id
            worker.refuse_if_closing()
            turn_id = conversation.turn.id if conversation.turn else ""
            events = decisions.decide(
                conversation, [ev.ApprovalDecided(id, approved, reason, arguments, message_id=turn_id)]
            )
            if arguments is not None and conversation.turn and (call := conversation.turn.calls.get(id)):
                self._check_arguments(call.call.name, arguments)
            return events

        await worker.input(decide)
        return await Ticket(worker, turn_id, worker.drain.sent.get(turn_id))

    def _check_arguments(self, name: str, arguments: Any) -> None:
        visit = self._worker.conversation.visit
        if tool := self.agent._role(visit.state if visit else None).tools.by_name.get(name):
            try:
                tool.signature.parse(to_json(arguments).decode())
            except ValidationError as error:
                raise InputError(f"The arguments do not fit the tool '{name}'. {describe(error)}") from error
            except Exception as error:
                raise InputError(str(user_code.blame("Validating the arguments", error))) from error

    # The workflow.

    @property
    def workflow_state(self) -> str | None:
        """The name of the current workflow state, or None if the agent has no workflow."""
        return self._position().state.name if self.agent.workflow else None

    @property
    def workflow_data(self) -> Any:
        """A copy of the workflow's data."""
        return self._position().data

    def legal_moves(self, by: Literal["app", "model"] | None = None) -> list[Transition]:
        """The transitions that the application, the model or either may take now."""
        if self.agent.workflow is None:
            return []
        position = self._position()
        return [move for taker in ([by] if by else ["app", "model"]) for move in position.legal(taker)]

    async def fire(self, trigger: str, payload: object = None, *, message_id: str | None = None) -> Reply[Output]:
        """Take one of the application's transitions, between steps if a turn is running, and wait for what follows."""
        move = ev.Move(trigger, None if payload is None else inputs.as_json(payload, "payload"))

        def vet() -> None:
            self._refuse_if_finished()
            transition = self._position().choose(trigger, "app")
            if move.payload and transition.payload is None:
                raise InputError(f"The transition '{trigger}' takes no payload.")
            parse_payload(transition, to_json(move.payload or {}))

        return await self._request(
            ev.MessageAccepted(message_id=inputs.message_id(message_id), move=move, when_busy="steer"), vet
        )

    async def start(self, *, redo: bool = False, message_id: str | None = None) -> Reply[Output]:
        """Run the workflow from where it stands, with no message, until it ends or waits for someone.

        With `redo`, an action that was cut off runs again although it is not idempotent.
        """
        overrides = ev.Overrides(redo=True) if redo else None
        message = ev.MessageAccepted(message_id=inputs.message_id(message_id), overrides=overrides)
        return await self._request(message, self._position)

    async def _request(self, message: ev.MessageAccepted, vet: Callable[[], object]) -> Reply[Output]:
        self._worker.refuse_if_caller("A move")
        ticket: Ticket[Output] = Ticket(self._worker, message.message_id, await self._worker.send(message, (), vet))
        return await ticket._reply_or_cancel()

    def _position(self) -> Position:
        if (workflow := self.agent.workflow) is None:
            raise IllegalTransitionError("The agent has no workflow. Give it one: Agent(..., workflow=Workflow(...)).")
        return Position(workflow, self._worker.conversation)

    def _refuse_if_finished(self) -> None:
        if self.agent.workflow and (state := self._position().state).final:
            raise flow.finished(state)

    # Watching.

    @property
    def id(self) -> str:
        return self._worker.id

    @property
    def agent(self) -> Agent[Output]:
        """Set this to swap the agent, or its tools, from the next step on."""
        return self._worker.agent

    @agent.setter
    def agent(self, agent: Agent[Output]) -> None:
        self._worker.own_agent = check_agent(agent)
        self._worker.pin()

    @property
    def current_state(self) -> AgentState:
        return AgentState.CLOSED if self._worker.shutdown else self._worker.conversation.state

    @property
    def queue_size(self) -> int:
        """How many messages wait, not counting the one that is being handled."""
        return len(self._worker.conversation.queue.waiting)

    @property
    def history(self) -> tuple[Message, ...]:
        """Everything that has been said, whatever the memory policy shows the model."""
        return tuple(self._worker.conversation.transcript.messages)

    @property
    def state_history(self) -> tuple[ev.StateChanged, ...]:
        """Every move so far, on both charts."""
        shutdown = self._worker.shutdown
        return (*self._worker.conversation.changes, *([shutdown] if shutdown else []))

    @property
    def usage(self) -> Usage:
        """The sum over the whole conversation."""
        return self._worker.conversation.usage

    def set_response_callback(self, callback: Callable[[Reply[Output]], object] | None) -> None:
        """Have a sync or async function called with each answer, before its sender gets it. Its errors are logged."""
        if not (callback is None or callable(callback)):
            raise ConfigurationError(f"The response callback must be a function, not {callback!r}.")
        self._worker.callback = callback
        self._worker.pin()

    def subscribe(self, after: int | None = None, *, deltas: bool = False) -> Subscription[ev.Event]:
        """Every event from now on, or from after a sequence number, until the machine is closed."""
        return self._subscribe(None, after, deltas)

    def subscribe_to_state_changes(self, after: int | None = None) -> Subscription[ev.StateChanged]:
        """The same, for moves on either chart alone."""
        return self._subscribe(lambda event: type(event) is ev.StateChanged, after, False)

    def _subscribe(
        self, wants: Callable[[ev.Event], bool] | None, after: int | None, deltas: bool
    ) -> Subscription[Any]:
        worker, seq = self._worker, self._worker.conversation.seq
        if after is not None and not (isinstance(after, int) and 0 <= after <= seq):
            raise InputError(f"Can't subscribe after event {after!r}: this conversation's events are 1 to {seq}.")
        subscription: Subscription[Any] = Subscription(worker.home.store, wants, deltas=deltas, keeps=worker)
        if after is not None and after < seq:
            subscription._owe(worker.id, after + 1, seq)
        worker.feed.add(subscription)
        return subscription

    def diagram(self, chart: Literal["lifecycle", "workflow"] | None = None) -> "Diagram":
        """A chart with the current state and the path taken: the workflow if there is one, else the lifecycle."""
        from agent_fsm.diagram import Diagram

        chart = chart or ("workflow" if self.agent.workflow else "lifecycle")
        path = [change for change in self.state_history if change.chart == chart]
        if chart == "lifecycle":
            return Diagram(LIFECYCLE, self.current_state.value, path)
        return Diagram(self._position().workflow.chart, self.workflow_state, path)

    # Closing.

    async def aclose(self, *, cancel: bool = False) -> None:
        """Take no more messages, finish or cancel those that were accepted, and end the subscriptions."""
        worker = self._worker
        worker.refuse_if_caller("aclose()")
        try:
            await (worker.finish if self._alone else worker.close)(cancel=cancel)
        except asyncio.CancelledError:
            cancel = True  # Nobody could resume what a lone machine leaves.
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await (worker.home.close(cancel=cancel) if self._alone else worker.release())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and not issubclass(kind, Exception)
        with anyio.CancelScope(shield=interrupted):
            await self.aclose(cancel=interrupted)

    def __repr__(self) -> str:
        return f"<ChatAgentStateMachine {self.id!r} {self.current_state}>"
