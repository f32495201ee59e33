"""llama.cpp's server, running in this process: one for each model, started on demand and kept until exit."""

import asyncio
import atexit
import json
import math
import os
import secrets
import threading
from concurrent.futures import Future
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from agent_fsm.core.errors import AgentError, ConfigurationError, ModelError
from agent_fsm.extras import needs_extra
from agent_fsm.models.chat import OpenAIChat
from agent_fsm.models.endpoint import Endpoint
from agent_fsm.models.local.weights import find_weights

_servers: dict[tuple[str, int], Future[Server]] = {}
_lock = threading.Lock()


class _Loopback(Endpoint):
    def make_client(self) -> Any:
        self.direct = True
        client: Any = super().make_client()
        # llama.cpp promises keep-alive and then hangs up after a stream, which fails a call that follows at once.
        client.options["headers"]["Connection"] = "close"
        return client


class Server:
    """A loaded model. Making one blocks."""

    def __init__(self, spec: str, context_tokens: int) -> None:
        # OpenMP reads this on import. By default a thread spins for milliseconds, waiting for one that has no CPU.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        with needs_extra("local"):
            import xllamacpp  # type: ignore[import-untyped]
        weights = find_weights(spec)
        self._key = secrets.token_urlsafe()
        params = xllamacpp.CommonParams()
        params.model.path = str(weights)
        params.n_ctx = context_tokens
        params.hostnames, params.port, params.api_keys, params.ui = ["127.0.0.1"], 0, [self._key], False
        params.verbosity = -1
        params.warmup = False
        params.cache_ram_mib = 1024  # For the prompts of other conversations. The default is 8 GB.
        params.cpuparams_batch.n_threads, params.cpuparams.n_threads = thread_counts(os.process_cpu_count() or 1)
        _read_ahead(weights)
        try:
            self._llama = xllamacpp.Server(params)
        except RuntimeError:
            raise ConfigurationError(
                f"llama.cpp can't load {weights}. Check that it is a whole GGUF file of a chat model, "
                f"and that there is memory for it and a context of {context_tokens:,} tokens."
            ) from None
        atexit.register(delattr, self, "_llama")  # Its threads must stop before the C++ runtime is torn down.
        self._url: str = self._llama.listening_address

        # A CPU may rightly be silent for minutes, on a long prompt or on other conversations' turns.
        self.chat = OpenAIChat(f"local:{spec}", base_url=f"{self._url}/v1", idle_timeout=math.inf)
        self.chat.endpoint = _Loopback(self.chat.endpoint.url, self._key, None)
        properties = self._ask("/props")
        abilities = properties["chat_template_caps"]
        self.knows_tools: bool = abilities["supports_tools"] and abilities["supports_tool_calls"]
        self.end_tokens: list[int] = self._ask("/tokenize", {"content": properties["eos_token"]})["tokens"]

    def _ask(self, path: str, body: object = None) -> Any:
        with closing(HTTPConnection(self._url.removeprefix("http://"))) as connection:
            method, content = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, content, {"Authorization": f"Bearer {self._key}"})
            return json.load(connection.getresponse())


async def shared_server(spec: str, context_tokens: int) -> Server:
    """The process's server for a model. Cancelling stops the wait, and the load goes on for the next caller."""
    key = (spec, context_tokens)
    with _lock:
        if (loading := _servers.get(key)) is None:
            loading = _servers[key] = Future()
            loading.set_running_or_notify_cancel()  # Now one waiter can't cancel it for the rest.
            # A daemon, so that Ctrl-C need not wait for a download.
            threading.Thread(target=_load, args=(key, loading), name="agent_fsm local model", daemon=True).start()
    try:
        return await asyncio.wrap_future(loading)
    except AgentError as error:  # Each turn writes its own history on its error, so they can't share one.
        raise type(error)(str(error)) from error
    except Exception as error:
        raise ModelError(f"Can't load local:{spec}: {type(error).__name__}: {error}") from error


def _load(key: tuple[str, int], loading: Future[Server]) -> None:
    try:
        loading.set_result(Server(*key))
    except Exception as error:
        del _servers[key]  # The next call tries again.
        loading.set_exception(error)


def thread_counts(cpus: int) -> tuple[int, int]:
    """How many threads read a prompt, and how many write the answer.

    Reading is most of an agent's work, so it takes all of a small machine. Writing takes about one thread for
    each physical core: its threads wait for each other so often that sharing a CPU slows them several times over.
    """
    writing = max(1, min(cpus // 2, 16))
    return max(writing, min(cpus, 4)), writing


def _read_ahead(weights: Path) -> None:
    """xllamacpp holds the GIL while it loads, which stalls the event loop. This does the slow part without it."""
    with weights.open("rb") as file:
        while file.read(2**24):
            pass
