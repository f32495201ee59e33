"""The workflow's part in a turn. It acts only between steps, one thing at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_json

from agent_fsm.agents.context import Context
from agent_fsm.agents.tools import Tool, tool
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation, Visit
from agent_fsm.core.errors import (
    AgentError,
    CallbackError,
    Failure,
    IllegalTransitionError,
    InputError,
    LimitError,
    ResumeError,
    ToolError,
    TurnCancelledError,
    WorkflowFinishedError,
)
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import ToolCall, ToolResult, well_formed
from agent_fsm.core.workflow.data import Draft
from agent_fsm.core.workflow.definition import State, Transition
from agent_fsm.models.base import Schema
from agent_fsm.runtime import user_code
from agent_fsm.runtime.invocation import TimedOutError, invoke
from agent_fsm.runtime.moves import Position, next_deadline, parse_payload
from agent_fsm.runtime.run import Run


def _position(run: Run) -> Position:
    assert run.agent.workflow
    return Position(run.agent.workflow, run.conversation)


async def advance(run: Run) -> bool:
    """Do the next thing that the workflow owes. If there is none, say so: the rest is up to the model."""
    position, turn, visit = _position(run), run.turn, run.conversation.visit
    workflow, state = position.workflow, position.state
    if visit is None:
        data = Draft(workflow.data, {}).dump() if workflow.data else {}
        deadline = next_deadline(workflow, state.name, run.worker.home.clock.now(), turn.id)
        await run.begin(ev.WorkflowStarted(state.name, data, message_id=turn.id), *deadline)
        return True
    left = visit.entry.source if isinstance(visit.entry, ev.StateChanged) else ""
    previous = workflow.states.get(workflow.renamed.get(left, left))
    waiting = next((message for message in run.conversation.queue.steering.values() if message.move), None)
    leaving = turn.request or waiting  # A state that could not be entered can still be left.
    if visit.state != state.name:
        await run.begin(ev.StateRenamed(state.name, message_id=turn.id))
    elif previous and previous.on_exit and "on_exit" not in visit.done:
        await _act(run, visit, previous, "on_exit", previous.on_exit)
    elif state.on_enter and "on_enter" not in visit.done and not (leaving and "failure" in visit.done):
        await _act(run, visit, state, "on_enter", state.on_enter)
    elif state.final and turn.message.text is not None and not turn.laps:
        raise finished(state)
    elif turn.request:
        await _answer_request(run, turn.message)
    elif waiting:
        await _answer_request(run, waiting)
    elif automatic := _automatic(position, visit):
        await run.begin(*_move(run, automatic))
    elif state.prompt and not visit.done & {"prompt", "answer"}:
        text = await run.text(f"The prompt of state '{state.name}'", state.prompt)
        await run.begin(ev.ModelPrompted(well_formed(text), message_id=turn.id))
    elif state.run and "run" not in visit.done:
        await _act(run, visit, state, "run", state.run)
    else:
        return False
    return True


def finished(state: State) -> WorkflowFinishedError:
    return WorkflowFinishedError(
        f"The workflow has ended in '{state.name}'. Start a new conversation, or fork this one."
    )


def _automatic(position: Position, visit: Visit) -> Transition | None:
    """Any automatic move once the state's work is done; a guarded one sooner, if the state only waits for the user."""
    state = position.state
    complete = "run" in visit.done if state.run else "answer" in visit.done or not state.converses
    if not complete and (state.run or state.prompt):
        return None
    return next((move for move in position.exits("auto") if (complete or move.guard) and position.holds(move)), None)


def _move(run: Run, transition: Transition, payload: Any = None, error: Failure | None = None) -> list[ev.Event]:
    position, turn = _position(run), run.turn
    edge, limit = (position.state.name, transition.trigger), position.workflow.max_laps
    if limit is not None and turn.laps.get(edge, 0) >= limit:
        raise LimitError(f"The workflow is going round in circles: {_cycle(run, edge)}, {limit} times (max_laps).")
    return position.write(payload, turn.id) + position.take(transition, turn.id, run.worker.home.clock.now(), error)


def _cycle(run: Run, edge: tuple[str, str]) -> str:
    """The moves since an edge was last taken."""
    hops = []
    for change in reversed(run.conversation.changes):
        if change.chart == "workflow":
            hops.append(f" --{change.trigger}--> {change.target}")
            if (change.source, change.trigger) == edge:
                break
    return edge[0] + "".join(reversed(hops))


async def _answer_request(run: Run, message: ev.MessageAccepted) -> None:
    """Make or refuse a move that the application or a deadline asked for, as this turn or during it."""
    move, own = message.move, message is run.turn.message
    assert move
    position, now = _position(run), run.worker.home.clock.now()
    refusal: AgentError | None = None
    events: list[ev.Event] = []
    try:
        if move.visit is not None and not is_live_deadline(run.conversation, move):
            raise TurnCancelledError(f"The deadline '{move.trigger}' lapsed, as its state was left.")
        transition = position.choose(move.trigger, "app") if move.visit is None else position.due(move.trigger, now)
        events = _move(run, transition, parse_payload(transition, to_json(move.payload or {})))
    except (IllegalTransitionError, InputError, TurnCancelledError) as error:
        refusal = error
        if is_live_deadline(run.conversation, move):
            refusal, events = TurnCancelledError(str(error)), position.later_deadline(move.trigger, now, run.turn.id)
    if own:
        await (run.end(refusal, events) if refusal else run.begin(*events))
        return
    if refusal:
        events.append(ev.TurnEnded(decisions.status_of(refusal), Failure.of(refusal), message_id=message.message_id))
    else:  # The move is made whatever becomes of the turn, so its sender need not share that outcome.
        events.append(ev.TurnEnded(ev.Status.ANSWERED, message_id=message.message_id))
    await run.decide(lambda latest: events if message.message_id in latest.queue.steering else [])


def is_live_deadline(conversation: Conversation, move: ev.Move | None) -> bool:
    return bool(move and conversation.visit and move.visit == conversation.visit.entry.seq)


def deadline_waits(run: Run) -> bool:
    """Whether a deadline has passed whose move will be made as soon as this step is over."""
    moves = [message.move for message in run.conversation.queue.steering.values() if message.move]
    now = run.worker.home.clock.now()
    return any(is_live_deadline(run.conversation, move) and _position(run).is_due(move.trigger, now) for move in moves)


async def _act(run: Run, visit: Visit, state: State, action: ev.Action, function: Callable[..., Any]) -> None:
    """Run a state's code by the rules for tools: never twice, unless it is marked idempotent."""
    code, what, turn_id = tool(function), f"The {action} of state '{state.name}'", run.turn.id
    # A `run` that moves on by itself does one job, whichever message sets it going. Any other answers each anew.
    one_job = action == "on_enter" or (action == "run" and any(_position(run).exits("auto")))
    earlier = (visit.in_doubt if one_job else None) or visit.running
    may_repeat = code.idempotent or (run.turn.overrides.redo and visit.running is None)
    if may_run := not earlier or may_repeat:
        await run.begin(ev.ActionStarted(state.name, action, message_id=turn_id))
    context: Context = Context(run, origin=earlier or visit.running)
    try:
        if not may_run:
            advice = " To run it again, call start(redo=True)." if one_job else ""
            raise ResumeError(f"{what} was cut off, so its outcome is unknown.{advice}")
        value = await _invoke(run, code, context, what)
        changes = context._changes()
    except AgentError as error:
        failed = ev.ActionFinished(action, error=Failure.of(error), message_id=turn_id)
        if action == "on_exit" or not await recover(run, error, failed):
            raise
    else:
        text = well_formed(value) if action == "run" and value and isinstance(value, str) else None
        await run.record(*changes, ev.ActionFinished(action, text, message_id=turn_id))


async def _invoke(run: Run, code: Tool[..., Any], context: Context, what: str) -> Any:
    try:
        return await invoke(run, code, partial(code.function, context))
    except TimedOutError:
        raise LimitError(f"{what} did not finish in {code.timeout} seconds, so its outcome is unknown.") from None
    except ToolError:
        raise
    except AgentError as error:  # Such as another machine's. Our own errors' words are safe to keep.
        raise CallbackError(f"{what} raised {Failure.of(error)}") from error
    except Exception as error:
        raise user_code.blame(what, error) from error


async def recover(run: Run, error: AgentError, *before: ev.Event) -> bool:
    """Take the current state's failure transition, if it has one that is legal."""
    if run.agent.workflow is None or not (legal := _position(run).legal("failure")):
        return False
    failure = Failure.of(error)
    through_error = decisions.moves(AgentState.PROCESSING, "fail", "retry", message_id=run.turn.id, error=failure)
    unsaved, run.unsaved = run.unsaved() if run.unsaved else [], None
    await run.begin(*unsaved, *before, *through_error, *_move(run, legal[0], error=failure))
    return True


def offered_moves(run: Run) -> list[Schema]:
    if run.turn.overrides.tools is False:
        return []
    return [run.role.offers[move] for move in _position(run).legal("model")]


def is_trigger(run: Run, name: str) -> bool:
    workflow = run.agent.workflow
    return bool(workflow and run.turn.overrides.tools is not False and name in workflow.model_triggers)


async def move_by_model(run: Run, calls: Sequence[ToolCall]) -> None:
    """Answer the step's last calls, which ask for moves. The first that is legal is made, after their results."""
    results: list[ev.Event] = []
    move: list[ev.Event] = []
    for call in calls:
        try:
            if move:
                raise IllegalTransitionError("The conversation has already moved in this step.")
            if denial := await run.hook("before_tool", call, call.id):
                raise IllegalTransitionError(denial.reason)
            transition = _position(run).choose(call.name, "model")
            move = _move(run, transition, parse_payload(transition, call.arguments))
            result = ToolResult(call.id, call.name, f"The conversation is now in the state '{transition.target}'.")
        except (IllegalTransitionError, InputError) as error:
            result = decisions.refusal(call, well_formed(f"Refused. {error}"))
        results.append(ev.ToolFinished(result, message_id=run.turn.id))
    await run.begin(*results, *move)
