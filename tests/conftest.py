import os
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from agent_fsm import MemoryStore, ModelError, PostgresStore, SQLiteStore
from agent_fsm.models.local.weights import SMALL_MODEL, find_weights
from tests import services

SLOW_FIXTURES = {"small_model", "chromium", "temporal", "node"}


def pytest_configure():
    # A shell starts a background job with these ignored, and every process that a test starts would inherit that.
    # A handler is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)

    # Containers often turn the bytecode cache off. Hundreds of processes would then each compile the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, which then have work while a test waits for a timeout."""
    return min((os.cpu_count() or 1) + 1, 8)


def pytest_itemcollected(item):
    starts_its_own_temporal = services.Temporal.__name__ in item.function.__code__.co_names
    if starts_its_own_temporal or SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker("slow")


def missing(reason):
    """Skip a test that needs what this machine lacks. In CI, where everything is installed, fail it."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@contextmanager
def running(kind):
    try:
        server = kind()
    except services.MissingProgramError as error:
        missing(str(error))
    with server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with running(services.Postgres) as server:
        yield server


@pytest.fixture
def own_postgres():
    """A server that the test may stop."""
    with running(services.Postgres) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    yield (url := postgres.new_database())
    postgres.drop_database(url)


@pytest.fixture(scope="module")
def temporal():
    """The address of a Temporal server."""
    # Its limit on a workflow's history is low, so that ordinary tests pass through continue-as-new.
    with running(lambda: services.Temporal("limit.historyCount.suggestContinueAsNew=100")) as server:
        yield server.address


@pytest.fixture(scope="session")
def chromium():
    """The path of the browser."""
    return shutil.which("chromium") or shutil.which("chromium-browser") or missing("There is no chromium on PATH.")


@pytest.fixture(scope="session")
def node():
    """The path of Node.js, once the chat clients have been installed from npm."""
    found = shutil.which("node") or missing("There is no node on PATH.")
    if not (Path(__file__).parent / "server/clients/node_modules").is_dir():
        missing("The chat clients are not installed. Run `npm install` in tests/server/clients.")
    return found


@pytest.fixture(scope="session")
def small_model():
    """Downloads the small real model, unless it is cached."""
    try:
        find_weights(SMALL_MODEL)
    except ModelError as error:
        missing(str(error))


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def new_store(request, tmp_path):
    if request.param == "postgres":
        return PostgresStore(request.getfixturevalue("postgres_url"))
    return MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "store.db")


@pytest.fixture
async def store(new_store):
    yield new_store
    await new_store.aclose()
