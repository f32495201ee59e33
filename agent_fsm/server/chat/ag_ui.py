"""AG-UI's runs, messages and events, on its official package."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agent_fsm.core.errors import InputError
from agent_fsm.core.events import Status
from agent_fsm.core.workflow.data import describe
from agent_fsm.server import wire
from agent_fsm.server.chat.actions import Aim, Decision, Intent
from agent_fsm.server.chat.changes import Called, Change, Ended, Moved, Retracted, Wrote
from agent_fsm.server.chat.view import Answer, Call, CallState, Channel, Link, Question, Step, View, answer_id


class _Response(BaseModel):
    """Whether the tool call may run."""

    model_config = ConfigDict(strict=True)

    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs")


_RESPONSE_SCHEMA = _Response.model_json_schema()


class AGUIRequest(ag.RunAgentInput, wire.Input):
    """AG-UI's `RunAgentInput`. Its `tools` and `context` are not used."""

    model_config = ConfigDict(extra="ignore")

    def intent(self, last_turn: str | None = None) -> Intent:
        decisions = [_decision(entry) for entry in self.resume or ()]
        asked = next((each for each in reversed(self.messages) if isinstance(each, ag.UserMessage)), None)
        if asked is None:
            return Intent(None, Aim.SEND, decisions)
        parts = [ag.TextPart(text=asked.content)] if isinstance(asked.content, str) else asked.content
        text = "\n\n".join(part.text for part in parts if isinstance(part, ag.TextPart))
        files = tuple(_link(part) for part in parts if not isinstance(part, ag.TextPart))
        is_last = asked is self.messages[-1]
        # A client that lacks the answer has either dropped it or never had it. Its state says which.
        seen = _field(self.state, "lastTurn")
        if is_last and last_turn is not None and seen == last_turn:
            aim = Aim.REGENERATE
        elif _field(self.forwarded_props, "regenerate") is True:
            aim = Aim.REGENERATE_LAST
        else:
            aim = Aim.EDIT if is_last else Aim.SEND
        may_create = aim is Aim.EDIT and seen is None and not decisions
        return Intent(Question(asked.id, text, files), aim, decisions, aim is Aim.REGENERATE, may_create)


def _field(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, dict) else None


def _decision(entry: ag.ResumeEntry) -> Decision:
    if entry.status == "cancelled":
        return Decision(entry.interrupt_id, False)
    try:
        response = _Response.model_validate(entry.payload)
    except ValidationError as error:
        raise InputError(
            f'An interrupt is resolved with a payload such as {{"approved": true}}. {describe(error)}'
        ) from None
    return Decision(entry.interrupt_id, response.approved, response.reason or "", response.edited_args)


def _link(part: Any) -> Link:
    source, name = part.source, _field(part.metadata, "filename")
    if isinstance(source, ag.FileSource):
        raise InputError("A file must come as data or a URL, not as a provider's id.")
    url = f"data:;base64,{source.value}" if isinstance(source, ag.DataSource) else source.value
    return Link(url, name=name if isinstance(name, str) else "")


class Encoder:
    def __init__(self, view: View, run: AGUIRequest, question_id: str | None, shown: Answer) -> None:
        self._view, self._run, self._question_id, self._shown = view, run, question_id, shown
        self._writing: tuple[str, Channel] | None = None
        self._reasonings = {each.id for each in run.messages if isinstance(each, ag.ReasoningMessage)}
        """The reasoning messages that the client has."""

    def start(self) -> Iterator[bytes]:
        return map(_json, self._opening())

    def encode(self, change: Change) -> Iterator[bytes]:
        return map(_json, self._events(change))

    def _opening(self) -> Iterator[ag.BaseEvent]:
        run = self._run
        yield _started(run)
        yield ag.StateSnapshotEvent(snapshot=_state(self._view))
        messages = _messages(self._view, {self._question_id: self._shown})
        ours = dict.fromkeys(each.id for each in messages)
        kept = [each.id for each in run.messages if each.id in ours]
        if kept != list(ours)[: len(kept)]:  # A snapshot leaves the messages that a client has in its own order.
            yield ag.MessagesSnapshotEvent(messages=[])
        yield self._snapshot(messages)

    def _events(self, change: Change) -> Iterator[ag.BaseEvent]:
        if isinstance(change, Wrote):
            yield from self._write(change)
            return
        yield from self._end_message()
        match change:
            case Retracted(kept):
                yield self._snapshot(_messages(self._view, {self._question_id: kept}))
            case Called(step, call, before):
                yield from self._call(step, call, before)
            case Moved():
                yield ag.StateSnapshotEvent(snapshot=_state(self._view))
            case Ended():
                yield from self._end(change)

    def _write(self, change: Wrote) -> Iterator[ag.BaseEvent]:
        id = _step_id(self._question_id, change.step, change.channel)
        if self._writing != (id, change.channel):
            yield from self._end_message()
            self._writing = id, change.channel
            if change.channel == "text":
                yield ag.TextMessageStartEvent(message_id=id, role="assistant")
            else:
                self._reasonings.add(id)
                yield ag.ReasoningStartEvent(message_id=id)
                yield ag.ReasoningMessageStartEvent(message_id=id, role="reasoning")
        kind = ag.TextMessageContentEvent if change.channel == "text" else ag.ReasoningMessageContentEvent
        yield kind(message_id=id, delta=change.text)

    def _end_message(self) -> Iterator[ag.BaseEvent]:
        match self._writing:
            case (id, "text"):
                yield ag.TextMessageEndEvent(message_id=id)
            case (id, "reasoning"):
                yield ag.ReasoningMessageEndEvent(message_id=id)
                yield ag.ReasoningEndEvent(message_id=id)
        self._writing = None

    def _call(self, step: int | None, call: Call, before: Call | None) -> Iterator[ag.BaseEvent]:
        if before is None or before.arguments != call.arguments:
            parent = _step_id(self._question_id, step, "text")
            yield ag.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.name, parent_message_id=parent)
            yield ag.ToolCallArgsEvent(tool_call_id=call.id, delta=call.arguments)
            yield ag.ToolCallEndEvent(tool_call_id=call.id)
        if result := _result(call):
            yield ag.ToolCallResultEvent(
                message_id=result.id, tool_call_id=call.id, content=result.content, role="tool"
            )

    def _end(self, ended: Ended) -> Iterator[ag.BaseEvent]:
        view, run = self._view, self._run
        yield self._snapshot(_messages(view))
        yield ag.StateSnapshotEvent(snapshot=_state(view) | {"lastTurn": view.last_turn})
        if ended.failure and ended.status is Status.FAILED:
            yield ag.RunErrorEvent(message=ended.failure.message, code=ended.failure.kind)
            return
        outcome: Any = ag.RunFinishedSuccessOutcome()
        if interrupts := _interrupts(view):
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif ended.status is Status.CANCELLED:
            outcome = ag.RunFinishedCancelledOutcome()
        yield ag.RunFinishedEvent(thread_id=run.thread_id, run_id=run.run_id, outcome=outcome)

    def _snapshot(self, messages: list[ag.Message]) -> ag.BaseEvent:
        """A client keeps its reasoning if a snapshot has none, so that has to be blanked."""
        reasonings = {each.id for each in messages if isinstance(each, ag.ReasoningMessage)}
        blanks = [] if reasonings else [ag.ReasoningMessage(id=id, content="") for id in sorted(self._reasonings)]
        self._reasonings = reasonings or self._reasonings
        return ag.MessagesSnapshotEvent(messages=[*messages, *blanks])


def empty_run(run: AGUIRequest) -> Iterator[bytes]:
    """For a client that connects to a conversation that has not begun."""
    yield _json(_started(run))
    yield _json(ag.RunFinishedEvent(thread_id=run.thread_id, run_id=run.run_id))


class AGUIHistory(BaseModel):
    """A conversation as `HttpAgent` takes it."""

    messages: list[ag.Message]
    state: dict[str, Any]
    interrupts: list[ag.Interrupt]


def history(view: View) -> AGUIHistory:
    state = _state(view) | {"lastTurn": view.last_turn}
    return AGUIHistory(messages=_messages(view), state=state, interrupts=_interrupts(view))


def _started(run: AGUIRequest) -> ag.BaseEvent:
    return ag.RunStartedEvent(thread_id=run.thread_id, run_id=run.run_id, protocol_version=ag.PROTOCOL_VERSION)


def _json(event: ag.BaseEvent) -> bytes:
    return event.model_dump_json(by_alias=True).encode()


def _state(view: View) -> dict[str, Any]:
    state: dict[str, Any] = {"workflowState": view.workflow_state}
    if view.access.is_operator and view.workflow_state:
        state["workflowData"] = view.conversation.data
    return state


def _interrupts(view: View) -> list[ag.Interrupt]:
    return [
        ag.Interrupt(
            id=call.id,
            reason="tool_call",
            tool_call_id=call.id,
            message=f"May {call.name} run?",
            response_schema=_RESPONSE_SCHEMA,
        )
        for call in view.waiting()
    ]


def _step_id(question_id: str | None, step: int | None, channel: Channel) -> str:
    return f"{answer_id(question_id)}:{'asks' if step is None else step}:{channel}"


def _messages(view: View, instead: Mapping[str | None, Answer] = {}) -> list[ag.Message]:
    """The history, with some answers replaced by as much of them as has been sent."""
    messages: list[ag.Message] = []
    for id, exchange in view.exchanges().items():
        if question := view.question(id, exchange):
            messages.append(ag.UserMessage(id=question.id, content=_content(question.text, question.files)))
        answer = instead.get(id) or view.answer(exchange)
        for index, step in enumerate(answer.all_steps):
            messages.extend(_step_messages(id, index if index < len(answer.steps) else None, step))
    return messages


def _step_messages(id: str | None, index: int | None, step: Step) -> Iterator[ag.Message]:
    if step.reasoning:
        yield ag.ReasoningMessage(id=_step_id(id, index, "reasoning"), content=step.reasoning)
    calls = [
        ag.ToolCall(id=call.id, function=ag.FunctionCall(name=call.name, arguments=call.arguments))
        for call in step.calls
    ]
    if step.text or calls:
        yield ag.AssistantMessage(id=_step_id(id, index, "text"), content=step.text or None, tool_calls=calls or None)
    yield from filter(None, map(_result, step.calls))


def _result(call: Call) -> ag.ToolMessage | None:
    if not call.state.has_result:
        return None
    error = None if call.state is CallState.ANSWERED else call.result
    content = _content(call.result, call.files)
    return ag.ToolMessage(id=f"{call.id}:result", tool_call_id=call.id, content=content, error=error)


def _content(text: str, files: Sequence[Link]) -> str | list[Any]:
    if not files:
        return text
    parts: list[Any] = [ag.TextPart(text=text)] if text else []
    for file in files:
        kind = ag.ImagePart if file.media_type.startswith("image/") else ag.DocumentPart
        source = ag.UrlSource(value=file.url, mime_type=file.media_type)
        parts.append(kind(source=source, metadata={"filename": file.name} if file.name else None))
    return parts
