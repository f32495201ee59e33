"""What the inspector may offer to do with a conversation, beyond its approvals and moves."""

from typing import Any

from agent_fsm.agents.agent import Agent
from agent_fsm.core import decisions
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ResumeError
from agent_fsm.core.events import Status
from agent_fsm.core.progress import Progress
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.runtime.assignment import Fit, fit, wrong_agent_error
from agent_fsm.server import outputs


def controls(
    id: str, conversation: Conversation, agent: Agent[Any] | None, workflow: Workflow | None
) -> outputs.Controls:
    """`workflow` is the agent's, if the conversation fits it."""
    current = decisions.work_in_hand(conversation)
    kind = fit(conversation, agent.names, swapped=False) if agent else None
    fits = kind is Fit.OURS and (workflow is not None or conversation.visit is None)
    return {
        "refusal": str(wrong_agent_error(id, conversation, kind)) if kind is Fit.FOREIGN else None,
        "current_message": current.message_id if current else None,
        "way_on": None if conversation.current else _way_on(conversation, workflow),
        "schemas": _schemas(conversation, agent) if agent and fits else {},
    }


def _way_on(conversation: Conversation, workflow: Workflow | None) -> outputs.WayOn | None:
    visit, last = conversation.visit, next(reversed(conversation.outcomes.values()), None)
    if workflow and visit is None:
        return "start"
    is_in_doubt = visit and any(action.progress is Progress.IN_DOUBT for action in visit.pending.values())
    # A child's action that was cut off shows here only as the turn's error.
    if workflow and (is_in_doubt or (last and last.error and last.error.kind == ResumeError.__name__)):
        return "redo"
    has_stopped = len(conversation.transcript.messages) in conversation.ledger.stops
    return "regenerate" if has_stopped and last and last.status is Status.FAILED else None


def _schemas(conversation: Conversation, agent: Agent[Any]) -> dict[str, dict[str, Any]]:
    """Those of the agent's own tools. A child's tool, or an MCP server's, is not known here."""
    turn = conversation.turn
    if turn is None:
        return {}
    tools = agent.roles.in_state(conversation.workflow_state).tools.by_name
    own = [each for each in turn.pending_approvals if each.id in turn.calls and each.name in tools]
    return {each.id: dict(tools[each.name].signature.schema.json_schema) for each in own}
