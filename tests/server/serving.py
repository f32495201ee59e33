"""Real servers on loopback, and a reader for their event streams."""

import asyncio
import json
import re
import socket
from contextlib import asynccontextmanager, contextmanager, nullcontext

import httpx2
import uvicorn

from tests.support import until


def client_for(url):
    return httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30)


class _Server(uvicorn.Server):
    def __init__(self, config):
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self):
        """Uvicorn's own looks at `should_exit` only ten times a second, and every test would wait for that."""
        await self.on_tick(0)
        await self.stopping.wait()


@asynccontextmanager
async def serving(app, lifespan="off"):
    server = _Server(uvicorn.Config(app, lifespan=lifespan, log_config=None, proxy_headers=False))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            async with client_for(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            server.stopping.set()
            server.config.timeout_graceful_shutdown = 0.2
            await task


@contextmanager
def kept_port():
    """A port that stays ours while a server on it is killed and started again."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def command(shell, *arguments, port=0):
    """A server in a process of its own, whose address is at `.url`."""
    with shell.start(*arguments, "--port", str(port)) as process:
        said = ""
        while not (found := re.search(r"http://\S+", said)):
            line = process.stderr.readline().decode()
            assert line, said
            said += line
        process.url = found[0]
        yield process


@asynccontextmanager
async def stream(client, id, **options):
    async with client.stream("GET", f"/conversations/{id}/events", **options) as response:
        assert response.status_code == 200, await response.aread()
        assert response.headers["content-type"].startswith("text/event-stream")
        yield Reader(response.aiter_lines())


class Reader:
    def __init__(self, lines):
        self.lines = lines

    async def until(self, kind=None, **fields):
        """The events up to one that matches, or to the end. Each has its event-stream id under "id"."""
        events, id = [], None
        async for line in self.lines:
            if line.startswith("id: "):
                id = int(line[4:])
            elif line.startswith("data: "):
                events.append({**json.loads(line[6:]), "id": id})
                id = None
                if events[-1]["type"] == kind and fields.items() <= events[-1].items():
                    return events
        assert kind is None, f"The stream ended before {kind}: {events}"
        return events

    def until_ready(self):
        return self.until("StateChanged", target="Ready")


def ids(events):
    return [event["id"] for event in events if event["id"] is not None]


def say(client, id, text, **more):
    return client.post(f"/conversations/{id}/messages", json={"text": text, **more})


def refused(response, status, words):
    assert response.status_code == status, response.text
    assert words in response.json()["error"]["message"], response.text
