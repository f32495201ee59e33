"""What clients and workers share: the connection to Temporal, and the names that a store's work goes by there."""

import hashlib
from datetime import timedelta
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import AsyncActivityCancelledError, Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.core.errors import ConfigurationError, StoreError
from agent_fsm.integrations.temporal.workflows import ConversationWorkflow, SweepWorkflow
from agent_fsm.stores.postgres import PostgresStore

_TASK_TIMEOUT = timedelta(seconds=2)
"""How long a frozen worker can sit on a step of a workflow."""
_ASK_TIMEOUT = timedelta(seconds=5)


class TemporalDispatcher:
    """Has a conversation's workflow look at its journal whenever it has work."""

    client: Client
    queue = ""
    """It is named after the store and the agent, so that a worker gets only what it can run."""

    def __init__(self, agent: Agent[Any], store: PostgresStore, temporal: str | Client) -> None:
        if not isinstance(store, PostgresStore):
            raise ConfigurationError(f"Temporal needs store=PostgresStore(url), not a {type(store).__name__}.")
        self._agent_name = check_agent(agent).name
        self._store = store
        self._temporal = temporal

    async def connect(self) -> None:
        if self.queue:
            return
        self.client = await _connect(self._temporal) if isinstance(self._temporal, str) else self._temporal
        await self._check_namespace()
        suffix = f"-{_digest(self._agent_name)}" if self._agent_name else ""
        self.queue = f"agent-fsm-{await self._store.identity()}{suffix}"

    async def _check_namespace(self) -> None:
        try:
            await self.client.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=self.client.namespace)
            )
        except RPCError as error:  # A client may be allowed to use a namespace that it may not describe.
            if error.status is RPCStatusCode.NOT_FOUND:
                raise ConfigurationError(f"Temporal has no namespace {self.client.namespace!r}.") from error

    def workflow_id(self, id: str) -> str:
        """A conversation's id can be longer than Temporal allows, so the digest is what tells them apart."""
        return f"{self.queue}/{id[:60]}/{_digest(id)}"

    async def dispatch(self, conversation_id: str) -> None:
        """Signal the conversation's workflow, and start one if there is none."""
        id = conversation_id
        try:
            await self._start(ConversationWorkflow.run, id, id=self.workflow_id(id), start_signal="nudge")
        except RPCError as error:
            raise StoreError(
                f"Conversation {id!r} has work stored, but Temporal could not be told: "
                f"{error.message.rstrip('.')}. It will run once Temporal is back."
            ) from error

    async def start_sweeper(self, seconds: float) -> None:
        keep = WorkflowIDConflictPolicy.USE_EXISTING
        try:
            await self._start(SweepWorkflow.run, seconds, id=f"{self.queue}/sweeper", id_conflict_policy=keep)
        except RPCError as error:
            raise ConfigurationError(f"Temporal would not start a workflow: {error.message}") from error

    async def is_current_attempt(self, task_token: bytes) -> bool:
        """Whether an attempt at an activity is still the current one. Its worker may have slept since it began."""
        try:
            await self.client.get_async_activity_handle(task_token=task_token).heartbeat(rpc_timeout=_ASK_TIMEOUT)
        except RPCError, AsyncActivityCancelledError:
            return False
        return True

    async def _start(self, run: Any, argument: object, **options: Any) -> None:
        await self.client.start_workflow(run, argument, task_queue=self.queue, task_timeout=_TASK_TIMEOUT, **options)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


async def _connect(address: str) -> Client:
    try:
        settings = ClientConfig.load_client_connect_config(disable_file=True)
        settings["target_host"] = address
        return await Client.connect(**settings)
    except (RuntimeError, ValueError) as error:
        raise ConfigurationError(
            f"Temporal can't be reached at {address!r}, which should be a host:port. {error}"
        ) from error
