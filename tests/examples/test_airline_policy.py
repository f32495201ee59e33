import gzip
import json
import re

import pytest

from agent_fsm import Agent, ChatAgentStateMachine
from agent_fsm.testing import ScriptedModel, call, replay
from examples import airline_policy as airline
from tests.cli.shell import ROOT, Shell, example

RUNS = ROOT.parent / "shared/recordings/tau-airline/conversations.jsonl.gz"
needs_runs = pytest.mark.skipif(not RUNS.exists(), reason="The recordings are not here.")


async def test_the_chart_and_its_hook_stop_what_the_rules_forbid():
    trip = {"reservation_id": "A", "cabin": "economy", "flights": [], "insurance": "no", "total_baggages": 0}
    asked = []

    def backend(name, arguments):
        asked.append(name)
        return json.dumps({**trip, "created_at": "2024-05-01T10:00:00"})

    cancel, gift = call("cancel_reservation", reservation_id="A"), call("send_certificate", user_id="u", amount=1)
    script = [cancel, call("get_reservation_details", reservation_id="A"), cancel, gift, "Sorry."]
    machine = ChatAgentStateMachine(airline.agent.replace(model=ScriptedModel(script), deps=backend))
    reply = await machine.process_message("Cancel A.")
    assert asked == ["get_reservation_details"] and "not refundable" in reply.tool_results[2].text
    assert (await replay(airline.agent, machine)).divergence is None


@needs_runs
async def test_every_run_replays_unchanged_under_a_plain_agent():
    plain = Agent(
        ScriptedModel([]), tools=[*airline.LOOKUPS, *airline.HELPERS, *airline.CHANGES, airline.send_certificate]
    )
    with gzip.open(RUNS) as lines:
        runs = [json.loads(line)["messages"] for line in lines]
    for messages in runs:
        result = await replay(plain, messages)
        assert result.divergence is None and len(result.history) == len(messages) - 1
    assert len(runs) == 100


@needs_runs
def test_the_docs_report_what_the_policy_stops(tmp_path):
    report = Shell(tmp_path, example("airline_policy")).run(str(RUNS)).stdout
    assert (report.count("failed:"), report.count("is refused")) == (12, 17)
    assert sorted(re.findall(r"task (\d+), trial \d, passed", report)) == ["26", "26", "34", "34", "34"]
