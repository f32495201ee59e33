"""A store that is used on both sides of a fork. The scenarios are in `forking.py`."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return str(tmp_path / "store.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@contextmanager
def started(scenario, location):
    """Give the first process, and the values that it and its children print. None may print an error.

    Python itself warns of every fork in a process that has threads.
    """
    command = [sys.executable, "-W", "ignore:This process", "-m", "tests.stores.forking", scenario, location]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True, **pipes) as process:
        try:
            yield process, map(json.loads, process.stdout)
            process.stdin.close()
            assert process.stderr.read().decode() == ""
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_workers_forked_from_one_host_all_answer(location):
    with started("workers", location) as (_, said):
        assert sorted(next(said) for _ in range(3)) == ["re: a", "re: b", "re: c"]


def test_a_child_is_another_host_and_leaves_its_parent_undisturbed(location):
    with started("child_exits", location) as (_, said):
        assert list(said) == [
            {"new name": True, "may take": False},
            {"same name": True, "alive": True, "missed notices": False, "events": 2},
        ]


def test_a_child_has_its_own_copy_of_a_memory_store():
    with started("child_exits", "memory") as (_, said):
        assert list(said) == [
            {"new name": True, "may take": True},
            {"same name": True, "alive": True, "missed notices": False, "events": 1},
        ]


def assert_alive_until_killed(scenario, location):
    with started(scenario, location) as (parent, may_take):
        assert next(may_take) is False
        parent.kill()
        parent.stdin.close()
        assert next(may_take) is True


def test_a_child_sees_its_parent_as_alive_until_it_is_killed(location):
    assert_alive_until_killed("parent_dies", location)


def test_a_fork_while_the_lock_is_connecting_does_not_keep_it_held(postgres_url):
    assert_alive_until_killed("fork_while_connecting", postgres_url)


def test_a_child_loses_no_write_when_its_parent_closes_the_file(tmp_path):
    with started("parent_closes", str(tmp_path / "store.db")) as (_, said):
        assert list(said) == [3]
