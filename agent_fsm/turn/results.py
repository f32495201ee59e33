"""From whatever a tool does to what the model is told."""

import reprlib
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from agent_fsm.core import decisions
from agent_fsm.core.errors import DeadlockError, ToolError
from agent_fsm.core.events import Approval
from agent_fsm.core.messages import ToolCall, Usage
from agent_fsm.turn import user_code
from agent_fsm.turn.invocation import TimedOutError


@dataclass(slots=True)
class Report:
    """How a call went. An agent that is used as a tool may report calls that need approval instead."""

    text: str = ""
    is_error: bool = False
    usage: Usage | None = None
    approvals: tuple[Approval, ...] = ()


async def report_of(
    call: ToolCall, running: Awaitable[Any], timeout: float | None = None
) -> Report:
    try:
        value = await running
        if isinstance(value, Iterator):
            value = list(value)
    except TimedOutError:
        result = decisions.unknown_outcome(call, f"the tool did not finish in {timeout} seconds.")
        return Report(result.text, is_error=True)
    except (ToolError, DeadlockError) as error:
        return Report(str(error), is_error=True)
    except Exception as error:
        return Report(str(user_code.blame(f"The tool '{call.name}'", error)), is_error=True)
    return value if isinstance(value, Report) else Report(_as_text(value))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    # The tool has had its effect, so an awkward value must not make it a failure.
    try:
        return to_json(value, fallback=str).decode()
    except Exception:
        return reprlib.repr(value)
