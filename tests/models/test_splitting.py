"""These feed the readers directly, as a socket can't be made to split its reads exactly."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_fsm.models.chat import ChatReader
from agent_fsm.models.claude_reader import MessagesReader
from agent_fsm.models.responses import ResponsesReader
from tests.models import test_chat_streams as chat
from tests.models import test_responses as responses
from tests.models.asking import HELLO, SHARED, Deltas, read
from tests.wire_server import DONE, chunk, claude, encode


def body(parts):
    return b"".join(encode(part) for part in parts if isinstance(part, str | bytes | dict))


OWN = [
    *((ChatReader, body(parts)) for parts, _ in chat.TEXTS.values()),
    *((ChatReader, body([chunk("Half"), *parts])) for parts, _ in chat.ENDINGS.values()),
    *((ChatReader, body([*(chunk(tool_calls=[f]) for f in parts), DONE])) for parts, _ in chat.CALLS.values()),
    *((ResponsesReader, body(reply.parts)) for reply in responses.WAYS.values()),
    (MessagesReader, body(claude({"type": "thinking", "thinking": "Hé", "signature": "s"}, "Hi").parts)),
]
RECORDED = [
    (reader, path.read_bytes())
    for folder, reader in {"chat": ChatReader, "responses": ResponsesReader, "messages": MessagesReader}.items()
    for path in sorted(SHARED.glob(f"recordings/{folder}/*.sse"))
    if path.stat().st_size < 100_000
]


def test_a_split_at_any_byte_changes_nothing():
    for reader, data in OWN:
        whole = read(reader, [data])
        for cut in range(len(data)):
            assert read(reader, [data[:cut], data[cut:]]) == whole


def test_reading_byte_by_byte_changes_nothing():
    for reader, data in OWN + RECORDED:
        assert read(reader, (data[at : at + 1] for at in range(len(data)))) == read(reader, [data])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.integers(0, len(OWN + RECORDED) - 1), st.sampled_from([b"\n", b"\r", b"\r\n"]), st.lists(st.floats(0, 1)))
def test_many_splits_and_any_line_ending_change_nothing(number, newline, places):
    reader, original = (OWN + RECORDED)[number]
    data = newline.join(original.splitlines())
    cuts = sorted([0, len(data), *(int(place * len(data)) for place in places)])
    assert read(reader, [data[start:end] for start, end in pairwise(cuts)]) == read(reader, [original])


def test_one_read_pushes_one_delta():
    deltas = Deltas()
    ChatReader(HELLO, deltas, "").feed(body([chunk(reasoning="H"), chunk(reasoning="m"), chunk("H"), chunk("i")]))
    assert (deltas.thoughts, deltas.texts) == (["Hm"], ["Hi"])
