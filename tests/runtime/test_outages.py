import asyncio
import os
import warnings

import pytest

from agent_fsm import (
    Agent,
    AgentHost,
    AgentState,
    ChatAgentStateMachine,
    Limits,
    MemoryStore,
    OpenAIChat,
    RetryPolicy,
    TransientModelError,
    errors,
    events,
)
from agent_fsm.cli.wording import describe, moment
from agent_fsm.testing import FakeClock, ScriptedModel, call
from tests.support import Gate, journal, triggers, until
from tests.wire_server import Reply, WireServer, answer, chunk, plain, stream, tool_calls

GARBAGE = Reply(["not HTTP\r\n\r\n"], status=None)
"""What a client can't tell from no response."""


def down(status=503, **fields):
    return TransientModelError("down", status=status, **fields)


def machine_on(model, clock=None, **settings):
    return ChatAgentStateMachine(Agent(model, **settings), clock=clock or FakeClock())


class StillClock(FakeClock):
    """Backoff waits for `advance` too."""

    async def sleep_until(self, when):
        woken = asyncio.Event()
        cancel = self.call_at(when, woken.set)
        try:
            await woken.wait()
        finally:
            cancel()

    async def run(self, seconds, step=0.25):
        for _ in range(round(seconds / step)):
            await settle()
            await self.advance(step)
        await settle()


async def settle():
    """With no socket or thread in use, all that can happen does so within these passes of the loop."""
    for _ in range(40):
        await asyncio.sleep(0)


class Service:
    """A model that many conversations share. `line` is what it does with each call."""

    def __init__(self, line):
        self.line, self.clock = line, StillClock()
        self.model = ScriptedModel([lambda _: self.line], repeat=True)
        self.machines = []

    @property
    def calls(self):
        return len(self.model.requests)

    async def send(self, text="Hi", **settings):
        self.machines.append(machine_on(self.model, self.clock, **settings))
        ticket = await self.machines[-1].submit(text)
        await settle()
        return ticket

    async def crowd(self, size):
        """Conversations that have all been refused once, and are queueing for the next probe."""
        self.line = [gate := Gate(), down()]
        tickets = [await self.send() for _ in range(size)]
        gate.open()
        await self.clock.run(0.5)
        return tickets

    def busy(self):
        return [machine for machine in self.machines if machine.current_state is not AgentState.READY]


@pytest.fixture
async def service():
    service = Service(down())
    yield service
    for machine in service.machines:
        await machine.cancel()


# How long one conversation waits.


@pytest.mark.parametrize("status", [429, 502, 503, 504, 529])
@pytest.mark.parametrize("retry", [RetryPolicy(), RetryPolicy(first_wait=0)])
async def test_an_outage_is_waited_for_five_minutes(status, retry):
    clock = FakeClock()
    end = clock.now() + 300
    machine = machine_on(ScriptedModel([down(status)], repeat=True), clock, retry=retry)
    with pytest.raises(TransientModelError, match="down"):
        await machine.process_message("Hi")
    *waits, last = await journal(machine, events.ModelFailed)
    assert clock.now() == pytest.approx(end, abs=0.01)
    assert {event.give_up_at for event in waits} == {end} and len(waits) < 40
    assert (last.retry_in, last.give_up_at) == (None, None)
    assert f"waiting for scripted until {moment(end)}" in describe(waits[0])[0][0]


@pytest.mark.parametrize(
    ("error", "retry", "calls"),
    [
        (down(500), RetryPolicy(), 4),
        (down(), RetryPolicy(attempts=6), 6),
        (down(), RetryPolicy(attempts=1), 1),
        (down(), RetryPolicy(outage_wait=0), 4),
        (down(429, retry_after=301), RetryPolicy(), 1),
        (down(429, retry_after=10), RetryPolicy(max_wait=5), 1),
        (down(429, retry_after=float("inf")), RetryPolicy(attempts=None), 1),
    ],
)
async def test_other_failures_and_explicit_limits_end_sooner(error, retry, calls):
    model = ScriptedModel([error], repeat=True)
    with pytest.raises(TransientModelError):
        await machine_on(model, retry=retry).process_message("Hi")
    assert len(model.requests) == calls


@pytest.mark.parametrize(
    ("script", "retry"),
    [
        ([down(), down(500)] * 30, RetryPolicy(attempts=None)),
        ([down(429, retry_after=120)], RetryPolicy()),
        ([*[down()] * 6, *[down(500)] * 3], RetryPolicy()),
        ([down(429, retry_after=200), call("missing"), down(429, retry_after=200)], RetryPolicy()),
    ],
    ids=["no limit", "a long Retry-After", "a stumbling recovery", "each step anew"],
)
async def test_a_turn_outlasts(script, retry):
    machine = machine_on(ScriptedModel([*script, "Back."]), retry=retry)
    assert (await machine.process_message("Hi")).text == "Back."


async def test_only_the_last_model_is_waited_for():
    first, last = ScriptedModel([down()] * 4), ScriptedModel([*[down()] * 8, "Back."], name="last")
    assert (await machine_on(first, retry=RetryPolicy(fallbacks=[last])).process_message("Hi")).text == "Back."


@pytest.mark.parametrize("settings", [{"attempts": 0}, {"attempts": "3"}, {"max_wait": -1}, {"outage_wait": None}])
def test_a_bad_policy_is_refused(settings):
    with pytest.raises(errors.ConfigurationError, match=next(iter(settings))[:7]):
        RetryPolicy(**settings)


async def test_an_unreachable_server_is_waited_for_only_if_it_has_answered():
    with WireServer(*[GARBAGE] * 4, answer("Up."), *[GARBAGE] * 6, answer("Back.")) as server:

        def send():  # The path is this test's own, as another test's server may have had the port.
            return machine_on(OpenAIChat("m", base_url=f"{server.url}/unreachable")).process_message("Hi")

        with pytest.raises(TransientModelError, match="No answer"):
            await send()
        assert [(await send()).text, (await send()).text] == ["Up.", "Back."]


async def test_an_error_after_part_of_an_answer_is_no_outage():
    with WireServer(stream(chunk("It is"), {"error": {"code": 502}})) as server, pytest.raises(TransientModelError):
        await machine_on(OpenAIChat("m", base_url=server.url)).process_message("Hi")
    assert len(server.requests) == 4


async def test_the_time_limit_ends_a_wait_in_the_queue(service):
    await service.crowd(3)
    service.line = Gate()
    await service.clock.run(1.5)
    ticket = await service.send(limits=Limits(seconds=4))
    await service.clock.run(4)
    with pytest.raises(errors.LimitError):
        await ticket


@pytest.mark.parametrize("before_the_crash", [[plain(503, "")], [tool_calls(("missing", "{}"))]])
async def test_a_wait_goes_on_after_a_crash_and_downtime_does_not_count(before_the_crash, monkeypatch):
    with WireServer(*before_the_crash, answer("Never stored.")) as server:
        model = OpenAIChat("m", base_url=server.url)
        machine = machine_on(model)
        await machine.process_message("Hi", message_id="m")
        stored = await journal(machine)
        ends = (events.ToolFinished, events.StateChanged)
        cut = next(e.seq for e in stored if isinstance(e, ends) and getattr(e, "trigger", "fail") == "fail")
        await (store := MemoryStore()).append(machine.id, stored[:cut])
        monkeypatch.setattr("agent_fsm.turn.retries._answering", set())  # As in a new process.
        server.replies, server.requests = [*[GARBAGE] * 6, answer("Back.")], []
        async with AgentHost(Agent(model), store=store, clock=FakeClock(stored[-1].time + 3600)) as host:
            assert (await (await host.open(machine.id)).process_message("Hi", message_id="m")).text == "Back."


# What conversations share.


async def test_retry_after_holds_for_one_account_and_model_at_a_url():
    clock, once = FakeClock(), RetryPolicy(attempts=1)
    with WireServer(plain(429, "slow down", {"retry-after": "30"}), answer("Fine.")) as server:

        def send(name="m", key="a", retry=once):
            model = OpenAIChat(name, base_url=server.url, api_key=key)
            return machine_on(model, clock, retry=retry).process_message("Hi")

        started = clock.now()
        with pytest.raises(TransientModelError):
            await send()
        with pytest.raises(TransientModelError, match=r"Not sent.*slow down") as held:
            await asyncio.to_thread(asyncio.run, send())
        assert (held.value.status, held.value.retry_after, len(server.requests)) == (429, 30, 1)
        await send(name="other")
        await send(key="b")
        await send(retry=RetryPolicy(fallbacks=[ScriptedModel(["Instead."])]))
        assert (clock.now(), len(server.requests)) == (started, 3)
        await send(retry=RetryPolicy())
        assert clock.now() >= started + 30


async def test_one_probe_at_a_time_tests_a_server_while_the_rest_wait_quietly_in_error(service):
    tickets = await service.crowd(30)
    before = service.calls
    await service.clock.run(10)
    assert 9 <= service.calls - before <= 11
    assert {machine.current_state for machine in service.machines} == {AgentState.ERROR}
    assert sum(triggers(machine).count("fail") for machine in service.machines) == service.calls
    service.line = "Back."
    await service.clock.run(3)
    assert not service.busy() and {(await ticket).text for ticket in tickets} == {"Back."}


async def test_waiters_are_let_back_a_few_at_a_time_from_the_probes_first_word(service):
    await service.crowd(30)
    slow = Gate()
    lines = iter([["It", slow], *[slow] * 30])
    service.line, before = lambda _: next(lines), service.calls
    under_way = []
    for _ in range(16):
        await service.clock.run(0.25)
        under_way.append(service.calls - before)
    assert [count for count in dict.fromkeys(under_way) if count] == [3, 7, 15, 30]


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_a_probe_that_is_cancelled_or_hangs_strands_nobody(service, is_cancelled):
    await service.crowd(4)
    service.line = Gate()
    await service.clock.run(2)
    (probe,) = [machine for machine in service.machines if machine.current_state is AgentState.PROCESSING]
    service.line = "Back."
    if is_cancelled:
        await probe.cancel()
    await service.clock.run(0.5 if is_cancelled else 10)
    assert service.busy() == ([] if is_cancelled else [probe])


@pytest.mark.parametrize(("poisoned", "error"), [(1, down()), (3, down()), (2, down(retry_after=5))])
async def test_requests_that_always_fail_do_not_hold_up_the_rest(service, poisoned, error):
    service.line = lambda request: error if request.messages[-1].text == "poison" else "Fine."
    for _ in range(poisoned):
        await service.send("poison")
    await service.clock.run(20)
    await service.send()  # Its answer shows that the server is not at fault.
    await service.clock.run(6)
    for _ in range(20):
        assert len(service.busy()) == poisoned
        await service.clock.run(1, step=1)
        await service.send(retry=RetryPolicy(attempts=1))
    assert [machine.history[-1].text for machine in service.machines[poisoned:]] == ["Fine."] * 21


async def test_a_fallback_or_a_count_of_attempts_does_not_wait_out_the_outage(service):
    await service.crowd(4)
    service.line = Gate()
    await service.clock.run(1.5)
    instead = await service.send(retry=RetryPolicy(fallbacks=[ScriptedModel(["Instead."])]))
    counted = await service.send(retry=RetryPolicy(attempts=2))
    await service.clock.run(5)
    assert len(service.busy()) == 4 and (await instead).text == "Instead."
    with pytest.raises(TransientModelError, match="Not sent"):
        await counted


async def test_a_probe_on_one_event_loop_lets_in_a_waiter_on_another():
    clock, probe, quick = FakeClock(), Gate(), RetryPolicy(attempts=1)
    model = ScriptedModel([down(), down(), [probe, "Probe."], "Waiter."])
    machines = [machine_on(model, clock, retry=quick) for _ in range(4)]
    for machine in machines[:2]:
        with pytest.raises(TransientModelError):
            await machine.process_message("Hi")
    await machines[2].submit("Hi")
    await probe.reached.wait()
    waiter = asyncio.create_task(asyncio.to_thread(asyncio.run, machines[3].process_message("Hi")))
    await until(lambda: clock._timers)
    assert len(model.requests) == 3
    probe.open()
    assert (await waiter).text == "Waiter."


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_a_forked_child_starts_with_no_waits():
    clock, model = FakeClock(), ScriptedModel([down(429, retry_after=30), "Fine."])

    def send():
        return asyncio.run(machine_on(model, clock, retry=RetryPolicy(attempts=1)).process_message("Hi"))

    with pytest.raises(TransientModelError):
        send()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            os._exit(send().text != "Fine.")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(TransientModelError, match="Not sent"):
        send()
