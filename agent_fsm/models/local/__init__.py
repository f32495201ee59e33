"""A real model in this process, with no key and no server to run."""

from agent_fsm.models.local.model import LocalModel

__all__ = ["LocalModel"]
