"""Real Postgres, PgBouncer and Temporal servers, on loopback, with data in temporary folders. The drill uses them."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path


class MissingProgramError(Exception):
    pass


def program(name, package="conda-forge's postgresql and temporalio-cli"):
    """Debian keeps server programs off the PATH."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    if found := shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *debian, "/usr/sbin"])):
        return Path(found).resolve()
    raise MissingProgramError(f"`{name}` is not on the PATH. Install {package}.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="agent-fsm-")), free_port()
        self.process, self.launch = None, {"cwd": self.folder}

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def avoid_root(self):
        """Postgres and PgBouncer refuse to run as root."""
        if os.geteuid() == 0:
            shutil.chown(self.folder, "nobody")
            self.launch["user"] = "nobody"

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, **self.launch)
        give_up = time.monotonic() + 60
        while subprocess.run(self.probe(), capture_output=True, **self.launch).returncode:
            if self.process.poll() is not None or time.monotonic() > give_up:
                raise RuntimeError(f"The server did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.05)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def restart(self, down_for=0.0):
        self.stop()
        time.sleep(down_for)
        self.start()


class Postgres(Server):
    """Stopping it is an immediate shutdown, so each restart is a recovery from a crash."""

    stop_signal = signal.SIGQUIT

    def __init__(self, *, fsync=False):
        self.bin = program("initdb").parent
        super().__init__()
        self.fsync, self.password = fsync, secrets.token_hex(8)

    def prepare(self):
        (self.folder / "password").write_text(self.password)
        self.avoid_root()
        options = ["-U", "agent", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([self.bin / "initdb", "data", *options], check=True, stdout=subprocess.DEVNULL, **self.launch)

    def command(self):
        fsync = [] if self.fsync else ["-F"]
        return [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", *fsync]

    def probe(self):
        return [self.bin / "pg_isready", "-h", "127.0.0.1", "-p", str(self.port), "-U", "agent"]

    def url(self, database="postgres"):
        return f"postgresql://agent:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        execute(self.url(), f"CREATE DATABASE {(name := f'test_{secrets.token_hex(4)}')} {options}")
        return self.url(name)

    def drop_database(self, url):
        execute(self.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


class PgBouncer(Server):
    """A pooler in front of a `Postgres`. The keywords are its settings, such as `pool_mode`."""

    def __init__(self, postgres, **settings):
        self.program = program("pgbouncer", "Debian's pgbouncer")
        super().__init__()
        self.postgres, self.settings = postgres, settings

    def prepare(self):
        own = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings = {**own, "auth_type": "plain", "auth_file": "users", **self.settings}
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.folder / "users").write_text(f'"agent" "{self.postgres.password}"\n')
        self.avoid_root()

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def probe(self):
        return [self.postgres.bin / "pg_isready", "-h", "127.0.0.1", "-p", str(self.port), "-U", "agent"]

    def url(self, direct_url):
        return direct_url.replace(f":{self.postgres.port}/", f":{self.port}/")


def execute(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


class Temporal(Server):
    """The development server, which keeps its state in memory."""

    def __init__(self, *settings):
        self.program, self.settings = program("temporal"), ["frontend.enableServerVersionCheck=false", *settings]
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"
        self.launch["env"] = {"HOME": str(self.folder), "TEMPORAL_VERSION_CHECK_DISABLED": "true"}

    def command(self):
        options = ["--headless", *(f"--dynamic-config-value={setting}" for setting in self.settings)]
        return [self.program, "server", "start-dev", "--ip", "127.0.0.1", "--port", str(self.port), *options]

    def probe(self):
        return [self.program, "operator", "namespace", "describe", "-n", "default", "--address", self.address]
