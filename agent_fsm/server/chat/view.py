"""A conversation as a chat shows it to one caller: questions, each with the steps of its answer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any, Literal
from urllib.parse import quote

from pydantic_core import to_json

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.decisions import DENIAL
from agent_fsm.core.events import Approval
from agent_fsm.core.exchanges import Exchange
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import AssistantMessage, ToolCall, ToolResult, UserMessage, well_formed
from agent_fsm.core.turn import Unanswered
from agent_fsm.ids import new_id
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.server import shown
from agent_fsm.server.access import Access

Channel = Literal["reasoning", "text"]
CHANNELS: tuple[Channel, ...] = ("reasoning", "text")
UNFINISHED = ("queued", "running", "paused")


@dataclass(frozen=True, slots=True)
class Link:
    """Where an image or a file is."""

    url: str
    media_type: str = ""
    name: str = ""


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    """The client's id for it, which an edit does not change."""
    text: str
    files: tuple[Link, ...] = ()


class CallState(Enum):
    OPEN = auto()
    WAITING = auto()
    """It needs a decision that this caller may make."""
    ANSWERED = auto()
    FAILED = auto()
    DENIED = auto()

    @property
    def has_result(self) -> bool:
        return self not in (CallState.OPEN, CallState.WAITING)


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str
    state: CallState
    result: str = ""
    files: tuple[Link, ...] = ()


@dataclass(frozen=True, slots=True)
class Step:
    reasoning: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()

    def plus(self, channel: Channel, words: str) -> Step:
        if channel == "text":
            return replace(self, text=self.text + words)
        return replace(self, reasoning=self.reasoning + words)


@dataclass(frozen=True, slots=True)
class Answer:
    steps: Sequence[Step] = ()
    asks: Sequence[Call] = ()
    """Calls of children that wait for a decision. They are in no step, and are listed only while they wait."""

    @property
    def all_steps(self) -> list[Step]:
        return [*self.steps, Step(calls=tuple(self.asks))] if self.asks else list(self.steps)


def edit_id(question_id: str) -> str:
    """A client keeps a message's id when it edits it, but a journal takes each id once."""
    return f"{question_id}~edit-{new_id()}"


def question_id(message_id: str) -> str:
    return re.sub(r"(~edit-\w{12})+$", "", message_id)


def answer_id(question_id: str | None) -> str:
    return f"{question_id or ''}:answer"


class View:
    """It reads the machine's fold, so it is never behind a subscription."""

    def __init__(self, machine: ChatAgentStateMachine[Any], access: Access, id: str, base: str) -> None:
        self.machine, self.access = machine, access
        self.conversation = machine._conversation
        self.attachments = f"{base}/{quote(id, safe='')}/attachments/"
        """What the link of each of its files begins with."""
        self._read: tuple[int, dict[str | None, Exchange]] | None = None

    def see_to_work(self) -> None:
        """Have the host take up a turn that a dead process left, as it does for any sender that waits."""
        session = self.machine._session
        session.call_soon(session.scheduler.activate)

    @property
    def workflow_state(self) -> str | None:
        return self.machine.workflow_state

    @property
    def last_turn(self) -> str | None:
        """The message that most recently got its outcome."""
        return next(reversed(self.conversation.outcomes), None)

    @property
    def attempt(self) -> tuple[str, int] | None:
        """The model call that is under way, or else the turn's next."""
        turn = self.conversation.turn
        return (turn.id, turn.attempts.made + 1) if turn else None

    def written(self) -> Step | None:
        """What that call has written so far, or None if only another process or thread can know."""
        session, turn = self.machine._session, self.conversation.turn
        if turn is None or turn.calls or self.conversation.state is AgentState.AWAITING_APPROVAL:
            return Step()
        run = session.scheduler.run
        if run is None or not session.resources.loop.is_on_its_thread():
            return None
        number, reasoning, text = run.written
        is_current = (run.turn.id, number) == self.attempt
        return Step(well_formed("".join(reasoning)), well_formed("".join(text))) if is_current else Step()

    @property
    def is_taking_notes(self) -> bool:
        """Whether the model's next answer may be a workflow's own, which a user gets only if the turn ends on it."""
        agent, turn = self.machine.agent, self.conversation.turn
        if self.access.is_operator or not (agent.workflow and turn):
            return False
        return turn.unanswered is Unanswered.PROMPT or bool(agent.roles.output_type(self.workflow_state))

    @property
    def checks_answers(self) -> bool:
        """Whether a hook or an output type may yet replace or refuse the words that are being written."""
        agent = self.machine.agent
        roles = map(agent.roles.in_state, agent.workflow.paths if agent.workflow else [None])
        return any(role.output or any(hooks.after_model for hooks in role.hooks) for role in roles)

    def exchanges(self) -> dict[str | None, Exchange]:
        """One for each question, by the client's id for it. None is for what the agent said before the first."""
        if self._read is None or self._read[0] != self.conversation.seq:
            self._read = self.conversation.seq, self._by_id()
        return self._read[1]

    def _by_id(self) -> dict[str | None, Exchange]:
        found: dict[str | None, Exchange] = {}
        corrected = self._corrected()
        for exchange in shown.visible_exchanges(self.access, self.machine.agent, self.conversation):
            if corrected:
                exchange = _without(corrected, exchange)
            for id, part in _by_question(exchange):
                if id is not None or not found:
                    found[id] = part
                    continue
                id, last = next(reversed(found.items()))
                standing = last if last.status in UNFINISHED else part
                found[id] = replace(
                    standing,
                    message_id=last.message_id,
                    messages=last.messages + part.messages,
                    pending_approvals=last.pending_approvals + part.pending_approvals,
                )
        return found

    def question(self, id: str | None, exchange: Exchange) -> Question | None:
        said = words_of(exchange)
        return Question(id, said.text, self.links(said)) if id and said and not said.withheld else None

    def answer(self, exchange: Exchange) -> Answer:
        results = {each.call_id: each for each in exchange.messages if isinstance(each, ToolResult)}
        waiting = {call.id: call for call in self.waiting()} if exchange.pending_approvals else {}
        steps = []
        for message in exchange.messages:
            if isinstance(message, AssistantMessage) and not message.withheld:
                calls = [
                    waiting.pop(call.id) if call.id in waiting else self._call(call, results.get(call.id))
                    for call in message.tool_calls
                    if self._is_shown(call)
                ]
                steps.append(Step(message.reasoning, message.text, tuple(calls)))
        return Answer([step for step in steps if step != Step()], list(waiting.values()))

    def waiting(self) -> list[Call]:
        """The calls that this caller is asked to decide. A child's is among them, under its own name."""
        return [_waiting(each) for each in self.machine.pending_approvals] if self.access.may("approve") else []

    def links(self, message: UserMessage | ToolResult) -> tuple[Link, ...]:
        stored = [Link(self.attachments + file.hash, file.media_type, file.name) for file in message.files]
        return (*(Link(url, "image/*") for url in message.images), *stored)

    def attachment(self, url: str) -> Attachment | None:
        """The file behind one of the links that this view gives."""
        if not url.startswith(self.attachments):
            return None
        visible = (each for exchange in self.exchanges().values() for each in exchange.messages)
        messages = (each for each in visible if each.role != "assistant" and not each.withheld)
        hash = url.removeprefix(self.attachments)
        return next((file for each in messages for file in each.files if file.hash == hash), None)

    def _corrected(self) -> set[int]:
        """The `id` of each answer that did not fit the output type, and that the model was asked to give again."""
        pairs = pairwise(self.conversation.transcript.messages)
        return {id(one) for one, then in pairs if then.role == "user" and then.source == "correction" and one.text}

    def _is_shown(self, call: ToolCall) -> bool:
        turn = self.conversation.turn
        # A client sends its approvals only once the step's other calls have results, and those have to wait too.
        state = turn.calls.get(call.id) if turn else None
        return state is None or bool(state.is_running or state.result or state.requests)

    def _call(self, call: ToolCall, result: ToolResult | None) -> Call:
        if result is None:
            return Call(call.id, call.name, call.arguments, CallState.OPEN)
        if result.withheld:
            return Call(call.id, call.name, call.arguments, CallState.FAILED, shown.TOOL_FAILED)
        if call.id in self.conversation.ledger.denied:
            return Call(call.id, call.name, call.arguments, CallState.DENIED, DENIAL)
        state = CallState.FAILED if result.is_error else CallState.ANSWERED
        return Call(call.id, call.name, call.arguments, state, result.text, self.links(result))


def words_of(exchange: Exchange) -> UserMessage | None:
    """The user's own words, if the exchange begins with some."""
    first = next(iter(exchange.messages), None)
    return first if isinstance(first, UserMessage) and first.source is None else None


def _by_question(exchange: Exchange) -> Iterator[tuple[str | None, Exchange]]:
    """An imported history holds many questions. A move, or words that were added for the agent, holds none."""
    if exchange.message_id is not None:
        has_question = exchange.kind == "message" or words_of(exchange)
        yield question_id(exchange.message_id) if has_question else None, exchange
        return
    for index, message in enumerate(exchange.messages):
        part = replace(exchange, messages=(message,))
        yield f"imported-{index}" if words_of(part) else None, part


def _without(answers: set[int], exchange: Exchange) -> Exchange:
    kept = (each for each in exchange.messages if each.role != "assistant" or id(each) not in answers)
    return replace(exchange, messages=tuple(kept))


def _waiting(approval: Approval) -> Call:
    return Call(approval.id, approval.name, to_json(approval.arguments).decode(), CallState.WAITING)
