import asyncio
import gc
import weakref

import pytest

from agent_fsm import (
    AgentHost,
    AssistantMessage,
    MemoryStore,
    ModelError,
    ReasoningDelta,
    TextDelta,
    TransientModelError,
    errors,
    events,
)
from tests.support import Gate, agent_for, echo, journal, machine_for, texts, until


async def test_a_subscription_starts_when_it_is_made_and_ends_with_closed():
    machine = machine_for(echo, repeat=True)
    await machine.process_message("before")
    changes = machine.subscribe_to_state_changes()
    await machine.process_message("after")
    await machine.aclose()
    seen = [change async for change in changes]
    assert [change.target for change in seen] == ["ProcessingQueue", "Processing", "Ready", "Closed"]
    assert seen[-1].seq == 0 and all(change.time for change in seen)
    assert [change async for change in machine.subscribe_to_state_changes()] == []


async def test_slow_abandoned_and_crashing_subscribers_harm_nobody_and_miss_nothing():
    machine = machine_for(echo, repeat=True)

    async def read(subscription, every):
        seen = []
        async for event in subscription:
            seen.append(event.seq)
            if len(seen) % every == 0:
                await asyncio.sleep(0.01)
        return seen

    async def crash(subscription):
        await anext(subscription)
        raise RuntimeError

    late, dropped = machine.subscribe(), weakref.ref(machine.subscribe())
    readers = [asyncio.create_task(read(machine.subscribe(), every)) for every in (100, 10_000)]
    crashing = asyncio.create_task(crash(machine.subscribe()))
    for n in range(400):
        await machine.process_message(f"m{n}")
    await machine.aclose()
    everything = [*range(1, 2801), 0]
    assert [*await asyncio.gather(*readers), await read(late, 10_000)] == [everything] * 3
    assert isinstance(crashing.exception(), RuntimeError)
    gc.collect()
    assert dropped() is None


async def test_a_subscription_replays_from_a_sequence_number_into_the_live_events():
    machine = machine_for(echo, repeat=True)
    await machine.process_message("a")
    replay = machine.subscribe(after=3)
    await machine.process_message("b")
    await machine.aclose()
    assert [event async for event in replay][:-1] == (await journal(machine))[3:]
    with pytest.raises(errors.InputError, match="1 to 14"):
        machine.subscribe(after=15)


async def test_giving_up_a_read_loses_no_event():
    machine = machine_for("ok")
    subscription = machine.subscribe()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(subscription), 0.01)
    await machine.process_message("a")
    assert (await anext(subscription)).seq == 1


async def test_a_stream_has_its_own_turns_events_and_deltas_only():
    gate = Gate()
    machine = machine_for([gate, "other"], AssistantMessage("It is four.", reasoning="Two and two."))
    await machine.submit("first")
    async with machine.stream("second") as stream:
        gate.open()
        seen = [event async for event in stream]
    assert {event.message_id for event in seen} == {stream.reply.message_id}
    assert "".join(event.text for event in seen if isinstance(event, TextDelta)) == stream.reply.text == "It is four."
    assert "".join(event.text for event in seen if isinstance(event, ReasoningDelta)) == stream.reply.reasoning
    assert sum(isinstance(event, TextDelta) for event in seen) > 1
    assert not await journal(machine, events.Delta)


async def test_deltas_carry_their_attempt_and_a_slow_reader_gets_them_merged():
    machine = machine_for(["It is", TransientModelError("cut")], "It is four.")
    async with machine.stream("2+2?") as stream:
        await machine.wait_until_idle()
        seen = [event async for event in stream]
    assert [(e.attempt, e.text) for e in seen if isinstance(e, TextDelta)] == [(1, "It is"), (2, "It is four.")]
    assert [event.attempt for event in seen if isinstance(event, events.ModelFailed)] == [1]


async def test_a_stream_raises_when_its_turn_fails_after_giving_the_events():
    machine, seen = machine_for(ModelError("no")), []
    with pytest.raises(ModelError):
        async with machine.stream("go") as stream:
            async for event in stream:
                seen.append(event)
    assert seen[-1].trigger == "recover"


@pytest.mark.parametrize("is_in_memory", [False, True])
async def test_what_another_host_appends_while_a_conversation_is_being_opened_is_not_missed(is_in_memory):
    class SlowToAnswer(MemoryStore):
        """What it has read is out of date by the time that it is heard."""

        delay = None

        async def _late(self, result):
            delay, self.delay = self.delay, None
            if delay:
                await delay()
            return result

        async def read(self, *arguments, **options):
            return await self._late(await super().read(*arguments, **options))

        async def list(self, *arguments, **options):
            return await self._late(await super().list(*arguments, **options))

    store, model, reading = SlowToAnswer(), Gate(), Gate()
    agent = agent_for([model, "Done."])
    async with AgentHost(agent, store=store) as worker, AgentHost(agent, store=store) as reader:
        ticket = await (await worker.open("c")).submit("Go.")
        await model.reached.wait()
        if is_in_memory:
            await reader._open("c")  # With no machine, nothing follows the store for it.
        store.delay = reading
        opening = asyncio.create_task(reader.open("c"))
        await reading.reached.wait()
        model.open()
        await ticket
        reading.open()
        machine = await opening
        await until(lambda: texts(machine.history) == ["Go.", "Done."], seconds=5)
