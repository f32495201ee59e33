"""Replay a conversation with one fault at each point in turn."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from agent_fsm.agents.agent import Agent
from agent_fsm.core import events as ev
from agent_fsm.core.errors import AgentError, ModelError, StoreError, TransientModelError
from agent_fsm.core.workflow.checks import suggestion
from agent_fsm.models.base import Model, Request
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.stores.memory import MemoryStore
from agent_fsm.testing.clock import FakeClock
from agent_fsm.testing.guarantees import broken_guarantees
from agent_fsm.testing.scripted import Line, ScriptedModel, ScriptError
from agent_fsm.turn.tools import INVALID, NO_TOOL

type Machine = ChatAgentStateMachine[Any]
type Step = str | timedelta | Callable[[Machine], Awaitable[object]]
type Replies = Mapping[str, Sequence[Line]] | Callable[[Request], Line]
Kind = Literal[
    "a crash before", "a crash after", "a cancel at", "a second message at", "a cut answer in", "a provider failure in"
]

_ID = "sweep"
_SECONDS = 30
_SECOND_MESSAGE = "One more thing."
_AT_APPENDS: tuple[Kind, ...] = ("a crash before", "a crash after", "a cancel at", "a second message at")
_AT_MODEL_CALLS: tuple[Kind, ...] = ("a cut answer in", "a provider failure in")


class SweepError(AgentError, AssertionError):
    """A fault broke a guarantee or the invariant. The message is a timeline of that run."""


@dataclass(frozen=True, slots=True)
class _Fault:
    kind: Kind
    point: int
    """Which append, or which model call, from 1."""


async def fault_sweep(
    make_agent: Callable[[Model], Agent[Any]],
    steps: Sequence[Step],
    replies: Replies,
    invariant: Callable[[Machine], object] | None = None,
) -> int:
    """Hold a conversation once for each fault at each point, and return how many runs passed.

    Args:
        make_agent: Builds the agent on the given model. Each run calls it once, so it should make the world
            that the tools act on afresh, and put it in `deps`. The world survives that run's crash.
        steps: Messages to send, times to let pass, and async functions of the machine. Every approval is given.
        replies: For a message or a prompt, the model's replies in order. Or a function of the request.
        invariant: Gets the machine at the end of each run. It fails by raising, or by returning False.
    """
    if isinstance(steps, str) or (not callable(replies) and any(isinstance(v, str) for v in replies.values())):
        raise ScriptError("steps is a list, and so is each value of replies: write [...] even for one.")

    async def run(fault: _Fault | None) -> _Trial:
        trial = _Trial(fault, replies)
        if problem := await trial.run(make_agent(trial.model), steps, invariant):
            raise SweepError("\n".join([f"With {trial.blame}: {problem}", "", *trial.timeline]))
        return trial

    clean = await run(None)
    faults = [_Fault(kind, point) for point in range(1, clean.appends + 1) for kind in _AT_APPENDS]
    faults += [_Fault(kind, point) for point in range(1, len(clean.model.requests) + 1) for kind in _AT_MODEL_CALLS]
    for fault in faults:
        await run(fault)
    return 1 + len(faults)


class _Trial(MemoryStore):
    """One run. It is its own store, as that is where every event passes."""

    def __init__(self, fault: _Fault | None, replies: Replies) -> None:
        super().__init__()
        self._fault, self._replies = fault, replies
        self._asked: set[str] = set()
        self._corrections: set[str] = set()
        self.model = ScriptedModel([self._reply], repeat=True)
        self.appends, self.blame = 0, "no fault"
        self.timeline: list[str] = []
        self._crashed = asyncio.Event()
        self._intrusions: list[asyncio.Future[Any]] = []
        self._machine: Machine

    def _strikes(self, kind: Kind, point: int, where: str) -> bool:
        if self._fault != _Fault(kind, point):
            return False
        self._fault, self.blame = None, f"{kind} {where}"
        self.timeline.append(f">>>> {self.blame}")
        return True

    def add(self, id: str, events: Sequence[ev.Event]) -> None:
        self.appends += 1
        point, where = self.appends, f"event {events[0].seq} ({type(events[0]).__name__})"
        if self._crashed.is_set() or self._strikes("a crash before", point, where):
            self._crashed.set()
            raise StoreError("The process has crashed.")
        super().add(id, events)
        self._corrections.update(e.text for e in events if isinstance(e, ev.ModelPrompted) and e.correction)
        self.timeline += [f"{event.seq:4} {'' if id == _ID else '(linked) '}{_describe(event)}" for event in events]
        if self._strikes("a crash after", point, where):
            self._crashed.set()
            raise StoreError("The process has crashed.")
        if self._strikes("a cancel at", point, where):
            self._intrusions.append(asyncio.ensure_future(self._machine.cancel()))
        if self._strikes("a second message at", point, where):
            self._intrusions.append(asyncio.ensure_future(self._machine.submit(_SECOND_MESSAGE)))

    def _reply(self, request: Request) -> Line:
        number = len(self.model.requests)
        if self._strikes("a cut answer in", number, f"model call {number}"):
            return ["Half an", TransientModelError("The connection was lost.")]
        if self._strikes("a provider failure in", number, f"model call {number}"):
            return ModelError("The provider refused the request.")
        if callable(self._replies):
            return self._replies(request)
        # The place in the script comes from the history, so a call that is repeated gets the same reply.
        asked = max(i for i, m in enumerate(request.messages) if m.role == "user" and m.text not in self._corrections)
        self._asked.add(question := request.messages[asked].text)
        lines = self._replies.get(question, ())
        given = sum(message.role == "assistant" for message in request.messages[asked:])
        return lines[given] if given < len(lines) else "OK."

    async def run(self, agent: Agent[Any], steps: Sequence[Step], invariant: Callable[[Machine], object] | None) -> str:
        """Say what went wrong, if anything did."""
        clock, todo = FakeClock(), dict(enumerate(steps))
        while True:
            host = AgentHost(agent, store=self, clock=clock)
            self._machine = await host.open(_ID)
            first, heard = len(await self.read(_ID)), self._machine.subscribe()
            playing = asyncio.ensure_future(self._play(host, clock, todo))
            crashing = asyncio.ensure_future(self._crashed.wait())
            over, _ = await asyncio.wait([playing, crashing], timeout=_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            owed = len(await self.read(_ID, first))  # A thread's late result can land once the subscription has ended.
            await host.aclose(grace=0)
            playing.cancel(), crashing.cancel()
            outcome, *_ = await asyncio.gather(playing, crashing, *self._intrusions, return_exceptions=True)
            if not over:
                return f"The conversation did not come to rest in {_SECONDS} seconds."
            if not self._crashed.is_set():
                break
            self._crashed.clear()
        if isinstance(outcome, BaseException):
            return f"A step raised {outcome!r}."
        seen = [event async for event in heard if event.seq]
        if seen != list(await self.read(_ID, first, max(owed, len(seen)))):
            return "A subscriber missed an event."
        for info in await self.list(limit=10**6):
            for problem in broken_guarantees(await self.read(info.id)):
                return problem
        if self.blame == "no fault" and (slip := next(self._slips(agent), None)):
            return slip
        return await _judge(invariant, self._machine) if invariant else ""

    def _slips(self, agent: Agent[Any]) -> Iterator[str]:
        """Mistakes in the script that would let every run pass without trying what it was meant to."""
        if callable(self._replies):
            return
        for unused in self._replies.keys() - self._asked - {_SECOND_MESSAGE}:
            yield f"The model was never asked {unused!r}, which has replies.{suggestion(unused, self._asked)}"
        known = {getattr(code, "__name__", None) for code in agent.roles.code()}
        for result in (message for message in self._machine.history if message.role == "tool" and message.is_error):
            unknown = result.text.startswith(NO_TOOL) and result.name not in known
            if unknown or result.text.startswith(INVALID):
                yield f"The script's call to {result.name!r} is wrong. {result.text}"

    async def _play(self, host: AgentHost[Any], clock: FakeClock, todo: dict[int, Step]) -> None:
        await host.recover()
        await self._settle()
        for number, step in list(todo.items()):
            try:
                if isinstance(step, timedelta):
                    del todo[number]
                    await clock.advance(step)
                elif isinstance(step, str):  # A sender that got no reply sends again, under the same id.
                    await self._machine.process_message(step, message_id=f"step-{number + 1}")
                else:
                    await step(self._machine)
            except AgentError as error:
                # A fault may rightly fail a step. Without one, the script itself is wrong.
                if self.blame == "no fault" or isinstance(error, ScriptError):
                    raise
            if self._crashed.is_set():
                return
            todo.pop(number, None)
            await self._settle()

    async def _settle(self) -> None:
        machine = self._machine
        while True:
            await machine.wait_until_idle()
            if running := [task for task in self._intrusions if not task.done()]:
                await asyncio.wait(running)
            elif machine.pending_approvals:
                with suppress(AgentError):
                    await machine.approve(machine.pending_approvals[0].id)
                await asyncio.sleep(0)
            else:
                return


async def _judge(invariant: Callable[[Machine], object], machine: Machine) -> str:
    try:
        verdict = invariant(machine)
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
    except Exception as error:
        return f"The invariant failed: {error!r}"
    return "The invariant returned False." if verdict is False else ""


def _describe(event: ev.Event) -> str:
    return f"{type(event).__name__:18} {' '.join(map(str, _details(event)))}"[:160].rstrip()


def _details(event: ev.Event) -> Iterator[object]:
    match event:
        case ev.StateChanged():
            yield event
        case ev.ModelResponded(message=message):
            yield from (f"calls {call.name}" for call in message.tool_calls)
            yield repr(message.text) if message.text else ""
        case ev.ToolFinished(result=result):
            yield f"{result.name} -> {result.text!r}"
        case ev.ApprovalRequested():
            yield event.approval.name
        case ev.ApprovalDecided():
            yield "approved" if event.approved else f"denied: {event.reason}"
        case ev.MessageAccepted(move=ev.MoveRequest(trigger=trigger)) | ev.DeadlineSet(trigger=trigger):
            yield trigger
        case _:
            for name in ("status", "state", "action", "name", "arguments", "text", "patch", "reason", "error"):
                if value := getattr(event, name, None):
                    yield repr(value) if name in ("text", "reason") else value
