"""Turns Ollama's silent loss of history into a ContextOverflowError.

On Chat Completions, Ollama drops the oldest messages until the rest fit, and has no field to stop
that. Its own `/api/chat` refuses instead when given `truncate: false`. So a request that may not
fit goes there first, for one token. Ollama keeps the prompt that it has read, so the real call does
not read it again. `/api/ps` has the size that a model was loaded with, where `/api/show` has only
the size that it was trained for.
"""

import asyncio
from enum import Enum, auto
from typing import Any

lazy import httpx2

from agent_fsm.core.errors import ContextOverflowError, ModelError, TransientModelError
from agent_fsm.core.messages import Usage
from agent_fsm.models.data import Json, as_object, as_objects, as_text, parse, serialise
from agent_fsm.models.endpoint import Endpoint
from agent_fsm.models.importing import load_sdk
from agent_fsm.models.pool import Pool

_TEMPLATE_TOKENS = 1024
"""Room for what a model's template adds to a request."""


def is_cloud_model(name: str) -> bool:
    """Whether Ollama passes calls to it on to its paid service."""
    return name.endswith((":cloud", "-cloud"))


class Server(Enum):
    UNKNOWN = auto()
    OLLAMA = auto()
    OTHER = auto()
    """Ollama's cloud, which refuses by itself, or a gateway that hides Ollama's own API."""


class OllamaCheck:
    """Checks one model's calls, once its server is known to be Ollama."""

    def __init__(self, endpoint: Endpoint, name: str, timeout: float) -> None:
        self._endpoint, self._name, self._timeout = endpoint, name, timeout
        is_hosted = is_cloud_model(name) or endpoint.host == "ollama.com"
        self._server = Server.OTHER if is_hosted else Server.UNKNOWN

    def enable(self) -> None:
        if self._server is Server.UNKNOWN:
            self._server = Server.OLLAMA

    async def before(self, body: bytes) -> bool:
        """Raise if a Chat Completions request does not fit. Return whether it was checked."""
        if self._server is not Server.OLLAMA:
            return False
        size = await self._context_size()
        # A token is at least one byte.
        if self._server is not Server.OLLAMA or (size and len(body) + _TEMPLATE_TOKENS <= size):
            return True
        try:
            await self._send("/api/chat", serialise(_trial(as_object(parse(body)))))
        except ContextOverflowError:
            raise _overflow("The request does", size or await self._context_size()) from None
        except ModelError as error:
            if isinstance(error, TransientModelError) and error.status in (None, 429, 503):
                raise
            # Only the trial may be at fault. If not, the real call will say what is.
            if size and len(body) // 4 > size and b'"image_url"' not in body:
                raise _overflow("By our estimate, the request does", size) from None
        return True

    async def after(self, body: bytes, usage: Usage, *, was_checked: bool) -> None:
        """Raise if history was dropped for an answer. Ollama also drops it to make room as it writes."""
        if self._server is not Server.OLLAMA:
            return
        if not was_checked:
            await self.before(body)
        size = await self._context_size()
        if size and (usage.total_tokens or 0) > size:
            raise _overflow("The request and its answer do", size)

    async def _context_size(self) -> int | None:
        """None if the model is not loaded. It is asked each time, as any client can have it reloaded."""
        if self._server is not Server.OLLAMA:
            return None
        try:
            loaded = (await self._send("/api/ps")).get("models")
        except ModelError as error:
            if error.status in (403, 404, 405, 501):
                self._server = Server.OTHER
            return None
        names = self._name.lower(), f"{self._name.lower()}:latest"
        for model in as_objects(loaded):
            size = model.get("context_length")
            if as_text(model.get("name")).lower() in names and type(size) is int:
                return size
        return None

    async def _send(self, path: str, body: bytes | None = None) -> Json:
        sdk, endpoint = load_sdk(), self._endpoint
        client = endpoint.ready_client or await (await Pool.current()).client(endpoint, endpoint.make_client)
        url = endpoint.url.removesuffix("/v1") + path
        options: Any = client.options if isinstance(client, sdk.Client) else {"max_retries": 0}
        try:
            async with asyncio.timeout(self._timeout):
                if body is None:
                    response = await client.get(url, cast_to=httpx2.Response, options=options)
                else:
                    response = await client.post(url, cast_to=httpx2.Response, content=body, options=options)
        except TimeoutError:
            raise TransientModelError(f"The server sent nothing for {self._timeout:g} s.") from None
        except Exception as error:
            complaint = sdk.complaint(error)
            # With no response, the real call will fail too, and can tell an outage from a wrong URL.
            raise (complaint.error() if complaint else ModelError("No answer.")) from None
        return as_object(parse(response.content))


def _overflow(subject: str, size: int | None) -> ContextOverflowError:
    context = f"context of {size:,} tokens" if size else "context"
    return ContextOverflowError(
        f"{subject} not fit Ollama's {context}. "
        "To raise it, start Ollama with OLLAMA_CONTEXT_LENGTH, or give the model a num_ctx."
    )


def _trial(request: Json) -> Json:
    """A Chat Completions request in Ollama's own form, which asks for one token."""
    trial = {
        "model": request["model"],
        "messages": [_message(message) for message in request["messages"]],
        "tools": request.get("tools", []),
        "truncate": False,
        "stream": False,
        "options": {"num_predict": 1},
    }
    if effort := request.get("reasoning_effort"):
        trial["think"] = effort != "none" and effort
    return trial


def _message(message: Json) -> Json:
    content = message.get("content")
    parts = as_objects(content)
    urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
    functions = [call["function"] for call in as_objects(message.get("tool_calls"))]
    return {
        "role": message["role"],
        "content": as_text(content) or "\n".join(part["text"] for part in parts if "text" in part),
        "thinking": as_text(message.get("reasoning")),
        "images": [url.partition(",")[2] for url in urls if url.startswith("data:")],
        "tool_calls": [
            {"function": {"name": function["name"], "arguments": parse(function["arguments"].encode())}}
            for function in functions
        ],
    }
