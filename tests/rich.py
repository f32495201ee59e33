"""One conversation that makes every kind of event, with a model that decides from the history alone."""

import asyncio
import threading
from contextlib import nullcontext

from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AssistantMessage,
    Branch,
    Cancel,
    Citation,
    Context,
    History,
    Hooks,
    ModelError,
    Query,
    RetryPolicy,
    State,
    Summary,
    ToolCall,
    TransientModelError,
    Transition,
    Workflow,
    errors,
    tool,
)
from agent_fsm.testing import ScriptedModel, call
from tests.support import Gate, until


class Notes(BaseModel):
    keys: list[str] = []
    results: list[str] = []


def rich_agent(effects, *, first_time=False, renamed=False):
    """`effects` gets the name and idempotency key of each side effect. Faults are injected only the `first_time`."""
    faults = (
        {"busy": TransientModelError("busy", status=503), "long": errors.ContextOverflowError("long")}
        if first_time
        else {}
    )
    reached, release = asyncio.Event(), threading.Event()
    loop = asyncio.get_running_loop()

    def effect(name):
        async def run(context: Context):
            effects.append((name, context.idempotency_key))
            if context.workflow_state:
                context.data.keys.append(name)
            return f"did {name}"

        return run

    def stuck():
        if first_time:
            loop.call_soon_threadsafe(reached.set)
            release.wait(20)

    def screen(_, request):
        return Cancel("No.") if request.messages[-1].text == "screened" else None

    def decide(request):
        last = request.messages[-1]
        if last.role == "tool":
            text, cited = f"Done with {last.name}. é\u2028", (Citation("https://example.invalid", "A", "Quote", 0, 4),)
            return AssistantMessage(text, reasoning="Hm.", origin="o", echo={"k": None}, citations=cited)
        return faults.pop(last.text, None) or {
            "tools": [call("charge"), call("lookup"), ToolCall("charge", "{", server_id="s", echo={"a": [1]})],
            "approve": [call("charge"), call("refund"), call("refund")],
            "delegate": call("expert", task="approve"),
            "consult": call("consult"),
            "fan": call("fan"),
            "stuck": call("stuck"),
            "refuse": ModelError("no"),
            "move": call("close"),
        }.get(last.text, "Noted.")

    tools = [
        tool(effect("charge"), name="charge"),
        tool(effect("lookup"), name="lookup", idempotent=True),
        tool(effect("refund"), name="refund", needs_approval=True),
    ]
    helper = Agent(ScriptedModel([decide], repeat=True), tools=tools)
    expert = helper.as_tool("expert", "Ask.")

    async def consult():
        return (await helper.run("Hello")).text

    hurried = helper.replace(
        workflow=Workflow(
            [State("Busy", instructions="Work."), State("Late", final=True)],
            [Transition("hurry", "Busy", "Late", after=10**9)],
            data=Notes,
        )
    )
    branches = [Branch(hurried, each=lambda _: ["approve", "refuse"], into="results", optional=True)]
    last = "Idle" if renamed else "Waiting"
    desk = "Front" if renamed else "Desk"
    workflow = Workflow(
        [
            State("Serving", states=[State("Open"), State("Fan", branches=branches)], on_exit=effect("exit")),
            State("Closing", run=effect("run")),
            State(desk, states=[State(last, on_enter=effect("enter"), prompt="goodbye")]),
        ],
        [
            Transition("fan", "Open", "Fan"),
            Transition("join", "Fan", "Open", by="auto"),
            Transition("close", "Open", "Closing"),
            Transition("closed", "Closing", last, by="auto"),
            Transition("reopen", desk, History("Serving"), by="app", after=10**10),
        ],
        data=Notes,
        renamed={"Waiting": "Idle", "Desk": "Front"} if renamed else {},
    )
    writer = ScriptedModel([*([ModelError("no")] if first_time else []), "So far."], repeat=True)
    agent = Agent(
        ScriptedModel([decide], repeat=True),
        tools=[*tools, stuck, expert, consult],
        workflow=workflow,
        open_deps=lambda context: nullcontext(context.labels),
        hooks=Hooks(turn_start=lambda *_: None, before_model=screen),
        retry=RetryPolicy(first_wait=0),
        prices={"scripted": "openai:gpt-4o"},
        memory=Summary(after_tokens=0, keep_turns=3, model=writer),
    )
    return agent, reached, release


async def approve_all(machine):
    await machine.wait_until_idle()
    while machine.pending_approvals:
        await asyncio.gather(machine.approve(machine.pending_approvals[0].id), return_exceptions=True)
        await machine.wait_until_idle()


async def lose_a_child(host_for):
    """In the conversation "lost", a child goes on after a crash, and then its approval lapses."""
    gate = Gate()
    late = Workflow(
        [State("Busy", instructions="Work."), State("Late", run=lambda _: "Late.", final=True)],
        [Transition("hurry", "Busy", "Late", after=0.3)],
    )
    tools = [tool(lambda: 1, name="work"), tool(lambda: 1, name="pay", needs_approval=True)]
    payer = Agent(ScriptedModel([call("pay")]), tools=tools, workflow=late)
    child = Agent(
        ScriptedModel([gate, call("work"), call("payer", task="Pay."), "Done."]),
        tools=[*tools, payer.as_tool("payer", "Pays.")],
    )
    agent = Agent(ScriptedModel([call("child", task="Go."), "Done."]), tools=[child.as_tool("child", "Works.")])
    host = host_for(agent)
    await (await host.open("lost")).submit("Go.")
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with host_for(agent) as host:
        machine = await host.open("lost")
        await host.recover()
        await until(lambda: machine.current_state == "Ready")


async def owe_a_reply(host_for, agent):
    """In the conversation "left", a close interrupts a callback, and the next host's callback raises."""
    gate, host = Gate(), host_for(agent)
    (machine := await host.open("left")).set_response_callback(gate)
    await machine.submit("Hello")
    await gate.reached.wait()
    await host.aclose(grace=0)
    async with host_for(agent) as host:
        (await host.open("left")).set_response_callback(lambda _: 1 / 0)
        await host.recover()
        await host.archive.drop_deliveries("left")


async def play(host_for, effects):
    """Hold the conversation "rich" on hosts that `host_for(agent)` makes."""
    agent, reached, release = rich_agent(effects, first_time=True)
    async with host_for(agent) as host:
        machine = await host.open("rich")
        await machine.import_history([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}])
        await machine.label(owner="ada", title="Draft")
        await machine.submit("tools", metadata={"sender": "ada", "none": None}, tool_concurrency=2)
        await machine.submit("busy", images=["https://example.com/a.png", b"GIF89a"])
        await machine.submit("refuse")
        await machine.submit("screened")
        await (await machine.submit("withdrawn")).cancel()
        await machine.submit("long")
        first, second = (await machine.process_message("approve")).pending_approvals
        await machine.label(title=None)
        await machine.submit("steer", when_busy="steer")
        await machine.approve(first.id, arguments={})
        await machine.deny(second.id, "Once is enough.")
        await machine.submit("delegate")
        await approve_all(machine)
        await machine.submit("consult")
        await machine.submit("fan")
        await approve_all(machine)
        await machine.process_message("consult", message_id="draft")
        await machine.regenerate()
        await machine.add_message("A person took over.", role="assistant")
        await machine.rewind("draft", force=True)
        await machine.submit("stuck")
        await reached.wait()
        await machine.process_message("interrupt", when_busy="interrupt")
        late = machine.subscribe()
        release.set()
        await anext(late)
        await machine.process_message("move")
        await (leaving := await host.open("left")).process_message("approve", hooks=Hooks())
        await leaving.aclose()
        await host.cancel("left")
    await owe_a_reply(host_for, agent)
    async with host_for(rich_agent(effects, renamed=True)[0]) as host:
        machine = await host.open("rich")
        await machine.fire("reopen")
        await host.archive.fork("rich", "fork", at=12)
        (fork,) = await host.store.list(Query(id="fork"))
        await host.archive.migrate(fork, agent="another")
