"""The executor: it asks `next_step` what is to be done, does it, and asks again."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import assert_never

from agent_fsm.agents.context import Context
from agent_fsm.core import decisions, lifecycle, steps
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.errors import (
    AgentError,
    CallbackError,
    LimitError,
    ModelError,
    ResumeError,
    TurnCancelledError,
    UnknownConversationError,
)
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import well_formed
from agent_fsm.core.turn import Check
from agent_fsm.core.workflow.parts import GuardError
from agent_fsm.log import log
from agent_fsm.turn import children, user_code
from agent_fsm.turn.actions import fail_action, run_action
from agent_fsm.turn.branches import run_branches, stop_branches
from agent_fsm.turn.budgets import check_budgets
from agent_fsm.turn.deps import CLOSE_SECONDS, TurnDeps
from agent_fsm.turn.hooks import apply_hooks
from agent_fsm.turn.interrupts import Interrupted, Interruptible
from agent_fsm.turn.model import call_model
from agent_fsm.turn.retries import leave_gate, wait_to_retry
from agent_fsm.turn.run import FencedError, Run
from agent_fsm.turn.subagents import stop_subagents
from agent_fsm.turn.tools import run_tools

MAX_CRASHES = 3
"""A turn is given up once this many processes have died under it, if it was alone in the last."""
_MAX_BATCH = 64
"""A chart that only moves would otherwise fill one batch for ever, and never see a cancel."""
_OPEN_AGAIN = (1, 2, 4, 8, 15, 30)
"""Seconds between a deadline's tries at `open_deps`."""


async def execute(run: Run) -> None:
    """Run a turn until it ends, pauses or is taken over."""
    failure: BaseException | None = None
    try:
        with suppress(FencedError):
            error = await _run_steps(run)
            if error and run.owns_turn:
                await _end_early(run, steps.stop(run.conversation, error))
        failure = run.error
        if run.turn.lease not in (None, run.lease):
            log(logging.WARNING, "turn_taken_over")
            failure = TurnCancelledError("Another host has taken the turn.")
        if run.opened:
            await run.opened.wait_for_hooks()
    except BaseException as stop:
        failure = stop
        raise
    finally:
        if run.opened:
            await run.opened.close(failure)


async def _run_steps(run: Run) -> AgentError | None:
    """Return the error that stops the turn, if one does."""
    seconds = run.agent.limits.seconds
    cancel_timer = None
    if seconds is not None:
        cancel_timer = run.session.clock.call_at(run.turn.spent.since + seconds, run.time_out)
    try:
        await _start(run)
        while run.owns_turn:
            step = await run.commit(partial(_plan, run))
            try:
                await _perform(run, step)
            except LimitError as error:
                await _leave_at_limit(run, step, error)
    except Interrupted:
        return run.stop_error
    except FencedError, UnknownConversationError:
        raise
    except AgentError as error:
        return error
    except Exception as error:
        log(logging.ERROR, "turn_broke", exc_info=error)
        broken = AgentError(f"The turn broke on an unexpected {type(error).__name__}.")
        broken.__cause__ = error
        return broken
    finally:
        leave_gate(run)
        if cancel_timer:
            cancel_timer()
    return None


async def _start(run: Run) -> None:
    turn = run.turn
    is_given_up = turn.crashes.deaths >= MAX_CRASHES and turn.crashes.last_was_alone
    if run.opened and not is_given_up:  # The opening may be what kills the process.
        await _open_deps(run, run.opened)
    run.raise_if_stopped()
    if is_given_up:
        raise ResumeError(
            f"The process died {turn.crashes.deaths} times while handling this message, "
            "so it was given up."
        )
    if turn.message.holder and run.live is None:
        raise ResumeError(
            "This message was sent with hooks, a model or an output type of its own, which are gone "
            "with their process. Send it again."
        )
    run.use_current_agent()
    if turn.check is Check.PENDING:
        await apply_hooks(run, "turn_start", turn.message.text)
        run.record(ev.MessageChecked(message_id=turn.id))


async def _open_deps(run: Run, deps: TurnDeps) -> None:
    """A turn that has only to be closed needs them for nothing but its `turn_end` hooks."""
    if run.stop_error and not run.hooks("turn_end"):
        return
    scope = run.scope()
    scope.deps = run.fixed_deps
    if run.stop_error:
        with Interruptible(set(), after=CLOSE_SECONDS):
            await deps.open(Context(scope))
        return
    with run.interruptible():
        # A deadline whose turn fails is due again at once, so without these waits it would spin.
        tries_again = run.turn.message.is_deadline and not run.session.stand_in
        for seconds in _OPEN_AGAIN if tries_again else ():
            try:
                await deps.open(Context(scope))
                return
            except CallbackError:
                await _wait_unless_needed(run, seconds)
                if run.conversation.queue.waiting:
                    raise
        await deps.open(Context(scope))


async def _wait_unless_needed(run: Run, seconds: float) -> None:
    """Wait without holding up other conversations, or a message to this one."""
    clock, queue, needed = run.session.clock, run.conversation.queue, asyncio.Event()
    run.release_places()
    run.on_change = lambda: needed.set() if queue.waiting else None
    try:
        run.on_change()
        await children.wait(clock, needed, clock.now() + seconds)
    finally:
        run.on_change = None


def _plan(run: Run, batch: Batch) -> steps.Step | None:
    """Add each step that is only events to the batch, and return the first that needs work."""
    recorded = len(batch.events)
    while len(batch.events) < recorded + _MAX_BATCH:
        conversation = batch.conversation
        step = steps.next_step(conversation, run.session.agent.workflow, batch.now)
        if not isinstance(step, steps.End):
            run.raise_if_stopped()
        match step:
            case steps.Move():
                batch.add(step.events)
                continue
            case steps.Append():
                _log_if_guard(step.refusal)
                batch.add(step.events)
                continue
            case steps.End(error=None):
                batch.add(decisions.end(conversation))
                return None
            case steps.RunAction():
                batch.add([step.started(run.turn.id)])
            case steps.RunTools():
                # Commit nothing yet: the model's reply can share a commit with its first call's start.
                batch.clear()
        return step
    return None


async def _perform(run: Run, step: steps.Step | None) -> None:
    if step and not isinstance(step, steps.RunTools | steps.End):
        run.use_current_agent()
    match step:
        case steps.CallModel():
            try:
                await call_model(run)
            except ModelError as error:
                await run.begin(
                    partial(steps.failure_move, workflow=run.agent.workflow, error=error)
                )
        case steps.RunTools():
            await run_tools(run, step.calls)
        case steps.RunAction():
            await run_action(run, step)
            await run.share_loop()
        case steps.FailAction():
            await fail_action(run, step.kind, step.error, step.parent)
        case steps.RunBranches():
            await run_branches(run, step.state)
        case steps.StopBranches():
            await stop_branches(run, "The state was left.")
        case steps.Prompt(state=state):
            text = await run.text(f"The prompt of state '{state.name}'", state.prompt or "")
            run.record(ev.ModelPrompted(well_formed(text), message_id=run.turn.id))
        case steps.Admit():
            await _admit(run, step.message)
        case steps.Wait():
            await wait_to_retry(run, step.until)
            retry = lifecycle.fire(AgentState.ERROR, "retry", message_id=run.turn.id)
            await run.begin(lambda _: retry)
        case steps.End(error=LimitError() as too_many_laps):
            raise too_many_laps
        case steps.End():
            await _end_early(run, step)
        case steps.Move() | steps.Append() | None:  # `_plan` has committed all that there was.
            if run.owns_turn:
                await asyncio.sleep(0)
        case _:
            assert_never(step)


async def _leave_at_limit(run: Run, step: steps.Step | None, error: LimitError) -> None:
    """Take the state's limit transition, or else raise the error to end the turn.

    After the time limit nothing more may run, and an action's timeout is that action's failure.
    """
    if run.stop_error or isinstance(step, steps.RunAction | steps.RunTools):
        raise error
    await stop_branches(run, str(error))
    workflow = run.agent.workflow
    await run.begin(partial(steps.failure_move, workflow=workflow, error=error, by="limit"))


async def _admit(run: Run, message: ev.MessageAccepted) -> None:
    check_budgets(run)  # With no model call left, the message is better off in a turn of its own.
    id = message.message_id
    event: ev.Event = ev.MessageJoined(run.turn.id, message_id=id)
    try:
        await apply_hooks(run, "turn_start", message.text)
    except (CallbackError, TurnCancelledError) as error:
        event = decisions.outcome(id, error)
    # It may have been withdrawn while the hooks ran.
    await run.begin(lambda batch: [event] if id in batch.conversation.queue.steering else [])


async def _end_early(run: Run, step: steps.End) -> None:
    """End the turn with an error. A cancel that has been accepted wins over any other."""
    _log_if_guard(step.error)
    await stop_subagents(run, str(step.error))
    await stop_branches(run, str(step.error))

    def end(batch: Batch) -> None:
        reason = run.turn.cancel_reason
        run.error = step.error if reason is None else TurnCancelledError(reason)
        if run.error and not run.error.partial_text:
            run.error.partial_text = run.partial_text
        batch.add([*step.events, *decisions.end(batch.conversation, run.error)])

    await run.commit(end)


def _log_if_guard(error: AgentError | None) -> None:
    if isinstance(error, GuardError):
        user_code.log_failure("A guard", error.__cause__)
