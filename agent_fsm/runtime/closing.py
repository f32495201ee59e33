"""Closing a session gracefully: through each `Phase` in turn."""

import asyncio
import logging
from contextlib import suppress

import anyio

from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.errors import AgentError, MachineClosedError, StoreError
from agent_fsm.core.lifecycle import IDLE_STATES
from agent_fsm.log import log
from agent_fsm.runtime.resources import Phase
from agent_fsm.runtime.session import Session


async def close(session: Session, *, cancel: bool) -> None:
    """Drain, then stop. If that is interrupted, what is left is as a crash would leave it."""
    try:
        await drain(session, cancel=cancel)
    finally:
        session.stop(
            MachineClosedError("The machine was closed before this message had an outcome.")
        )
        tasks = [task for task in (session.scheduler.task, *session.delivery.tasks) if task]
        if tasks:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(tasks)


def refuse_input(session: Session) -> None:
    if session.phase is Phase.OPEN:
        session.phase = Phase.DRAINING


async def drain(session: Session, *, cancel: bool) -> None:
    """Take no more input, and finish or cancel what this host has taken on."""
    scheduler, delivery = session.scheduler, session.delivery
    refuse_input(session)
    try:
        await session.journal.wait_for_writes()
        messages = _taken_on(session, cancel=cancel)
        if cancel and messages and session.conversation.state not in IDLE_STATES:
            reason = "The machine was closed."
            await session.append_input(lambda now: decisions.cancel(now, messages, reason))
        for message_id in messages:
            await session.wait_for_reply(message_id)
    except AgentError as error:
        kind = type(error).__name__
        log(logging.WARNING, "closed_with_work_left", conversation_id=session.id, error=kind)
        return
    if session.phase is Phase.DRAINING and not cancel:
        session.phase = Phase.STOPPING
        scheduler.update()
    while (scheduler.task or delivery.is_busy) and not (delivery.fault or cancel):
        await delivery.waiters.wait(None)


def _taken_on(session: Session, *, cancel: bool) -> list[str]:
    # Workers finish its messages, so it has only to cancel those it sent.
    if session.is_dispatched:
        return list(session.delivery.senders) if cancel else []
    return session.conversation.unsettled if session.scheduler.is_active else []


async def release_claims(session: Session) -> None:
    """The session has closed but its host lives on, so tell other hosts not to wait for it."""
    if not session.conversation.unsettled:
        return
    with suppress(StoreError):
        owner = await session.resources.ownership.name()

        def release(batch: Batch) -> None:
            if batch.conversation.is_claimed_by(owner):
                batch.add([ev.ClaimsReleased(owner)])

        await session.journal.append(release)
