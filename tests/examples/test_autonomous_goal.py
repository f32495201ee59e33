from itertools import repeat

import pytest

from agent_fsm import ChatAgentStateMachine, TransientModelError
from agent_fsm.testing import FakeClock, ScriptedModel
from examples.autonomous_goal import Progress, make_agent
from tests.cli.shell import Shell, example, until
from tests.wire_server import HANG, WireServer, answer, stream

STEP = '{"target": 20, "add": 5}'


def machine_for(script, faults):
    return ChatAgentStateMachine(make_agent(ScriptedModel(script, repeat=True), faults), clock=FakeClock())


async def test_it_keeps_its_first_target_and_applies_no_reply_that_the_network_lost():
    machine = machine_for([STEP, '{"target": 10, "add": 5}'], [None, "drop", "overload", None, "cut"])
    assert (await machine.start()).workflow_state == "Reached"
    assert machine.workflow_data == Progress(target=20, total=20)
    failures = [change.error for change in machine.state_history if change.trigger == "fail"]
    assert [failure.kind for failure in failures] == ["TransientModelError"] * 3
    assert "503" in failures[1].message and len(machine.history) == 8


async def test_a_network_that_stays_down_fails_the_run_and_keeps_its_progress():
    machine = machine_for([STEP], [None, *repeat("drop", 8)])
    with pytest.raises(TransientModelError):
        await machine.start()
    assert machine.workflow_data.total == 5
    assert (await machine.start()).workflow_state == "Reached"


def test_it_goes_on_after_kill_9(tmp_path):
    shell, arguments = Shell(tmp_path, example("autonomous_goal")), ("--store", "goal.db", "--failure-rate")
    with shell.use(WireServer(answer(STEP), answer(STEP), stream(HANG), answer(STEP))) as server:
        with shell.start(*arguments, "0") as process:
            until(lambda: len(server.requests) == 3)
            process.kill()
        lines = shell.run(*arguments, "0.3", "--seed", "1").stdout.splitlines()
    assert "retrying" in lines[0]
    assert [line for line in lines if line[0] != " "] == ["total = 15", "total = 20", "Reached 20, for a target of 20."]
