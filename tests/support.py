"""What many tests need."""

import asyncio

from agent_fsm import Agent, ChatAgentStateMachine, RetryPolicy, events
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.core.transcript import history_fault
from agent_fsm.testing import ScriptedModel

QUICK = RetryPolicy(first_wait=0.001)


def agent_for(*script, repeat=False, **settings):
    return Agent(ScriptedModel(script, repeat=repeat), **{"retry": QUICK, **settings})


def machine_for(*script, repeat=False, **settings):
    return ChatAgentStateMachine(agent_for(*script, repeat=repeat, **settings))


def echo(request):
    return f"re: {request.messages[-1].text}"


def texts(messages):
    return [message.text for message in messages]


def triggers(machine, chart="lifecycle"):
    return [change.trigger for change in machine.state_history if change.chart == chart]


def requests(machine):
    return machine.agent.model.requests


class Gate:
    """Holds up a script or a tool until it is opened."""

    def __init__(self):
        self.reached, self._open = asyncio.Event(), asyncio.Event()

    async def __call__(self, _request=None):
        self.reached.set()
        await self._open.wait()

    def open(self):
        self._open.set()


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


async def journal(machine, kind=events.Event):
    return [event for event in await machine._worker.home.store.read(machine.id) if isinstance(event, kind)]


def assert_sound(journal):
    """The guarantees that can be read off the journal of a conversation that has come to rest."""
    assert [event.seq for event in journal] == list(range(1, len(journal) + 1))
    conversation = Conversation.replay(journal)
    state = "Ready"
    for change in conversation.changes:
        if change.chart == "lifecycle":
            assert change.source == state
            state = LIFECYCLE.fire(state, change.trigger)
            assert change.target == state
    assert state == "Ready"
    accepted = [event.message_id for event in journal if isinstance(event, events.MessageAccepted)]
    ended = [event.message_id for event in journal if isinstance(event, events.TurnEnded)]
    assert sorted(accepted) == sorted(ended) == sorted(set(ended))
    assert history_fault(conversation.transcript.messages) is None
    finished = set()
    for event in journal:
        if isinstance(event, events.ToolStarted):
            assert event.call_id not in finished
        elif isinstance(event, events.ToolFinished):
            assert event.result.call_id not in finished
            finished.add(event.result.call_id)
    return conversation
