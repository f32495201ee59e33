import signal
import subprocess
import sys

import pytest

from tests.cli.shell import DEFUSED, HOSTILE, until
from tests.wire_server import CUT, HANG, WireServer, answer, chunk, plain, stream, tool_calls


def last_said(server):
    return [request.json["messages"][-1]["content"] for request in server.requests]


def test_each_line_is_a_message_and_stdout_has_only_the_answers(shell, serve):
    server = serve(answer("One", "."), answer("Two\tcolumns.\n"))
    done = shell.run("chat", input="\ufefffirst é\r\n\r\n  \n/fire second".encode())
    assert (done.stdout, done.stderr) == ("One.\nTwo\tcolumns.\n", "")
    assert last_said(server) == ["first é", "/fire second"]
    assert len(server.requests[1].json["messages"]) == 3
    assert not (shell.folder / "data").exists()


def test_regenerate_asks_again_and_the_timeline_says_so(shell, serve):
    server = serve(answer("One."), answer("Two."))
    assert shell.run("chat", "--conversation", "c", input="hi\n/regenerate\n").stdout == "One.\nTwo.\n"
    assert last_said(server) == ["hi", "hi"]
    assert "asked to regenerate" in shell.run("conversations", "show", "c").stdout


def test_progress_and_failed_attempts_stay_out_of_stdout(shell, serve):
    serve(tool_calls(("add", '{"a": 2, "b": 3}')), stream(chunk("Wrong"), CUT), answer("Five."))
    done = shell.run("chat", "bots:agent", "--verbose", input="2+3?\n")
    assert done.stdout == "Five.\n"
    for shown in ("Ready ─enqueue→ ProcessingQueue", 'add {"a": 2, "b": 3}', "add 5", "attempt 2 failed", "own output"):
        assert shown in done.stderr


def test_a_failed_turn_sets_the_status_and_the_rest_go_on(shell, serve):
    serve(plain(400, {"error": {"message": "No such thing."}}), answer("Fine."))
    done = shell.run("chat", input="a\nb\n", status=1)
    assert done.stdout == "Fine.\n"
    (line,) = done.stderr.splitlines()
    assert "No such thing." in line


def test_a_closed_pipe_is_quiet_and_stops_the_chat(shell, serve):
    server = serve(answer("Yes."))
    with shell.start("chat") as process:
        process.stdout.close()
        assert process.communicate(b"a\nb\nc\n", 60)[1] == b""
    assert len(server.requests) == 1


def test_an_interrupt_cancels_the_turn_and_reads_no_more(shell, serve):
    server = serve(stream(chunk("Hm"), HANG))
    with shell.start("chat", "-c", "one") as process:
        process.stdin.write(b"a\nb\n")
        process.stdin.flush()
        until(lambda: server.requests)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert len(server.requests) == 1
    assert "cancelled" in shell.run("conversations", "show", "one").stdout


def test_control_characters_do_not_get_through(shell, serve):
    serve(answer(HOSTILE), plain(400, {"error": {"message": HOSTILE}}))
    done = shell.run("chat", input="a\nb\n", status=1)
    assert done.stdout == DEFUSED + "\n"
    assert done.stderr.strip().isprintable()


def test_an_explicit_model_replaces_the_agents_and_the_variable_does_not(shell, serve):
    server = serve(answer("Hi."))
    shell.run("chat", "bots:agent", input="a")
    shell.run("chat", "bots.py:agent", "--model", "openai:other", input="a")
    assert [request.json["model"] for request in server.requests] == ["own", "other"]
    assert server.requests[1].json["tools"]


def test_a_pipe_never_approves(shell, serve):
    server = serve(tool_calls(("pay", '{"amount": 5}')), answer("Paid."))
    for _ in range(2):
        line = shell.refusal("chat", "bots:agent", "-c", "bill", input="y\ny\nyes\n")
        assert 'pay {"amount":5} needs approval' in line and "--conversation bill" in line
    assert len(server.requests) == 1
    assert not (shell.folder / "paid.txt").exists()
    assert "module:agent" in shell.refusal("chat", "-c", "bill", input="hello")


def test_an_exception_in_a_tool_shows_where(shell, serve):
    serve(tool_calls(("crash", "{}")), answer("Sorry."))
    done = shell.run("chat", "bots:agent", input="go")
    line = (shell.folder / "bots.py").read_text().splitlines().index('    raise KeyError("oops")') + 1
    assert f"bots.py:{line}: KeyError: 'oops'" in done.stderr


def test_fire_takes_a_move_and_a_bad_one_is_explained(shell, serve):
    server = serve(answer("Unused."))
    lines = '/fire\n/fire verify\n/fire close {oops\n/fire close {"reason": "all done"}\nhello\n'
    done = shell.run("chat", "bots:desk", "-v", "-c", "desk", input=lines, status=1)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error")]
    for error, expected in zip(errors, ["Legal now: close", "by 'model'", "not JSON", "has ended"], strict=True):
        assert expected in error
    assert "Open ─close→ Done" in done.stderr
    assert "all done" in shell.run("conversations", "show", "desk").stdout
    assert not server.requests


def test_no_model_and_no_key_each_get_one_line(shell, serve):
    assert "--model or AGENT_FSM_MODEL" in shell.refusal("chat", input="hi")
    assert "PREFIX:NAME" in shell.refusal("chat", "--model", "gpt", input="hi")
    serve(plain(401, {"error": {"message": "Who are you?"}}))
    del shell.env["OPENAI_API_KEY"]
    assert "OPENAI_API_KEY" in shell.refusal("chat", input="hi")


def test_a_dead_server_gets_one_line(shell):
    with WireServer() as server:
        shell.use(server)
    assert server.address in shell.refusal("chat", "bots:agent", input="hi")


def test_a_missing_extra_gets_one_line(shell):
    (shell.folder / "xllamacpp.py").write_text("raise ModuleNotFoundError(name='xllamacpp')")
    assert '".[local]"' in shell.refusal("chat", "--model", "local:./weights.gguf", input="hi")


def test_input_that_is_not_utf8_is_refused(shell, serve):
    server = serve(answer("Hi."))
    assert "not UTF-8" in shell.refusal("chat", input="hi\n".encode("utf-16"))
    assert not server.requests


@pytest.mark.parametrize(
    ("target", "source", "expected"),
    [
        ("nowhere:agent", "", "no module 'nowhere'"),
        ("nowhere.py:agent", "", "no file nowhere.py"),
        ("a/b:agent", "", "names no module"),
        ("ollama:qwen3", "", "--model ollama:qwen3"),
        ("bots:agnet", "", "Try bots:agent or bots:desk"),
        ("bots:add", "", "is a function, not an Agent"),
        ("mine:agent", "\nimport absent_package", "mine.py:2: ModuleNotFoundError"),
        ("mine.py:agent", "import json\n\njson.loads('{')", "mine.py:3: JSONDecodeError"),
        ("mine:agent", "\n\ndef (", "mine.py:3: SyntaxError"),
        ("mine", "raise SystemExit(0)", "mine.py:1: SystemExit"),
    ],
)
def test_a_bad_module_gets_one_line(shell, target, source, expected):
    (shell.folder / "mine.py").write_text(source)
    assert expected in shell.refusal("chat", target)


def test_the_installed_command_finds_a_module_and_a_file_finds_its_neighbours(shell, serve):
    serve(answer("Hi."))
    shell.program = ("-P", "-c", "from agent_fsm.cli import main; main()")
    assert shell.run("chat", "bots:agent", input="a").stdout == "Hi.\n"
    (shell.folder / "sub").mkdir()
    (shell.folder / "bots.py").rename(shell.folder / "sub/neighbour.py")
    (shell.folder / "sub/types.py").write_text("from neighbour import agent\nprint('loading')")
    assert shell.run("chat", "sub/types.py", input="a").stdout == "Hi.\n"


def test_help_imports_nothing_slow():
    run = [sys.executable, "-X", "importtime", "-m", "agent_fsm.cli", "--help"]
    done = subprocess.run(run, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "conversations" in done.stdout and "typer" in imported
    assert not imported & {"openai", "pydantic", "rich.console", "structlog", "agent_fsm.cli.chat"}
