"""Importing the optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from agent_fsm.core.errors import MissingExtraError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the '{extra}' extra ({error.name} is not installed). "
            f'In a clone of agent_fsm, run: pip install ".[{extra}]"'
        ) from error
