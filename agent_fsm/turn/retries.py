"""Calling a model once, and what follows when the call fails: a retry, a fallback or the end."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from agent_fsm.core import events as ev
from agent_fsm.core import lifecycle
from agent_fsm.core.errors import Failure, IncompleteAnswerError, ModelError, TransientModelError
from agent_fsm.core.messages import AssistantMessage
from agent_fsm.log import log
from agent_fsm.models.base import Completion, Model, Request, Sink
from agent_fsm.turn import gates
from agent_fsm.turn.metering import metered_call
from agent_fsm.turn.run import Run

_OUTAGE_STATUSES = frozenset({429, 502, 503, 504, 529})
_GATE_SECONDS = 2.0
"""How long a call waits at a gate in Processing. Any longer wait is spent in Error, where it shows."""
_MAX_PROBE_PAUSE = 1.0
_OPENING_TOKENS = 20
"""Some servers count a few output tokens in the event that opens a stream."""
_DAY = 86400.0
_MAX_ORIGINS = 10_000

_answering: set[str | None] = set()
"""The origins that have answered this process."""


async def complete(run: Run, model: Model, request: Request, sink: Sink) -> Completion:
    """One attempt, which a cancel or the turn's time limit interrupts."""
    clock = run.session.clock
    with run.interruptible():
        try:
            gate = gates.find(model, clock)
            if gate and not gate.is_open:
                await _pass(run, gate)
                sink = _FirstWord(sink, partial(_note_answer, run, model))
            completion = await metered_call(run, model, request, sink)
        except gates.HeldBackError:
            raise
        except TransientModelError as error:
            error.is_outage = _is_outage(run, error)
            if error.is_outage or error.retry_after:
                pause = min(2 * run.role.retry.first_wait, _MAX_PROBE_PAUSE)
                gates.find_or_make(model, clock).note_refusal(_caller(run), error, pause)
            raise
        except ModelError:
            _note_answer(run, model)
            raise
        else:
            _note_answer(run, model)
        finally:
            leave_gate(run)
    if completion.message.origin not in _answering:
        if len(_answering) >= _MAX_ORIGINS:
            _answering.pop()
        _answering.add(completion.message.origin)
    return completion


async def wait_to_retry(run: Run, until: float) -> None:
    """Back off. A turn that is waiting out an outage then queues until its call may go."""
    clock, attempts, role = run.session.clock, run.turn.attempts, run.role
    model = role.models[min(attempts.fallbacks, len(role.models) - 1)]
    with run.interruptible():
        gate = gates.find(model, clock)
        await (gate.back_off(until) if gate else clock.sleep_until(until))
        deadline = _give_up_at(run)
        if role.retry.attempts is None and not _models_left(run):
            deadline = clock.now() + role.retry.outage_wait
        gate = gates.find(model, clock)
        if gate and deadline is not None:
            run.ticket = await gate.enter(attempts.failures, deadline)


def leave_gate(run: Run) -> None:
    """Give back the room that the run has beyond a gate, if any."""
    if run.ticket:
        run.ticket.gate.leave(run.ticket)
        run.ticket = None


def record_failure(
    run: Run,
    model: Model,
    request: ev.RequestRecord | None,
    error: ModelError,
    remedy: Sequence[ev.Event],
) -> None:
    """Record a retry or a fallback. If neither applies, record the failure and raise it.

    A `remedy` changes the request, so the same model is tried again at once.
    """
    turn = run.turn
    failure = Failure.of(error)
    wait, give_up_at = (0, None) if remedy else _next_attempt(run, error)
    fallback = None
    models_left = _models_left(run)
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
        failure,
        model.name,
        number,
        error.usage,
        wait,
        fallback,
        give_up_at,
        request,
        message_id=turn.id,
    )
    if wait is None:
        run.record(failed)
        raise error
    fail = lifecycle.fire(run.conversation.state, "fail", message_id=turn.id, error=failure)
    run.record(failed, *remedy, *fail)


def _next_attempt(run: Run, error: ModelError) -> tuple[float | None, float | None]:
    """The seconds until the same model is called again, and when the wait for its outage ends."""
    policy, attempts, is_last = run.role.retry, run.turn.attempts, not _models_left(run)
    if not isinstance(error, TransientModelError):
        return None, None
    if isinstance(error, gates.HeldBackError) and not is_last:
        return None, None
    failures, asked = attempts.failures + 1, error.retry_after or 0
    if is_last and policy.attempts is None:
        return policy.wait(failures, asked, _DAY), None
    if is_last and policy.attempts == "auto" and error.is_outage and policy.outage_wait:
        now = run.session.clock.now()
        give_up_at = _give_up_at(run) or now + policy.outage_wait
        wait = policy.wait(failures, asked, give_up_at - now)
        return wait, None if wait is None else give_up_at
    if _give_up_at(run):  # A server that is coming back may stumble, so its outage is not counted.
        failures -= attempts.outage_failures
    return policy.wait(failures, asked) if policy.allows(failures) else None, None


def _models_left(run: Run) -> Sequence[Model]:
    return run.role.models[run.turn.attempts.fallbacks + 1 :]


def _give_up_at(run: Run) -> float | None:
    """When the turn stops waiting for an outage, if it is waiting for one."""
    attempts = run.turn.attempts
    return attempts.give_up_at if attempts.failures else None


def _is_outage(run: Run, error: TransientModelError) -> bool:
    if error.partial_text or (error.usage.output_tokens or 0) > _OPENING_TOKENS:
        return False  # The server is up, and each further attempt would be paid for.
    if error.unreachable is None:
        return error.status in _OUTAGE_STATUSES
    if error.unreachable in _answering or _give_up_at(run):
        return True
    # After a crash, only the journal knows that the server was answering this turn.
    return any(
        isinstance(message, AssistantMessage) and message.origin == error.unreachable
        for message in run.conversation.transcript.messages[run.turn.start :]
    )


async def _pass(run: Run, gate: gates.Gate) -> None:
    """Get room beyond the gate, unless the wait in Error got some that is still good."""
    deadline = run.session.clock.now() + _GATE_SECONDS
    while not (run.ticket and gate.use(run.ticket)):
        leave_gate(run)
        run.ticket = await gate.enter(run.turn.attempts.failures, deadline)
        if run.ticket is None:
            raise gate.held_back()


def _caller(run: Run) -> tuple[str, str]:
    return run.session.id, run.turn.id


def _note_answer(run: Run, model: Model) -> None:
    if gate := gates.find(model, run.session.clock):
        gate.note_answer(_caller(run))
        leave_gate(run)


class _FirstWord:
    """A sink that tells when an answer begins, so that nobody waits for the end of a long one."""

    def __init__(self, sink: Sink, tell: Callable[[], None]) -> None:
        self._sink = sink
        self._tell: Callable[[], None] | None = tell

    def text(self, delta: str, /) -> None:
        self._begin()
        self._sink.text(delta)

    def reasoning(self, delta: str, /) -> None:
        self._begin()
        self._sink.reasoning(delta)

    def _begin(self) -> None:
        tell, self._tell = self._tell, None
        if tell:
            tell()
