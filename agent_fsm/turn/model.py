"""The first half of a step: one model call, and what follows from its reply or its failure."""

from dataclasses import replace
from typing import Any

from pydantic_core import ValidationError

from agent_fsm.agents.memory import Summary, recall
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.errors import (
    ModelError,
    OutputError,
    RefusalError,
)
from agent_fsm.core.messages import AssistantMessage, ToolCall, Usage, well_formed
from agent_fsm.core.refusals import next_trim
from agent_fsm.core.view import estimate_tokens
from agent_fsm.core.workflow.data import describe
from agent_fsm.ids import new_call_id
from agent_fsm.models.base import Completion, Model, Request, usage_before
from agent_fsm.turn.actions import write_answer
from agent_fsm.turn.budgets import bounds_tokens, check_budgets
from agent_fsm.turn.hooks import apply_hooks
from agent_fsm.turn.metering import require_cost, unfinished_usage
from agent_fsm.turn.request import build_request
from agent_fsm.turn.retries import complete, record_failure
from agent_fsm.turn.run import Run
from agent_fsm.turn.summaries import summarise


class _Attempt:
    """The sink of one model call. It emits deltas, and keeps them in case the call is interrupted."""

    __slots__ = (
        "_emit",
        "_reasoning",
        "_run",
        "_started",
        "_text",
        "_turn_id",
        "is_held",
        "model",
        "number",
        "record",
    )

    def __init__(self, run: Run, model: Model, record: ev.RequestRecord | None) -> None:
        self.model = model
        self.record = record
        self.number = run.turn.attempts.made + 1
        self.is_held = bool(run.hooks("hold_answer"))
        """Nothing of the reply may be seen until the hooks have passed it."""
        self._run = run
        self._emit = run.session.emit
        self._turn_id = run.turn.id
        self._started = run.session.clock.now()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        run.written = self.number, self._reasoning, self._text

    def text(self, delta: str, /) -> None:
        if not self.is_held:
            self._text.append(delta)
            self._emit(ev.TextDelta(delta, self.number, message_id=self._turn_id))

    def reasoning(self, delta: str, /) -> None:
        if not self.is_held:
            self._reasoning.append(delta)
            self._emit(ev.ReasoningDelta(delta, self.number, message_id=self._turn_id))

    def release(self, message: AssistantMessage) -> None:
        """Stream a reply that was held, as the hooks have left it."""
        self.is_held = False
        if message.reasoning:
            self.reasoning(message.reasoning)
        if message.text:
            self.text(message.text)

    def responded(self, message: AssistantMessage, **fields: Any) -> ev.ModelResponded:
        seconds = round(self._run.session.clock.now() - self._started, 4)
        fields.update(request=self.record, message_id=self._turn_id)
        return ev.ModelResponded(message, self.model.name, self.number, seconds, **fields)

    def record_interrupted(self, request: Request, reported: Usage) -> None:
        """Keep the text that the user has already seen, which no hook has passed, and the cost."""
        text = self._run.partial_text = well_formed("".join(self._text))
        reasoning = well_formed("".join(self._reasoning))
        usage = unfinished_usage(self._run, self.model, request, reasoning + text, reported)
        if text:
            withheld = bool(self._run.hooks("after_model")) or None
            message = AssistantMessage(
                text, reasoning=reasoning, interrupted=True, withheld=withheld
            )
            self._run.record(self.responded(message, usage=usage))
        elif usage.total_tokens or usage.bill:
            self._run.record(ev.UsageAdded(usage, message_id=self._turn_id))


async def call_model(run: Run) -> None:
    """Make one attempt. A failure that can be retried moves to Error, and any other is raised."""
    turn, role, memory = run.turn, run.role, run.role.memory or run.agent.memory
    check_budgets(run)
    model = role.models[min(turn.attempts.fallbacks, len(role.models) - 1)]
    stand_in = run.session.stand_in
    if isinstance(memory, Summary) and turn.attempts.failures == 0 and not stand_in:
        await summarise(run, memory, model)
    transcript, trims = run.conversation.transcript, turn.attempts.trims
    view = recall(transcript, memory).trimmed(transcript.trim(model.name))
    tried = view.trimmed(transcript.trim_of(trims[-1])) if trims else view
    request, record = await build_request(run, tried, model.name)
    run.raise_if_stopped()
    attempt = _Attempt(run, model, record)
    try:
        completion = await (stand_in.complete if stand_in else complete)(
            run, model, request, attempt
        )
    except ModelError as error:
        if stand_in:
            raise
        if attempt.is_held:
            _drop_models_words(error)
        record_failure(run, model, record, error, next_trim(view, turn, model.name, error))
    except BaseException as stop:
        attempt.record_interrupted(request, usage_before(stop))
        raise
    else:
        if completion:
            await _record_reply(run, attempt, request, completion)


def _drop_models_words(error: ModelError) -> None:
    error.partial_text = ""
    if isinstance(error, RefusalError):
        error.args = ("The model refused.",)


async def _record_reply(
    run: Run, attempt: _Attempt, request: Request, completion: Completion
) -> None:
    """A reply counts only once it has passed the hooks and the output type, so a crash skips neither."""
    message, usage = _with_ids(run, completion.message), completion.usage
    estimate = None
    if usage.total_tokens is None and bounds_tokens(run):
        estimate = estimate_tokens([*request.messages, message]) + len(request.instructions) // 4
    responded = attempt.responded(message, usage=usage, estimated_tokens=estimate)
    if run.hooks("after_model"):
        try:
            passed = await apply_hooks(run, "after_model", message)
        except BaseException:
            stopped = AssistantMessage() if attempt.is_held else message
            run.record(*_rejected(replace(responded, message=replace(stopped, withheld=True))))
            raise
        if passed is not message:
            message = _with_ids(run, passed)
            responded = replace(responded, message=message, edited=True)
    if attempt.is_held:
        attempt.release(message)
    try:
        require_cost(run, attempt.model, usage)
        sequel = _correction(run, message) or write_answer(run, message)
    except Exception:
        run.record(*_rejected(responded))
        raise
    run.record(responded, *sequel)


def _rejected(responded: ev.ModelResponded) -> list[ev.Event]:
    """A reply that was stopped. Its calls are closed with it, so that no crash can let them run."""
    message = replace(responded.message, interrupted=True)
    results = [
        decisions.refusal(call, f"{decisions.TURN_ENDED} first.") for call in message.tool_calls
    ]
    return [
        replace(responded, message=message),
        *(ev.ToolFinished(result, message_id=responded.message_id) for result in results),
    ]


def _with_ids(run: Run, message: AssistantMessage) -> AssistantMessage:
    """Give each call an id of ours, and keep the server's only if nothing else has had it."""
    if not message.tool_calls:
        return message
    used_before = run.conversation.transcript.server_ids
    used_here = set()
    calls = []
    for call in message.tool_calls:
        is_fresh = (
            call.server_id and call.server_id not in used_before and call.server_id not in used_here
        )
        server_id = call.server_id if is_fresh else None
        id = call.id if run.session.stand_in and call.id else new_call_id()
        calls.append(ToolCall(call.name, call.arguments, id, server_id, call.echo))
        used_here.add(call.server_id)
    return replace(message, tool_calls=tuple(calls))


def _correction(run: Run, message: AssistantMessage) -> list[ev.Event]:
    """A prompt that sends an invalid structured answer back. A valid one needs none."""
    shape = run.role.output
    if shape is None or message.tool_calls:
        return []
    try:
        shape.parse_answer(message.text)
        return []
    except ValidationError as error:
        fault = describe(error)
    if run.turn.spent.corrections >= run.agent.limits.output_corrections:
        raise OutputError(
            f"The answer does not fit {shape.schema.name}: {fault}", partial_text=message.text
        )
    text = f"That answer is not valid: {fault}\nAnswer again with only the corrected JSON object."
    return [ev.ModelPrompted(well_formed(text), correction=True, message_id=run.turn.id)]
