"""Stopping a long-running command on Ctrl-C or SIGTERM."""

import asyncio
import os
import signal


def stop_on_signal() -> asyncio.Event:
    """An event that the first signal sets. A second signal ends the process, which to the store is a crash.

    It uses `signal.signal`, as no event loop on Windows has `add_signal_handler`.
    """
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    signalled = False

    def on_signal(number: int, _: object) -> None:
        nonlocal signalled
        if signalled:
            os._exit(128 + number)
        signalled = True
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    return stop
