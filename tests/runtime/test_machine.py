import asyncio
import contextvars
import gc
import logging
import subprocess
import sys

import pytest

from agent_fsm import (
    AgentState,
    AssistantMessage,
    ChatAgentStateMachine,
    ModelError,
    QueueFullError,
    TransientModelError,
    TurnCancelledError,
    UserMessage,
    errors,
)
from agent_fsm.testing import call
from tests.support import Gate, agent_for, assert_sound, echo, journal, machine_for, requests, texts, triggers, until


async def test_a_message_takes_the_machine_round_the_chart_and_back():
    machine = machine_for("Hello there.", instructions="Be kind.")
    reply = await machine.process_message("Hi")
    assert (reply.text, str(reply), reply.status, reply.output) == ("Hello there.", "Hello there.", "answered", None)
    assert machine.current_state is AgentState.READY
    assert [str(change) for change in machine.state_history] == [
        "Ready --enqueue--> ProcessingQueue",
        "ProcessingQueue --dequeue--> Processing",
        "Processing --finish--> Ready",
    ]
    assert machine.history == (UserMessage("Hi"), AssistantMessage("Hello there."))
    assert requests(machine)[0].instructions == "Be kind."


async def test_a_task_exists_only_while_there_is_work():
    before = asyncio.all_tasks()
    machine = machine_for("One.")
    assert asyncio.all_tasks() == before
    await machine.process_message("Hi")
    assert asyncio.all_tasks() == before


async def test_a_message_sent_during_a_turn_waits_and_both_are_kept_in_order():
    gate = Gate()
    machine = machine_for([gate, "first"], "second")
    first = await machine.submit("one")
    await gate.reached.wait()
    second = await machine.submit("two")
    assert (machine.current_state, machine.queue_size, len(machine.state_history)) == ("Processing", 1, 2)
    gate.open()
    assert ((await second).text, (await first).text) == ("second", "first")
    assert texts(machine.history) == ["one", "first", "two", "second"]
    assert triggers(machine) == ["enqueue", "dequeue", "next_message", "dequeue", "finish"]


async def test_concurrent_senders_each_get_their_own_answer_in_order():
    machine = machine_for(echo, repeat=True)
    replies = await asyncio.gather(*(machine.process_message(f"m{n}") for n in range(200)))
    assert texts(replies) == [f"re: m{n}" for n in range(200)] == texts(machine.history[1::2])


async def test_a_full_queue_refuses_and_keeps_what_it_has():
    machine = ChatAgentStateMachine(agent_for(echo, repeat=True), max_queue=2)
    tickets = [await machine.submit("a"), await machine.submit("b")]
    with pytest.raises(QueueFullError, match="already holds 2"):
        await machine.submit("c")
    assert texts([await ticket for ticket in tickets]) == ["re: a", "re: b"]


async def test_the_default_queue_holds_a_thousand():
    machine = machine_for(echo, repeat=True)
    for _ in range(1000):
        await machine.submit("x")
    with pytest.raises(QueueFullError):
        await machine.submit("x")
    await machine.aclose(cancel=True)


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_callback_has_run_by_the_time_the_sender_has_the_reply(is_async):
    heard = []

    async def slowly(reply):
        await asyncio.sleep(0.01)
        heard.append(reply)

    machine = machine_for("One.", ModelError("no"), "Three.")
    machine.set_response_callback(slowly if is_async else heard.append)
    await machine.process_message("1")
    assert texts(heard) == ["One."]
    with pytest.raises(ModelError):
        await machine.process_message("2")
    await machine.submit("3")
    await machine.wait_until_idle()
    assert texts(heard) == ["One.", "Three."]


async def test_a_callback_that_raises_is_logged_and_harms_nobody(caplog):
    machine = machine_for("One.", "Two.")
    machine.set_response_callback(lambda reply: 1 / 0)
    assert [(await machine.process_message(text)).text for text in "ab"] == ["One.", "Two."]
    assert "ZeroDivisionError" in caplog.text


async def test_a_callback_may_send_the_next_message():
    machine = machine_for("One.", "Two.")

    async def follow_up(reply):
        if reply.text == "One.":
            await machine.submit("more")

    machine.set_response_callback(follow_up)
    await machine.submit("go")
    await machine.wait_until_idle()
    assert texts(machine.history) == ["go", "One.", "more", "Two."]


async def test_each_turn_runs_in_its_senders_context():
    user = contextvars.ContextVar("user", default="nobody")

    def who() -> str:
        return user.get()

    machine = machine_for(*[call("who"), "ok"] * 3, tools=[who])

    async def send(name):
        if name:
            user.set(name)
        return (await machine.process_message("who?")).tool_results[0].text

    assert await asyncio.gather(send("ada"), send(None), send("bo")) == ["ada", "nobody", "bo"]


@pytest.mark.parametrize("wait", ["process_message", "ticket", "wait_until_idle", "aclose"])
async def test_a_tool_that_awaits_its_own_machine_gets_an_error(wait):
    async def ask_self() -> str:
        if wait == "process_message":
            await machine.process_message("again")
        elif wait == "ticket":
            await (await machine.submit("again"))
        else:
            await getattr(machine, wait)()

    machine = machine_for(call("ask_self"), "ok", repeat=True, tools=[ask_self])
    (result,) = (await machine.process_message("go")).tool_results
    assert result.is_error and "own turn" in result.text
    await machine.aclose()


async def test_a_task_that_a_tool_leaves_behind_may_await_the_machine():
    tasks = []

    async def later() -> None:
        tasks.append(asyncio.create_task(machine.process_message("later")))

    machine = machine_for(call("later"), "now", "then", tools=[later])
    await machine.process_message("go")
    assert (await tasks[0]).text == "then"


async def test_closing_finishes_accepted_messages_and_refuses_more():
    async with machine_for(echo, repeat=True) as machine:
        tickets = [await machine.submit(text) for text in "abc"]
    assert texts([await ticket for ticket in tickets]) == ["re: a", "re: b", "re: c"]
    assert machine.current_state is AgentState.CLOSED
    with pytest.raises(errors.MachineClosedError):
        await machine.submit("d")
    await machine.aclose()
    assert triggers(machine).count("shutdown") == 1
    assert await machine.cancel() is False


async def test_closing_can_cancel_accepted_messages():
    gate = Gate()
    machine = machine_for(gate)
    tickets = [await machine.submit(text) for text in "abc"]
    await gate.reached.wait()
    await machine.aclose(cancel=True)
    for ticket in tickets:
        with pytest.raises(TurnCancelledError, match="closed"):
            await ticket
    assert machine.current_state is AgentState.CLOSED
    assert_sound(await journal(machine))


async def test_a_turn_survives_its_machine_being_dropped():
    heard, future = [], asyncio.get_running_loop().create_future()

    async def wait_unreferenced(_):
        await future

    machine = machine_for([wait_unreferenced, "done"])
    machine.set_response_callback(heard.append)
    ticket = await machine.submit("go")
    model = machine.agent.model
    del machine
    await until(lambda: model.requests)
    gc.collect()
    future.set_result(None)
    assert (await ticket).text == "done"


def test_a_machine_outlives_event_loops_and_ask_blocks():
    machine = machine_for(echo, repeat=True)
    assert [machine.ask("a").text, machine.ask("b").text] == ["re: a", "re: b"]


async def test_ask_works_where_a_loop_is_running_as_in_a_notebook():
    assert machine_for(echo).ask("a").text == "re: a"


@pytest.mark.parametrize("sender", ["submit", "process_message"])
def test_a_loop_that_ends_under_a_turn_is_a_crash_and_the_next_loop_resumes(sender):
    reached = []

    async def hang(_):
        reached.append(True)
        await asyncio.sleep(60)

    machine = machine_for(hang, "first", "second")

    async def leave():
        task = asyncio.ensure_future(getattr(machine, sender)("one"))
        while not reached:
            await asyncio.sleep(0)
        return task

    asyncio.run(leave())
    assert machine.current_state is AgentState.PROCESSING
    assert machine.ask("two").text == "second"
    assert texts(machine.history) == ["one", "first", "two", "second"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "empty"),
        (" \n", {}, "empty"),
        (None, {}, "must be text"),
        pytest.param("x" * (2**24 + 1), {}, "limit", id="huge"),
        ("x", {"metadata": {"f": object()}}, "JSON"),
        ("x", {"metadata": {"f": "y" * 2**21}}, "at most"),
        ("x", {"max_steps": 0}, "at least 1"),
        pytest.param("x", {"max_steps": 10**5000}, "can't be stored", id="endless steps"),
        pytest.param("x", {"tool_concurrency": 10**5000}, "can't be stored", id="endless lanes"),
        pytest.param("x", {"metadata": {"n": 10**5000}}, "can't be stored", id="endless metadata"),
        ("x", {"when_busy": "later"}, "when_busy"),
        ("x", {"tools": [print]}, "True or False"),
        ("x", {"temprature": 1}, "temprature"),
        ("x", {"message_id": ""}, "message id"),
        ("x", {"images": ["missing.png"]}, "missing.png"),
        ("x", {"images": [b"plain text"]}, "not a PNG"),
    ],
)
async def test_a_bad_message_is_refused_by_cause_and_changes_nothing(text, options, cause):
    machine = machine_for()
    with pytest.raises(errors.InputError, match=cause):
        await machine.submit(text, **options)
    assert await journal(machine) == []


async def test_logs_name_the_conversation_and_turn_and_hold_no_text(caplog):
    def lookup(query: str) -> str:
        return "result-text"

    machine = machine_for(
        TransientModelError("busy"), call("lookup", query="query-text"), "answer-text", tools=[lookup]
    )
    with caplog.at_level(logging.DEBUG, "agent_fsm"):
        reply = await machine.process_message("prompt-text")
    assert {record.message.split()[0] for record in caplog.records} >= {"model_failed", "state_changed", "turn_ended"}
    assert {(r.fields["conversation_id"], r.fields["turn_id"]) for r in caplog.records} == {
        (machine.id, reply.message_id)
    }
    assert "-text" not in caplog.text


def test_the_library_is_silent_and_light_until_it_is_used():
    program = """
import sys
from agent_fsm import Agent, ChatAgentStateMachine
from agent_fsm.testing import ScriptedModel, call
Agent("openai:gpt-5-mini")
assert not {"openai", "structlog", "rich"} & sys.modules.keys()
def broken(): raise KeyError("secret")
ChatAgentStateMachine(Agent(ScriptedModel([call("broken"), "ok"]), tools=[broken])).ask("go")
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
