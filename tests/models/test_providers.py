import subprocess
import sys
import traceback

import pytest

from agent_fsm import OpenAIChat, OpenAIResponses
from agent_fsm.errors import AuthenticationError, ConfigurationError, ModelError
from agent_fsm.models.providers import PROVIDERS, resolve_model
from tests.models.asking import ask
from tests.wire_server import WireServer, answer, plain

AMBIENT = {
    "OPENAI_API_KEY": "secret-key",
    "OPENAI_ADMIN_KEY": "secret-admin",
    "OPENAI_ORG_ID": "secret-org",
    "OPENAI_PROJECT_ID": "secret-project",
    "OPENAI_CUSTOM_HEADERS": "X-Token: secret-header",
}


@pytest.fixture
def server():
    with WireServer(answer("Hi")) as server:
        yield server


@pytest.fixture
def ambient(monkeypatch):
    for name, value in AMBIENT.items():
        monkeypatch.setenv(name, value)


def test_openai_uses_responses_only_at_its_own_endpoint(monkeypatch):
    assert type(resolve_model("openai:m")) is OpenAIResponses
    monkeypatch.setenv("OPENAI_BASE_URL", "https://eu.api.openai.com/v1/")
    assert type(resolve_model("openai:m")) is OpenAIResponses
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/api.openai.com")
    assert type(resolve_model("openai:m")) is OpenAIChat


def test_a_name_may_hold_colons_and_a_model_is_itself():
    model = resolve_model("ollama:qwen3:8b")
    assert repr(model) == "OpenAIChat('qwen3:8b', base_url='http://localhost:11434/v1')"
    assert resolve_model(model) is model


@pytest.mark.parametrize("model", ["gpt-5", "nobody:m", "openai:", "", "https://me:secret@host"])
def test_a_bad_string_lists_the_prefixes(model):
    with pytest.raises(ConfigurationError, match=r"openai, anthropic, .* and local") as caught:
        resolve_model(model)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: resolve_model(None),
        lambda: resolve_model(OpenAIChat),
        lambda: OpenAIChat(""),
        lambda: OpenAIChat("m", idle_timeout=0),
        lambda: OpenAIChat("m", client=object()),
        *(lambda url=url: OpenAIChat("m", base_url=url) for url in ("", "localhost:80", "http://h:port", "http://[")),
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(ConfigurationError):
        make()


def test_making_a_model_does_not_import_the_sdk():
    code = "import sys, agent_fsm.models.providers as p; p.resolve_model('openai:m'); sys.exit('openai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_sdks_types_load_only_when_the_application_uses_them():
    code = """
import sys
from agent_fsm import Agent, ChatAgentStateMachine, OpenAIChat
print(ChatAgentStateMachine(Agent(OpenAIChat("m", base_url=sys.argv[1]))).ask("Hi."))
print("openai.types" in sys.modules, sys.get_lazy_imports(), sys.get_lazy_imports_filter())
import openai
client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
chunk = next(client.chat.completions.create(model="m", messages=[], stream=True))
print(isinstance(chunk, openai.types.chat.ChatCompletionChunk))
"""
    with WireServer(answer("One."), answer("Two.")) as server:
        printed = subprocess.check_output([sys.executable, "-c", code, server.url], text=True)
    assert printed == "One.\nFalse normal None\nTrue\n"


async def test_a_provider_needs_and_sends_its_own_key_alone(server, ambient, monkeypatch):
    monkeypatch.setitem(PROVIDERS, "groq", (server.url, "GROQ_API_KEY"))
    model = resolve_model("groq:m")
    with pytest.raises(AuthenticationError, match=r"^[^\n]*no API key\. Set GROQ_API_KEY[^\n]*$"):
        await ask(model)
    monkeypatch.setenv("GROQ_API_KEY", "theirs\n")
    await ask(model)
    (request,) = server.requests
    assert request.headers["authorization"] == "Bearer theirs"
    assert "secret" not in str(request.headers)


async def test_a_missing_openai_key_is_named(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")  # So that not even a fault could leave this machine.
    with pytest.raises(AuthenticationError, match="OPENAI_API_KEY"):
        await ask(resolve_model("openai:m"))


async def test_an_explicit_url_gets_nothing_from_the_environment(server, ambient, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer secret\nX-Token: secret")
    await ask(OpenAIChat("m", base_url=server.url))
    assert "authorization" not in server.requests[0].headers
    assert "secret" not in str(server.requests[0].headers)


async def test_the_url_in_the_environment_gets_the_rest_of_it(server, ambient, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    await ask(resolve_model("openai:m"))
    headers = server.requests[0].headers
    assert (headers["authorization"], headers["x-token"]) == ("Bearer secret-key", "secret-header")
    assert (headers["openai-organization"], headers["openai-project"]) == ("secret-org", "secret-project")


async def test_the_url_in_the_environment_may_need_no_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert (await ask(resolve_model("openai:m"))).message.text == "Hi"


async def test_a_key_that_came_with_another_url_is_not_sent(server, ambient, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    model = resolve_model("openai:m")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1")
    with pytest.raises(AuthenticationError, match="has changed"):
        await ask(model)
    assert not server.requests


async def test_a_redirect_to_another_server_loses_the_key(server):
    with WireServer(plain(307, "", {"location": server.url})) as first:
        await ask(OpenAIChat("m", base_url=first.url, api_key="secret-key"))
    assert "secret" not in str(server.requests[0].headers)


async def test_credentials_in_the_url_are_sent_but_not_stored(server):
    model = OpenAIChat("m", base_url=f"http://me:secret%40@{server.address}/v1/?key=secret")
    completion = await ask(model)
    assert server.requests[0].path == "/v1/chat/completions?key=secret"
    assert server.requests[0].headers["authorization"] == "Basic bWU6c2VjcmV0QA=="
    assert "secret" not in repr(model) + completion.message.origin


@pytest.mark.parametrize(
    ("url", "key"),
    [("http://{}", "hush-1234"), ("http://{}", "hush\n1234"), ("http://me:hush@{}", None), ("http://{}?k=hush", None)],
)
async def test_no_error_shows_a_secret(url, key):
    with WireServer(lambda request: plain(401, f"Wrong: {key or 'hush'} {request.path}")) as server:
        model = OpenAIChat("m", base_url=url.format(server.address), api_key=key)
        with pytest.raises(AuthenticationError) as refused:
            await ask(model)
    with pytest.raises(ModelError) as dead:
        await ask(model)
    assert "hush" not in "".join(traceback.format_exception(refused.value) + traceback.format_exception(dead.value))
