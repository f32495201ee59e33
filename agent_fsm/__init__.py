"""LLM agents as explicit state machines. The public names are listed in `api.py`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent_fsm.api import *  # noqa: F403
else:
    # They load on first use, so that the command line can start without them.

    def __getattr__(name: str) -> object:
        if name in ("errors", "events"):
            return import_module(f"agent_fsm.{name}")
        api = import_module("agent_fsm.api")
        if name not in (*api.__all__, "__all__"):
            raise AttributeError(f"module 'agent_fsm' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *import_module("agent_fsm.api").__all__})
