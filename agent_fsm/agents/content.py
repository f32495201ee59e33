"""Images and files that a tool returns or a message carries. A source is read at once."""

import base64
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeGuard
from urllib.parse import unquote_to_bytes

lazy from bs4 import UnicodeDammit

from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import well_formed

type Source = str | os.PathLike[str] | bytes

MAX_IMAGE_BYTES = 20 * 2**20
MAX_FILE_BYTES = 50 * 2**20
MAX_NAME_CHARS = 255

_IMAGE_TYPES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF[\0-\xff]{4}WEBP",
}
# Text has none of these. Logs do have bells, backspaces and escapes.
_BINARY = re.compile(r"[\0-\x06]")
_DOCUMENT_URL = re.compile(r"[^?#]*\.(pdf|txt|md|csv|json|docx?|xlsx?)([?#]|$)", re.IGNORECASE)


class _Read(NamedTuple):
    """A source that has been read."""

    data: bytes
    name: str
    label: str
    """What an error calls it."""


class _Content:
    url: str | None = None
    """The http or https URL of an image that the model's server fetches."""
    attachment: Attachment | None = None
    """What is stored, for every other source."""

    def __repr__(self) -> str:
        if self.attachment is None:
            return f"<{type(self).__name__} {str(self.url)[:80]}>"
        name = self.attachment.name or self.attachment.media_type
        return f"<{type(self).__name__} {name}, {self.attachment.size:,} bytes>"


class Image(_Content):
    """A PNG, JPEG, GIF or WebP image of up to 20 MiB, from a path, bytes, or an http, https or data URL."""

    def __init__(self, source: Source, name: str = "") -> None:
        if not _is_web_url(source):
            self.attachment = _image(_read(source, "image", MAX_IMAGE_BYTES, name))
        else:
            _check_size(len(source), MAX_IMAGE_BYTES, "The image's URL")
            self.url = well_formed(source)


class File(_Content):
    """A PDF or a text file of up to 50 MiB, from a path, bytes or a data URL.

    Text may be UTF-8, UTF-16 with a byte order mark, or Windows-1252. It is stored as UTF-8.
    """

    def __init__(self, source: Source, name: str = "") -> None:
        if _is_web_url(source):
            raise InputError(
                f"The file {source[:200]!r} is a URL, which only an image may be. "
                "Download it, and give its path or its bytes."
            )
        self.attachment = _document(_read(source, "file", MAX_FILE_BYTES, name))


def as_content(item: Image | File | Source, name: str = "") -> Image | File:
    """A source is taken for an image or a file by what is in it. An http URL must be an image's."""
    if isinstance(item, Image | File):
        return item
    if _is_web_url(item):
        return File(item) if _DOCUMENT_URL.match(item) else Image(item)
    read = _read(item, "file", MAX_FILE_BYTES, name)
    # The constructors would read the source again.
    content = object.__new__(Image) if _image_type(read.data) else object.__new__(File)
    content.attachment = _image(read) if isinstance(content, Image) else _document(read)
    return content


def split(content: Iterable[Image | File]) -> tuple[tuple[str, ...], tuple[Attachment, ...]]:
    """A message's `images` and `files`: the URLs that a server fetches, and attachments for the rest.

    The attachments are new, because a store takes the bytes out of the one that it is given.
    """
    urls: list[str] = []
    files: list[Attachment] = []
    for item in content:
        if item.attachment:
            files.append(replace(item.attachment, urls_before=len(urls) or None))
        elif item.url:
            urls.append(item.url)
    return tuple(urls), tuple(files)


def _is_web_url(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def _image_type(data: bytes) -> str | None:
    return next((kind for kind, magic in _IMAGE_TYPES.items() if re.match(magic, data)), None)


def _image(read: _Read) -> Attachment:
    _check_size(len(read.data), MAX_IMAGE_BYTES, read.label)
    media_type = _image_type(read.data)
    if media_type is None:
        raise InputError(f"{read.label} is not a PNG, JPEG, GIF or WebP file.")
    return Attachment.of(read.data, media_type, read.name)


def _document(read: _Read) -> Attachment:
    if re.match(rb"(\xef\xbb\xbf)?\s{0,1024}%PDF-", read.data):
        return Attachment.of(read.data, "application/pdf", read.name)
    if _image_type(read.data):
        raise InputError(f"{read.label} is an image. Give it as an Image, not as a File.")
    text = _decode(read.data)
    if _BINARY.search(text):
        raise InputError(
            f"{read.label} is not a PDF or a text file. Save it as PDF, CSV or plain text."
        )
    return Attachment.of(text.encode(), "text/plain", read.name)


def _decode(data: bytes) -> str:
    # It goes by a byte order mark first. Latin-1 takes any bytes, so it never has to guess.
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def _read(source: Source, noun: str, limit: int, name: str = "") -> _Read:
    if not isinstance(name, str):
        raise InputError(f"A file's name must be text, not {type(name).__name__}.")
    label = f"The {noun} {name[:200]!r}" if name else f"The {noun}"
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        elif isinstance(source, str) and source[:5].lower() == "data:":
            # No byte takes more than three characters to write.
            _check_size(len(source) // 3, limit, label)
            data = _read_data_url(source)
        else:
            label = f"The {noun} {str(source)[:200]!r}"
            path = Path(source).expanduser()
            data, name = _read_path(path, limit + 1), name or path.name
    except InputError:
        raise
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).rstrip(".")
        raise InputError(f"{label} can't be read: {cause}.") from error
    _check_size(len(data), limit, label)
    name = re.sub(r"[\0-\x1f\x7f]", "", re.split(r"[/\\]", name)[-1])
    name = name.encode(errors="replace").decode()[-MAX_NAME_CHARS:]
    return _Read(data, name if name.strip(".") else "", label)


def _read_path(path: Path, count: int) -> bytes:
    # Opening a pipe would wait for a writer.
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is a directory, a pipe or a device")
    with path.open("rb") as file:
        return file.read(count)


def _read_data_url(url: str) -> bytes:
    header, comma, body = url.partition(",")
    if not comma:
        raise ValueError("its data URL has no comma")
    data = unquote_to_bytes(body)
    if not header.lower().endswith(";base64"):
        return data
    data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data, validate=True, padded=False)
    except ValueError as error:
        raise ValueError("its data URL is not valid base64") from error


def _check_size(size: int, limit: int, label: str) -> None:
    if size > limit:
        raise InputError(f"{label} is larger than the limit of {limit:,} bytes.")
