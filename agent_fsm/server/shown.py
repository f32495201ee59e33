"""Messages and replies as one caller may see them. The operator sees all, and a user the dialogue."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.reply import Reply
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.events import Approval
from agent_fsm.core.exchanges import Exchange, exchanges
from agent_fsm.core.messages import AssistantMessage, Message, ToolResult
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.server import outputs, wire
from agent_fsm.server.access import Access

TOOL_FAILED = "The tool gave no result."


def visible_exchanges(access: Access, agent: Agent[Any] | None, conversation: Conversation) -> Iterator[Exchange]:
    if access.is_operator or agent is None:
        yield from exchanges(conversation)
        return
    notes = _working_notes(agent, conversation)
    for exchange in exchanges(conversation):
        messages = _dialogue(exchange.messages, agent, notes - _said_last(agent, conversation, exchange.reply_id))
        if messages or exchange.kind != "workflow" or exchange.status == "paused":
            yield replace(exchange, messages=messages)


def approvals(access: Access, pending: Sequence[Approval]) -> tuple[Approval, ...]:
    """A child's call, or one that a hook changed, is no part of the dialogue. Only those who decide it see it."""
    return tuple(pending) if access.may("approve") else ()


def exchange_json(access: Access, exchange: Exchange) -> outputs.Exchange:
    shown: outputs.Exchange = {
        "message_id": exchange.message_id,
        "kind": exchange.kind,
        "status": exchange.status,
        "error": exchange.error and access.failure(exchange.error),
        "messages": [_message_json(message) for message in exchange.messages],
        "pending_approvals": approvals(access, exchange.pending_approvals),
    }
    if access.is_operator:
        shown["metadata"] = exchange.metadata
    return shown


async def reply_json(access: Access, machine: ChatAgentStateMachine[Any], reply: Reply[Any]) -> outputs.Reply:
    if not access.is_operator:
        reply = _users_reply(machine.agent, machine._conversation, reply)
    shown: outputs.Reply = {
        "status": reply.status,
        "text": reply.text,
        "output": reply.output,
        "message_id": reply.message_id,
        "pending_approvals": approvals(access, reply.pending_approvals),
        "tool_results": [_result_json(result) for result in reply.tool_results],
        "reasoning": reply.reasoning,
        "citations": reply.citations,
    }
    if access.is_operator:
        shown["workflow_state"] = reply.workflow_state
        shown["workflow_path"] = reply.workflow_path
        shown["usage"] = await wire.usage_json(reply.usage)
    return shown


def _users_reply(agent: Agent[Any], conversation: Conversation, reply: Reply[Any]) -> Reply[Any]:
    notes = _working_notes(agent, conversation) - _said_last(agent, conversation, reply.message_id)
    outcome = conversation.outcomes.get(reply.message_id)
    if outcome and outcome.answers and id(outcome.answers[-1].message) in notes:
        reply = replace(reply, output=None)
    return replace(reply, messages=_dialogue(reply.messages, agent, notes))


def _said_last(agent: Agent[Any], conversation: Conversation, message_id: str | None) -> set[int]:
    """The answer that ended a turn, unless it was a form that a state filled in for the workflow's data."""
    outcome = conversation.outcomes.get(message_id or "")
    if outcome is None or outcome.error or not outcome.answers:
        return set()
    last = outcome.answers[-1]
    return set() if agent.roles.answers_with_data(last.state) else {id(last.message)}


def _working_notes(agent: Agent[Any], conversation: Conversation) -> set[int]:
    """The `id` of each answer that a reply leaves out unless it ends the turn. It may be the workflow's data."""
    if agent.workflow is None:
        return set()
    answers = [answer for outcome in conversation.outcomes.values() for answer in outcome.answers]
    answers += conversation.turn.answers if conversation.turn else ()
    answers += conversation.ledger.unfinished
    return {id(each.message) for each in answers if each.prompted or agent.roles.output_type(each.state)}


def _dialogue(messages: Sequence[Message], agent: Agent[Any], notes: Collection[int]) -> tuple[Message, ...]:
    """Less prompts, notes, what was withheld, moves (whose payloads are data) and the words of tools' errors."""
    moves = agent.workflow.model_triggers if agent.workflow else ()
    hidden_calls: set[str] = set()
    kept: list[Message] = []
    for message in messages:
        if message.role == "user":
            kept += [] if message.withheld or message.source else [message]
        elif message.role == "assistant":
            hidden_calls |= {call.id for call in message.tool_calls if message.withheld or call.name in moves}
            calls = tuple(call for call in message.tool_calls if call.id not in hidden_calls)
            is_note = not message.tool_calls and id(message) in notes
            if (message.text or calls) and not (message.withheld or is_note):
                kept.append(message if calls == message.tool_calls else replace(message, tool_calls=calls))
        elif message.call_id not in hidden_calls:
            has_failed = message.is_error or message.withheld
            kept.append(ToolResult(message.call_id, message.name, TOOL_FAILED, True) if has_failed else message)
    return tuple(kept)


def _files_json(files: Sequence[Attachment]) -> list[outputs.Attachment]:
    return [{"media_type": file.media_type, "hash": file.hash, "size": file.size, "name": file.name} for file in files]


def _message_json(message: Message) -> outputs.UserMessage | outputs.AssistantMessage | outputs.ToolResult:
    if message.role == "tool":
        return _result_json(message)
    if message.role == "assistant":
        return _assistant_json(message)
    return outputs.UserMessage(
        role="user",
        text=message.text,
        images=message.images,
        files=_files_json(message.files),
        source=message.source,
        withheld=message.withheld,
    )


def _assistant_json(message: AssistantMessage) -> outputs.AssistantMessage:
    return {
        "role": "assistant",
        "text": message.text,
        "reasoning": message.reasoning,
        "tool_calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in message.tool_calls],
        "citations": message.citations,
        "interrupted": message.interrupted,
        "withheld": message.withheld,
    }


def _result_json(result: ToolResult) -> outputs.ToolResult:
    return {
        "role": "tool",
        "call_id": result.call_id,
        "name": result.name,
        "text": result.text,
        "is_error": result.is_error,
        "images": result.images,
        "files": _files_json(result.files),
        "withheld": result.withheld,
    }
