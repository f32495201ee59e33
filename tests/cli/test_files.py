"""Files, progress and withheld messages at the command line."""

import io
from pathlib import Path

from agent_fsm import AssistantMessage, TextDelta, events
from agent_fsm.cli.keyboard import pasted_paths
from agent_fsm.cli.terminal import Screen
from agent_fsm.cli.view import View
from tests.wire_server import answer, tool_calls


def last_said(server):
    return [str(request.json["messages"][-1]["content"]) for request in server.requests]


def test_files_progress_and_withheld_messages_in_a_pipe_and_in_show(shell, serve):
    server = serve(tool_calls(("survey", "{}")), answer("Read."), answer("A secret."))
    (shell.folder / "a b.txt").write_text("First file.")
    (shell.folder / "c.txt").write_text("Second file.")
    arguments = "chat", "bots:guarded", "-v", "-c", "x", "--file", "a b.txt", "--file", "c.txt"
    done = shell.run(*arguments, input="\nRead these.\nTell a secret.\n/file c.txt\n", status=1)
    assert done.stdout == "Read.\n"
    assert all(text in last_said(server)[0] for text in ("Read these.", "First file.", "Second file."))
    assert last_said(server)[-1] == "/file c.txt"
    assert r"… a \x1b[2J \u202eb" in done.stderr
    timeline = shell.run("conversations", "show", "x").stdout
    for shown in (done.stderr, timeline):
        assert "+ a b.txt · text/plain · 11 bytes" in shown
        assert "+ survey.pdf · application/pdf · 2.0 kB" in shown
        assert shown.count("the message is withheld") == 1
    assert "withheld: A secret." in timeline
    assert "A secret." not in done.stderr


def test_a_file_is_attached_at_the_prompt_and_can_go_alone(shell, serve):
    server = serve(answer("Read."), answer("Again."))
    (shell.folder / "my notes.txt").write_text("Buy milk.")
    with shell.terminal("chat") as terminal:
        terminal.type("/file missing.txt\n", after="you> ")
        terminal.expect("error: ", "missing.txt")
        terminal.type("/file my\\ notes.txt \n", after="you> ")
        terminal.expect("+ my notes.txt · text/plain · 9 bytes")
        terminal.type("\n", after="you> ")
        terminal.expect("Read.")
        terminal.type("more\n", after="you> ")
        terminal.expect("Again.")
    assert "Buy milk." in last_said(server)[0]
    assert last_said(server)[1] == "more"


def test_paths_are_read_as_terminals_paste_them(tmp_path):
    (path := tmp_path / "it's a file.txt").touch()
    escaped = str(path).replace(" ", "\\ ").replace("'", "\\'")
    quoted = "'" + str(path).replace("'", "'\\''") + "'"
    for text in (str(path), f'"{path}"', escaped, quoted, path.as_uri()):
        assert pasted_paths(text) == [path]
    assert pasted_paths(f"{escaped} ~/b") == [path, Path.home() / "b"]
    assert pasted_paths("it's gone") == [Path("it's gone")]


def test_a_withheld_answer_is_not_completed_on_the_screen():
    view = View(Screen(file := io.StringIO()), None)
    view.show(TextDelta("The code", 1))
    view.show(events.ModelResponded(AssistantMessage("The code is 42.", withheld=True), "model", 1, 0))
    assert file.getvalue().startswith("The code\n  [the text above was withheld")
    assert "42" not in file.getvalue()
