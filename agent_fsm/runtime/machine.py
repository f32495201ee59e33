"""ChatAgentStateMachine: one conversation, as the application sees it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, Unpack

import anyio
from pydantic_core import to_json
from typing_extensions import TypeVar

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.agents.overrides import named_model
from agent_fsm.agents.reply import Reply
from agent_fsm.clock import SYSTEM_CLOCK, Clock
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConfigurationError, IllegalTransitionError, InputError
from agent_fsm.core.lifecycle import LIFECYCLE, AgentState
from agent_fsm.core.messages import Message, Usage, well_formed
from agent_fsm.core.workflow.parts import Transition
from agent_fsm.core.workflow.position import Position, parse_payload
from agent_fsm.ids import new_id
from agent_fsm.runtime import closing, inputs
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.delivery import Sender
from agent_fsm.runtime.history import build_history
from agent_fsm.runtime.inputs import MessageOptions
from agent_fsm.runtime.loop import on_host_loop
from agent_fsm.runtime.registry import Registry
from agent_fsm.runtime.session import Session
from agent_fsm.runtime.subscriptions import Subscription
from agent_fsm.runtime.tickets import Ticket, TurnStream, wait_for_reply, wait_or_withdraw
from agent_fsm.stores.memory import MemoryStore

if TYPE_CHECKING:
    from agent_fsm.diagram import Diagram

Output = TypeVar("Output", default=None)
T = TypeVar("T")


class ChatAgentStateMachine(Generic[Output]):
    """Handles an agent's messages one at a time, in order, and tells subscribers of every move.

    Made directly, it keeps its conversation in memory; `AgentHost.open` gives one that is stored.
    It runs a task only while it has work. `history` is an existing conversation to go on from.
    """

    _own_registry: Registry | None = None
    """A machine that no host opened is its own host."""

    def __init__(
        self,
        agent: Agent[Output],
        *,
        history: Iterable[Message | Mapping[str, Any]] = (),
        max_queue: int = 1000,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        store = MemoryStore()
        self._own_registry = Registry(agent, store, clock=clock, max_queue=max_queue, private=True)
        self._attach(self._own_registry.session(new_id()))
        if history:
            batch = Batch(self._conversation, clock.now())
            batch.add([build_history(history)])
            store.add(self.id, batch.events)
            self._conversation.apply(batch.events[0])

    def _attach(self, session: Session) -> None:
        self._session = session
        self._conversation = session.conversation
        self._loop = session.resources.loop

    @classmethod
    def for_session(cls, session: Session) -> "ChatAgentStateMachine[Any]":
        """The one machine of a host's session. Applications call `AgentHost.open`."""
        if session.machine is None:
            machine = session.machine = cls.__new__(cls)
            machine._attach(session)
        return session.machine  # type: ignore[no-any-return]

    # Sending.

    @on_host_loop
    async def process_message(self, text: str, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """Send a message and wait for its reply. Cancelling this call cancels that message alone."""
        self._session.refuse_if_caller("process_message()")
        id = inputs.message_id(options.get("message_id"))
        return await wait_or_withdraw(self._session, id, await self._send(id, text, options))

    def ask(self, text: str, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """`process_message` for sync code. It blocks, and any thread may call it."""
        return self.run_sync(self.process_message(text, **options))

    def run_sync(self, call: Awaitable[T]) -> T:
        """Make any other call from sync code, as in `machine.run_sync(machine.approve(id))`."""
        return self._loop.block_on(call)

    @on_host_loop
    async def submit(self, text: str, **options: Unpack[MessageOptions]) -> Ticket[Output]:
        """Send a message, and return as soon as it has been accepted."""
        id = inputs.message_id(options.get("message_id"))
        return Ticket(self._session, id, await self._send(id, text, options))

    def stream(self, text: str, **options: Unpack[MessageOptions]) -> TurnStream[Output]:
        """Send a message on entering `async with`, and iterate over its events, with token deltas."""
        id = inputs.message_id(options.get("message_id"))
        return TurnStream(self._session, id, partial(self._send, id, text, options))

    async def _send(self, id: str, text: str, options: MessageOptions) -> Sender:
        session = self._session
        live = inputs.live_options(options) if options else None
        if live and session.is_dispatched:
            raise InputError(
                "A message's hooks, output type or model object can't travel to a worker. "
                "Give them to the Agent. A model may be given by name."
            )
        if isinstance(model := options.get("model"), str):
            named_model(self.agent.roles, model)  # A name that is wrong is refused now.
        holder = await session.resources.ownership.name() if live else None
        has_workflow = self.agent.workflow and session.fit is Fit.OURS
        when_busy = self._position().when_busy if has_workflow else None
        message = inputs.build_message(id, text, options, when_busy=when_busy, holder=holder)
        return await session.send(message, live, self._check_workflow_takes_input)

    @on_host_loop
    async def import_history(self, history: Iterable[Message | Mapping[str, Any]]) -> None:
        """Begin a new stored conversation with an existing history."""
        imported = build_history(history)

        def if_empty(conversation: Conversation) -> list[ev.Event]:
            if conversation.seq:
                raise InputError(
                    f"Conversation {self.id!r} has already begun, so it can't be given a history."
                )
            return [imported]

        await self._session.append_input(if_empty)

    @on_host_loop
    async def cancel(self, reason: str = "Cancelled.") -> bool:
        """End the current turn and leave the queue alone. With nothing to cancel, return False."""
        return await self._session.cancel(None, reason)

    @on_host_loop
    async def wait_until_idle(self) -> None:
        """Wait until the queue has drained, or the turn has paused for approval."""
        await self._session.wait_until_idle()

    # Approvals.

    @property
    def pending_approvals(self) -> tuple[ev.Approval, ...]:
        turn = self._conversation.turn
        return tuple(turn.pending_approvals) if turn else ()

    async def approve(
        self, id: str, *, arguments: Mapping[str, Any] | None = None
    ) -> Reply[Output]:
        """Let a call run, with other arguments if given. The turn goes on once no call is waiting."""
        edited = None if arguments is None else inputs.as_json(arguments, "arguments")
        return await self._decide(id, True, None, edited)

    async def deny(self, id: str, reason: str = "") -> Reply[Output]:
        """Refuse a call. The model is told the reason."""
        return await self._decide(id, False, well_formed(str(reason)) or None, None)

    @on_host_loop
    async def _decide(
        self, id: str, approved: bool, reason: str | None, arguments: Any
    ) -> Reply[Output]:
        session, turn_id = self._session, ""
        session.refuse_if_caller("A decision")
        if not isinstance(id, str):
            raise InputError(
                f"A decision takes an approval's id, such as approval.id, not a {type(id).__name__}."
            )

        def decide(conversation: Conversation) -> list[ev.Event]:
            nonlocal turn_id
            session.refuse_if_closing()
            session.refuse_if_wrong_agent()
            turn = conversation.turn
            turn_id = turn.id if turn else ""
            decision = ev.ApprovalDecided(id, approved, reason, arguments, message_id=turn_id)
            events = decisions.decide(conversation, [decision])
            if arguments is not None and turn and id in turn.calls:
                tools = self.agent.roles.in_state(conversation.workflow_state).tools
                inputs.check_arguments(tools.by_name.get(turn.calls[id].call.name), arguments)
            return events

        await session.append_input(decide)
        return await wait_for_reply(session, turn_id, session.delivery.senders.get(turn_id))

    # The workflow.

    @property
    def workflow_state(self) -> str | None:
        """The name of the innermost workflow state, or None if the agent has no workflow."""
        return self._position().state.name if self.agent.workflow else None

    @property
    def workflow_path(self) -> tuple[str, ...]:
        """The names of that state's parents, from the outside in, and then its own."""
        return self._position().path if self.agent.workflow else ()

    @property
    def workflow_data(self) -> Any:
        """A copy of the workflow's data."""
        return self._position().data

    def legal_moves(self, by: Literal["app", "model"] | None = None) -> list[Transition]:
        """The transitions that the application, the model or either may take now."""
        if self.agent.workflow is None:
            return []
        position = self._position()
        return [
            move for taker in ([by] if by else ["app", "model"]) for move in position.legal(taker)
        ]

    @on_host_loop
    async def fire(
        self, trigger: str, payload: object = None, *, message_id: str | None = None
    ) -> Reply[Output]:
        """Take one of the application's transitions, between steps if a turn is running, and wait for what follows."""
        move = ev.MoveRequest(
            trigger, None if payload is None else inputs.as_json(payload, "payload")
        )

        def check() -> None:
            self._check_workflow_takes_input()
            transition = self._position().choose(trigger, "app")
            if move.payload and transition.payload is None:
                raise InputError(f"The transition '{trigger}' takes no payload.")
            parse_payload(transition, to_json(move.payload or {}))

        return await self._request(
            ev.MessageAccepted(
                message_id=inputs.message_id(message_id), move=move, when_busy="steer"
            ),
            check,
        )

    @on_host_loop
    async def start(self, *, redo: bool = False, message_id: str | None = None) -> Reply[Output]:
        """Run the workflow from where it stands, with no message, until it ends or waits for someone.

        With `redo`, an action that was cut off runs again although it is not idempotent.
        """
        overrides = ev.Overrides(redo=True) if redo else None
        message = ev.MessageAccepted(message_id=inputs.message_id(message_id), overrides=overrides)
        return await self._request(message, self._position)

    async def _request(
        self, message: ev.MessageAccepted, check: Callable[[], object]
    ) -> Reply[Output]:
        self._session.refuse_if_caller("A move")
        sender = await self._session.send(message, check=check)
        return await wait_or_withdraw(self._session, message.message_id, sender)

    def _position(self) -> Position:
        workflow = self.agent.workflow
        if workflow is None:
            raise IllegalTransitionError(
                "The agent has no workflow. Give it one: Agent(..., workflow=Workflow(...))."
            )
        return Position(workflow, self._conversation)

    def _check_workflow_takes_input(self) -> None:
        self.agent.roles.in_state(self._conversation.workflow_state)  # It raises if there is none.
        if self.agent.workflow and self._position().has_ended:
            raise self._position().finished_error()

    # Watching.

    @property
    def id(self) -> str:
        return self._session.id

    @property
    def agent(self) -> Agent[Output]:
        """Set this to swap the agent, or its tools, from the next step on."""
        return self._session.agent

    @agent.setter
    def agent(self, agent: Agent[Output]) -> None:
        if self._session.is_dispatched:
            raise ConfigurationError("Turns run on workers, with their agent. Change it there.")
        self._session.swap_agent(check_agent(agent))

    @property
    def current_state(self) -> AgentState:
        return AgentState.CLOSED if self._session.publisher.shutdown else self._conversation.state

    @property
    def queue_size(self) -> int:
        """How many messages wait, not counting the one that is being handled."""
        return len(self._conversation.queue.waiting)

    @property
    def history(self) -> tuple[Message, ...]:
        """Everything that has been said, whatever the memory policy shows the model."""
        return tuple(self._conversation.transcript.messages)

    @property
    def state_history(self) -> tuple[ev.StateChanged, ...]:
        """Every move so far, on both charts."""
        shutdown = self._session.publisher.shutdown
        return (*self._conversation.changes, *([shutdown] if shutdown else []))

    @property
    def usage(self) -> Usage:
        """The sum over the whole conversation."""
        return self._conversation.usage

    def set_response_callback(self, callback: Callable[[Reply[Output]], object] | None) -> None:
        """Have a sync or async function called with each answer, before its sender gets it. Its errors are logged."""
        if not (callback is None or callable(callback)):
            raise ConfigurationError(f"The response callback must be a function, not {callback!r}.")
        self._session.set_callback(callback)

    def subscribe(
        self, after: int | None = None, *, deltas: bool = False
    ) -> Subscription[ev.Event]:
        """Every event from now on, or from after a sequence number, until the machine is closed."""
        return self._subscribe(None, after, deltas)

    def subscribe_to_state_changes(self, after: int | None = None) -> Subscription[ev.StateChanged]:
        """The same, for moves on either chart alone."""
        return self._subscribe(lambda event: type(event) is ev.StateChanged, after, False)

    def _subscribe(
        self, wants: Callable[[ev.Event], bool] | None, after: int | None, deltas: bool
    ) -> Subscription[Any]:
        session, seq = self._session, self._conversation.seq
        if after is not None and not (isinstance(after, int) and 0 <= after <= seq):
            raise InputError(
                f"Can't subscribe after event {after!r}: this conversation's events are 1 to {seq}."
            )
        first = (seq if after is None else after) + 1
        subscription: Subscription[Any] = Subscription(
            session.resources.store, self._loop, wants, deltas=deltas, publisher=session
        )

        def attach() -> None:
            if first <= session.conversation.seq:
                subscription.read_from_store(session.id, first, session.conversation.seq)
            session.publisher.feed.add(subscription)

        self._loop.call_soon(attach)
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
        await self._loop.run(partial(self._close, cancel), start=False)

    async def _close(self, cancel: bool) -> None:
        session, registry = self._session, self._own_registry
        session.refuse_if_caller("aclose()")
        try:
            await (closing.drain if registry else closing.close)(session, cancel=cancel)
        except asyncio.CancelledError:
            cancel = True  # Nobody could resume what a lone machine leaves.
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await (
                    registry.close(cancel=cancel) if registry else closing.release_claims(session)
                )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and not issubclass(kind, Exception)
        with anyio.CancelScope(shield=interrupted):
            await self.aclose(cancel=interrupted)

    def __repr__(self) -> str:
        return f"<ChatAgentStateMachine {self.id!r} {self.current_state}>"
