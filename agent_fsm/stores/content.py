"""The bytes of attachments, which a store keeps by hash, once for each conversation and apart from its events."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import StoreError
from agent_fsm.core.events import (
    BranchesStarted,
    Event,
    HistoryImported,
    MessageAccepted,
    ToolFinished,
    ToolFinishedLate,
)

type Contents = dict[str, bytes]
"""Bytes by their hash."""
type Fetch = Callable[[str], Awaitable[bytes | None]]
"""Reads the bytes with a hash from one conversation. None means that it does not have them."""

_ATTACHMENTS: dict[type[Event], Callable[[Any], Sequence[Attachment]]] = {
    MessageAccepted: lambda event: event.files or (),
    ToolFinished: lambda event: event.result.files,
    ToolFinishedLate: lambda event: event.result.files,
    HistoryImported: lambda event: [file for each in event.messages if each.role != "assistant" for file in each.files],
    BranchesStarted: lambda event: [file for task in event.tasks for file in task.files],
}
"""Each kind of event that can have attachments, and how to find them."""
_HASH = re.compile("[0-9a-f]{64}")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(; ?[\w-]+=[\w.-]+)*", re.ASCII)


def attachments_in(events: Iterable[Event]) -> list[Attachment]:
    return [file for event in events if type(event) in _ATTACHMENTS for file in _ATTACHMENTS[type(event)](event)]


def check(file: Attachment, data: bytes | None, source: str) -> None:
    """Raise StoreError unless an attachment is well formed and its bytes, if they are given, are what it says."""
    fault = _fault(file, data)
    if fault:
        raise StoreError(f"{source} holds a damaged attachment, {file.name or file.hash!r}: {fault}.")


def _fault(file: Attachment, data: bytes | None) -> str | None:
    if not _HASH.fullmatch(file.hash):
        return "its hash is not a SHA-256 in hex"
    if not _MEDIA_TYPE.fullmatch(file.media_type):
        return "its media type is not like image/png"
    if file.size < 0 or (data is not None and len(data) != file.size):
        return "its size is wrong"
    if data is not None and sha256(data).hexdigest() != file.hash:
        return "its bytes do not match its hash"
    if data is not None and file.media_type.lower().startswith("text/"):
        try:
            data.decode()
        except UnicodeError:
            return "its text is not UTF-8"
    return None


async def gather(files: Iterable[Attachment], source: str) -> Contents:
    """Read each distinct content once, from wherever it is now."""
    contents: Contents = {}
    for file in files:
        if file.data is None and not file.is_stored:
            raise StoreError(f"The bytes of {file.name or file.hash} did not come with it.")
        if file.hash not in contents:
            contents[file.hash] = await file.read()
        check(file, contents[file.hash], source)
    return contents


async def store(
    files: Sequence[Attachment], write: Callable[[Contents], Awaitable[None]], fetch: Fetch, source: str
) -> None:
    """Make an append that has attachments. They keep their bytes until it has succeeded, as it may be tried again."""
    contents = await gather(files, source)
    await write(contents)
    contents.clear()  # A store's idle writer may still refer to its last job.
    bind(files, fetch, source)


def bind(files: Iterable[Attachment], fetch: Fetch, source: str) -> None:
    """Have attachments read their bytes from a conversation, which errors call `source`."""
    for file in files:
        # The loader gets a description, not the object, so that the two make no reference cycle.
        description = Attachment(file.media_type, file.hash, file.size, file.name)
        file.keep_in(partial(_load, description, fetch, source))


async def _load(file: Attachment, fetch: Fetch, source: str) -> bytes:
    data = await fetch(file.hash)
    if data is None:
        raise StoreError(f"{source} no longer has the bytes of {file.name or file.hash!r}: it is deleted or damaged.")
    check(file, data, source)
    return data
