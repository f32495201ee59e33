"""OpenTelemetry by the GenAI conventions: spans for turns, model calls and tools, and metrics of model calls."""

import time
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_json

from agent_fsm.core import events as ev
from agent_fsm.core.errors import ModelError
from agent_fsm.core.messages import Message, ToolCall, Usage
from agent_fsm.extras import needs_extra
from agent_fsm.models.base import Completion, Model, Request
from agent_fsm.turn import tracing
from agent_fsm.turn.run import Run

with needs_extra("otel"):
    from opentelemetry import metrics, trace

# The conventions' names for the providers that they know. Any other server is reached through OpenAI's API.
_PROVIDERS = {
    ".anthropic.com": "anthropic",
    ".azure.com": "azure.ai.openai",
    ".deepseek.com": "deepseek",
    ".googleapis.com": "gcp.gemini",
    ".groq.com": "groq",
    ".mistral.ai": "mistral_ai",
}
_SECONDS_BUCKETS = [0.01 * 2**power for power in range(14)]
_TOKEN_BUCKETS = [4**power for power in range(14)]


def instrument(
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    *,
    content: bool = False,
) -> None:
    """Trace every turn in this process. With `content`, spans hold messages, arguments, results and error text."""
    tracer = trace.get_tracer("agent_fsm", tracer_provider=tracer_provider)
    tracing.tracer = _Spans(tracer, metrics.get_meter("agent_fsm", meter_provider=meter_provider), content)


def uninstrument() -> None:
    """Stop tracing."""
    tracing.tracer = tracing.Tracer()


class _Spans(tracing.Tracer):
    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter, content: bool) -> None:
        self._tracer, self._content = tracer, content
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration.",
            explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS,
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )

    async def turn(self, run: Run, work: Awaitable[None]) -> None:
        conversation, turn, before = run.conversation, run.turn, run.turn.spent.usage
        # A turn that pauses or crashes has a span for each stretch, and each span has only its own part.
        is_resumed = turn.spent.steps or turn.crashes.deaths
        since = turn.lease.epoch if turn.lease and is_resumed else turn.message.seq
        if (last := conversation.changes[-1]).chart == "lifecycle" and last.trigger == "decide":
            since = last.seq - 1
        attributes = {"gen_ai.agent.name": run.agent.name or None, "agent_fsm.message.id": turn.id}
        with self._span(run, "invoke_agent", run.agent.name, attributes | _about(run.role.models[0])) as span:
            await work
            for change in reversed(list(takewhile(lambda change: change.seq > since, reversed(conversation.changes)))):
                if change.message_id == turn.id:
                    fields = {name: getattr(change, name) for name in ("chart", "source", "trigger", "target")}
                    fields |= {"error.type": change.error.kind} if change.error else {}
                    span.add_event("agent_fsm.state_changed", fields, int(change.time * 1e9))
            outcome = conversation.outcomes.get(turn.id)
            span.set_attribute("agent_fsm.status", outcome.status.value if outcome else ev.Status.PAUSED.value)
            _set(span, _usage(turn.spent.usage, before))
            if outcome and outcome.error and outcome.status is ev.Status.FAILED:
                self._fail(span, outcome.error.kind, outcome.error.message)

    async def model(self, run: Run, model: Model, request: Request, work: Awaitable[Completion]) -> Completion:
        attributes = {
            "gen_ai.request.temperature": request.settings.temperature,
            "gen_ai.request.max_tokens": request.settings.max_output_tokens,
            "gen_ai.output.type": "json" if request.output else None,
        }
        with self._span(run, "chat", model.name, attributes | _about(model), trace.SpanKind.CLIENT) as span:
            instructions = [{"type": "text", "content": request.instructions}] if request.instructions else None
            if self._content and span.is_recording():
                messages = [_message(message) for message in request.messages]
                _set(
                    span, {"gen_ai.system_instructions": _json(instructions), "gen_ai.input.messages": _json(messages)}
                )
            completion = await self._measured(span, model, work)
            reason = "tool_call" if completion.message.tool_calls else "stop"
            _set(span, {"gen_ai.response.finish_reasons": [reason], "gen_ai.response.id": completion.id})
            if self._content:
                _set(
                    span, {"gen_ai.output.messages": _json([_message(completion.message) | {"finish_reason": reason}])}
                )
            return completion

    async def _measured(self, span: trace.Span, model: Model, work: Awaitable[Completion]) -> Completion:
        """Record a call's duration, and the tokens that it reported even if it failed."""
        attributes = {"gen_ai.operation.name": "chat", **_about(model)}
        started, usage, failure = time.perf_counter(), Usage(), {}
        try:
            completion = await work
            usage, attributes["gen_ai.response.model"] = completion.usage, completion.model
            return completion
        except BaseException as error:
            failure = {"error.type": type(error).__name__}
            usage = error.usage if isinstance(error, ModelError) else usage
            raise
        finally:
            attributes = _known(attributes)
            span.set_attributes(attributes | _usage(usage))
            self._duration.record(time.perf_counter() - started, attributes | failure)
            for kind, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                if count is not None:
                    self._tokens.record(count, attributes | {"gen_ai.token.type": kind})

    async def tool(self, run: Run, call: ToolCall, work: Awaitable[tracing.ToolEnd]) -> tracing.ToolEnd:
        attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.call.arguments": call.arguments if self._content else None,
        }
        with self._span(run, "execute_tool", call.name, attributes) as span:
            result, error_type = await work
            if result and result.is_error:
                self._fail(span, error_type.__name__, result.text)
            elif result and self._content:
                span.set_attribute("gen_ai.tool.call.result", result.text)
            return result, error_type

    @contextmanager
    def _span(
        self,
        run: Run,
        operation: str,
        subject: str,
        attributes: Mapping[str, Any],
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> Iterator[trace.Span]:
        known = _known(attributes) | {"gen_ai.operation.name": operation, "gen_ai.conversation.id": run.session.id}
        # The SDK would record an exception's text, and a server's error may quote the prompt.
        with self._tracer.start_as_current_span(
            f"{operation} {subject}".strip(),
            kind=kind,
            attributes=known,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                self._fail(span, type(error).__name__, str(error))
                raise

    def _fail(self, span: trace.Span, kind: str, message: str) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR, message if self._content else None)


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _set(span: trace.Span, attributes: Mapping[str, Any]) -> None:
    span.set_attributes(_known(attributes))


def _about(model: Model) -> dict[str, Any]:
    url = urlsplit(getattr(model, "origin", ""))
    provider = next((name for host, name in _PROVIDERS.items() if (url.hostname or "").endswith(host)), "openai")
    return {
        "gen_ai.request.model": model.name,
        "gen_ai.provider.name": provider if url.hostname else type(model).__name__,
        "server.address": url.hostname,
        "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
    }


def _usage(usage: Usage, before: Usage = Usage()) -> dict[str, Any]:
    names = {
        "input_tokens": "input_tokens",
        "output_tokens": "output_tokens",
        "cached_tokens": "cache_read.input_tokens",
        "cache_write_tokens": "cache_creation.input_tokens",
        "reasoning_tokens": "reasoning.output_tokens",
    }
    counts = ((name, getattr(usage, field), getattr(before, field)) for field, name in names.items())
    return {f"gen_ai.usage.{name}": count - (earlier or 0) for name, count, earlier in counts if count is not None}


def _message(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [{"type": "text", "content": message.text}] if message.text else []
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": message.text}]
    elif message.role == "assistant":
        parts += [
            {"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments} for c in message.tool_calls
        ]
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str | None:
    return None if value is None else to_json(value).decode()
