import logging

import pytest

from agent_fsm import AgentState, IllegalTransitionError
from agent_fsm.core.lifecycle import LIFECYCLE

LEGAL = {
    "Ready": {"enqueue": "ProcessingQueue", "shutdown": "Closed"},
    "ProcessingQueue": {"dequeue": "Processing", "cancel": "Ready"},
    "Processing": {
        "next_message": "ProcessingQueue",
        "finish": "Ready",
        "fail": "Error",
        "request_approval": "AwaitingApproval",
        "cancel": "Ready",
    },
    "Error": {"retry": "Processing", "recover": "Ready", "cancel": "Ready"},
    "AwaitingApproval": {"decide": "Processing", "shutdown": "Closed"},
    "Closed": {},
}


@pytest.mark.parametrize("trigger", [*sorted({edge.trigger for edge in LIFECYCLE.edges}), "to_Ready"])
@pytest.mark.parametrize("state", AgentState)
def test_every_pair_of_state_and_trigger_moves_or_is_refused_by_name(state, trigger):
    if trigger in LEGAL[state]:
        assert LIFECYCLE.fire(state, trigger) == LEGAL[state][trigger]
    else:
        with pytest.raises(IllegalTransitionError, match=f"'{trigger}'.*'{state}'"):
            LIFECYCLE.fire(state, trigger)


def test_a_move_logs_nothing_at_info(caplog):
    with caplog.at_level(logging.INFO):
        LIFECYCLE.fire("Ready", "enqueue")
    assert caplog.records == []
