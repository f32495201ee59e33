"""Runs Python programs in forks of a process that has imported the slow libraries, which saves most of a second each.

A fork ends as any program does, with its exit handlers. None of agent_fsm is imported beforehand.
"""

import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

LIBRARIES = ("openai", "aiohttp", "pydantic.main", "rich.console", "structlog", "transitions", "typer", "anyio")
STREAMS = ("stdin", "stdout", "stderr")


@cache
def _server():
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)


def run(arguments, folder, env, input, seconds):
    """The exit status, standard output and standard error of `python -m MODULE ...` or `python FILE ...`."""
    server = _server()
    with tempfile.TemporaryDirectory() as files:
        Path(files, "stdin").write_bytes(input)
        try:
            server.stdin.write(
                json.dumps([list(map(str, arguments)), str(folder), env, files, seconds]).encode() + b"\n"
            )
            server.stdin.flush()
            status = int(server.stdout.readline())
        except BaseException:  # Its answer would be taken for the next program's.
            server.kill()
            _server.cache_clear()
            raise
        return status, Path(files, "stdout").read_bytes(), Path(files, "stderr").read_bytes()


def _become(arguments, folder, env, files, seconds):
    import signal

    signal.alarm(seconds)
    for number, name in enumerate(STREAMS):
        os.dup2(os.open(Path(files, name), os.O_WRONLY | os.O_CREAT if number else os.O_RDONLY), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], folder
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).parent)
        runpy.run_path(arguments[0], run_name="__main__")


def _serve():
    """Return a job in the fork that is to run it, or None when there are no more."""
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    with os.fdopen(os.dup(0), "rb") as jobs:
        for line in jobs:
            if not (child := os.fork()):
                return json.loads(line)
            os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return None


if __name__ == "__main__" and (job := _serve()):
    _become(*job)
