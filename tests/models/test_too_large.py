import json

import pytest

from agent_fsm import Agent, ChatAgentStateMachine, OpenAIChat, TransientModelError, errors
from agent_fsm.models.faults import Complaint
from agent_fsm.models.providers import PROVIDERS
from agent_fsm.testing import FakeClock
from tests.wire_server import DONE, WireServer, _Handler, answer, chunk, plain, stream, tool_calls, usage

PER_MINUTE = "Request too large for model `m` on tokens per minute (TPM): Limit 6000, Requested 6294"


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (413, "<html>Request Entity Too Large</html>"),
        (413, PER_MINUTE),
        (429, PER_MINUTE),
        (400, "Cannot truncate prompt with n_keep (15028) >= n_ctx (7424)"),
        (400, "Trying to keep the first 9000 tokens when context the overflows."),
        (400, "The model is loaded with context length of only 4096 tokens, which is not enough."),
        (None, "Reached context length of 4096 tokens with model (arch: gpt-oss)"),
        (500, "Context size has been exceeded."),
        (400, "the input length exceeds the context length"),
        (400, "prompt too long; exceeded max context length by 17 tokens"),
    ],
)
def test_a_request_that_is_too_large_is_an_overflow(status, message):
    error = Complaint({"error": message}, status).error()
    assert isinstance(error, errors.ContextOverflowError)
    assert isinstance(error, errors.QuotaError) == (message == PER_MINUTE)


@pytest.mark.parametrize(
    ("status", "error", "found"),
    [
        (498, {"code": "capacity_exceeded"}, 498),
        (429, "Rate limit reached on tokens per minute (TPM): Limit 6000, Used 5000, Requested 2000", 429),
        (None, {"type": "overloaded_error"}, 529),
    ],
)
def test_a_lack_of_capacity_is_transient(status, error, found):
    error = Complaint({"error": error}, status).error()
    assert (type(error), error.status) == (TransientModelError, found)


async def test_a_per_minute_limit_trims_and_fails_at_once_when_nothing_is_left():
    def limit(request):
        return plain(429, PER_MINUTE) if len(json.dumps(request.json)) > 3000 else answer("Fine.")

    with WireServer(limit) as server:
        agent = Agent(OpenAIChat("m", base_url=server.url))
        machine = ChatAgentStateMachine(agent)
        assert [(await machine.process_message("a" * 1000)).text for _ in range(4)] == ["Fine."] * 4
        server.requests.clear()
        with pytest.raises(errors.QuotaError, match="tokens per minute"):
            await ChatAgentStateMachine(agent).process_message("a" * 4000)
        assert len(server.requests) == 1


class _OllamaHandler(_Handler):
    def do_GET(self):
        self.server.looks += 1
        body = json.dumps({"models": [{"name": "m:latest", "context_length": self.server.size}]}).encode()
        self.send_response(200 if self.path == "/api/ps" and self.server.size else 404)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Ollama(WireServer):
    """A token is four characters. Only `/api/chat` can refuse, and with no `size` there is no such API."""

    def __init__(self, size=2000):
        super().__init__(self._reply)
        self.RequestHandlerClass = _OllamaHandler
        self.size, self.looks, self.written = size, 0, 1
        self.script, self.trial_error = [], None

    def tokens(self, path):
        sent = [request.json["messages"] for request in self.requests if request.path == path]
        return [sum(len(message["content"]) for message in messages) // 4 for messages in sent]

    def _reply(self, request):
        tokens = self.tokens(request.path)[-1]
        if request.path == "/api/chat":
            refused = tokens > self.size and request.json["truncate"] is False
            refusal = plain(400, {"error": "the input length exceeds the context length"})
            return self.trial_error or (refusal if refused else plain(200, {}))
        last = chunk("Fine.", finish="stop") | {"system_fingerprint": "fp_ollama"}
        read = tokens if tokens <= (self.size or tokens) else self.size // 2
        return self.script.pop() if self.script else stream(last, usage(read, self.written), DONE)


@pytest.fixture
def ollama(monkeypatch):
    with Ollama() as server:
        monkeypatch.setitem(PROVIDERS, "ollama", (server.url, None))
        yield server


def ask(model, text):
    return ChatAgentStateMachine(Agent(model), clock=FakeClock()).process_message(text)


async def test_ollama_is_never_sent_more_than_it_holds(ollama):
    machine = ChatAgentStateMachine(Agent("ollama:m"))
    await machine.process_message("Hi")
    assert ollama.tokens("/api/chat") == []
    assert [(await machine.process_message("a" * 3000)).text for _ in range(5)] == ["Fine."] * 5
    assert max(ollama.tokens("/v1/chat/completions")) <= 2000 < max(ollama.tokens("/api/chat"))


async def test_the_trial_has_the_requests_tools_and_calls_in_ollamas_form(ollama):
    def read(path: str):
        return "a" * 2000

    ollama.script = [tool_calls(("read", '{"path": "a"}'))]
    await ChatAgentStateMachine(Agent("ollama:m", tools=[read])).process_message("Hi")
    trial, real = (request.json for request in ollama.requests[-2:])
    assert trial["tools"] == real["tools"] and trial["options"] == {"num_predict": 1}
    assert trial["messages"][1]["tool_calls"] == [{"function": {"name": "read", "arguments": {"path": "a"}}}]


async def test_a_plain_client_finds_out_that_its_server_is_ollama(ollama):
    model = OpenAIChat("m", base_url=ollama.url)
    for _ in range(2):
        with pytest.raises(errors.ContextOverflowError, match=r"2,000 tokens.*OLLAMA_CONTEXT_LENGTH"):
            await ask(model, "a" * 9000)
    assert len(ollama.tokens("/v1/chat/completions")) == 1


async def test_an_answer_that_pushes_history_out_is_an_overflow(ollama):
    ollama.written = 600
    with pytest.raises(errors.ContextOverflowError, match="and its answer") as caught:
        await ask("ollama:m", "a" * 6000)
    assert caught.value.usage.output_tokens == 600


async def test_a_trial_that_fails_for_another_reason_leaves_an_estimate(ollama):
    ollama.trial_error = plain(400, {"error": "no"})
    assert (await ask("ollama:m", "a" * 6000)).text == "Fine."
    with pytest.raises(errors.ContextOverflowError, match="estimate"):
        await ask("ollama:m", "a" * 9000)


@pytest.mark.parametrize(("name", "looks"), [("m", 1), ("m:120b-cloud", 0)])
async def test_a_gateway_and_the_cloud_are_left_alone(ollama, name, looks):
    ollama.size = None
    model = OpenAIChat(name, base_url=ollama.url)
    assert [(await ask(model, "a" * 9000)).text for _ in range(2)] == ["Fine."] * 2
    assert (ollama.looks, len(ollama.requests)) == (looks, 2)
