"""Keeping keys and passwords out of what is said about a server."""

import re
from collections.abc import Iterable
from urllib.parse import SplitResult, urlsplit

from agent_fsm.core.messages import well_formed

_MAX_READ = 20_000
_MAX_SHOWN = 600


def split_http_url(url: str) -> SplitResult | None:
    """None if it is not one. Don't quote it then: there is no telling which part of it is a password."""
    try:
        parts = urlsplit(url)
        return parts if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 else None
    except ValueError:
        return None


def origin_of(parts: SplitResult) -> str:
    """A URL's scheme, host and port."""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def safe_line(text: str, secrets: Iterable[str | None]) -> str:
    """A server's or a library's words as one short line, with no secret and no control character."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A placeholder such as "x" is hidden only where it stands alone.
        text = re.sub(re.escape(secret) if len(secret) > 7 else rf"\b{re.escape(secret)}\b", "***", text)
    line = " ".join("".join(c if c.isprintable() else " " for c in well_formed(text[:_MAX_READ])).split())
    return line if len(line) <= _MAX_SHOWN else line[:_MAX_SHOWN] + "…"
