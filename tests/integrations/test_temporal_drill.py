"""The drill's audit finds each kind of breach."""

import pytest

from agent_fsm import AgentHost, events
from benchmarks import drill_audit as audit
from benchmarks.drill import read_journals
from benchmarks.drill_agent import CHARGES, agent, parts_of, records

ORDERS = ["a", "b-bulk"]
KILLED, ALIVE = 1, 2


async def test_the_audit_of_journals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with AgentHost(agent) as host:
        for order in ORDERS:
            reply = await (await host.open("c")).process_message(order, message_id=order)
            assert reply.text.split() == parts_of(order)
        parents, children = await read_journals(host.store, ["c"])

    for sent, breaches in [
        (ORDERS, []),
        ([*ORDERS, "x"], ["x had no answer"]),
        (ORDERS[::-1], ["the messages of c ran out of order, or more than once"]),
    ]:
        assert list(audit.check_turns({"c": sent}, parents)) == breaches

    charges = sorted(order for order, _ in records(tmp_path / CHARGES))
    for charged, breaches in [
        (charges, []),
        ([*charges, "a"], ["a was charged 2 times"]),
        (charges[:-1], ["b-bulk.2 was never charged"]),
    ]:
        assert list(audit.check_charges(parents | children, charged)) == breaches

    answers = sorted(audit.only(events.BranchFinished, parents["c"]), key=lambda event: event.index)
    for journal, breaches in [
        (answers, []),
        (answers[1:], ["the branch b-bulk.0 had no answer"]),
        (answers + answers[:1], ["the branch b-bulk.0 had an answer too many"]),
    ]:
        assert list(audit.check_branches({"c": ORDERS}, {"c": journal})) == breaches


def delivery(order, pid=ALIVE, text=None):
    return audit.Delivery("c", order, text or order, pid)


@pytest.mark.parametrize(
    ("deliveries", "breaches"),
    [
        ([delivery("a"), delivery("b")], []),
        ([delivery("a", KILLED), delivery("a"), delivery("b")], []),
        ([delivery("a"), delivery("a"), delivery("b")], ["a was delivered 2 times"]),
        ([delivery("a", KILLED), delivery("a", KILLED), delivery("b")], ["a was delivered 2 times"]),
        ([delivery("a")], ["b had no delivery"]),
        ([delivery("b"), delivery("a")], ["the replies of c were delivered out of order"]),
        ([delivery("a"), delivery("b", text="a")], ["b was delivered with the wrong text"]),
    ],
)
def test_the_audit_of_deliveries(deliveries, breaches):
    assert list(audit.check_deliveries({"c": ["a", "b"]}, deliveries, KILLED)) == breaches
