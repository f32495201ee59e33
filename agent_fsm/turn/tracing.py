"""The three places where a tracer may wrap a turn's work. Until one is installed, they do nothing."""

from collections.abc import Awaitable

from agent_fsm.core.messages import ToolCall, ToolResult
from agent_fsm.models.base import Completion, Model, Request
from agent_fsm.turn.run import Run

type ToolEnd = tuple[ToolResult | None, type[BaseException]]
"""A call's result, unless it has paused, and the type of its error if the result is one."""


class Tracer:
    def turn(self, run: Run, work: Awaitable[None]) -> Awaitable[None]:
        return work

    def model(
        self, run: Run, model: Model, request: Request, work: Awaitable[Completion]
    ) -> Awaitable[Completion]:
        return work

    def tool(self, run: Run, call: ToolCall, work: Awaitable[ToolEnd]) -> Awaitable[ToolEnd]:
        return work


tracer = Tracer()
