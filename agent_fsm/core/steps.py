"""What a turn does next.

Theory of operation: the executor keeps no position of its own. It asks `next_step`, performs the
answer, records what happened, and asks again. So going on after a crash or an approval is the
ordinary path. The order of the tests in this file is the order of a turn:

1. A cancel ends it. A message that is only to be added needs nothing more.
2. The calls of the current step get their results.
3. A failed model call waits for its retry.
4. The workflow acts: exit and entry actions, requested moves, the user's move, automatic moves,
   a prompt, a `run`
   or branches. Branches that are running are stopped before anything else is done.
5. With nothing left to answer, the turn ends.
6. A steering message joins, or else the model is called.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import to_json

from agent_fsm.core import decisions, lifecycle
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.calls import Call
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import (
    AgentError,
    CallbackError,
    Failure,
    IllegalTransitionError,
    InputError,
    ResumeError,
    TurnCancelledError,
)
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.progress import Progress, may_start
from agent_fsm.core.turn import Turn
from agent_fsm.core.visit import Dialogue, PendingAction, Visit
from agent_fsm.core.workflow import deadlines, schedule
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import State, Transition, is_idempotent
from agent_fsm.core.workflow.position import Position, parse_payload


@dataclass(slots=True)
class CallModel:
    """Make one attempt at a model call."""


@dataclass(slots=True)
class RunTools:
    """Give each of these calls a result, or pause for approval."""

    calls: Sequence[Call]


@dataclass(slots=True)
class RunAction:
    """Run a state's code, once its start has been committed."""

    state: str
    kind: ev.Action
    function: Callable[..., Any]
    repeats: ev.ActionStarted | None = None
    """An earlier start that was cut off, whose idempotency key this one shares."""
    parent: str | None = None

    def started(self, turn_id: str) -> ev.ActionStarted:
        idempotent = is_idempotent(self.function) or None
        return ev.ActionStarted(self.state, self.kind, self.parent, idempotent, message_id=turn_id)


@dataclass(slots=True)
class FailAction:
    """An action was cut off and may not run again, so it fails without running."""

    kind: ev.Action
    error: ResumeError
    parent: str | None = None


@dataclass(slots=True)
class RunBranches:
    """Start or go on with a state's branches."""

    state: State


@dataclass(slots=True)
class StopBranches:
    """Cancel the branches that are running, as their state is about to be left."""


@dataclass(slots=True)
class Prompt:
    """Put a state's prompt to the model."""

    state: State


@dataclass(slots=True)
class Admit:
    """Let a steering message join the turn, if the hooks allow it."""

    message: ev.MessageAccepted


@dataclass(slots=True)
class Wait:
    """Stay in Error until this time, then retry."""

    until: float


@dataclass(slots=True)
class Move:
    """Take a workflow transition, by appending its events."""

    transition: Transition
    events: list[ev.Event]


@dataclass(slots=True)
class Append:
    """Append events that need no work, such as the workflow's start or a request's refusal."""

    events: list[ev.Event]
    refusal: AgentError | None = None


@dataclass(slots=True)
class End:
    """End the turn, after some last events. With no error it is answered."""

    error: AgentError | None = None
    events: Sequence[ev.Event] = ()


type Step = (
    CallModel
    | RunTools
    | RunAction
    | FailAction
    | RunBranches
    | StopBranches
    | Prompt
    | Admit
    | Wait
    | Move
    | Append
    | End
)


def next_step(conversation: Conversation, workflow: Workflow | None, now: float) -> Step:
    """The one thing that the current turn does next. It changes nothing, and calls only guards."""
    turn = conversation.turn
    assert turn, "there is no turn"
    if turn.cancel_reason is not None:
        return stop(conversation, TurnCancelledError(turn.cancel_reason))
    if turn.message.role:
        return End()
    if turn.calls:
        return RunTools([call for call in turn.calls.values() if call.result is None])
    if conversation.state is AgentState.ERROR:
        return Wait(turn.attempts.retry_at)
    if workflow:
        try:
            step = _workflow_step(Position(workflow, conversation), turn, now)
        except AgentError as error:  # Such as a guard that raised, or too many laps.
            return stop(conversation, error)
        if turn.branches and not isinstance(step, RunBranches | Append):
            return StopBranches()
        if step:
            return step
    if not turn.unanswered:
        return End()
    for message in conversation.queue.steering.values():
        # Tools and hooks go by the turn's metadata, so only a message with the same may join.
        if message.move is None and message.metadata == turn.message.metadata:
            return Admit(message)
    return CallModel()


def stop(conversation: Conversation, error: AgentError) -> End:
    """End the turn early. If it is a deadline's and has not made its move, the deadline stays."""
    assert conversation.turn, "there is no turn"
    return End(error, decisions.keep_deadline(conversation, conversation.turn.message))


def failure_move(
    batch: Batch,
    workflow: Workflow | None,
    error: AgentError,
    parent: str | None = None,
    by: Literal["failure", "limit"] = "failure",
) -> list[ev.Event]:
    """The events of the state's failure or limit transition. With none that is legal, raise the error.

    If it is a `parent` that failed, the transitions of the states inside it don't apply.
    """
    conversation = batch.conversation
    if workflow is None or conversation.turn is None:
        raise error
    position = Position(workflow, conversation)
    name = position.state.name
    around = workflow.chart.paths.get(parent or name, ())
    exits = (each for each in position.exits(by) if workflow.edge(name, each).source in around)
    transition = next(filter(position.holds, exits), None)
    if transition is None:
        raise error
    failure = Failure.of(error)
    through_error = lifecycle.fire(
        conversation.state, "fail", "retry", message_id=conversation.turn.id, error=failure
    )
    return through_error + position.move(transition, batch.now, error=failure)


def _workflow_step(position: Position, turn: Turn, now: float) -> Step | None:
    """None leaves the rest to the model."""
    conversation, state = position.conversation, position.state
    visit = conversation.visit
    if visit is None:
        return Append(position.start(now, turn.id))
    if visit.suspended:
        return Append(schedule.announce(visit.suspended, turn.id))
    if visit.state != state.name or visit.parents != position.workflow.parents[state.name]:
        return Append(position.rename(visit, now, turn.id))
    if queued := deadlines.queue_if_passed(conversation, position.workflow, now):
        return Append(queued)

    request = _first_request(conversation, turn)
    for action in visit.pending.values():
        if owner := _owner(position, visit, action):
            if request and action.progress in (Progress.FAILED, Progress.IN_DOUBT):
                break  # A state that could not be entered can still be left.
            return _action(position, turn, owner, action)
    if state.final and position.has_ended and turn.message.text is not None and not turn.laps:
        return End(position.finished_error())
    if request:
        return _requested_move(position, turn, request, now)
    by_user = position.first("user") if visit.response else None
    if transition := by_user or _automatic_transition(position, visit):
        return Move(transition, position.move(transition, now))
    if state.prompt and visit.dialogue is Dialogue.NOT_PROMPTED:
        return Prompt(state)
    if not state.replaces_model:
        return None
    work = visit.pending.get("run")
    if work is None:
        return End()
    return RunBranches(state) if state.branches else _action(position, turn, state, work)


def _first_request(conversation: Conversation, turn: Turn) -> ev.MessageAccepted | None:
    """Requests go in the order in which they came, and a deadline came when it fell due."""
    if not (turn.request or conversation.queue.steering):
        return None
    requests = [turn.message] if turn.request else []
    requests += [each for each in conversation.queue.steering.values() if each.move]
    due = conversation.visit.schedule if conversation.visit else None
    for request in requests:
        if due and due.at <= requests[0].time and conversation.is_live_deadline(request.move):
            return request
    return requests[0] if requests else None


def _owner(position: Position, visit: Visit, action: PendingAction) -> State | None:
    """The state that has an exit or entry action that is pending, if one does."""
    if action.kind == "run":
        return None
    state: State | None = position.state
    if action.parent:
        state = position.workflow.find(action.parent)
    elif action.kind == "on_exit":
        assert isinstance(visit.entry, ev.StateChanged), "only a move leaves a state"
        state = position.workflow.find(visit.entry.source)
    return state if state and getattr(state, action.kind) else None


def _action(
    position: Position, turn: Turn, state: State, action: PendingAction
) -> RunAction | FailAction:
    kind, function = action.kind, getattr(state, action.kind)
    # A `run` with an automatic exit does one job, whichever message sets it going.
    # Any other `run` answers each message anew, so an earlier message's doubt does not bind it.
    is_one_job = kind == "on_enter" or (kind == "run" and bool(position.exits("auto")))
    progress = action.progress
    is_new_job = not (is_one_job or turn.message.regenerate)
    if progress is Progress.IN_DOUBT and (turn.overrides.redo or is_new_job):
        progress = Progress.NOT_STARTED
    if may_start(progress, idempotent=is_idempotent(function)):
        doubtful = None if is_new_job else action.doubtful_start
        return RunAction(state.name, kind, function, doubtful or action.start, action.parent)
    advice = " To run it again, call start(redo=True)." if is_one_job else ""
    what = f"The {kind} of state '{state.name}'"
    error = ResumeError(f"{what} was cut off, so its outcome is unknown.{advice}")
    return FailAction(kind, error, action.parent)


def _automatic_transition(position: Position, visit: Visit) -> Transition | None:
    """Any, once the state's work is done. A guarded one sooner, if the state only waits for the user."""
    state = position.state
    is_done = visit.dialogue is Dialogue.ANSWERED or not state.converses
    if state.replaces_model:
        is_done = "run" not in visit.pending
    if is_done or not (state.replaces_model or state.prompt):
        for transition in position.exits("auto"):
            # Those of a final child are its parent's, which wait until it is done.
            if (is_done or (transition.guard and not state.final)) and position.holds(transition):
                return transition
    return position.first("watch") if visit.parents else None


def _requested_move(
    position: Position, turn: Turn, message: ev.MessageAccepted, now: float
) -> Step:
    """Make or refuse a move that the application or a deadline asked for, as this turn or in it."""
    request = message.move
    assert request, "the message asks for no move"
    is_live_deadline = position.conversation.is_live_deadline(request)
    try:
        if is_live_deadline:
            transition = deadlines.transition_for(position, request.trigger, now)
        elif message.is_deadline:
            raise TurnCancelledError(
                f"The deadline '{request.trigger}' lapsed, as the workflow moved first."
            )
        else:
            transition = position.choose(request.trigger, "app")
        payload = parse_payload(transition, to_json(request.payload or {}))
        events = position.move(transition, now, payload)
    except (IllegalTransitionError, InputError, CallbackError, TurnCancelledError) as error:
        refusal: AgentError = error
        events = []
        if is_live_deadline:
            events = deadlines.drop_first(position, now, turn.id)
            # Nobody is at fault, so it is no failure.
            if isinstance(error, IllegalTransitionError):
                refusal = TurnCancelledError(str(error))
        if message is turn.message:
            return End(refusal, events)
        return Append([*events, decisions.outcome(message.message_id, refusal)], refusal)
    if message is not turn.message:  # The move stands whatever becomes of the turn.
        events.append(decisions.outcome(message.message_id, None))
    return Move(transition, events)
