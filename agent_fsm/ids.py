"""Random ids."""

import os
import string

_ALPHABET = ((string.ascii_letters + string.digits).encode() * 5)[:256]


def new_id(length: int = 12) -> str:
    """Letters and digits, from a source that an application's `random.seed` can't make repeat."""
    return os.urandom(length).translate(_ALPHABET).decode()


def new_call_id() -> str:
    """An id in the one form that every server accepts: Mistral insists on nine letters and digits."""
    return new_id(9)
