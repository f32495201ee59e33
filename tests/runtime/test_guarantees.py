"""The guarantees, under any interleaving of inputs, failures, deadlines and crashes on two hosts."""

import asyncio
import os
from collections import Counter, deque
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import groupby

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AgentError,
    AgentHost,
    Branch,
    Context,
    History,
    Hooks,
    Image,
    MemoryStore,
    ModelError,
    Query,
    RetryPolicy,
    State,
    Summary,
    TransientModelError,
    Transition,
    Window,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.agents.reply import reply_to
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.deliveries import DELIVERY_EVENTS
from agent_fsm.core.transcript import history_fault
from agent_fsm.runtime import admission, courier, subscriptions
from agent_fsm.testing import FakeClock, ScriptedModel, ScriptError, call, replay
from tests.support import assert_sound

ANSWER = "a whole answer"
SECRET = "a secret"
PNG = b"\x89PNG\r\n\x1a\n"
SESSION_SECONDS = 100
BEHAVIOURS = {
    "answer": lambda: ANSWER,
    "tools": lambda: [call("work"), call("work", fail=True), call("work")],
    "approval": lambda: [call("work"), call("risky"), call("risky")],
    "contested": lambda: [call("count"), call("work"), call("count")],
    "child": lambda: [call("child", task="help"), call("work")],
    "leak": lambda: [SECRET, call("work")],
    "screenshot": lambda: [call("screenshot"), call("work")],
    "move": lambda: [call("sign_out"), call("work")],
    "aside": lambda: [call("aside"), call("work")],
    "fan": lambda: [call("fan"), call("work")],
    "consult": lambda: [call("consult"), call("work")],
    "cut": lambda: ["half an", TransientModelError("cut")],
    "truncated": lambda: ["half an", errors.TruncatedError("length")],
    "final": lambda: ModelError("no"),
    "overflow": lambda: errors.ContextOverflowError("long"),
    "refused": lambda: ModelError("not that", status=400),
}
MEMORIES = {
    "all": lambda: None,
    "window": lambda: Window(turns=2, tokens=1200),
    "summary": lambda: Summary(after_tokens=50, keep_turns=1, model=ScriptedModel([repeat_back], repeat=True)),
    "function": lambda: keep_all,
}
HOSTS = st.sampled_from([0, 0, 1])


class Data(BaseModel):
    notes: list[str] = []
    count: int = 0
    results: list[str | None] = []


def repeat_back(request):
    """A summary that would pass on any secret that its writer was shown."""
    return SECRET if SECRET in request.messages[0].text else "So far."


async def keep_all(messages):
    await ticks(2)
    return messages


class SlowStore(MemoryStore):
    """Takes a few trips round the loop to write. When told to, it fails before or after storing."""

    failure = None

    async def append(self, id, events):
        await asyncio.sleep(0)
        failure, self.failure = self.failure, None
        if failure != "before":
            await super().append(id, events)
        await asyncio.sleep(0)
        if failure:
            raise errors.StoreError("disk full")


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


class Interleavings(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.plan, self.ran = deque(), Counter()
        self.callers, self.chores, self.readers = [], [], []
        self.hosts, self.machines = [], []
        self.open_now, self.faults_of_deps, self.wrong_deps = set(), deque(), []
        self.settings_before = subscriptions._BUFFERED, admission.OWNER_POLL, courier._RECOVER_SECONDS
        # No callback here hangs, so a recover() that waits for its time limit is a fault.
        subscriptions._BUFFERED, admission.OWNER_POLL, courier._RECOVER_SECONDS = 8, 0, 10**6

    @initialize(
        concurrency=st.sampled_from([1, 3]),
        slow=st.booleans(),
        chart=st.sampled_from([True, True, False]),
        guarded=st.booleans(),
        memory=st.sampled_from(list(MEMORIES)),
        opens=st.booleans(),
        listeners=st.sampled_from([(), (0,), (0, 1), (0, 1)]),
    )
    def open(self, concurrency, slow, chart, guarded, memory, opens, listeners):
        self.listeners, self.heard, self.refusals = listeners, [], 0
        self.is_guarded = guarded
        self.has_chart = chart
        self.agent = self.make_agent(concurrency).replace(memory=MEMORIES[memory]())
        if opens:
            hooks = [*([self.agent.hooks] if guarded else []), Hooks(turn_end=self.check_deps)]
            self.agent = self.agent.replace(open_deps=self.open_deps, hooks=hooks)
        self.store = SlowStore() if slow else MemoryStore()
        self.clock = FakeClock()
        self.hosts, self.machines = [None, None], [None, None]
        for which in (0, 1):
            self.runner.run(self.start_host(which))

    @asynccontextmanager
    async def open_deps(self, context):
        fault = self.faults_of_deps.popleft() if self.faults_of_deps else None
        await ticks(2)
        if fault == "open" and not context.message_id.startswith("deadline"):  # That would wait for the clock.
            raise ConnectionError
        self.open_now.add(deps := object())
        try:
            yield deps
        finally:
            self.open_now.remove(deps)
            await ticks(2)
        if fault == "close":
            raise ConnectionError

    async def check_deps(self, context, _=None):
        await ticks(1)
        if self.agent.open_deps and context.deps not in self.open_now:
            self.wrong_deps.append(context.conversation_id)

    def make_agent(self, concurrency):
        async def effect(context: Context):
            self.ran[context.idempotency_key] += 1
            data = context.data if context.workflow_state else Data()
            await ticks(2)
            await self.check_deps(context)
            return data

        async def work(context: Context, fail: bool = False):
            (await effect(context)).notes.append(context.idempotency_key)
            if fail:
                raise RuntimeError
            return context.idempotency_key

        async def count(context: Context):
            (await effect(context)).count += 1

        async def screenshot(context: Context):
            context.progress("Looking.")
            await effect(context)
            return [SECRET, Image(PNG)]

        async def check(_, subject):
            await ticks(2)
            if SECRET in getattr(subject, "text", subject):
                raise ConnectionError

        async def redact(_, result):
            await ticks(2)
            return replace(result, text=result.text.replace(SECRET, ""))

        async def consult():
            return (await child.run("Advise.")).text

        model = ScriptedModel([lambda _: BEHAVIOURS[self.plan.popleft() if self.plan else "answer"]()], repeat=True)
        guards = Hooks(turn_start=check, before_model=lambda *_: ticks(2), after_model=check, after_tool=redact)
        hooks = guards if self.is_guarded else ()
        tools = [work, count, screenshot, tool(work, name="risky", needs_approval=True)]
        child = Agent(
            model, tools=tools, hooks=hooks, tool_concurrency=concurrency, retry=RetryPolicy(attempts=2, first_wait=0)
        )
        hurried = child.replace(
            workflow=Workflow(
                [State("Busy", instructions="Work."), State("Late", instructions="Stop.")],
                [Transition("hurry", "Busy", "Late", after=SESSION_SECONDS / 4), Transition("rest", "Late", "Busy")],
                data=Data,
            )
        )
        branches = [
            Branch(hurried, each=lambda _: ["a", "b"], into="results", optional=True),
            Branch(child, into="results"),
        ]
        steps = [State("Ask", instructions="Ask."), State("Confirmed", on_enter=effect)]
        inside = [
            State("Flow", states=steps, on_exit=effect),
            State("Aside"),
            State("Fan", branches=branches, concurrency=concurrency),
        ]
        workflow = Workflow(
            [State("In", states=inside, on_exit=effect), State("Out", instructions="Out.", on_enter=effect)],
            [
                Transition("confirm", "Ask", "Confirmed", by="user"),
                Transition("forget", "Confirmed", "Ask", after=SESSION_SECONDS / 2),
                Transition("aside", "Flow", "Aside"),
                Transition("back", "Aside", History("Flow"), by="user"),
                Transition("fan", "Flow", "Fan"),
                Transition("join", "Fan", "Ask", by="auto"),
                Transition("expire", "In", "Out", after=SESSION_SECONDS),
                Transition("sign_out", "In", "Out"),
                Transition("sign_in", ["In", "Out"], History("In", deep=True), by="app"),
            ],
            data=Data,
        )
        tools = [*tools, consult, hurried.as_tool("child", "Helps.")]
        return child.replace(name="desk", tools=tools, workflow=workflow if self.has_chart else None)

    async def start_host(self, which):
        on_reply = self.on_reply if which in self.listeners else None
        self.hosts[which] = AgentHost(
            self.agent, store=self.store, clock=self.clock, max_queue=4, max_turns=1, on_reply=on_reply
        )
        self.machines[which] = await self.hosts[which].open("c")

    async def on_reply(self, id, reply):
        await ticks(3)
        if self.refusals:
            self.refusals -= 1
            raise ConnectionError
        self.heard.append((id, reply.message_id, reply.status))
        await ticks(3)

    @precondition(lambda self: self.listeners and not self.refusals)
    @rule()
    def fail_a_delivery(self):
        self.refusals = 1

    def start(self, coroutine):
        return self.runner.get_loop().create_task(coroutine)

    @rule(
        which=HOSTS,
        plan=st.lists(st.sampled_from(list(BEHAVIOURS)), max_size=3),
        when_busy=st.sampled_from(["queue", "queue", "queue", "steer", "interrupt", "reject"]),
        streamed=st.booleans(),
        count=st.integers(0, 30),
        text=st.sampled_from(["hello", "hello", SECRET]),
    )
    def send(self, which, plan, when_busy, streamed, count, text):
        self.plan += plan
        id, machine = f"m{len(self.callers)}", self.machines[which]

        async def stream():
            async with machine.stream(text, message_id=id, when_busy=when_busy) as events:
                async for _ in events:
                    pass
            return events.reply

        sending = (
            stream() if streamed else machine.process_message(text, files=[PNG], message_id=id, when_busy=when_busy)
        )
        self.callers.append(self.start(sending))
        self.run_loop(count)

    @precondition(lambda self: self.has_chart and len(self.callers) < 4)
    @rule(which=HOSTS, plan=st.sampled_from([[], ["aside"]]), count=st.integers(0, 30))
    def answer_a_question(self, which, plan, count):
        """Few messages would otherwise come after an answer, and so make a user's move."""
        self.send(which, plan, "queue", False, 120, "hello")
        self.send(which, [], "queue", False, count, "hello")

    @rule(which=HOSTS, back=st.integers(1, 3), force=st.booleans(), count=st.sampled_from([0, 200]))
    def rewind(self, which, back, force, count):
        self.run_loop(count)  # An edit is refused unless the conversation is idle.
        self.chores.append(self.start(self.machines[which].rewind(f"m{max(0, len(self.callers) - back)}", force)))

    @rule(which=HOSTS, plan=st.lists(st.sampled_from(list(BEHAVIOURS)), max_size=1), count=st.sampled_from([0, 200]))
    def regenerate(self, which, plan, count):
        self.run_loop(count)
        self.plan += plan
        self.chores.append(self.start(self.machines[which].regenerate()))

    @rule(which=HOSTS, said=st.sampled_from([("hello", "user"), (SECRET, "user"), ("a note", "assistant")]))
    def add_message(self, which, said):
        self.chores.append(self.start(self.machines[which].add_message(*said)))

    @rule(count=st.integers(1, 40))
    def run_loop(self, count):
        self.runner.run(ticks(count))

    @rule(which=HOSTS)
    def cancel(self, which):
        self.chores.append(self.start(self.machines[which].cancel()))

    @rule(which=HOSTS, owner=st.sampled_from(["ada", "bob", None]), fault=st.sampled_from([None, "open", "close"]))
    def label_and_break_deps(self, which, owner, fault):
        self.chores.append(self.start(self.machines[which].label(owner=owner)))
        self.faults_of_deps.append(fault)

    @rule(back=st.integers(1, 3))
    def cancel_a_caller(self, back):
        for caller in self.callers[-back:][:1]:
            caller.cancel()

    @rule(which=HOSTS, approve=st.booleans())
    def decide(self, which, approve):
        machine = self.machines[which]
        for request in machine.pending_approvals[-1:]:
            self.chores.append(self.start((machine.approve if approve else machine.deny)(request.id)))

    @precondition(lambda self: self.has_chart)
    @rule(which=HOSTS)
    def fire(self, which):
        self.chores.append(self.start(self.machines[which].fire("sign_in")))

    @precondition(lambda self: self.has_chart)
    @rule(seconds=st.sampled_from([SESSION_SECONDS * 0.6, SESSION_SECONDS]), timer_is_late=st.booleans())
    def let_time_pass(self, seconds, timer_is_late):
        if timer_is_late:
            self.clock._now += seconds
        else:
            self.chores.append(self.start(self.clock.advance(seconds)))

    @rule(which=HOSTS, recover=st.booleans())
    def crash(self, which, recover):
        self.runner.run(self.hosts[which].aclose(grace=0))
        self.runner.run(self.start_host(which))
        if recover:
            self.chores.append(self.start(self.hosts[which].recover()))

    @rule(when=st.sampled_from(["before", "after"]))
    def fail_a_write(self, when):
        if isinstance(self.store, SlowStore) and len(self.callers) == 3:
            self.store.failure = when

    @rule(which=HOSTS, replay=st.booleans(), eager=st.booleans())
    def subscribe(self, which, replay, eager):
        machine = self.machines[which]
        subscription = machine.subscribe(after=0 if replay else None)

        async def read():
            return [event.seq async for event in subscription if event.seq]

        first = 1 if replay else machine._conversation.seq + 1
        self.readers.append((machine, first, self.start(read()) if eager else read()))

    @invariant()
    def state_is_the_fold_of_what_was_stored(self):
        for machine in self.machines:
            live = machine._conversation
            stored = self.store._journals.get("c", [])
            assert live.seq <= len(stored)
            replayed = Conversation.replay(stored[: live.seq])
            for part in (
                "state",
                "transcript",
                "visit",
                "data",
                "outcomes",
                "ledger",
                "deliveries",
                "agent",
                "timer",
                "labels",
            ):
                assert getattr(replayed, part) == getattr(live, part)
            assert (live.state == "Ready") == (not live.unsettled)
            begun = [each for each in machine.exchanges if each.message_id not in live.queue.waiting]
            shown = [said for each in begun for said in each.messages]
            assert shown == [*machine.history, *(live.turn.early_results if live.turn else ())]

    def teardown(self):
        try:
            if self.hosts:
                self.runner.run(asyncio.wait_for(self.settle_and_check(), 30))
        finally:
            subscriptions._BUFFERED, admission.OWNER_POLL, courier._RECOVER_SECONDS = self.settings_before
            self.runner.close()

    async def come_to_rest(self):
        while True:
            machine = await self.hosts[0].open("c")
            await machine.wait_until_idle()
            if not machine.pending_approvals:
                return
            await asyncio.gather(machine.approve(machine.pending_approvals[0].id), return_exceptions=True)

    async def settle_and_check(self):
        self.faults_of_deps.clear()
        outcomes = await asyncio.gather(*self.callers, return_exceptions=True)
        chores = await asyncio.gather(*self.chores, return_exceptions=True)
        if isinstance(self.store, SlowStore):
            self.store.failure = None
        await self.come_to_rest()
        await self.clock.advance(SESSION_SECONDS)
        await self.come_to_rest()
        self.refusals = 0
        for host in self.hosts:
            await host.aclose()
        async with AgentHost(self.agent, store=self.store, clock=self.clock, on_reply=self.on_reply) as last:
            await last.recover()
        assert not await self.store.list(Query(owing=True))
        check_deliveries(await self.store.read("c"), self.heard, self.listeners)
        for info in await self.store.list():
            assert_sound(await self.store.read(info.id))
        journal = await self.store.read("c")
        conversation = Conversation.replay(journal)
        assert not self.open_now and not self.wrong_deps
        for owner in ("ada", "bob"):
            found = await self.store.list(Query(labels={"owner": owner}))
            assert [info.id for info in found] == ["c"] * (conversation.labels.get("owner") == owner)
        assert max(self.ran.values(), default=1) == 1
        for outcome in outcomes + chores:
            assert not isinstance(outcome, ScriptError)
            assert not isinstance(outcome, Exception) or (
                isinstance(outcome, AgentError) and type(outcome) is not AgentError
            )
        assert all(
            outcome.error is None or outcome.error.kind != "AgentError" for outcome in conversation.outcomes.values()
        )
        for number, outcome in enumerate(outcomes):
            if getattr(outcome, "status", None) == "answered":
                assert outcome.text.endswith(ANSWER) and conversation.outcomes[f"m{number}"].status == "answered"
        for machine, first, reader in self.readers:
            seen, stored = await reader, [*range(first, machine._conversation.seq + 1)]
            assert seen == stored[: len(seen)]
            if machine in self.machines:  # A crash ends it early, and deliveries outlast a close.
                assert all(type(journal[seq - 1]) in DELIVERY_EVENTS for seq in stored[len(seen) :])
        sent = [message for request in self.agent.model.requests for message in request.messages]
        assert not (self.is_guarded and any(SECRET in message.text for message in sent))
        assert all(request.messages for request in self.agent.model.requests)
        assert not any(message.files for message in sent if message.role != "assistant")  # Each became a URL.
        await self.check_requests_and_replay()
        check_edits(journal)
        if conversation.visit:
            check_writes(journal, Data(**conversation.data))
            check_deadlines(journal)
            check_branches(journal)
            check_moves(journal)

    async def check_requests_and_replay(self):
        """Each stored request is one that was sent, and the same agent repeats whatever happened."""
        sent = [summary_of(request) for request in self.agent.model.requests]
        for info in await self.store.list():
            for made in await self.hosts[0].archive.model_calls(info.id):
                assert made.request.instructions.startswith("Summarise") or summary_of(made.request) in sent
        effects, journal = self.ran.total(), await self.store.read("c")
        if journal and not any("open_deps" in str(getattr(event, "error", "")) for event in journal):
            result = await replay(self.agent, "c", store=self.store)
            assert result.divergence is None and not result.prompt_changes, str(result)
            assert [each.text for each in result.history if each.role == "user"] == [
                each.text for each in Conversation.replay(journal).transcript.messages if each.role == "user"
            ]
        assert (effects, len(sent)) == (self.ran.total(), len(self.agent.model.requests))


def summary_of(request):
    said = [(each.role, each.text) for each in request.messages]
    return request.instructions, [each.name for each in request.tools], said


def check_edits(journal):
    """An edit passes no effect unless forced, leaves the workflow alone, and changes no earlier reply."""
    conversation, began, replies, last_effect = Conversation(), {}, {}, 0
    for event in journal:
        before = conversation.workflow_path, conversation.data, conversation.timer, conversation.usage
        history = list(conversation.transcript.messages)
        conversation.apply(event)
        match event:
            case events.TurnStarted() | events.MessageJoined():
                began[event.message_id] = event.seq, history
            case events.ToolStarted(name="child"):
                pass
            case events.ToolStarted() | events.ActionStarted() | events.DataChanged():
                last_effect = event.seq
            case events.StateChanged(chart="workflow"):
                last_effect = event.seq
            case events.TurnEnded():
                replies[event.message_id] = tuple(history[conversation.outcomes[event.message_id].start :])
            case events.Rewound():
                assert before == (conversation.workflow_path, conversation.data, conversation.timer, conversation.usage)
                assert history_fault(conversation.transcript.messages) is None
                if event.message_id in began:
                    seq, history = began[event.message_id]
                    assert conversation.transcript.messages == history
                    assert event.forced or last_effect < seq
    assert replies == {id: conversation.messages_of(outcome) for id, outcome in conversation.outcomes.items()}


def check_deliveries(journal, heard, listeners):
    """From the first commit of a host with a callback, it hears of each outcome. Only the latest may be repeated."""
    conversation = Conversation.replay(journal)
    start = next((e.seq for e in journal if isinstance(e, events.DeliveryRequested)), len(journal))
    assert listeners or not any(type(event) in DELIVERY_EVENTS for event in journal)
    ended = [
        e
        for e in journal[0 if len(listeners) == 2 else start :]
        if isinstance(e, events.TurnEnded)
        and conversation.outcomes[e.message_id].turn in (None, e.message_id)
        and (e.error or reply_to(e.message_id, conversation, lambda _: None, lambda _: False, None).text)
    ]
    expected = [("c", e.message_id, e.status) for e in ended]
    once = [call for call, _ in groupby(heard) if call[2] != "paused"]
    assert once[len(once) - len(expected) :] == expected
    assert len(once) == len(set(once)) and all(id == "c" for id, *_ in heard)


def check_writes(journal, data):
    """The data has the write of each call that reported success, and of no other."""
    succeeded = [e.result for e in journal if isinstance(e, events.ToolFinished) and not e.result.is_error]
    noted = [result for result in succeeded if result.name in ("work", "risky")]
    assert all(result.withheld or result.text == note for result, note in zip(noted, data.notes, strict=True))
    assert data.count == sum(result.name == "count" for result in succeeded)


def check_branches(journal):
    """No move leaves a branch running, and a join has every result."""
    conversation = Conversation()
    for event in journal:
        conversation.apply(event)
        if isinstance(event, events.StateChanged) and event.chart == "workflow":
            assert not conversation.turn.branches
            if event.trigger == "join":
                assert len(conversation.data["results"]) == 3 and conversation.data["results"][2].endswith(ANSWER)
    assert conversation.timer is None


def check_deadlines(journal):
    """No message that came after a deadline reaches the model before its move, and none is lost."""
    conversation, late, since = Conversation(), set(), 0
    for event in journal:
        conversation.apply(event)
        if "In" not in conversation.workflow_path or "In" in (getattr(event, "entered", None) or ()):
            late, since = set(), event.time
        elif isinstance(event, events.MessageAccepted):
            if event.time > since + SESSION_SECONDS - 0.001:
                late.add(event.message_id)
        elif isinstance(event, events.ModelResponded):
            assert not late & {event.message_id, *conversation.turn.joined}
    assert conversation.workflow_state == "Out"


def check_moves(journal):
    """History leads to where its parent was left, and a user's move follows a message sent after an answer."""
    conversation, lasts, sent, answered = Conversation(), {}, {}, None
    for event in journal:
        if isinstance(event, events.MessageAccepted) and event.text:
            sent[event.message_id] = event.seq
        elif isinstance(event, events.ModelResponded) and event.message.is_answer:
            answered = event.seq
        elif isinstance(event, events.StateChanged) and event.chart == "workflow":
            lasts.update(dict.fromkeys(conversation.workflow_path, event.source))
            if event.trigger in ("back", "sign_in"):
                assert event.target == lasts["Flow" if event.trigger == "back" else "In"]
            if event.trigger in ("confirm", "back"):
                turn = conversation.turn
                assert answered and any(sent.get(id, 0) > answered for id in (turn.id, *turn.joined))
            answered = None
        conversation.apply(event)


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(
    derandomize=True,
    max_examples=int(os.environ.get("INTERLEAVINGS", "250")),
    stateful_step_count=30,
    deadline=None,
    phases=[Phase.generate],  # Shrinking takes minutes, and longer if the fault is a hang.
)
