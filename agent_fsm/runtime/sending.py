"""The part of a machine that adds to its history, and takes from it."""

from collections.abc import Awaitable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, Unpack

from agent_fsm.agents.overrides import LiveOptions, named_model
from agent_fsm.agents.reply import Reply
from agent_fsm.core import edits
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import Message
from agent_fsm.runtime import inputs
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.delivery import Sender
from agent_fsm.runtime.history import build_history
from agent_fsm.runtime.inputs import MessageOptions
from agent_fsm.runtime.loop import on_host_loop
from agent_fsm.runtime.tickets import Ticket, TurnStream, wait_for_reply, wait_or_withdraw
from agent_fsm.runtime.watching import Watching


class Sending[Output = None](Watching[Output]):
    """Messages, regenerations and edits."""

    @on_host_loop
    async def process_message(self, text: str, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """Send a message and wait for its reply. Cancelling this call cancels that message alone."""
        self._session.refuse_if_caller("process_message()")
        id = inputs.message_id(options.get("message_id"))
        return await wait_or_withdraw(self._session, id, await self._send(id, text, options))

    def ask(self, text: str, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """`process_message` for sync code. It blocks, and any thread may call it."""
        return self.run_sync(self.process_message(text, **options))

    def run_sync[T](self, call: Awaitable[T]) -> T:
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
        live, holder = await self._live_options(options) if options else (None, None)
        has_workflow = self.agent.workflow and session.fit is Fit.OURS
        when_busy = self._position().when_busy if has_workflow else None
        message = inputs.build_message(id, text, options, when_busy=when_busy, holder=holder)
        return await session.send(message, live, self._check_workflow_takes_input)

    async def _live_options(self, options: MessageOptions) -> tuple[LiveOptions | None, str | None]:
        """The options that can't be stored, if there are any, and the name of the host that holds them."""
        session, live = self._session, inputs.live_options(options)
        if live and session.is_dispatched:
            raise InputError(
                "A message's hooks, output type or model object can't travel to a worker. "
                "Give them to the Agent. A model may be given by name."
            )
        if isinstance(model := options.get("model"), str):
            named_model(self.agent.roles, model)  # A name that is wrong is refused now.
        return live, await session.resources.ownership.name() if live else None

    def _check_workflow_takes_input(self) -> None:
        self.agent.roles.in_state(self._conversation.workflow_state)  # It raises if there is none.
        if self.agent.workflow and self._position().has_ended:
            raise self._position().finished_error()

    # Editing.

    @on_host_loop
    async def rewind(self, message_id: str, force: bool = False) -> None:
        """Take a message, and all that followed it, out of the history. The workflow stays as it is.

        Unless forced, raise RewindError if that would pass a side effect, a move or a change to the data.
        """
        inputs.check_id(message_id, "message")
        if not isinstance(force, bool):
            raise InputError(f"force is True or False, not {force!r}.")

        def rewind(conversation: Conversation) -> list[ev.Event]:
            self._session.refuse_if_closing()
            return edits.rewind(conversation, message_id, force=force)

        await self._session.append_input(rewind)

    @on_host_loop
    async def regenerate(self, **options: Unpack[MessageOptions]) -> Reply[Output]:
        """Repeat the last model call, or go on with a turn that failed. `message_id` is this request's own."""
        self._session.refuse_if_caller("regenerate()")
        id = inputs.message_id(options.get("message_id"))
        return await wait_or_withdraw(self._session, id, await self._regenerate(id, options))

    @on_host_loop
    async def submit_regeneration(self, **options: Unpack[MessageOptions]) -> Ticket[Output]:
        """`regenerate`, returning as soon as the request has been accepted."""
        id = inputs.message_id(options.get("message_id"))
        return Ticket(self._session, id, await self._regenerate(id, options))

    def stream_regeneration(self, **options: Unpack[MessageOptions]) -> TurnStream[Output]:
        """`regenerate`, with events and token deltas as `stream` gives them."""
        id = inputs.message_id(options.get("message_id"))
        return TurnStream(self._session, id, partial(self._regenerate, id, options))

    async def _regenerate(self, id: str, options: MessageOptions) -> Sender:
        def check() -> None:
            ledger = self._conversation.ledger
            last = next(filter(None, reversed(ledger.visible.values())), None)
            if last and last.message and last.message.role:  # Its answer would be a new one.
                self._check_workflow_takes_input()

        live, holder = await self._live_options(options)
        return await self._session.send(inputs.build_regeneration(id, options, holder), live, check)

    @on_host_loop
    async def add_message(
        self,
        text: str,
        role: Literal["user", "assistant"] = "user",
        **options: Unpack[inputs.AddedOptions],
    ) -> Ticket[Output]:
        """Add words to the history, in their turn, with no model call.

        If nothing is ahead of them, they are there when this returns. Otherwise, the ticket waits for that.
        """
        session, id = self._session, inputs.message_id(options.get("message_id"))
        sender = await session.send(inputs.build_addition(id, text, role, options))
        current = self._conversation.current
        is_next = id in self._conversation.outcomes or (current and current.message_id == id)
        if is_next and not session.is_caller:
            await wait_for_reply(session, id, sender)
        return Ticket(session, id, sender)

    @on_host_loop
    async def import_history(self, history: Iterable[Message | Mapping[str, Any]]) -> None:
        """Begin a new stored conversation with an existing history."""
        imported = build_history(history)

        def if_empty(conversation: Conversation) -> list[ev.Event]:
            if conversation.changes or conversation.transcript.messages:
                raise InputError(
                    f"Conversation {self.id!r} has already begun, so it can't be given a history."
                )
            return [imported]

        await self._session.append_input(if_empty)
