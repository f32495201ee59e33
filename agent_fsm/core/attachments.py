"""An image or a document as the journal knows it: by its hash, with its bytes kept elsewhere."""

from base64 import b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Self


class _Stored:
    # Each conversation that holds the bytes keeps its way to read them in this slot.
    __slots__ = ("_loads",)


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

    @property
    def is_stored(self) -> bool:
        return bool(self._places)

    async def read(self) -> bytes:
        """The bytes, from any conversation that still has them. Raise StoreError if none has."""
        data = self.data
        if data is not None:
            return data
        if not self.is_stored:
            raise LookupError(f"The bytes of {self.name or self.hash} did not come with it.")
        *earlier, latest = self._places
        for load in earlier:
            with suppress(Exception):  # That conversation is deleted, or its store is closed.
                return await load()
        return await latest()

    def keep_in(self, load: Callable[[], Awaitable[bytes]]) -> None:
        """A store has the bytes, and this is how to read them. They leave memory.

        Earlier places are kept: a conversation may share this object with its copy, and either may be deleted.
        """
        object.__setattr__(self, "_loads", (*self._places, load))
        object.__setattr__(self, "data", None)

    @property
    def _places(self) -> tuple[Callable[[], Awaitable[bytes]], ...]:
        return getattr(self, "_loads", ())

    def __copy__(self) -> Self:
        """A copy can read the bytes too, and storing it leaves the original as it is."""
        copy = replace(self)
        object.__setattr__(copy, "_loads", self._places)
        return copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(data).decode()}"
