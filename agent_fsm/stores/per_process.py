"""Keeping a forked child away from the threads, connections and locks of its parent."""

import os
import threading
from collections.abc import Callable

from agent_fsm.loop_thread import after_fork

type ProcessKey = tuple[int, int]

_ancestors = 0


@after_fork
def _count_ancestor() -> None:
    global _ancestors
    _ancestors += 1


def this_process() -> ProcessKey:
    """What tells this process from those that it was forked from. The id alone may be that of a dead ancestor."""
    return os.getpid(), _ancestors


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Call `before` ahead of each fork, and `after` in both processes, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def fork_safe_lock() -> threading.RLock:
    """A lock that a fork waits for, so that the child finds it free. It lasts as long as the process."""
    lock = threading.RLock()
    around_fork(lock.acquire, lock.release)
    return lock


class PerProcess[T]:
    """A value that each process makes for itself, on first use. Any thread may ask for it."""

    __slots__ = ("_make", "_values")

    def __init__(self, make: Callable[[], T]) -> None:
        """`make` must start nothing: if two threads call it at once, one result is dropped."""
        self._make = make
        self._values: dict[ProcessKey, T] = {}

    def get(self) -> T:
        process = this_process()
        if process in self._values:
            return self._values[process]
        return self._values.setdefault(process, self._make())

    def pop(self) -> T | None:
        """Take this process's value away, if it has made one."""
        return self._values.pop(this_process(), None)
