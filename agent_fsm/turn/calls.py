"""Running the tool calls that have been cleared, in order, and some at once if that is allowed."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from agent_fsm.agents.agent import Subagent
from agent_fsm.agents.context import Context, Scope
from agent_fsm.agents.memory import clip
from agent_fsm.agents.tools import Tool
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import ToolCall, ToolResult, well_formed
from agent_fsm.turn import tracing, user_code
from agent_fsm.turn.children import run_child
from agent_fsm.turn.interrupts import Interrupted
from agent_fsm.turn.invocation import invoke, within_timeout
from agent_fsm.turn.results import Report, report_of
from agent_fsm.turn.run import Run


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
        run.commit_lock = asyncio.Lock()
        async with asyncio.TaskGroup() as group:
            for _ in range(lanes):
                group.create_task(lane_beside_others(calls))
    else:
        await lane(calls)
    if errors:
        raise errors[0]
    return requests


async def _run_call(run: Run, item: Cleared) -> list[ev.ApprovalRequested]:
    call, turn_id, clock = item.call, run.turn.id, run.session.clock
    start = ev.ToolStarted(call.id, call.name, call.arguments, message_id=turn_id)
    await run.begin(lambda _: [start])

    scope = run.scope(call.id)
    started = clock.now()
    running = report_of(call, _invoke(run, item, scope), item.tool.timeout)
    report = await tracing.tracer.tool(run, call, running)
    if report.approvals:
        return [
            ev.ApprovalRequested(each, call.id, message_id=turn_id) for each in report.approvals
        ]

    finish = _Finish(run, item, scope, report, seconds=round(clock.now() - started, 4))
    run.record_decision(finish.events)
    if run.hooks("after_tool"):
        await run.save()
        await run.call_hooks("after_tool", finish.result, call.id)
    return []


def _invoke(run: Run, item: Cleared, scope: Scope) -> Awaitable[Any]:
    tool, arguments = item.tool, item.arguments
    if isinstance(tool.function, Subagent):
        child = partial(run_child, run, tool.function.agent, item.call.id, arguments["task"])
        return within_timeout(run, tool.timeout, user_code.call(run.session, child))
    if tool.signature.context_parameter:
        arguments = {**arguments, tool.signature.context_parameter: Context(scope)}
    bound = partial(tool.function, **arguments)
    return invoke(run, tool, bound, partial(_record_when_late, run, item))


class _Finish:
    """A call that has returned. Whether its writes can be kept is known only at the commit."""

    def __init__(
        self, run: Run, item: Cleared, scope: Scope, report: Report, seconds: float
    ) -> None:
        self._to_result = partial(_result, run, item)
        self._scope = scope
        self._report = report
        self._seconds = seconds
        self.result = self._to_result(report)

    def events(self, conversation: Conversation) -> list[ev.Event]:
        changes: list[ev.Event] = []
        if not self.result.is_error:
            try:
                changes = self._scope.changes(conversation)
            except Exception as error:  # A validator of the data may raise anything.
                blamed = user_code.blame(f"Saving what tool '{self.result.name}' wrote", error)
                cause = error if isinstance(error, InputError) else blamed
                text = f"The tool ran, but its write was refused, so it was not saved. {cause}"
                self.result = self._to_result(Report(text, is_error=True))
        usage, turn_id = self._report.usage, self._scope.turn.id
        return [*changes, ev.ToolFinished(self.result, self._seconds, usage, message_id=turn_id)]


def _result(run: Run, item: Cleared, report: Report) -> ToolResult:
    text = item.note + clip(report.text, run.agent.limits.result_chars)
    return ToolResult(item.call.id, item.call.name, well_formed(text), report.is_error)


def _record_when_late(run: Run, item: Cleared, thread: asyncio.Task[Any]) -> None:
    """Wait for the thread of a call that was given up, and record its late result."""

    async def record() -> None:
        result = _result(run, item, await report_of(item.call, thread))
        late = ev.ToolFinishedLate(result, message_id=run.turn.id)
        await run.session.commit(partial(Batch.add, events=[late]))

    if run.session.is_closed or thread.cancelling():
        thread.cancel()
    else:
        run.session.spawn(record()).add_done_callback(lambda _: thread.cancel())
