"""The fold of what a turn is waiting for: tool calls and branches.

Each is replaced and never changed, as previews share it.
"""

from dataclasses import dataclass, replace
from typing import Self

from agent_fsm.core import events as ev
from agent_fsm.core.messages import ToolCall, ToolResult
from agent_fsm.core.progress import Progress


@dataclass(slots=True, kw_only=True)
class Approvals:
    """What a call, or a child, has asked a person to decide."""

    requests: tuple[ev.Approval, ...] = ()
    decisions: tuple[ev.ApprovalDecided, ...] = ()
    changed_call: ToolCall | None = None
    """What was put up for approval, if a hook had changed the call."""
    expires: float | None = None
    """The next deadline of the child that asks."""

    @property
    def pending_approvals(self) -> list[ev.Approval]:
        return [request for request in self.requests if self.decision(request.id) is None]

    def decision(self, approval_id: str) -> ev.ApprovalDecided | None:
        return next((each for each in self.decisions if each.approval_id == approval_id), None)

    def after(self, event: ev.Event) -> Self:
        match event:
            case ev.ApprovalRequested(approval=approval, changed_call=changed, expires=expires):
                requests = (*self.requests, approval)
                return replace(self, requests=requests, changed_call=changed, expires=expires)
            case ev.ApprovalDecided():
                return replace(self, decisions=(*self.decisions, event))
        decided = tuple(each for each in self.requests if self.decision(each.id))
        return replace(self, requests=decided)  # The rest are withdrawn.


@dataclass(slots=True)
class Call(Approvals):
    """A tool call of the current step."""

    call: ToolCall
    progress: Progress = Progress.NOT_STARTED
    result: ToolResult | None = None
    idempotent: bool | None = None

    @property
    def is_running(self) -> bool:
        return self.progress is Progress.RUNNING and self.result is None


@dataclass(slots=True)
class RunningBranch(Approvals):
    """A task of the current state that has started and has not reported."""

    start: ev.BranchStarted
