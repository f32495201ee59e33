"""The turn executor. It looks at the fold, does the one thing that is owed, and looks again.

It keeps no position of its own, so resuming after a pause or a crash is the same as going on.
"""

import asyncio
import logging

from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.errors import (
    AgentError,
    CallbackError,
    Failure,
    ModelError,
    ResumeError,
    TurnCancelledError,
    UnknownConversationError,
)
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.log import log
from agent_fsm.runtime import flow
from agent_fsm.runtime.interrupts import Interrupted
from agent_fsm.runtime.model_step import call_model, check_budgets
from agent_fsm.runtime.run import FencedError, Run
from agent_fsm.runtime.tool_step import call_tools, recall_delegates

MAX_CRASHES = 3
"""A turn that has lost this many owners in a row is taken to be what kills them."""


async def execute(run: Run, *, has_live_objects: bool) -> None:
    """Run a turn until it ends, pauses or is taken over."""
    try:
        try:
            await _within_time(run, has_live_objects)
        except (FencedError, UnknownConversationError):
            raise
        except AgentError as error:
            await _give_up(run, error)
        except Exception as error:
            log(logging.ERROR, "turn_broke", exc_info=error)
            broken = AgentError(f"The turn broke on an unexpected {type(error).__name__}.")
            broken.__cause__ = error
            await _give_up(run, broken)
    except FencedError:
        log(logging.WARNING, "turn_taken_over")


async def _within_time(run: Run, has_live_objects: bool) -> None:
    run.check()
    if run.turn.spent.crashes >= MAX_CRASHES:
        raise ResumeError(f"The process died {MAX_CRASHES} times while handling this message, so it was given up.")
    if run.turn.message.holder and not has_live_objects:
        raise ResumeError("This message was sent with hooks, which are gone with their process. Send it again.")
    clock, seconds = run.worker.home.clock, run.agent.limits.seconds
    disarm = None if seconds is None else clock.call_at(run.turn.spent.since + seconds, run.time_out)
    try:
        await _advance(run)
    except Interrupted:
        if run.owns:
            run.check()
    finally:
        if disarm:
            disarm()


async def _advance(run: Run) -> None:
    conversation, turn = run.conversation, run.turn
    run.cast()
    if turn.spent.steps == 0 and turn.message.text is not None:
        await run.hook("turn_start", turn.message.text)
    while run.owns:
        run.check()
        if turn.calls:
            await call_tools(run)
            continue
        run.cast()
        if conversation.state is AgentState.ERROR:
            with run.waiting():
                await run.worker.home.clock.sleep_until(turn.attempts.retry_at)
            await run.begin(*decisions.moves(conversation.state, "retry", message_id=turn.id))
        elif run.agent.workflow and await flow.advance(run):
            await asyncio.sleep(0)  # A loop of code states need never wait for anything else.
        elif not turn.unanswered or (run.role.state and run.role.state.run):
            await run.end(None)
        elif conversation.queue.steering and (steering := _steering(run)):
            check_budgets(run)  # If no model call is left, the message is better off with a turn of its own.
            await _admit(run, steering)
        else:
            try:
                await call_model(run)
            except ModelError as error:
                if not await flow.recover(run, error):
                    raise


def _steering(run: Run) -> ev.MessageAccepted | None:
    """The next message that may join the turn. Tools and hooks go by the turn's metadata, so it must have the same."""
    waiting = run.conversation.queue.steering.values()
    return next((m for m in waiting if not m.move and m.metadata == run.turn.message.metadata), None)


async def _admit(run: Run, message: ev.MessageAccepted) -> None:
    id = message.message_id
    event: ev.Event = ev.MessageJoined(run.turn.id, message_id=id)
    try:
        await run.hook("turn_start", message.text)
    except (CallbackError, TurnCancelledError) as error:
        event = ev.TurnEnded(decisions.status_of(error), Failure.of(error), message_id=id)
    # It may have been withdrawn, or the turn told to stop, in the meantime.
    await run.decide(lambda now: [event] if id in now.queue.steering and not run.told_to_stop else [])


async def _give_up(run: Run, error: AgentError) -> None:
    if not run.owns:
        return
    if run.unsaved:
        await run.record(*run.unsaved())
    await recall_delegates(run, str(error))
    await run.end(error)
