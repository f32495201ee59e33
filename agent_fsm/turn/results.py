"""From whatever a tool does to what the model is told."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from agent_fsm.agents.content import File, Image
from agent_fsm.agents.results import Rendered
from agent_fsm.core import decisions
from agent_fsm.core.errors import DeadlockError, ToolError
from agent_fsm.core.events import ToolFinished
from agent_fsm.core.messages import ToolCall, ToolResult
from agent_fsm.core.view import clip
from agent_fsm.turn import user_code
from agent_fsm.turn.children import Pause
from agent_fsm.turn.family import Spending
from agent_fsm.turn.invocation import TimedOutError


@dataclass(slots=True)
class Report:
    """How a call went."""

    text: str = ""
    is_error: bool = False
    content: Sequence[Image | File] = ()
    spending: Spending | None = None
    """That of an agent that is used as a tool."""
    has_returned: bool = False
    """The tool returned, even if its value can't be sent. Its writes to the workflow's data count."""
    error_type: type[BaseException] = ToolError
    """What it failed with, if it did."""
    idempotent: bool | None = None
    """True if it is an agent, and all that it ran is idempotent."""

    def finished(
        self, result: ToolResult, seconds: float | None, turn_id: str, edited: bool | None = None
    ) -> ToolFinished:
        spent = self.spending
        usage, estimate = (spent.usage, spent.estimate) if spent else (None, None)
        return ToolFinished(
            result, seconds, usage, estimate, self.idempotent, edited, message_id=turn_id
        )


async def report_of(
    call: ToolCall,
    running: Awaitable[Rendered | Report | Pause],
    limit: int | None,
    timeout: float | None = None,
) -> Report | Pause:
    try:
        value = await running
    except TimedOutError:
        result = decisions.unknown_outcome(call, f"the tool did not finish in {timeout} seconds.")
        return Report(result.text, is_error=True, error_type=TimeoutError)
    except (ToolError, DeadlockError) as error:
        return Report(clip(str(error), limit), is_error=True, error_type=type(error))
    except Exception as error:
        blamed = user_code.blame(f"The tool '{call.name}'", error)
        return Report(str(blamed), is_error=True, error_type=type(error))
    if isinstance(value, Report | Pause):
        return value
    return Report(value.text, value.is_error, value.content, has_returned=True)
