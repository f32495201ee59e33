"""`agent-fsm serve` and `agent-fsm inspect`: an app under uvicorn, until a signal."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agent_fsm.cli import loading
from agent_fsm.cli.signals import stop_on_signal
from agent_fsm.cli.terminal import Screen
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.extras import needs_extra
from agent_fsm.server import create_app, create_read_only_app, running
from agent_fsm.server.guard import is_loopback

with needs_extra("server"):
    import uvicorn
    from sse_starlette.sse import AppStatus
    from starlette.types import ASGIApp

_LINGER = 3
"""Seconds that clients get, after the last turn, to read what they are owed."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    token_file: Path | None

    def token(self) -> str | None:
        token = os.environ.get("AGENT_FSM_TOKEN") or None
        if self.token_file:
            try:
                token = self.token_file.read_text("utf-8-sig", errors="replace").strip()
            except OSError as error:
                raise ConfigurationError(f"Can't read the token in {self.token_file}: {error.strerror}.") from error
        if token is None and not is_loopback(self.host):
            raise ConfigurationError(
                f"{self.host!r} is not loopback, so it needs a token. Set AGENT_FSM_TOKEN, or pass --token-file."
            )
        return token

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            cause = (error.strerror or "").partition(" (while")[0]
            raise ConfigurationError(f"Can't listen on {self.host} port {self.port}: {cause}.") from error
        # Connections inherit this. asyncio sets it only on sockets that it made, and without it a reply waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener


def serve(
    target: str, location: str | None, temporal: str | None, address: Address, origins: list[str], max_body_bytes: int
) -> None:
    token = address.token()
    host = loading.open_host(loading.load_agent(target), loading.named_store(location), temporal)
    app = create_app(host, token=token, origins=origins, max_body_bytes=max_body_bytes)
    asyncio.run(_run(app, running(host), address))


def inspect(target: str | None, location: str | None, address: Address) -> None:
    token, workflow = address.token(), None if target is None else loading.load_agent(target).workflow

    async def run() -> None:
        store = loading.open_store(location, "read")
        await store.list(limit=1)  # A file that is no store is an error now, not an empty page.
        await _run(create_read_only_app(store, workflow, token=token), aclosing(store), address)

    asyncio.run(run())


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would wait for the event streams before it let the host drain, and those end when it has."""
        yield


async def _run(app: ASGIApp, resources: AbstractAsyncContextManager[object], address: Address) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _allow_many_connections()
    screen = Screen(sys.stderr)
    config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, ws="none", proxy_headers=False)
    server = _Server(config)

    with address.listen() as listener:
        async with resources:
            stop = stop_on_signal()
            serving = asyncio.create_task(server.serve([listener]))
            serving.add_done_callback(lambda _: stop.set())
            name = f"[{address.host}]" if ":" in address.host else address.host
            screen.say("Serving on ", (f"http://{name}:{listener.getsockname()[1]}/", "bold"))
            await stop.wait()
            server.should_exit = True
            with suppress(OSError):  # Whoever read our output may have gone first.
                screen.say("Stopping once accepted messages are finished. Another signal stops at once.")
        AppStatus.should_exit = True
        await asyncio.wait([serving], timeout=_LINGER)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving


def _allow_many_connections() -> None:
    """Each stream is a file, and many systems start a process with room for 1,024 or fewer."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
