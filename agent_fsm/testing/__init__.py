"""For testing agents without a model, a network or a wait."""

from agent_fsm.testing.clock import FakeClock
from agent_fsm.testing.scripted import ScriptedModel, ScriptError, call

__all__ = ["FakeClock", "ScriptError", "ScriptedModel", "call"]
