"""An export, as JSON Lines.

Each conversation is a header, then a line for each event, then a line for each content that no earlier conversation
in the file had. The header counts both.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import BinaryIO, TextIO

from pydantic_core import from_json, to_json

from agent_fsm.core import events as ev
from agent_fsm.core.errors import InputError, StoreError
from agent_fsm.core.labels import check_labels
from agent_fsm.stores import codec, content

_MAX_LINE = 256 * 2**20
_YEAR_3000 = 32_503_680_000


async def write(file: BinaryIO, id: str, events: Sequence[ev.Event], written: set[str]) -> None:
    """Write one conversation. `written` has the hashes of the contents that are in the file so far."""
    new = {each.hash: each for each in content.attachments_in(events) if each.hash not in written}
    written.update(new)
    header = {
        "agent_fsm": codec.FORMAT_VERSION,
        "conversation": id,
        "events": len(events),
        "contents": len(new),
    }
    file.writelines([to_json(header), b"\n"])
    file.writelines(codec.encode(event, content=False) + b"\n" for event in events)
    for hash, attachment in new.items():
        file.writelines(
            [to_json({"content": hash, "data": b64encode(await attachment.read())}), b"\n"]
        )


def read(file: TextIO, name: str) -> dict[str, Sequence[ev.Event]]:
    """Journals by id, with the exported conversation first. Their attachments hold their bytes."""
    lines = _lines(file, name)
    family: dict[str, Sequence[ev.Event]] = {}
    contents: content.Contents = {}
    for source, line in lines:
        version, id, event_count, content_count = _read_header(source, line)
        if version > codec.FORMAT_VERSION:
            raise InputError(
                f"{name} is in format {version}, and this release reads up to {codec.FORMAT_VERSION}. Upgrade it."
            )
        if family and (id in family or id.rpartition("/")[0] not in family):
            raise InputError(
                f"{source} starts a second conversation, {id!r}. Import one file for each."
            )
        events = [event for each in _take(lines, event_count) for event in _read_events(*each)]
        if len(events) != event_count or not events:
            raise InputError(
                f"{name} is cut short: it has {len(events)} of the {event_count} events of {id!r}."
            )
        contents.update(_read_content(*each) for each in _take(lines, content_count))
        _fill(events, contents, name)
        family[id] = codec.upgrade(events, version)
    if not family:
        raise InputError(f"{name} is empty.")
    return family


def _lines(file: TextIO, name: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after what an error calls it."""
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
        if line.strip():
            yield f"Line {number} of {name}", line


def _take(lines: Iterator[tuple[str, str]], count: int) -> Iterator[tuple[str, str]]:
    """Unlike `islice`, this takes any count that a damaged header may give."""
    return (line for _, line in zip(range(count), lines, strict=False))


def _read_header(source: str, line: str) -> tuple[int, str, int, int]:
    try:
        header = from_json(line)
        version, id = int(header["agent_fsm"]), str(header["conversation"])
        return version, id, int(header["events"]), int(header.get("contents", 0))
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{source} is not the header of an exported conversation.") from error


def _read_events(source: str, line: str) -> Sequence[ev.Event]:
    try:
        # It is read again as it would be stored, since a NaN can be read but not stored.
        events = codec.decode(map(codec.encode, codec.decode([line.encode()], source)), source)
    except StoreError as error:
        raise InputError(str(error)) from None
    try:
        for event in events:
            if isinstance(event, ev.LabelsChanged):
                check_labels(event.labels)
    except InputError as error:
        raise InputError(f"{source} has labels that can't be stored. {error}") from None
    if not all(0 <= event.time < _YEAR_3000 for event in events):
        raise InputError(f"{source} has a time that is not in seconds since 1970.")
    return events


def _read_content(source: str, line: str) -> tuple[str, bytes]:
    try:
        fields = from_json(line)
        return str(fields["content"]), b64decode(fields["data"], validate=True)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{source} is not the content of an attachment, in base64, as its header says."
        ) from error


def _fill(events: Sequence[ev.Event], contents: content.Contents, name: str) -> None:
    """Give the attachments their bytes, so that any store can take them."""
    for file in content.attachments_in(events):
        data = contents.get(file.hash, file.data)
        if data is None:
            raise InputError(
                f"{name} lacks the content of the attachment {file.name or file.hash!r}. Export it again."
            )
        try:
            content.check(file, data, name)
        except StoreError as error:
            raise InputError(str(error)) from None
        object.__setattr__(file, "data", data)
