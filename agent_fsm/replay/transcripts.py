"""The journal that a list of messages would have made, had a plain agent held that conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError, TurnCancelledError
from agent_fsm.core.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from agent_fsm.runtime.history import NO_RESULT, build_history, system_text


@dataclass(frozen=True, slots=True)
class Transcript:
    events: Sequence[ev.Event]
    instructions: str | None
    """Its leading system messages, if it has any."""
    most_steps: int


def read(given: Any) -> Transcript:
    if not isinstance(given, list):
        raise InputError(f"Messages come in a list, not a {type(given).__name__}.")
    history = build_history(given).messages
    leading = next((i for i, each in enumerate(given) if not _is_system(each)), len(given))
    instructions = "\n\n".join(system_text(each) for each in history[:leading])
    writer = _Writer()
    messages = _with_whole_steps(history[leading:])
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        writer.add(message, following)
    return Transcript(writer.events, instructions if leading else None, writer.most_steps)


def _with_whole_steps(history: Sequence[Message]) -> list[Message]:
    """Some frameworks keep a reply's words and its calls as two messages."""
    messages: list[Message] = []
    for message in history:
        last = messages[-1] if messages else None
        if last and last.role == "assistant" and message.role == "assistant" and message.tool_calls:
            message = replace(
                message, text="\n".join(filter(None, [messages.pop().text, message.text]))
            )
        messages.append(message)
    return messages


def _is_system(item: object) -> bool:
    role = item.get("role") if isinstance(item, Mapping) else getattr(item, "role", None)
    return role in ("system", "developer")


class _Writer:
    def __init__(self) -> None:
        self.events: list[ev.Event] = []
        self.most_steps = 0
        self._conversation = Conversation()

    def add(self, message: Message, following: Message | None) -> None:
        turn = self._conversation.turn
        if message.role == "tool":
            assert turn, "a result follows its call"
            self._result(turn.calls[message.call_id].call, message, is_last=following is None)
        elif message.role == "user":
            self._user(message, is_answered=following is None or following.role != "user")
        elif turn or message.tool_calls:
            self._reply(message, following)
        else:
            self._start(text=message.text, role="assistant")
            self._end()

    def _user(self, message: UserMessage, *, is_answered: bool) -> None:
        turn = self._conversation.turn
        said = {
            "text": message.text,
            "images": message.images or None,
            "files": message.files or None,
        }
        if message.source:
            if turn is None:
                self._start()
            self._write(ev.ModelPrompted(message.text, message.source == "correction"))
        elif turn:  # It came between two steps.
            id = self._accept(when_busy="steer", **said)
            self._write(ev.MessageJoined(turn.id, message_id=id))
        elif is_answered:
            self._start(**said)
        else:
            self._start(role="user", **said)
            self._end()

    def _reply(self, message: AssistantMessage, following: Message | None) -> None:
        if self._conversation.turn is None:
            raise InputError("The messages have a tool call that no user's message leads to.")
        turn = self._conversation.turn
        self.most_steps = max(self.most_steps, turn.spent.steps + 1)
        if message.interrupted:
            self._write(ev.CancelRequested("Cancelled.", message_id=turn.id))
        self._write(ev.ModelResponded(message, "recorded", 1, 0.0, message_id=turn.id))
        is_prompted = following and following.role == "user" and following.source
        if (message.interrupted and not message.tool_calls) or (
            message.is_answer and not is_prompted
        ):
            self._end()

    def _result(self, call: ToolCall, result: ToolResult, *, is_last: bool) -> None:
        turn = self._conversation.turn
        assert turn, "a result follows its call"
        if turn.cancel_reason is None:
            self._write(ev.ToolStarted(call.id, call.name, call.arguments, message_id=turn.id))
        if is_last and NO_RESULT in result.text:
            return
        self._write(ev.ToolFinished(result, 0.0, message_id=turn.id))
        if turn.cancel_reason and not turn.calls:
            self._end()

    def _accept(self, **fields: Any) -> str:
        message = ev.MessageAccepted(message_id=f"message-{len(self.events) + 1}", **fields)
        self._write(*decisions.accept(self._conversation, message, None))
        return message.message_id

    def _start(self, **fields: Any) -> None:
        self._write(*decisions.take(self._conversation, self._accept(**fields), "recorded"))

    def _end(self) -> None:
        turn = self._conversation.turn
        error = TurnCancelledError(turn.cancel_reason) if turn and turn.cancel_reason else None
        self._write(*decisions.end(self._conversation, error))

    def _write(self, *events: ev.Event) -> None:
        batch = Batch(self._conversation, 0.0)
        batch.add(events)
        for event in batch.events:
            self._conversation.apply(event)
        self.events += batch.events
