"""Whose request this is, what they may do, and which conversations are theirs.

Each user has ids of their own: the stored id is a hash of the user's id, and then the id that the
user chose. So no request can name another user's conversation, and there is no check to forget.
"""

import hashlib
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request

from agent_fsm.core import errors
from agent_fsm.core.errors import AgentError, ConfigurationError, Failure, UnknownConversationError
from agent_fsm.core.workflow import deadlines
from agent_fsm.ids import new_id
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.inputs import check_id
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.stores.base import ConversationInfo, Query, Store

Right = Literal["approve", "fire", "force"]
"""To approve or deny a call; to fire a move or start the workflow; to force a rewind or a redo."""

OWNER = "owner"
"""The label that holds the user's id."""
SCOPE_KEY = "agent_fsm.user"
MAX_USER_CHARS = 256
MAX_PUBLIC_ID_CHARS = 128

# An error's own words may name a server, a file or the workflow's data. The first match is used.
_PUBLIC_WORDS: dict[type[AgentError], str] = {
    errors.UnknownConversationError: "There is no such conversation.",
    errors.TurnCancelledError: "The message was cancelled.",
    errors.BusyError: "The conversation is busy. Try again later.",
    errors.QueueFullError: "Too many messages are waiting. Try again later.",
    errors.WorkflowFinishedError: "The conversation has ended.",
    errors.IllegalTransitionError: "That can't be done at this point in the conversation.",
    errors.RewindError: "That can't be changed now, as it has already had effects.",
    errors.LimitError: "The answer reached a limit before it was finished.",
    errors.ModelError: "The model could not answer.",
    errors.ConflictError: "The conversation has changed, or its id is taken.",
    errors.StoreError: "The service is unavailable. Try again later.",
    errors.MachineClosedError: "The service is unavailable. Try again later.",
    AgentError: "Something went wrong on the server.",
}
# An InputError that quotes another error may be about the stored data or the application's code. These are not.
_ABOUT_THE_REQUEST = re.compile("The (payload|arguments|file|image) ")


@dataclass(frozen=True, slots=True)
class User:
    """One of the application's users, as in `User("ada", may={"approve"})`."""

    id: str
    may: Collection[Right] = ()
    labels: Collection[str] = ("title",)
    """The labels that the user may read and set. Tools may trust the others."""

    def __post_init__(self) -> None:
        try:
            check_id(self.id, "user", MAX_USER_CHARS)
        except errors.InputError as error:
            raise ConfigurationError(str(error)) from None
        if not set(self.may) <= set(get_args(Right)):
            raise ConfigurationError(f"may is a set of some of {get_args(Right)}, not {self.may!r}.")
        if isinstance(self.labels, str) or OWNER in self.labels:
            raise ConfigurationError(f"labels is a set of keys, without {OWNER!r}, not {self.labels!r}.")

    @property
    def prefix(self) -> str:
        return f"user-{hashlib.sha256(self.id.encode()).hexdigest()[:32]}:"

    def conversation_id(self, id: str) -> str:
        """The id in the store of the conversation that this user knows as `id`."""
        check_id(id, "conversation", MAX_PUBLIC_ID_CHARS)
        # A child's id is its parent's, a slash and a key. No user may address a child.
        return self.prefix + id.replace("%", "%25").replace("/", "%2F")


type Identify = Callable[[Request], User | str | Awaitable[User | str | None] | None]


@dataclass(frozen=True, slots=True)
class Access:
    """What one caller may reach. With no user it is the operator, who may reach everything."""

    user: User | None

    @classmethod
    def of(cls, request: Request) -> Access:
        """The access of a request that came through `create_app`."""
        return cls(request.scope[SCOPE_KEY])

    @property
    def is_operator(self) -> bool:
        return self.user is None

    def may(self, right: Right) -> bool:
        return self.user is None or right in self.user.may

    def require(self, right: Right) -> None:
        if not self.may(right):
            raise HTTPException(403, f"This needs the right to {right}, which you don't have.")

    def require_operator(self, what: str) -> None:
        if self.user:
            raise HTTPException(403, f"{what} is for the operator alone.")

    def require_labels(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self.user and key not in self.user.labels:
                self.require_operator(f"The label {key!r}")

    def labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        """Those of a conversation's labels that the caller may read."""
        user = self.user
        return {key: value for key, value in labels.items() if not user or key == OWNER or key in user.labels}

    def message_id(self, given: str | None) -> str:
        """The id for a new message. One that took a deadline's id would keep that deadline from firing."""
        if self.user and given and given.startswith(deadlines.ID_PREFIX):
            raise errors.InputError(f"A message id can't begin with {deadlines.ID_PREFIX!r}.")
        return new_id() if given is None else given

    def stored_id(self, id: str) -> str:
        return self.user.conversation_id(id) if self.user else check_id(id, "conversation")

    def public_id(self, stored: str) -> str | None:
        """The id by which the caller knows a stored conversation, or None if it is out of reach."""
        if self.user is None:
            return stored
        id = stored.removeprefix(self.user.prefix)
        return None if id == stored or "/" in id else unquote(id)

    def reaches(self, host: AgentHost[Any] | None, info: ConversationInfo) -> bool:
        """A user needs its id to be theirs, no other owner to be named, and its agent to be the host's.

        Only its own agent can tell which of a conversation's messages are the workflow's.
        """
        if self.user is None:
            return True
        is_owner = info.labels.get(OWNER, self.user.id) == self.user.id
        is_ours = host is not None and (info.agent is None or info.agent in host.agent.names)
        return is_owner and is_ours and self.public_id(info.id) is not None

    async def find(self, store: Store, host: AgentHost[Any] | None, id: str) -> ConversationInfo:
        """The caller's conversation, from the store's index alone."""
        for info in await store.list(Query(id=self.stored_id(id)), limit=1):
            if self.reaches(host, info):
                return info
        raise _unknown(id)

    async def open(self, host: AgentHost[Any], id: str, *, create: bool = False) -> ChatAgentStateMachine[Any]:
        """The caller's conversation. It must exist unless `create`, which gives a new one its owner."""
        if not create:
            await self.find(host.store, host, id)
        machine = await host.open(self.stored_id(id))
        if self.user is None:
            return machine
        assigned = machine._conversation.agent
        name = assigned.name if assigned else None
        if not self.reaches(host, ConversationInfo(machine.id, agent=name, labels=machine.labels)):
            raise _unknown(id)
        if create and OWNER not in machine.labels:
            await machine.label(**{OWNER: self.user.id})
        return machine

    def failure(self, error: AgentError | Failure) -> Failure:
        """An error in words that the caller may read."""
        failure = error if isinstance(error, Failure) else Failure.of(error)
        if self.user is None:
            return failure
        is_refusal = isinstance(error, errors.InputError) and error.message_id is None
        if is_refusal and (getattr(error, "__cause__", None) is None or _ABOUT_THE_REQUEST.match(failure.message)):
            return Failure(failure.kind, failure.message.replace(self.user.prefix, ""))
        known = failure.to_error()
        kind = next(kind for kind in _PUBLIC_WORDS if isinstance(known, kind))
        return Failure(kind.__name__, _PUBLIC_WORDS[kind])


def _unknown(id: str) -> UnknownConversationError:
    return UnknownConversationError(f"There is no conversation {id!r} in the store.")
