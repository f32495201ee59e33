"""Giving each outcome to the `turn_end` hooks, the machine's callback, and then the sender."""

import contextvars
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from agent_fsm.agents.hooks import Cancel, Deny
from agent_fsm.agents.reply import Reply, has_answer
from agent_fsm.core import events as ev
from agent_fsm.core.deliveries import Debt
from agent_fsm.core.errors import Failure, StoreError
from agent_fsm.log import bind_ids, log
from agent_fsm.runtime import debts
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.debts import OwingSession
from agent_fsm.runtime.delivery import Sender
from agent_fsm.turn import user_code


def hand_on(session: OwingSession, ended: ev.TurnEnded) -> None:
    """A message has just got its outcome, from this host or another."""
    message_id, delivery, run = ended.message_id, session.delivery, session.scheduler.run
    turn_id = session.conversation.outcomes[message_id].turn
    if run and not (run.turn.id == turn_id and run.turn.lease is run.lease):
        run = None
    sender = delivery.senders.pop(message_id, None) or Sender(contextvars.Context())
    if run:
        sender.error, sender.agent = run.error, run.agent
    if sender.live:
        session.update_pin()
    if session.resources.courier:
        session.resources.courier(session, {message_id: sender})
    # The host that ends a turn delivers it. A dispatcher's workers have no machines, so there each
    # host delivers to its own.
    if message_id == turn_id and (run or session.is_dispatched):
        may_hook = not session.is_closed and session.fit is not Fit.NEEDS_SWAP
        hooks = run.end_hooks() if run and may_hook else []
        if hooks or delivery.callback:
            deliver_owed(session, before=ended.seq)
            work = _deliver(session, session.reply(message_id, sender), hooks)
            _start(session, message_id, work, sender.context.copy())
    delivery.waiters.wake(message_id)


def deliver_owed(session: OwingSession, before: float = float("inf")) -> None:
    """Give the machine's callback the answers that no live host is giving to its own."""
    delivery = session.delivery
    if delivery.callback is None or session.is_closed or session.fit is Fit.FOREIGN:
        return
    for debt in session.conversation.deliveries.owed_to("machine"):
        id = debt.event.message_id
        if debt.event.seq < before and not delivery.is_delivering(id):
            _start(session, id, _deliver_late(session, id), contextvars.Context())


def _start(
    session: OwingSession, id: str, work: Coroutine[Any, Any, None], context: contextvars.Context
) -> None:
    context.run(bind_ids, session.id, id)
    task = session.resources.loop.spawn(work, context)
    session.delivery.track(id, task, session.scheduler.update)


async def _deliver(
    session: OwingSession, reply: Reply[Any], hooks: Sequence[Callable[..., object]]
) -> None:
    await session.delivery.wait_in_line()
    callback = session.delivery.callback
    for hook in hooks:
        await _call(session, hook, reply)
    debt = _debt_for(session, reply.message_id)
    if debt and not session.is_dispatched:
        await _pay(session, debt, callback, reply)
        return
    failure = await _answer(session, callback, reply)
    if debt:  # Under a dispatcher every client's callback hears, so none takes the debt first.
        try:
            await debts.settle(session, debt, failure)
        except StoreError as error:
            log(logging.WARNING, "delivery_left_owed", error=str(error))


async def _deliver_late(session: OwingSession, message_id: str) -> None:
    await session.delivery.wait_in_line()
    debt, callback = _debt_for(session, message_id), session.delivery.callback
    if debt and callback:
        await _pay(session, debt, callback, session.reply(message_id))


def _debt_for(session: OwingSession, message_id: str) -> Debt | None:
    owed = session.conversation.deliveries.owed_to("machine")
    return next((debt for debt in owed if debt.event.message_id == message_id), None)


async def _pay(
    session: OwingSession, debt: Debt, callback: Callable[..., object] | None, reply: Reply[Any]
) -> None:
    """The sender and the next turn wait for this, so neither the callback nor the store is retried."""
    try:
        async with debts.taking(session, debt) as is_ours:
            if is_ours:
                await debts.settle(session, debt, await _answer(session, callback, reply))
    except StoreError as error:
        log(logging.WARNING, "delivery_left_owed", error=str(error))


async def _answer(
    session: OwingSession, callback: Callable[..., object] | None, reply: Reply[Any]
) -> Failure | None:
    if callback and has_answer(reply) and not reply.error:
        return await _call(session, callback, reply)
    return None


async def _call(
    session: OwingSession, listener: Callable[..., object], reply: Reply[Any]
) -> Failure | None:
    try:
        verdict = await user_code.call(session, listener, reply)
        if verdict is not reply and isinstance(verdict, Cancel | Deny | Reply):
            raise TypeError("The turn has ended, so what this returned can't be applied.")
    except Exception as error:
        return Failure.of(user_code.blame("A turn_end hook or the response callback", error))
    return None
