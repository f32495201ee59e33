"""Child conversations, of which agents as tools and branches are both made.

Theory of operation: a child has a journal of its own, and its task is one message there. So driving
it again after a pause or a crash does not start over: that finds the message, and waits for what
comes of it. A child runs only while its parent's turn does. When it pauses, its parent asks for its
approvals, and wakes for its next deadline.
"""

import asyncio
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.reply import Reply
from agent_fsm.clock import Clock
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.turn.family import Spending, messages_from, spent_on
from agent_fsm.turn.ports import Child
from agent_fsm.turn.run import Run


@dataclass(frozen=True, slots=True)
class Task:
    """What a child is asked to do."""

    key: str
    """It tells the child from its parent's others."""
    agent: Agent[Any]
    text: str
    message_id: str
    images: tuple[str, ...] = ()
    files: tuple[Attachment, ...] = ()


class Ending(NamedTuple):
    reply: Reply[Any] | None
    """None if it was stopped with no outcome: before it began, or while it waited for a deadline."""
    spending: Spending
    idempotent: bool | None = None
    """True if all that it has run is idempotent."""


class Pause(NamedTuple):
    approvals: Sequence[ev.Approval]
    expires: float | None
    """When the child has to be driven again, even with no decision."""

    def requests(self, key: str, turn_id: str) -> list[ev.ApprovalRequested]:
        return [
            ev.ApprovalRequested(each, key, expires=self.expires, message_id=turn_id)
            for each in self.approvals
        ]


async def drive(run: Run, task: Task, decided: Sequence[ev.ApprovalDecided]) -> Ending | Pause:
    """Start or resume a child, and wait until it has ended or paused. Cancelling this leaves it running."""
    if stand_in := run.session.stand_in:
        return cast(Ending | Pause, await stand_in.drive(run, task))
    child, clock = await _open(run, task), run.session.clock
    conversation = child.conversation
    if conversation.seq and not conversation.knows(task.message_id):
        if reply := _final_reply(child, task):  # A fork may have copied an answer from later on.
            return Ending(reply, Spending())
        # It goes ahead of any deadline that passed while the child was stopped, so that counts for it.
        await child.commit(lambda batch: batch.decide(partial(_inputs, run, task, decided)))
    while True:
        looked_at = clock.now()
        await child.take_from_parent(partial(_inputs, run, task, decided))
        while conversation.current and conversation.state is not AgentState.AWAITING_APPROVAL:
            await child.wait_for_reply(conversation.current.message_id)
        if reply := _final_reply(child, task):
            return _ending(child, task, reply)
        # One that had passed before the input can't be taken, or it would have been.
        timer = conversation.timer if (conversation.timer or 0) > looked_at else None
        if conversation.turn:
            return Pause(conversation.turn.pending_approvals, timer)
        if timer is None:
            return _ending(child, task, child.reply(task.message_id))
        await wait(clock, asyncio.Event(), timer)


async def stop(run: Run, task: Task, reason: str) -> Ending:
    """Cancel a child, unless it has ended."""
    if stand_in := run.session.stand_in:
        return cast(Ending, stand_in.stop(run, task))
    child = await _open(run, task)
    while message := child.conversation.current:
        await child.cancel(message.message_id, reason)
    return _ending(child, task, _final_reply(child, task))


def _ending(child: Child, task: Task, reply: Reply[Any] | None) -> Ending:
    idempotent = None if child.conversation.ledger.side_effect.seq else True
    return Ending(reply, spent_on(child.conversation, task.message_id), idempotent)


async def _open(run: Run, task: Task) -> Child:
    caller = run.as_caller(run.child_id(task.key), task.message_id, task.key)
    child = await run.session.open_child(task.agent, caller)
    caller.note_spending(child.conversation)
    if run.opened:
        run.opened.children.add(child)
    return child


def _inputs(
    run: Run, task: Task, decided: Sequence[ev.ApprovalDecided], child: Conversation
) -> list[ev.Event]:
    """The task if the child has not had it, or else the decisions that it waits for."""
    if not child.knows(task.message_id):
        link = [] if child.seq else [ev.ConversationLinked(run.session.id)]
        # One that was stopped while it waited for a deadline has nothing to hear again.
        last_task = next((o for o in reversed(child.outcomes.values()) if o.turn), None)
        message = ev.MessageAccepted(
            metadata=run.turn.message.metadata,
            overrides=ev.Overrides(redo=True) if run.turn.overrides.redo else None,
            message_id=task.message_id,
        )
        if last_task is None or last_task.error:
            files = tuple(map(copy, task.files)) or None
            message = replace(message, text=task.text, images=task.images or None, files=files)
        return [*link, *decisions.accept(child, message, None)]
    turn = child.turn
    if turn is None:
        return []
    pending = {request.id for request in turn.pending_approvals}
    copies = [replace(each, message_id=turn.id) for each in decided if each.approval_id in pending]
    return decisions.decide(child, copies)


def _final_reply(child: Child, task: Task) -> Reply[Any] | None:
    """The first answer or failure. A turn that gave neither may be followed by a deadline's."""
    conversation = child.conversation
    ids = messages_from(conversation, task.message_id)
    for reply in map(child.reply, conversation.outcomes):
        has_lapsed = reply.status is ev.Status.CANCELLED and reply.message_id != task.message_id
        if reply.text or (reply.error and reply.message_id in ids and not has_lapsed):
            return reply
    is_over = ids and conversation.current is None and conversation.timer is None
    return child.reply(task.message_id) if is_over else None


async def wait(clock: Clock, event: asyncio.Event, deadline: float | None) -> None:
    """Wait for an event or a deadline. A test's clock does not pass a deadline by itself."""
    cancel_timer = None if deadline is None else clock.call_at(deadline, event.set)
    try:
        await event.wait()
    finally:
        if cancel_timer:
            cancel_timer()
