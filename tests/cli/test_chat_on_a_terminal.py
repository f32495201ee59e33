import readline
import threading

import pytest

from tests.cli.shell import DEFUSED, HOSTILE
from tests.wire_server import CUT, DONE, HANG, answer, chunk, stream, tool_calls

CTRL_C, CTRL_D, CTRL_U = "\x03", "\x04", "\x15"
PROMPT, QUESTION = "you> ", "[n]o: "
GET_DRAFT = "\x1b[A" if readline.backend == "editline" else ""


def test_text_streams_between_the_state_changes(shell, serve):
    seen = threading.Event()
    serve(stream(chunk("Half"), lambda: seen.wait(60), chunk(" and half.", finish="stop"), DONE))
    with shell.terminal("chat") as terminal:
        terminal.type("hello\n", after=PROMPT)
        terminal.expect("Ready ─enqueue→ ProcessingQueue ─dequeue→ Processing\n", "Half")
        seen.set()
        terminal.expect(" and half.\n", "Processing ─finish→ Ready")
        terminal.type(CTRL_D, after=PROMPT)
        assert terminal.status() == 0
        assert terminal.text.count("Half") == 1


@pytest.mark.parametrize(
    ("stuck", "sign"), [(stream(chunk("Thinking"), HANG), "Thinking"), (tool_calls(("stall", "{}")), "▸ stall")]
)
def test_ctrl_c_cancels_the_turn_and_at_the_prompt_leaves(shell, serve, stuck, sign):
    serve(stuck, answer("Still here."))
    with shell.terminal("chat", "bots:agent") as terminal:
        terminal.type("one\n", after=PROMPT)
        terminal.type(CTRL_C, after=sign)
        terminal.expect("Cancelled with Ctrl-C.", "─cancel→ Ready")
        terminal.type("two\n", after=PROMPT)
        terminal.expect("Still here.")
        terminal.type(CTRL_C, after=PROMPT)
        assert terminal.status() == 0


def test_a_failed_attempts_text_is_marked(shell, serve):
    serve(stream(chunk("Wrong"), CUT), answer("Right."))
    with shell.terminal("chat", "bots:agent") as terminal:
        terminal.type("hello\n", after=PROMPT)
        terminal.expect(
            "Wrong\n", "was dropped", "attempt 1 failed", "─fail→ Error", "─retry→ Processing", "\nRight.\n"
        )


def test_what_the_model_says_stays_text(shell, serve):
    serve(tool_calls(("add", HOSTILE)), answer(*HOSTILE))
    with shell.terminal("chat", "bots:agent") as terminal:
        terminal.type("hello\n", after=PROMPT)
        terminal.expect(f"\n{DEFUSED}\n", PROMPT)
        assert terminal.text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("keys", "paid", "told"),
    [
        ({QUESTION: "y\n"}, "5\n", "Paid 5."),
        ({QUESTION: "e\n", "Arguments: ": GET_DRAFT, '{"amount":5}': "\x7f\x7f3}\n"}, "3\n", "Paid 3."),
        ({QUESTION: "n\n", "Reason": "Too dear.\n"}, "", "Too dear."),
    ],
)
def test_a_call_is_approved_edited_or_denied(shell, serve, keys, paid, told):
    server = serve(tool_calls(("pay", '{"amount": 5}')), answer("Settled."))
    (shell.folder / "paid.txt").touch()
    with shell.terminal("chat", "bots:agent") as terminal:
        terminal.type("pay\n", after=PROMPT)
        terminal.expect("AwaitingApproval", 'pay needs approval: {"amount":5}')
        for prompt, typed in keys.items():
            terminal.type(typed, after=prompt)
        terminal.expect("Settled.", PROMPT)
    assert (shell.folder / "paid.txt").read_text() == paid
    assert told in server.requests[1].json["messages"][-1]["content"]


def test_only_a_clear_yes_to_the_question_approves(shell, serve):
    serve(tool_calls(("pay", '{"amount": 5}')), answer("Settled."))
    with shell.terminal("chat", "bots:agent") as terminal:
        terminal.type("pay\ny\n", after=PROMPT)
        terminal.type("\n", after=QUESTION)
        for edit, complaint in [("[1]", "JSON object"), ('{"amount": "lots"}', "do not fit")]:
            terminal.type("e\n", after=QUESTION)
            terminal.type(f"{CTRL_U}{edit}\n", after="Arguments: ")
            terminal.expect(complaint)
        terminal.type(CTRL_C, after=QUESTION)
        terminal.expect("Cancelled with Ctrl-C.", PROMPT)
    assert not (shell.folder / "paid.txt").exists()


def test_an_approval_waits_for_a_later_process(shell, serve):
    serve(tool_calls(("pay", '{"amount": 5}')), answer("Settled."))
    with shell.terminal("chat", "bots:agent", "-c", "bill") as terminal:
        terminal.type("pay up\n", after=PROMPT)
        terminal.type(CTRL_D, after=QUESTION)
        assert terminal.status() == 0
    with shell.terminal("chat", "bots:agent", "-c", "bill") as terminal:
        terminal.expect("you: pay up")
        terminal.type("y\n", after=QUESTION)
        terminal.expect("Settled.", PROMPT)
    assert (shell.folder / "paid.txt").read_text() == "5\n"


def test_a_deadline_fires_while_the_prompt_waits(shell, serve):
    serve(answer("Hello."))
    with shell.terminal("chat", "bots:impatient") as terminal:
        terminal.type("hello\n", after=PROMPT)
        terminal.expect("Waiting ─expire→ Late", "Too late.")
        terminal.type("/fire end\n", after=PROMPT)
        terminal.expect("Late ─end→ End", "has ended in End")
        assert terminal.status() == 0
