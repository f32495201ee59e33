import json
import os
import re
import threading

import pytest

from agent_fsm import ChatAgentStateMachine, LimitError, Usage
from agent_fsm.core.messages import AssistantMessage
from agent_fsm.models.base import Completion
from agent_fsm.testing import ScriptedModel, call
from examples import coding_agent
from tests.cli.shell import Shell, example
from tests.wire_server import DONE, HANG, WireServer, chunk, plain, stream, usage

FILES = 50
TASK = "Rename old_name to new_name everywhere."
CONTEXT_TOKENS = 32_000


async def results(folder, *calls):
    """What the model is told of some calls, with every edit approved."""
    model = ScriptedModel([*calls, "Done."], name="claude-haiku-4-5")
    machine = ChatAgentStateMachine(coding_agent.make_agent(model, folder))
    reply = await machine.process_message("Go.")
    while reply.pending_approvals:
        reply = await machine.approve(reply.pending_approvals[0].id)
    return [result.text for result in reply.tool_results]


async def test_nothing_outside_the_folder_or_hidden_in_it_can_be_reached(tmp_path):
    (folder := tmp_path / "project").mkdir()
    for file in (tmp_path / "outside.txt", folder / ".env"):
        file.write_text("secret")
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    paths = ["../outside.txt", str(tmp_path / "outside.txt"), "link.txt", "up/outside.txt", "a/../.env", "pipe"]
    calls = [call("read", path=path) for path in paths] + [call("search", text="secret", path=p) for p in [*paths, ""]]
    calls += [call("edit", path=path, old="secret", new="x") for path in paths]
    told = await results(folder, *calls, call("edit", path="up/new.txt", old="", new="x"))
    assert not any("secret" in text or "Edited" in text for text in told)
    assert (tmp_path / "outside.txt").read_text() == "secret" and not (tmp_path / "new.txt").exists()


@pytest.mark.parametrize(("start", "ending"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n"), (b"# caf\xe9 ", b"\n")])
async def test_an_edit_changes_only_its_text(tmp_path, start, ending):
    (file := tmp_path / "run.sh").write_bytes(start + ending.join([b"one", b"two", b"three", b""]))
    file.chmod(0o755)
    edits = [call("edit", path="run.sh", old=old, new=new) for old, new in [("one\ntwo", "1\n2"), ("three", "3\n4")]]
    *_, shown = await results(tmp_path, *edits, call("read", path="run.sh"))
    assert file.read_bytes() == start + ending.join([b"1", b"2", b"3", b"4", b""])
    assert shown.endswith("1\n2: 2\n3: 3\n4: 4") and os.access(file, os.X_OK) and [*tmp_path.iterdir()] == [file]


async def test_an_edit_needs_one_match_and_makes_a_file_only_where_there_is_none(tmp_path):
    make = call("edit", path="new/a.py", old="", new="x = x\n")
    made, again, twice = await results(tmp_path, make, make, call("edit", path="new/a.py", old="x", new="y"))
    assert made.startswith("Edited") and "must be there once" in again and "2 times" in twice
    assert (tmp_path / "new/a.py").read_text() == "x = x\n"


async def test_a_long_file_is_read_in_pages_and_a_search_says_when_there_is_more(tmp_path):
    (tmp_path / "long.txt").write_text("A line of text.\n" * 1000)
    page, found, listed = await results(
        tmp_path, call("read", path="long.txt"), call("search", text="a LINE"), call("search")
    )
    first_line = int(re.search(r"from line (\d+)", page)[1])
    (rest,) = await results(tmp_path, call("read", path="long.txt", first_line=first_line))
    assert (page + rest).count("A line") == 1000
    assert found.startswith("long.txt:1: A line") and found.endswith("Narrow the search.]") and listed == "long.txt"


async def test_a_search_shows_its_match_in_a_line_that_is_too_long_to_read(tmp_path):
    (tmp_path / "min.js").write_text("x" * 60_000 + "needle\nend")
    shown, found = await results(tmp_path, call("read", path="min.js"), call("search", text="needle"))
    assert "goes on" in shown and shown.endswith("2: end") and found.endswith("needle")


async def test_it_stops_at_its_cost_limit(tmp_path):
    step = Completion(AssistantMessage("", (call("search"),)), Usage(10, 10, reported_cost=0.4))
    agent = coding_agent.make_agent(ScriptedModel([step], repeat=True), tmp_path, dollars=1)
    with pytest.raises(LimitError, match=r"\$1.20"):
        await ChatAgentStateMachine(agent).process_message("Go.")


class Coder:
    """A server that searches, reads and edits each file. It knows where it is only from the request."""

    def __init__(self):
        self.hanging = threading.Event()
        self.outage = [plain(503, {"error": {"message": "Down."}})] * 4
        self.steps = set()

    def __call__(self, request):
        messages = request.json["messages"]
        tokens = len(json.dumps(request.json)) // 4
        if tokens > CONTEXT_TOKENS:
            return plain(400, {"error": {"message": "That is over the maximum context length."}})
        if "tools" not in request.json:
            return stream(chunk("Some files are done.", finish="stop"), usage(tokens, 5), DONE)
        assert messages[1]["content"] == TASK
        step = int(messages[-1].get("tool_call_id", "step_0").removeprefix("step_")) + 1
        if step == 70 and not self.hanging.is_set():
            return stream(self.hanging.set, HANG)
        if step == 110 and self.outage:
            return self.outage.pop()
        self.steps.add(step)
        if step > 3 * FILES:
            return stream(chunk("All are renamed.", finish="stop"), usage(tokens, 5), DONE)
        path = f"file{(step - 1) // 3}.py"
        name, arguments = [
            ("search", {"text": "old_name", "path": path}),
            ("read", {"path": path}),
            ("edit", {"path": path, "old": "old_name", "new": "new_name"}),
        ][(step - 1) % 3]
        calls = [{"index": 0, "id": f"step_{step}", "function": {"name": name, "arguments": json.dumps(arguments)}}]
        return stream(chunk(tool_calls=calls, finish="tool_calls"), usage(tokens, 20), DONE)


def test_it_finishes_150_steps_in_a_small_context_through_a_kill_and_an_outage(tmp_path):
    filler = "# A comment that makes the file long.\n" * 250
    for number in range(FILES):
        (tmp_path / f"file{number}.py").write_text(f"{filler}old_name = {number}\n")
    shell, coder = Shell(tmp_path, example("coding_agent")), Coder()
    options = "--model", "openai:gpt-5-mini", "--conversation", "rename", "--store", ".chats.db"
    with shell.use(WireServer(coder)):
        with shell.terminal(*options) as terminal:
            terminal.type(f"{TASK}\n", after="you> ")
            for _ in range(23):
                terminal.type("y\n", after="Run it?")
            assert coder.hanging.wait(60)
            terminal.process.kill()
        with shell.terminal(*options) as terminal:
            for _ in range(FILES - 23):
                terminal.type("y\n", after="Run it?")
            terminal.expect("All are renamed.", "you> ")
    assert coder.steps == set(range(1, 152)) and not coder.outage and "✗" not in terminal.text
    assert all((tmp_path / f"file{n}.py").read_text() == f"{filler}new_name = {n}\n" for n in range(FILES))
    assert 0.3 < float(re.findall(r"\$([\d.]+)", terminal.text)[-1]) < 5
