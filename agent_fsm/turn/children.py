"""An agent as another's tool.

Each call has a child conversation, and is that conversation's one message. So calling again after a
pause or a crash does not start over: it finds the message, and waits for its outcome.
"""

from dataclasses import replace
from typing import Any, TypeVar

from agent_fsm.agents.agent import Agent, Subagent
from agent_fsm.agents.reply import Reply
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, ToolError
from agent_fsm.core.messages import ToolResult
from agent_fsm.core.transcript import withheld_result
from agent_fsm.core.view import clip
from agent_fsm.turn import user_code
from agent_fsm.turn.budgets import cost_left, tokens_left
from agent_fsm.turn.ports import Child
from agent_fsm.turn.results import Report
from agent_fsm.turn.run import Run

N = TypeVar("N", int, float)


async def run_child(run: Run, agent: Agent[Any], call_id: str, task: str) -> Report:
    """Start or resume a call's child, and wait until it has answered or paused."""
    if not task or task.isspace():
        raise ToolError("The task is empty.")
    child = await _open(run, agent, call_id)
    await child.append_input(lambda now: [] if now.seq else [ev.ConversationLinked(run.session.id)])
    metadata = run.turn.message.metadata
    await child.send(ev.MessageAccepted(task, metadata=metadata, message_id=call_id))
    call = run.turn.calls[call_id]

    def pass_on_decisions(conversation: Conversation) -> list[ev.Event]:
        pending = conversation.turn.pending_approvals if conversation.turn else []
        decided = [call.decision(request.id) for request in pending]
        copies = [replace(each, message_id=call_id) for each in decided if each]
        return decisions.decide(conversation, copies)

    if call.decisions:
        await child.append_input(pass_on_decisions)
    await child.wait_for_reply(call_id)
    report = _report(child.reply(call_id))
    report.text = clip(report.text, run.agent.limits.result_chars)
    return report


async def cancel_children(run: Run, reason: str) -> None:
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
            report = await stop_child(run, tool.function.agent, call.id, reason)
        except AgentError as error:
            user_code.log_failure(f"Cancelling the agent behind tool '{call.name}'", error)
            continue
        text = clip(report.text, run.agent.limits.result_chars)
        result = ToolResult(call.id, call.name, text, report.is_error)
        if run.hooks("after_tool") and not result.is_error:  # It is too late to call them.
            result = withheld_result(result)
        run.record(ev.ToolFinished(result, usage=report.usage, message_id=run.turn.id))


async def stop_child(run: Run, agent: Agent[Any], call_id: str, reason: str) -> Report:
    """Cancel a call's child, unless it has ended."""
    child = await _open(run, agent, call_id)
    if not child.conversation.knows(call_id):
        return Report("Not run: the turn ended first.", is_error=True)
    await child.cancel(call_id, reason)
    return _report(child.reply(call_id))


async def _open(run: Run, agent: Agent[Any], call_id: str) -> Child:
    """The child gets the caller's deps and prices where it has none, and no more than the caller has left."""
    cost = await cost_left(run)
    limits = replace(
        agent.limits,
        tokens=_least(agent.limits.tokens, tokens_left(run)),
        cost=_least(agent.limits.cost, cost and cost / _sharing(run)),
    )
    deps = run.role.deps if agent.deps is None else agent.deps
    prices = {**run.agent.prices, **agent.prices}
    if limits != agent.limits or deps is not agent.deps or prices != agent.prices:
        agent = agent.replace(deps=deps, limits=limits, prices=prices)
    return await run.session.open_child(call_id, agent)


def _least(own: N | None, callers: N | None) -> N | None:
    return min((limit for limit in (own, callers) if limit is not None), default=None)


def _sharing(run: Run) -> int:
    """How many children share what is left. Side by side, none can see what the others spend."""
    if (run.turn.overrides.tool_concurrency or run.agent.tool_concurrency) == 1:
        return 1
    names = [call.call.name for call in run.turn.calls.values() if call.result is None]
    tools = [run.role.tools.by_name.get(name) for name in names]
    return max(1, sum(isinstance(tool.function, Subagent) for tool in tools if tool))


def _report(reply: Reply[Any]) -> Report:
    if reply.error is None:
        return Report(reply.text, usage=reply.usage, approvals=reply.pending_approvals)
    called = ", ".join(result.name for result in reply.tool_results) or "none"
    text = f"The agent did not finish: {reply.error} Tools that it had called: {called}."
    return Report(text, is_error=True, usage=reply.usage, error_type=type(reply.error))
