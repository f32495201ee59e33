"""Whether a stored conversation is this agent's to run."""

from collections.abc import Collection
from enum import Enum, auto

from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import WrongAgentError


class Fit(Enum):
    """How a session's agent stands to the one that the journal names."""

    OURS = auto()
    """It is the same agent, or the journal names none yet."""
    FOREIGN = auto()
    """The journal names another agent."""
    NEEDS_SWAP = auto()
    """It was run with `machine.agent` set, and that has not been set here."""
    NEEDS_PARENT = auto()
    """It is a child, and only its parent knows its agent."""


def fit(conversation: Conversation, names: Collection[str], *, swapped: bool) -> Fit:
    recorded = conversation.agent
    if conversation.parent is not None:
        return Fit.OURS if swapped else Fit.NEEDS_PARENT
    if recorded is None:
        return Fit.OURS
    if recorded.name not in names:
        return Fit.FOREIGN
    return Fit.NEEDS_SWAP if recorded.swapped and not swapped else Fit.OURS


def wrong_agent_error(id: str, conversation: Conversation, kind: Fit) -> WrongAgentError:
    if kind is Fit.NEEDS_SWAP:
        return WrongAgentError(
            f"Conversation {id!r} has unfinished work that was begun with machine.agent set. "
            "Set machine.agent again to go on with it, or cancel it."
        )
    name = conversation.agent.name if conversation.agent else ""
    owner = f"the agent {name!r}" if name else "an agent with no name"
    return WrongAgentError(
        f"Conversation {id!r} belongs to {owner}. Open it with that agent or, if this is that "
        f"agent under a new name, give it former_names=[{name!r}]."
    )
