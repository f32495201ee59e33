from tests.cli.shell import DEFUSED, HOSTILE, Shell, example
from tests.wire_server import CUT, WireServer, answer, chunk, plain, stream, tool_calls


def test_it_streams_calls_its_tool_and_outlives_a_failure(tmp_path):
    shell, refusal = Shell(tmp_path, example("simple_chat")), plain(400, {"error": {"message": "No."}})
    replies = (
        tool_calls(("current_time", "{}")),
        answer("Late", "."),
        refusal,
        stream(chunk("Cut"), CUT),
        answer(HOSTILE),
    )
    with shell.use(WireServer(*replies)) as server:
        done = shell.run(input="What time is it?\nOne.\nTwo.\n")
    assert "Late.\n" in done.stdout and "No." in done.stdout
    assert f"Cut\n[That attempt failed. Trying again.]\n{DEFUSED}\n" in done.stdout
    assert done.stderr == ""
    assert "tool" in [message["role"] for message in server.requests[-1].json["messages"]]


def test_ctrl_c_leaves_quietly(tmp_path):
    with Shell(tmp_path, example("simple_chat")).terminal() as terminal:
        terminal.type("\x03", after="you> ")
        assert terminal.status() == 130
