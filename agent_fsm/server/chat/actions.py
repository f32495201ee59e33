"""What a chat request asks for, and doing it. Of a client's history, only its last question is ever taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from starlette.exceptions import HTTPException

from agent_fsm.agents.content import File, Image, as_content
from agent_fsm.core.errors import InputError, ReusedIdError
from agent_fsm.core.exchanges import Exchange
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import Message
from agent_fsm.runtime import inputs
from agent_fsm.server.chat.view import UNFINISHED, Link, Question, View, edit_id, question_id, words_of
from agent_fsm.server.inputs import MAX_FILES

_OUT_OF_DATE = "The conversation has newer messages. Load it again."


class Aim(Enum):
    """What is to be done with a question that the conversation already has. A new one is simply sent."""

    SEND = auto()
    EDIT = auto()
    REGENERATE_LAST = auto()
    """The client takes it for the last question. If it is not, the client is out of date."""
    REGENERATE = auto()


@dataclass(frozen=True, slots=True)
class Decision:
    id: str
    approved: bool
    reason: str = ""
    arguments: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Intent:
    question: Question | None = None
    aim: Aim = Aim.SEND
    decisions: Sequence[Decision] = ()
    is_deliberate: bool = False
    """The client is known to mean its words. Otherwise they may be from before another tab's edit."""
    may_create: bool = False
    """It may be a chat's first request. Any other must not bring a deleted chat back."""

    def subject(self, view: View) -> str | None:
        """The question whose answer the client is sent."""
        if self.question:
            return question_id(inputs.check_id(self.question.id, "message"))
        exchanges = view.exchanges()
        paused = (id for id, exchange in exchanges.items() if exchange.pending_approvals)
        return next(paused, next(reversed(exchanges), None))


async def carry_out(intent: Intent, view: View) -> None:
    """Return once all that the request asks for is stored. Asking for the same again stores nothing."""
    for decision in intent.decisions:
        if any(each.id == decision.id for each in view.machine.pending_approvals):
            view.access.require("approve")
            await view.machine.submit_decision(
                decision.id, decision.approved, reason=decision.reason, arguments=decision.arguments
            )
    is_only_context = intent.decisions and intent.subject(view) in view.exchanges()
    if intent.question and not is_only_context:
        await _ask(view, intent.question, intent.aim, intent.is_deliberate)


async def _ask(view: View, question: Question, aim: Aim, is_deliberate: bool) -> None:
    machine, id = view.machine, question_id(question.id)
    exchange = view.exchanges().get(id)
    is_known = view.conversation.knows(question.id)
    if aim is Aim.SEND and is_known and not exchange:
        return  # It has been rewound since, and this is a late copy.
    files = await _content(view, question.files)
    # This checks it, so that an edit with a bad file rewinds nothing.
    said = inputs.build_message(question.id, question.text, {"files": files}, when_busy=None, holder=None).said()
    if exchange and said == _stored_words(view, exchange):
        if aim in (Aim.SEND, Aim.EDIT) or exchange.status in UNFINISHED:
            return
        if aim is Aim.REGENERATE_LAST and id != next(reversed(view.exchanges())):
            raise HTTPException(409, _OUT_OF_DATE)
        if (exchange.kind, exchange.status) == ("message", "answered") and not view.answer(exchange).steps:
            return  # The client was shown no answer, so it has dropped none.
        if view.question(id, exchange):  # If it was withdrawn or withheld, it is sent again instead.
            await _rewind_what_follows(view, id)
            await machine.submit_regeneration()
            return
    elif exchange and not is_deliberate and said in _earlier_words(view, id):
        if aim in (Aim.SEND, Aim.EDIT):
            return
        raise HTTPException(409, _OUT_OF_DATE)
    elif exchange and aim is Aim.SEND:
        raise ReusedIdError(f"The id {question.id!r} has been used for another message. Give this one its own.")
    if machine.current_state is AgentState.AWAITING_APPROVAL:
        # In the queue, the message would hold its client's one stream, and the decision could not be sent.
        raise HTTPException(409, "A tool call is waiting for approval. Decide it, or cancel its turn, first.")
    if exchange:
        await _rewind(view, exchange)
    message_id = view.access.message_id(edit_id(id) if is_known else question.id)
    await machine.submit(question.text, files=files, message_id=message_id)


def _stored_words(view: View, exchange: Exchange) -> Message | None:
    accepted = view.conversation.ledger.accepted.get(exchange.message_id or "")
    return accepted.said() if accepted else words_of(exchange)


def _earlier_words(view: View, id: str) -> list[Message | None]:
    """A question as it has been at any time."""
    accepted = view.conversation.ledger.accepted
    return [message.said() for message_id, message in accepted.items() if question_id(message_id) == id]


async def _rewind_what_follows(view: View, id: str) -> None:
    exchanges = view.exchanges()
    later = list(exchanges.values())[list(exchanges).index(id) + 1 :]
    if later:
        await _rewind(view, later[0])


async def _rewind(view: View, exchange: Exchange) -> None:
    if exchange.message_id is None:
        raise InputError("That message is part of an imported history, which can't be edited.")
    try:
        await view.machine.rewind(exchange.message_id)
    except InputError:  # Another request has just rewound it.
        raise HTTPException(409, _OUT_OF_DATE) from None


async def _content(view: View, links: Sequence[Link]) -> list[Image | File]:
    if len(links) > MAX_FILES:
        raise InputError(f"A message can have {MAX_FILES} files, and this one has {len(links)}.")
    content = []
    for link in links:
        if stored := view.attachment(link.url):
            content.append(as_content(await stored.read(), link.name))
        elif link.url.startswith("data:") or (view.access.is_operator and link.url.startswith(("http://", "https://"))):
            content.append(as_content(link.url, link.name))
        else:  # The library would read it as a path on the server, or have the model's server fetch it.
            raise InputError("A file must be a data URL, or the link of one that the conversation already has.")
    return content
