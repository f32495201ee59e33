"""Reading any value as JSON data, with bounds on cycles, depth and lazy values."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from contextlib import aclosing
from typing import Any

import anyio.from_thread
from pydantic_core import to_json

from agent_fsm.agents.content import File, Image
from agent_fsm.agents.objects import HIDDEN, SECRET_NAME, Record, simplify
from agent_fsm.core.messages import well_formed

_SCALARS = {str, int, float, bool, type(None)}
_MAX_DEPTH = 100
_SECONDS_BETWEEN_PAUSES = 0.01


class Reader:
    """Reads one result. An exception from a lazy value's own code is left to escape."""

    def __init__(self, chars: int, *, on_loop: bool) -> None:
        self.content: list[Image | File] = []
        self.refused: dict[str, None] = {}
        """The names of the types that can't be sent, in order."""
        self.stopped_early = False
        self._chars_left = chars
        self._on_loop = on_loop
        self._parents: set[int] = set()
        self._next_pause = time.monotonic() + _SECONDS_BETWEEN_PAUSES

    async def read(self, value: Any, hide_secrets: bool = False) -> Any:
        if type(value) in _SCALARS:
            value = well_formed(value) if type(value) is str else value
            self._chars_left -= len(to_json(value))
            return value
        if isinstance(value, Image | File):
            self.content.append(value)
            return await self.read(f"[{type(value).__name__}: attachment {len(self.content)}]")
        if id(value) in self._parents:
            return await self.read(f"[The {type(value).__name__} that contains this]")
        if len(self._parents) >= _MAX_DEPTH:
            return await self._refuse(value, " nested this deep")
        try:
            simple = simplify(value)
        except Exception:  # It may come from any method of the object.
            return await self._refuse(value)

        self._parents.add(id(value))
        if isinstance(simple, Record):
            data = await self._read_record(simple, hide_secrets or simple.may_hold_secrets)
        elif type(simple) in _SCALARS or simple is not value:
            data = await self.read(simple, hide_secrets)
        elif type(simple) in (list, tuple):
            self._chars_left -= 1 + len(simple)
            data = [await self.read(item, hide_secrets) for item in simple]
        else:
            data = await self._read_lazy(simple, hide_secrets)
        self._parents.remove(id(value))
        return data

    async def _refuse(self, value: object, reason: str = "") -> Any:
        name = type(value).__name__ + reason
        self.refused[name] = None
        return await self.read(f"[{name}: not sent]")

    async def _read_record(self, record: Record, hide_secrets: bool) -> Any:
        data: dict[str, Any] = {}
        counts: dict[str, int] = {}
        self._chars_left -= 1
        for key, item in record.pairs:
            key = await self.read(key)
            name = key = key if isinstance(key, str) else to_json(key).decode()
            while name in data:  # Columns may share a name.
                counts[key] = counts.get(key, 1) + 1
                name = f"{key} ({counts[key]})"
            is_secret = hide_secrets and SECRET_NAME.search(key)
            data[name] = await self.read(HIDDEN if is_secret else item, hide_secrets)
        return data

    async def _read_lazy(self, source: Any, hide_secrets: bool) -> list[Any]:
        if not self._on_loop and not isinstance(source, Iterable):
            return self._read_on_loop(source, hide_secrets)
        data = []
        self._chars_left -= 1
        async with aclosing(self._items(source)) as items:
            async for item in items:
                if self._chars_left < 0:
                    self.stopped_early = True
                    data.append("[Truncated]")
                    break
                self._chars_left -= 1
                data.append(await self.read(item, hide_secrets))
        return data

    async def _items(self, source: Any) -> AsyncGenerator[Any]:
        """A generator is closed here, so that its clean-up runs where it did."""
        if self._on_loop and isinstance(source, AsyncIterable):
            try:
                async for item in source:
                    yield item
                    await self._pause()
            finally:
                if isinstance(source, AsyncGenerator):
                    await source.aclose()
        else:
            try:
                for item in source:
                    yield item
                    await self._pause()
            finally:
                if isinstance(source, Generator):
                    source.close()

    async def _pause(self) -> None:
        """Let other tasks run, and the tool's timeout act."""
        if self._on_loop and time.monotonic() > self._next_pause:
            await asyncio.sleep(0)
            self._next_pause = time.monotonic() + _SECONDS_BETWEEN_PAUSES

    def _read_on_loop(self, source: Any, hide_secrets: bool) -> list[Any]:
        """Read an async iterator that a sync tool returned, on the loop that started its thread."""
        self._on_loop = True
        try:
            return anyio.from_thread.run(self._read_lazy, source, hide_secrets)
        except anyio.NoEventLoopError:
            return asyncio.run(self._read_lazy(source, hide_secrets))
        finally:
            self._on_loop = False
