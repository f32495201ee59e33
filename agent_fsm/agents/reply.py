"""What a sender gets back."""

from dataclasses import dataclass, field
from typing import Any, Generic

from pydantic_core import ValidationError
from typing_extensions import TypeVar

from agent_fsm.agents.agent import Agent
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, OutputError
from agent_fsm.core.events import Approval, Status
from agent_fsm.core.messages import NO_USAGE, Message, ToolResult, Usage
from agent_fsm.core.workflow.data import describe

Output = TypeVar("Output", default=None, covariant=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply(Generic[Output]):
    """The answer to a message, or word that it is paused. As a string it is its text."""

    status: Status
    text: str = ""
    """The turn's answer. In a workflow, earlier ones lead it, unless they were structured or answered a prompt."""
    output: Output
    """The last answer as the agent's `output_type`. It is None without one, and unless the status is answered."""
    message_id: str
    usage: Usage = NO_USAGE
    pending_approvals: tuple[Approval, ...] = ()
    workflow_state: str | None = None
    error: AgentError | None = None
    """Why it failed or was cancelled. A sender gets this raised; hooks and subscribers find it here."""
    messages: tuple[Message, ...] = field(default=(), repr=False)
    """What the turn added to the history."""

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        return tuple(message for message in self.messages if message.role == "tool")

    @property
    def reasoning(self) -> str:
        return "\n\n".join(m.reasoning for m in self.messages if m.role == "assistant" and m.reasoning)

    def __str__(self) -> str:
        return self.text


def reply_to(message_id: str, conversation: Conversation, agent: Agent[Any], error: AgentError | None) -> Reply[Any]:
    """The reply to a message that has ended or is paused. `error` is the original, if this process saw it."""
    history = conversation.transcript.messages
    if (outcome := conversation.outcomes.get(message_id)) is None:
        return _paused(message_id, conversation)
    messages = tuple(history[outcome.start : outcome.end])
    text, output = "", None
    if outcome.error:
        error = error or outcome.error.to_error()
        error.history, error.message_id = tuple(history[: outcome.end]), message_id
    else:
        answers = (m.text for m in reversed(messages) if m.role == "assistant" and not (m.tool_calls or m.interrupted))
        text, error = next(answers, ""), None
        if text and (shape := agent._output(outcome.answers[-1].state if outcome.answers else None)):
            try:
                output = shape.parse_answer(text)
            except ValidationError as fault:
                error = OutputError(f"The stored answer does not fit the agent's output type: {describe(fault)}")
        if earlier := [a.text for a in outcome.answers[:-1] if not (a.prompted or agent._output(a.state))]:
            text = "\n\n".join([*earlier, text])
    return Reply(
        status=outcome.status,
        text=text,
        output=output,
        message_id=message_id,
        usage=outcome.usage,
        workflow_state=outcome.workflow_state,
        error=error,
        messages=messages,
    )


def _paused(message_id: str, conversation: Conversation) -> Reply[None]:
    turn = conversation.turn
    assert turn, "only a turn can pause"
    started = message_id not in conversation.queue.waiting
    results = [call.result for call in turn.calls.values() if call.result]
    return Reply(
        status=Status.PAUSED,
        output=None,
        message_id=message_id,
        usage=turn.spent.usage if started else NO_USAGE,
        pending_approvals=tuple(turn.pending_approvals),
        workflow_state=conversation.visit.state if conversation.visit else None,
        messages=(*conversation.transcript.messages[turn.start :], *results) if started else (),
    )
