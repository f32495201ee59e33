"""Who may call. Without a token it is this machine's programs and the inspector, and never a foreign web page."""

import hmac
import re
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import ip_address

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.server import wire

_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'; trusted-types chart"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-frame-options", b"DENY"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_CHALLENGE = {"www-authenticate": "Bearer"}


@lru_cache(256)
def is_loopback(name: str) -> bool:
    """Whether an address or a host name can only mean this machine. Nothing is looked up: DNS is the attack."""
    try:
        address = ip_address(name)
    except ValueError:
        return name == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, trusted_hosts: Sequence[str], page: bytes) -> None:
        if token is not None and not re.fullmatch("[!-~]+", token):
            raise ConfigurationError("The token must be one word of printable ASCII, as a header can carry no other.")
        if isinstance(trusted_hosts, str):
            raise ConfigurationError(f"trusted_hosts is a list: write trusted_hosts=[{trusted_hosts!r}].")
        self._app, self._token, self._page = app, token and token.encode(), page
        self._trusted = {name.lower() for name in trusted_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path = dict(scope["headers"]), wire.route_path(scope)
        if not self._token and (why := self._why_not_local(scope, headers)):
            return wire.error_response(HTTPException(403, why))
        is_link_to_page = path == "/" and b"origin" not in headers
        if not is_link_to_page and _is_from_foreign_page(headers):
            why = "The request's Origin is another site. A browser may call this server only from its own pages."
            return wire.error_response(HTTPException(403, why))
        if not self._token or path.startswith("/static/"):
            return None
        scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(offered.strip(), self._token):
            return None
        if path == "/":  # A browser shows this body, which holds no data and asks for the token.
            return Response(self._page, 401, _CHALLENGE, "text/html")
        why = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
        return wire.error_response(HTTPException(401, why, _CHALLENGE))

    def _why_not_local(self, scope: Scope, headers: dict[bytes, bytes]) -> str | None:
        host = headers.get(b"host", b"").decode("latin-1").lower()
        name = re.sub(r":\d*$", "", host).strip("[]")
        if name in self._trusted:
            return None
        if not is_loopback(name):
            return f"The Host {host!r} is not loopback. To be reached by any other name, the server needs a token."
        # A mounted app does not know what it is bound to, and any program can write a Host header.
        client = scope.get("client")
        if not (client and is_loopback(client[0])) or b"forwarded" in headers or b"x-forwarded-for" in headers:
            return "The request did not come straight from loopback. To serve any other, the server needs a token."
        return None


def _is_from_foreign_page(headers: dict[bytes, bytes]) -> bool:
    """Browsers send Sec-Fetch-Site to loopback and HTTPS, and it holds even if a proxy has changed the Host."""
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"?").lower()
