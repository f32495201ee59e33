import gzip
import itertools
import json
import time
from email.utils import formatdate

import pytest

from agent_fsm import Usage, errors
from agent_fsm.errors import ModelError, TransientModelError
from tests.models.asking import served
from tests.wire_server import CUT, DONE, HANG, Reply, chunk, encode, plain, stream, usage

STOP = chunk(finish="stop")
HI = json.dumps(chunk("Hi"))
A, B = '{"q":"a"}', '{"q":"b"}'

TEXTS = {
    "comments and empty events": ([": ok\n\n", "data:\n\n", "event: ping\n\n", chunk("Hi"), "id: 4\n\n", DONE], "Hi"),
    "keep-alive data": (["data: ping\n\n", {"type": "ping"}, {}, "data: null\n\n", chunk("Hi"), DONE], "Hi"),
    "CR alone": ([f"data: {HI}\r\rdata: [DONE]\r\r"], "Hi"),
    "BOM, CRLF and no last newline": ([f"\ufeffdata:{HI}\r\n\r\ndata:[DONE]"], "Hi"),
    "no blank lines": ([f"data: {HI}\ndata: {HI}\ndata: [DONE]\n"], "HiHi"),
    "one event on several lines": (['data: {"choices":\r\ndata: [{"delta":{"content":"Hi"}}]}\r\n\r\n', DONE], "Hi"),
    "line separators": (['data: {"choices":[{"delta":{"content":"a\u2028b\x85c"}}]}\n\n', DONE], "a\u2028b\x85c"),
    "a split surrogate pair": ([chunk("a\ud83d"), 0.01, chunk("\ude00b"), DONE], "a😀b"),
    "lone surrogates": ([chunk("\ude00a\ud83d"), DONE], "\\ude00a\\ud83d"),
    "a finish reason alone": ([chunk("Hi"), STOP], "Hi"),
    "a cut after the finish reason": ([chunk("Hi"), STOP, 'data: {"choi', 0.05, CUT], "Hi"),
    "a connection held open after the end": ([chunk("Hi"), DONE, HANG], "Hi"),
    "anything after the end": ([chunk("Hi"), DONE, chunk("!"), "data: {{{\n\n"], "Hi"),
    "an early finish reason": ([chunk("H", finish="stop"), chunk("i"), DONE], "Hi"),
    "an unknown ordinary ending": ([chunk("Hi", finish="eos_token")], "Hi"),
    "nulls everywhere": ([{"choices": None}, {"choices": [None, {"delta": None}]}, chunk("Hi"), DONE], "Hi"),
    "a blank error field": ([chunk("Hi") | {"error": {"code": 0, "message": ""}}, DONE], "Hi"),
    "the message again at the end": ([chunk("Hi"), {"choices": [{"message": {"content": "Hi"}}]}, DONE], "Hi"),
    "one indented document": ([json.dumps({"choices": [{"message": {"content": "Hi"}}]}, indent=2)], "Hi"),
}


@pytest.mark.parametrize(("parts", "text"), TEXTS.values(), ids=TEXTS)
async def test_the_answer_is_read(parts, text):
    assert (await served(stream(*parts))).message.text == text


async def test_a_compressed_stream_is_read():
    body = gzip.compress(encode(chunk("Hi")) + encode(DONE))
    assert (await served(plain(200, body, {"content-encoding": "gzip"}))).message.text == "Hi"


def part(name=None, arguments=None, id=None, index=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


TWO = [("find", A), ("find", B)]
CALLS = {
    "interleaved": ([part("find", "", "x", 3), part("find", B, "y", -1), part(None, A, None, 3)], TWO),
    "interleaved by id": ([part("find", "", "x"), part("find", "", "y"), part("", A, "x"), part("", B, "y")], TWO),
    "one index": ([part("find", A, "x", 0), part("find", "", "y", 0), part(None, B, None, 0)], TWO),
    "one id": ([part("find", "", "x", 0), part("find", "", "x", 1), part("", A, "x", 0), part("", B, "x", 1)], TWO),
    "one id and one index": ([part("find", A, "x", 0), part("find", B, "x", 0)], TWO),
    "no id and no index": ([part("find", A), part("find", ""), part(None, B)], TWO),
    "the same call twice, with no ids": ([part("find", A), part("find", A)], [("find", A)] * 2),
    "no arguments twice, with no ids": ([part("now", "{}"), part("now", "{}")], [("now", "{}")] * 2),
    "blank arguments, then another tool": ([part("now", ""), part("find", A)], [("now", "{}"), ("find", A)]),
    "a new index for each piece": ([part("find", '{"q"', "x", 0), part(None, ':"a"}', None, 1)], [("find", A)]),
    "a new id for each piece": ([part("find", '{"q"', "x", 0), part("find", ':"a"}', "y", 0)], [("find", A)]),
    "one changed id for two calls": (
        [part("find", "", "x", 0), part(None, A, "z", 0), part("find", "", "y", 1), part(None, B, "z", 1)],
        TWO,
    ),
    "a late id": ([part("find", "", None, 0), part("find", A, "x", 0)], [("find", A)]),
    "a late name": ([part(None, A, "x", 0), part("find", None, None, 0)], [("find", A)]),
    "a repeated name and nested braces": (
        [part("find", piece, "x", 0) for piece in ('{"q":"}\\', '"}', '{","r":', '{"s":1}', "}", "")],
        [("find", '{"q":"}\\"}{","r":{"s":1}}')],
    ),
    "a nested empty object": ([part("find", '{"q":'), part("", "{}"), part("", "}")], [("find", '{"q":{}}')]),
    "a whole call sent again": ([part("find", A, "x", 0), part("find", A, "x", 0)], [("find", A)]),
    "a name in pieces": ([part("find", "", "x", 0), part("_all", A, None, 0)], [("find_all", A)]),
    "a name in pieces, then whole": ([part("fi", "", "x"), part("nd", "", "x"), part("find", A, "x")], [("find", A)]),
    "a placeholder": ([part("find", "{}", "x", 0), part("find", A, "x", 0), part(None, "{}", None, 0)], [("find", A)]),
    "an object after a placeholder": ([part("find", {}, "x"), part(None, {"q": "a"})], [("find", A)]),
    "invalid arguments": ([part("find", '{"q', "x", 0), part("find", B, "y", 0)], [("find", '{"q'), ("find", B)]),
    "a split pair": ([part("find", '{"q":"\ud83d'), part(None, '\ude00"}')], [("find", '{"q":"😀"}')]),
    "an empty fragment": ([part("find", A, "x", 0), part("", "", "", 1)], [("find", A)]),
}


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("fragments", "calls"), CALLS.values(), ids=CALLS)
async def test_fragments_join_into_calls(fragments, calls, together):
    groups = [fragments] if together else [[fragment] for fragment in fragments]
    completion = await served(stream(*(chunk(tool_calls=group) for group in groups), STOP))
    assert [(call.name, call.arguments) for call in completion.message.tool_calls] == calls


async def test_a_call_keeps_the_first_server_id_and_gets_none_of_ours():
    fragments = [part("find", "", "x", 0), part(None, A, "y", 0), part("now", "", "", 1)]
    calls = (await served(stream(chunk(tool_calls=fragments), DONE))).message.tool_calls
    assert [(call.id, call.server_id) for call in calls] == [("", "x"), ("", None)]


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning": "Hm"},
        {"reasoning_content": "Hm", "reasoning": "Hm"},
        {"reasoning": "Hm", "reasoning_details": [{"text": "Hm"}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm"}]}]},
        {"content": [{"type": "thinking", "thinking": "Hm"}]},
    ],
)
async def test_reasoning_is_kept_once_and_apart(delta):
    message = (await served(stream(chunk(**delta), chunk([{"type": "text", "text": "Hi"}]), DONE))).message
    assert (message.text, message.reasoning) == ("Hi", "Hm")
    assert "Hm" not in json.dumps(message.echo)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([], Usage()),
        ([usage(0, 0)], Usage()),
        ([usage(3, 1), usage(3, 4), usage(0, 0), {"usage": None}, {"usage": {}}], Usage(3, 4)),
        ([usage(3, None), usage(None, 4)], Usage(3, 4)),
        ([{"x_groq": usage(3, 4)}], Usage(3, 4)),
        ([{"choices": [usage(3, 4)]}], Usage(3, 4)),
    ],
)
async def test_the_last_real_usage_wins(parts, expected):
    assert (await served(stream(chunk("Hi"), STOP, *parts, DONE))).usage == expected


ENDINGS = {
    "no ending": ([], TransientModelError),
    "a cut": ([0.05, CUT], TransientModelError),
    "a cut inside an event": (['data: {"choices":[{"fin'], TransientModelError),
    "a cut after a call": ([chunk(tool_calls=[part("find", A, "x")]), 0.05, CUT], TransientModelError),
    "a cut after an early finish reason": ([STOP, chunk(tool_calls=[part("find", "{")])], TransientModelError),
    "a broken event": (['data: {"choices":[{"del\n\n', STOP, DONE], TransientModelError),
    "a nameless call": ([chunk(tool_calls=[part(None, A)]), DONE], TransientModelError),
    "length": ([chunk(finish="length"), STOP, DONE], errors.TruncatedError),
    "length by another name": ([chunk(finish="MAX_TOKENS")], errors.TruncatedError),
    "a filter": ([chunk(finish="content_filter")], errors.ContentFilterError),
    "a refusal": ([chunk(refusal="No."), STOP], errors.RefusalError),
    "an unknown failure": ([chunk(finish="network_error"), DONE], TransientModelError),
    "an error line": (["error: The prompt is too long\n\n", DONE], errors.ContextOverflowError),
    "an error event": (['event: error\ndata: {"message":"Oops"}\n\n', DONE], TransientModelError),
    "an error as text": (["data: Internal Server Error\n\n", DONE], TransientModelError),
    "an error after the finish reason": ([STOP, {"error": "Oops"}, DONE], TransientModelError),
    "an error in a choice": ([{"choices": [{"error": {"code": 401}}]}, DONE], errors.AuthenticationError),
    "a flat error": ([{"object": "error", "message": "Bad", "code": 400}, DONE], ModelError),
    "a detail": ([{"detail": "Oops"}, DONE], TransientModelError),
    "an unframed error": (['{"error":{"code":"insufficient_quota"}}\n', DONE], errors.QuotaError),
    "an indented error": ([json.dumps([{"error": {"code": 503}}], indent=1), "\n", DONE], TransientModelError),
}


@pytest.mark.parametrize(("parts", "kind"), ENDINGS.values(), ids=ENDINGS)
async def test_an_unfinished_answer_is_a_typed_error_with_what_arrived(parts, kind):
    error = await served(stream(chunk("Half"), usage(3, 4), *parts))
    assert (type(error), error.partial_text, error.usage) == (kind, "Half", Usage(3, 4))


@pytest.mark.parametrize("parts", [[], [DONE], [chunk(" \n"), STOP], [chunk(reasoning="Hm"), STOP], ['{"choices":[']])
async def test_an_empty_answer_is_transient(parts):
    assert type(await served(stream(*parts))) is TransientModelError


OVERFLOWS = [
    "context_length_exceeded",
    "exceed_context_size_error",
    "The Maximum context length is 8",
    "over the available context size",
    "9 is greater than the context length",
    "Prompt is too long",
    "Input exceeds the context window",
    "The maximum prompt length is 8",
    "Please reduce the length of the messages",
]
SHAPES = [
    lambda words: {"error": {"message": words}},
    lambda words: {"error": words},
    lambda words: [{"error": {"message": words}}],
    lambda words: {"message": words},
    lambda words: {"detail": [{"msg": words}]},
    lambda words: {"error": {"message": "Provider error", "metadata": {"raw": json.dumps({"message": words})}}},
    lambda words: f"<html><style>p {{}}</style>\n<p>{words}</p></html>",
]


@pytest.mark.parametrize("status", [200, 400, 500])
async def test_overflow_is_known_by_its_words_in_any_shape(status):
    for words, shape in zip(OVERFLOWS, itertools.cycle(SHAPES)):
        error = await served(plain(status, shape(words)))
        assert type(error) is errors.ContextOverflowError
        assert words in str(error) and "<" not in str(error)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        *((status, "", TransientModelError) for status in (408, 409, 429, 500, 503, 529)),
        *((status, "No", ModelError) for status in (200, 400, 404, 422)),
        (401, "No", errors.AuthenticationError),
        (403, "No", errors.AuthenticationError),
        (400, "API key not valid", errors.AuthenticationError),
        (402, "No", errors.QuotaError),
        (200, {"code": "402"}, errors.QuotaError),
        (429, {"type": "insufficient_quota"}, errors.QuotaError),
        (413, "No", errors.ContextOverflowError),
        (429, {"message": "You exceeded your quota; check billing."}, TransientModelError),
        (503, {"type": "invalid_request_error"}, TransientModelError),
        (400, {"code": "tool_use_failed", "failed_generation": "the prompt is too long"}, TransientModelError),
        (400, {"code": "content_filter"}, errors.ContentFilterError),
    ],
)
async def test_a_refused_request_is_classified(status, error, kind):
    assert type(await served(plain(status, {"error": error}))) is kind


@pytest.mark.parametrize(
    ("headers", "error", "wait"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, "", 0.25),
        ({"retry-after-ms": "soon", "retry-after": "1.5"}, "", 1.5),
        ({"retry-after": "86400"}, "", 86400),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:00 GMT"}, "", 0),
        ({"retry-after": "-1"}, "", None),
        ({"retry-after": "nan"}, "", None),
        ({}, {"details": [{"retryDelay": "7s"}]}, 7),
        ({}, {"metadata": {"raw": '{"retryDelay": "7s"}'}}, 7),
        ({}, "Please try again in 250ms.", 0.25),
    ],
)
async def test_the_wait_is_reported(headers, error, wait):
    assert (await served(plain(429, {"error": error}, headers))).retry_after == wait


async def test_a_wait_may_be_a_date():
    error = await served(plain(503, "", {"retry-after": formatdate(time.time() + 100, usegmt=True)}))
    assert 50 < error.retry_after <= 100


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (itertools.repeat("x" * 2**20), "16 MiB"),
        (itertools.repeat("data: [" + " " * 2**20 + "1\n"), "16 MiB"),
        (itertools.repeat(chunk("x" * 2**20)), "characters"),
        (itertools.repeat(chunk(tool_calls=[part(None, "x" * 2**20)])), "characters"),
        (itertools.repeat(chunk(tool_calls=[part("find", A)] * 100)), "tool calls"),
    ],
)
async def test_an_endless_answer_is_refused(parts, words):
    error = await served(Reply(parts))
    assert type(error) is ModelError and words in str(error)


@pytest.mark.parametrize("parts", [itertools.repeat("x\x1b\n" * 2**16), ['{"error":', 0.05, CUT]])
async def test_an_endless_or_cut_error_body_still_gives_its_status_on_one_line(parts):
    error = await served(Reply(parts, 401))
    assert type(error) is errors.AuthenticationError
    assert len(str(error)) < 1000 and str(error).isprintable()


@pytest.mark.parametrize("filler", [": wait\n\n", {"type": "ping"}])
async def test_keep_alives_do_not_hold_off_the_idle_deadline(filler):
    error = await served(Reply(itertools.chain([chunk("Half")], itertools.cycle([filler, 0.02]))), idle_timeout=0.3)
    assert (type(error), error.partial_text) == (TransientModelError, "Half")
    assert "0.3 s" in str(error)


async def test_a_server_that_never_answers_times_out():
    assert type(await served(Reply([HANG], status=None), idle_timeout=0.1)) is TransientModelError


async def test_a_slow_stream_may_outlast_the_idle_deadline():
    assert (await served(stream(*[chunk("x"), 0.1] * 12, DONE), idle_timeout=0.8)).message.text == "x" * 12


async def test_a_reply_that_is_not_http_is_transient():
    assert type(await served(Reply(["SSH-2.0\r\n\r\n", CUT], status=None))) is TransientModelError
