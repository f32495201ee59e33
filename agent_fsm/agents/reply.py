"""What a sender gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import ValidationError

from agent_fsm.agents.schemas import OutputType
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, OutputError
from agent_fsm.core.events import Approval, Status
from agent_fsm.core.messages import NO_USAGE, Citation, Message, ToolResult, Usage
from agent_fsm.core.turn import Answer
from agent_fsm.core.workflow.data import describe


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply[Output = None]:
    """The answer to a message, or word that it is paused. As a string it is its text."""

    status: Status
    text: str = ""
    """The turn's answer. In a workflow, earlier ones lead it, unless they were structured or answered a prompt.

    A structured answer that goes `into` the workflow's data is never part of it.
    """
    output: Output
    """The last answer as the agent's `output_type`. It is None without one, and unless the status is answered."""
    message_id: str
    usage: Usage = NO_USAGE
    pending_approvals: tuple[Approval, ...] = ()
    workflow_state: str | None = None
    workflow_path: tuple[str, ...] = ()
    error: AgentError | None = None
    """Why it failed or was cancelled. A sender gets this raised; hooks and subscribers find it here."""
    messages: tuple[Message, ...] = field(default=(), repr=False)
    """What the turn added to the history."""

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        return tuple(message for message in self.messages if message.role == "tool")

    @property
    def reasoning(self) -> str:
        return "\n\n".join(
            m.reasoning for m in self.messages if m.role == "assistant" and m.reasoning
        )

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The sources that the provider cited in the turn. A `start` and `end` are places in this reply's text."""
        cited: list[Citation] = []
        for message in self.messages:
            if message.role == "assistant" and not (message.withheld or message.interrupted):
                offset = self.text.rfind(message.text) if message.is_answer else -1
                cited += [_moved(citation, offset) for citation in message.citations]
        return tuple(dict.fromkeys(cited))

    def __str__(self) -> str:
        return self.text


def has_answer(reply: Reply[Any]) -> bool:
    """One that went into the workflow's data has an output and no text."""
    return bool(reply.text) or reply.output is not None


def _moved(citation: Citation, offset: int) -> Citation:
    """A message's citation, for a text that has the message at `offset`, or at -1 if not at all."""
    if offset < 0 or citation.start is None or citation.end is None:
        return replace(citation, start=None, end=None)
    return replace(citation, start=citation.start + offset, end=citation.end + offset)


def reply_to(
    message_id: str,
    conversation: Conversation,
    output_type: OutputType,
    is_data: Callable[[str], bool],
    error: AgentError | None,
) -> Reply[Any]:
    """The reply to a message that has ended or is paused. `error` is the original, if we saw it.

    `is_data` says whether a state's answers are meant for the workflow's data, and not for a person.
    """
    outcome = conversation.outcomes.get(message_id)
    if outcome is None:
        return _paused(message_id, conversation)
    messages = conversation.messages_of(outcome)
    text, output = "", None
    if outcome.error:
        error = error or outcome.error.to_error()
        error.history = conversation.transcript.as_of(outcome.seq, 0, outcome.end)
        error.message_id = message_id
        error.turn_usage = outcome.usage
    elif not conversation.ledger.accepted[message_id].role:  # Added words are no answer.
        answers = outcome.answers
        # A child reports to its parent, which wants its last answer whatever that is.
        ends_in_data = bool(answers) and not conversation.parent and is_data(answers[-1].state)
        text, output, error = _answer(messages, answers, output_type, ends_in_data)
    return Reply(
        status=outcome.status,
        text=text,
        output=output,
        message_id=message_id,
        usage=outcome.usage,
        workflow_state=outcome.workflow_state,
        workflow_path=outcome.workflow_path,
        error=error,
        messages=messages,
    )


def _answer(
    messages: Sequence[Message],
    answers: Sequence[Answer],
    output_type: OutputType,
    ends_in_data: bool,
) -> tuple[str, Any, OutputError | None]:
    """An answered turn's text, and its output or why that can't be read."""
    last = next((m.text for m in reversed(messages) if m.role == "assistant" and m.is_answer), "")
    earlier = [each.text for each in answers[:-1] if not (each.prompted or output_type(each.state))]
    text = "\n\n".join(earlier if ends_in_data else [*earlier, last])
    shape = output_type(answers[-1].state if answers else None)
    try:
        return text, shape.parse_answer(last) if last and shape else None, None
    except ValidationError as fault:
        message = f"The stored answer does not fit the agent's output type: {describe(fault)}"
        return text, None, OutputError(message)


def _paused(message_id: str, conversation: Conversation) -> Reply[None]:
    turn = conversation.turn
    assert turn, "only a turn can pause"
    started = message_id not in conversation.queue.waiting
    results = turn.early_results
    return Reply(
        status=Status.PAUSED,
        output=None,
        message_id=message_id,
        usage=turn.spent.usage if started else NO_USAGE,
        pending_approvals=tuple(turn.pending_approvals),
        workflow_state=conversation.workflow_state,
        workflow_path=conversation.workflow_path,
        messages=(*conversation.transcript.messages[turn.start :], *results) if started else (),
    )
