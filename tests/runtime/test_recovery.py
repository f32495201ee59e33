import asyncio
import signal
from collections import Counter

import pytest
from pydantic import BaseModel

from agent_fsm import (
    AgentHost,
    Context,
    MemoryStore,
    Query,
    SQLiteStore,
    State,
    Transition,
    Workflow,
    errors,
    tool,
)
from agent_fsm.testing import call
from tests import rich
from tests.crash_victim import start_victim
from tests.support import Watched, agent_for, assert_sound, echo, texts, until


class Recording(MemoryStore):
    """Keeps each append, with the side effects that there had been when the next was made."""

    def __init__(self, effects):
        super().__init__()
        self.effects, self.appends, self.effects_before = effects, [], []

    def add(self, id, events):
        super().add(id, events)
        self.appends.append((id, events))
        self.effects_before.append(list(self.effects))


async def test_every_prefix_of_a_rich_journal_resumes_and_repeats_no_side_effect():
    original = Recording([])
    await rich.play(lambda agent: AgentHost(agent, store=original), original.effects)
    assert len(original.appends) > 80
    for count in range(1, len(original.appends) - 2):
        store = MemoryStore()
        for id, appended in original.appends[:count]:
            store.add(id, appended)
        effects = list(original.effects_before[count])
        async with AgentHost(rich.rich_agent(effects, renamed=True)[0], store=store) as host:
            await host.recover()
            machine = await host.open("rich")
            await rich.approve_all(machine)
            await rich.approve_all(await host.open("left"))
            visit = machine._session.conversation.visit
            if visit and any(action.doubtful_start for action in visit.pending.values()):
                with pytest.raises(errors.ResumeError, match="outcome is unknown"):
                    await machine.process_message("still there?")
            else:
                # The message may find a `run` still owed, which answers first.
                assert (await machine.process_message("still there?")).text in ("Noted.", "did run\n\nNoted.")
        for info in await store.list():
            assert_sound(await store.read(info.id))
        repeated = {name for (name, _), times in Counter(effects).items() if times > 1}
        assert repeated <= {"lookup"}, count


@pytest.mark.parametrize("resume", [False, True])
async def test_a_fork_at_any_event_is_sound_and_owes_nothing_unless_it_is_resumed(resume):
    store, effects = MemoryStore(), []
    await rich.play(lambda agent: AgentHost(agent, store=store), effects)
    effects.clear()
    agent = rich.rich_agent(effects, renamed=True)[0]
    async with AgentHost(agent, store=store) as host:
        for seq in range(1, len(await store.read("rich")) + 1):
            await host.archive.fork("rich", f"at {seq}", at=seq, resume=resume)
            machine = await host.open(f"at {seq}")
            if resume:
                await rich.approve_all(machine)
            assert_sound(await store.read(machine.id))
        if not resume:
            assert await host.recover() == [] and await store.deadlines() == []
            assert agent.model.requests == [] and effects == []


class Order(BaseModel):
    note: str = ""
    writes: int = 0


class Note(BaseModel):
    note: str


async def test_a_fork_never_parts_a_write_a_result_or_a_deadline_from_what_it_was_decided_with(store):
    @tool(idempotent=True)
    async def write(context: Context):
        context.data.writes += 1

    def decide(request):
        return "Held." if request.messages[-1].role == "tool" else [call("write"), call("hold", note="x")]

    moves = [Transition("hold", "Open", "Held", payload=Note), Transition("drop", "Held", "Open", after=3600)]
    workflow = Workflow([State("Open"), State("Held")], moves, data=Order)
    async with AgentHost(agent_for(decide, repeat=True, tools=[write], workflow=workflow), store=store) as host:
        await (await host.open("c")).process_message("Hi")
        for at in range(1, len(await store.read("c")) + 1):
            await host.archive.fork("c", f"at {at}", at=at, resume=True)
            copy = await host.open(f"at {at}")
            told = any("now in the state" in message.text for message in copy.history)
            assert told == (copy.workflow_state == "Held") == (copy.workflow_data.note == "x")
            await copy.wait_until_idle()
            (info,) = await store.list(Query(id=copy.id))
            assert copy.workflow_data == Order(note="x", writes=1) and info.deadline


@pytest.mark.parametrize(("culprits", "innocents"), [(["a"], 40), (["z"], 40), (["a", "m5", "z"], 40), (["z"], 1)])
@pytest.mark.parametrize("late", [False, True], ids=["sent together", "sent after another crash"])
async def test_of_the_turns_that_a_crash_cuts_off_only_the_culprit_is_given_up(culprits, innocents, late):
    """A culprit kills its host before any other turn can finish."""
    store, ids, deaths = MemoryStore(), [f"m{n}-" for n in range(innocents)], 0

    async def answer(request):
        if request.messages[-1].text == "poison":
            died.set()
            await asyncio.Event().wait()
        for _ in range(200):
            await asyncio.sleep(0)
        return "ok"

    while deaths < 12:
        host, died = AgentHost(agent_for(answer, repeat=True), store=store), asyncio.Event()
        for id in ids if deaths == 0 else ():
            await (await host.open(id)).submit("hello")
        for id in culprits if deaths == late else ():
            await (await host.open(id)).submit("poison")
        if late and deaths == 0:
            await until(lambda host=host: host.agent.model.requests)
            died.set()
        watching = [asyncio.create_task(work) for work in (host.recover(), died.wait())]
        await asyncio.wait(watching, return_when=asyncio.FIRST_COMPLETED)
        await host.aclose(grace=0)
        watching[1].cancel()
        await asyncio.wait(watching)
        if not died.is_set():
            break
        deaths += 1
    outcomes = {id: [*assert_sound(await store.read(id)).outcomes.values()] for id in ids + culprits}
    assert sorted(id for id, (outcome,) in outcomes.items() if outcome.error) == culprits
    assert deaths <= 2 + late + 2 * len(culprits)


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_tool_that_was_running_at_a_crash_runs_again_only_if_it_is_idempotent(store, idempotent):
    keys, running = [], asyncio.Event()

    @tool(idempotent=idempotent)
    async def pay(context: Context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            running.set()
            await asyncio.sleep(60)
        return "paid"

    host = AgentHost(agent_for(call("pay"), tools=[pay]), store=store)
    await (await host.open("c")).submit("go")
    await running.wait()
    await host.aclose(grace=0)
    async with AgentHost(agent_for(echo, echo, tools=[pay]), store=store) as host:
        await host.open("c")
    assert len(keys) == 1 and host.agent.model.requests == []  # Closing would have finished what opening began.
    async with AgentHost(host.agent, store=store) as host:
        machine = await host.open("c")
        assert (await machine.process_message("and now?")).text == "re: and now?"
    assert machine.history[2].text.startswith("paid" if idempotent else "Outcome unknown")
    assert keys == [keys[0]] * (1 + idempotent)


async def test_a_live_process_keeps_its_turn_and_a_dead_ones_is_taken_at_once(tmp_path):
    process = await start_victim(tmp_path, "hang")
    await process.stdout.readline()
    watched = Watched(store := SQLiteStore(tmp_path / "store.db"))
    async with AgentHost(agent_for(echo, repeat=True), store=store, ownership=watched) as host:
        machine = await host.open("c")
        process.send_signal(signal.SIGSTOP)
        ticket = await machine.submit("next")
        await until(lambda: watched.refusals >= 3)
        assert await host.recover() == [] and host.agent.model.requests == []
        process.kill()
        await process.communicate()
        assert (await ticket).text == "re: next"
    assert texts(machine.history)[2].startswith("Outcome unknown")
    assert list((tmp_path / "store.db-owners").iterdir()) == []


async def test_a_message_that_kills_its_process_fails_after_a_few_resumes_and_the_queue_moves_on(tmp_path):
    codes = []
    while 0 not in codes and len(codes) < 6:
        process = await start_victim(tmp_path, "poison")
        await process.communicate()
        codes.append(process.returncode)
    assert codes == [-signal.SIGKILL] * 3 + [0]
    async with AgentHost(agent_for(), store=SQLiteStore(tmp_path / "store.db")) as host:
        machine = await host.open("c")
        with pytest.raises(errors.ResumeError, match="died 3 times"):
            await machine.process_message("poison", message_id="poison")
        assert (await machine.process_message("fine", message_id="fine")).text == "Charged."
