"""Where a model is served and who is asking: the URL, the credentials, and messages that give neither away."""

import os
import re
from base64 import b64encode
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

from agent_fsm.core.errors import AuthenticationError, ConfigurationError
from agent_fsm.core.messages import well_formed

if TYPE_CHECKING:
    from openai import AsyncOpenAI

OPENAI_URL = "https://api.openai.com/v1"
_MAX_MESSAGE = 600


def ambient_url() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").strip() or OPENAI_URL


class Endpoint:
    def __init__(self, base_url: str | None, api_key: str | None, client: "AsyncOpenAI | None") -> None:
        if client is not None:
            if base_url is not None or api_key is not None:
                raise ConfigurationError("A ready client has its own URL and key. Pass client= or those, not both.")
            if not hasattr(client, "__aenter__") or not hasattr(client, "post"):
                raise ConfigurationError(f"client= takes an openai.AsyncOpenAI, not {type(client).__name__}.")
            base_url = str(client.base_url)
        self.ready_client = client
        self._ambient_url = ambient_url() if base_url is None else None
        try:
            self._parts = parts = urlsplit((self._ambient_url or base_url or "").strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:  # The URL is left out, as there is no telling which part of it is a password.
            source = "OPENAI_BASE_URL" if base_url is None else "base_url"
            raise ConfigurationError(f"{source} must be an http or https URL, such as http://localhost:8000/v1.")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        """The base URL with no credentials or query."""
        self.host = parts.hostname or ""
        self.is_openai = f".{self.host}".endswith(".api.openai.com")
        self.key_variable = "OPENAI_API_KEY" if base_url is None else None
        """The environment variable that holds the key, if none was passed."""
        self.direct = False
        """Ignore proxy variables, because the server is on this machine."""
        self._api_key = api_key
        self._secrets: set[str] = set()

    def make_client(self) -> "AsyncOpenAI":
        from agent_fsm.models.sdk import Client

        key = self._key()
        authorization = key and f"Bearer {key}"
        user, password = unquote(self._parts.username or ""), unquote(self._parts.password or "")
        if user or password:
            authorization = "Basic " + b64encode(f"{user}:{password}".encode()).decode()
        query = dict(parse_qsl(self._parts.query))
        self._secrets |= {key, password or user, authorization.partition(" ")[2], self._parts.query}
        self._secrets |= {value for name, value in query.items() if "version" not in name}
        return Client(self.url, query, authorization, ambient=self._ambient_url is not None, direct=self.direct)

    def _key(self) -> str:
        key = self._api_key
        if key is None and self.key_variable:
            if self._ambient_url not in (None, ambient_url()):
                raise AuthenticationError(
                    "OPENAI_BASE_URL has changed since the model was made, so OPENAI_API_KEY may be for another "
                    "server. Set both before making the model."
                )
            key = os.environ.get(self.key_variable, "")
            # A server that OPENAI_BASE_URL names may well need no key.
            if not key.strip() and (self.is_openai or self._ambient_url is None):
                raise AuthenticationError("There is no API key.")
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise AuthenticationError("The API key has a line break or another character that no key has.")
        return key

    def key_advice(self) -> str:
        if self.ready_client:
            return "Check the client's credentials."
        if self._api_key is None and self.key_variable:
            return f"Set {self.key_variable} to a valid key."
        return "Pass a valid api_key."

    def safe_line(self, message: str) -> str:
        """A server's or library's words as one short line, with no secret and no control character."""
        ready_key = getattr(self.ready_client, "api_key", "")
        for secret in sorted(filter(None, {*self._secrets, ready_key, self._parts.password}), key=len, reverse=True):
            # A placeholder such as "x" is hidden only where it stands alone.
            message = re.sub(re.escape(secret) if len(secret) > 7 else rf"\b{re.escape(secret)}\b", "***", message)
        line = " ".join("".join(c if c.isprintable() else " " for c in well_formed(message[:20_000])).split())
        return line if len(line) <= _MAX_MESSAGE else line[:_MAX_MESSAGE] + "…"
