"""Running one tool, or one of a state's actions, and turning whatever it does into a result."""

import asyncio
import inspect
import reprlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from pydantic_core import to_json

from agent_fsm.agents.context import Context
from agent_fsm.agents.memory import clip
from agent_fsm.agents.tools import Tool
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.errors import DeadlockError, InputError, ToolError
from agent_fsm.core.messages import ToolCall, ToolResult, Usage, well_formed
from agent_fsm.runtime import user_code
from agent_fsm.runtime.interrupts import Interrupted, Interruptible
from agent_fsm.runtime.run import Run


@dataclass(frozen=True, slots=True)
class Report:
    """What an agent that is used as a tool comes back with: a result, or calls of its own that need approval."""

    text: str = ""
    is_error: bool = False
    usage: Usage | None = None
    approvals: tuple[ev.Approval, ...] = ()


class TimedOutError(Exception):
    """The tool's timeout passed. A TimeoutError could have come from inside the tool."""


async def invoke(
    run: Run, tool: Tool[..., Any], bound: Callable[[], Any], if_late: Callable[[asyncio.Task[Any]], None] | None = None
) -> Any:
    """Call a function with its arguments bound, in a thread if it is sync, within its timeout."""
    function = bound if tool.is_async else partial(_in_thread, bound, if_late)
    with run.waiting():
        if tool.timeout is None:
            return await user_code.call(run.worker, function)
        try:
            with Interruptible(set(), after=tool.timeout):
                return await user_code.call(run.worker, function)
        except Interrupted:
            raise TimedOutError from None


async def _in_thread(function: Callable[[], Any], if_late: Callable[[asyncio.Task[Any]], None] | None) -> Any:
    def guarded() -> Any:
        try:
            return function()
        except SystemExit as error:
            raise user_code.ExitError from error

    # With a limiter of its own, a call never waits for a thread and then starts after it has been given up.
    limiter = anyio.CapacityLimiter(1)
    thread = asyncio.create_task(anyio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=limiter))
    try:
        result = await asyncio.shield(thread)
    except asyncio.CancelledError:
        if if_late:
            if_late(thread)
        else:
            thread.cancel()
        raise
    return await result if inspect.isawaitable(result) else result


async def run_call(
    run: Run, tool: Tool[..., Any], call: ToolCall, arguments: dict[str, Any], note: str = ""
) -> list[ev.Event]:
    """Run a call that has been recorded as started, and return the events that say how it went."""
    turn_id, clock = run.turn.id, run.worker.home.clock
    context: Context = Context(run, call.id)
    if name := tool.signature.context_parameter:
        arguments = {**arguments, name: context}

    def result_of(report: Report) -> ToolResult:
        text = well_formed(note + clip(report.text, run.agent.limits.result_chars))
        return ToolResult(call.id, call.name, text, report.is_error)

    async def journal_late(thread: asyncio.Task[Any]) -> None:
        late = ev.ToolFinishedLate(result_of(await _report(call, thread)), message_id=turn_id)
        await run.worker.drain.persist(lambda _: [late])

    started = clock.now()
    running = invoke(run, tool, partial(tool.function, **arguments), partial(run.worker.adopt, journal_late))
    report = await _report(call, running, tool.timeout)
    if report.approvals:
        return [ev.ApprovalRequested(approval, call.id, message_id=turn_id) for approval in report.approvals]
    changes: list[ev.Event] = []
    if not report.is_error:
        try:
            changes = context._changes()
        except InputError as error:
            user_code.blame(f"Saving what tool '{call.name}' wrote", error)
            report = Report(f"The tool ran, but what it wrote was not saved. {error}", is_error=True)
    seconds = round(clock.now() - started, 4)
    return [*changes, ev.ToolFinished(result_of(report), seconds, report.usage, message_id=turn_id)]


async def _report(call: ToolCall, running: Awaitable[Any], timeout: float | None = None) -> Report:
    try:
        if isinstance(value := await running, Iterator):
            value = list(value)
    except TimedOutError:
        return Report(decisions.unknown_outcome(call, f"the tool did not finish in {timeout} seconds.").text, True)
    except (ToolError, DeadlockError) as error:
        return Report(str(error), is_error=True)
    except Exception as error:
        return Report(str(user_code.blame(f"The tool '{call.name}'", error)), is_error=True)
    return value if isinstance(value, Report) else Report(_as_text(value))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    # The tool has had its effect, so an awkward value must not make it a failure.
    with suppress(Exception):
        return to_json(value, fallback=str).decode()
    return reprlib.repr(value)
