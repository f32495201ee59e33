"""The six guarantees, under any interleaving of sends, cancels, failures and subscribers."""

import asyncio
from collections import Counter, deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from agent_fsm import (
    Agent,
    AgentError,
    AgentHost,
    Context,
    MemoryStore,
    ModelError,
    RetryPolicy,
    TransientModelError,
    errors,
    events,
    tool,
)
from agent_fsm.core.conversation import Conversation
from agent_fsm.runtime import subscriptions
from agent_fsm.testing import ScriptedModel, ScriptError, call
from tests.support import assert_sound

BEHAVIOURS = {
    "answer": lambda: "a whole answer",
    "tools": lambda: [call("work"), call("work", fail=True), call("work")],
    "approval": lambda: [call("work"), call("risky"), call("risky")],
    "cut": lambda: ["half an", TransientModelError("cut")],
    "truncated": lambda: ["half an", errors.TruncatedError("length")],
    "final": lambda: ModelError("no"),
}


class SlowStore(MemoryStore):
    """Takes a few trips round the loop to write, and fails when it is told to."""

    failures = 0

    async def append(self, id, events):
        await asyncio.sleep(0)
        if self.failures:
            self.failures -= 1
            raise errors.StoreError("disk full")
        await super().append(id, events)
        await asyncio.sleep(0)


class Interleavings(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.plan, self.ran = deque(), Counter()
        self.callers, self.chores, self.readers = [], [], []
        self.buffered, subscriptions._BUFFERED = subscriptions._BUFFERED, 8
        self.host = None

    @initialize(concurrency=st.sampled_from([1, 3]), slow=st.booleans())
    def open(self, concurrency, slow):
        async def work(context: Context, fail: bool = False):
            self.ran[context.idempotency_key] += 1
            for _ in range(3):
                await asyncio.sleep(0)
            if fail:
                raise RuntimeError

        model = ScriptedModel([lambda _: BEHAVIOURS[self.plan.popleft() if self.plan else "answer"]()], repeat=True)
        tools = [work, tool(work, name="risky", needs_approval=True)]
        agent = Agent(model, tools=tools, tool_concurrency=concurrency, retry=RetryPolicy(attempts=2, first_wait=0))
        self.store = SlowStore() if slow else MemoryStore()
        self.host = AgentHost(agent, store=self.store, max_queue=4)
        self.machine = self.runner.run(self.host.open("c"))

    def start(self, coroutine):
        return self.runner.get_loop().create_task(coroutine)

    @rule(
        plan=st.lists(st.sampled_from(list(BEHAVIOURS)), max_size=3),
        when_busy=st.sampled_from(["queue", "queue", "queue", "steer", "interrupt", "reject"]),
        streamed=st.booleans(),
        ticks=st.integers(0, 12),
    )
    def send(self, plan, when_busy, streamed, ticks):
        self.plan += plan
        id = f"m{len(self.callers)}"

        async def stream():
            async with self.machine.stream(id, message_id=id, when_busy=when_busy) as events:
                async for _ in events:
                    pass
            return events.reply

        sending = stream() if streamed else self.machine.process_message(id, message_id=id, when_busy=when_busy)
        self.callers.append(self.start(sending))
        self.run_loop(ticks)

    @rule(ticks=st.integers(1, 25))
    def run_loop(self, ticks):
        async def tick():
            for _ in range(ticks):
                await asyncio.sleep(0)

        self.runner.run(tick())

    @rule()
    def cancel(self):
        self.chores.append(self.start(self.machine.cancel()))

    @rule(back=st.integers(1, 3))
    def cancel_a_caller(self, back):
        for caller in self.callers[-back:][:1]:
            caller.cancel()

    @rule(approve=st.booleans())
    def decide(self, approve):
        for request in self.machine.pending_approvals[-1:]:
            self.chores.append(self.start((self.machine.approve if approve else self.machine.deny)(request.id)))

    @rule()
    def fail_a_write(self):
        if isinstance(self.store, SlowStore) and len(self.callers) == 3:
            self.store.failures = 1

    @rule(replay=st.booleans(), eager=st.booleans())
    def subscribe(self, replay, eager):
        subscription = self.machine.subscribe(after=0 if replay else None)

        async def read():
            return [event.seq async for event in subscription]

        first = 1 if replay else self.machine._session.conversation.seq + 1
        self.readers.append((first, self.start(read()) if eager else read()))

    @invariant()
    def state_is_the_fold_of_what_was_stored(self):
        if self.host:
            live = self.machine._session.conversation
            stored = self.store._journals.get("c", [])
            assert live.seq <= len(stored)
            replayed = Conversation.replay(stored[: live.seq])
            assert (replayed.state, replayed.transcript.messages) == (live.state, live.transcript.messages)
            assert (live.state == "Ready") == (not live.unsettled)

    def teardown(self):
        try:
            if self.host:
                self.runner.run(asyncio.wait_for(self.settle_and_check(), 20))
        finally:
            subscriptions._BUFFERED = self.buffered
            self.runner.close()

    async def settle_and_check(self):
        outcomes = await asyncio.gather(*self.callers, return_exceptions=True)
        chores = await asyncio.gather(*self.chores, return_exceptions=True)
        if isinstance(self.store, SlowStore):
            self.store.failures = 0
        await self.machine.wait_until_idle()
        while self.machine.pending_approvals:
            await asyncio.gather(self.machine.approve(self.machine.pending_approvals[0].id), return_exceptions=True)
            await self.machine.wait_until_idle()
        await self.host.aclose()
        journal = await self.store.read("c")
        conversation = assert_sound(journal)
        assert max(self.ran.values(), default=1) == 1
        for outcome in outcomes + chores:
            assert not isinstance(outcome, ScriptError)
            assert not isinstance(outcome, Exception) or (
                isinstance(outcome, AgentError) and type(outcome) is not AgentError
            )
        for number, outcome in enumerate(outcomes):
            if getattr(outcome, "status", None) == "answered":
                assert outcome.text == "a whole answer" and conversation.outcomes[f"m{number}"].status == "answered"
        plain = [e.message_id for e in journal if isinstance(e, events.MessageAccepted) and e.when_busy is None]
        started = [e.message_id for e in journal if isinstance(e, events.TurnStarted) and e.message_id in plain]
        assert started == [id for id in plain if id in started]
        for first, reader in self.readers:
            assert await reader == [*range(first, len(journal) + 1), 0]


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(derandomize=True, max_examples=250, stateful_step_count=30, deadline=None)
