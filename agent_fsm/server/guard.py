"""Who may call: the operator, the application's users, and no web page but those that are named."""

import hmac
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_address

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.server import wire
from agent_fsm.server.access import SCOPE_KEY, Identify, User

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
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?")
_CHALLENGE = {"www-authenticate": "Bearer"}


@lru_cache(256)
def is_loopback(name: str) -> bool:
    """Whether an address or a host name can only mean this machine. Nothing is looked up: DNS is the attack."""
    try:
        address = ip_address(name)
    except ValueError:
        return name == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@dataclass(frozen=True)
class Rules:
    token: str | None
    trusted_hosts: Sequence[str]
    identify: Identify | None = None
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch("[!-~]+", self.token):
            raise ConfigurationError("The token must be one word of printable ASCII, as a header can carry no other.")
        for name, given in (("trusted_hosts", self.trusted_hosts), ("origins", self.origins)):
            if isinstance(given, str):
                raise ConfigurationError(f"{name} is a list: write {name}=[{given!r}].")
        if not (self.identify is None or callable(self.identify)):
            raise ConfigurationError(f"identify is a function of a request, not {self.identify!r}.")


def _as_browsers_send(origin: str) -> str:
    plain = str(origin).lower().removesuffix("/")
    if not _ORIGIN.fullmatch(plain):
        raise ConfigurationError(
            f"{origin!r} is not an origin. Name each site in full, with no path or wildcard, "
            "as in https://app.example.com or http://localhost:5173."
        )
    return plain.removesuffix({"http": ":80", "https": ":443"}.get(plain.partition(":")[0], ""))


class Guard:
    """Refuses a request, or notes in its scope which user it is from. None is the operator."""

    def __init__(self, app: ASGIApp, rules: Rules, page: bytes) -> None:
        self._app, self._page = app, page
        self._token, self._identify = rules.token and rules.token.encode(), rules.identify
        self._trusted = {name.lower() for name in rules.trusted_hosts}
        self._origins = [_as_browsers_send(origin) for origin in rules.origins]
        self._with_cors = CORSMiddleware(
            self._admit,
            self._origins,
            allow_methods=["GET", "POST", "PATCH", "DELETE"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["retry-after", "x-journal-end", "x-vercel-ai-ui-message-stream"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._is_from_named_origin(scope):
            await self._with_cors(scope, receive, send_with_headers)
        else:
            await self._admit(scope, receive, send_with_headers)

    def _is_from_named_origin(self, scope: Scope) -> bool:
        return bool(self._origins) and Headers(scope=scope).get("origin") in self._origins

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            refusal = await self._refusal(scope)
        except HTTPException as error:  # `identify` may raise one too.
            refusal = wire.error_response(error)
        await (refusal or self._app)(scope, receive, send)

    async def _refusal(self, scope: Scope) -> Response | None:
        headers, path = dict(scope["headers"]), wire.route_path(scope)
        has_credentials = self._token or self._identify
        if not has_credentials and (why := self._why_not_local(scope, headers)):
            raise HTTPException(403, why)
        is_link_to_page = path == "/" and b"origin" not in headers
        if not (is_link_to_page or self._is_from_named_origin(scope)) and _is_from_foreign_page(headers):
            why = "The request's Origin is another site, and not one that this server was told to admit."
            raise HTTPException(403, why)
        is_inspector = path == "/" or path.startswith("/static/")
        if not has_credentials or self._has_token(headers):
            scope[SCOPE_KEY] = None
        elif self._token and is_inspector:
            # The page and its files hold no data. A browser shows the page, which asks for the token.
            return Response(self._page, 401, _CHALLENGE, "text/html") if path == "/" else None
        elif self._identify:
            scope[SCOPE_KEY] = await _user(self._identify, Request(scope))
            if is_inspector:
                raise HTTPException(403, "The inspector is for the operator alone.")
        else:
            why = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, why, _CHALLENGE)
        return None

    def _has_token(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
        if not self._token or scheme.lower() != b"bearer":
            return False
        return hmac.compare_digest(offered.strip(), self._token)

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


async def _user(identify: Identify, request: Request) -> User:
    """A plain function may block on a database, so it gets a thread."""
    is_async = inspect.iscoroutinefunction(identify)
    found: object = identify(request) if is_async else await run_in_threadpool(identify, request)
    if inspect.isawaitable(found):
        found = await found
    if found is None or found == "":
        raise HTTPException(401, "You are not signed in.", _CHALLENGE)
    if not isinstance(found, User | str):
        kind = type(found).__name__
        raise TypeError(f"identify must return a User, a user's id as text, or None, not a {kind}.")
    return found if isinstance(found, User) else User(found)


def _is_from_foreign_page(headers: dict[bytes, bytes]) -> bool:
    """Browsers send Sec-Fetch-Site to loopback and HTTPS, and it holds even if a proxy has changed the Host."""
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"?").lower()
