"""Calling a model once, and what follows when the call fails: a retry, a fallback or the end."""

import logging
from collections.abc import Sequence

from agent_fsm.core import events as ev
from agent_fsm.core import lifecycle
from agent_fsm.core.errors import Failure, IncompleteAnswerError, ModelError
from agent_fsm.log import log
from agent_fsm.models.base import Completion, Model, Request, Sink
from agent_fsm.turn.metering import metered_call
from agent_fsm.turn.run import Run


async def complete(run: Run, model: Model, request: Request, sink: Sink) -> Completion:
    """One attempt, which a cancel or the turn's time limit interrupts."""
    with run.interruptible():
        return await metered_call(run, model, request, sink)


def record_failure(run: Run, model: Model, error: ModelError, remedy: Sequence[ev.Event]) -> None:
    """Record a retry or a fallback. If neither applies, record the failure and raise it.

    A `remedy` changes the request, so the same model is tried again at once.
    """
    turn, role = run.turn, run.role
    failure = Failure.of(error)
    wait = 0 if remedy else role.retry.wait(error, turn.attempts.failures)
    fallback = None
    models_left = role.models[turn.attempts.fallbacks + 1 :]
    if wait is None and models_left and not isinstance(error, IncompleteAnswerError):
        wait = 0
        fallback = models_left[0].name
    log(
        logging.WARNING,
        "model_failed",
        model=model.name,
        error=failure.kind,
        status=error.status,
        retry_in=wait,
    )
    number = turn.attempts.made + 1
    failed = ev.ModelFailed(
        failure, model.name, number, error.usage, wait, fallback, message_id=turn.id
    )
    if wait is None:
        run.record(failed)
        raise error
    fail = lifecycle.fire(run.conversation.state, "fail", message_id=turn.id, error=failure)
    run.record(failed, *remedy, *fail)
