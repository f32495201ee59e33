"""Everything that touches the OpenAI SDK. It is slow to import, so `load_sdk` does that at the first call."""

import errno
import os
import socket
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote

import aiohttp
import httpx2
import openai

from agent_fsm.core.errors import ConfigurationError, ModelError, TransientModelError
from agent_fsm.models.data import parse
from agent_fsm.models.faults import Complaint

MAX_ERROR_BYTES = 2**20
# Many servers drop a connection after five idle seconds. Letting go sooner avoids sending on one as it closes.
_LIMITS = httpx2.Limits(max_connections=0, keepalive_expiry=4)
_STALE_SECONDS = 0.15
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}  # The second is for macOS.
_HEADERS = {
    "Accept": "text/event-stream, application/json",
    "Accept-Encoding": "gzip, deflate",
    "Content-Type": "application/json",
}
_NETWORK_PACKAGES = ("httpx2", "httpx", "httpcore2", "aiohttp")


@lru_cache(maxsize=1)
def _certificates(*variables: str | None) -> ssl.SSLContext:
    """Loading them costs as much as thirty calls, so clients share them until the variables change."""
    return httpx2.create_ssl_context()


class _Http(openai.DefaultAioHttpClient):
    def build_request(self, method: str, url: httpx2.URL | str, **given: Any) -> httpx2.Request:
        """The SDK has settled the headers, and the body is bytes. The stock method would go over both again."""
        body, params, headers = given.get("content", b""), given.get("params"), given.get("headers")
        request = httpx2.Request(method, url, params=params, headers=headers, stream=httpx2.ByteStream(body))
        request.headers["Content-Length"] = str(len(body))
        request.read()
        return request


class Client(openai.AsyncOpenAI):
    """Sends only the headers that it is given, unless it is `ambient`: meant for the SDK's environment variables."""

    def __init__(
        self, url: str, query: Mapping[str, str], headers: Mapping[str, str], *, ambient: bool, direct: bool
    ) -> None:
        try:
            http = _Http(
                limits=_LIMITS,
                event_hooks={"response": [_cap_error_body]},
                verify=_certificates(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
                trust_env=not direct,
                timeout=None,  # The transport's own would set a timer for each read.
            )
        except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
            raise ConfigurationError(
                f"The proxy or certificate settings can't be used ({type(error).__name__}). "
                "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY, NO_PROXY, SSL_CERT_FILE and SSL_CERT_DIR."
            ) from None
        super().__init__(api_key="unused", base_url=url, default_query=query, http_client=http, timeout=None)
        self.api_key, self.admin_api_key = "", None
        self._ambient = ambient
        self.root = url
        sent = {"Authorization": openai.omit, "X-Stainless-Retry-Count": openai.omit, **headers}
        follow = False if "x-api-key" in headers else None  # A redirect would take that header to any server.
        # The SDK deep-copies the default of each option that is left out.
        self.options: Any = {"max_retries": 0, "headers": sent, "timeout": None, "security": {}, "params": {}}
        self.options |= {"post_parser": openai.not_given, "follow_redirects": follow, "extra_json": None}
        self.options["idempotency_key"] = "unsent"  # It would make a UUID for each request, and never send it.

    @cached_property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        inherited = super().default_headers if self._ambient else {}
        kept = {name: value for name, value in inherited.items() if not name.startswith("X-Stainless-")}
        return {"User-Agent": f"agent-fsm openai/{openai.__version__}", **kept, **_HEADERS}


class _Capped(httpx2.AsyncByteStream):
    """The start of a body. A status still means something when its body is endless or cut."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = MAX_ERROR_BYTES
        chunks: Any = aiter(self._stream)
        try:
            with suppress(httpx2.TransportError):
                while room > 0 and (chunk := await anext(chunks, None)):
                    room -= len(chunk)
                    yield chunk
        finally:
            await chunks.aclose()

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _cap_error_body(response: httpx2.Response) -> None:
    if response.status_code >= 300 and isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _Capped(response.stream)


async def post(
    client: openai.AsyncOpenAI, path: str, model: str, body: bytes, *, may_be_stale: bool
) -> httpx2.Response:
    options: Any = {"max_retries": 0, "security": {"bearer_auth": True}}
    if isinstance(client, Client):
        path, options = client.root + path, client.options  # A whole URL saves the SDK two parses.
    elif isinstance(client, openai.AsyncAzureOpenAI) and path != "/responses":
        # The SDK finds the deployment in a body that it serialises itself, and ours is already bytes.
        path = path if "/deployments" in client.base_url.path else f"/deployments/{quote(model, safe='')}{path}"
    # llama.cpp promises keep-alive and then hangs up, so a call that follows at once is written to a dead connection.
    for last_try in (False, False, True):
        sent = time.monotonic()
        try:
            return await client.post(path, cast_to=httpx2.Response, content=body, stream=True, options=options)
        except openai.APIConnectionError as error:
            at_once = time.monotonic() - sent < _STALE_SECONDS
            if last_try or not (may_be_stale and at_once and any(map(_is_hang_up, _causes(error)))):
                raise
    raise AssertionError("the last try returns or raises")


def _is_hang_up(error: BaseException) -> bool:
    reset = isinstance(error, OSError) and error.errno in (errno.ECONNRESET, errno.EPIPE)
    return reset or isinstance(error, ConnectionResetError | aiohttp.ServerDisconnectedError)


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
        if isinstance(cause, OSError) and cause.errno:
            break
    return causes


def chunks(response: httpx2.Response) -> Any:
    """An async generator of the body, which skips the decoding layers when there is nothing to decode."""
    if "content-encoding" in response.headers or response.is_stream_consumed:
        return response.aiter_bytes()
    return aiter(response.stream)  # type: ignore[arg-type]


def probe(response: httpx2.Response) -> None:
    """Turn on TCP keep-alive, so that the system ends a silent connection whose far end has gone.

    The SDK's transport ignores socket options, so this reaches into it. With another transport it does nothing.
    """
    stream: Any = response.stream
    with suppress(AttributeError, OSError):
        connection = stream._stream._aiohttp_response.connection.transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def complaint(error: Exception) -> Complaint | None:
    """What the server said, if the error is a refusal by status."""
    if not isinstance(error, openai.APIStatusError):
        return None
    response = error.response
    try:
        content = response.content[:MAX_ERROR_BYTES]
    except RuntimeError:  # Closed unread.
        content = b""
    return Complaint(parse(content) or content.decode(errors="replace"), response.status_code, response.headers)


def connection_error(error: Exception, *, answered: bool) -> ModelError:
    causes = _causes(error)
    reason = next((str(cause) for cause in reversed(causes) if str(cause)), type(error).__name__)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return ModelError(f"Its certificate was refused: {reason}. To trust a private authority, set SSL_CERT_FILE.")
    if not isinstance(error, OSError | openai.APIConnectionError) and (
        type(error).__module__.partition(".")[0] not in _NETWORK_PACKAGES
    ):
        return ModelError(f"The client failed with {type(error).__name__}: {error}")
    if answered:
        return TransientModelError(f"The connection was lost during the answer: {reason}")
    return TransientModelError(f"No answer: {reason}. Check that the server is running and that the URL is right.")
