"""From whatever holds a conversation to its journal."""

import io
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from agent_fsm.core import events as ev
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import Message
from agent_fsm.replay import transcripts
from agent_fsm.runtime import export_format
from agent_fsm.runtime.archive import Archive
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.stores.base import Store

type Source = (
    ChatAgentStateMachine[Any]
    | str
    | os.PathLike[str]
    | bytes
    | IO[Any]
    | Mapping[str, Any]
    | Iterable[ev.Event]
    | Iterable[Message | Mapping[str, Any]]
)


async def _nothing(id: str) -> Sequence[ev.Event]:
    return ()


@dataclass(frozen=True, slots=True)
class Recording:
    id: str
    events: Sequence[ev.Event]
    read: Callable[[str], Awaitable[Sequence[ev.Event]]] = _nothing
    """Gives the journal of a child, or no events."""
    transcript: transcripts.Transcript | None = None
    """Set if it is only messages, and so says nothing of states, data, approvals or time."""

    async def child(self, key: str) -> Recording:
        id = f"{self.id}/{key}"
        return replace(self, id=id, events=await self.read(id))


async def load(source: Source, store: Store | None) -> Recording:
    if store is not None:
        if not isinstance(source, str):
            raise InputError("With store=, the recording is a conversation's id.")
        return Recording(source, await Archive(store).events(source), store.read)
    if isinstance(source, ChatAgentStateMachine):
        read = source._session.resources.store.read
        return Recording(source.id, await read(source.id), read)
    if isinstance(source, str | os.PathLike | bytes | io.IOBase):
        return _from_file(source)
    items = source.get("messages") if isinstance(source, Mapping) else source
    if not isinstance(items, Iterable) or isinstance(items, str | Mapping):
        raise InputError(
            "A recording is a machine, an id with store=, a journal, the path of an export, or a "
            f"list of messages. This is a {type(source).__name__}."
        )
    listed: list[Any] = list(items)
    if not listed:
        raise InputError("The recording is empty.")
    if isinstance(listed[0], ev.Event):
        if not all(isinstance(each, ev.Event) for each in listed):
            raise InputError(
                "The recording begins as a journal, but has something other than events."
            )
        return Recording("recording", [event for event in listed if event.seq])
    transcript = transcripts.read(listed)
    return Recording("recording", transcript.events, transcript=transcript)


def _from_file(source: str | os.PathLike[str] | bytes | io.IOBase) -> Recording:
    name = str(source) if isinstance(source, str | os.PathLike) else "The file"
    try:
        if isinstance(source, str | os.PathLike):
            source = Path(source).read_bytes()
        content = source if isinstance(source, bytes) else source.read()
        text = content.decode("utf-8-sig") if isinstance(content, bytes) else str(content)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name[:200]} can't be read as UTF-8 text: {getattr(error, 'strerror', None) or error}. "
            "To replay a stored conversation by its id, pass store=."
        ) from error
    try:
        whole = from_json(text)
    except ValueError:  # An export has a value on each line.
        whole = {}
    if messages := whole.get("messages") if isinstance(whole, dict) else whole:
        transcript = transcripts.read(messages)
        return Recording(name, transcript.events, transcript=transcript)
    family = export_format.read(io.StringIO(text, newline=None), name)

    async def read(id: str) -> Sequence[ev.Event]:
        return family.get(id, ())

    return Recording(*next(iter(family.items())), read)
