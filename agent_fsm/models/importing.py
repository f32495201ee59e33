"""Importing the OpenAI SDK in a quarter of its usual time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@cache
def load_sdk() -> Any:
    """Our module `sdk`, with all that it needs."""
    with _collector_paused():
        with _lazy_types():
            import openai  # noqa: F401
        from agent_fsm.models import sdk
    return sdk


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It would search the new objects again and again, and none is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
            gc.collect(1)


@contextmanager
def _lazy_types() -> Iterator[None]:
    """We use none of the 570 modules of `openai.types`. They still load if the application touches one."""
    if sys.get_lazy_imports() != "normal" or sys.get_lazy_imports_filter():  # The application has its own policy.
        yield
        return
    sys.set_lazy_imports_filter(_is_of_types)
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)


def _is_of_types(importer: str | None, name: str, fromlist: tuple[str, ...] | None) -> bool:
    is_types = name.startswith("openai.types") or (name, fromlist) == ("openai", ("types",))
    return is_types and f"{importer}.".startswith("openai.")
