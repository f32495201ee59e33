"""What a tool, a hook or a state's code is told about the turn that it runs in."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, cast
lazy from uuid import NAMESPACE_OID, uuid5

from agent_fsm.agents.schemas import OutputType
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConfigurationError, Failure
from agent_fsm.core.events import Event, StateChanged
from agent_fsm.core.messages import Message, Usage
from agent_fsm.core.turn import Turn
from agent_fsm.core.workflow.data import Draft
from agent_fsm.core.workflow.definition import Workflow

NOT_OPEN = sentinel("NOT_OPEN")
"""Stands for the value of an `open_deps` that is not open."""


@dataclass(slots=True)
class Scope:
    """The engine's side of one call to the application's code. A Context is a view of it."""

    conversation_id: str
    conversation: Conversation
    root: Conversation
    """The conversation that has the labels: this one, or the outermost that it works for."""
    turn: Turn
    workflow: Workflow | None
    output_type: OutputType
    deps: Any
    origin: Event
    """With `call_id`, what the idempotency key is made from."""
    call_id: str
    progress: Callable[[str, str], None]
    on_key: Callable[[], None] | None = None
    """Called when the idempotency key is first read."""
    draft: Draft | None = None
    """The call's copy of the workflow's data, made when it first asks."""

    def open_draft(self) -> Draft:
        if self.draft is None:
            if self.workflow is None or self.workflow.data is None:
                raise ConfigurationError(
                    "There is no workflow data. Give the agent a Workflow(data=Model)."
                )
            self.draft = Draft(self.workflow.data, self.conversation.data)
        return self.draft

    def changes(self, conversation: Conversation) -> list[Event]:
        """What the call wrote, merged into the data as it is now. An InputError refuses all of it."""
        return self.draft.changes(conversation.data, self.turn.id) if self.draft else []


class Context[Deps = Any, Data = Any]:
    """A tool gets one by having a parameter of this type, which the model never sees."""

    __slots__ = ("_scope",)

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def deps(self) -> Deps:
        """What the agent's `open_deps` gave, or else its `deps`: the application's database, clients and so on."""
        if self._scope.deps is NOT_OPEN:
            raise ConfigurationError("There are no deps, as open_deps is not open for this turn.")
        return cast(Deps, self._scope.deps)

    @property
    def labels(self) -> Mapping[str, str]:
        """A copy of the conversation's labels as they are now. A child has its parent's."""
        return dict(self._scope.root.labels)

    @property
    def conversation_id(self) -> str:
        return self._scope.conversation_id

    @property
    def message_id(self) -> str:
        return self._scope.turn.id

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the sender attached to the turn's message."""
        return deepcopy(self._scope.turn.message.metadata) or {}

    @property
    def history(self) -> tuple[Message, ...]:
        return tuple(self._scope.conversation.transcript.messages)

    @property
    def usage(self) -> Usage:
        """What the turn has used so far."""
        return self._scope.turn.spent.usage

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same whenever this call or action runs again, and differs for any other."""
        on_key, self._scope.on_key = self._scope.on_key, None
        if on_key:
            on_key()
        origin = self._scope.origin
        name = f"{origin.message_id} {origin.seq} {origin.time} {self._scope.call_id}"
        return str(uuid5(NAMESPACE_OID, name))

    @property
    def workflow_state(self) -> str | None:
        return self._scope.conversation.workflow_state

    @property
    def workflow_path(self) -> tuple[str, ...]:
        """The names of the current state's parents, from the outside in, and then its own."""
        return self._scope.conversation.workflow_path

    @property
    def error(self) -> Failure | None:
        """The failure that led to the current workflow state, if one did."""
        visit = self._scope.conversation.visit
        return visit.entry.error if visit and isinstance(visit.entry, StateChanged) else None

    @property
    def data(self) -> Data:
        """The workflow's data. What a tool or an action writes here is saved when it succeeds."""
        return cast(Data, self._scope.open_draft().value)

    @data.setter
    def data(self, new: Data) -> None:
        draft = self._scope.open_draft()
        if not isinstance(new, draft.model):
            raise ConfigurationError(
                f"context.data takes a {draft.model.__name__}, not a {type(new).__name__}."
            )
        draft.value = new

    @property
    def output(self) -> Any:
        """The model's latest answer, as the output type of the state that it was given in, or None."""
        if self._scope.conversation.answer is None:
            return None
        state, text = self._scope.conversation.answer
        shape = self._scope.output_type(state)
        return shape.parse_answer(text) if shape else None

    def progress(self, text: str) -> None:
        """Tell live subscribers how the work is going. It is not stored, and no model sees it."""
        self._scope.progress(self._scope.call_id, str(text))
