"""Running a state's branches side by side, each as a child conversation.

Theory of operation: the tasks are recorded once. Then one loop starts children while there is room,
and records each outcome. It stops when the state's result is settled, when every child that is left
waits for a decision, or when a move has been asked for. In that last case the children go on running:
the executor comes back here if the move is refused, and has them stopped before it is made.
"""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

from pydantic_core import ValidationError, to_json

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.reply import Reply
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.errors import (
    AgentError,
    Failure,
    InputError,
    LimitError,
    OutputError,
    ResumeError,
    TurnCancelledError,
)
from agent_fsm.core.fan_out import FanOut
from agent_fsm.core.messages import UserMessage
from agent_fsm.core.workflow.branches import task_texts, write_results
from agent_fsm.core.workflow.data import describe, read, read_back
from agent_fsm.core.workflow.parts import Branch, State
from agent_fsm.ids import new_call_id
from agent_fsm.turn import children, user_code
from agent_fsm.turn.actions import fail_action
from agent_fsm.turn.budgets import check_costs, check_spending
from agent_fsm.turn.children import Ending, Pause, Task
from agent_fsm.turn.family import Spending
from agent_fsm.turn.run import Run
from agent_fsm.turn.tools import pause


async def run_branches(run: Run, state: State) -> None:
    await _refuse_if_changed(run, state)
    try:
        fan_out = await _fan_out(run, state)
    except AgentError as error:
        run.raise_if_stopped()
        await fail_action(run, "run", error)
        return
    pool = _Pool(run, state, fan_out)
    await pool.work()
    if pool.verdict or len(pool.outcomes) == len(fan_out.start.tasks):
        await stop_branches(run, "Another branch settled the state's result.")
        await _join(run, state, fan_out, pool)
    else:
        await run.commit(partial(_pause_if_stuck, run))


def _pause_if_stuck(run: Run, batch: Batch) -> None:
    """Pause, unless a decision or a request has just come."""
    turn = batch.conversation.turn
    if (
        turn
        and turn.branches
        and len(turn.waiting) == len(turn.branches)
        and not _move_is_asked(run)
    ):
        pause(run, [], batch)


async def stop_branches(run: Run, reason: str) -> None:
    """Cancel the branches that have started and not reported, and record how each ended."""
    if not run.turn.branches:
        return
    await run.save()
    starts = [branch.start for branch in run.turn.branches.values()]

    async def stop(start: ev.BranchStarted) -> None:
        ending = Ending(None, Spending())
        try:
            ending = await children.stop(run, _task(run, start), reason)
        except AgentError as error:
            user_code.log_failure("Cancelling a branch", error)
        _record(run, _finished(run, start, ending, was_stopped=True))

    await asyncio.gather(*map(stop, starts))
    await run.save()


class _Pool:
    """The branches of one visit, for as long as this run works on them."""

    def __init__(self, run: Run, state: State, fan_out: FanOut) -> None:
        self.outcomes: dict[int, ev.BranchFinished] = {}
        self.verdict: ev.BranchFinished | None = None
        """The outcome that settles the state's result without the rest."""
        self._paused = {key: run.turn.branches[key].start.index for key in run.turn.waiting}
        self._run, self._state, self._fan_out = run, state, fan_out
        self._driving: dict[asyncio.Task[Ending | Pause], ev.BranchStarted] = {}
        self._done: deque[asyncio.Task[Ending | Pause]] = deque()
        self._wake = asyncio.Event()
        for event in fan_out.outcomes(run.turn.id).values():
            self._note(event)
        started = [branch.start.index for branch in run.turn.branches.values()]
        in_order = dict.fromkeys([*started, *range(len(fan_out.start.tasks))])
        set_aside = {*self.outcomes, *self._paused.values()}
        self._waiting = deque(index for index in in_order if index not in set_aside)

    async def work(self) -> None:
        run = self._run
        run.on_change = self._on_change
        try:
            await self._collect()
            while (self._waiting or self._driving) and not (self.verdict or _move_is_asked(run)):
                await self._start_more()
                await self._sleep()
                await self._collect()
        finally:
            run.on_change = None
            for drive in self._driving:
                drive.cancel()
            await asyncio.gather(*self._driving, return_exceptions=True)

    def _on_change(self) -> None:
        if self._paused or self._run.conversation.queue.steering:
            self._wake.set()

    async def _start_more(self) -> None:
        """The starts share a commit with the outcomes that made room for them."""
        run, fan_out, running = self._run, self._fan_out, self._run.turn.branches
        room = min((self._state.concurrency or math.inf) - len(self._driving), len(self._waiting))
        indexes = [self._waiting.popleft() for _ in range(int(room))]
        new = [index for index in indexes if fan_out.key(index) not in running]
        starts = [ev.BranchStarted(i, fan_out.key(i), message_id=run.turn.id) for i in new]
        await run.begin(lambda _: starts)
        for index in indexes:
            branch = running[fan_out.key(index)]
            task = _task(run, branch.start)
            drive = asyncio.create_task(
                user_code.call(run.session, children.drive, run, task, branch.decisions)
            )
            drive.add_done_callback(self._on_done)
            self._driving[drive] = branch.start

    def _on_done(self, drive: asyncio.Task[Ending | Pause]) -> None:
        self._done.append(drive)
        self._wake.set()

    async def _sleep(self) -> None:
        """Until a child reports, an input comes, or a deadline passes."""
        paused = (self._run.turn.branches[key].expires for key in self._paused)
        times = [self._run.conversation.timer, *paused]
        with self._run.interruptible():
            await children.wait(
                self._run.session.clock, self._wake, min(filter(None, times), default=None)
            )
        self._wake.clear()

    async def _collect(self) -> None:
        run = self._run
        while self._done:
            drive = self._done.popleft()
            start, outcome = self._driving.pop(drive), drive.result()
            if isinstance(outcome, Pause):
                run.record(*outcome.requests(start.key, run.turn.id))
                self._paused[start.key] = start.index
                continue
            event = _finished(run, start, outcome, was_stopped=False)
            _record(run, event)
            self._note(event)
            if event.error and event.error.kind == LimitError.__name__:
                # If the limit is this turn's, it is no failure of one branch.
                check_spending(run)
                await check_costs(run)
        if self._paused:
            await run.begin(_withdraw_expired)
            for key in [
                key for key in self._paused if not run.turn.branches[key].pending_approvals
            ]:
                self._waiting.appendleft(self._paused.pop(key))

    def _note(self, event: ev.BranchFinished) -> None:
        self.outcomes[event.index] = event
        branch = self._state.branches[self._fan_out.start.tasks[event.index].branch]
        settles = not branch.optional if event.error else self._state.wait == "first"
        self.verdict = self.verdict or (event if settles else None)


def _withdraw_expired(batch: Batch) -> list[ev.Event]:
    turn = batch.conversation.turn
    return decisions.withdraw_expired(turn, batch.now) if turn else []


def has_changed(state: State, start: ev.BranchesStarted) -> bool:
    """Whether a deploy has changed the state's branches since they were given their tasks."""
    if len(state.branches) != len(start.branches):
        return True
    pairs = zip(state.branches, start.branches, strict=True)
    return any(label not in map(each.label_as, each.agent.names) for each, label in pairs)


async def _refuse_if_changed(run: Run, state: State) -> None:
    """It is no failure of the state's work, so the conversation stays for the code to be put right."""
    fan_out = run.conversation.visit.fan_out if run.conversation.visit else None
    if fan_out and has_changed(state, fan_out.start) and not run.turn.overrides.redo:
        raise ResumeError(
            f"The branches of state '{state.name}' have changed since they were started. "
            "Restore them or, to run all of them anew, call start(redo=True)."
        )


async def _fan_out(run: Run, state: State) -> FanOut:
    """The visit's tasks, which are recorded now unless an earlier turn or process did that."""
    visit, turn = run.conversation.visit, run.turn
    assert visit, "branches run only in a workflow"
    earlier = visit.fan_out
    if earlier and not (
        has_changed(state, earlier.start) or _has_new_question(run, state, earlier.start)
    ):
        return earlier
    await stop_branches(run, "The state's branches have changed.")
    labels = tuple(branch.label for branch in state.branches)
    tasks = []
    for number in range(len(state.branches)):
        tasks += await _tasks(run, state, number)
    start = ev.BranchesStarted(state.name, new_call_id(), labels, tuple(tasks), message_id=turn.id)
    await run.begin(lambda _: [start])
    assert visit.fan_out, "the event has been folded"
    return visit.fan_out


def _has_new_question(run: Run, state: State, start: ev.BranchesStarted) -> bool:
    """Whether branches that take the user's message were started for another than this turn's."""
    message = run.turn.message
    if message.text is None or start.message_id == run.turn.id:
        return False
    takes_message = [not (branch.each or branch.task) for branch in state.branches]
    return any(
        takes_message[task.branch]
        and UserMessage(task.text, task.images, task.files) != message.said()
        for task in start.tasks
    )


async def _tasks(run: Run, state: State, number: int) -> list[ev.BranchTask]:
    branch, workflow = state.branches[number], run.agent.workflow
    given = branch.each or branch.task
    what = f"The {'each' if branch.each else 'task'} of a branch in state '{state.name}'"
    if given is None:
        for said in reversed(run.conversation.transcript.messages):
            if said.role == "user" and not (said.source or said.withheld):
                return [ev.BranchTask(number, said.text, said.images, tuple(map(copy, said.files)))]
        raise InputError(
            f"{what} is the user's message, and there is none. Give it task= or each=."
        )
    try:
        if callable(given):
            model = workflow.data if workflow else None
            data = read(model, run.conversation.data) if model else None
            given = await run.call(what, given, data)
        return [ev.BranchTask(number, text) for text in task_texts(branch, given)]
    except InputError as error:
        raise InputError(f"{what} can't be used. {error}") from error
    except AgentError:
        raise
    except Exception as error:  # A generator runs only now, and an item may have no JSON form.
        raise user_code.blame(what, error) from error


def _task(run: Run, start: ev.BranchStarted) -> Task:
    """If a deploy has taken the branch's agent away, any will do to cancel it."""
    visit, workflow = run.conversation.visit, run.agent.workflow
    assert visit and visit.fan_out, "a branch has a task"
    recorded = visit.fan_out.start
    task, state = recorded.tasks[start.index], workflow.find(visit.state) if workflow else None
    branches: Sequence[Branch] = state.branches if state else ()
    agent = branches[task.branch].agent if task.branch < len(branches) else run.agent
    return Task(start.key, agent, task.text, f"task-{start.seq}", task.images, task.files)


def _finished(
    run: Run, start: ev.BranchStarted, ending: Ending, *, was_stopped: bool
) -> ev.BranchFinished:
    reply, (usage, _), idempotent = ending
    status, output, error = ev.Status.ANSWERED, None, None
    if reply is None or (was_stopped and isinstance(reply.error, TurnCancelledError)):
        status = ev.Status.CANCELLED
    elif reply.error:
        status, error = ev.Status.FAILED, Failure.of(reply.error)
    else:
        try:
            output = _as_json(_output(_task(run, start).agent, reply))
        except ValidationError as fault:
            unfit = OutputError(
                f"The answer does not fit the agent's output type: {describe(fault)}"
            )
            status, error = ev.Status.FAILED, Failure.of(unfit)
    estimate = ending.spending.estimate
    return ev.BranchFinished(
        start.index,
        start.key,
        status,
        output,
        error,
        usage,
        estimate,
        idempotent,
        message_id=run.turn.id,
    )


def _output(agent: Agent[Any], reply: Reply[Any]) -> object:
    """A state's `run` answers with text, which the reply does not parse."""
    if reply.output is not None:
        return reply.output
    shape = agent.roles.own.output
    return shape.parse_answer(reply.text) if shape else reply.text


def _as_json(value: object) -> Any:
    if isinstance(value, str):
        return value
    return read_back(to_json(value, by_alias=False, round_trip=True, inf_nan_mode="strings"))


def _record(run: Run, event: ev.BranchFinished) -> None:
    def report(_: object) -> list[ev.Event]:
        run.account.clear(run.child_id(event.key))
        return [event]

    run.record_decision(report)


def _move_is_asked(run: Run) -> bool:
    conversation = run.conversation
    deadline = conversation.visit.deadline if conversation.visit else None
    is_due = deadline is not None and deadline.at <= run.session.clock.now()
    return is_due or any(message.move for message in conversation.queue.steering.values())


async def _join(run: Run, state: State, fan_out: FanOut, pool: _Pool) -> None:
    """Write the results, or else fail as a state's `run` does."""
    counted = [pool.verdict] if pool.verdict else list(pool.outcomes.values())
    outputs = {each.index: each.output for each in counted if each.error is None}
    needs_answer = pool.verdict or state.wait == "first"
    if counted and needs_answer and not outputs:
        await fail_action(run, "run", _error(state, counted[-1]))
        return
    assert run.agent.workflow, "branches run only in a workflow"
    model, data = run.agent.workflow.data, run.conversation.data
    try:
        changes = write_results(state, fan_out.start.tasks, outputs, model, data, run.turn.id)
    except InputError as error:
        unfit = OutputError(f"The results of state '{state.name}' can't be written. {error}")
        await fail_action(run, "run", unfit)
    else:
        run.record(*changes, ev.ActionFinished("run", message_id=run.turn.id))


def _error(state: State, event: ev.BranchFinished) -> AgentError:
    assert event.error, "the branch failed"
    message = f"Branch {event.index + 1} of state '{state.name}' failed: {event.error.message}"
    return Failure(event.error.kind, message).to_error()
