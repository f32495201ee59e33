import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cli.shell import Shell
from tests.wire_server import WireServer


@pytest.fixture
def shell(tmp_path):
    shutil.copy(Path(__file__).with_name("bots.py"), tmp_path)
    return Shell(tmp_path)


@pytest.fixture
def serve(shell):
    """Start a model server with these replies, and point the shell at it."""
    with ExitStack() as stack:
        yield lambda *replies: shell.use(stack.enter_context(WireServer(*replies)))
