"""Where a model is served and who is asking: the URL, the credentials, and messages that give neither away."""

import os
from base64 import b64encode
from urllib.parse import parse_qsl, unquote, urlsplit

lazy from openai import AsyncOpenAI

from agent_fsm.core.errors import AuthenticationError, ConfigurationError
from agent_fsm.credentials import origin_of, safe_line, split_http_url
lazy from agent_fsm.models.sdk import Client


class Endpoint:
    _prefix = "OPENAI"
    """Of the environment variables that apply when no URL is given."""
    _default_url = "https://api.openai.com/v1"

    def __init__(self, base_url: str | None, api_key: str | None, client: AsyncOpenAI | None) -> None:
        if client is not None:
            if base_url is not None or api_key is not None:
                raise ConfigurationError("A ready client has its own URL and key. Pass client= or those, not both.")
            if not hasattr(client, "__aenter__") or not hasattr(client, "post"):
                raise ConfigurationError(f"client= takes an openai.AsyncOpenAI, not {type(client).__name__}.")
            base_url = str(client.base_url)
        self.ready_client = client
        self._ambient_url = self._url_in_environment() if base_url is None else None
        parts = split_http_url((self._ambient_url or base_url or "").strip())
        if parts is None:
            source = f"{self._prefix}_BASE_URL" if base_url is None else "base_url"
            raise ConfigurationError(f"{source} must be an http or https URL, such as http://localhost:8000/v1.")
        self._parts = parts
        self.url = origin_of(parts) + parts.path.rstrip("/")
        """The base URL with no credentials or query."""
        self.host = parts.hostname or ""
        self.is_openai = f".{self.host}".endswith(".api.openai.com")
        self.key_variable = f"{self._prefix}_API_KEY" if base_url is None else None
        """The environment variable that holds the key, if none was passed."""
        self.direct = False
        """Ignore proxy variables, because the server is on this machine."""
        self.headers: dict[str, str] = {}
        self._api_key = api_key
        self._secrets: set[str] = set()

    @property
    def account(self) -> int:
        """Equal for endpoints that send the same credentials."""
        key = self._api_key or os.environ.get(self.key_variable or "")
        return hash((key, self._parts.netloc, self._parts.query, id(self.ready_client)))

    def _url_in_environment(self) -> str:
        return os.environ.get(f"{self._prefix}_BASE_URL", "").strip() or self._default_url

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def make_client(self) -> AsyncOpenAI:
        key = self._key()
        headers = self.headers | (self._key_headers(key) if key else {})
        user, password = unquote(self._parts.username or ""), unquote(self._parts.password or "")
        if user or password:
            headers["Authorization"] = "Basic " + b64encode(f"{user}:{password}".encode()).decode()
        query = dict(parse_qsl(self._parts.query))
        self._secrets |= {key, password or user, headers.get("Authorization", "").partition(" ")[2], self._parts.query}
        self._secrets |= {value for name, value in query.items() if "version" not in name}
        ambient = self._ambient_url is not None and self._prefix == "OPENAI"
        return Client(self.url, query, headers, ambient=ambient, direct=self.direct)

    def _key(self) -> str:
        key = self._api_key
        if key is None and self.key_variable:
            if self._ambient_url not in (None, self._url_in_environment()):
                raise AuthenticationError(
                    f"{self._prefix}_BASE_URL has changed since the model was made, so {self.key_variable} may be "
                    "for another server. Set both before making the model."
                )
            key = os.environ.get(self.key_variable, "")
            # A server that the environment names may well need no key.
            is_vendor = f".{self.host}".endswith(f".{urlsplit(self._default_url).hostname}")
            if not key.strip() and (is_vendor or self._ambient_url is None):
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
        ready_key = getattr(self.ready_client, "api_key", "")
        return safe_line(message, {*self._secrets, ready_key, self._parts.password})


class AnthropicEndpoint(Endpoint):
    _prefix = "ANTHROPIC"
    _default_url = "https://api.anthropic.com/v1"

    def __init__(self, base_url: str | None, api_key: str | None, client: AsyncOpenAI | None) -> None:
        super().__init__(base_url, api_key, client)
        self.url = self.url.removesuffix("/v1") + "/v1"  # Anthropic's own clients take it without.
        self.headers["anthropic-version"] = "2023-06-01"

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key}
