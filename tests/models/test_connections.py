import asyncio
import gc
import shutil
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import openai
import pytest

from agent_fsm import OpenAIChat, OpenAIResponses
from agent_fsm.errors import AuthenticationError, ConfigurationError, ModelError, TransientModelError
from agent_fsm.models.providers import PROVIDERS, resolve_model
from tests.models.asking import HELLO, Deltas, ask, served
from tests.wire_server import DONE, HANG, Reply, WireServer, answer, chunk, plain, stream


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_connection_is_reused_and_no_task_is_left():
    tasks = asyncio.all_tasks()
    with WireServer(answer("Hi"), plain(500, "Oops"), answer("Hi")) as server:
        model = OpenAIChat("m", base_url=server.url)
        await ask(model)
        with pytest.raises(TransientModelError):
            await ask(model)
        await ask(model)
    assert (server.connections, len(server.requests)) == (1, 3)
    assert asyncio.all_tasks() == tasks


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_connection_that_the_server_closed_while_idle_is_replaced(noticed):
    with WireServer(answer("Hi")) as server:
        model = OpenAIChat("m", base_url=server.url)
        await ask(model)
        server.drop_connections()
        await asyncio.sleep(0.05) if noticed else time.sleep(0.05)
        assert (await ask(model)).message.text == "Hi"
    assert len(server.requests) == 2


async def test_a_server_that_promises_keep_alive_and_hangs_up_costs_no_attempt():
    with WireServer(answer("Hi")) as server:
        model = OpenAIChat("m", base_url=server.url)
        for _ in range(10):
            assert (await ask(model)).message.text == "Hi"
            server.drop_connections()
    assert len(server.requests) == 10


async def test_a_dead_server_is_named_in_one_line():
    with WireServer() as server:
        model = OpenAIChat("m", base_url=server.url)
    with pytest.raises(TransientModelError, match=rf"^m at {server.url}: [^\n]*server is running[^\n]*$"):
        await ask(model)


@pytest.mark.parametrize("reply", [stream(chunk("Hi"), HANG), Reply([HANG], None), Reply(["{", HANG], 500)])
@pytest.mark.parametrize("native", [True, False])
async def test_cancelling_closes_the_connection(reply, native):
    with WireServer(reply) as server:
        model = OpenAIChat("m", base_url=server.url)
        async with anyio.create_task_group() as group:
            task = asyncio.create_task(ask(model)) if native else group.start_soon(ask, model)
            await until(lambda: server.requests)
            await asyncio.sleep(0.05)
            task.cancel() if native else group.cancel_scope.cancel()
        await until(lambda: not server.open)
    assert not native or task.cancelled()


async def test_a_blocked_loop_is_not_taken_for_an_idle_server():
    with WireServer(stream(chunk("H"), 0.1, chunk("i"), DONE)) as server:
        model, deltas = OpenAIChat("m", base_url=server.url, idle_timeout=0.5), Deltas()
        call = asyncio.create_task(model.complete(HELLO, deltas))
        await until(lambda: deltas.texts)
        time.sleep(0.7)
        assert (await call).message.text == "Hi"


async def test_calls_do_not_queue_behind_a_small_pool():
    everyone = threading.Barrier(150, timeout=30)
    with WireServer(stream(everyone.wait, chunk("Hi"), DONE)) as server:
        model = OpenAIChat("m", base_url=server.url)
        await asyncio.gather(*(ask(model) for _ in range(150)))
    assert server.connections == 150


async def test_dropped_models_give_up_their_clients():
    with WireServer(answer("Hi")) as server:
        for _ in range(20):
            await ask(OpenAIChat("m", base_url=server.url))
        gc.collect()
        clients = [o for o in gc.get_objects() if issubclass(type(o), openai.AsyncOpenAI) and not o.is_closed()]
        assert len([client for client in clients if server.address in str(client.base_url)]) <= 1


def test_one_model_serves_several_threads_and_loops():
    with WireServer(answer("Hi")) as server, ThreadPoolExecutor(4) as threads:
        model = OpenAIChat("m", base_url=server.url)
        assert list(threads.map(lambda _: asyncio.run(ask(model)).message.text, range(12))) == ["Hi"] * 12


PROGRAM = """
import asyncio, resource, sys, threading
from agent_fsm import OpenAIChat
from tests.models.asking import ask
model = OpenAIChat("m", base_url=sys.argv[1])
asyncio.run(ask(model))
asyncio.run(ask(OpenAIChat("m", base_url=sys.argv[1])))

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
async def crowd():
    await asyncio.gather(*(ask(model) for _ in range(2000)))
asyncio.run(crowd(), debug=False)

loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
asyncio.run_coroutine_threadsafe(ask(model), loop).result()
"""


def test_a_program_with_many_loops_and_more_calls_than_files_exits_silently():
    with WireServer(answer("Hi")) as server:
        command = [sys.executable, "-W", "always::ResourceWarning", "-c", PROGRAM, server.url]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr, len(server.requests)) == (0, "", 2003)


async def test_a_ready_client_is_not_retried_or_closed():
    with WireServer(plain(500, "Oops"), plain(401, "Not hush-1234"), answer("Hi")) as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="hush-1234", default_headers={"x": "y"}) as client:
            model = OpenAIChat("m", client=client)
            with pytest.raises(TransientModelError):
                await ask(model)
            with pytest.raises(AuthenticationError, match=r"Not \*\*\*"):
                await ask(model)
            await ask(model)
            assert not client.is_closed()
    assert len(server.requests) == 3
    assert (server.requests[2].headers["authorization"], server.requests[2].headers["x"]) == ("Bearer hush-1234", "y")


@pytest.mark.parametrize(
    ("kind", "options", "path", "header"),
    [
        (OpenAIChat, {"api_key": "k"}, "deployments/m/chat/completions", ("api-key", "k")),
        (OpenAIChat, {"api_key": "k", "azure_deployment": "d"}, "deployments/d/chat/completions", ("api-key", "k")),
        (OpenAIResponses, {"api_key": "k", "azure_deployment": "d"}, "responses", ("api-key", "k")),
        (OpenAIResponses, {"azure_ad_token_provider": lambda: "t"}, "responses", ("authorization", "Bearer t")),
    ],
)
async def test_an_azure_client_keeps_its_routing_and_auth(kind, options, path, header):
    whole = {"output": [{"type": "message", "content": [{"text": "Hi"}]}], "choices": [{"message": {"content": "Hi"}}]}
    with WireServer(plain(200, whole)) as server:
        endpoint = f"http://{server.address}"
        async with openai.AsyncAzureOpenAI(azure_endpoint=endpoint, api_version="1", **options) as client:
            assert (await ask(kind("m", client=client))).message.text == "Hi"
    assert server.requests[0].path == f"/openai/{path}?api-version=1"
    assert header in server.requests[0].headers.items()


async def test_proxy_variables_are_honoured_but_not_for_a_provider_on_this_machine(monkeypatch):
    with WireServer(answer("Direct")) as server, WireServer(answer("Proxied")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:pw@{proxy.address}")
        assert (await ask(OpenAIChat("m", base_url=server.url))).message.text == "Proxied"
        assert proxy.requests[0].path == f"{server.url}/chat/completions"
        assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="
        monkeypatch.setitem(PROVIDERS, "ollama", (server.url, None))
        assert (await ask(resolve_model("ollama:m"))).message.text == "Direct"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await ask(OpenAIChat("m", base_url=server.url))).message.text == "Direct"


@pytest.mark.parametrize(("name", "value"), [("HTTP_PROXY", "ftp://me:hush@127.0.0.1"), ("SSL_CERT_FILE", "/absent")])
async def test_unusable_settings_are_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=name) as caught:
        await served(answer("Hi"))
    assert "hush" not in str(caught.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
async def test_a_private_certificate_is_trusted_only_when_named(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with WireServer(answer("Hi"), tls=tls) as server, WireServer() as proxy:
        with pytest.raises(ModelError, match="SSL_CERT_FILE") as caught:
            await ask(OpenAIChat("m", base_url=server.url))
        assert type(caught.value) is ModelError
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        await ask(OpenAIChat("m", base_url=server.url))
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
        await ask(OpenAIChat("m", base_url=server.url, api_key="k"))
    assert len(server.requests) == 2
    assert proxy.requests[0].path == server.address and "authorization" not in proxy.requests[0].headers
