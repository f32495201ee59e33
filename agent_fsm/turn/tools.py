"""The second half of a step: decide which of the model's calls may run, run them, then move or pause."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pydantic_core import ValidationError, to_json, to_jsonable_python

from agent_fsm.agents.hooks import Deny
from agent_fsm.agents.repairs import repair
from agent_fsm.agents.roles import Toolset
from agent_fsm.core import decisions, lifecycle
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.calls import Call
from agent_fsm.core.errors import IllegalTransitionError, InputError
from agent_fsm.core.messages import ToolCall, ToolResult
from agent_fsm.core.progress import may_start
from agent_fsm.core.workflow import deadlines
from agent_fsm.core.workflow.data import describe, read_back
from agent_fsm.core.workflow.position import Position, parse_payload
from agent_fsm.turn import user_code
from agent_fsm.turn.calls import Cleared, run_calls
from agent_fsm.turn.hooks import before_tool
from agent_fsm.turn.run import Run

NO_TOOL = "There is no tool"
INVALID = "Not run: the arguments are not valid."


async def offered_tools(run: Run) -> Toolset:
    """The only tools that can run in this step."""
    if run.tools is None:
        tools = Toolset() if run.turn.overrides.tools is False else run.role.tools
        if tools.sources:
            with run.interruptible():
                listed = [item for source in tools.sources for item in await source.list_tools()]
            tools = Toolset.of([*tools.by_name.values(), *listed, *tools.sources])
        run.tools = tools
    return run.tools


async def run_tools(run: Run, calls: Sequence[Call]) -> None:
    """Give every call a result, or pause the turn for those that need approval."""
    tools, turn_id = await offered_tools(run), run.turn.id
    cleared: list[Cleared] = []
    requests: list[ev.ApprovalRequested] = []
    triggers: list[ToolCall] = []
    for call in calls:
        if call.call.name not in tools.by_name and _is_trigger(run, call.call.name):
            triggers.append(call.call)
            continue
        verdict = await _vet(run, tools, call)
        if isinstance(verdict, ToolResult):
            run.record(ev.ToolFinished(verdict, message_id=turn_id))
        elif isinstance(verdict, ev.ApprovalRequested):
            requests.append(verdict)
        elif not requests:
            # A call after one that waits must wait too, or side effects would change their order.
            cleared.append(verdict)
    requests = await run_calls(run, cleared) + requests
    if requests:
        await run.commit(partial(pause, run, requests))
    elif triggers:
        verdicts = [await before_tool(run, _repaired_move(run, call)) for call in triggers]
        await run.begin(partial(_move, run, triggers, verdicts))


def _is_trigger(run: Run, name: str) -> bool:
    workflow = run.agent.workflow
    if workflow is None or run.turn.overrides.tools is False:
        return False
    return name in workflow.model_triggers and name not in run.withdrawn_tools


def _repaired_move(run: Run, call: ToolCall) -> ToolCall:
    for offer in run.role.offers.values():
        if offer.name == call.name:
            return replace(call, arguments=repair(call.arguments, offer.json_schema))
    return call


async def _vet(
    run: Run, tools: Toolset, state: Call
) -> Cleared | ev.ApprovalRequested | ToolResult:
    """Clear a call to run, ask for its approval, or give it the result that says why it won't run."""
    call, note = state.call, ""
    tool = tools.by_name.get(call.name)
    if not may_start(state.progress, idempotent=bool(tool and tool.idempotent)):
        return decisions.unknown_outcome(call, "the process stopped while the tool was running.")
    decision = state.decision(call.id) if state.decisions else None
    if decision and not decision.approved:
        reason = decision.reason or ""
        return decisions.refusal(call, f"{decisions.DENIAL} {reason}".strip())
    approved = state.changed_call or call
    if decision and decision.arguments is not None:
        edited = to_json(decision.arguments).decode()
        note = f"[Approved with these arguments in place of yours: {edited}]\n"
        call = call if state.is_running else replace(approved, arguments=edited)

    cleared = _parse(run, tools, call, note)
    if isinstance(cleared, ToolResult) or state.is_running:  # A resumed call has had the rest.
        return cleared
    if decision and decision.arguments is not None:
        approved = cleared.call
    if run.hooks("before_tool"):
        verdict = await before_tool(run, cleared.call)
        if isinstance(verdict, Deny):
            return decisions.refusal(call, f"Not run: {verdict.reason}")
        cleared = cleared if verdict is cleared.call else _parse(run, tools, verdict, note)
        if isinstance(cleared, ToolResult):
            return cleared
    if decision and not _is_same(cleared.call, approved):
        return decisions.refusal(call, "Not run: a hook changed the call after its approval.")
    rule = cleared.tool.needs_approval if decision is None else False
    if await run.call("needs_approval", rule, cleared.arguments) if callable(rule) else rule:
        changed = None if cleared.call == call else cleared.call
        return ev.ApprovalRequested(_approval(cleared), call.id, changed, message_id=run.turn.id)
    return cleared


def _is_same(one: ToolCall, other: ToolCall) -> bool:
    """A hook may write the same arguments with other spacing."""
    return one == other or (
        one.name == other.name
        and read_back(one.arguments.encode()) == read_back(other.arguments.encode())
    )


def _parse(run: Run, tools: Toolset, call: ToolCall, note: str) -> Cleared | ToolResult:
    tool = tools.by_name.get(call.name)
    if tool is None or call.name in run.withdrawn_tools:
        offered = ", ".join(name for name in tools.by_name if name not in run.withdrawn_tools)
        return decisions.refusal(call, f"{NO_TOOL} '{call.name}' here. Tools: {offered or 'none'}.")
    if call.arguments.lstrip().startswith("["):
        return decisions.refusal(call, f"{INVALID} They must be an object, not a list.")
    try:
        if tool.needs_approval or run.hooks("before_tool"):  # They must see what will run.
            call = replace(call, arguments=tool.signature.repair(call.arguments))
        cleared = Cleared(call, tool, tool.signature.parse(call.arguments), note)
        if tool.needs_approval:
            _approval(cleared)  # One that could not be stored is refused now.
    except ValidationError as error:
        return decisions.refusal(call, f"{INVALID} {describe(error)}")
    except Exception as error:
        blamed = user_code.blame("Validating the arguments", error)
        return decisions.refusal(call, f"Not run. {blamed}")
    return cleared


def _approval(cleared: Cleared) -> ev.Approval:
    """The call as the tool will get it, without the defaults that the model did not ask for."""
    call = cleared.call
    shown = {
        name: to_jsonable_python(cleared.arguments.get(name, value), fallback=str)
        for name, value in read_back(call.arguments.encode()).items()
    }
    return ev.Approval(call.id, call.name, shown)


def pause(run: Run, requests: list[ev.ApprovalRequested], batch: Batch) -> None:
    run.raise_if_stopped()
    move = lifecycle.fire(run.conversation.state, "request_approval", message_id=run.turn.id)
    batch.add([*requests, *move])
    deadlines.check(batch, run.agent.workflow)


def _move(
    run: Run,
    calls: Sequence[ToolCall],
    verdicts: Sequence[ToolCall | Deny],
    batch: Batch,
) -> list[ev.Event]:
    """Answer the calls that ask for moves. The first that is legal is made, after all their results."""
    assert run.agent.workflow, "only a workflow has triggers"
    position = Position(run.agent.workflow, batch.conversation)
    results: list[ToolResult] = []
    move: list[ev.Event] = []
    for call, verdict in zip(calls, verdicts, strict=True):
        try:
            if move:
                raise IllegalTransitionError("The conversation has already moved in this step.")
            if isinstance(verdict, Deny):
                raise IllegalTransitionError(verdict.reason)
            transition = position.choose(verdict.name, "model")
            move = position.move(
                transition, batch.now, parse_payload(transition, verdict.arguments)
            )
        except (IllegalTransitionError, InputError) as error:
            results.append(decisions.refusal(call, f"Refused. {error}"))
        else:
            target = next(event.target for event in move if type(event) is ev.StateChanged)
            text = f"The conversation is now in the state '{target}'."
            results.append(ToolResult(call.id, call.name, text))
    return [*(ev.ToolFinished(result, message_id=run.turn.id) for result in results), *move]
