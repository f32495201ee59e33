"""Events in words, for a live chat and for a stored timeline alike."""

from collections.abc import Sequence
from datetime import datetime

from pydantic_core import to_json

from agent_fsm.cli.terminal import Part, one_line
from agent_fsm.core import events as ev
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.bills import in_dollars
from agent_fsm.core.messages import Citation, Message, ToolResult, Usage
from agent_fsm.core.transcript import opens_withheld
from agent_fsm.core.units import count, duration
from agent_fsm.models.changes import Change

_COLOURS = {"Ready": "green", "Error": "red", "AwaitingApproval": "yellow"}


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def tokens(usage: Usage) -> str:
    if usage.total_tokens is None:
        return f"tokens not reported · {in_dollars(usage.cost)}" if usage.cost else "tokens not reported"
    cost = "" if usage.cost is None else f" · {in_dollars(usage.cost)}"
    return f"{count(usage.input_tokens or 0, 'token')} in, {usage.output_tokens or 0:,} out{cost}"


def as_json(value: object, limit: int | None = None) -> str:
    return one_line(to_json(value).decode(), limit)


def size(number: int) -> str:
    if number < 1000:
        return count(number, "byte")
    return f"{number / 1e3:.1f} kB" if number < 1e6 else f"{number / 1e6:.1f} MB"


def attachments(files: Sequence[Attachment] | None, urls: Sequence[str] | None = None) -> list[Part]:
    """A further line for each."""
    lines = [f"{file.name or 'unnamed'} · {file.media_type} · {size(file.size)}" for file in files or ()]
    lines += [f"image at {url}" for url in urls or ()]
    return [(f"\n+ {one_line(line, 400)}", "dim") for line in lines]


def sources(citations: Sequence[Citation]) -> list[Part]:
    """A further line for each."""
    lines = dict.fromkeys(" · ".join(filter(None, [each.title, each.url])) or each.quote for each in citations)
    return [(f"\n[{number}] {one_line(line, 400)}", "dim") for number, line in enumerate(lines, 1)]


def diff(change: Change) -> list[Part]:
    """A further line for each of a change's."""
    colours = {"+": "green", "-": "red"}
    return [(f"\n{line}", colours.get(line[:1], "dim")) for line in change.diff.split("\n")]


def _result(result: ToolResult, limit: int | None, facts: str = "") -> list[Part]:
    mark = ("[withheld] " if result.withheld else "", "yellow")
    return [mark, one_line(result.text, limit), (facts, "dim"), *attachments(result.files, result.images)]


def withheld(turn: Sequence[Message]) -> list[Part]:
    return [("· the message is withheld: no model will see it", "yellow")] if opens_withheld(turn) else []


def moves(*changes: ev.StateChanged) -> list[Part]:
    """Consecutive moves on one chart, as one line."""
    workflow = changes[0].chart == "workflow"
    parts: list[Part] = [("◆ workflow ", "magenta") if workflow else ("○ ", "dim")]
    parts.append((one_line(changes[0].source), "magenta" if workflow else "dim"))
    for change in changes:
        colour = "bold magenta" if workflow else _COLOURS.get(change.target, "cyan")
        parts += [(f" ─{one_line(change.trigger)}→ ", "dim"), (one_line(change.target), colour)]
        crossed = [("leaves", change.left), ("enters", change.entered)]
        parts += [(f" · {verb} {one_line(', '.join(names))}", "dim") for verb, names in crossed if names]
    if workflow and changes[-1].error:
        parts.append((f" ({one_line(str(changes[-1].error))})", "red"))
    return parts


def _start_of_history(event: ev.ContextTrimmed | ev.HistorySummarised) -> str:
    return f"the first {count(event.first, 'message') if event.first else count(event.exchanges, 'exchange')}"


def _left_out(event: ev.ContextTrimmed) -> str:
    parts = [_start_of_history(event)] if event.first or event.exchanges else []
    parts += ["old tool results"] if event.results else []
    parts += [f"some or all of {count(len(event.omitted), 'message')}"] if event.omitted else []
    parts += ["the summary"] if event.summary else []
    return " and ".join(parts) or "any change"


def _branch_finished(event: ev.BranchFinished, limit: int | None) -> list[Part]:
    name, used = f"branch {event.index + 1}", (f" · {tokens(event.usage)}", "dim")
    if event.status is ev.Status.ANSWERED:
        output = event.output
        said = one_line(output, limit) if isinstance(output, str) else as_json(output, limit)
        return [(f"✓ {name} ", "blue"), said, used]
    if event.error:
        return [(f"✗ {name} failed: ", "red"), one_line(event.error.message, limit)]
    return [(f"· {name} was cancelled", "dim")]


def describe(event: ev.Event, limit: int | None = None) -> list[Part]:
    """A line on what the machine did, with long values cut at `limit`. What was said is left to the caller."""
    match event:
        case ev.StateChanged():
            return moves(event)
        case ev.ToolStarted():
            return [(f"▸ {one_line(event.name)}", "bold blue"), f" {one_line(event.arguments, limit)}"]
        case ev.ToolFinished(result=result):
            took = "" if event.seconds is None else f" · {duration(event.seconds)}"
            took += f" · {tokens(event.usage)}" if event.usage else ""
            mark, colour = ("✗", "red") if result.is_error else ("✓", "blue")
            return [(f"{mark} {one_line(result.name)} ", colour), *_result(result, limit, took)]
        case ev.ToolFinishedLate(result=result):
            return [(f"! {one_line(result.name)} finished late: ", "yellow"), *_result(result, limit)]
        case ev.ProgressDelta():
            return [(f"… {one_line(event.text, limit)}", "dim")]
        case ev.ModelFailed():
            then = "" if event.retry_in is None else f", retrying in {duration(event.retry_in)}"
            if event.give_up_at:
                then = f", waiting for {one_line(event.model)} until {moment(event.give_up_at)} at the latest"
            then = f", going on with {one_line(event.fallback)}" if event.fallback else then
            return [(f"↻ attempt {event.attempt} failed{then}: ", "yellow"), one_line(event.error.message)]
        case ev.ModelPrompted():
            label = "↻ the answer was sent back" if event.correction else "◆ prompt"
            return [(f"{label}: ", "yellow" if event.correction else "magenta"), one_line(event.text, limit)]
        case ev.ApprovalRequested(approval=call):
            return [(f"? {one_line(call.name)} needs approval: ", "bold yellow"), as_json(call.arguments, limit)]
        case ev.ApprovalDecided(approved=True):
            edit = "" if event.arguments is None else f" with {as_json(event.arguments, limit)}"
            return [("✓ approved", "green"), edit]
        case ev.ApprovalDecided():
            return [("✗ denied", "red"), f": {one_line(event.reason, limit)}" if event.reason else ""]
        case ev.WorkflowStarted():
            return [("◆ workflow starts in ", "magenta"), (one_line(event.state), "bold magenta")]
        case ev.StateRenamed():
            return [("◆ the state is now named ", "magenta"), (one_line(event.state), "bold magenta")]
        case ev.DeadlineSet():
            return [(f"◆ {one_line(event.trigger)} is due in {duration(event.at - event.time)}", "magenta")]
        case ev.ActionStarted():
            return [(f"▸ {event.action} of {one_line(event.state)}", "magenta")]
        case ev.ActionFinished(error=error) if error:
            return [(f"✗ {event.action} failed: ", "red"), one_line(error.message)]
        case ev.BranchesStarted():
            return [(f"▸ {count(len(event.tasks), 'branch task')} in {one_line(event.state)}", "magenta")]
        case ev.BranchFinished():
            return _branch_finished(event, limit)
        case ev.ApprovalsWithdrawn():
            return [("· a child's deadline passed, so the calls are no longer waiting", "yellow")]
        case ev.Rewound():
            how = " by force" if event.forced else ""
            return [(f"↶ rewound{how} to before message {one_line(event.message_id)}", "yellow")]
        case ev.DeliveryFailed():
            return [("↻ the reply is still owed: ", "yellow"), one_line(event.error.message)]
        case ev.DeliveryEnded(error=error) if error:
            return [("✗ the reply's delivery was given up: ", "red"), one_line(error.message)]
        case ev.DeliveriesDropped():
            return [("· what was owed to callbacks was dropped", "yellow")]
        case ev.UsageAdded():
            return [(f"· also used {tokens(event.usage)}", "dim")]
        case ev.ContextTrimmed():
            return [(f"· trying again without {_left_out(event)}", "dim")]
        case ev.HistorySummarised():
            return [(f"· summarised {_start_of_history(event)}", "dim")]
        case ev.SummaryFailed():
            return [("! no summary could be made: ", "yellow"), one_line(event.error.message)]
    return []
