"""What many tests need."""

import asyncio

from agent_fsm import Agent, ChatAgentStateMachine, MemoryStore, RetryPolicy, errors, events
from agent_fsm.core.conversation import Conversation
from agent_fsm.testing import ScriptedModel
from agent_fsm.testing.guarantees import broken_guarantees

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
    return [event for event in await machine._session.resources.store.read(machine.id) if isinstance(event, kind)]


def assert_sound(journal):
    assert list(broken_guarantees(journal)) == []
    return Conversation.replay(journal)


class Watched:
    """An Ownership that counts the times that it was asked for a turn and said no."""

    def __init__(self, store):
        self._ownership, self.refusals = store.ownership(), 0
        self.name, self.aclose = self._ownership.name, self._ownership.aclose

    async def may_take(self, conversation_id, claimant):
        allowed = await self._ownership.may_take(conversation_id, claimant)
        self.refusals += not allowed
        return allowed


class Ranked:
    """An Ownership that takes a turn from a live host of lower rank.

    Give one to every host on the store. The store's own would count this host as dead, and take the turn back.
    """

    def __init__(self, rank):
        self._rank = rank

    async def name(self):
        return str(self._rank)

    async def may_take(self, conversation_id, claimant):
        return claimant is None or int(claimant) <= self._rank

    async def aclose(self):
        pass


class FailingStore(MemoryStore):
    """Refuses the appends that hold a kind of event or, if `lands`, stores them and then reports failure."""

    kind, times, lands = (), 0, False

    async def append(self, id, events):
        failing = self.times and any(isinstance(event, self.kind) for event in events)
        if not failing or self.lands:
            await super().append(id, events)
        if failing:
            self.times -= 1
            raise errors.StoreError("The disk is full.")
