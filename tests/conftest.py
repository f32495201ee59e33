import os
from contextlib import contextmanager

import pytest

from agent_fsm import MemoryStore, SQLiteStore
from agent_fsm.stores.postgres import PostgresStore
from tests import services


@contextmanager
def running(kind):
    try:
        server = kind()
    except services.MissingProgramError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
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


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def new_store(request, tmp_path):
    if request.param == "postgres":
        return PostgresStore(request.getfixturevalue("postgres_url"))
    return MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "store.db")


@pytest.fixture
async def store(new_store):
    yield new_store
    await new_store.aclose()
