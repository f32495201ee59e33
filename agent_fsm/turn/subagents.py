"""An agent as another's tool. Each call has a child conversation."""

from agent_fsm.agents.agent import Subagent
from agent_fsm.core.errors import AgentError, ToolError
from agent_fsm.core.messages import ToolResult
from agent_fsm.core.transcript import withheld_result
from agent_fsm.core.view import clip
from agent_fsm.turn import children, user_code
from agent_fsm.turn.children import Ending, Pause, Task
from agent_fsm.turn.results import Report
from agent_fsm.turn.run import Run


async def call_subagent(run: Run, tool: Subagent, call_id: str, text: str) -> Report | Pause:
    if not text or text.isspace():
        raise ToolError("The task is empty.")
    task = Task(call_id, tool.agent, text, call_id)
    outcome = await children.drive(run, task, run.turn.calls[call_id].decisions)
    return outcome if isinstance(outcome, Pause) else _report(run, outcome)


async def stop_subagent(run: Run, tool: Subagent, call_id: str, reason: str) -> Report:
    return _report(run, await children.stop(run, Task(call_id, tool.agent, "", call_id), reason))


async def stop_subagents(run: Run, reason: str) -> None:
    """The turn is ending early, so cancel each child that has not reported, and record its result."""
    if not any(call.is_running for call in run.turn.calls.values()):
        return
    await run.save()
    for call in [call.call for call in run.turn.calls.values() if call.is_running]:
        try:
            run.use_current_agent()
            tool = run.role.tools.by_name.get(call.name)
            if tool is None or not isinstance(tool.function, Subagent):
                continue
            report = await stop_subagent(run, tool.function, call.id, reason)
        except AgentError as error:
            user_code.log_failure(f"Cancelling the agent behind tool '{call.name}'", error)
            continue
        result = ToolResult(call.id, call.name, report.text, report.is_error)
        if run.hooks("after_tool") and not result.is_error:  # It is too late to call them.
            result = withheld_result(result)
        run.record(report.finished(result, None, run.turn.id))


def _report(run: Run, ending: Ending) -> Report:
    reply, spending, idempotent = ending
    if reply is None:
        text = "The agent did not finish: the turn ended first."
        return Report(text, True, spending=spending, idempotent=idempotent)
    report = Report(reply.text, spending=spending)
    if reply.error:
        called = ", ".join(result.name for result in reply.tool_results) or "none"
        text = f"The agent did not finish: {reply.error} Tools that it had called: {called}."
        report = Report(text, True, spending=spending, error_type=type(reply.error))
    report.text = clip(report.text, run.agent.limits.result_chars)
    report.idempotent = idempotent
    return report
