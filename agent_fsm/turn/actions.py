"""Running a state's `on_enter`, `run` or `on_exit`."""

from functools import partial
from typing import Any

from agent_fsm.agents.context import Context, Scope
from agent_fsm.agents.tools import tool
from agent_fsm.core import events as ev
from agent_fsm.core import steps
from agent_fsm.core.batch import Batch
from agent_fsm.core.errors import AgentError, CallbackError, Failure, LimitError, ToolError
from agent_fsm.core.messages import well_formed
from agent_fsm.turn import user_code
from agent_fsm.turn.invocation import TimedOutError, invoke
from agent_fsm.turn.run import Run


async def run_action(run: Run, step: steps.RunAction) -> None:
    """Run an action whose start has been committed, and record how it went."""
    visit = run.conversation.visit
    assert visit, "actions run only in a workflow"
    scope = run.scope(origin=step.repeats or visit.pending[step.kind].start)
    try:
        value = await _invoke(run, step, scope)
        changes = scope.changes(run.conversation)
    except AgentError as error:
        await fail_action(run, step.kind, error)
        return
    is_answer = step.kind == "run" and value and isinstance(value, str)
    text = well_formed(value) if is_answer else None
    run.record(*changes, ev.ActionFinished(step.kind, text, message_id=run.turn.id))


async def fail_action(run: Run, kind: ev.Action, error: AgentError) -> None:
    """Take the state's failure transition, or else raise the error to end the turn."""
    if kind == "on_exit":  # Its state has been left, and the next state is not to blame.
        raise error

    def fail(batch: Batch) -> list[ev.Event]:
        failed = ev.ActionFinished(kind, error=Failure.of(error), message_id=run.turn.id)
        return [failed, *steps.failure_move(batch, run.agent.workflow, error)]

    await run.begin(fail)


async def _invoke(run: Run, step: steps.RunAction, scope: Scope) -> Any:
    code = tool(step.function)
    what = f"The {step.kind} of state '{step.state}'"
    try:
        return await invoke(run, code, partial(code.function, Context(scope)))
    except TimedOutError:
        raise LimitError(
            f"{what} did not finish in {code.timeout} seconds, so its outcome is unknown."
        ) from None
    except ToolError:
        raise
    except (
        AgentError
    ) as error:  # Such as another machine's. Our own errors' words are safe to keep.
        raise CallbackError(f"{what} raised {Failure.of(error)}") from error
    except Exception as error:
        raise user_code.blame(what, error) from error
