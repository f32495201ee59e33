"""Real processes, killed at random among tools, nested states and branches. Set KILLS for a longer run."""

import asyncio
import json
import os
import random
import signal
from collections import Counter

import pytest

from agent_fsm import Status, events
from tests.crash_victim import CHARTED, PLAIN, chart_agent, host_for, start_victim, tasks_of, victim_agent
from tests.support import assert_sound

KILLS = int(os.environ.get("KILLS", "6"))
KILLS_PER_STORE = 10
PARENTS = {*PLAIN, *CHARTED}


@pytest.mark.timeout(300 + 10 * KILLS)
async def test_processes_killed_at_random_lose_no_acknowledged_message_and_repeat_no_effect(tmp_path):
    chance, resumed = random.Random(1), Counter()
    for first in range(0, KILLS, KILLS_PER_STORE):
        folder, acknowledged = tmp_path / str(first), []
        folder.mkdir()
        for round in range(first, min(first + KILLS_PER_STORE, KILLS)):
            acknowledged += await kill(folder, str(round), after=chance.uniform(0, 0.3))
        journals = await recover(folder)
        check_messages(journals, acknowledged)
        check_charges(journals, folder)
        check_branches(journals, folder)
        check_charts(journals, folder)
        for id, journal in journals.items():
            kind = "branch" if "/" in id else "chart" if id in CHARTED else "plain"
            resumed[kind] += len(only(events.TurnResumed, journal))
    print(f"{KILLS} kills. Turns resumed: {dict(resumed)}")


async def kill(folder, name, after):
    """Return the conversation and the text of each message that the process acknowledged."""
    process = await start_victim(folder, "busy", name)
    lines = [await process.stdout.readline()]
    await asyncio.sleep(after)
    process.send_signal(signal.SIGKILL)
    lines += (await process.communicate())[0].splitlines()
    assert process.returncode == -signal.SIGKILL
    return [json.loads(line) for line in lines]


async def recover(folder):
    """Finish what is left. One more message shows that no conversation is stuck, however early the kills fell."""
    for make_agent, ids in [(victim_agent, PLAIN), (chart_agent, CHARTED)]:
        async with host_for(make_agent, folder) as host:
            await host.recover()
            for id in ids:
                machine = await host.open(id)
                await machine.wait_until_idle()
                await machine.process_message("last")
    async with host_for(victim_agent, folder) as host:
        children = [
            f"{id}/{start.key}" for id in CHARTED for start in only(events.BranchStarted, await host.store.read(id))
        ]
        return {id: await host.store.read(id) for id in [*PARENTS, *children]}


def only(kind, journal):
    return [event for event in journal if isinstance(event, kind)]


def ledger(folder, name):
    return Counter((folder / name).read_text().split())


def check_messages(journals, acknowledged):
    """A turn may be given up after three deaths, and that cancels its branches."""
    for id, journal in journals.items():
        conversation = assert_sound(journal)
        sent = [text for to, text in acknowledged if to == id]
        assert [m.text for m in conversation.transcript.messages if m.role == "user" and m.text in sent] == sent
        errors = {outcome.error.kind for outcome in conversation.outcomes.values() if outcome.error}
        assert errors <= ({"ResumeError"} if id in PARENTS else {"ResumeError", "TurnCancelledError"})


def check_charges(journals, folder):
    charges = ledger(folder, "charges")
    results = [event.result for id in PLAIN for event in only(events.ToolFinished, journals[id])]
    assert set(charges.values()) == {1}
    assert {result.text for result in results if not result.is_error} <= charges.keys()


def check_branches(journals, folder):
    payments = ledger(folder, "payments")
    assert set(payments.values()) == {1} and payments.keys() <= journals.keys()
    for id in journals.keys() - PARENTS:
        assert payments[id] or all(event.result.is_error for event in only(events.ToolFinished, journals[id]))


def check_charts(journals, folder):
    """Each job is entered under one key, fans out once, reports its own results, and is left once at most."""
    jobs = []
    for id in CHARTED:
        journal = journals[id]
        moves = [(move.source, move.target) for move in only(events.StateChanged, journal) if move.chart == "workflow"]
        numbers = range(1, moves.count(("Ready", "Fan")) + 1)
        cycle = [("Ready", "Fan"), ("Fan", "Report"), ("Report", "Ready")]
        assert moves[moves.index(("Greeting", "Ready")) + 1 :] == cycle * len(numbers)
        expected = [[number, tasks_of(number)] for number in numbers]
        fan_outs = [[task.text for task in start.tasks] for start in only(events.BranchesStarted, journal)]
        answers = [event.output for event in only(events.BranchFinished, journal) if event.status is Status.ANSWERED]
        assert fan_outs == [tasks for _, tasks in expected]
        assert sorted(answers) == sorted(task for tasks in fan_outs for task in tasks)
        assert [json.loads(event.text) for event in only(events.ActionFinished, journal) if event.text] == expected
        jobs += [f"{id}:{number}" for number in numbers]
    exits = ledger(folder, "exits")
    assert set(exits.values()) == {1} and exits.keys() <= set(jobs)
    assert len(ledger(folder, "entries")) == len(jobs)
