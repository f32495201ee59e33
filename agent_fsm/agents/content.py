"""Images and files that a tool returns or a message carries."""

import base64
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import InputError

Source: TypeAlias = str | os.PathLike[str] | bytes

_MAGIC = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF": "application/pdf",
}


class File:
    """A PDF or a text file, from a path, bytes or a data URL."""

    url: str | None = None
    attachment: Attachment | None = None

    def __init__(self, source: Source, *, name: str = "") -> None:
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            self.url = source
            return
        if isinstance(source, str) and source.startswith("data:"):
            source = base64.b64decode(source.partition(",")[2])
        elif not isinstance(source, bytes):
            try:
                name, source = name or Path(source).name, Path(source).read_bytes()
            except OSError as error:
                raise InputError(f"{source!r} can't be read.") from error
        kind = next(
            (kind for magic, kind in _MAGIC.items() if source.startswith(magic)), "text/plain"
        )
        self.attachment = Attachment.of(source, kind, name)


class Image(File):
    """A PNG, JPEG, GIF or WebP image, from a path, bytes, or an http, https or data URL."""


def as_content(item: Image | File | Source) -> Image | File:
    """A source is taken for an image or a file by what is in it."""
    return item if isinstance(item, File) else File(item)


def split(content: Iterable[Image | File]) -> tuple[tuple[str, ...], tuple[Attachment, ...]]:
    """A message's `images` and `files`: the URLs that a server fetches, and new attachments for the rest."""
    items = list(content)
    urls = tuple(item.url for item in items if item.url)
    return urls, tuple(
        Attachment(*(getattr(a, f) for f in Attachment.__match_args__))
        for i in items
        if (a := i.attachment)
    )
