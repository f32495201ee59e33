"""What every Store must do with the bytes of attachments. It is part of the conformance tests."""

import asyncio
import copy
import json
import random
import sqlite3
import sys
from contextlib import aclosing, closing

import pytest

from agent_fsm import MemoryStore, PostgresStore, SQLiteStore, errors, events
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.messages import AssistantMessage, ToolResult, UserMessage
from agent_fsm.stores import codec
from agent_fsm.stores.content import attachments_in
from tests.services import execute
from tests.stores.test_conformance import notes, numbered
from tests.stores.test_formats import old  # noqa: F401

PICTURE = random.Random(0).randbytes(100_000)
TEXT = "A secret café".encode()
EXPECTED = [PICTURE, b"", TEXT, PICTURE, PICTURE, TEXT]


def picture():
    return Attachment.of(PICTURE, "image/png", "shot.png")


def text():
    return Attachment.of(TEXT, "text/plain")


def sent(after, *files):
    return numbered(after, events.MessageAccepted("look", message_id=f"m{after}", files=files))


def journal():
    """Every kind of event that has attachments. Their bytes are EXPECTED."""
    history = (
        UserMessage("", files=(picture(),)),
        AssistantMessage("ok"),
        ToolResult("a", "t", "", files=(Attachment.of(b"", "text/csv"),)),
    )
    return numbered(
        0,
        events.HistoryImported(history),
        events.MessageAccepted("look", message_id="m", files=(text(), picture())),
        events.ToolFinished(ToolResult("b", "t", "", files=(picture(),))),
        events.ToolFinishedLate(ToolResult("c", "t", "", files=(text(),))),
    )


async def bytes_of(batch):
    return [await file.read() for file in attachments_in(batch)]


class OwnStore(MemoryStore):
    """Someone's store that knows nothing of attachments."""

    def __init__(self):
        super().__init__()
        self.rows = {}

    async def append(self, id, events):
        self.rows.setdefault(id, []).extend(row.events for row in codec.encode_rows(events))

    async def read(self, id, after=0, limit=None):
        return codec.decode(self.rows.get(id, []), id)[after:][:limit]


async def test_bytes_leave_memory_and_are_read_when_asked_for_from_any_loop(store):
    written = journal()
    await store.append("c", written)
    read = await store.read("c")
    assert read == list(written)
    for batch in (written, read, copy.deepcopy(read)):
        assert {file.data for file in attachments_in(batch)} == {None}
        assert await bytes_of(batch) == EXPECTED == await asyncio.to_thread(asyncio.run, bytes_of(batch))


async def test_each_content_is_kept_once_and_outside_the_events(store, request):
    await store.append("c", journal())
    await store.append("c", sent(4, Attachment.of(bytes(bytearray(PICTURE)), "image/png")))
    sql = "SELECT count(*), (SELECT sum(length(events)) FROM agent_fsm.appends) < 3000 FROM agent_fsm.contents"
    if isinstance(store, MemoryStore):
        assert len({id(data) for data in await bytes_of(await store.read("c"))}) == 3
    elif isinstance(store, PostgresStore):
        assert execute(request.getfixturevalue("postgres_url"), sql) == [(3, True)]
    else:
        with closing(sqlite3.connect(store.path)) as db:
            assert db.execute(sql.replace("agent_fsm.", "")).fetchall() == [(3, True)]


async def test_a_failed_append_keeps_the_bytes_for_the_next_try(store):
    file = picture()
    with pytest.raises(errors.ConflictError):
        await store.append("c", sent(1, file))
    assert file.data == PICTURE
    await store.append("c", sent(0, file))
    assert await bytes_of(await store.read("c")) == [PICTURE]


async def test_appends_with_and_without_content_go_side_by_side(store):
    batches = [sent(0, Attachment.of(b"%d" % n, "text/plain")) if n % 3 else notes(0, 1) for n in range(12)]
    await asyncio.gather(*(store.append(str(n), batch) for n, batch in enumerate(batches)))
    for n in range(12):
        assert await bytes_of(await store.read(str(n))) == ([b"%d" % n] if n % 3 else [])


@pytest.mark.parametrize("deleted", ["source", "copy"])
@pytest.mark.parametrize("place", ["the same", "memory", "sqlite"])
async def test_a_copy_and_its_source_each_outlive_the_other(store, place, deleted, tmp_path):
    other = {"the same": store, "memory": MemoryStore(), "sqlite": SQLiteStore(tmp_path / "other.db")}[place]
    stores = {"source": other, "copy": store}
    async with aclosing(other):
        await other.append("source", journal())
        shared = await other.read("source")
        await store.append("copy", shared)
        await stores.pop(deleted).delete(deleted)
        ((id, left),) = stores.items()
        assert await bytes_of(shared) == EXPECTED == await bytes_of(await left.read(id))
        await left.delete(id)
        with pytest.raises(errors.StoreError, match=r"no longer has the bytes of 'shot\.png'"):
            await bytes_of(shared)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (Attachment("image/png", "0" * 64, 1, "a.png"), r"a\.png did not come with it"),
        (Attachment("image/png", "0" * 64, 1, data=b"x"), "do not match its hash"),
        (Attachment.of(b"x", "png"), "media type"),
    ],
)
async def test_what_could_not_be_read_back_is_not_stored(store, file, cause):
    with pytest.raises(errors.StoreError, match=cause):
        await store.append("c", sent(0, file))
    assert await store.list() == []


async def test_deleting_leaves_no_trace_in_sqlite(tmp_path):
    def traces():
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        return [part in stored for part in (TEXT, PICTURE[:20], PICTURE[50_000:50_020], picture().hash.encode())]

    async with aclosing(SQLiteStore(tmp_path / "store.db")) as store:
        await store.append("kept", notes(0, 1))
        await store.append("c", journal())
        if sys.platform != "win32":  # There, part of an open database is locked against reading.
            assert all(traces())
        await store.delete("c")
    assert not any(traces())


async def test_an_upgraded_store_keeps_content_finds_damage_and_erases_it(old):  # noqa: F811
    async with aclosing(old.store()) as store:
        await store.append("c", sent(0, text()))
        read = await store.read("c")
        assert await bytes_of(read) == [TEXT]
        old.sql("UPDATE agent_fsm.contents SET data = substr(data, 2)")
        with pytest.raises(errors.StoreError, match=r"Conversation 'c' in .* damaged attachment"):
            await bytes_of(read)
        await store.delete("c")
        assert old.sql("SELECT count(*) FROM agent_fsm.contents") == [(0,)]


async def test_a_sync_add_takes_new_bytes_and_borrows_the_rest():
    source, store = MemoryStore(), MemoryStore()
    await source.append("c", sent(0, picture()))
    store.add("c", sent(0, text(), *attachments_in(await source.read("c"))))
    assert await bytes_of(await store.read("c")) == [TEXT, PICTURE]


async def test_a_store_that_only_uses_the_codec_keeps_the_bytes_inline():
    store = OwnStore()
    await store.append("c", journal())
    assert await bytes_of(await store.read("c")) == EXPECTED


async def test_events_can_be_encoded_without_their_bytes():
    lines = [codec.encode(event, content=False) for event in journal()]
    assert not any(b'"data"' in line for line in lines)
    read = codec.decode(lines, "A stream")
    assert read == list(journal())
    with pytest.raises(LookupError, match="did not come with it"):
        await bytes_of(read)


def test_empty_files_and_images_are_not_written():
    result = ToolResult("a", "t", "x")
    for event in (events.ToolFinished(result), events.HistoryImported((UserMessage("x"), result))):
        line = codec.encode(event)
        assert b"files" not in line and b"images" not in line and codec.decode([line], "") == [event]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hash": "../secret"}, "not a SHA-256"),
        ({"hash": "0" * 64}, "do not match"),
        ({"size": 1}, "size is wrong"),
        ({"size": -1, "data": None}, "size is wrong"),
        ({"media_type": "image/png\r\nX: y"}, "media type"),
        ({"media_type": "text/plain"}, "not UTF-8"),
        ({"data": "not base64!"}, "can't be read"),
    ],
)
def test_decoding_refuses_a_damaged_attachment(change, cause):
    fields = json.loads(codec.encode(*sent(0, picture())))
    fields["files"][0].update(change)
    with pytest.raises(errors.StoreError, match=f"^The file .*{cause}"):
        codec.decode([json.dumps(fields).encode()], "The file")
