"""An agent as another's tool.

Each call has its own linked conversation, and is that conversation's one message. So calling again
after a pause or a crash does not start over: it finds the message, and waits for its outcome.
"""

from dataclasses import replace
from typing import Any

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.context import Context
from agent_fsm.agents.tools import Tool
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError, ToolError
from agent_fsm.runtime.inputs import build_message
from agent_fsm.runtime.invocation import Report
from agent_fsm.runtime.run import Run
from agent_fsm.runtime.worker import Worker


def delegate(agent: Agent[Any], name: str, description: str) -> Tool[..., Any]:
    return Tool(_Delegate(agent), name, description=description, idempotent=True)


class _Delegate:
    """Hand a task to another agent.

    Args:
        task: What to do, with all that is needed to do it. The agent sees nothing else of this conversation.
    """

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent
        self.tools = [item for role in agent._roles.values() for item in role.tools.by_name.values()]
        """What calling it puts within reach, for a workflow's rules."""

    async def __call__(self, task: str, context: Context) -> Report:
        run, call_id = context._run, context._key
        try:
            message = build_message(
                task, {"message_id": call_id, "metadata": context.metadata}, when_busy=None, holder=None
            )
        except AgentError as error:
            raise ToolError(str(error)) from error
        child = await self._open(run, call_id)
        await child.input(lambda now: [] if now.seq else [ev.ConversationLinked(run.worker.id)])
        await child.send(message, (), lambda: None)
        decided = run.turn.calls[call_id].decisions

        def pass_on(now: Any) -> list[ev.Event]:
            waiting = [request.id for request in now.turn.pending_approvals] if now.turn else []
            return decisions.decide(now, [replace(decided[id], message_id=call_id) for id in waiting if id in decided])

        if decided:
            await child.input(pass_on)
        await child.wait(call_id)
        return _report(child, call_id)

    async def recall(self, run: Run, call_id: str, reason: str) -> Report:
        """Cancel the call's message, and say how it ended."""
        child = await self._open(run, call_id)
        if not child.conversation.knows(call_id):
            return Report("Not run: the turn ended first.", is_error=True)
        await child.cancel(call_id, reason)
        return _report(child, call_id)

    async def _open(self, run: Run, call_id: str) -> Worker:
        child = await run.worker.home.open(f"{run.worker.id}/{call_id}")
        agent, limits = self._agent, run.agent.limits
        budgets = [(agent.limits.tokens, 0), (limits.tokens, run.turn.spent.tokens)]
        budgets.append((limits.conversation_tokens, run.conversation.tokens))
        tokens = min((max(0, limit - spent) for limit, spent in budgets if limit is not None), default=None)
        deps = run.role.deps if agent.deps is None else agent.deps
        if tokens != agent.limits.tokens or deps is not agent.deps:
            agent = agent.replace(deps=deps, limits=replace(agent.limits, tokens=tokens))
        child.own_agent = agent
        return child


def _report(child: Worker, call_id: str) -> Report:
    reply = child.reply(call_id)
    if reply.error:
        done = ", ".join(result.name for result in reply.tool_results) or "none"
        return Report(f"The agent did not finish: {reply.error} Tools that it had called: {done}.", True, reply.usage)
    return Report(reply.text, usage=reply.usage, approvals=reply.pending_approvals)
