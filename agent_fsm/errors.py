"""The public home of the errors."""

from agent_fsm.core.errors import *  # noqa: F403
