"""Holding a recorded conversation again.

Theory of operation: the real executor runs each turn, with the new agent. It runs on a `Stage`,
which stands in for the host and the store, and `RecordedAnswers` stand in for all that it would
call outside. The `Judge` compares each thing that it does with the `Script`, and stops at the first
that differs.

Inputs must come at the places where they came, or a cancel would hit another step. An input is fed
as late as can be: just before the next mark is committed, or when the turn can't go on without it.
The exception is one that the next mark answers, such as a steering message that then joins the turn,
or the cancel that ends it.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from agent_fsm.agents.agent import Agent, check_agent
from agent_fsm.agents.overrides import LiveOptions
from agent_fsm.core import decisions
from agent_fsm.core import events as ev
from agent_fsm.core.batch import Batch
from agent_fsm.core.errors import InputError
from agent_fsm.core.lifecycle import IDLE_STATES
from agent_fsm.coverage import Coverage
from agent_fsm.replay.judge import Judge, Phase
from agent_fsm.replay.recording import Recording, Source, load
from agent_fsm.replay.report import Replay
from agent_fsm.replay.stage import Stage, settle
from agent_fsm.replay.stand_in import RecordedAnswers, Writes
from agent_fsm.stores.base import Store
from agent_fsm.turn.executor import execute
from agent_fsm.turn.family import Caller
from agent_fsm.turn.run import Run


async def replay(
    agent: Agent[Any],
    recording: Source,
    *,
    store: Store | None = None,
    live_from: int | None = None,
    writes: Writes | None = None,
) -> Replay:
    """Feed an agent a recorded conversation, and find the first place where it behaves otherwise.

    No model is called, no tool or action is run, and nothing is stored. Guards and hooks do run.

    Args:
        recording: A machine, a journal, an export, or Chat Completions messages.
        store: If given, `recording` is the id of a conversation in it.
        live_from: The number of a recorded event, from which on the agent's own model answers.
        writes: For a recording with no workflow, a function of `(data, call, result)` that writes
            to the workflow's data what that tool would have.
    """
    if live_from is not None and (type(live_from) is not int or live_from < 0):
        raise InputError(f"live_from is the number of an event, not {live_from!r}.")
    loaded, notes = await load(recording, store), []
    steps = loaded.transcript.most_steps if loaded.transcript else 0
    if check_agent(agent).max_steps == Agent.max_steps and steps > (agent.max_steps or steps):
        # Messages don't say what limit they were under, and this agent has not chosen one.
        notes = [
            f"A turn took {steps} steps. Outside a replay, max_steps={agent.max_steps} would end it."
        ]
        agent = agent.replace(max_steps=steps)
    if live_from is not None and live_from > len(loaded.events) + 1:
        raise InputError(
            f"live_from is {live_from}, and the recording has {len(loaded.events)} events."
        )
    player = _Player(agent, loaded, None, live_from, writes)
    judge, stage = await player.play(), player.stage
    coverage = Coverage(agent.workflow) if agent.workflow else None
    if coverage:
        coverage.add(stage.events)
    history = tuple(stage.conversation.transcript.messages)
    changes = tuple(judge.prompt_changes)
    notes += judge.notes
    return Replay(
        judge.divergence, changes, tuple(notes), judge.timeline, history, stage.events, coverage
    )


class _Run(Run):
    answers: RecordedAnswers

    async def commit[T](self, build: Callable[[Batch], T]) -> T:
        """What has happened is committed by itself, as an input may have come just after it."""
        if self._unsaved:
            await super().commit(lambda _: None)
        return await super().commit(build)

    async def call(self, what: str, function: Callable[..., Any], *args: object) -> Any:
        with self.answers.working():
            return await super().call(what, function, *args)


class _Player:
    def __init__(
        self,
        agent: Agent[Any],
        recording: Recording,
        caller: Caller | None,
        live_from: int | None = None,
        writes: Writes | None = None,
    ) -> None:
        self.stage = stage = Stage(agent, recording, live_from, caller)
        stage.stand_in = self._answers = RecordedAnswers(stage, writes, _play_child)
        self._judge, self._script = stage.judge, stage.script

    async def play(self) -> Judge:
        stage, conversation = self.stage, self.stage.conversation
        while self._judge.phase is not Phase.OVER:
            turn = conversation.turn
            if turn and turn.lease:
                await self._run_turn()
            elif conversation.state not in IDLE_STATES:
                await stage.commit(stage.take)
            elif turn and stage.recording.transcript:  # Its calls ran, so somebody approved them.
                await stage.commit(_approve_all)
            elif not stage.feed():
                self._judge.differ(self._script.head, "nothing more happens")
        return self._judge

    async def _run_turn(self) -> None:
        stage, wake, turn = self.stage, self._judge.wake, self.stage.conversation.turn
        assert turn, "it has a lease"
        # A message's own hooks are not stored. It goes on without them, unless they died with their process.
        live = LiveOptions() if not turn.crashes.deaths else None
        stage.run = run = _Run(stage, turn, live, lambda: None)
        run.answers = self._answers
        task = asyncio.create_task(execute(run))
        task.add_done_callback(lambda _: wake.set())
        try:
            while not (task.done() or stage.is_closed):
                wake.clear()
                if not self._is_blocked:
                    await wake.wait()
                    continue
                await settle(stage)
                if self._is_blocked and not stage.is_closed:
                    self._unblock()
        finally:
            task.cancel()
            await asyncio.wait([task])
            stage.run = None
        if not task.cancelled():
            task.result()

    @property
    def _is_blocked(self) -> bool:
        return bool(self._answers.waiters) and not self._answers.busy

    def _unblock(self) -> None:
        """Let the next thing happen that happened in the recording."""
        waiters, script = {each.entry: each for each in self._answers.waiters}, self._script
        is_following = self._judge.phase is Phase.FOLLOWING
        due = script.next_among(waiters) if is_following else []
        expected = next(script.expected(), None) if is_following else None
        if due and due[0].is_input:
            self.stage.feed_entry(due[0])
        elif due:
            for entry in due:
                waiters[entry].release.set()
        elif not (expected and self.stage.clock.advance_to(expected.event.time)):
            what = next(filter(None, (each.what for each in waiters.values())), "the turn waits")
            self._judge.differ(expected, what)


async def _play_child(agent: Agent[Any], recording: Recording, caller: Caller) -> Judge:
    return await _Player(agent, recording, caller).play()


def _approve_all(batch: Batch) -> None:
    turn = batch.conversation.turn
    assert turn, "it is paused"
    approve = partial(ev.ApprovalDecided, approved=True, message_id=turn.id)
    batch.add(
        decisions.decide(batch.conversation, [approve(each.id) for each in turn.pending_approvals])
    )
