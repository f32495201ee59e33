"""`agent-fsm worker`."""

import asyncio
import logging
import sys

from agent_fsm.cli.loading import load_agent, open_postgres
from agent_fsm.cli.signals import stop_on_signal
from agent_fsm.cli.terminal import Screen
lazy from agent_fsm.integrations.temporal import TemporalWorker


def run_worker(target: str, temporal: str, store: str | None, heartbeat: float) -> None:
    """Run the turns that Temporal hands out, until SIGINT or SIGTERM."""
    worker = TemporalWorker(load_agent(target), store=open_postgres(store), temporal=temporal, heartbeat=heartbeat)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")  # Unless the agent's module has done so.
    screen = Screen(sys.stderr)

    async def work() -> None:
        async with worker:
            stop = stop_on_signal()
            screen.say(f"Working for {target}. Ctrl-C stops.")
            await stop.wait()
            screen.say("Finishing the turns that are running. Ctrl-C again leaves them to another worker.")

    asyncio.run(work())
