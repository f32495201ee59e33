"""The part of a machine that reads its conversation."""

from collections.abc import Callable
from typing import Any, Literal

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.core import events as ev
from agent_fsm.core.errors import ConfigurationError, IllegalTransitionError, InputError
from agent_fsm.core.exchanges import Exchange, exchanges
from agent_fsm.core.lifecycle import LIFECYCLE, AgentState
from agent_fsm.core.messages import Message, Usage
from agent_fsm.core.workflow.parts import Transition
from agent_fsm.core.workflow.position import Position
from agent_fsm.models.records import ModelCall, model_calls
from agent_fsm.runtime.session import Session
from agent_fsm.runtime.subscriptions import Subscription
lazy from agent_fsm.diagram import Diagram


class Watching[Output = None]:
    """Snapshots and subscriptions. Nothing here writes to the journal."""

    def _attach(self, session: Session) -> None:
        self._session = session
        self._conversation = session.conversation
        self._loop = session.resources.loop

    @property
    def id(self) -> str:
        return self._session.id

    @property
    def agent(self) -> Agent[Output]:
        """Set this to swap the agent, or its tools, from the next step on."""
        return self._session.agent

    @agent.setter
    def agent(self, agent: Agent[Output]) -> None:
        if self._session.is_dispatched:
            raise ConfigurationError("Turns run on workers, with their agent. Change it there.")
        self._session.swap_agent(check_agent(agent))

    @property
    def current_state(self) -> AgentState:
        return AgentState.CLOSED if self._session.publisher.shutdown else self._conversation.state

    @property
    def queue_size(self) -> int:
        """How many messages wait, not counting the one that is being handled."""
        return len(self._conversation.queue.waiting)

    @property
    def history(self) -> tuple[Message, ...]:
        """Everything that has been said and not rewound, whatever the memory policy shows the model."""
        return tuple(self._conversation.transcript.messages)

    @property
    def exchanges(self) -> tuple[Exchange, ...]:
        """The history by message, with each one's id and status, and then the messages that wait."""
        return exchanges(self._conversation)

    @property
    def state_history(self) -> tuple[ev.StateChanged, ...]:
        """Every move so far, on both charts."""
        shutdown = self._session.publisher.shutdown
        return (*self._conversation.changes, *([shutdown] if shutdown else []))

    @property
    def usage(self) -> Usage:
        """The sum over the whole conversation."""
        return self._conversation.usage

    async def model_calls(self) -> list[ModelCall]:
        """Each call to a model so far, with the request that it sent."""
        events = await self._session.resources.store.read(self.id)
        return list(model_calls(events, f"Conversation {self.id!r}"))

    def subscribe(
        self, after: int | None = None, *, deltas: bool = False
    ) -> Subscription[ev.Event]:
        """Every event from now on, or from after a sequence number, until the machine is closed."""
        return self._subscribe(None, after, deltas)

    def subscribe_to_state_changes(self, after: int | None = None) -> Subscription[ev.StateChanged]:
        """The same, for moves on either chart alone."""
        return self._subscribe(lambda event: type(event) is ev.StateChanged, after, False)

    def _subscribe(
        self, wants: Callable[[ev.Event], bool] | None, after: int | None, deltas: bool
    ) -> Subscription[Any]:
        session, seq = self._session, self._conversation.seq
        if after is not None and not (isinstance(after, int) and 0 <= after <= seq):
            raise InputError(
                f"Can't subscribe after event {after!r}: this conversation's events are 1 to {seq}."
            )
        first = (seq if after is None else after) + 1
        subscription: Subscription[Any] = Subscription(
            session.resources.store, self._loop, wants, deltas=deltas, publisher=session
        )

        def attach() -> None:
            if first <= session.conversation.seq:
                subscription.read_from_store(session.id, first, session.conversation.seq)
            session.publisher.feed.add(subscription)

        self._loop.call_soon(attach)
        return subscription

    def diagram(self, chart: Literal["lifecycle", "workflow"] | None = None) -> Diagram:
        """A chart with the current state and the path taken: the workflow if there is one, else the lifecycle."""
        chart = chart or ("workflow" if self.agent.workflow else "lifecycle")
        if chart == "lifecycle":
            changes = [change for change in self.state_history if change.chart == chart]
            return Diagram(LIFECYCLE, self.current_state.value, changes)
        workflow = self._position().workflow
        path = self._conversation.path_on(chart, workflow.renamed)
        return Diagram(workflow.chart, self.workflow_state, path)

    @property
    def pending_approvals(self) -> tuple[ev.Approval, ...]:
        turn = self._conversation.turn
        return tuple(turn.pending_approvals) if turn else ()

    # The workflow.

    @property
    def workflow_state(self) -> str | None:
        """The name of the innermost workflow state, or None if the agent has no workflow."""
        return self._position().state.name if self.agent.workflow else None

    @property
    def workflow_path(self) -> tuple[str, ...]:
        """The names of that state's parents, from the outside in, and then its own."""
        return self._position().path if self.agent.workflow else ()

    @property
    def workflow_data(self) -> Any:
        """A copy of the workflow's data."""
        return self._position().data

    def legal_moves(self, by: Literal["app", "model"] | None = None) -> list[Transition]:
        """The transitions that the application, the model or either may take now."""
        if self.agent.workflow is None:
            return []
        position = self._position()
        return [
            move for taker in ([by] if by else ["app", "model"]) for move in position.legal(taker)
        ]

    def _position(self) -> Position:
        workflow = self.agent.workflow
        if workflow is None:
            raise IllegalTransitionError(
                "The agent has no workflow. Give it one: Agent(..., workflow=Workflow(...))."
            )
        return Position(workflow, self._conversation)
