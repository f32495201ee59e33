import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from agent_fsm import AgentHost
from agent_fsm.server import create_app
from tests.cli.shell import Shell
from tests.server.serving import serving


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    """Serve an agent on loopback, and give a client for it, with the host at `.host`."""

    async def serve(agent, *, token=None, max_body_bytes=2**20, **settings):
        host = AgentHost(agent, **settings)
        stack.push_async_callback(host.aclose, grace=0)
        client = await stack.enter_async_context(serving(create_app(host, token=token, max_body_bytes=max_body_bytes)))
        client.host = host
        return client

    return serve


@pytest.fixture
def shell(tmp_path):
    shutil.copy(Path(__file__).with_name("bots.py"), tmp_path)
    return Shell(tmp_path)
