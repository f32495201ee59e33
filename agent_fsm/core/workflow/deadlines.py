"""What happens when a state's deadline passes.

Theory of operation: a deadline joins the schedule when its state is entered, and a timer watches
the soonest. When that passes it joins the queue as a request for its move, so it keeps its order
among other inputs. It then ends in one of three ways: the move is made; another move came first,
so it lapses; or its guard does not hold, so the next deadline takes its place. If its request ends
in any other way, as by a cancel, `decisions.keep_deadline` sets it again.

Every move sets the schedule anew, with the deadlines of the parents that it did not leave at their
old times. So a parent's deadline whose request has lapsed is queued again at once.
"""

from collections.abc import Sequence

from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, IllegalTransitionError, TurnCancelledError
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.workflow import schedule
from agent_fsm.core.workflow.data import read
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import Transition
from agent_fsm.core.workflow.position import Position

ID_PREFIX = "deadline-"
"""What the id of a deadline's request begins with."""


def check(batch: Batch, workflow: Workflow | None) -> None:
    """Queue a deadline that has passed, and don't let a pause for approval hold it up."""
    if workflow and batch.conversation.visit:
        batch.add(queue_if_passed(batch.conversation, workflow, batch.now))
        batch.add(_end_pause(batch.conversation, workflow, batch.now))
    batch.add(decisions.watch_children(batch.conversation, batch.now))


def queue_if_passed(conversation: Conversation, workflow: Workflow, now: float) -> list[ev.Event]:
    """Turn a deadline that has passed into a request for its move.

    If a deploy has left its guards unable to read the data, this raises, and the deadline stays.
    """
    visit = conversation.visit
    if visit is None or visit.deadline is None or visit.deadline.at > now:
        return []
    position, deadline = Position(workflow, conversation), visit.deadline
    if workflow.data and any(each.guard or not each.seconds for each in position.exits("deadline")):
        read(workflow.data, conversation.data)
    message = ev.MessageAccepted(
        message_id=f"{ID_PREFIX}{deadline.seq}-{round(deadline.time * 1000)}",
        move=ev.MoveRequest(deadline.trigger, visit=visit.entry.seq),
        when_busy="steer",
    )
    return decisions.accept(conversation, message, None)


def _end_pause(conversation: Conversation, workflow: Workflow, now: float) -> list[ev.Event]:
    """Deny the pending calls for a queued deadline or, if its move is not legal, drop it."""
    if conversation.state is not AgentState.AWAITING_APPROVAL:
        return []
    for id, message in conversation.queue.steering.items():
        if message.move and conversation.is_live_deadline(message.move):
            position, trigger = Position(workflow, conversation), message.move.trigger
            try:
                transition_for(position, trigger, now)
            except AgentError as error:
                dropped = decisions.outcome(id, TurnCancelledError(str(error)))
                return [dropped, *drop_first(position, now, id)]
            return decisions.deny_pending(
                conversation, "The deadline passed before anyone decided."
            )
    return []


def transition_for(position: Position, trigger: str, now: float) -> Transition:
    """The first legal transition among those whose deadlines have passed."""
    for deadline in _schedule(position):
        if deadline.at > now:
            break
        for each in schedule.transitions_for(position.workflow, position.state.name, deadline, now):
            is_called_off = not each.seconds and schedule.due(each, now, position.data) is None
            if not is_called_off and position.holds(each):
                return each
    raise IllegalTransitionError(
        f"The deadline '{trigger}' passed in the state '{position.state.name}', "
        "but its move was not legal."
    )


def drop_first(position: Position, now: float, message_id: str) -> list[ev.Event]:
    """Give up a deadline whose move was not legal, and set the next, if there is one."""
    deadlines = _schedule(position)
    was_put_off = bool(deadlines) and deadlines[0].at > now
    return schedule.announce(deadlines if was_put_off else deadlines[1:], message_id)


def _schedule(position: Position) -> Sequence[ev.Deadline]:
    assert position.conversation.visit, "only a visit has deadlines"
    return schedule.current(position.workflow, position.conversation.visit)
