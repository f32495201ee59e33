"""TemporalHost: a host that appends inputs and follows journals, and leaves every turn to the workers."""

from collections.abc import Callable

from temporalio.client import Client

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.reply import Reply
from agent_fsm.integrations.temporal.dispatch import TemporalDispatcher
from agent_fsm.runtime.host import AgentHost
from agent_fsm.stores.postgres import PostgresStore


class TemporalHost[Output = None](AgentHost[Output]):
    """An AgentHost whose turns run on `TemporalWorker`s, which must have the same agent and store.

    `temporal` is the server's host:port, or a connected client. Closing leaves accepted messages to the workers.
    """

    def __init__(
        self,
        agent: Agent[Output],
        *,
        store: PostgresStore,
        temporal: str | Client,
        on_reply: Callable[[str, Reply[Output]], object] | None = None,
        max_idle: int = 1000,
        max_queue: int = 1000,
    ) -> None:
        self._dispatcher = TemporalDispatcher(agent, store, temporal)
        super().__init__(
            agent, store=store, on_reply=on_reply, max_idle=max_idle, max_queue=max_queue, dispatcher=self._dispatcher
        )
