import pytest

from tests.cli.shell import Shell, example
from tests.wire_server import WireServer, answer


@pytest.mark.parametrize("name", ["support_bot", "data_pipeline", "autonomous_goal"])
def test_each_is_checked_and_drawn_with_no_side_effect(tmp_path, name):
    shell, target = Shell(tmp_path), f"{example(name)[0]}:agent"
    assert "Every state can be reached" in shell.run("check", target).stdout
    assert "flowchart" in shell.run("diagram", target).stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "reply", "last_move"),
    [
        ("data_pipeline", '{"sentiment": "neutral"}', "summarised"),
        ("autonomous_goal", '{"target": 10, "add": 9}', "reached"),
    ],
)
def test_chat_starts_those_that_run_by_themselves(tmp_path, name, reply, last_move):
    shell = Shell(tmp_path)
    with shell.use(WireServer(answer(reply))):
        assert last_move in shell.run("chat", f"{example(name)[0]}:agent", "--verbose", input="/start\n").stderr
