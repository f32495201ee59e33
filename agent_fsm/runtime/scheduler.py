"""When this host runs a conversation's turns.

Theory of operation: a session that has only read its conversation is PASSIVE, and leaves the work
to whoever was given it. An input, a wait or `recover()` activates it. It then runs one task for
each message, in that sender's context, until the conversation is idle.

    PASSIVE --activate--> STANDBY --a message is due--> WAITING --admitted--> RUNNING
       ^                   |  ^                            |                     |
       +--nothing to do----+  +------something else is due-+-------task done-----+

With a dispatcher, only `run_one` leaves PASSIVE, and the end of that task returns to it.
"""

import asyncio
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from agent_fsm.core import decisions
from agent_fsm.core.batch import Batch
from agent_fsm.core.errors import AgentError, MachineClosedError, UnknownConversationError
from agent_fsm.core.lifecycle import IDLE_STATES, AgentState
from agent_fsm.log import bind_ids
from agent_fsm.runtime.admission import MayTake, Permit
from agent_fsm.runtime.delivery import Delivery
from agent_fsm.runtime.loop import HostTask
from agent_fsm.runtime.resources import Resources
from agent_fsm.turn import tracing
from agent_fsm.turn.executor import execute
from agent_fsm.turn.hooks import needs_check
from agent_fsm.turn.interrupts import Interrupted, Interruptible
from agent_fsm.turn.ports import TurnSession
from agent_fsm.turn.run import Run


class Scheduling(Enum):
    PASSIVE = auto()
    STANDBY = auto()
    """It has no task, and starts one as soon as a message is due."""
    WAITING = auto()
    """Its task waits for the turn's owner to die, or for room among the host's turns."""
    RUNNING = auto()


class ScheduledSession(TurnSession, Protocol):
    resources: Resources
    delivery: Delivery

    @property
    def is_dispatched(self) -> bool: ...

    def may_start_turn(self) -> bool: ...

    def stop(self, fault: AgentError) -> None: ...


class _Job(NamedTuple):
    """The turn that is due. If any of this changes while a task waits, it must look again."""

    message_id: str
    claimant: str | None
    is_cancelled: bool


class Scheduler:
    __slots__ = ("_job", "_permit", "_session", "_waits", "run", "state", "task")

    def __init__(self, session: ScheduledSession) -> None:
        self._session = session
        self.reset()

    def reset(self) -> None:
        self.state = Scheduling.PASSIVE
        self.task: HostTask | None = None
        self.run: Run | None = None
        self._job: _Job | None = None
        self._permit = Permit()
        self._waits: set[Interruptible] = set()

    @property
    def is_active(self) -> bool:
        return self.state is not Scheduling.PASSIVE

    @property
    def is_crashing(self) -> bool:
        """Whether its task is being stopped from outside, as at the end of `asyncio.run`."""
        return self.task is not None and (self.task.cancelled() or self.task.cancelled_by_shutdown)

    @property
    def is_pausing(self) -> bool:
        """Whether the turn has paused and its deps are still open. Its sender waits for the close."""
        run = self.run
        if run is None or run.opened is None:
            return False
        return run.opened.is_open and run.conversation.state is AgentState.AWAITING_APPROVAL

    def activate(self) -> None:
        """Work off the conversation's messages, now or as soon as their owner is gone."""
        if self.state is Scheduling.PASSIVE and not self._session.is_dispatched:
            self.state = Scheduling.STANDBY
        self.update()

    def run_one(self, may_take: MayTake) -> None:
        """Run the turn that is due, if the dispatcher still says that this host may take it."""
        job = self._due()
        if job and self.state is Scheduling.PASSIVE:
            self._start(job, may_take)

    def update(self) -> None:
        """The conversation or the session has changed. Start, stop or interrupt as that requires."""
        match self.state:
            case Scheduling.STANDBY:
                self._start_next()
            case Scheduling.WAITING if self._due() != self._job:
                for wait in self._waits:
                    wait.interrupt()
            case Scheduling.RUNNING if self.run:
                self.run.follow()
                if not self.run.turn.crashes.deaths:  # It has made progress, so it is no suspect.
                    self._permit.release(self._session.resources.admission.quarantine)

    def release_places(self) -> None:
        self._permit.release_all()

    def abort(self) -> None:
        if self.task:
            self.task.cancel()
        if self.run:
            self.run.interrupt()  # In case the code that is running swallows the cancellation.

    def _due(self) -> _Job | None:
        conversation = self._session.conversation
        message = conversation.current
        if (
            message is None
            or conversation.state in IDLE_STATES
            or not self._session.may_start_turn()
        ):
            return None
        return _Job(message.message_id, conversation.claimant, conversation.is_being_cancelled)

    def _start_next(self) -> None:
        delivery = self._session.delivery
        if delivery.is_busy:  # The next turn waits for the last one's callback.
            return
        job = self._due()
        if job:
            self._start(job, partial(self._may_take, job))
            return
        # Only this host can go on with a paused message that has them.
        if not delivery.holds_live_options:
            self.state = Scheduling.PASSIVE
        delivery.waiters.wake_all()

    def _start(self, job: _Job, may_take: MayTake) -> None:
        session = self._session
        sender = session.delivery.senders.get(job.message_id)
        session.delivery.fault = None
        self.state = Scheduling.WAITING
        self._job = job
        origin = sender or session.caller
        context = origin.context.copy() if origin else None
        self.task = session.resources.loop.spawn(self._work(job, may_take), context)
        self.task.add_done_callback(self._finished)

    async def _may_take(self, job: _Job) -> bool:
        resources, parent = self._session.resources, self._session.conversation.parent
        if resources.dispatcher is None or parent is None:
            return await resources.ownership.may_take(self._session.id, job.claimant)
        # The dispatcher knows nothing of children, which go wherever their parent's turn is.
        turn = (await resources.open_session(parent)).conversation.turn
        return bool(turn and turn.lease and turn.lease.owner == await resources.ownership.name())

    async def _work(self, job: _Job, may_take: MayTake) -> None:
        session, permit = self._session, self._permit
        bind_ids(session.id, job.message_id)
        try:
            with Interruptible(self._waits):
                owner = await self._wait_for_admission(job, may_take)
            if owner is not None:
                self.state = Scheduling.RUNNING
                await self._run_turn(job, owner)
        except Interrupted:
            pass  # Something else is due now.
        except UnknownConversationError as error:
            session.stop(error)
        finally:
            permit.release_all()

    async def _wait_for_admission(self, job: _Job, may_take: MayTake) -> str | None:
        """Return this host's name once it may take the turn, or None to look again."""
        session = self._session
        admission, retry = session.resources.admission, session.delivery.retry_store
        if self._due() != job:
            return None
        owner = await retry(session.resources.ownership.name)
        if not await retry(may_take):
            if not session.is_dispatched:
                await admission.wait_for_owner(job.claimant, may_take)
            return None
        # A child runs in its parent's places, and a turn that need only be closed needs none.
        if not (job.is_cancelled or session.conversation.parent):
            turn = session.conversation.turn
            deaths = turn.crashes.deaths + (turn.lease is not None) if turn else 0
            if deaths:
                await self._permit.acquire(
                    admission.quarantine, admission.quarantine_places(deaths)
                )
            if admission.turns:
                await self._permit.acquire(admission.turns, 1)
        return owner

    async def _run_turn(self, job: _Job, owner: str) -> None:
        session = self._session
        alone = self._permit.holds_all_of(session.resources.admission.quarantine)

        sender = session.delivery.senders.get(job.message_id)
        live = sender.live if sender else None

        def take(batch: Batch) -> int | None:
            """Return the new lease's epoch."""
            if self._due() != job:
                return None
            checks = needs_check(session.agent, batch.conversation, live)
            batch.add(
                decisions.take(
                    batch.conversation, job.message_id, owner, alone=alone, checks=checks
                )
            )
            return batch.events[-1].seq

        epoch = await session.commit(take)
        turn = session.conversation.turn
        if turn and turn.lease and turn.lease.epoch == epoch:
            self.run = run = Run(session, turn, live, self.release_places)
            try:
                await tracing.tracer.turn(run, execute(run))
            finally:
                if run.opened:
                    session.delivery.waiters.wake_all()

    def _finished(self, task: asyncio.Task[None]) -> None:
        if task is not self.task:  # The host has moved to another loop since.
            return
        session = self._session
        self.task = self.run = self._job = None
        fault = _fault_of(task)
        self.state = Scheduling.PASSIVE if fault or session.is_dispatched else Scheduling.STANDBY
        if fault and not session.is_closed:
            session.delivery.fail(fault)
        self.update()
        session.delivery.waiters.wake(None)


def _fault_of(task: asyncio.Task[None]) -> AgentError | None:
    if task.cancelled():
        return MachineClosedError("The turn's task was stopped. The next input resumes it.")
    error = task.exception()
    if error is None or isinstance(error, AgentError):
        return error
    return AgentError(f"The turn's task broke: {error!r}")
