import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from agent_fsm import AgentHost
from agent_fsm.server import create_app
from tests.cli.shell import Shell
from tests.server.serving import serving

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    """Serve an agent on loopback, and give a client for it, with the host at `.host`."""

    async def serve(agent, *, token=None, max_body_bytes=2**20, identify=None, origins=(), **settings):
        host = AgentHost(agent, **settings)
        stack.push_async_callback(host.aclose, grace=0)
        app = create_app(host, token=token, max_body_bytes=max_body_bytes, identify=identify, origins=origins)
        client = await stack.enter_async_context(serving(app))
        client.host, client.app = host, app
        return client

    return serve


@pytest.fixture
async def page(chromium):
    """A page in real Chromium. Any error in it, and any breach of its content policy, fails the test."""
    from playwright.async_api import async_playwright, expect

    expect.set_options(timeout=20_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page, faults = await browser.new_page(viewport={"width": 1400, "height": 900}), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        yield page
        await browser.close()
    assert faults == []


@pytest.fixture
def shell(tmp_path):
    shutil.copy(Path(__file__).with_name("bots.py"), tmp_path)
    return Shell(tmp_path)
