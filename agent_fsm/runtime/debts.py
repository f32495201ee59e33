"""Deliveries as work in the journal: taking what is owed, and settling it.

Theory of operation: a debt is written in the commit that ends or pauses its message, and settled
after the callback has returned. A crash between the two leaves it owed, so a reply is delivered at
least once. Like a turn, it belongs to the host that took it for as long as that host lives, and
goes through the quarantine if processes keep dying under it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

from agent_fsm.agents.reply import Reply
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.deliveries import Debt
from agent_fsm.core.errors import CallbackError, Failure, ResumeError, StoreError
from agent_fsm.log import log
from agent_fsm.runtime.admission import Permit
from agent_fsm.runtime.assignment import Fit
from agent_fsm.runtime.delivery import Sender
from agent_fsm.runtime.journal import Journal
from agent_fsm.runtime.scheduler import ScheduledSession, Scheduler
from agent_fsm.turn.executor import MAX_CRASHES

_QUARANTINE_SECONDS = 60.0
"""How long a callback that hangs may keep other crashed work waiting."""


class OwingSession(ScheduledSession, Protocol):
    journal: Journal
    scheduler: Scheduler

    @property
    def fit(self) -> Fit: ...

    def reply(self, message_id: str, sender: Sender | None = None) -> Reply[Any]: ...

    def update_pin(self) -> None: ...


@asynccontextmanager
async def taking(session: OwingSession, debt: Debt) -> AsyncIterator[bool]:
    """Say whether this host may call the callback, which it then does inside the block."""
    permit, timer = Permit(), None
    try:
        is_ours = await _take(session, debt, permit)
        if is_ours and debt.unfinished_calls:
            timer = asyncio.get_running_loop().call_later(_QUARANTINE_SECONDS, permit.release_all)
        yield is_ours
    except asyncio.CancelledError:
        # Without this, a few deploys would look like a callback that kills its process.
        with suppress(StoreError):
            await note_failure(session, debt, CallbackError("The callback was stopped by a close."))
        raise
    finally:
        if timer:
            timer.cancel()
        permit.release_all()


async def _take(session: OwingSession, debt: Debt, permit: Permit) -> bool:
    ownership, admission = session.resources.ownership, session.resources.admission
    name, deaths = await ownership.name(), debt.unfinished_calls
    if debt.owner == name:
        return True
    if not await ownership.may_take(session.id, debt.owner):
        return False
    if deaths >= MAX_CRASHES and debt.last_was_alone:
        error = ResumeError(f"The process died {deaths} times while delivering this reply.")
        if await settle(session, debt, Failure.of(error)):
            ids = {"conversation_id": session.id, "turn_id": debt.event.message_id}
            log(logging.ERROR, "delivery_given_up", **ids, error=str(error))
        return False
    if deaths:
        await permit.acquire(admission.quarantine, admission.quarantine_places(deaths))
    owed, alone = debt.event, permit.holds_all_of(admission.quarantine) or None
    started = ev.DeliveryStarted(owed.to, owed.seq, name, alone, message_id=owed.message_id)
    return await session.journal.append(
        lambda batch: debt in batch.conversation.deliveries.debts and batch.add([started])
    )


async def note_failure(session: OwingSession, debt: Debt, error: CallbackError) -> None:
    """Only an owner's first failure is stored, so that a long outage does not fill the journal."""
    owed = debt.event
    if not session.conversation.deliveries.holds(debt):
        return
    name = await session.resources.ownership.name()

    def note(batch: Batch) -> None:
        debts = batch.conversation.deliveries.debts
        if any(
            each.event is owed and each.owner == name and each.unfinished_calls for each in debts
        ):
            failure = Failure.of(error)
            batch.add([ev.DeliveryFailed(owed.to, owed.seq, failure, message_id=owed.message_id)])

    await session.journal.append(note)


async def settle(session: OwingSession, debt: Debt, error: Failure | None = None) -> bool:
    """End a debt, and say whether it was still owed."""
    owed = debt.event

    def end(batch: Batch) -> bool:
        deliveries = batch.conversation.deliveries
        remaining = len(deliveries.debts) - 1
        ended = ev.DeliveryEnded(owed.to, owed.seq, remaining, error, message_id=owed.message_id)
        return deliveries.holds(debt) and batch.add([ended])

    return await session.journal.append(end)
