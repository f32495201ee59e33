"""Blocking calls, threads, notebooks and forks."""

import asyncio
import contextvars
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent_fsm import (
    AgentHost,
    ChatAgentStateMachine,
    SQLiteStore,
    State,
    TextDelta,
    Transition,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.testing import FakeClock, call
from tests.support import Gate, agent_for, assert_sound, echo, machine_for, texts, until

ROOT = Path(__file__).parents[2]


def expiring(after, expired):
    late = State("Late", on_enter=lambda _: expired.set())
    moves = [Transition("expire", "Waiting", "Late", after=after), Transition("back", "Late", "Waiting", by="app")]
    return agent_for(echo, repeat=True, workflow=Workflow([State("Waiting"), late], moves))


def test_threads_share_a_host(new_store):
    host = AgentHost(agent_for(echo, repeat=True), store=new_store)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: host.ask(f"c{n % 3}", str(n)), range(60)))
    assert texts(replies) == [f"re: {n}" for n in range(60)]
    for id in ("c0", "c1", "c2"):
        assert len(assert_sound(host.run_sync(host.archive.events(id))).outcomes) == 20
    host.run_sync(host.aclose())


def test_any_call_can_be_made_from_sync_code():
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    host = AgentHost(agent_for(call("pay"), echo, echo, tools=[pay]))
    (request,) = host.ask("c", "go").pending_approvals
    machine = host.run_sync(host.open("c"))
    changes = machine.subscribe_to_state_changes()
    assert machine.run_sync(machine.approve(request.id)).text == "re: paid"
    assert host.run_sync(host.run_sync(machine.submit("more"))).text == "re: more"
    assert host.run_sync(anext(changes)).trigger == "decide"
    with pytest.raises(errors.InputError, match="already decided"):
        machine.run_sync(machine.deny(request.id))


def test_blocking_calls_share_one_loop_and_keep_their_callers_context():
    user, seen = contextvars.ContextVar("user"), []

    async def look():
        seen.append((user.get(), asyncio.get_running_loop()))

    for name in ("ada", "bo"):
        user.set(name)
        machine_for(call("look"), "ok", tools=[look]).ask("go")
    assert seen == [("ada", seen[0][1]), ("bo", seen[0][1])]


def test_deadlines_fire_between_blocking_calls_whatever_other_loops_come_and_go(new_store):
    expired = threading.Event()
    host = AgentHost(expiring(0.2, expired), store=new_store)
    host.ask("c", "go")
    asyncio.run(host.open("other"))
    assert expired.wait(20)
    asyncio.run(host.aclose())


def test_async_calls_reach_a_machine_that_blocking_calls_have_used():
    expired, clock = threading.Event(), FakeClock()
    machine = ChatAgentStateMachine(expiring(60, expired), clock=clock)
    machine.ask("one")

    async def go_on():
        async with machine.stream("two") as stream:
            said = [event.text async for event in stream if isinstance(event, TextDelta)]
        await clock.advance(60)
        await machine.aclose()
        return "".join(said)

    assert asyncio.run(go_on()) == "re: two" and expired.is_set()


def test_a_forwarded_call_that_is_cancelled_cancels_its_message():
    machine = machine_for("ok", Gate())
    machine.ask("one")

    async def give_up():
        sending = asyncio.create_task(machine.process_message("two"))
        await until(lambda: len(machine.agent.model.requests) == 2)
        sending.cancel()
        await asyncio.wait([sending])

    asyncio.run(give_up())
    assert machine.state_history[-1].trigger == "cancel"


async def test_a_notebook_may_mix_await_and_ask(new_store):
    async with AgentHost(agent_for(echo, repeat=True), store=new_store) as host:
        machine = await host.open("c")
        said = [await machine.process_message("a"), machine.ask("b"), await machine.process_message("c")]
    assert texts(said) == ["re: a", "re: b", "re: c"] == texts(machine.history[1::2])


async def test_a_blocking_call_that_would_stop_its_own_loop_is_refused():
    gate = Gate()
    machine = machine_for([gate, "ok"])
    ticket = await machine.submit("one")
    with pytest.raises(errors.ConfigurationError, match="process_message"):
        machine.ask("two")
    gate.open()
    assert (await ticket).text == "ok"


def test_a_sync_tool_may_ask_another_machine_but_not_its_own_and_an_async_one_may_not_block():
    def other():
        return machine_for("Advice.").ask("Help?").text

    def own():
        machine.ask("Again?")

    async def blocking():
        return other()

    machine = machine_for([call("other"), call("own"), call("blocking")], "ok", tools=[other, own, blocking])
    advice, deadlock, refused = texts(machine.ask("go").tool_results)
    assert advice == "Advice." and "own turn" in deadlock and "ConfigurationError" in refused


async def test_threads_reach_a_host_on_the_applications_loop_and_never_take_it_away(store):
    loops, expired = [], threading.Event()
    agent = expiring(0.2, expired).replace(instructions=lambda _: loops.append(asyncio.get_running_loop()))
    async with AgentHost(agent, store=store) as host:
        assert (await asyncio.to_thread(host.ask, "c", "go")).text == "re: go"
        with pytest.raises(errors.ConfigurationError, match="run_sync"):
            await asyncio.to_thread(lambda: asyncio.run(host.open("c")))
        await until(expired.is_set)
    assert loops == [asyncio.get_running_loop()]


def test_a_thread_is_told_if_the_applications_loop_ends_under_its_call():
    gate = Gate()
    host = AgentHost(agent_for(gate, "At last."))

    async def leave(pool):
        await host.open("c")
        asking = pool.submit(host.ask, "c", "go", message_id="1")
        await gate.reached.wait()
        return asking

    with ThreadPoolExecutor(1) as pool, pytest.raises(errors.ConfigurationError, match="ended during the call"):
        asyncio.run(leave(pool)).result()
    assert host.ask("c", "go", message_id="1").text == "At last."


def test_ctrl_c_cancels_the_message_and_the_machine_goes_on():
    main = threading.main_thread().ident

    async def hang(_):
        signal.pthread_kill(main, signal.SIGINT)
        await asyncio.Event().wait()

    machine = machine_for(hang, "ok")
    with pytest.raises(KeyboardInterrupt):
        machine.ask("one")
    assert machine.state_history[-1].trigger == "cancel" and machine.ask("two").text == "ok"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_machine_that_was_used_before_a_fork_works_on_both_sides(tmp_path):
    host = AgentHost(agent_for(echo, repeat=True), store=SQLiteStore(tmp_path / "db"))
    machine = host.run_sync(host.open("c"))
    machine.ask("before")
    child = os.fork()
    if child == 0:
        try:
            os._exit(machine.ask("child").text != "re: child")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    machine.ask("parent")
    journal = host.run_sync(host.archive.events("c"))
    before, in_child, after = (event.owner for event in journal if isinstance(event, events.TurnStarted))
    assert before == after != in_child and len(machine.history) == 6
    host.run_sync(host.aclose())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_until_the_background_loop_is_between_callbacks():
    lock, inside = threading.Lock(), threading.Event()

    async def busy():
        with lock:
            inside.set()
            time.sleep(0.2)

    machine = machine_for(call("busy"), "ok", tools=[busy])
    ticket = machine.run_sync(machine.submit("go"))
    assert inside.wait(20)
    child = os.fork()
    if child == 0:
        os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0 and machine.run_sync(ticket).text == "ok"


APP = """
import asyncio, os
from agent_fsm import Agent, AgentHost, Context, PostgresStore, SQLiteStore
from agent_fsm.testing import ScriptedModel, call

async def pay(context: Context):
    with open("payments", "a") as file:
        print(context.message_id, file=file)
    await asyncio.sleep(0.01)

model = ScriptedModel([lambda request: "Paid." if request.messages[-1].role == "tool" else call("pay")], repeat=True)
where = os.environ["STORE"]
host = AgentHost(Agent(model, tools=[pay]), store=PostgresStore(where) if "://" in where else SQLiteStore(where))
host.ask("warm", "up", message_id="0")

def app(environ, respond):
    _, id, number = environ["PATH_INFO"].split("/")
    reply = host.ask(id, "Pay.", message_id=number)
    respond("200 OK", [])
    return [f"{reply.text} {reply.tool_results[0].is_error} {os.getpid()}".encode()]
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_gunicorn_with_preload_and_threads_answers_each_request_once(kind, tmp_path, request):
    (tmp_path / "web.py").write_text(APP)
    store = request.getfixturevalue("postgres_url") if kind == "postgres" else "chats.db"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=3", "--threads=4", f"--bind=fd://{listener.fileno()}", "--no-control-socket"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "web:app"],
            cwd=tmp_path,
            env={**os.environ, "STORE": store, "PYTHONPATH": str(ROOT)},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )

        def get(number):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/c{number % 5}/{number}"
            return direct.open(url, timeout=60).read().decode().split()

        try:
            answers, give_up = [], time.monotonic() + 60
            with ThreadPoolExecutor(10) as pool:
                while len({pid for *_, pid in answers}) < 2 and time.monotonic() < give_up:
                    answers += pool.map(get, range(len(answers) + 1, len(answers) + 41))
        finally:
            server.terminate()
            log = server.communicate(timeout=60)[1]
    assert {(text, failed) for text, failed, _ in answers} == {("Paid.", "False")}
    assert len({pid for *_, pid in answers}) >= 2 and "Traceback" not in log
    assert sorted(map(int, (tmp_path / "payments").read_text().split())) == list(range(len(answers) + 1))
