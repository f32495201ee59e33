import shlex
import subprocess

import pytest

from tests.cli.shell import DEFUSED, HOSTILE, Shell, example
from tests.wire_server import WireServer, answer, plain, tool_calls


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, example("demo"))


def test_it_shows_what_the_model_did_and_draws_the_path(shell):
    replies = answer("Lyon."), tool_calls(("multiply", '{"a": 6, "b": 7}')), answer("Many."), answer(HOSTILE)
    with shell.use(WireServer(*replies)) as server:
        shown = shell.run("--model", "openai:named").stdout
    order = [
        "─enqueue→",
        "Message 1 of 3",
        "Lyon.",
        "─next_message→",
        "multiply 42",
        "Many.",
        DEFUSED,
        "─finish→ Ready",
    ]
    places = [shown.index(text) for text in order]
    assert places == sorted(places)
    assert "3 of 3 answered, with 1 tool call" in shown
    assert server.requests[0].json["model"] == "named"
    assert "next_message \N{MULTIPLICATION SIGN}2" in (shell.folder / "out/demo.svg").read_text("utf-8")


def test_its_last_line_is_a_command_that_works_with_nothing_on_the_path(shell):
    with shell.use(WireServer(answer("Hello."))):
        command = shell.run("--model", "openai:named").stdout.splitlines()[-1].partition(": ")[2]
        env = shell.env | {"PATH": ""}
        done = subprocess.run(shlex.split(command), input="Hi\n", env=env, capture_output=True, text=True, timeout=120)
    assert done.stdout == "Hello.\n", done.stderr


def test_a_refused_key_is_said_once(shell):
    with shell.use(WireServer(plain(401, {"error": {"message": "Bad key."}}))):
        (line,) = shell.run(status=1).stderr.splitlines()
    assert "Bad key." in line


def test_the_real_model_calls_the_tool(shell, small_model):
    shown = shell.run().stdout
    assert f"multiply {1234 * 5678}" in shown and "3 of 3 answered" in shown
