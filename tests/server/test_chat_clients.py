"""The real `ai` and `@ag-ui/client` packages, in Node, against a server in a process of its own."""

import json
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cli.shell import Process, Shell

HERE = Path(__file__).parent
PNG = "data:image/png;base64,iVBORw0KGgo="


class Chat:
    """Calling it gives the client a command, and returns the lines on its screen."""

    def __init__(self, kind, node, folder, stack):
        self.kind, self.folder, self._stack = kind, folder, stack
        # The test holds the port, so that it is the same across a restart.
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        origin = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        command = [node, HERE / "clients/client.js", kind, origin, "chat-1"]
        self._client = stack.enter_context(Process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def serve(self, *options):
        shell, fd = Shell(self.folder, [HERE / "chat_bot.py"]), self._listener.fileno()
        self.server = self._stack.enter_context(shell.start(str(fd), *options, pass_fds=[fd], stderr=None))

    def restart(self):
        self.server.kill()
        self.server.wait()
        self.serve()

    def __call__(self, *command, error=None, waiting=0):
        print(json.dumps(command), file=self._client.stdin, flush=True)
        screen = json.loads(self._client.stdout.readline())
        assert (error in screen["error"]) if error else not screen.get("error"), screen
        assert screen["waiting"] == waiting, screen
        return screen["lines"]


@pytest.fixture(params=["ai6", "ai7", "ag-ui"])
def chat(request, node, tmp_path):
    with ExitStack() as stack:
        yield Chat(request.param, node, tmp_path, stack)


def test_a_file_edits_a_regeneration_and_an_approval_across_a_restart(chat):
    chat.serve()
    first = ["file: image/png", "user: one", "assistant: re: one with a file"]
    assert chat("send", "one", PNG) == first
    assert chat("send", "two") == [*first, "user: two", "assistant: re: two"]
    assert chat("reload") == [*first, "user: two", "assistant: re: two"]
    for text in ("uno", "eins"):
        first = ["file: image/png", f"user: {text}", f"assistant: re: {text} with a file"]
        assert chat("edit", 0, text) == first

    counted = [*first, "user: count", "reasoning: Counting."]
    assert chat("send", "count") == [*counted, "assistant: Try 1."]
    counted.append("assistant: Try 2.")
    assert chat("regenerate") == counted

    asked = [*counted, "user: refund", "assistant: Checking.", 'call: refund {"amount":5}']
    assert chat("send", "refund", waiting=1) == asked
    chat.restart()
    assert chat("reload", waiting=1) == asked
    done = chat("decide", True)
    assert sorted(done[len(asked) :]) == ["assistant: Done.", "call: look {}", "result: refunded 5", "result: seen"]
    assert chat("regenerate") == done
    chat("edit", 2, "never mind", error="can't be")
    assert chat("reload") == done
    assert (chat.folder / "refunds").read_text() == "5\n"


def test_a_denial_and_a_childs_approval(chat):
    chat.serve()
    chat("send", "refund", waiting=1)
    assert "result: denied" in chat("decide", False)
    assert chat("send", "delegate", waiting=1)[-2:] == ['call: clerk {"task":"refund"}', 'call: refund {"amount":5}']
    assert not (chat.folder / "refunds").exists()
    done = chat("decide", True)
    assert "result: Done." in done and done[-1] == "assistant: Done."
    assert chat("reload")[-2:] == ["result: Done.", "assistant: Done."]
    assert (chat.folder / "refunds").read_text() == "5\n"


def test_a_server_killed_in_mid_answer_gives_the_whole_of_it_once(chat):
    chat.serve()
    assert chat("start", "slow", "The start") == ["user: slow", "assistant: The start"]
    chat.restart()
    chat("finish", error="terminated")
    (chat.folder / "go").touch()
    for _ in range(2):
        assert chat("reconnect") == ["user: slow", "assistant: The start and the rest."]


def test_a_retry_replaces_the_text_and_a_failure_is_an_error(chat):
    chat.serve()
    chat("start", "flaky", "A false start")
    (chat.folder / "go").touch()
    if chat.kind == "ai6":
        assert chat("finish", error="Call resumeStream()") == ["user: flaky", "assistant: A false start"]
    assert chat("reconnect" if chat.kind == "ai6" else "finish") == ["user: flaky", "assistant: re: flaky"]
    assert chat("send", "broken", error="The model could not answer.")[-1] == "user: broken"
    assert chat("edit", 1, "mended")[2:] == ["user: mended", "assistant: re: mended"]


def test_what_a_hook_withholds_is_not_left_on_the_screen(chat):
    chat.serve("checked")
    error = None if chat.kind == "ag-ui" else "cancelled"
    assert chat("send", "secret", error=error) == ["user: secret"]
    assert chat("reload") == ["user: secret"]
