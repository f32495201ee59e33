"""An event loop in a thread of its own, for work that must outlast the caller's loop."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

_PAUSE_SECONDS = 5
"""How long a fork waits for a loop that something is blocking."""
_inherited: list[object] = []


def after_fork(callback: Callable[[], None]) -> None:
    """Call this in each forked child, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def keep_inherited(*objects: object) -> None:
    """Keep a parent process's objects alive in a forked child. Their cleanup would close the parent's connections."""
    _inherited.extend(objects)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class LoopThread:
    """Starts on first use, and runs until the process ends. A forked child starts its own."""

    def __init__(self, name: str, new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop) -> None:
        self._name = name
        self._new_loop = new_loop
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.RLock()  # A finalizer may submit work while this is held.
        self._resumes: dict[int, threading.Event] = {}
        """For each thread that is forking, what lets the loop go on."""
        after_fork(self._forget)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = self._start()
            return self._loop

    @property
    def has_started(self) -> bool:
        return self._loop is not None

    def owns(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        return loop is not None and loop is self._loop

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on the loop, from any thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = self._new_loop()
        running = threading.Event()
        loop.call_soon(running.set)
        threading.Thread(target=loop.run_forever, name=self._name, daemon=True).start()
        running.wait()
        if hasattr(os, "register_at_fork"):  # Hooks that are added last run first, before any takes a lock.
            os.register_at_fork(before=self._pause, after_in_parent=self._resume)
        return loop

    def _pause(self) -> None:
        """Stop between two callbacks, so that a child inherits no lock or half-imported module from here."""
        if self._loop is None or self.owns(running_loop()) or threading.get_ident() in self._resumes:
            return
        paused, resumed = threading.Event(), threading.Event()
        self._resumes[threading.get_ident()] = resumed

        def pause() -> None:
            paused.set()
            resumed.wait()

        self._loop.call_soon_threadsafe(pause)
        paused.wait(_PAUSE_SECONDS)

    def _resume(self) -> None:
        if resumed := self._resumes.pop(threading.get_ident(), None):
            resumed.set()

    def _forget(self) -> None:
        keep_inherited(self._loop)
        self._loop = None
        self._resumes = {}
        self._starting = threading.RLock()
