"""The second half of a step: settle which of the model's calls may run, then run them."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import ValidationError, to_json, to_jsonable_python

from agent_fsm.agents.roles import Toolset
from agent_fsm.agents.tools import Tool
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import ToolCall, ToolResult, well_formed
from agent_fsm.core.turn import Call
from agent_fsm.core.workflow.data import describe, read_back
from agent_fsm.runtime import flow, tracing, user_code
from agent_fsm.runtime.interrupts import Interrupted
from agent_fsm.runtime.invocation import run_call
from agent_fsm.runtime.run import Run


@dataclass(slots=True)
class _Cleared:
    """A call that may run."""

    call: ToolCall
    tool: Tool[..., Any]
    arguments: dict[str, Any]
    note: str


async def offered_tools(run: Run) -> Toolset:
    """The only tools that can run in this step."""
    if run.tools is None:
        tools = Toolset() if run.turn.overrides.tools is False else run.role.tools
        if tools.sources:
            with run.waiting():
                listed = [item for source in tools.sources for item in await source.list_tools()]
            tools = Toolset.of([*tools.by_name.values(), *listed])
        run.tools = tools
    return run.tools


async def call_tools(run: Run) -> None:
    """Give every call of the step a result, or pause the turn for those that need approval."""
    tools, turn_id = await offered_tools(run), run.turn.id
    cleared: list[_Cleared] = []
    refused: list[ev.Event] = []
    requests: list[ev.ApprovalRequested] = []
    moves: list[ToolCall] = []
    for call in run.turn.calls.values():
        if call.result:
            continue
        if call.call.name not in tools.by_name and flow.is_trigger(run, call.call.name):
            moves.append(call.call)
        elif isinstance(verdict := await _vet(run, tools, call), ToolResult):
            refused.append(ev.ToolFinished(verdict, message_id=turn_id))
        elif isinstance(verdict, ev.Approval):
            requests.append(ev.ApprovalRequested(verdict, call.call.id, message_id=turn_id))
        elif not requests:  # A call after one that waits must wait too, or side effects would change order.
            cleared.append(verdict)
    if refused:
        await run.record(*refused)
    requests = await _run_all(run, cleared) + requests
    if requests:
        await run.decide(lambda conversation: _pause(run, conversation, requests))
    elif moves:
        await flow.move_by_model(run, moves)


async def _vet(run: Run, tools: Toolset, state: Call) -> _Cleared | ev.Approval | ToolResult:
    call, tool = state.call, tools.by_name.get(state.call.name)
    if state.started and not (tool and tool.idempotent):
        return decisions.unknown_outcome(call, "the process stopped while the tool was running.")
    if tool is None:
        return decisions.refusal(
            call, f"There is no tool '{call.name}' here. Tools: {', '.join(tools.by_name) or 'none'}."
        )
    note, decision = "", state.decisions.get(call.id)
    if decision and not decision.approved:
        return decisions.refusal(call, f"Not run: approval was denied. {decision.reason or ''}".strip())
    if decision and decision.arguments is not None:
        call = replace(call, arguments=to_json(decision.arguments).decode())
        note = f"[Approved with these arguments in place of yours: {call.arguments}]\n"
    if call.arguments.lstrip().startswith("["):
        return decisions.refusal(call, "Not run: the arguments are not valid. They must be an object, not a list.")
    try:
        arguments = tool.signature.parse(call.arguments)
        given = read_back(call.arguments.encode()) if tool.needs_approval else {}
    except ValidationError as error:
        return decisions.refusal(call, well_formed(f"Not run: the arguments are not valid. {describe(error)}"))
    except Exception as error:
        return decisions.refusal(call, f"Not run. {user_code.blame('Validating the arguments', error)}")
    if not state.started:
        if denial := await run.hook("before_tool", call, call.id):
            return decisions.refusal(call, well_formed(f"Not run: {denial.reason}"))
        needs = tool.needs_approval
        if needs and not decision and (not callable(needs) or await run.call("needs_approval", needs, arguments)):
            return ev.Approval(call.id, call.name, _shown(given, arguments))
    return _Cleared(call, tool, arguments, note)


def _shown(given: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the tool will get them. Defaults stay out, as they are not what the model asked for."""
    return {name: to_jsonable_python(arguments.get(name, value), fallback=str) for name, value in given.items()}


async def _run_all(run: Run, cleared: list[_Cleared]) -> list[ev.ApprovalRequested]:
    """Run calls in order, some at once if allowed. Return the approvals that agents among them asked for."""
    requests: list[ev.ApprovalRequested] = []
    errors: list[BaseException] = []

    async def lane(calls: Iterator[_Cleared]) -> None:
        finished: list[ev.Event] = []
        try:
            # An error starts no more calls, but those that are running get to finish and be recorded.
            while not (errors or requests) and (item := next(calls, None)):
                await _start(run, item.call, finished)
                running = run_call(run, item.tool, item.call, item.arguments, item.note)
                finished = await tracing.tracer.tool(run, item.call, running)
                if not isinstance(last := finished[-1], ev.ToolFinished):
                    requests.extend(event for event in finished if isinstance(event, ev.ApprovalRequested))
                    return
                if run.listeners("after_tool"):
                    await run.record(*finished)
                    finished = []
                    await run.hook("after_tool", last.result, item.call.id)
            if finished:
                await run.record(*finished)
        except (Exception, Interrupted) as error:
            errors.append(error)

    calls = iter(cleared)
    lanes = min(run.turn.overrides.tool_concurrency or run.agent.tool_concurrency, len(cleared))
    if lanes > 1:
        async with asyncio.TaskGroup() as group:
            for _ in range(lanes):
                group.create_task(lane(calls))
    else:
        await lane(calls)
    if errors:
        raise errors[0]
    return requests


async def _start(run: Run, call: ToolCall, finished: list[ev.Event]) -> None:
    """Record a call as started, in one write with the result that has just landed, which is kept regardless."""
    started = ev.ToolStarted(call.id, call.name, call.arguments, message_id=run.turn.id)
    go = False

    def start(_: Conversation) -> list[ev.Event]:
        nonlocal go
        go = not run.told_to_stop
        return [*finished, started] if go else finished

    await run.decide(start)
    if not go:
        run.check()


def _pause(run: Run, conversation: Conversation, requests: list[ev.ApprovalRequested]) -> list[ev.Event]:
    run.check()
    turn_id = run.turn.id
    events = [*requests, *decisions.moves(conversation.state, "request_approval", message_id=turn_id)]
    if flow.deadline_waits(run):
        reason = decisions.DEADLINE_PASSED
        events += [ev.ApprovalDecided(request.approval.id, False, reason, message_id=turn_id) for request in requests]
        events += decisions.moves(AgentState.AWAITING_APPROVAL, "decide", message_id=turn_id)
    return events


async def recall_delegates(run: Run, reason: str) -> None:
    """The turn is ending early, so end the work of any agent that it has called and not heard back from."""
    for call in [call for call in run.turn.calls.values() if call.started and not call.result]:
        try:
            run.cast()
            tool = run.role.tools.by_name.get(call.call.name)
            if tool is None or (recall := getattr(tool.function, "recall", None)) is None:
                continue
            report = await recall(run, call.call.id, reason)
        except AgentError as error:
            user_code.blame(f"Cancelling the agent behind tool '{call.call.name}'", error)
        else:
            result = ToolResult(call.call.id, call.call.name, report.text, report.is_error)
            await run.record(ev.ToolFinished(result, usage=report.usage, message_id=run.turn.id))
