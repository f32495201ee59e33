import asyncio
import threading

import anyio
import pytest

from agent_fsm import AgentState, RetryPolicy, TextDelta, TransientModelError, TurnCancelledError, events
from agent_fsm.testing import call
from tests.support import Gate, assert_sound, echo, journal, machine_for, requests, texts, triggers, until


async def test_cancelling_nothing_does_nothing():
    machine = machine_for("Fine.")
    assert await machine.cancel() is False
    assert await journal(machine) == []
    assert (await machine.process_message("Hi")).text == "Fine."


async def test_text_already_seen_is_kept_and_marked_interrupted():
    gate = Gate()
    machine = machine_for(["Once upon a", gate, " time"], "Next.")
    ticket = await machine.submit("A story")
    await gate.reached.wait()
    assert await machine.cancel("Bored.") is True
    assert machine.current_state is AgentState.READY
    with pytest.raises(TurnCancelledError) as caught:
        await ticket
    assert (caught.value.reason, caught.value.partial_text) == ("Bored.", "Once upon a")
    assert [(m.text, getattr(m, "interrupted", None)) for m in caught.value.history] == [
        ("A story", None),
        ("Once upon a", True),
    ]
    assert (await machine.process_message("Go on")).text == "Next."


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_a_cancel_during_a_tool_leaves_one_result_for_each_call(concurrency):
    gate, ran = Gate(), []

    async def work(name: str) -> str:
        ran.append(name)
        if name != "a":
            await gate()
        return f"did {name}"

    machine = machine_for([call("work", name=n) for n in "abcd"], "ok", tools=[work], tool_concurrency=concurrency)
    await machine.submit("go")
    await until(lambda: len(ran) == 1 + concurrency)
    await machine.cancel()
    results = [text.split(":")[0] for text in texts(machine.history[2:])]
    assert results == ["did a", *["Outcome unknown"] * concurrency, *["Not run"] * (3 - concurrency)]
    assert (await machine.process_message("again")).text == "ok"
    assert_sound(await journal(machine))


async def test_a_cancel_does_not_wait_for_a_thread_and_its_late_result_is_journalled():
    started, release = threading.Event(), threading.Event()

    def charge() -> str:
        started.set()
        release.wait(20)
        return "charged"

    machine = machine_for(call("charge"), tools=[charge])
    await machine.submit("go")
    await until(started.is_set)
    await machine.cancel()
    assert machine.history[-1].text.startswith("Outcome unknown")
    later = machine.subscribe()
    release.set()
    late = await anext(later)
    assert isinstance(late, events.ToolFinishedLate) and late.result.text == "charged"
    assert machine.history[-1].text.startswith("Outcome unknown")
    await machine.aclose()


async def test_a_cancel_cuts_backoff_short():
    machine = machine_for(TransientModelError("busy", retry_after=50), retry=RetryPolicy())
    await machine.submit("go")
    await until(lambda: machine.current_state is AgentState.ERROR)
    async with asyncio.timeout(10):
        await machine.cancel()
    assert triggers(machine) == ["enqueue", "dequeue", "fail", "cancel"]


async def test_a_cancel_leaves_the_queue_to_carry_on():
    gate = Gate()
    machine = machine_for(gate, "second")
    await machine.submit("one")
    second = await machine.submit("two")
    await gate.reached.wait()
    await machine.cancel()
    assert (await second).text == "second"
    assert triggers(machine) == ["enqueue", "dequeue", "cancel", "enqueue", "dequeue", "finish"]


async def test_a_cancel_straight_after_submitting_withdraws_the_message():
    machine = machine_for()
    await machine.submit("one")
    assert await machine.cancel()
    assert (machine.history, triggers(machine)) == ((), ["enqueue", "cancel"])


async def test_cancelling_a_waiting_caller_withdraws_only_its_message():
    gate = Gate()
    machine = machine_for([gate, "first"], "third")
    callers = [asyncio.create_task(machine.process_message(text)) for text in ("one", "two", "three")]
    await gate.reached.wait()
    callers[1].cancel()
    await asyncio.wait([callers[1]])
    gate.open()
    await asyncio.wait(callers)
    assert texts(machine.history) == ["one", "first", "three", "third"]
    assert_sound(await journal(machine))


@pytest.mark.parametrize("timeout", [asyncio.timeout, anyio.fail_after])
async def test_a_caller_that_times_out_cancels_its_running_turn(timeout):
    machine = machine_for(Gate(), "second")
    with pytest.raises(TimeoutError):
        if timeout is asyncio.timeout:
            async with timeout(0.02):
                await machine.process_message("one")
        else:
            with timeout(0.02):
                await machine.process_message("one")
    assert machine.current_state is AgentState.READY
    assert (await machine.process_message("two")).text == "second"


async def test_giving_up_on_a_ticket_only_stops_waiting():
    gate = Gate()
    machine = machine_for([gate, "done"])
    ticket = await machine.submit("one")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ticket, 0.01)
    gate.open()
    assert (await ticket).text == "done"
    assert await ticket.cancel() is False


async def test_a_tool_may_cancel_its_own_turn():
    async def stop() -> str:
        await machine.cancel("Enough.")
        return "stopping"

    machine = machine_for(call("stop"), tools=[stop])
    with pytest.raises(TurnCancelledError, match="Enough"):
        await machine.process_message("go")
    assert len(requests(machine)) == 1
    assert_sound(await journal(machine))


async def test_a_tool_that_swallows_the_cancel_does_not_save_the_turn():
    gate = Gate()

    async def stubborn() -> str:
        try:
            await gate()
        except asyncio.CancelledError:
            return "finished anyway"

    machine = machine_for(call("stubborn"), tools=[stubborn])
    ticket = await machine.submit("go")
    await gate.reached.wait()
    await machine.cancel()
    with pytest.raises(TurnCancelledError):
        await ticket
    assert machine.history[-1].text == "finished anyway"


async def test_leaving_a_stream_early_is_clean_and_leaves_no_task():
    before = asyncio.all_tasks()
    machine = machine_for(["Some words", Gate()], echo)
    async with machine.stream("go") as stream:
        async for event in stream:
            if isinstance(event, TextDelta):
                break
    assert machine.current_state is AgentState.READY
    assert asyncio.all_tasks() == before
    assert (await machine.process_message("next")).text == "re: next"


async def test_an_error_in_the_readers_block_comes_out_as_itself():
    machine = machine_for(Gate())
    with pytest.raises(KeyError):
        async with machine.stream("go") as stream:
            await anext(stream)
            raise KeyError
    assert machine.current_state is AgentState.READY


async def test_cancelling_the_block_that_holds_a_machine_closes_it():
    gate = Gate()
    machine = machine_for(gate)

    async def use():
        async with machine:
            await machine.submit("go")
            await asyncio.sleep(60)

    task = asyncio.create_task(use())
    await gate.reached.wait()
    task.cancel()
    await asyncio.wait([task])
    assert machine.current_state is AgentState.CLOSED
    assert_sound(await journal(machine))
