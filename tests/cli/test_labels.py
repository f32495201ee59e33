import asyncio

from agent_fsm import AgentHost, SQLiteStore
from tests.cli.test_conversations import listed
from tests.support import agent_for


def test_conversations_are_listed_and_deleted_by_label(shell):
    async def label():
        store = SQLiteStore(shell.env.setdefault("AGENT_FSM_STORE", str(shell.folder / "s.db")))
        async with AgentHost(agent_for(), store=store) as host:
            for id, owner in {"a": "ada=1", "b": "bob"}.items():
                await (await host.open(id)).label(owner=owner)

    asyncio.run(label())
    assert [row[0] for row in listed(shell, "--label", "owner=ada=1")] == ["a"]
    assert "Deleted 1 conversation" in shell.run("conversations", "delete", "--label", "owner=ada=1", "-y").stdout
    assert [row[0] for row in listed(shell)] == ["b"]
