"""What happens in a workflow, other than its moves."""

from dataclasses import field
from typing import Any

from agent_fsm.core.errors import Failure
from agent_fsm.core.events.base import Action, Event
from agent_fsm.core.frozen import frozen
from agent_fsm.core.messages import NO_USAGE, Usage
from agent_fsm.core.patches import Patch
from agent_fsm.core.values import (
    BranchTask,
    Deadline,
    Status,
)


@frozen
class WorkflowStarted(Event):
    """The conversation entered the workflow's first state."""

    state: str
    data: dict[str, Any]
    entered: tuple[str, ...] | None = None
    """That state's parents, from the outside in."""


@frozen
class DataChanged(Event):
    """The workflow's data changed."""

    patch: Patch


@frozen
class DeadlineSet(Event):
    """Unless the state is left first, `trigger` fires at the time `at`."""

    trigger: str
    at: float
    schedule: tuple[Deadline, ...] | None = field(default=None, repr=False)
    """Every deadline of the state and its parents, soonest first, beginning with this one."""


@frozen
class ActionStarted(Event):
    """A state's code is about to run."""

    state: str
    action: Action
    parent: str | None = None
    """The state again, as the journal knows it, if it is a parent."""
    idempotent: bool | None = field(default=None, repr=False, compare=False)


@frozen
class ActionFinished(Event):
    """A state's code returned or failed. `text` is what a `run` state answered."""

    action: Action
    text: str | None = None
    error: Failure | None = None
    parent: str | None = None


@frozen
class BranchesStarted(Event):
    """A state's branches were given their tasks."""

    state: str
    key: str
    """What the keys of its children begin with."""
    branches: tuple[str, ...]
    """Each branch's label, by which a later deploy's branches can be told from these."""
    tasks: tuple[BranchTask, ...]


@frozen
class BranchStarted(Event):
    """A task is about to run, in the conversation whose id is this one's, a slash and `key`."""

    index: int
    key: str


@frozen
class BranchFinished(Event):
    """A task was answered, failed, or was cancelled by this conversation."""

    index: int
    key: str
    status: Status
    output: Any = None
    """The answer's text or, if the agent has an output type, its value as JSON."""
    error: Failure | None = None
    usage: Usage = NO_USAGE
    estimated_tokens: int | None = None
    idempotent: bool | None = field(default=None, repr=False, compare=False)
    """True if all that the child ran is idempotent."""


@frozen
class StateRenamed(Event):
    """The current workflow state has a new name, or other parents. Nothing moved."""

    state: str
    parents: dict[str, str | None] | None = None
    """If they changed, its parents from the outside in. Each has its last name, or None if it is new."""
