"""What the sessions of one host share."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from agent_fsm.agents.agent import Agent
from agent_fsm.clock import Clock
from agent_fsm.runtime.admission import Admission
from agent_fsm.runtime.delivery import Sender
from agent_fsm.runtime.loop import HostLoop
from agent_fsm.runtime.subscriptions import Feed
from agent_fsm.runtime.timer import DeadlineTimer
from agent_fsm.stores.base import Ownership, Store


class Dispatcher(Protocol):
    """Something outside the host, such as Temporal, that decides where and when turns run.

    A host that has one starts no turn and fires no deadline by itself. It stores each input and
    calls `dispatch`. The dispatcher then has some host call `run_turn`, until no work is left.
    """

    async def connect(self) -> None:
        """Get ready, or raise why that can't be. It may be called again."""

    async def dispatch(self, conversation_id: str) -> None:
        """The conversation has work. Raise a StoreError if that could not be passed on."""


class Phase(Enum):
    """How far a session or a host has got with closing.

    Theory of operation: closing only moves forward. A close that is interrupted, or that runs out of
    time, jumps to CLOSED and leaves the stored conversation as a crash would.
    """

    OPEN = auto()
    DRAINING = auto()
    """It takes no input, and works off the messages that it had accepted."""
    STOPPING = auto()
    """It starts no turn, and waits for the one that is running."""
    CLOSED = auto()


@dataclass(slots=True, eq=False)
class Resources:
    agent: Agent[Any]
    store: Store
    ownership: Ownership
    clock: Clock
    max_queue: int
    dispatcher: Dispatcher | None
    loop: HostLoop
    admission: Admission
    timer: DeadlineTimer
    open_session: Callable[..., Awaitable[Any]]
    agent_names: set[str]
    """The names under which a conversation is this host's: its agent's, present and former."""
    is_private: bool
    """The store is a lone machine's. Nothing else writes to it, and nobody could recover from it."""
    courier: Callable[[Any, Mapping[str, Sender]], None] | None = None
    """With an `on_reply`, this has a session's debts delivered to it."""
    feed: Feed = field(default_factory=Feed)
    pinned: set[object] = field(default_factory=set)
    """Sessions that must stay in memory, as they hold something that the journal does not."""
