"""What a tool, a hook or a state's code is told about the turn that it runs in."""

from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Generic, cast

from typing_extensions import TypeVar

from agent_fsm.core.errors import ConfigurationError, Failure
from agent_fsm.core.events import Event, StateChanged
from agent_fsm.core.messages import Message, Usage
from agent_fsm.core.workflow.data import Draft

if TYPE_CHECKING:
    from agent_fsm.runtime.run import Run

Deps = TypeVar("Deps", default=Any)
Data = TypeVar("Data", default=Any)


class Context(Generic[Deps, Data]):
    """A tool gets one by having a parameter of this type, which the model never sees."""

    __slots__ = ("_draft", "_key", "_origin", "_run")

    def __init__(self, run: "Run", key: str = "", origin: Event | None = None) -> None:
        self._run, self._key, self._origin = run, key, origin or run.turn.message
        self._draft: Draft | None = None

    @property
    def deps(self) -> Deps:
        """The agent's `deps`: the application's database, clients and so on."""
        return cast(Deps, self._run.role.deps)

    @property
    def conversation_id(self) -> str:
        return self._run.worker.id

    @property
    def message_id(self) -> str:
        return self._run.turn.id

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the sender attached to the turn's message."""
        return deepcopy(self._run.turn.message.metadata) or {}

    @property
    def history(self) -> tuple[Message, ...]:
        return tuple(self._run.conversation.transcript.messages)

    @property
    def usage(self) -> Usage:
        """What the turn has used so far."""
        return self._run.turn.spent.usage

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same whenever this call or action is run again, and differs for any other."""
        from uuid import NAMESPACE_OID, uuid5

        origin = self._origin
        return str(uuid5(NAMESPACE_OID, f"{origin.message_id} {origin.seq} {origin.time} {self._key}"))

    @property
    def workflow_state(self) -> str | None:
        visit = self._run.conversation.visit
        return visit.state if visit else None

    @property
    def error(self) -> Failure | None:
        """The failure that led to the current workflow state, if one did."""
        visit = self._run.conversation.visit
        return visit.entry.error if visit and isinstance(visit.entry, StateChanged) else None

    @property
    def data(self) -> Data:
        """The workflow's data. What a tool or a state's code writes here is saved if, and when, it succeeds."""
        if self._draft is None:
            workflow = self._run.agent.workflow
            if workflow is None or workflow.data is None:
                raise ConfigurationError("There is no workflow data. Give the agent a Workflow(data=Model).")
            self._draft = Draft(workflow.data, self._run.conversation.data)
        return cast(Data, self._draft.value)

    @property
    def output(self) -> Any:
        """The model's latest answer as the output type of the state that it was given in, or None."""
        answer = self._run.conversation.answer
        shape = self._run.agent._output(answer[0]) if answer else None
        return shape.parse_answer(answer[1]) if answer and shape else None

    def _changes(self) -> list[Event]:
        return self._draft.changes(self.message_id) if self._draft else []
