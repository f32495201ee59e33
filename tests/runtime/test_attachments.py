"""Images and files, from a message or a tool to a server, and what they cost in memory."""

import base64
import gc
import json
import os
import threading
import tracemalloc

import pytest

from agent_fsm import (
    Agent,
    AgentHost,
    ChatAgentStateMachine,
    File,
    Image,
    Limits,
    OpenAIChat,
    OpenAIResponses,
    SQLiteStore,
    errors,
    tool,
)
from agent_fsm.testing import call
from tests.models.test_responses import done, ending, said
from tests.support import agent_for, machine_for, requests
from tests.wire_server import WireServer, answer, stream, tool_calls

PNG, OTHER, PDF = b"\x89PNG\r\n\x1a\none", b"\x89PNG\r\n\x1a\ntwo", b"%PDF-1.7 terms"


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


async def test_a_model_gets_a_messages_images_in_order_its_text_files_as_text_and_its_pdfs(tmp_path):
    (tmp_path / "notes.txt").write_bytes("café".encode("utf-16"))
    machine, remote = machine_for("ok"), "https://example.com/a.png"
    await machine.process_message(
        "", files=[PNG, Image(remote), tmp_path / "notes.txt", OTHER, File(PDF, name="t.pdf")]
    )
    (sent,) = requests(machine)[0].messages
    assert sent.images == (url(PNG), remote, url(OTHER))
    assert sent.text == "[File: notes.txt]\ncafé\n[End of file]"
    assert [(file.name, file.data) for file in sent.files] == [("t.pdf", PDF)]
    assert await machine.history[0].files[0].read() == PNG


async def test_a_text_file_from_a_tool_is_cut_like_any_result():
    read = tool(lambda: ["Found it.", File(b"x" * 50)], name="read")
    machine = machine_for(call("read"), "ok", tools=[read], limits=Limits(result_chars=20))
    await machine.process_message("go")
    text = requests(machine)[-1].messages[-1].text
    assert text.startswith("Found it.") and "first 20 of 50 characters" in text


async def test_images_go_with_a_history_a_fork_and_an_export_and_outlive_the_original(store, tmp_path):
    agent = agent_for("ok", repeat=True)
    async with AgentHost(agent, store=store) as host:
        await (machine := await host.open("c")).process_message("Look.", images=[PNG])
        await ChatAgentStateMachine(agent, history=machine.history).process_message("Alone.")
        await (await host.open("imported")).import_history(machine.history)
        await host.archive.fork("c", "fork")
        with (tmp_path / "c.jsonl").open("wb") as file:
            await host.archive.export("c", file)
        await host.archive.delete("c")
        await host.archive.import_file(tmp_path / "c.jsonl", "copy")
        for id in ("imported", "fork", "copy"):
            await (await host.open(id)).process_message("Again.")
    assert [request.messages[0].images for request in agent.model.requests] == [(url(PNG),)] * 5


async def test_stored_images_are_not_held_in_memory(tmp_path):
    class Forgetful:
        name = "forgetful"

        async def complete(self, request, sink):
            return await agent_for("ok").model.complete(request, sink)

    async with AgentHost(Agent(Forgetful()), store=SQLiteStore(tmp_path / "db")) as host:
        machine = await host.open("c")
        await machine.process_message("Warm.", images=[PNG])
        tracemalloc.start()
        try:
            for _ in range(10):
                await machine.process_message("Look.", images=[PNG + os.urandom(2**20)])
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 2**21


async def test_a_lazy_result_is_consumed_in_the_tools_thread_and_under_its_timeout():
    threads, release = [], threading.Event()

    def fetch(page):
        threads.append(threading.current_thread())
        return page == 0 or release.wait(20)

    machine = machine_for(call("pages"), "ok", tools=[tool(lambda: map(fetch, range(2)), name="pages", timeout=0.2)])
    (result,) = (await machine.process_message("go")).tool_results
    release.set()
    assert result.text.startswith("Outcome unknown") and threading.current_thread() not in threads


LOOK = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}


@pytest.mark.parametrize(
    ("model", "replies"),
    [
        (OpenAIChat, [tool_calls(("look", "{}")), answer("Seen.")]),
        (OpenAIResponses, [stream(done(LOOK), ending()), stream(done(said("Seen.")), ending())]),
    ],
    ids=["chat", "responses"],
)
async def test_a_tools_screenshot_reaches_a_server_in_each_wire_format_and_after_a_restart(model, replies, tmp_path):
    look = tool(lambda: ["The page.", Image(PNG)], name="look")
    with WireServer(*replies) as server:
        for text in ("Look.", "And now?"):
            agent = Agent(model("m", base_url=server.url), tools=[look])
            async with AgentHost(agent, store=SQLiteStore(tmp_path / "db")) as host:
                assert (await (await host.open("c")).process_message(text)).text == "Seen."
    assert [json.dumps(request.json).count(url(PNG)) for request in server.requests] == [0, 1, 1]


async def test_the_url_of_a_document_is_not_taken_for_an_image():
    with pytest.raises(errors.InputError, match="Download it"):
        await machine_for("ok").process_message("Read.", files=["https://example.com/terms.PDF?v=2"])
