import pytest

from agent_fsm.testing import ScriptError
from tests.support import machine_for


async def test_a_call_that_the_script_did_not_expect_fails_the_turn():
    machine = machine_for("Only this.")
    await machine.process_message("one")
    machine.agent.model.assert_finished()
    with pytest.raises(ScriptError, match=r"no line for call 2.*'two'"):
        await machine.process_message("two")


def test_unused_lines_can_be_made_an_error():
    with pytest.raises(ScriptError, match="never used, starting with 'Unheard'"):
        machine_for("Unheard").agent.model.assert_finished()
