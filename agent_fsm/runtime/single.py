"""`Agent.run`: one message, in a conversation that nobody keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.reply import Reply
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.ids import new_id
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.runtime.session import Session
from agent_fsm.turn import user_code
from agent_fsm.turn.family import Spending
from agent_fsm.turn.run import Run


async def run_once(agent: Agent[Any], text: str, **options: Any) -> Reply[Any]:
    for waiter in user_code.waiters():
        if stand_in := getattr(waiter, "stand_in", None):
            stand_in.run_agent()
    caller = _calling_run()
    if caller is None:
        return await _answer(ChatAgentStateMachine(agent), text, options)
    machine = ChatAgentStateMachine(agent, clock=caller.session.clock)
    options["message_id"] = options.get("message_id") or new_id()
    with _paid_by(caller, machine._session, options["message_id"]):
        return await _answer(machine, text, options)


async def _answer(machine: ChatAgentStateMachine[Any], text: str, options: Any) -> Reply[Any]:
    try:
        reply = await machine.process_message(text, **options)
    finally:
        await machine.aclose(cancel=True)
    if reply.pending_approvals:
        raise ConfigurationError(
            f"The tool '{reply.pending_approvals[0].name}' needs approval, which run() can't wait "
            "for. Use a ChatAgentStateMachine, as_tool() or a Branch."
        )
    return reply


def _calling_run() -> Run | None:
    """The turn whose tool, hook or action is running now."""
    waiters = user_code.waiters()
    run = waiters[-1].scheduler.run if waiters and isinstance(waiters[-1], Session) else None
    return run if run and run.owns_turn else None


@contextmanager
def _paid_by(caller: Run, session: Session, task_id: str) -> Iterator[None]:
    """Count a conversation's spending toward a turn's. This may be in a sync tool's thread."""

    def report(_: Conversation) -> list[ev.Event]:
        caller.account.clear(session.id)
        total = Spending(session.conversation.usage, session.conversation.tokens)
        return [ev.UsageAdded(total.usage, total.estimate, message_id=caller.turn.id)]

    session.caller = caller.as_caller(session.id, task_id, "")
    try:
        yield
    finally:
        caller.record_decision(report)
        caller.save_soon()
