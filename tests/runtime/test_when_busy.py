import pytest

from agent_fsm import BusyError, TextDelta, TurnCancelledError
from agent_fsm.testing import call
from tests.support import Gate, assert_sound, echo, journal, machine_for, requests, texts


async def held_in_a_tool(*script):
    gate = Gate()

    async def work():
        await gate()
        return "worked"

    machine = machine_for([call("work"), call("work")], *script, tools=[work])
    ticket = await machine.submit("first")
    await gate.reached.wait()
    return machine, ticket, gate


async def test_a_steering_message_is_admitted_after_the_steps_last_result():
    machine, first, gate = await held_in_a_tool(echo, echo)
    heard = []
    machine.set_response_callback(heard.append)
    await machine.submit("queued")
    async with machine.stream("steer", when_busy="steer") as stream:
        gate.open()
        streamed = "".join([event.text async for event in stream if isinstance(event, TextDelta)])
    assert texts(requests(machine)[1].messages) == ["first", "", "worked", "worked", "steer"]
    assert (await first).text == stream.reply.text == streamed == "re: steer"
    await machine.wait_until_idle()
    assert texts(heard) == ["re: steer", "re: queued"]
    assert_sound(await journal(machine))


async def test_a_steering_message_that_comes_too_late_gets_its_own_turn():
    gate = Gate()
    machine = machine_for([gate, "first answer"], echo)
    first = await machine.submit("first")
    await gate.reached.wait()
    late = await machine.submit("steer", when_busy="steer")
    gate.open()
    assert texts([await first, await late]) == ["first answer", "re: steer"]


async def test_a_steering_message_with_its_own_settings_waits_for_its_own_turn():
    machine, first, gate = await held_in_a_tool(echo, echo)
    second = await machine.submit("no tools", when_busy="steer", tools=False)
    gate.open()
    assert texts([await first, await second]) == ["re: worked", "re: no tools"]


async def test_cancelling_a_steering_message_leaves_the_turn_running():
    answering = Gate()
    machine, first, gate = await held_in_a_tool([answering, "done"])
    steer = await machine.submit("steer", when_busy="steer")
    gate.open()
    await answering.reached.wait()
    assert await steer.cancel()
    answering.open()
    assert (await first).text == "done"
    assert_sound(await journal(machine))


async def test_interrupts_end_the_turn_and_go_first_in_their_own_order():
    machine, first, _ = await held_in_a_tool(echo, echo, echo)
    await machine.submit("queued")
    await machine.submit("stop", when_busy="interrupt")
    await machine.submit("really", when_busy="interrupt")
    with pytest.raises(TurnCancelledError, match="Interrupted"):
        await first
    await machine.wait_until_idle()
    assert [m.text for m in machine.history if m.role == "user"] == ["first", "stop", "really", "queued"]


async def test_reject_refuses_only_while_busy():
    machine, first, gate = await held_in_a_tool("done", "fine")
    with pytest.raises(BusyError, match="Processing"):
        await machine.submit("now", when_busy="reject")
    gate.open()
    await first
    assert (await machine.process_message("now", when_busy="reject")).text == "fine"
