"""The first half of a step: one model call, and what follows from its reply or its failure."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import ValidationError

from agent_fsm.agents.memory import Summary, estimate_tokens, recall
from agent_fsm.agents.roles import output_instructions
from agent_fsm.agents.schemas import Shape
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.errors import (
    ContextOverflowError,
    Failure,
    IncompleteAnswerError,
    LimitError,
    ModelError,
    OutputError,
)
from agent_fsm.core.messages import AssistantMessage, well_formed
from agent_fsm.core.workflow.data import describe
from agent_fsm.log import log
from agent_fsm.models.base import Completion, Model, Request, Schema
from agent_fsm.runtime import flow, tracing
from agent_fsm.runtime.ids import new_call_id
from agent_fsm.runtime.run import Run
from agent_fsm.runtime.summaries import summarise
from agent_fsm.runtime.tool_step import offered_tools


class _Attempt:
    """The sink of one model call. It publishes deltas, and keeps them in case the call is interrupted."""

    __slots__ = ("_run", "_said", "_started", "_thought", "model", "number")

    def __init__(self, run: Run, model: Model) -> None:
        self._run, self.model, self.number = run, model, run.turn.attempts.made + 1
        self._started = run.worker.home.clock.now()
        self._said: list[str] = []
        self._thought: list[str] = []

    def text(self, delta: str, /) -> None:
        self._said.append(delta)
        self._run.worker.say(ev.TextDelta(delta, self.number, message_id=self._run.turn.id))

    def reasoning(self, delta: str, /) -> None:
        self._thought.append(delta)
        self._run.worker.say(ev.ReasoningDelta(delta, self.number, message_id=self._run.turn.id))

    def responded(self, message: AssistantMessage, **fields: Any) -> ev.ModelResponded:
        seconds = round(self._run.worker.home.clock.now() - self._started, 4)
        return ev.ModelResponded(message, self.model.name, self.number, seconds, message_id=self._run.turn.id, **fields)

    def interrupted(self) -> list[ev.Event]:
        text, reasoning = well_formed("".join(self._said)), well_formed("".join(self._thought))
        self._run.partial_text = text
        return [self.responded(AssistantMessage(text, reasoning=reasoning, interrupted=True))] if text else []


async def call_model(run: Run) -> None:
    """Make one attempt. A failure that can be retried leaves the lifecycle in Error; any other is raised."""
    turn, role, memory = run.turn, run.role, run.agent.memory
    check_budgets(run)
    model = role.models[min(turn.attempts.fallbacks, len(role.models) - 1)]
    if isinstance(memory, Summary) and turn.attempts.failures == 0 and await summarise(run, memory, model):
        check_budgets(run)
    instructions, tools = await _instructions(run), await _tools(run)
    messages, first = recall(run.conversation.transcript, memory, model.name, turn.attempts.trim)
    request = Request(instructions, messages, tools, role.output.schema if role.output else None, role.settings)
    if run.listeners("before_model"):
        await run.hook("before_model", replace(request, messages=tuple(messages)))
    run.check()
    attempt = _Attempt(run, model)
    run.unsaved = attempt.interrupted
    try:
        with run.waiting():
            completion = await tracing.tracer.model(run, model, request, model.complete(request, attempt))
    except ModelError as error:
        run.unsaved = None
        await _failed(run, attempt, error, first)
    else:
        await _responded(run, attempt, request, completion)


def check_budgets(run: Run) -> None:
    spent, limits = run.turn.spent, run.agent.limits
    for used, limit, unit in (
        (spent.steps, run.turn.overrides.max_steps or run.agent.max_steps, "steps (max_steps)"),
        (spent.tokens, limits.tokens, "tokens"),
        (run.conversation.tokens, limits.conversation_tokens, "tokens for the whole conversation"),
    ):
        if limit is not None and used >= limit:
            raise LimitError(f"The turn reached its limit of {limit} {unit}.")


async def _instructions(run: Run) -> str:
    role, replacement = run.role, run.turn.overrides.instructions
    sources = role.instructions if replacement is None else (replacement, *role.instructions[1:])
    parts = [await run.text("The instructions function", source) for source in sources]
    if role.output:
        parts.append(output_instructions(role.output))
    return well_formed("\n\n".join(filter(None, parts)))


async def _tools(run: Run) -> Sequence[Schema]:
    tools = await offered_tools(run)
    if run.turn.spent.corrections and run.turn.spent.corrections >= run.agent.limits.output_corrections:
        return ()  # Many servers enforce an output schema only when no tools are offered, and this is the last try.
    return (*tools.schemas, *flow.offered_moves(run)) if run.role.offers else tools.schemas


async def _responded(run: Run, attempt: _Attempt, request: Request, completion: Completion) -> None:
    message, usage = _with_ids(run, completion.message), completion.usage
    estimate = None
    if usage.total_tokens is None and (run.agent.limits.tokens or run.agent.limits.conversation_tokens):
        estimate = estimate_tokens([*request.messages, message]) + len(request.instructions) // 4
    responded = attempt.responded(message, usage=usage, estimated_tokens=estimate)
    # Nothing is recorded as a reply until it has passed the hooks and the output type, so a crash skips neither.
    run.unsaved = partial(_rejected, responded)
    await run.hook("after_model", message)
    follows = [] if message.tool_calls or run.role.output is None else _checked(run, run.role.output, message)
    run.unsaved = None
    if message.tool_calls or follows or run.agent.workflow:
        await run.record(responded, *follows)
    else:
        await run.end(None, [responded])


def _rejected(responded: ev.ModelResponded) -> list[ev.Event]:
    """A reply that was stopped, with its calls closed in the same append, so that no crash can let them run."""
    message = replace(responded.message, interrupted=True)
    results = (decisions.refusal(call, "Not run: the turn ended first.") for call in message.tool_calls)
    return [
        replace(responded, message=message),
        *(ev.ToolFinished(r, message_id=responded.message_id) for r in results),
    ]


def _with_ids(run: Run, message: AssistantMessage) -> AssistantMessage:
    """Give each call an id of ours, and keep the server's only if nothing else has had it."""
    if not message.tool_calls:
        return message
    used, calls, seen = run.conversation.transcript.server_ids, [], set()
    for call in message.tool_calls:
        fresh = call.server_id and call.server_id not in used and call.server_id not in seen
        calls.append(replace(call, id=new_call_id(), server_id=call.server_id if fresh else None))
        seen.add(call.server_id)
    return replace(message, tool_calls=tuple(calls))


def _checked(run: Run, shape: Shape[Any], message: AssistantMessage) -> list[ev.Event]:
    """Nothing if a structured answer is valid, and otherwise a correction."""
    try:
        shape.parse_answer(message.text)
        return []
    except ValidationError as error:
        fault = describe(error)
    if run.turn.spent.corrections >= run.agent.limits.output_corrections:
        raise OutputError(f"The answer does not fit {shape.schema.name}: {fault}", partial_text=message.text)
    text = f"That answer is not valid: {fault}\nAnswer again with only the corrected JSON object."
    return [ev.ModelPrompted(well_formed(text), correction=True, message_id=run.turn.id)]


async def _failed(run: Run, attempt: _Attempt, error: ModelError, first_shown: int) -> None:
    turn, role, name = run.turn, run.role, attempt.model.name
    failure = Failure.of(error)
    wait, fallback = role.retry.wait(error, turn.attempts.failures), None
    trims: list[ev.Event] = []
    earlier = len(run.conversation.transcript.starts) - 1 - first_shown
    following = role.models[turn.attempts.fallbacks + 1 :]
    if isinstance(error, ContextOverflowError) and earlier > 0:
        wait, trims = 0, [ev.ContextTrimmed(name, first_shown + (earlier + 1) // 2, message_id=turn.id)]
    elif wait is None and following and not isinstance(error, IncompleteAnswerError):
        wait, fallback = 0, following[0].name
    log(logging.WARNING, "model_failed", model=name, error=failure.kind, status=error.status, retry_in=wait)
    failed = ev.ModelFailed(failure, name, attempt.number, error.usage, wait, fallback, message_id=turn.id)
    if wait is None:
        await run.record(failed)
        raise error
    await run.record(
        failed, *trims, *decisions.moves(run.conversation.state, "fail", message_id=turn.id, error=failure)
    )
