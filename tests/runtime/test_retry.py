import pytest

from agent_fsm import (
    Agent,
    AgentError,
    ChatAgentStateMachine,
    ModelError,
    OpenAIChat,
    RetryPolicy,
    TransientModelError,
    errors,
    events,
)
from agent_fsm.testing import FakeClock, ScriptedModel, call
from tests.support import QUICK, journal, machine_for, requests, texts, triggers
from tests.wire_server import HANG, WireServer, answer, chunk, plain, stream, tool_calls


async def test_a_transient_failure_is_a_visible_trip_through_error():
    machine = machine_for(TransientModelError("overloaded"), "Fine.")
    assert (await machine.process_message("Hi")).text == "Fine."
    assert triggers(machine) == ["enqueue", "dequeue", "fail", "retry", "finish"]
    assert str(machine.state_history[2].error) == "TransientModelError: overloaded"


async def test_a_final_failure_raises_to_its_sender_and_the_queue_carries_on():
    machine = machine_for(errors.AuthenticationError("bad key"), "Second.")
    first, second = await machine.submit("one"), await machine.submit("two")
    with pytest.raises(errors.AuthenticationError, match="bad key") as caught:
        await first
    assert texts(caught.value.history) == ["one"]
    assert (await second).text == "Second."
    assert triggers(machine) == ["enqueue", "dequeue", "fail", "recover", "enqueue", "dequeue", "finish"]


async def test_only_the_model_call_repeats_after_a_charge():
    charges = []

    def charge():
        charges.append(1)

    with WireServer(tool_calls(("charge", "{}")), plain(500, "oops"), answer("Paid.")) as server:
        machine = ChatAgentStateMachine(Agent(OpenAIChat("m", base_url=server.url), tools=[charge], retry=QUICK))
        assert (await machine.process_message("pay")).text == "Paid."
    assert charges == [1]
    assert server.requests[1].json == server.requests[2].json


async def test_retries_are_bounded_and_back_off_with_jitter():
    clock = FakeClock()
    model = ScriptedModel([TransientModelError("busy")], repeat=True)
    machine = ChatAgentStateMachine(Agent(model), clock=clock)
    started = clock.now()
    with pytest.raises(TransientModelError):
        await machine.process_message("Hi")
    *waits, last = [event.retry_in for event in await journal(machine, events.ModelFailed)]
    assert len(model.requests) == 4 and last is None
    assert all(ceiling / 2 <= wait < ceiling for wait, ceiling in zip(waits, [0.5, 1, 2], strict=True))
    assert clock.now() - started == pytest.approx(sum(waits), abs=0.001)


async def test_the_count_of_failures_starts_again_after_a_reply():
    busy = [TransientModelError("busy")] * 3
    machine = machine_for(*busy, call("missing"), *busy, "Done.")
    assert (await machine.process_message("Hi")).text == "Done."


async def test_the_servers_wait_is_honoured_up_to_a_cap():
    clock = FakeClock()
    script = [TransientModelError("slow down", retry_after=30), TransientModelError("tomorrow", retry_after=86400)]
    machine = ChatAgentStateMachine(Agent(ScriptedModel(script)), clock=clock)
    started = clock.now()
    with pytest.raises(TransientModelError, match="tomorrow"):
        await machine.process_message("Hi")
    assert 30 <= clock.now() - started <= 33.1


async def test_an_idle_stream_is_retried():
    assert OpenAIChat("m").idle_timeout == 120
    with WireServer(stream(chunk("It"), HANG), answer("Whole.")) as server:
        machine = ChatAgentStateMachine(Agent(OpenAIChat("m", base_url=server.url, idle_timeout=0.3), retry=QUICK))
        assert (await machine.process_message("Hi")).text == "Whole."
    assert texts(machine.history) == ["Hi", "Whole."]


async def test_a_truncated_answer_is_a_failure_that_carries_its_text():
    machine = machine_for(["It is", errors.TruncatedError("too long", partial_text="It is")])
    with pytest.raises(errors.TruncatedError) as caught:
        await machine.process_message("Hi", message_id="1")
    with pytest.raises(errors.TruncatedError) as again:
        await machine.process_message("Hi", message_id="1")
    assert caught.value.partial_text == again.value.partial_text == "It is"
    assert texts(machine.history) == ["Hi"]


async def test_an_exhausted_model_falls_back_visibly_for_the_rest_of_the_turn():
    second = ScriptedModel([errors.QuotaError("no credit")], name="second")
    third = ScriptedModel([call("missing"), "From the third."], name="third")
    retry = RetryPolicy(attempts=2, first_wait=0, fallbacks=[second, third])
    machine = machine_for(*[TransientModelError("busy")] * 2, "From the first.", retry=retry)
    assert (await machine.process_message("a")).text == "From the third."
    failures = [(event.model, event.fallback) for event in await journal(machine, events.ModelFailed)]
    assert failures == [("scripted", None), ("scripted", "second"), ("second", "third")]
    assert (await machine.process_message("b")).text == "From the first."


async def test_a_refusal_is_not_taken_to_another_model():
    machine = machine_for(errors.RefusalError("no"), retry=RetryPolicy(fallbacks=[ScriptedModel([])]))
    with pytest.raises(errors.RefusalError):
        await machine.process_message("a")


async def test_a_model_that_breaks_its_contract_fails_only_its_turn():
    machine = machine_for(KeyError("bug"), "Fine.")
    with pytest.raises(AgentError, match="KeyError") as caught:
        await machine.process_message("a")
    assert isinstance(caught.value.__cause__, KeyError) and not isinstance(caught.value, ModelError)
    assert (await machine.process_message("b")).text == "Fine."
    assert len(requests(machine)) == 2
