import json

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from agent_fsm import (
    Agent,
    AssistantMessage,
    ChatAgentStateMachine,
    ModelError,
    OpenAIChat,
    ToolError,
    Usage,
    errors,
    tool,
)
from agent_fsm.integrations.otel import instrument, uninstrument
from agent_fsm.models.base import Completion
from agent_fsm.testing import call
from tests.support import QUICK, Gate, agent_for, machine_for
from tests.wire_server import WireServer, answer, plain, tool_calls


@pytest.fixture
def traced():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(provider)
    yield provider, exporter.get_finished_spans
    uninstrument()


async def converse(provider):
    tracer = provider.get_tracer("app")

    def look(city: str):
        with tracer.start_as_current_span("query"):
            return "PRIVATE result"

    def refuse():
        raise ToolError("PRIVATE refusal")

    replies = (
        plain(500, "PRIVATE error"),
        tool_calls(("look", '{"city": "PRIVATE"}'), ("refuse", "{}")),
        answer("PRIVATE"),
    )
    with WireServer(*replies) as server, tracer.start_as_current_span("request"):
        model = OpenAIChat("m", base_url=server.url)
        agent = Agent(model, name="guide", instructions="PRIVATE", tools=[look, refuse], retry=QUICK)
        await (machine := ChatAgentStateMachine(agent)).process_message("PRIVATE question")
    return machine


async def test_spans_nest_under_the_callers_with_usage_errors_and_state_changes_and_no_content(traced):
    provider, spans = traced
    machine = await converse(provider)
    names = {span.context.span_id: span.name for span in spans()}
    assert [(s.name, s.parent and names[s.parent.span_id], s.attributes.get("error.type")) for s in spans()] == [
        ("chat m", "invoke_agent guide", "TransientModelError"),
        ("chat m", "invoke_agent guide", None),
        ("query", "execute_tool look", None),
        ("execute_tool look", "invoke_agent guide", None),
        ("execute_tool refuse", "invoke_agent guide", "ToolError"),
        ("chat m", "invoke_agent guide", None),
        ("invoke_agent guide", "request", None),
        ("request", None, None),
    ]
    chat, turn = spans()[-3:-1]
    assert (chat.kind, chat.attributes["gen_ai.provider.name"], chat.attributes["server.address"]) == (
        SpanKind.CLIENT,
        "openai",
        "127.0.0.1",
    )
    assert [span.attributes["gen_ai.usage.input_tokens"] for span in (chat, turn)] == [10, 20]
    assert turn.attributes["gen_ai.conversation.id"] == machine.id
    assert [event.attributes["trigger"] for event in turn.events] == ["enqueue", "dequeue", "fail", "retry", "finish"]
    assert not any("PRIVATE" in span.to_json() for span in spans())


async def test_content_is_there_when_asked_for(traced):
    provider, spans = traced
    instrument(provider, content=True)
    await converse(provider)
    messages = json.loads(spans()[-3].attributes["gen_ai.input.messages"])
    assert [part["type"] for m in messages for part in m["parts"]] == [
        "text",
        *["tool_call"] * 2,
        *["tool_call_response"] * 2,
    ]
    assert spans()[3].attributes["gen_ai.tool.call.result"] == "PRIVATE result"


async def test_a_failed_turn_is_an_error_and_a_paused_one_counts_its_tokens_once(traced):
    _, spans = traced
    machine = machine_for(ModelError("no"), call("pay"), "ok", tools=[tool(lambda: 0, name="pay", needs_approval=True)])
    with pytest.raises(ModelError):
        await machine.process_message("a")
    await machine.approve((await machine.process_message("b")).pending_approvals[0].id)
    turns = [span for span in spans() if span.name == "invoke_agent"]
    assert [span.attributes["agent_fsm.status"] for span in turns] == ["failed", "paused", "answered"]
    assert [span.status.status_code for span in turns] == [StatusCode.ERROR, StatusCode.UNSET, StatusCode.UNSET]
    assert [[event.attributes["trigger"] for event in span.events] for span in turns[1:]] == [
        ["enqueue", "dequeue", "request_approval"],
        ["decide", "finish"],
    ]
    assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in turns[1:]) == machine.usage.input_tokens


async def test_an_agent_used_as_a_tool_nests_under_the_call_and_nothing_is_traced_once_off(traced):
    _, spans = traced
    expert = agent_for("Found.", name="expert").as_tool("ask", "Ask.")
    machine = machine_for(call("ask", task="x"), "ok", "ok", tools=[expert])
    await machine.process_message("go")
    by_name = {span.name: span for span in spans()}
    assert by_name["invoke_agent expert"].parent.span_id == by_name["execute_tool ask"].context.span_id
    count = len(spans())
    uninstrument()
    await machine.process_message("again")
    assert len(spans()) == count


async def test_model_calls_have_metrics_and_the_responses_model_id_and_cache_counts(traced):
    provider, spans = traced
    instrument(provider, MeterProvider([reader := InMemoryMetricReader()]))
    billed = errors.TransientModelError("cut")
    billed.usage = Usage(7)
    whole = Completion(AssistantMessage("ok"), Usage(100, 5, 60, cache_write_tokens=30), "dated", "resp_1")
    await machine_for(billed, whole).process_message("go")
    failed, answered, _ = (span.attributes for span in spans())
    assert failed["gen_ai.usage.input_tokens"] == 7
    assert (answered["gen_ai.response.model"], answered["gen_ai.response.id"]) == ("dated", "resp_1")
    assert [answered[f"gen_ai.usage.cache_{kind}.input_tokens"] for kind in ("read", "creation")] == [60, 30]

    found = {each.name: each for each in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics}
    duration, tokens = found["gen_ai.client.operation.duration"], found["gen_ai.client.token.usage"]
    assert (duration.unit, tokens.unit) == ("s", "{token}")
    common = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "ScriptedModel",
        "gen_ai.request.model": "scripted",
    }
    assert [point.attributes for point in duration.data.data_points] == [
        common | {"error.type": "TransientModelError"},
        common | {"gen_ai.response.model": "dated"},
    ]
    points = tokens.data.data_points
    assert [(p.attributes["gen_ai.token.type"], p.sum) for p in points] == [("input", 7), ("input", 100), ("output", 5)]
    assert (duration.data.data_points[0].explicit_bounds[-1], points[0].explicit_bounds[-1]) == (81.92, 67108864)


async def test_a_failed_tool_has_the_type_of_its_own_error(traced):
    _, spans = traced
    tools = [
        tool(lambda: {}["PRIVATE"], name="broken"),
        tool(Gate().__call__, name="slow", timeout=0.01),
        agent_for(errors.QuotaError("no")).as_tool("ask", "Ask."),
    ]
    await machine_for([call("broken"), call("slow"), call("ask", task="x")], "ok", tools=tools).process_message("go")
    kinds = [span.attributes["error.type"] for span in spans() if span.name.startswith("execute_tool")]
    assert kinds == ["KeyError", "TimeoutError", "QuotaError"]
