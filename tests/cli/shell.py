"""Running our programs as a user does: in a pipe, or on a terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import time
from pathlib import Path

from tests.cli import fork_server

ROOT = Path(__file__).parents[2]
CLI = ("-m", "agent_fsm.cli")
PATIENCE = 60
HOSTILE = "[bold]a[/bold] :smile: \x1b]0;title\x07 \x1b[2J \x9b31m \u202eb"
DEFUSED = r"[bold]a[/bold] :smile: \x1b]0;title\x07 \x1b[2J \x9b31m \u202eb"
_STYLE = re.compile(r"\x1b\[[\d;]*m|\x1b\[\?2004[hl]|\r")

# Makes the terminal the controlling one, without which Ctrl-C is not a signal.
_ON_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"


def example(name):
    return (str(ROOT / "examples" / f"{name}.py"),)


class Process(subprocess.Popen):
    """Leaving its `with` kills it. Popen would wait, and a test that had failed would hang."""

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


class Shell:
    """A working folder, and an environment with none of the user's settings, keys or data."""

    def __init__(self, folder, program=CLI):
        self.folder, self.program = folder, program
        ambient = re.compile(r"OPENAI_.*|ANTHROPIC_.*|AGENT_FSM_.*|.*_API_KEY|(NO|FORCE)_COLOR|PYTHONUNBUFFERED")
        self.env = {name: value for name, value in os.environ.items() if not ambient.fullmatch(name)}
        self.env |= {"XDG_DATA_HOME": str(folder / "data"), "TERM": "xterm", "COLUMNS": "200", "no_proxy": "127.0.0.1"}
        if sys.platform == "darwin":
            self.env["HOME"] = str(folder / "data")

    def use(self, server):
        self.env |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "sk-0", "AGENT_FSM_MODEL": "openai:scripted"}
        return server

    def start(self, *arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *self.program, *arguments]
        return Process(command, cwd=self.folder, env=self.env, **pipes | options)

    def run(self, *arguments, input="", status=0):
        input = input.encode() if isinstance(input, str) else input
        if self._can_fork():
            code, out, err = fork_server.run([*self.program, *arguments], self.folder, self.env, input, 4 * PATIENCE)
        else:
            with self.start(*arguments) as process:
                out, err = process.communicate(input, 4 * PATIENCE)
            code = process.returncode
        done = subprocess.CompletedProcess(arguments, code, out.decode(), err.decode())
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done
        return done

    def _can_fork(self):
        """Not if the test depends on how the interpreter starts."""
        changed = [name for name, value in self.env.items() if os.environ.get(name) != value]
        is_plain = self.program[0] == "-m" or self.program[0].endswith(".py")
        return is_plain and not any(name.startswith(("PYTHON", "LC_", "LANG")) for name in changed)

    def refusal(self, *arguments, input=""):
        """The one line that a command fails with."""
        done = self.run(*arguments, input=input, status=1)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line

    def terminal(self, *arguments):
        return Terminal(self, arguments)


class Terminal:
    def __init__(self, shell, arguments):
        self._fd, far = pty.openpty()
        command = [sys.executable, "-c", _ON_TERMINAL, *shell.program, *arguments]
        self.process = subprocess.Popen(command, cwd=shell.folder, env=shell.env, stdin=far, stdout=far, stderr=far)
        os.close(far)
        self.raw, self._passed = b"", 0

    @property
    def text(self):
        """All that it has shown, less colours."""
        return _STYLE.sub("", self.raw.decode(errors="ignore"))

    def _read(self, deadline):
        assert select.select([self._fd], [], [], max(0, deadline - time.monotonic()))[0], f"Stuck after:\n{self.text}"
        try:
            more = os.read(self._fd, 65536)
        except OSError:
            more = b""
        self.raw += more
        return more

    def expect(self, *texts):
        """Wait for these, in order, after whatever was last expected."""
        deadline = time.monotonic() + PATIENCE
        for text in texts:
            while (found := self.text.find(text, self._passed)) < 0:
                assert self._read(deadline), f"It ended without {text!r}:\n{self.text}"
            self._passed = found + len(text)

    def type(self, keys, *, after=None):
        if after:
            self.expect(after)
        if "\x03" in keys:
            time.sleep(0.1)  # readline misses a signal that comes between its prompt and its wait.
        os.write(self._fd, keys.encode())

    def status(self):
        deadline = time.monotonic() + PATIENCE
        while self._read(deadline):
            pass
        assert "Traceback" not in self.text, self.text
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
