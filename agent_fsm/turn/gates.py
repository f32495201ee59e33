"""The waits that all of a process's calls to one endpoint share.

Theory of operation: a healthy endpoint has no gate. One is made when it refuses a call, and is
forgotten once the trouble is over. A gate lets nothing through before `not_before`, which is how a
`Retry-After` holds for all. After that, its `Flow` says how many calls may be under way:

    Open, Ramping -- two callers are refused, with no answer between --> Probing
    any           -- a rate limit names a wait -----------------------> Ramping
    Probing       -- an answer ---------------------------------------> Ramping
    Ramping       -- there is room for all who wait ------------------> Open

Each caller also keeps its own backoff, so a gate needs none: it only spaces the probes out.

A gate has no task or timer of its own, as its callers may be on any event loop, and any of those
may stop. The first in the queue watches the time, and the others look now and then in case it
can't. A call's room is lent only for a while, so one that hangs or vanishes holds nobody for long.
"""

import asyncio
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus

from agent_fsm.clock import Clock
from agent_fsm.core.errors import TransientModelError
from agent_fsm.loop_thread import after_fork
from agent_fsm.models.base import Model
from agent_fsm.models.endpoint import Endpoint

_PROBE_SECONDS = 10.0
"""How long a probe, or a call that has yet to be sent, keeps its room."""
_REFUSAL_SECONDS = 0.5
"""Refusals come quickly, so on a ramp a call that has had none for this long counts as taken."""
_LOOK_SECONDS = 5.0
_QUIET_SECONDS = 10.0
_STALE_SECONDS = 300.0
"""With nobody waiting, even a wait of a day is put to the test again after this long."""
_MANY_CALLERS = 8
"""When this many are refused in a row, it is the server's fault whatever they sent."""

_lock = threading.RLock()
_gates: dict[Hashable, Gate] = {}


@after_fork
def _forget_all() -> None:
    """The parent's waiters and probes don't run in the child."""
    global _lock
    _lock = threading.RLock()
    _gates.clear()


class Flow(Enum):
    OPEN = auto()
    RAMPING = auto()
    """Each call that the server takes makes room for two more."""
    PROBING = auto()
    """One call at a time."""


class HeldBackError(TransientModelError):
    """A call was not sent, because the server is refusing others."""


class Ticket:
    """One call's place in a gate's queue, and then its room beyond the gate."""

    def __init__(self, gate: Gate, failures: int) -> None:
        self.gate = gate
        self.failures = failures
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        with suppress(RuntimeError):  # Its loop has been closed.
            self._loop.call_soon_threadsafe(self._woken.set)

    async def sleep(self, clock: Clock, until: float) -> None:
        cancel_timer = clock.call_at(until, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            cancel_timer()
            self._woken.clear()


class Gate:
    """Stands before one model, for one account at one URL. Any thread may use it."""

    def __init__(self, model: Model, clock: Clock) -> None:
        self._model = model  # Its id may be in the key, and must not pass to another object.
        self._clock = clock
        self._flow = Flow.OPEN
        self._room = 1
        self._not_before = 0.0
        self._stale_at = time.monotonic() + _STALE_SECONDS
        self._cause: tuple[str, int | None, bool] = ("", None, False)
        """The last refusal's message and status, and whether it was an outage."""
        self._backing_off = 0
        self._queue: dict[Ticket, None] = {}
        self._passed: dict[Ticket, float] = {}
        """The calls that take up room, and until when."""
        self._refused: set[Hashable] = set()
        """The callers that have been refused since the last answer."""
        self._suspects: set[Hashable] = set()
        """Those refused before it. If they are refused again, their requests may be at fault."""

    @property
    def is_open(self) -> bool:
        return self._flow is Flow.OPEN

    async def back_off(self, until: float) -> None:
        """Sleep, and be counted among those who will be back."""
        with _lock:
            self._backing_off += 1
        try:
            await self._clock.sleep_until(until)
        finally:
            with _lock:
                self._backing_off -= 1

    async def enter(self, failures: int, deadline: float) -> Ticket | None:
        """Wait for room, which `leave` gives back. None says that there is none by the deadline."""
        ticket, clock = Ticket(self, failures), self._clock
        with _lock:
            self._queue[ticket] = None
        try:
            while True:
                with _lock:
                    now = self._admit()
                    if ticket not in self._queue:
                        return ticket
                    if max(now, self._not_before) >= deadline:
                        self.leave(ticket)
                        return None
                    is_first = next(iter(self._queue)) is ticket
                    expiries = self._passed.values() if is_first else ()
                    until = min(deadline, now + _LOOK_SECONDS, *expiries)
                    not_before = self._not_before
                if is_first and now < not_before:
                    await clock.sleep_until(not_before)  # A test's clock passes this by itself.
                else:
                    await ticket.sleep(clock, until)
        except BaseException:
            self.leave(ticket)
            raise

    def use(self, ticket: Ticket) -> bool:
        """Note that the call goes now. False says that it must queue again, as the gate has shut."""
        with _lock:
            now = self._clock.now()
            if ticket not in self._passed or now < self._not_before:
                return False
            if self._flow is Flow.RAMPING:
                self._passed[ticket] = now + _REFUSAL_SECONDS
                self._move_on()
            return True

    def leave(self, ticket: Ticket) -> None:
        with _lock:
            self._queue.pop(ticket, None)
            self._passed.pop(ticket, None)
            self._move_on()

    def note_answer(self, caller: Hashable) -> None:
        with _lock:
            self._suspects |= self._refused
            self._suspects.discard(caller)
            self._refused.clear()
            if self._flow is Flow.PROBING:
                self._flow = Flow.RAMPING
            self._widen(self._clock.now())
            self._move_on()

    def note_refusal(self, caller: Hashable, error: TransientModelError, pause: float) -> None:
        """`pause` is the time from a failed probe to the next."""
        with _lock:
            now = self._clock.now()
            self._refused.add(caller)
            self._stale_at = time.monotonic() + _STALE_SECONDS
            asked = error.retry_after or 0
            is_limit = asked and (
                error.status == HTTPStatus.TOO_MANY_REQUESTS or not error.is_outage
            )
            if not is_limit and caller in self._suspects and len(self._refused) < _MANY_CALLERS:
                return
            self._cause = str(error), error.status, error.is_outage
            if not is_limit and self._flow is Flow.PROBING:
                asked = max(asked, pause)
            elif not is_limit and len(self._refused) > 1:
                self._flow, self._room = Flow.PROBING, 1
            elif asked and self._flow is not Flow.RAMPING:
                self._flow, self._room = Flow.RAMPING, 1
            elif asked and now >= self._not_before:  # Once for all the calls that were under way.
                self._room = max(1, self._room // 4)
            self._not_before = max(self._not_before, now + asked)

    def held_back(self) -> HeldBackError:
        """The error of a call that found no room."""
        message, status, is_outage = self._cause
        error = HeldBackError(
            f"Not sent, as other calls are being refused. {message}",
            status=status,
            retry_after=max(0, self._not_before - self._clock.now()) or None,
        )
        error.is_outage = is_outage
        return error

    def _is_over(self) -> bool:
        if self._queue or self._backing_off:
            return False
        now = self._clock.now()
        if any(until > now for until in self._passed.values()):
            return False
        return now > self._not_before + _QUIET_SECONDS or time.monotonic() > self._stale_at

    def _widen(self, now: float) -> None:
        if self._flow is Flow.RAMPING and now >= self._not_before:
            self._room += 1
            if self._room > len(self._passed) + len(self._queue) + self._backing_off:
                self._flow = Flow.OPEN

    def _admit(self) -> float:
        """Let through those for whom there is room, and return the time."""
        now = self._clock.now()
        for ticket in [ticket for ticket, until in self._passed.items() if until <= now]:
            del self._passed[ticket]
            self._widen(now)
        queue = self._queue
        first = next(iter(queue), None)
        while queue and now >= self._not_before:
            if not self.is_open and len(self._passed) >= self._room:
                break
            ticket = next(iter(queue))
            if self._flow is Flow.PROBING:  # The request that is least likely to be at fault.
                ticket = min(queue, key=lambda ticket: ticket.failures)
            del queue[ticket]
            self._passed[ticket] = now + _PROBE_SECONDS
            ticket.wake()
        if queue and first not in queue:
            next(iter(queue)).wake()
        return now

    def _move_on(self) -> None:
        """After a change, admit whom it allows, and have the first in the queue set its timer anew."""
        self._admit()
        if self._queue:
            next(iter(self._queue)).wake()


def find(model: Model, clock: Clock) -> Gate | None:
    """The model's gate, if it has been in trouble lately."""
    if not _gates:
        return None
    key = _key(model, clock)
    with _lock:
        if key in _gates and _gates[key]._is_over():
            del _gates[key]
        return _gates.get(key)


def find_or_make(model: Model, clock: Clock) -> Gate:
    with _lock:
        if gate := find(model, clock):
            return gate
        for key in [key for key, other in _gates.items() if other._is_over()]:
            del _gates[key]
        gate = _gates[_key(model, clock)] = Gate(model, clock)
        return gate


def _key(model: Model, clock: Clock) -> Hashable:
    """Providers count limits by account and model, and one model is often down while others work."""
    endpoint = getattr(model, "endpoint", None)
    if isinstance(endpoint, Endpoint):
        return id(clock), endpoint.url, endpoint.account, model.name
    return id(clock), id(model)
