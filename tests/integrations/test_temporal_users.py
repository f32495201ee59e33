from agent_fsm.testing import call
from tests.integrations.test_temporal import cluster  # noqa: F401
from tests.runtime.test_open_deps import Database
from tests.support import agent_for, until


async def test_a_worker_opens_deps_by_the_labels_that_a_client_set(cluster):  # noqa: F811
    db = Database()
    agent = agent_for(call("pay"), "Paid.", **db.options())
    async with cluster.both(agent) as host:
        machine = await host.open("c")
        await machine.label(owner="bob")
        (approval,) = (await machine.process_message("Pay.")).pending_approvals
        await machine.label(owner="ada")
        await machine.approve(approval.id)
        await until(lambda: db.log.count("close") == 2)
    assert db.log == ["open", "close", "open", ("token of ada", "ada"), "token of ada", "close"]
