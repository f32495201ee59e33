import pytest

from agent_fsm import OpenAIResponses, errors
from agent_fsm.models.chat import ChatReader
from agent_fsm.models.responses import ResponsesReader
from tests.models.asking import HELLO, Deltas, read, served
from tests.models.test_responses import done, ending, event, said
from tests.wire_server import DONE, answer, chunk, encode, plain, stream

CASES = [  # What the server sends, the reasoning, the answer.
    ("<think>Hm.</think>Hi", "Hm.", "Hi"),
    (" \n<think>\nHm.\n</think>\n\n Hi there", "\nHm.\n", "Hi there"),
    ("<think></think>Hi", "", "Hi"),
    ("<think>a < b </thin <</think>Hi", "a < b </thin <", "Hi"),
    ("<think>Hm.</think><think>Hi</think>", "Hm.", "<think>Hi</think>"),
    ("Write <think>so</think>.", "", "Write <think>so</think>."),
    ("\n <thinker> ", "", "\n <thinker> "),
    (" <thi", "", " <thi"),
]
FORMATS = {
    ChatReader: lambda pieces: [*map(chunk, pieces), DONE],
    ResponsesReader: lambda pieces: [*(event("output_text.delta", delta=piece) for piece in pieces), ending()],
}


@pytest.mark.parametrize("reader", FORMATS)
@pytest.mark.parametrize(("sent", "reasoning", "text"), CASES)
def test_only_a_leading_block_is_reasoning_however_it_is_split(reader, sent, reasoning, text):
    for pieces in [list(sent), *([sent[:cut], sent[cut:]] for cut in range(len(sent)))]:
        completion, *streamed = read(reader, map(encode, FORMATS[reader](pieces)))
        assert [completion.message.text, completion.message.reasoning] == streamed == [text, reasoning]


@pytest.mark.parametrize(
    ("pieces", "thoughts", "texts"),
    [(["H", " ", "<"], [], ["H", " ", "<"]), (["<b"], [], ["<b"]), (["<think>H", "m</"], ["H", "m"], [])],
)
def test_what_cannot_be_a_tag_is_not_held_back(pieces, thoughts, texts):
    reader = ChatReader(HELLO, deltas := Deltas(), "")
    for piece in pieces:
        reader.feed(encode(chunk(piece)))
    assert (deltas.thoughts, deltas.texts) == (thoughts, texts)


@pytest.mark.parametrize("close", ["</think>\n", ""])
async def test_a_block_may_be_followed_by_calls_alone(close):
    call = chunk(tool_calls=[{"function": {"name": "now"}}])
    message = (await served(stream(chunk(f"<think>Hm{close}"), call, DONE))).message
    assert (message.reasoning, message.text, len(message.tool_calls)) == ("Hm", "", 1)


async def test_an_unclosed_block_is_no_answer():
    assert type(await served(answer("<think>Hm</thi"))) is errors.TransientModelError
    error, text, reasoning = read(ChatReader, [encode(chunk("<think>Hm</thi", finish="length"))])
    assert (error[0], error[2], text, reasoning) == (errors.TruncatedError, "", "", "Hm</thi")


async def test_a_reply_that_is_not_streamed_is_split_too():
    whole = plain(200, {"choices": [{"message": {"content": "<think>Hm</think>Hi"}}]})
    assert (await served(whole)).message.text == "Hi"


async def test_the_echo_keeps_no_copy_of_the_text():
    completion = await served(stream(done(said("<think>Hm</think>Hi")), ending()), kind=OpenAIResponses)
    assert (completion.message.text, completion.message.echo) == ("Hi", None)
