"""The command line on an event loop that lacks what Windows's default one lacks. It is only a simulation."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import asyncio, sys, types
import psycopg.connection_async

class ProactorEventLoop(asyncio.SelectorEventLoop):
    def missing(self, *_):
        raise NotImplementedError
    add_reader = add_writer = add_signal_handler = missing

class Worker:
    def __init__(self, agent, *, store, temporal, heartbeat):
        self.store = store
    async def __aenter__(self):
        await self.store.identity()
    async def __aexit__(self, *_):
        await asyncio.to_thread(sys.stdin.read)

asyncio.new_event_loop = asyncio.events.new_event_loop = ProactorEventLoop
asyncio.ProactorEventLoop = ProactorEventLoop
psycopg.connection_async.sys = types.SimpleNamespace(platform="win32")  # It then refuses that loop, as on Windows.
sys.modules["agent_fsm.integrations.temporal"] = types.SimpleNamespace(TemporalWorker=Worker)
from agent_fsm.cli import main
main()
"""


@pytest.fixture
def start(tmp_path, postgres_url):
    bot = tmp_path / "bot.py"
    bot.write_text("from tests.support import agent_for, echo\nagent = agent_for(echo)\n")

    def start(*words):
        command = [sys.executable, "-c", PROGRAM, *(word.format(bot=bot) for word in words), "--store", postgres_url]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)

    return start


def test_commands_can_use_postgres(start):
    assert start("chat", "{bot}", "-c", "c").communicate("hi\n") == ("re: hi\n", "")
    assert "re: hi" in start("conversations", "show", "c").communicate()[0]


@pytest.mark.parametrize(("signals", "status"), [(1, 0), (2, 128 + signal.SIGINT)])
def test_a_worker_finishes_on_one_signal_and_ends_on_a_second(start, signals, status):
    with start("worker", "{bot}", "--temporal", "127.0.0.1:1") as worker:
        try:
            for said in ["Working", "Finishing"][:signals]:
                assert worker.stderr.readline().startswith(said)
                worker.send_signal(signal.SIGINT)
            if signals == 1:
                worker.stdin.close()
            assert worker.wait(20) == status
        finally:
            worker.kill()
