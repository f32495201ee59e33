"""Running the tool calls that have been cleared, in order, and some at once if that is allowed."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Awaitable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from agent_fsm.agents.agent import Subagent
from agent_fsm.agents.content import split
from agent_fsm.agents.context import Context, Scope
from agent_fsm.agents.results import Rendered, render, render_async
from agent_fsm.agents.tools import Tool
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError, ToolError
from agent_fsm.core.messages import ToolCall, ToolResult, well_formed
from agent_fsm.core.transcript import withheld_result
from agent_fsm.turn import tracing, user_code
from agent_fsm.turn.children import Pause
from agent_fsm.turn.hooks import apply_hooks
from agent_fsm.turn.interrupts import Interrupted
from agent_fsm.turn.invocation import invoke, within_timeout
from agent_fsm.turn.results import Report, report_of
from agent_fsm.turn.run import Run
from agent_fsm.turn.subagents import call_subagent, stop_subagent


@dataclass(slots=True)
class Cleared:
    """A call that may run."""

    call: ToolCall
    tool: Tool[..., Any]
    arguments: dict[str, Any]
    note: str = ""
    """What the model is told before the result."""


async def run_calls(run: Run, cleared: Sequence[Cleared]) -> list[ev.ApprovalRequested]:
    """Run calls and record their results. Return the approvals that agents among them asked for."""
    requests: list[ev.ApprovalRequested] = []
    errors: list[BaseException] = []
    lanes = min(run.turn.overrides.tool_concurrency or run.agent.tool_concurrency, len(cleared))

    async def lane(calls: Iterator[Cleared]) -> None:
        try:
            for item in calls:
                # An error or a pause starts no more calls, but those that are running may finish.
                if errors or requests:
                    break
                requests.extend(await _run_call(run, item))
        except (Exception, Interrupted) as error:
            errors.append(error)

    async def lane_beside_others(calls: Iterator[Cleared]) -> None:
        await lane(calls)
        try:
            await run.save()  # Its last result must not wait for the slowest lane.
        except Exception as error:
            errors.append(error)

    calls = iter(cleared)
    if lanes > 1:
        run.commit_lock = run.commit_lock or asyncio.Lock()
        async with asyncio.TaskGroup() as group:
            for _ in range(lanes):
                group.create_task(lane_beside_others(calls))
    else:
        await lane(calls)
    if errors:
        raise errors[0]
    return requests


async def _run_call(run: Run, item: Cleared) -> list[ev.ApprovalRequested]:
    call, turn_id = item.call, run.turn.id
    # An agent can always be resumed. Whether it can be repeated depends on what it goes on to run.
    idempotent = item.tool.idempotent and not isinstance(item.tool.function, Subagent)
    start = ev.ToolStarted(
        call.id, call.name, call.arguments, idempotent or None, message_id=turn_id
    )
    await run.begin(lambda _: [start])

    finish = _Finish(run.scope(call.id))
    if idempotent:
        run.watch_key(finish.scope, call.name)
    try:
        await tracing.tracer.tool(run, call, _call_and_check(run, item, finish))
    finally:
        if finish.result:
            run.record_decision(partial(finish.events, run))
    return finish.outcome.requests(call.id, turn_id) if isinstance(finish.outcome, Pause) else []


@dataclass(slots=True)
class _Finish:
    """How a call ended. Whether its writes can be kept is known only at the commit."""

    scope: Scope
    result: ToolResult | None = None
    has_succeeded: bool = False
    """The tool did, whatever a hook has made of its result."""
    seconds: float | None = None
    edited: bool | None = None
    outcome: Report | Pause | None = None

    def merge(self, conversation: Conversation) -> list[ev.Event]:
        """The call's writes. If they are refused, its result says so."""
        if not (self.result and self.has_succeeded):
            return []
        try:
            return self.scope.changes(conversation)
        except Exception as error:  # A validator of the data may raise anything.
            blamed = user_code.blame(f"Saving what tool '{self.result.name}' wrote", error)
            cause = error if isinstance(error, InputError) else blamed
            text = f"The tool ran, but its write was refused, so it was not saved. {cause}"
            self.result = ToolResult(self.result.call_id, self.result.name, well_formed(text), True)
            self.has_succeeded = False
            return []

    def events(self, run: Run, conversation: Conversation) -> list[ev.Event]:
        changes = self.merge(conversation)
        assert self.result and isinstance(self.outcome, Report), (
            "a call that is paused has not finished"
        )
        if self.outcome.spending:
            run.account.clear(run.child_id(self.scope.call_id))
        return [
            *changes,
            self.outcome.finished(self.result, self.seconds, run.turn.id, self.edited),
        ]


async def _call_and_check(run: Run, item: Cleared, finish: _Finish) -> tracing.ToolEnd:
    """Call the tool, and pass its result through the hooks before anything can store or show it."""
    started, limit = run.session.clock.now(), run.agent.limits.result_chars
    report: Report | Pause
    if stand_in := run.session.stand_in:
        report = await stand_in.run_tool(run, item, finish.scope)
    else:
        running = _invoke(run, item, finish.scope)
        report = await report_of(item.call, running, limit, item.tool.timeout)
    finish.outcome = report
    if isinstance(report, Pause):
        return None, ToolError
    if report.error_type is TimeoutError and isinstance(item.tool.function, Subagent):
        # Left alone, it would go on spending, and none of that would be counted.
        stopped = await stop_subagent(run, item.tool.function, item.call.id, report.text)
        report.spending, report.idempotent = stopped.spending, stopped.idempotent
    finish.result = _result(item, report)
    finish.has_succeeded = report.has_returned
    finish.seconds = round(run.session.clock.now() - started, 4)
    if run.hooks("after_tool"):
        finish.merge(run.conversation)
        unchecked, finish.result = finish.result, withheld_result(finish.result)
        finish.result = await apply_hooks(run, "after_tool", unchecked, item.call.id)
        finish.edited = finish.result != unchecked or None
    return finish.result, report.error_type


def _invoke(run: Run, item: Cleared, scope: Scope) -> Awaitable[Any]:
    """Call a tool, and consume what it returns in the same thread and under the same timeout."""
    tool, arguments, limit = item.tool, item.arguments, run.agent.limits.result_chars
    if isinstance(tool.function, Subagent):
        child = partial(call_subagent, run, tool.function, item.call.id, arguments["task"])
        return within_timeout(run, tool.timeout, user_code.call(run.session, child))
    if tool.signature.context_parameter:
        arguments = {**arguments, tool.signature.context_parameter: Context(scope)}

    async def call_async() -> Rendered:
        return await _render_on_loop(tool.function(**arguments), limit)

    def call_sync() -> Rendered | Awaitable[Rendered]:
        value = tool.function(**arguments)
        if inspect.isawaitable(value) or isinstance(value, AsyncIterable):
            return _render_on_loop(value, limit)
        return render(value, limit)

    on_abandoned = partial(_record_when_late, run, item)
    return invoke(run, tool, call_async if tool.is_async else call_sync, on_abandoned)


async def _render_on_loop(value: object, limit: int | None) -> Rendered:
    return await render_async(await value if inspect.isawaitable(value) else value, limit)


def _result(item: Cleared, report: Report) -> ToolResult:
    call, text = item.call, well_formed(item.note + report.text)
    images, files = split(report.content) if report.content else ((), ())
    return ToolResult(call.id, call.name, text, report.is_error, images, files)


def _record_when_late(run: Run, item: Cleared, thread: asyncio.Task[Any]) -> None:
    """Wait for the thread of a call that was given up, and record its late result."""

    async def returned() -> Rendered:
        value = await thread
        if inspect.iscoroutine(value):  # The rest of the work was given up too.
            value.close()
            return Rendered("")
        return cast(Rendered, value)

    async def record() -> None:
        report = await report_of(item.call, returned(), run.agent.limits.result_chars)
        result = _result(item, cast(Report, report))
        if run.hooks("after_tool"):  # It is too late to call them.
            result = withheld_result(result)
        late = ev.ToolFinishedLate(result, message_id=run.turn.id)
        await run.session.commit(partial(Batch.add, events=[late]))

    if run.session.is_closed or thread.cancelling():
        thread.cancel()
    else:
        run.session.spawn(record()).add_done_callback(lambda _: thread.cancel())
