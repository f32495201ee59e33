"""The public home of the events."""

from agent_fsm.core.events import *  # noqa: F403
