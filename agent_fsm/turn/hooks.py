"""Calling hooks and memory functions, and applying or refusing what they return."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.content import File, Image, split
from agent_fsm.agents.context import Context
from agent_fsm.agents.hooks import Cancel, Deny
from agent_fsm.agents.memory import takes_context
from agent_fsm.agents.overrides import LiveOptions
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import CallbackError, ChartError, TurnCancelledError
from agent_fsm.core.messages import (
    AssistantMessage,
    Citation,
    Message,
    ToolCall,
    ToolResult,
    well_formed,
)
from agent_fsm.core.transcript import history_fault
from agent_fsm.models.base import ModelSettings, Request, Schema
from agent_fsm.turn.run import Run


class _UnusableError(Exception):
    """A replacement can't be sent or stored. Its text says why."""


def needs_check(agent: Agent[Any], conversation: Conversation, live: LiveOptions | None) -> bool:
    """Whether the current message has `turn_start` hooks to pass, or may have had some that are gone."""
    message = conversation.current
    if message and message.holder and live is None:
        return True
    try:
        every = agent.roles.in_state(conversation.workflow_state).hooks
    except ChartError:
        every = agent.roles.own.hooks
    every += live.hooks if live else ()
    return bool(every) and any(hooks.turn_start for hooks in every)


async def apply_hooks[T](run: Run, name: str, subject: T, call_id: str = "") -> T:
    """Pass a subject through the hooks for one point, and return it as the last of them left it."""
    result = await _apply(run, name, subject, call_id)
    if isinstance(result, Deny):
        raise TurnCancelledError(result.reason)
    return result


async def before_tool(run: Run, call: ToolCall) -> ToolCall | Deny:
    return await _apply(run, "before_tool", call, call.id)


async def apply_memory(
    run: Run, function: Callable[..., Any], messages: Sequence[Message]
) -> Sequence[Message]:
    """What the user's own memory function shows of the messages."""
    context = [Context(run.scope())] if takes_context(function) else []
    chosen = await run.call("The memory function", function, *context, list(messages))
    try:
        shown = _history(chosen)
        _require(any(each.role == "user" for each in shown), "has no user message, and so no task")
        _require(shown[-1].role == messages[-1].role, "lacks the message that is to be answered")
    except _UnusableError as error:
        raise CallbackError(f"The memory function returned a value that {error}.") from None
    return shown


async def _apply[T](run: Run, name: str, subject: T, call_id: str) -> T | Deny:
    for hook in run.hooks(name):
        verdict = await run.call(f"The {name} hook", hook, Context(run.scope(call_id)), subject)
        if verdict is None:
            continue
        if isinstance(verdict, Deny):
            return verdict
        if isinstance(verdict, Cancel):
            raise TurnCancelledError(verdict.reason)
        kind = type(subject)
        if kind not in _CHECKS or not isinstance(verdict, kind):  # It may be meant as a refusal.
            changed = f", or a changed {kind.__name__}" if kind in _CHECKS else ""
            raise CallbackError(
                f"The {name} hook returned a {type(verdict).__name__}. "
                f"Return None, Deny(reason) or Cancel(reason){changed}."
            )
        try:
            subject = subject if verdict is subject else _CHECKS[kind](verdict, subject)
        except _UnusableError as error:
            raise CallbackError(
                f"The {name} hook returned a {kind.__name__} that {error}."
            ) from None
    return subject


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _UnusableError(fault)


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise _UnusableError(f"has a {type(value).__name__} as its {field}, which must be text")
    return well_formed(value)


def _items(values: Any, kind: Any, field: str) -> tuple[Any, ...]:
    is_list = isinstance(values, list | tuple) and all(isinstance(each, kind) for each in values)
    names = " or ".join(each.__name__ for each in get_args(kind) or [kind])
    _require(is_list, f"has something other than a list of {names} as its {field}")
    return tuple(values)


def _history(given: object) -> tuple[Message, ...]:
    messages = _items(given, Message, "messages")
    _require(messages, "has no messages")
    fault = history_fault(messages)
    _require(fault is None, f"has an invalid history: {fault}")
    return messages


def _request(new: Request, old: Request) -> Request:
    messages = _history(new.messages)
    _require(isinstance(new.settings, ModelSettings), "has no ModelSettings as its settings")
    _require(new.output is old.output, "has another output. Set output_type on the message")
    instructions = _text(new.instructions, "instructions")
    return Request(
        instructions, messages, _items(new.tools, Schema, "tools"), new.output, new.settings
    )


def _answer(new: AssistantMessage, old: AssistantMessage) -> AssistantMessage:
    calls = tuple(_call(call, call) for call in _items(new.tool_calls, ToolCall, "tool_calls"))
    text = _text(new.text, "text")
    _require(text.strip() or calls, "is empty. To stop an answer, return Cancel(reason)")
    reasoning = _text(new.reasoning, "reasoning")
    echo = old.echo if new.echo else None
    cited = _items(new.citations, Citation, "citations")
    if text != old.text:
        cited = tuple(replace(each, start=None, end=None) for each in cited)
    return AssistantMessage(text, calls, reasoning, origin=old.origin, echo=echo, citations=cited)


def _call(new: ToolCall, old: ToolCall) -> ToolCall:
    _require(new.id in ("", old.id), "has another id")
    return replace(old, name=_text(new.name, "name"), arguments=_text(new.arguments, "arguments"))


def _result(new: ToolResult, old: ToolResult) -> ToolResult:
    _require(new.call_id == old.call_id, "is for another call")
    images = tuple(map(well_formed, _items(new.images, str, "images")))
    given = _items(new.files, Attachment | Image | File, "files")
    urls, added = split(each for each in given if not isinstance(each, Attachment))
    files = (*(each for each in given if isinstance(each, Attachment)), *added)
    text = _text(new.text, "text")
    return ToolResult(old.call_id, old.name, text, bool(new.is_error), images + urls, files)


_CHECKS: dict[type, Callable[[Any, Any], Any]] = {
    Request: _request,
    AssistantMessage: _answer,
    ToolCall: _call,
    ToolResult: _result,
}
"""For each thing that a hook may replace, the form of a replacement that can be sent and stored."""
