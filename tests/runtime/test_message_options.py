"""A message's own model, output type and settings, and progress from the tools that it sets going."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

from agent_fsm import (
    AgentHost,
    Context,
    ModelSettings,
    ProgressDelta,
    State,
    TextDelta,
    Transition,
    Workflow,
    errors,
    tool,
)
from agent_fsm.testing import ScriptedModel, call
from tests.support import Gate, agent_for, journal, machine_for, requests
from tests.wire_server import WireServer, answer


class City(BaseModel):
    name: str


async def test_a_message_sets_its_own_model_output_type_and_settings_for_itself_alone():
    other, heard = ScriptedModel(['{"name": "Oslo"}']), []
    machine = machine_for("Plain.", settings=ModelSettings(temperature=1, max_output_tokens=9))
    machine.set_response_callback(heard.append)
    options = {"model": other, "output_type": City, "settings": ModelSettings(temperature=0), "message_id": "1"}
    for _ in range(2):
        assert (await machine.process_message("Capital?", **options)).output == City(name="Oslo")
    assert other.requests[0].settings == ModelSettings(temperature=0, max_output_tokens=9)
    assert (await machine.process_message("And?")).output is None
    assert (requests(machine)[0].output, requests(machine)[0].settings.temperature) == (None, 1)
    assert [reply.output for reply in heard] == [City(name="Oslo"), None]


async def test_a_states_own_model_and_output_type_stay():
    judge, other = ScriptedModel(['{"name": "Oslo"}']), ScriptedModel(["Hello."])
    states = [State("Talk", instructions="Talk."), State("Judge", prompt="Where?", model=judge, output_type=City)]
    moves = [Transition("on", "Talk", "Judge", by="auto"), Transition("back", "Judge", "Talk", by="app")]
    reply = await machine_for(workflow=Workflow(states, moves)).process_message("Hi", model=other, output_type=str)
    assert reply.output == City(name="Oslo") and len(other.requests) == 1


@pytest.mark.parametrize("option", ["model", "output_type"])
async def test_a_model_or_type_that_cannot_be_stored_fails_on_resume(store, option):
    gate = Gate()
    host = AgentHost(agent_for(gate), store=store)
    value = ScriptedModel([gate]) if option == "model" else City
    await (await host.open("c")).submit("go", message_id="1", **{option: value})
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with AgentHost(agent_for(), store=store) as host:
        with pytest.raises(errors.ResumeError, match="gone with their process"):
            await (await host.open("c")).process_message("go", message_id="1")


async def test_a_named_model_and_settings_are_stored_and_so_resume(store, monkeypatch):
    gate = Gate()
    with WireServer(answer("From the named model.")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        host = AgentHost(agent_for(instructions=gate), store=store)
        await (await host.open("c")).submit("go", model="openai:other", settings=ModelSettings(temperature=0.25))
        await gate.reached.wait()
        await host.aclose(grace=0)
        async with AgentHost(agent_for(), store=store) as host:
            await host.recover()
            assert (await host.open("c")).history[-1].text == "From the named model."


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "nonsense"}, "names no model"),
        ({"model": 7}, "A model is"),
        ({"settings": {"temperature": 1}}, "ModelSettings"),
        ({"settings": ModelSettings(extra_body={"f": object()})}, "JSON"),
        ({"files": "notes.txt"}, "files is a list"),
    ],
)
async def test_a_bad_option_is_refused_before_anything_is_stored(options, cause):
    machine = machine_for()
    with pytest.raises(errors.AgentError, match=cause):
        await machine.submit("go", **options)
    assert await journal(machine) == []


@pytest.mark.parametrize(("choice", "then"), [("required", None), ("pay", None), ("auto", "auto"), ("none", "none")])
async def test_a_choice_that_forces_a_call_holds_for_the_first_reply_only(choice, then):
    machine = machine_for(call("pay"), "ok", tools=[tool(lambda: 0, name="pay")])
    await machine.process_message("go", settings=ModelSettings(tool_choice=choice))
    assert [request.settings.tool_choice for request in requests(machine)] == [choice, then]


async def test_a_choice_of_no_tool_is_named():
    machine = machine_for(tools=[tool(lambda: 0, name="pay")], settings=ModelSettings(tool_choice="pya"))
    with pytest.raises(errors.ConfigurationError, match="'pya', which names no tool"):
        await machine.process_message("go")


@pytest.mark.parametrize("in_thread", [False, True])
async def test_progress_is_live_line_by_line_and_is_neither_stored_nor_sent(in_thread):
    seen, contexts = threading.Event(), []

    def work(context: Context):
        contexts.append(context)
        context.progress("Page 1")
        context.progress("Page 2")
        return seen.wait(20)

    async def async_work(context: Context):
        contexts.append(context)
        context.progress("Page 1")
        context.progress("Page 2")
        return await asyncio.to_thread(seen.wait, 20)

    def reply(_):
        contexts[0].progress("Too late")
        return "Done."

    machine, lines, said = (
        machine_for(call("f"), reply, tools=[tool(work if in_thread else async_work, name="f")]),
        [],
        "",
    )
    async with machine.stream("go") as stream:
        async for event in stream:
            said += event.text if isinstance(event, TextDelta) else ""
            if isinstance(event, ProgressDelta):
                lines.append((event.text, event.call_id))
                seen.set()
    (result,) = stream.reply.tool_results
    assert (lines, said, result.text) == ([("Page 1", result.call_id), ("Page 2", result.call_id)], "Done.", "true")
    assert "Page" not in repr(await journal(machine))
