import asyncio
import re
import stat

import pytest

from agent_fsm import Agent, AgentHost, SQLiteStore, TransientModelError
from agent_fsm.testing import FakeClock, ScriptedModel, call
from tests.cli import bots
from tests.cli.shell import DEFUSED, HOSTILE, until
from tests.wire_server import HANG, answer, stream, tool_calls


def converse(shell, agent, messages, *, clock=None):
    """Store conversations, each of one message, where the shell's commands will look."""

    async def talk():
        store = SQLiteStore(shell.env.setdefault("AGENT_FSM_STORE", str(shell.folder / "s.db")))
        async with AgentHost(agent, store=store, **{"clock": clock} if clock else {}) as host:
            for id, text in messages.items():
                await (await host.open(id)).process_message(text)

    asyncio.run(talk())


def listed(shell, *options):
    return [line.split("\t")[:3] for line in shell.run("conversations", "list", *options).stdout.splitlines()]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def hello(shell):
    converse(shell, Agent(ScriptedModel(["Hi there."])), {"hello": "Hello."})


def test_a_conversation_resumes_from_the_data_folder(shell, serve):
    server = serve(answer("Noted."), answer("Ada."))
    shell.run("chat", "--conversation", "me", input="I am Ada.")
    assert shell.run("chat", "--conversation", "me", input="Who am I?").stdout == "Ada.\n"
    assert [m["content"] for m in server.requests[1].json["messages"]] == ["I am Ada.", "Noted.", "Who am I?"]
    (file,) = (shell.folder / "data").rglob("conversations.db")
    assert mode(file) == 0o600


def test_a_store_with_no_id_gets_a_new_conversation(shell, serve):
    serve(answer("Noted."))
    id = shell.run("chat", "--store", "x.db", input="Hello.").stderr.split()[-1]
    assert listed(shell, "--store", "x.db") == [[id, "Ready", "-"]]


def test_what_a_killed_process_left_is_finished_first_and_nothing_else(shell, serve):
    hang = stream(HANG)
    server = serve(hang, tool_calls(("add", '{"a": 1, "b": 1}')), hang, answer("Two."), answer("Bye."))
    for id, requests in [("other", 1), ("sum", 3)]:
        with shell.start("chat", "bots:agent", "-c", id) as process:
            process.stdin.write(b"1+1?\n")
            process.stdin.flush()
            until(lambda: len(server.requests) == requests)  # noqa: B023
            process.kill()
    done = shell.run("chat", "bots:agent", "-c", "sum", input="Thanks.")
    assert done.stdout == "Two.\nBye.\n"
    assert "Finishing" in done.stderr and "own output" not in done.stderr
    assert listed(shell) == [["sum", "Ready", "-"], ["other", "Processing", "-"]]


def test_chat_leaves_the_deadlines_of_other_agents_conversations_alone(shell, serve):
    serve(answer("Hi."))
    converse(shell, bots.impatient.replace(model=ScriptedModel(["Hm."])), {"due": "Hi."}, clock=FakeClock(1e9))
    before = shell.run("conversations", "export", "due").stdout
    shell.run("chat", "-c", "plain", input="Hello.")
    assert "module:agent" in shell.refusal("chat", "-c", "due", input="Hello.")
    assert shell.run("conversations", "export", "due").stdout == before


def test_show_tells_the_whole_story(shell):
    script = [call("verify"), TransientModelError("Overloaded."), call("add", a=2, b=3), "It is five."]
    agent = bots.desk.replace(model=ScriptedModel(script), tools=[bots.add])
    converse(shell, agent, {"story": "Add them."}, clock=FakeClock())
    shown = shell.run("conversations", "show", "story").stdout
    expected = [
        r"1  \d\d:\d\d:\d\d  user: Add them\.",
        "Ready ─enqueue→ ProcessingQueue",
        "workflow Open ─verify→ Verified",
        r"attempt 2 failed, retrying in (\d+) ms: Overloaded\.",
        "Error ─retry→ Processing",
        r'▸ add {"a":2,"b":3}',
        r"✓ add 5 · \d+ ms",
        r"agent: It is five\.\n +scripted · 0 ms · \d+ tokens in, 3 out",
        r"Ready, in Verified · 1 message · \d+ tokens in, 5 out",
        r"  Error +\1 ms",
        r"workflow state.*Open +0 ms\n  Verified +\1 ms",
    ]
    assert re.search(".*".join(expected), shown, re.DOTALL), shown


def test_stored_text_stays_text(shell):
    converse(shell, Agent(ScriptedModel([HOSTILE])), {f"{HOSTILE}\n\t": HOSTILE})
    assert listed(shell) == [[DEFUSED + r"\n\t", "Ready", "-"]]
    for command in (["list"], ["show", f"{HOSTILE}\n\t"], ["export", f"{HOSTILE}\n\t"]):
        with shell.terminal("conversations", *command) as terminal:
            assert terminal.status() == 0
        assert "[bold]a[/bold] :smile:" in terminal.text
        assert terminal.text.replace("\n", "").isprintable()


def test_follow_shows_another_process_live_until_interrupted(shell, serve, hello):
    serve(answer("News."))
    with shell.terminal("conversations", "show", "hello", "--follow") as terminal:
        terminal.expect("Hi there.")
        shell.run("chat", "-c", "hello", input="Anything new?")
        terminal.expect("user: Anything new?", "agent: News.")
        terminal.type("\x03", after="─finish→ Ready")
        terminal.expect("2 messages", "Time in each lifecycle state")
        assert terminal.status() == 130


def test_follow_ends_when_the_conversation_is_deleted(shell, hello):
    with shell.terminal("conversations", "show", "hello", "--follow") as terminal:
        terminal.expect("Hi there.")
        shell.run("conversations", "delete", "hello", "--yes")
        terminal.expect("has been deleted")
        assert terminal.status() == 1


def test_an_export_is_private_overwrites_nothing_and_imports(shell, hello):
    shell.run("conversations", "export", "hello", "-o", "hello.jsonl")
    saved, redirected = shell.folder / "hello.jsonl", shell.folder / "redirected"
    with redirected.open("wb") as file, shell.start("conversations", "export", "hello", stdout=file) as process:
        assert process.wait(60) == 0
    assert mode(saved) == mode(redirected) == 0o600
    assert saved.read_bytes() == redirected.read_bytes()
    assert "already exists" in shell.refusal("conversations", "export", "hello", "-o", "s.db")
    assert "already a conversation" in shell.refusal("conversations", "import", "hello.jsonl")
    shell.run("conversations", "import", "hello.jsonl", "--as", "copy", "--store", "new.db")
    assert "Hi there." in shell.run("conversations", "show", "copy", "--store", "new.db").stdout


def test_a_fork_stops_at_the_event(shell, hello):
    shell.run("conversations", "fork", "hello", "early", "--at", "4")
    shown = shell.run("conversations", "show", "early").stdout
    assert "Hello." in shown and "cancelled" in shown and "Hi there." not in shown


def test_delete_asks_first(shell, hello):
    assert "--yes" in shell.refusal("conversations", "delete", "hello", input="y\n")
    for typed, status, left in [("\n", 1, 1), ("y\n", 0, 0)]:
        with shell.terminal("conversations", "delete", "hello") as terminal:
            terminal.type(typed, after="[y/N] ")
            assert terminal.status() == status
        assert len(listed(shell)) == left


def test_prune_deletes_only_the_old(shell, hello):
    converse(shell, Agent(ScriptedModel(["Hm."])), {"old": "Hi."}, clock=FakeClock(1e9))
    assert "such as 30d" in shell.refusal("conversations", "prune", "--older-than", "30", "--yes")
    assert "--yes" in shell.refusal("conversations", "prune", "--older-than", "30d")
    assert shell.run("conversations", "prune", "--older-than", "30d", "-y").stdout == "Deleted 1 conversation\n"
    assert listed(shell) == [["hello", "Ready", "-"]]


@pytest.mark.parametrize(
    "command",
    [
        "conversations list",
        "conversations show x --follow",
        "conversations export x -o out.jsonl",
        "conversations fork x y",
        "conversations delete x --yes",
        "conversations prune --older-than 1d --yes",
        "diagram --conversation x",
    ],
)
def test_a_missing_store_is_not_created(shell, command):
    assert "There is no store" in shell.refusal(*command.split())
    assert [path.name for path in shell.folder.iterdir()] == ["bots.py"]


def test_bad_files_and_ids_get_one_line(shell, hello):
    source = (shell.folder / "bots.py").read_bytes()
    assert "bots.py" in shell.refusal("conversations", "list", "--store", "bots.py")
    assert "bots.py" in shell.refusal("chat", "bots:agent", "--store", "bots.py", "-c", "x")
    assert "Line 1 of bots.py" in shell.refusal("conversations", "import", "bots.py", "--store", "new.db")
    assert "no conversation 'x'" in shell.refusal("conversations", "show", "x")
    assert "id must be" in shell.refusal("chat", "bots:agent", "-c", "\udcff")
    assert "secret" not in shell.refusal("conversations", "list", "--store", "mysql://me:secret@127.0.0.1/db")
    assert (shell.folder / "bots.py").read_bytes() == source
    assert not (shell.folder / "new.db").exists()


def test_chat_and_the_timeline_show_cost_where_it_is_known(shell, serve):
    serve(answer("Hi."))
    notes = shell.run("chat", "bots:priced", "-v", "-c", "me", input="One.\nTwo.").stderr.splitlines()
    each = "10 tokens in, 5 out · $0.0000045"
    assert [line for line in notes if "tokens" in line] == [f"  · {each}", f"  · {each} · $0.000009 so far"]
    assert "$" not in shell.run("chat", "bots:agent", "-v", "-c", "me", input="Three.").stderr
    lines = shell.run("conversations", "show", "me").stdout.splitlines()
    assert [line.endswith(each) for line in lines if "tokens" in line] == [True, True, False, False]
    assert "Ready · 3 messages · 30 tokens in, 15 out" in lines
