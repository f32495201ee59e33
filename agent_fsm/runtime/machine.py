"""ChatAgentStateMachine: one conversation, as the application sees it."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import anyio
from pydantic_core import to_json

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.reply import Reply
from agent_fsm.clock import SYSTEM_CLOCK, Clock
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConfigurationError, InputError
from agent_fsm.core.messages import Message, well_formed
from agent_fsm.core.workflow.parts import plain
from agent_fsm.core.workflow.position import parse_payload
from agent_fsm.ids import new_id
from agent_fsm.runtime import closing, inputs
from agent_fsm.runtime.delivery import Sender
from agent_fsm.runtime.history import build_history
from agent_fsm.runtime.labels import Labelled
from agent_fsm.runtime.loop import on_host_loop
from agent_fsm.runtime.registry import Registry
from agent_fsm.runtime.sending import Sending
from agent_fsm.runtime.session import Session
from agent_fsm.runtime.tickets import Ticket, wait_or_withdraw
from agent_fsm.stores.memory import MemoryStore


class ChatAgentStateMachine[Output = None](Labelled, Sending[Output]):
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

    @classmethod
    def for_session(cls, session: Session) -> ChatAgentStateMachine[Any]:
        """The one machine of a host's session. Applications call `AgentHost.open`."""
        if session.machine is None:
            machine = session.machine = cls.__new__(cls)
            machine._attach(session)
        return session.machine  # type: ignore[no-any-return]

    @on_host_loop
    async def cancel(self, reason: str = "Cancelled.", *, message_id: str | None = None) -> bool:
        """End the current turn, or cancel one message, and leave the rest. With nothing to cancel, return False."""
        id = None if message_id is None else inputs.check_id(message_id, "message")
        return await self._session.cancel(id, reason)

    @on_host_loop
    async def wait_until_idle(self) -> None:
        """Wait until the queue has drained, or the turn has paused for approval."""
        await self._session.wait_until_idle()

    def set_response_callback(self, callback: Callable[[Reply[Output]], object] | None) -> None:
        """Have a sync or async function called with each answer, before its sender gets it. Its errors are logged."""
        if not (callback is None or callable(callback)):
            raise ConfigurationError(f"The response callback must be a function, not {callback!r}.")
        self._session.set_callback(callback)

    # Approvals.

    async def approve(
        self, id: str, *, arguments: Mapping[str, Any] | None = None
    ) -> Reply[Output]:
        """Let a call run, with other arguments if given. The turn goes on once no call is waiting."""
        return await (await self.submit_decision(id, True, arguments=arguments))

    async def deny(self, id: str, reason: str = "") -> Reply[Output]:
        """Refuse a call. The model is told the reason."""
        return await (await self.submit_decision(id, False, reason=reason))

    @on_host_loop
    async def submit_decision(
        self,
        id: str,
        approved: bool,
        *,
        reason: str = "",
        arguments: Mapping[str, Any] | None = None,
    ) -> Ticket[Output]:
        """`approve` or `deny`, returning as soon as the decision is stored. The ticket is the turn's."""
        edited = None if arguments is None else inputs.as_json(arguments, "arguments")
        why = well_formed(str(reason)) or None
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
            decision = ev.ApprovalDecided(id, bool(approved), why, edited, message_id=turn_id)
            events = decisions.decide(conversation, [decision])
            if edited is not None and turn and id in turn.calls:
                tools = self.agent.roles.in_state(conversation.workflow_state).tools
                inputs.check_arguments(tools.by_name.get(turn.calls[id].call.name), edited)
            return events

        await session.append_input(decide)
        return Ticket(session, turn_id, session.delivery.senders.get(turn_id))

    # The workflow.

    @on_host_loop
    async def fire(
        self, trigger: str, payload: object = None, *, message_id: str | None = None
    ) -> Reply[Output]:
        """Take one of the application's transitions, between steps if a turn is running, and wait for what follows."""
        self._session.refuse_if_caller("A move")
        id = inputs.message_id(message_id)
        return await wait_or_withdraw(self._session, id, await self._move(id, trigger, payload))

    @on_host_loop
    async def submit_move(
        self, trigger: str, payload: object = None, *, message_id: str | None = None
    ) -> Ticket[Output]:
        """`fire`, returning as soon as the request has been accepted."""
        id = inputs.message_id(message_id)
        return Ticket(self._session, id, await self._move(id, trigger, payload))

    async def _move(self, id: str, trigger: str, payload: object) -> Sender:
        move = ev.MoveRequest(
            plain(trigger), None if payload is None else inputs.as_json(payload, "payload")
        )

        def check() -> None:
            self._check_workflow_takes_input()
            transition = self._position().choose(trigger, "app")
            if move.payload and transition.payload is None:
                raise InputError(f"The transition '{trigger}' takes no payload.")
            parse_payload(transition, to_json(move.payload or {}))

        message = ev.MessageAccepted(message_id=id, move=move, when_busy="steer")
        return await self._session.send(message, check=check)

    @on_host_loop
    async def start(self, *, redo: bool = False, message_id: str | None = None) -> Reply[Output]:
        """Run the workflow from where it stands, with no message, until it ends or waits for someone.

        With `redo`, an action that was cut off runs again although it is not idempotent.
        """
        self._session.refuse_if_caller("A move")
        id = inputs.message_id(message_id)
        return await wait_or_withdraw(self._session, id, await self._start(id, redo))

    @on_host_loop
    async def submit_start(
        self, *, redo: bool = False, message_id: str | None = None
    ) -> Ticket[Output]:
        """`start`, returning as soon as the request has been accepted."""
        id = inputs.message_id(message_id)
        return Ticket(self._session, id, await self._start(id, redo))

    async def _start(self, id: str, redo: bool) -> Sender:
        overrides = ev.Overrides(redo=True) if redo else None
        message = ev.MessageAccepted(message_id=id, overrides=overrides)
        return await self._session.send(message, check=self._position)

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
