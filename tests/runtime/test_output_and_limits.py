import base64
import subprocess
import sys

import pytest
from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AssistantMessage,
    ChatAgentStateMachine,
    LimitError,
    Limits,
    ModelSettings,
    OpenAIChat,
    TextDelta,
    Usage,
    errors,
    tool,
)
from agent_fsm.models.base import Completion
from agent_fsm.testing import FakeClock, call
from tests.support import Gate, agent_for, assert_sound, journal, machine_for, requests
from tests.wire_server import WireServer, answer

noop = tool(lambda: "ok", name="noop")


class City(BaseModel):
    name: str
    population: int


async def test_structured_output_works_with_tools_and_streaming():
    text = '```json\n{"name": "Oslo", "population": 700000}\n```'
    machine = machine_for(call("noop"), text, tools=[noop], output_type=City)
    async with machine.stream("go") as stream:
        deltas = [event.text async for event in stream if isinstance(event, TextDelta)]
    assert stream.reply.output == City(name="Oslo", population=700000)
    assert "".join(deltas) == text
    assert requests(machine)[0].output.name == "City" and '"population"' in requests(machine)[0].instructions


async def test_invalid_output_goes_back_to_the_model():
    machine = machine_for('{"name": "Oslo"}', '{"name": "Oslo", "population": 1}', output_type=City)
    assert (await machine.process_message("go")).output.population == 1
    assert "population: Field required" in requests(machine)[1].messages[-1].text


async def test_output_that_stays_invalid_fails_after_a_bounded_number_of_corrections():
    machine = machine_for("Oslo, I think.", repeat=True, tools=[noop], output_type=City)
    with pytest.raises(errors.OutputError, match="does not fit City") as caught:
        await machine.process_message("go")
    assert caught.value.partial_text == "Oslo, I think."
    assert [len(request.tools) for request in requests(machine)] == [1, 1, 0]
    assert_sound(await journal(machine))


def test_mypy_sees_the_output_type(tmp_path):
    (tmp_path / "program.py").write_text("""
from pydantic import BaseModel
from agent_fsm import Agent, AgentHost, ChatAgentStateMachine, Context, tool
class City(BaseModel):
    name: str
@tool(timeout=1)
def look(context: Context[int], name: str) -> bytes:
    reveal_type(context.deps)
    return b""
async def main() -> None:
    agent = Agent("local", output_type=City, tools=[look])
    reveal_type((await ChatAgentStateMachine(agent).process_message("x", tools=False)).output)
    ticket = await (await AgentHost(agent).open("c")).submit("x")
    reveal_type((await ticket).output)
    reveal_type(ChatAgentStateMachine(Agent("local")).ask("x").output)
""")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py"], capture_output=True, text=True
    )
    revealed = [line.split('"')[1].removeprefix("builtins.") for line in done.stdout.splitlines() if "Revealed" in line]
    assert (done.returncode, revealed) == (0, ["int", "program.City", "program.City", "None"]), done.stdout


def spending(tokens, *calls):
    return Completion(AssistantMessage("ok", calls), Usage(tokens, 1))


async def test_usage_is_summed_over_the_turn_and_the_conversation_and_absent_is_not_zero():
    machine = machine_for(AssistantMessage("ok"), spending(10, call("noop")), spending(20), spending(5), tools=[noop])
    assert (await machine.process_message("a")).usage.total_tokens is None
    assert (await machine.process_message("b")).usage == Usage(30, 2)
    await machine.process_message("c")
    assert machine.usage == Usage(35, 3)


@pytest.mark.parametrize("limits", [Limits(tokens=100), Limits(conversation_tokens=100)])
async def test_a_token_limit_ends_the_turn_cleanly(limits):
    machine = machine_for(spending(49, call("noop")), repeat=True, tools=[noop], limits=limits)
    with pytest.raises(LimitError, match="100 tokens"):
        await machine.process_message("go")
    assert len(requests(machine)) == 2
    assert_sound(await journal(machine))


async def test_a_token_limit_holds_when_the_server_reports_no_usage():
    machine = machine_for(AssistantMessage("", (call("noop"),)), repeat=True, tools=[noop], limits=Limits(tokens=100))
    with pytest.raises(LimitError, match="100 tokens"):
        await machine.process_message("x" * 200)
    assert len(requests(machine)) == 2


async def test_a_time_limit_ends_the_turn_in_mid_stream():
    machine = machine_for(["So far", Gate()], limits=Limits(seconds=0.05))
    with pytest.raises(LimitError, match=r"0\.05 seconds"):
        await machine.process_message("go")
    assert machine.history[-1] == AssistantMessage("So far", interrupted=True)
    assert_sound(await journal(machine))


async def test_a_pause_does_not_count_against_the_time_limit():
    clock = FakeClock()
    agent = agent_for(call("noop"), "ok", tools=[tool(noop, needs_approval=True)], limits=Limits(seconds=60))
    machine = ChatAgentStateMachine(agent, clock=clock)
    (request,) = (await machine.process_message("go")).pending_approvals
    await clock.advance(86400)
    assert (await machine.approve(request.id)).text == "ok"


async def test_images_and_settings_reach_the_server(tmp_path):
    png = b"\x89PNG\r\n\x1a\n" + bytes(8)
    (tmp_path / "photo.JPG").write_bytes(png)
    with WireServer(answer("A cat.")) as server:
        agent = Agent(OpenAIChat("m", base_url=server.url), settings=ModelSettings(temperature=0))
        images = [tmp_path / "photo.JPG", png, "https://example.com/cat.png"]
        await ChatAgentStateMachine(agent).process_message("What?", images=images, metadata={"sender": "ada"})
    body = server.requests[0].json
    data_url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    assert [part["image_url"]["url"] for part in body["messages"][0]["content"][1:]] == [data_url, data_url, images[2]]
    assert body["temperature"] == 0 and "reasoning_effort" not in body and "ada" not in str(body)
