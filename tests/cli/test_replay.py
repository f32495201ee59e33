import json

import pytest

from tests.cli.shell import DEFUSED, HOSTILE
from tests.wire_server import answer, tool_calls

CHANGED = """
from agent_fsm import Deny, Hooks
from bots import desk

strict = desk.replace(hooks=Hooks(before_tool=lambda *_: print("checking") or Deny("No.")))
reworded = desk.replace(instructions="Be brief.")
other = desk.replace(name="other")
"""
STORE = "--store", "s.db"


@pytest.fixture
def stored(shell, serve):
    """Two conversations that were verified, and one that was not."""
    (shell.folder / "changed.py").write_text(CHANGED)
    server = serve(*[tool_calls(("verify", "{}")), answer("Welcome.")] * 2, answer("Who are you?"))
    for id in ("ada", "bob", "cy"):
        shell.run("chat", "bots:desk", *STORE, "-c", id, input=HOSTILE)
    before = (shell.folder / "s.db").read_bytes(), len(server.requests)
    yield
    assert before == ((shell.folder / "s.db").read_bytes(), len(server.requests))


def test_an_unchanged_agent_passes_and_its_coverage_is_drawn(shell, stored):
    done = shell.run("replay", "bots:desk", *STORE, "--coverage", "c.svg")
    assert done.stdout.splitlines()[-1] == "✓ 3 of 3 conversations replayed unchanged."
    assert "Coverage: 2 of" in done.stdout
    assert (
        "verify \N{MULTIPLICATION SIGN}2" in (picture := (shell.folder / "c.svg").read_text()) and "3 visits" in picture
    )


def test_divergences_are_summed_up_by_cause(shell, stored):
    out = shell.run("replay", "changed:strict", *STORE, status=1).stdout
    assert "✗ a call is now refused: verify, in 2 conversations (bob, ada)" in out
    assert out.count("  was ") == 1 and "checking" not in out and "\x1b" not in out
    assert out.splitlines()[-1] == "1 of 3 conversations replayed unchanged."
    shell.run("replay", "changed:strict", *STORE, "--limit", "1")
    shell.run("replay", "changed:strict", *STORE, "-c", "cy")


def test_a_changed_prompt_is_shown_and_passes(shell, stored):
    out = shell.run("replay", "changed:reworded", *STORE).stdout
    assert "The prompt has changed in 3 conversations: instructions" in out and "+Be brief." in out


def test_files_replay_and_a_bad_one_fails_the_run(shell, stored):
    shell.run("conversations", "export", "ada", "-o", "ada.jsonl", *STORE)
    (shell.folder / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hi"}]))
    (shell.folder / "bad.json").write_text("{")
    out = shell.run("replay", "bots:desk", "ada.jsonl", "bad.json", "chat.json", status=1).stdout
    assert "bad.json is not the header" in out and "2 of 3 conversations" in out


def test_replaying_nothing_is_no_pass(shell, stored):
    assert "only 3 conversations of other agents" in shell.refusal("replay", "changed:other", *STORE)
    assert "no conversation to replay" in shell.refusal("replay", "bots:desk", *STORE, "--label", "a=b")
    assert "no conversation 'zed'" in shell.run("replay", "bots:desk", *STORE, "-c", "zed", status=1).stdout
    assert "one conversation" in shell.refusal("replay", "bots:desk", *STORE, "--live-from", "1")
    assert "has none" in shell.refusal("replay", "bots:agent", *STORE, "--coverage", "c.svg")


def test_a_terminal_gets_a_progress_bar(shell, stored):
    with shell.terminal("replay", "bots:desk", *STORE) as terminal:
        terminal.expect("Replaying")
        terminal.expect("3 of 3 conversations")


def test_a_real_model_takes_over(shell, stored, serve):
    serve(answer("Go away."))
    out = shell.run("replay", "bots:desk", *STORE, "-c", "ada", "--live-from", "1", status=1).stdout
    assert "now model: 'Go away.'" in out


def test_request_prints_what_the_model_was_given(shell, stored):
    out = shell.run("conversations", "request", "ada", *STORE).stdout
    assert f"user: {DEFUSED}" in out and "3 messages" in out and "-verify" in out
    last = json.loads(shell.run("conversations", "request", "ada", "--json", *STORE).stdout)
    assert [each["role"] for each in last["request"]["messages"]] == ["user", "assistant", "tool"]
    assert "Instructions" not in shell.run("conversations", "request", "ada", "--changes", *STORE).stdout
    assert f"The nearest are at: 6, {last['seq']}." in shell.refusal(
        "conversations", "request", "ada", "--at", "1", *STORE
    )
    assert "verify" in shell.run("conversations", "request", "ada", "--at", "6", *STORE).stdout
