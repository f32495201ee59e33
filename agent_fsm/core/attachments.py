"""An image or a document as the journal knows it: by its hash, with its bytes kept elsewhere."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Self


class _Stored:
    # The store that holds the bytes keeps its way to read them in this slot.
    __slots__ = ("_load",)


@dataclass(frozen=True, slots=True)
class Attachment(_Stored):
    """An image or a file in a conversation. `await attachment.read()` gives its bytes."""

    media_type: str
    """A type such as image/png, application/pdf or text/plain. Text is always UTF-8."""
    hash: str
    """The SHA-256 of the bytes, in hex."""
    size: int
    name: str = ""
    data: bytes | None = field(default=None, repr=False, compare=False)
    """The bytes, until a store has taken them."""
    urls_before: int | None = field(default=None, repr=False, compare=False, kw_only=True)
    """For an image, how many of its message's images that are URLs come before it."""

    @classmethod
    def of(cls, data: bytes, media_type: str, name: str = "") -> Self:
        return cls(media_type, sha256(data).hexdigest(), len(data), name, data)

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    async def read(self) -> bytes:
        if self.data is not None:
            return self.data
        load: Callable[[], Awaitable[bytes]] | None = getattr(self, "_load", None)
        if load is None:
            raise LookupError(f"The bytes of {self.name or self.hash} did not come with it.")
        return await load()

    def keep_in(self, load: Callable[[], Awaitable[bytes]]) -> None:
        """A store has the bytes, and this is how to read them. They leave memory."""
        object.__setattr__(self, "_load", load)
        object.__setattr__(self, "data", None)
