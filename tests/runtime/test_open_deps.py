"""`open_deps`: opened for each run of a turn, and closed whatever becomes of it."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import ContextVar

import pytest

from agent_fsm import AgentHost, Context, Hooks, MemoryStore, ModelError, State, Transition, Workflow, errors, tool
from agent_fsm.stores import codec
from agent_fsm.testing import FakeClock, call
from tests.support import Gate, Ranked, agent_for, assert_sound, machine_for, until

USER = ContextVar("user", default=None)


class Database:
    def __init__(self, fails=""):
        self.log, self.fails = [], fails

    @asynccontextmanager
    async def open(self, context):
        self.log.append("open")
        if self.fails == "open":
            raise ConnectionError("a password")
        token = USER.set("ada")
        try:
            yield f"token of {context.labels.get('owner')}"
        except BaseException as error:
            self.log.append(type(error).__name__)
            raise
        finally:
            for _ in range(10):
                await asyncio.sleep(0)
            USER.reset(token)
            self.log.append("close")
        if self.fails == "close":
            raise ConnectionError

    def use(self, context: Context):
        self.log.append((context.deps, USER.get()))

    def options(self):
        tools = [tool(self.use, name="use"), tool(self.use, name="pay", needs_approval=True)]
        hooks = Hooks(turn_end=lambda context, _: self.log.append(context.deps))
        return {"tools": tools, "hooks": hooks, "open_deps": self.open}


async def test_it_is_closed_for_a_pause_and_opened_by_whoever_approves():
    db, store = Database(), MemoryStore()
    agent = agent_for(call("pay"), "Paid.", **db.options())
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        await machine.label(owner="ada")
        (approval,) = (await machine.process_message("Pay.")).pending_approvals
        assert db.log == ["open", "close"]
    async with AgentHost(agent, store=store) as host:
        await (await host.open("c")).approve(approval.id)
        assert db.log[2:] == ["open", ("token of ada", "ada"), "token of ada", "close"]
    assert not any(b"token of" in codec.encode(event) for event in await store.read("c"))


async def test_a_crash_closes_it_and_recovery_opens_it():
    db, store, gate = Database(), MemoryStore(), Gate()
    agent = agent_for(gate, "Done.", open_deps=db.open)
    host = AgentHost(agent, store=store)
    await (await host.open("c")).submit("Go.")
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with AgentHost(agent, store=store) as host:
        await host.recover()
    assert db.log == ["open", "CancelledError", "close", "open", "close"]


async def test_it_sees_a_takeover():
    db, store, gate = Database(), MemoryStore(), Gate()
    agent = agent_for(gate, "Done.")
    async with AgentHost(agent.replace(open_deps=db.open), store=store, ownership=Ranked(1)) as first:
        await (await first.open("c")).submit("Go.")
        await gate.reached.wait()
        async with AgentHost(agent, store=store, ownership=Ranked(2)) as second:
            await second.recover()
    assert db.log == ["open", "TurnCancelledError", "close"]


async def test_it_sees_a_failure_and_a_cancel():
    db, gate = Database(), Gate()
    async with machine_for(ModelError("no"), gate, open_deps=db.open) as machine:
        with pytest.raises(ModelError):
            await machine.process_message("One.")
        await machine.submit("Two.")
        await gate.reached.wait()
        await machine.cancel()
        assert db.log == ["open", "ModelError", "close", "open", "TurnCancelledError", "close"]


@pytest.mark.parametrize("has_hook", [False, True])
async def test_a_turn_that_is_only_closed_opens_it_only_for_its_hooks(has_hook):
    db = Database()
    async with machine_for(call("pay"), **db.options() | ({} if has_hook else {"hooks": ()})) as machine:
        await machine.process_message("Pay.")
        await machine.cancel()
        assert db.log[2:] == (["open", "token of None", "TurnCancelledError", "close"] if has_hook else [])


async def test_children_with_no_deps_of_their_own_get_it():
    db = Database()
    plain = agent_for(call("use"), "A.", call("use"), "B.", tools=db.options()["tools"])
    own = agent_for(call("use"), "C.", tools=plain.tools, deps="own")

    async def consult():
        return (await plain.run("Go.")).text

    tools = [plain.as_tool("plain", "A."), consult, own.as_tool("own", "C.")]
    calls = [call("plain", task="Go."), call("consult"), call("own", task="Go.")]
    await agent_for(calls, "Done.", tools=tools, open_deps=db.open).run("Go.")
    assert db.log == ["open", *[("token of None", "ada")] * 2, ("own", "ada"), "close"]


async def test_a_failure_to_open_fails_the_turn_and_one_to_close_leaves_its_answer(caplog):
    db = Database(fails="open")
    async with machine_for("Done.", open_deps=db.open) as machine:
        with pytest.raises(errors.CallbackError, match=r"^open_deps raised ConnectionError\.$"):
            await machine.process_message("One.")
        db.fails = "close"
        caplog.clear()
        assert (await machine.process_message("Two.")).text == "Done."
        assert [message.text for message in machine.history] == ["One.", "Two.", "Done."]
        assert "application_code_failed" in caplog.text
    with pytest.raises(errors.CallbackError, match="not an async context manager"):
        await agent_for("Done.", open_deps=lambda _: "db").run("Go.")


async def test_a_cancel_interrupts_the_opening():
    gate = Gate()
    async with machine_for("Done.", open_deps=gate.__call__) as machine:
        ticket = await machine.submit("Go.")
        await gate.reached.wait()
        await machine.cancel()
        with pytest.raises(errors.TurnCancelledError):
            await ticket


async def test_a_deadline_outlasts_a_failure_to_open_and_does_not_spin():
    db, clock, store = Database(), FakeClock(), MemoryStore()
    states = [State("Held"), State("Late", on_enter=db.use, run=lambda _: "Late.", final=True)]
    agent = agent_for("Held.", open_deps=db.open, workflow=Workflow(states, [Transition("x", "Held", "Late", after=9)]))
    async with AgentHost(agent, store=store, clock=clock) as host:
        machine = await host.open("c")
        await machine.process_message("Hold.")
        db.fails = "open"
        await clock.advance(10)
        for _ in range(300):
            await asyncio.sleep(0)
        assert machine.workflow_state == "Held" and db.log[2:] == ["open"]
        with pytest.raises(errors.CallbackError):
            await machine.process_message("Still there?")
        await until(lambda: db.log[2:] == ["open"] * 3)
        db.fails = ""
        await clock.advance(600)
        await until(lambda: machine.workflow_state == "Late")
        await machine.wait_until_idle()
    assert db.log[5:] == ["open", ("token of None", "ada"), "close"]
    assert_sound(await store.read("c"))
