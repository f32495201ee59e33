"""The AI SDK's UI messages and their stream, as `useChat` sends and reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic_core import from_json, to_json

from agent_fsm.core.errors import InputError
from agent_fsm.core.events import Status
from agent_fsm.models.data import Json
from agent_fsm.server import wire
from agent_fsm.server.chat.actions import Aim, Decision, Intent
from agent_fsm.server.chat.changes import Called, Change, Ended, Retracted, Wrote
from agent_fsm.server.chat.view import CHANNELS, Answer, Call, CallState, Channel, Link, Question, Step, View, answer_id

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}

_STATES: dict[str | None, CallState] = {
    "input-available": CallState.OPEN,
    "approval-requested": CallState.WAITING,
    "approval-responded": CallState.WAITING,
}
_RESET = {
    "type": "reset-step",
    # Version 6 has no way to take words back. It stops here, with an error that quotes this chunk.
    "reason": "The answer was started again. Call resumeStream() to get it, or use version 7 of the AI SDK.",
}


class _Open(wire.Input):
    """An application may add fields of its own."""

    model_config = ConfigDict(extra="ignore", alias_generator=to_camel)


class UIApproval(_Open):
    id: str
    approved: bool | None = None
    reason: str | None = None


class UIPart(_Open):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    approval: UIApproval | None = None


class UIMessage(_Open):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart]


class AISDKRequest(_Open):
    """What the default transport of `useChat` sends."""

    id: str
    messages: list[UIMessage] = Field(min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None

    def intent(self) -> Intent:
        messages = self._up_to_subject()
        # A response may come with a new message after it.
        parts = [part for message in messages[-2:] for part in message.parts if part.state == "approval-responded"]
        approvals = [part.approval for part in parts if part.approval and self.trigger == "submit-message"]
        decisions = [
            Decision(each.id, each.approved, each.reason or "") for each in approvals if each.approved is not None
        ]
        asked = next((message for message in reversed(messages) if message.role == "user"), None)
        if asked is None:
            if not decisions:
                raise InputError("The request has no message from the user, and no response to an approval.")
            return Intent(None, Aim.SEND, decisions)
        text = "\n\n".join(part.text for part in asked.parts if part.type == "text")
        files = tuple(Link(part.url, name=part.filename or "") for part in asked.parts if part.type == "file")
        if self.trigger == "regenerate-message":
            aim = Aim.REGENERATE if self.message_id else Aim.REGENERATE_LAST
        else:
            aim = Aim.EDIT if self.message_id == asked.id else Aim.SEND
        may_create = aim is Aim.SEND and asked is messages[-1] and not decisions
        return Intent(Question(asked.id, text, files), aim, decisions, aim is Aim.EDIT, may_create)

    def shown(self, view: View) -> Answer:
        """The message that the client will add to. It is read only to know what need not be sent."""
        last = self._up_to_subject()[-1]
        if last.role != "assistant":
            return Answer()
        own = {call.id for each in view.machine.history if each.role == "assistant" for call in each.tool_calls}
        steps: list[Step] = []
        asks: list[Call] = []
        for part in last.parts:
            if part.type == "step-start" or not steps:
                steps.append(Step())
            step = steps[-1]
            if part.type in CHANNELS:
                steps[-1] = step.plus(part.type, part.text)
            elif part.tool_call_id:
                call = Call(part.tool_call_id, "", "", _STATES.get(part.state, CallState.ANSWERED))
                if call.id not in own:
                    asks.append(call)
                else:
                    steps[-1] = replace(step, calls=(*step.calls, call))
        return Answer([step for step in steps if step != Step()], asks)

    def _up_to_subject(self) -> list[UIMessage]:
        ids = [message.id for message in self.messages]
        return self.messages[: ids.index(self.message_id) + 1] if self.message_id in ids else self.messages


class Encoder:
    def __init__(self, question_id: str | None, shown: Answer, decisions: Sequence[Decision]) -> None:
        self._id = answer_id(question_id)
        self._denied = {decision.id for decision in decisions if not decision.approved}
        self._step = len(shown.steps) - 1
        self._is_asking = False
        self._parts = 0
        self._writing: Channel | None = None
        self._reset: list[Json] = []
        """It is sent with whatever follows, but not with an error, which it would hide from version 6."""

    def start(self) -> Iterator[bytes]:
        yield to_json({"type": "start", "messageId": self._id})

    def encode(self, change: Change) -> Iterator[bytes]:
        yield from map(to_json, self._chunks(change))
        if isinstance(change, Ended):
            yield b"[DONE]"

    def _chunks(self, change: Change) -> Iterator[Json]:
        match change:
            case Wrote(step, channel, text):
                if (step, channel) != (self._step, self._writing):
                    yield from self._enter(step)
                    self._writing = channel
                    self._parts += 1
                    yield {"type": f"{channel}-start", "id": str(self._parts)}
                yield {"type": f"{channel}-delta", "id": str(self._parts), "delta": text}
            case Retracted():
                yield from self._end_part()
                self._reset = [_RESET]
            case Called(step, call, None) if step is None:
                yield from self._enter(self._step)
                if not self._is_asking:
                    # In the step of its parent's open call, a client would never send its response.
                    yield {"type": "start-step"}
                self._is_asking = True
                yield from _call(call, None)
            case Called(None, call, _) if call.id in self._denied:
                yield {"type": "tool-output-denied", "toolCallId": call.id}
            case Called(step, call, before):
                if step is not None and step >= self._step:
                    yield from self._enter(step)
                yield from _call(call, before)
            case Ended(Status.FAILED, failure) if failure:
                yield from self._end_part()
                yield {"type": "error", "errorText": failure.message}
            case Ended(status, failure):
                yield from self._enter(self._step)
                yield {"type": "finish-step"}
                if failure:
                    yield {"type": "error", "errorText": failure.message}
                else:
                    yield {"type": "finish", "finishReason": "tool-calls" if status is Status.PAUSED else "stop"}

    def _end_part(self) -> Iterator[Json]:
        if self._writing:
            yield {"type": f"{self._writing}-end", "id": str(self._parts)}
        self._writing = None

    def _enter(self, step: int) -> Iterator[Json]:
        yield from self._end_part()
        yield from self._reset
        self._reset = []
        while self._step < step:
            if self._step >= 0:
                yield {"type": "finish-step"}
            yield {"type": "start-step"}
            self._step += 1
            self._is_asking = False


def _call(call: Call, before: Call | None) -> Iterator[Json]:
    about = {"toolCallId": call.id}
    if before is None:
        yield {"type": "tool-input-available", **about, "toolName": call.name, **_input(call)}
    if call.state is CallState.WAITING or (call.state is CallState.DENIED and before is None):
        yield {"type": "tool-approval-request", **about, "approvalId": call.id}
    if call.state is CallState.DENIED:
        yield {"type": "tool-output-denied", **about}
    elif call.state is CallState.ANSWERED:
        yield {"type": "tool-output-available", **about, "output": call.result}
    elif call.state is CallState.FAILED:
        yield {"type": "tool-output-error", **about, "errorText": call.result}
    if not (before and before.state.has_result):
        yield from ({"type": "file", "url": file.url, "mediaType": file.media_type} for file in call.files)


class AISDKHistory(BaseModel):
    """A conversation as `useChat` takes it."""

    messages: list[Json]


def history(view: View) -> AISDKHistory:
    messages: list[Json] = []
    for id, exchange in view.exchanges().items():
        if question := view.question(id, exchange):
            text = [{"type": "text", "text": question.text}] if question.text else []
            messages.append({"id": id, "role": "user", "parts": [*map(_file, question.files), *text]})
        if parts := [part for step in view.answer(exchange).all_steps for part in _parts(step)]:
            messages.append({"id": answer_id(id), "role": "assistant", "parts": parts})
    return AISDKHistory(messages=messages)


def _parts(step: Step) -> Iterator[Json]:
    yield {"type": "step-start"}
    for channel in CHANNELS:
        if text := getattr(step, channel):
            yield {"type": channel, "text": text, "state": "done"}
    for call in step.calls:
        states: dict[CallState, Json] = {
            CallState.OPEN: {"state": "input-available"},
            CallState.WAITING: {"state": "approval-requested", "approval": {"id": call.id}},
            CallState.DENIED: {"state": "output-denied", "approval": {"id": call.id, "approved": False}},
            CallState.ANSWERED: {"state": "output-available", "output": call.result},
            CallState.FAILED: {"state": "output-error", "errorText": call.result},
        }
        yield {"type": f"tool-{call.name}", "toolCallId": call.id, **_input(call), **states[call.state]}
    yield from (_file(file) for call in step.calls for file in call.files)


def _file(file: Link) -> Json:
    name = {"filename": file.name} if file.name else {}
    return {"type": "file", "url": file.url, "mediaType": file.media_type, **name}


def _input(call: Call) -> Json:
    try:
        arguments = from_json(call.arguments, allow_inf_nan=False)
    except ValueError:  # A model may write anything.
        arguments = call.arguments
    # Without `providerExecuted`, the client would take the tool for one that it has to run.
    return {"input": arguments, "providerExecuted": True}
