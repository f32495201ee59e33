"""Running a state's `on_enter`, `run` or `on_exit`, and writing its answer to the data."""

from functools import partial
from typing import Any

from agent_fsm.agents.context import Context, Scope
from agent_fsm.agents.tools import tool
from agent_fsm.core import events as ev
from agent_fsm.core import steps
from agent_fsm.core.batch import Batch
from agent_fsm.core.errors import (
    AgentError,
    CallbackError,
    Failure,
    InputError,
    LimitError,
    OutputError,
    ToolError,
)
from agent_fsm.core.messages import AssistantMessage, well_formed
from agent_fsm.core.workflow.data import Draft
from agent_fsm.core.workflow.parts import is_idempotent
from agent_fsm.core.workflow.position import Position
from agent_fsm.turn import user_code
from agent_fsm.turn.invocation import TimedOutError, invoke
from agent_fsm.turn.run import Run


async def run_action(run: Run, step: steps.RunAction) -> None:
    """Run an action whose start has been committed, and record how it went."""
    visit, workflow = run.conversation.visit, run.agent.workflow
    action = visit and visit.action(step.kind, step.parent)
    assert action and workflow, "actions run only in a workflow, once they have started"
    scope = run.scope(origin=step.repeats or action.start)
    if is_idempotent(step.function):
        run.watch_key(scope, f"{step.kind} of {step.state}")
    try:
        value = await _invoke(run, step, scope)
        changes = scope.changes(run.conversation)
    except AgentError as error:
        await fail_action(run, step.kind, error, step.parent)
        return
    is_answer = step.kind == "run" and value and isinstance(value, str)
    text = well_formed(value) if is_answer else None
    events = [
        *changes,
        ev.ActionFinished(step.kind, text, None, step.parent, message_id=run.turn.id),
    ]
    run.record(*events)
    if step.kind != "run" and workflow.computes_deadlines:
        outcome = Batch(run.conversation, run.session.clock.now())
        outcome.add(events)
        run.record(*Position(workflow, outcome.conversation).reschedule(action, run.turn.id))


def write_answer(run: Run, message: AssistantMessage) -> list[ev.Event]:
    """The change to the data that a valid answer makes, in a state with `into`."""
    state, workflow, shape = run.role.state, run.agent.workflow, run.role.output
    if not (state and state.into and workflow and workflow.data and message.is_answer):
        return []
    draft = Draft(workflow.data, run.conversation.data)
    vars(draft.value)[state.into] = shape.parse_answer(message.text) if shape else message.text
    try:
        return draft.changes(run.conversation.data, run.turn.id)
    except InputError as error:
        raise OutputError(
            f"The answer in the state '{state.name}' can't be written to '{state.into}'. {error}",
            partial_text=message.text,
        ) from error


async def fail_action(
    run: Run, kind: ev.Action, error: AgentError, parent: str | None = None
) -> None:
    """Take the state's failure transition, or else raise the error to end the turn."""
    if kind == "on_exit":  # Its state has been left, and the next state is not to blame.
        raise error

    def fail(batch: Batch) -> list[ev.Event]:
        failed = ev.ActionFinished(kind, None, Failure.of(error), parent, message_id=run.turn.id)
        return [failed, *steps.failure_move(batch, run.agent.workflow, error, parent)]

    await run.begin(fail)


async def _invoke(run: Run, step: steps.RunAction, scope: Scope) -> Any:
    if stand_in := run.session.stand_in:
        return await stand_in.run_action(run, scope)
    code = run.agent.roles.actions.get(id(step.function)) or tool(step.function)
    what = f"The {step.kind} of state '{step.state}'"
    try:
        result = await invoke(run, code, partial(code.function, Context(scope)))
    except TimedOutError:
        raise LimitError(
            f"{what} did not finish in {code.timeout} seconds, so its outcome is unknown."
        ) from None
    except ToolError:
        raise
    except AgentError as error:
        # Such as another machine's. Our own errors' words are safe to keep.
        raise CallbackError(f"{what} raised {Failure.of(error)}") from error
    except Exception as error:
        raise user_code.blame(what, error) from error
    user_code.refuse_template(what, result)
    if fields := _unwritten_fields(result, scope):
        raise CallbackError(
            f"{what} returned new data for {fields}, which would be lost. Assign it to "
            "context.data, or to its fields."
        )
    return result


def _unwritten_fields(result: object, scope: Scope) -> list[str]:
    """If an action has returned the data or a dict of its fields, those that it did not also write."""
    model = scope.workflow.data if scope.workflow else None
    if model is None:
        return []
    given = vars(result) if isinstance(result, model) else result
    if not (isinstance(given, dict) and given and given.keys() <= model.model_fields.keys()):
        return []
    data = scope.open_draft().value
    return [name for name, value in given.items() if value != getattr(data, name)]
