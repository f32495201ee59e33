"""From words on the command line to an Agent and a Store."""

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from agent_fsm.agents.agent import Agent
from agent_fsm.core.errors import AgentError, ConfigurationError, StoreError
from agent_fsm.models.providers import PROVIDERS
from agent_fsm.runtime.archive import Archive
from agent_fsm.runtime.host import AgentHost
from agent_fsm.stores.base import Store
from agent_fsm.stores.postgres import PostgresStore
from agent_fsm.stores.sqlite import SQLiteStore

Access = Literal["read", "write", "create"]

_LIBRARIES = ("<", str(Path(__file__).parents[1]) + os.sep, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def load_agent(target: str) -> Agent[Any]:
    """The Agent that `module:name` or `path.py:name` names. The name defaults to `agent`."""
    source, colon, name = target.rpartition(":")
    if not colon or name.endswith(".py"):
        source, name = target, "agent"
    if target.partition(":")[0] in (*PROVIDERS, "local") and not Path(f"{source}.py").exists():
        raise ConfigurationError(f"{target!r} is a model, not module:agent. Pass it as --model {target}.")
    module = _import(source)
    if isinstance(found := getattr(module, name, None), Agent):
        return found
    agents = [f"{source}:{key}" for key, value in vars(module).items() if isinstance(value, Agent)]
    fault = f"{source}:{name} is a {type(found).__name__}, not an Agent" if found else f"{source} has no {name!r}"
    raise ConfigurationError(f"{fault}. " + (f"Try {' or '.join(agents)}." if agents else "It defines no Agent."))


def _import(source: str) -> ModuleType:
    is_path = source.endswith(".py")
    if is_path and not Path(source).is_file():
        raise ConfigurationError(f"There is no file {source}.")
    if not is_path and not all(part.isidentifier() for part in source.split(".")):
        raise ConfigurationError(f"{source!r} names no module. Write module:agent, or path/to/file.py:agent.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for the command's result.
            return _run_file(Path(source).resolve()) if is_path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not is_path and f"{source}.".startswith(f"{error.name}."):
            raise ConfigurationError(f"There is no module {source!r} in {Path.cwd()}, or installed.") from error
        raise ConfigurationError(explain(error)) from error


def _run_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # As for a script, so that it finds the modules beside it.
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader, "a .py file always has a loader"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def explain(error: BaseException) -> str:
    """An exception, after the last place in the user's own code that it passed through."""
    what = str(error) if isinstance(error, AgentError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, frame.lineno) for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    if isinstance(error, SyntaxError) and error.filename:
        what, places = f"{type(error).__name__}: {error.msg}", [(error.filename, error.lineno)]
    if not places:
        return what
    file, line = places[-1]
    return f"{file.removeprefix(f'{Path.cwd()}{os.sep}')}:{line}: {what}"


def named_store(location: str | None) -> str | None:
    """Where the user has said that conversations are kept, if they have."""
    return (os.environ.get("AGENT_FSM_STORE") or None) if location is None else location


def open_store(location: str | None, access: Access) -> Store:
    """The Store that `--store` names, or else AGENT_FSM_STORE, or else the one in the user's data folder."""
    if (location := named_store(location)) is None:
        from platformdirs import user_data_path

        location = str(user_data_path("agent-fsm", appauthor=False) / "conversations.db")
    if "://" in location or "password=" in location:  # Neither is a path, and an error must not quote them as one.
        return PostgresStore(location, read_only=access == "read")
    store = SQLiteStore(location, read_only=access == "read")
    if access != "create" and not store.path.exists():
        raise StoreError(f"There is no store at {store.path}. `agent-fsm chat --conversation ID` starts one.")
    return store


@asynccontextmanager
async def open_archive(location: str | None, access: Access) -> AsyncIterator[Archive]:
    async with aclosing(open_store(location, access)) as store:
        yield Archive(store)


def open_host(agent: Agent[Any], store: str | None, temporal: str | None) -> AgentHost[Any]:
    """A host on the store that is named, or else in memory. With `temporal`, its turns run on workers."""
    if temporal is not None:
        from agent_fsm.integrations.temporal import TemporalHost

        return TemporalHost(agent, store=open_postgres(store), temporal=temporal)
    return AgentHost(agent, store=None if named_store(store) is None else open_store(store, "create"))


def open_postgres(location: str | None) -> PostgresStore:
    if named_store(location) is None or not isinstance(store := open_store(location, "create"), PostgresStore):
        raise ConfigurationError("--temporal needs Postgres. Name it with --store or AGENT_FSM_STORE: postgresql://...")
    return store
