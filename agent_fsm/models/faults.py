"""Decides which of our errors a server's complaint is. Its words count for more than its status."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
lazy from email.utils import mktime_tz, parsedate_tz

from agent_fsm.core.errors import (
    AuthenticationError,
    ContentFilterError,
    ContextOverflowError,
    ModelError,
    QuotaError,
    RefusalError,
    TransientModelError,
    TruncatedError,
)
from agent_fsm.models.data import as_text


class AllowanceError(ContextOverflowError, QuotaError):
    """One request is larger than the account may send in a minute. A smaller one would pass."""


# Searched in order, in the complaint's status, codes and messages. Patterns are compiled on first use.
_KINDS: tuple[tuple[type[ModelError], str], ...] = (
    (
        QuotaError,
        r"^402|insufficient.(quota|balance|credit|funds)|credit balance is too low|billing_(hard_limit|not_active)",
    ),
    (AllowanceError, r"^(?=413|.*request too large)(429|.*(rate_limit|per min|a minute|\btpm\b))"),
    (
        ContextOverflowError,
        r"^413|context_length_exceeded|exceed_context_size|maximum context length|available context size"
        r"|greater than the context length|(prompt|input) is too long|exceeds? (the )?context (window|limit|length)"
        r"|maximum prompt length|reduce the length of the messages|input token count.{0,40}exceeds the maximum"
        r"|n_keep.{0,20}>= n_ctx|context (the )?overflows|loaded with (a )?context length of only"
        r"|context size has been exceeded|reached context length of|exceeded max context length"
        r"|longer than the context length|request_too_large",
    ),
    (ContentFilterError, r"\bcontent_filter\b|content_policy_violation|requires moderation"),
    (AuthenticationError, r"(invalid|incorrect).(x.)?api.key|api.key.(not valid|invalid)|authentication_error"),
    (TransientModelError, r"tool_use_failed|json_validate_failed|output_parse_failed|overloaded_error|rate_limit_e"),
    (AuthenticationError, r"^40[137]|^0 .*(unauthori[sz]ed|unauthenticated|permission_(error|denied))"),
    (ModelError, r"^50[01] .*(image|multi.?modal|\bvision|\bpdf)"),  # How text-only servers refuse attachments.
    (TransientModelError, r"^(408|409|429|498|5)"),
    (ModelError, r"^[1-4]|invalid_|not_found|bad_?request"),
    (TransientModelError, r"server.error|gateway|overload|rate.limit|unavailable|exhausted|try again|timed?.?out"),
)

_ENDINGS: tuple[tuple[type[ModelError], str, str], ...] = (
    (ContextOverflowError, r"context_window|model_length", "ran into the end of the model's context"),
    (TruncatedError, r"length|max_\w{0,12}tokens|token_limit", "ran into the output limit"),
    (RefusalError, r"refus", "was refused by the model"),
    (
        ContentFilterError,
        r"content_filter|safety|recitation|prohibited|blocklist|spii|guardrail|sensitive|moderat",
        "was stopped by the provider's filter",
    ),
    (
        TransientModelError,
        r"error|fail|malformed|invalid|unexpected|insufficient|abort|cancel|interrupt|incomplete|time.?out|timed.out"
        r"|overload|unavailable|capacity|exhausted|rate.limit",
        "was abandoned by the server",
    ),
)

# These quote the request or the model's output, whose words say nothing of the fault.
_QUOTING = ("failed_generation", "input", "flagged_input", "choices", "output", "instructions", "tools", "body")
_MESSAGES = ("message", "msg", "detail", "error", "raw", "")
_MAX_WORDS = 4000


class Complaint:
    """An error body of any shape, flattened to its named values."""

    def __init__(self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        self._headers = headers or {}
        self._values: list[tuple[str, str]] = []
        self._collect("", body, 0)
        codes = (value for key, value in self._values if key in ("code", "status", "status_code", "statusCode"))
        self.status = status or next((int(code) for code in codes if re.fullmatch(r"[45][0-9][0-9]", code)), None)
        self.words = " ".join(" ".join(value for _, value in self._values).lower().split())
        if self.status is None and "overloaded_error" in self.words:
            self.status = 529  # Anthropic's word for it, once a stream has begun with a 200.

    def error(self, default: type[ModelError] = ModelError) -> ModelError:
        """The typed error. `default` is for a complaint with neither a status nor a wording that we know."""
        evidence = f"{self.status or 0} {self.words}"
        kind = next((kind for kind, wording in _KINDS if re.search(wording, evidence)), default)
        said = [value for key, value in self._values if key in _MESSAGES] or [value for _, value in self._values]
        message = " ".join(dict.fromkeys(said))
        if message.lstrip().startswith("<"):
            message = re.sub(r"(?is)<(style|script).*?(</\1>|$)|<[^<>]*>", " ", message)
        if self.status:
            message = f"HTTP {self.status}: {message.strip() or _phrase(self.status)}"
        if kind is TransientModelError:
            return TransientModelError(message, status=self.status, retry_after=self._wait())
        return kind(message, status=self.status)

    def _collect(self, key: str, value: object, depth: int) -> None:
        if depth > 8 or len(self._values) > 100:
            return
        if isinstance(value, dict):
            for name, item in value.items():
                if name not in _QUOTING:
                    self._collect(name, item, depth + 1)
        elif isinstance(value, list):
            for item in value:
                self._collect(key, item, depth + 1)
        elif as_text(value) or type(value) in (int, float):
            self._values.append((key, str(value)[:_MAX_WORDS]))

    def _wait(self) -> float | None:
        header = self._headers.get("retry-after", "")
        waits = [(self._headers.get("retry-after-ms", ""), 0.001), (header, 1)]
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(header):
                waits.append((str(max(0, mktime_tz(date) - time.time())), 1))
        # A gateway may pass the provider's body on as a string, so the delay is looked for in the text too.
        waits += [(value.removesuffix("s"), 1) for key, value in self._values if key in ("retryDelay", "retry_after")]
        if said := re.search(r"(?:retrydelay\W{1,8}|(?:try again|retry) in )([0-9.]+) ?(ms|s)", self.words):
            waits.append((said[1], 0.001 if said[2] == "ms" else 1))
        for value, unit in waits:
            with suppress(ValueError):
                if float(value) >= 0:
                    return float(value) * unit
        return None


def reported(error: object) -> bool:
    """Whether an `error` field says anything. Some servers fill it with blanks in every chunk."""
    return any(error.values()) if isinstance(error, dict) else bool(error)


def _phrase(status: int) -> str:
    return next((known.phrase for known in HTTPStatus if known == status), "no reason given")


def ending_error(reason: str) -> ModelError | None:
    """The error that a finish reason reports, if any. Servers have many words for an ordinary stop."""
    if reason not in ("", "stop", "tool_calls", "completed"):
        for kind, wording, what in _ENDINGS:
            if re.search(wording, reason[:200].lower()):
                return kind(f"The answer {what} ({reason}).")
    return None
