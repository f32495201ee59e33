"""Conversations on many machines. Temporal decides which worker runs a turn, and Postgres holds the journal.

A client appends an input and signals the conversation's workflow. For as long as the conversation has work, that
runs one activity for each turn, and a worker may take a turn only while its attempt is Temporal's current one.
"""

from agent_fsm.extras import needs_extra

with needs_extra("temporal"):
    from agent_fsm.integrations.temporal.client import TemporalHost
    from agent_fsm.integrations.temporal.worker import TemporalWorker

__all__ = ["TemporalHost", "TemporalWorker"]
