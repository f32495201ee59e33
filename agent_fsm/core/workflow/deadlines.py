"""What happens when a state's deadline passes.

Theory of operation: a deadline is set when its state is entered, and a timer watches it. When it
passes it joins the queue as a request for its move, so it keeps its order among other inputs. It
then ends in one of three ways: the move is made; the state was left first, so it lapses; or its
guard does not hold, so the state's next deadline takes its place. If its request ends in any other
way, as by a cancel, `decisions.keep_deadline` sets it again.
"""

from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, IllegalTransitionError, TurnCancelledError
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.workflow.data import read
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import Transition
from agent_fsm.core.workflow.position import Position, first_deadline

_SLACK = 0.01
"""Seconds by which the time stamped on a state's entry may differ from its deadline's base."""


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
    if workflow.data and any(transition.guard for transition in position.exits("deadline")):
        read(workflow.data, conversation.data)
    message = ev.MessageAccepted(
        message_id=f"deadline-{deadline.seq}-{round(deadline.time * 1000)}",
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
                return [dropped, *next_after(position, trigger, now, id)]
            return decisions.deny_pending(
                conversation, "The deadline passed before anyone decided."
            )
    return []


def transition_for(position: Position, trigger: str, now: float) -> Transition:
    """The transition that a deadline takes: its own, or another that falls due at the same moment.

    If a deploy has renamed its trigger, that is whichever is overdue.
    """
    length = _length(position, trigger, now)
    is_renamed = all(each.trigger != trigger for each in position.exits("deadline"))
    for transition in position.exits("deadline"):
        seconds = transition.seconds or 0
        is_own = is_renamed or transition.trigger == trigger
        if (seconds == length or (is_own and seconds < length)) and position.holds(transition):
            return transition
    raise IllegalTransitionError(
        f"The deadline '{trigger}' passed in the state '{position.state.name}', "
        "but its move was not legal."
    )


def next_after(position: Position, trigger: str, now: float, message_id: str) -> list[ev.Event]:
    """Set the deadline that follows one whose move was not legal, if the state has another."""
    workflow, state = position.workflow, position.state.name
    return first_deadline(
        workflow, state, _entered(position), message_id, _length(position, trigger, now)
    )


def _length(position: Position, trigger: str, now: float) -> float:
    """The `after` of the deadline that has passed, as the workflow now has it."""
    elapsed = now - _entered(position) + _SLACK
    lengths = [each.seconds or 0 for each in position.exits("deadline") if each.trigger == trigger]
    passed = [seconds for seconds in lengths if seconds <= elapsed]
    return max(passed) if passed else min(lengths, default=elapsed)


def _entered(position: Position) -> float:
    assert position.conversation.visit, "only a visit has deadlines"
    return position.conversation.visit.entry.time
