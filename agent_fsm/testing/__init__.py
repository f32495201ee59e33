"""For testing agents without a model, a network or a wait."""

from agent_fsm.coverage import Coverage
from agent_fsm.replay.player import replay
from agent_fsm.replay.report import Divergence, Replay
from agent_fsm.testing.clock import FakeClock
from agent_fsm.testing.scripted import ScriptedModel, ScriptError, call
from agent_fsm.testing.sweep import SweepError, fault_sweep

__all__ = [
    "Coverage",
    "Divergence",
    "FakeClock",
    "Replay",
    "ScriptError",
    "ScriptedModel",
    "SweepError",
    "call",
    "fault_sweep",
    "replay",
]
