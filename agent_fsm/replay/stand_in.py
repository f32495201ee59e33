"""The recorded answers of models, tools, actions and children, given in place of the real ones."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from agent_fsm.agents.agent import Agent, Subagent
from agent_fsm.agents.content import Image, as_content
from agent_fsm.agents.context import Context, Scope
from agent_fsm.agents.limits import Limits
from agent_fsm.agents.reply import Reply
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError, LimitError
from agent_fsm.core.messages import ToolCall, ToolResult
from agent_fsm.core.patches import Patch
from agent_fsm.core.view import TRUNCATED, clip
from agent_fsm.core.workflow.data import Draft
from agent_fsm.ids import new_call_id
from agent_fsm.models.base import Completion, Model, Request, Sink
from agent_fsm.models.changes import Change, prompt_changes
from agent_fsm.models.records import model_calls, stored_settings
from agent_fsm.replay.judge import Judge, Phase
from agent_fsm.replay.marks import calls_of, shown
from agent_fsm.replay.recording import Recording
from agent_fsm.replay.script import Entry
from agent_fsm.replay.stage import Stage
from agent_fsm.turn.budgets import check_budgets, check_costs
from agent_fsm.turn.calls import Cleared
from agent_fsm.turn.children import Ending, Pause, Task
from agent_fsm.turn.family import Caller, Spending
from agent_fsm.turn.metering import metered_call
from agent_fsm.turn.results import Report
from agent_fsm.turn.run import FencedError, Run

_TIMEOUT_SLACK = 0.05
"""A call's recorded time has some work in it that its timeout does not cover."""

type Writes = Callable[[Any, ToolCall, ToolResult], object]
type PlayChild = Callable[[Agent[Any], Recording, Caller], Awaitable[Judge]]


@dataclass(frozen=True, slots=True, eq=False)
class Waiter:
    """Something that the turn waits for. With no entry, the recording has no answer for it."""

    entry: Entry | None
    what: str
    release: asyncio.Event


class _RecordedDraft(Draft):
    def __init__(self, patch: Patch) -> None:
        self._patch = patch

    def changes(self, current: dict[str, Any], message_id: str) -> list[ev.Event]:
        return [ev.DataChanged(self._patch, message_id=message_id)]


class RecordedAnswers:
    def __init__(self, stage: Stage, writes: Writes | None, play_child: PlayChild) -> None:
        self.waiters: list[Waiter] = []
        self.busy = 0
        """How many hooks and replays of children are running. The turn is not stuck while any is."""
        self._stage, self._script, self._judge = stage, stage.script, stage.judge
        self._writes, self._play_child = writes, play_child
        self._calls = {call.seq: call for call in model_calls(stage.recording.events)}
        self._children: set[str] = set()

    @contextmanager
    def working(self) -> Iterator[None]:
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1
            self._judge.wake.set()

    async def _wait(self, entry: Entry | None, what: str) -> None:
        """Wait for the player to say that it is an entry's turn."""
        waiter = Waiter(entry, what, asyncio.Event())
        self.waiters.append(waiter)
        self._judge.wake.set()
        try:
            await waiter.release.wait()
        finally:
            self.waiters.remove(waiter)

    async def _never(self, run: Run | None, what: str) -> NoReturn:
        """Wait for what stopped this in the recording. If nothing does, the player ends the replay."""
        with run.interruptible() if run else nullcontext():
            await self._wait(None, what)
        raise AssertionError("a waiter with no entry is never released")

    def _result(self, strand: str | int | None) -> Entry | None:
        return self._script.result(strand) if self._judge.phase is Phase.FOLLOWING else None

    # Models.

    async def complete(
        self, run: Run, model: Model, request: Request, sink: Sink
    ) -> Completion | None:
        entry = self._result(None)
        event = entry.event if entry else None
        if isinstance(event, ev.ModelResponded | ev.ModelFailed):
            self._compare(event.seq, request)
        if self._judge.is_live:
            return _with_ids(await metered_call(run, model, request, sink), event)
        if not (entry and isinstance(event, ev.ModelResponded | ev.ModelFailed)):
            await self._without_reply(run)
            return None
        self._stage.clock.advance_to(event.time)
        if isinstance(event, ev.ModelFailed):
            run.record(replace(event, request=None))
            raise event.error.to_error()
        message, ending = event.message, self._script.ending(entry)
        if message.interrupted and ending:
            if self._was_stopped(run, entry, ending) or not (message.text or message.tool_calls):
                self._end_as_recorded(run, entry, ending, "after_model")
        elif message.interrupted and not self._script.goes_on_after(entry):
            self._judge.stop()
            raise FencedError
        await check_costs(run)
        return Completion(replace(message, interrupted=False, withheld=None), event.usage)

    def _was_stopped(self, run: Run, entry: Entry, ending: AgentError) -> bool:
        """Whether a cancel or a limit, and no hook, is what cut an entry short."""
        is_limit = isinstance(ending, LimitError)
        return bool(run.stop_error) or is_limit or self._script.is_cancelled_before(entry)

    def _end_as_recorded(self, run: Run, entry: Entry, ending: AgentError, hook: str) -> NoReturn:
        """A reply or a result was cut off, or is withheld. No hook can judge what the recording lacks."""
        event, is_stopped = entry.event, self._was_stopped(run, entry, ending)
        if not (is_stopped or run.hooks(hook)):
            self._judge.differ(entry, f"there is no {hook} hook to stop it", "a hook is gone")
            raise FencedError
        if not is_stopped:
            self._judge.note(
                f"What an {hook} hook withheld is not stored, so it was taken to be stopped again."
            )
        changes = [ev.DataChanged(entry.patch)] if entry.patch else []
        run.record(
            *changes, replace(event, request=None) if type(event) is ev.ModelResponded else event
        )
        raise ending

    async def _without_reply(self, run: Run) -> None:
        expected = next(self._script.expected(), None)
        if expected and expected.follows_retry:
            expected.follows_retry = False
            return
        ending = self._script.ending()
        if isinstance(ending, LimitError):
            while self._stage.feed():  # A summary may have used the last of it.
                pass
            check_budgets(run)
            await check_costs(run)
            if self._stage.caller:  # The limit may be its parent's, which others spent too.
                raise ending
        await self._never(run, "the model is called")

    def _compare(self, seq: int, request: Request) -> None:
        new = replace(request, settings=stored_settings(request.settings))
        transcript, old = self._stage.recording.transcript, self._calls[seq].prompt
        if transcript and transcript.instructions is not None:
            old = replace(new, instructions=transcript.instructions)
        self._judge.prompt_changes |= dict.fromkeys(prompt_changes(old, new) if old else ())
        had, has = self._calls[seq].message_count, len(request.messages)
        if had not in (None, has) and seq < self._script.plain_until:
            words = f"+{'more' if has > (had or 0) else 'fewer'} messages are in view"
            self._judge.prompt_changes[Change("view of the history", words)] = None

    def run_agent(self) -> None:
        if not self._judge.is_live:
            advice = (
                "a hook runs an agent, whose answer no recording has. Replay without that hook."
            )
            self._judge.differ(next(self._script.expected(), None), advice, "a hook needs a model")
            raise FencedError

    # Tools and actions.

    async def run_tool(self, run: Run, item: Cleared, scope: Scope) -> Report | Pause:
        call, function = item.call, item.tool.function
        if isinstance(function, Subagent):
            await self._replay_child(run, function.agent, call.id)
        entry = self._result(call.id) if self._judge.phase is Phase.FOLLOWING else self._same(call)
        event = entry.event if entry else None
        if entry and isinstance(event, ev.ApprovalRequested):
            return await self._pause(entry)
        if not (entry and isinstance(event, ev.ToolFinished) and event.seconds is not None):
            await self._never(run, f"{shown(call.name)} has no recorded result")
        has_company = run.commit_lock and self._judge.phase is Phase.FOLLOWING
        if has_company and entry is not next(self._script.expected(), None):
            await self._wait(entry, "")
        self._stage.clock.advance_to(event.time)
        result = event.result
        if result.withheld and (ending := self._script.ending()):
            self._end_as_recorded(run, entry, ending, "after_tool")
        timeout = item.tool.timeout
        if timeout and event.seconds > timeout + _TIMEOUT_SLACK and not result.is_error:
            return Report(f"The tool did not finish in {timeout} seconds.", is_error=True)
        if entry.patch:
            self._write(scope, entry.patch)
        elif self._writes and not self._script.has_workflow:
            self._writes(Context(scope).data, call, result)
        files = [as_content(await file.read(), file.name) for file in result.files]
        spending = Spending(event.usage, event.estimated_tokens or 0) if event.usage else None
        text, content = result.text.removeprefix(item.note), [*map(Image, result.images), *files]
        limit = run.agent.limits.result_chars
        was_cut_there = limit is not None and TRUNCATED in text[-100:] and len(text) < limit + 100
        if not (result.is_error or event.edited or was_cut_there):
            text = clip(text, limit)
        return Report(text, result.is_error, content, spending, True, idempotent=event.idempotent)

    def _write(self, scope: Scope, patch: Patch) -> None:
        scope.draft = _RecordedDraft(patch)
        model = scope.workflow.data if scope.workflow else None
        if model and model.model_config.get("extra") != "allow":
            for name in {path[0] for _, path, _ in patch if path} - model.model_fields.keys():
                self._judge.note(
                    f"The recording writes to {name!r}, which {model.__name__} no longer has."
                )

    def _same(self, call: ToolCall) -> Entry | None:
        """The result of a recorded call with the same arguments, for a model that has left the script."""
        marks = [entry.mark for entry in self._script.entries if entry.mark]
        ids = [mark.strand for mark in marks if [mark.key] == calls_of([call])]
        results = [each for each in self._script.entries if each.mark and each.mark.key == "ran"]
        results.sort(key=lambda each: each.is_done)
        return next((each for each in results if each.mark and each.mark.strand in ids), None)

    async def run_action(self, run: Run, scope: Scope) -> str | None:
        if not self._script.has_workflow:
            return None
        entry = self._result(None)
        if not (entry and isinstance(event := entry.event, ev.ActionFinished)):
            await self._never(run, "the action has no recorded result")
        self._stage.clock.advance_to(event.time)
        if event.error:
            raise event.error.to_error()
        if entry.patch:
            self._write(scope, entry.patch)
        return event.text

    # Children.

    async def drive(self, run: Run, task: Task) -> Ending | Pause:
        index = run.turn.branches[task.key].start.index
        if key := self._judge.branch_keys.get(index):
            await self._replay_child(run, task.agent, key)
        entry = self._result(index)
        if entry and isinstance(entry.event, ev.ApprovalRequested):
            return await self._pause(entry)
        if not (entry and isinstance(entry.event, ev.BranchFinished)):
            await self._never(None, f"branch {index + 1} has no recorded result")
        await self._wait(entry, "")
        return _ending(entry.event)

    def stop(self, run: Run, task: Task) -> Ending:
        """It may have ended just before it was stopped."""
        branch = run.turn.branches.get(task.key)
        entry = self._result(branch.start.index) if branch else None
        if entry and isinstance(entry.event, ev.BranchFinished):
            return _ending(entry.event)
        return Ending(None, Spending())

    async def _pause(self, entry: Entry) -> Pause:
        await self._wait(entry, "")
        asked = self._script.approvals(entry)
        return Pause([each.approval for each in asked], asked[0].expires)

    async def _replay_child(self, run: Run, agent: Agent[Any], key: str) -> None:
        if key in self._children or self._judge.phase is not Phase.FOLLOWING:
            return
        self._children.add(key)
        with self.working():
            recording = await self._stage.recording.child(key)
            if not recording.events:
                note = (
                    "An agent that it calls was not replayed, as the recording lacks its journal."
                )
                self._judge.note(note)
                return
            unlimited = replace(run.account, limits=Limits(), parent=None)
            caller = run.as_caller(recording.id, "", key)._replace(account=unlimited)
            self._judge.adopt(await self._play_child(agent, recording, caller))


def _with_ids(completion: Completion, recorded: ev.Event | None) -> Completion:
    """A real model's calls take the recorded ids if they are the same calls."""
    calls = completion.message.tool_calls
    ids = [new_call_id() for _ in calls]
    if isinstance(recorded, ev.ModelResponded):
        recorded_calls = recorded.message.tool_calls
        ids = (
            [call.id for call in recorded_calls]
            if calls_of(recorded_calls) == calls_of(calls)
            else ids
        )
    calls = tuple(replace(call, id=id) for call, id in zip(calls, ids, strict=True))
    return replace(completion, message=replace(completion.message, tool_calls=calls))


def _ending(event: ev.BranchFinished) -> Ending:
    error = event.error.to_error() if event.error else None
    reply = Reply(status=event.status, output=event.output, message_id="", error=error)
    spending = Spending(event.usage, event.estimated_tokens or 0)
    return Ending(reply, spending, event.idempotent)
