"""Conversations over HTTP, and the inspector page. Needs the `server` extra."""

from agent_fsm.extras import needs_extra

with needs_extra("server"):
    from agent_fsm.server.access import User
    from agent_fsm.server.app import create_app, create_read_only_app, running

__all__ = ["User", "create_app", "create_read_only_app", "running"]
