"""Assembles one reply from the bytes of a response. It does no I/O; each wire format supplies `read_event`."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from agent_fsm.core.errors import ModelError, RefusalError, TransientModelError
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, Citation, ToolCall
from agent_fsm.models.base import Completion, Request, Sink
from agent_fsm.models.counts import read_usage
from agent_fsm.models.data import Json, as_object, as_text, mend, serialise, storable
from agent_fsm.models.deadline import Activity
from agent_fsm.models.faults import Complaint, ending_error, reported
from agent_fsm.models.sse import Framer
from agent_fsm.models.thinking import ThinkBlock

MAX_ANSWER_CHARACTERS = 8 * 2**20
MAX_CALLS = 1024
_MAX_ID = 256


class Channel:
    """Text that arrives in pieces, and is passed on once for each read."""

    def __init__(self, push: Callable[[str], None]) -> None:
        self.fresh: list[str] = []
        self._push = push
        self.passed: list[str] = []
        self._half = ""

    def flush(self, *, last: bool = False) -> None:
        text = self._half + "".join(self.fresh)
        self.fresh.clear()
        self._half = ""
        if not text.isascii():
            if not last and "\ud800" <= text[-1] <= "\udbff":  # The rest of the pair is in the next event.
                text, self._half = text[:-1], text[-1]
            text = mend(text)
        if text:
            self.passed.append(text)
            self._push(text)

    def whole(self) -> str:
        if self.fresh or self._half:
            self.flush(last=True)
        return "".join(self.passed)


class Reader(ABC):
    """Call `feed` for each read and then `finish`. Pass an error from either through `abandon`."""

    def __init__(self, request: Request, sink: Sink, origin: str) -> None:
        self.origin = origin
        self.framer = Framer()
        self.text = Channel(sink.text)
        self.reasoning = Channel(sink.reasoning)
        self._think: ThinkBlock | None = ThinkBlock()
        """None once the answer has begun."""
        self.refusal: list[str] = []
        self.citations: list[Citation | None] = []
        self.usage = NO_USAGE
        self.model: str | None = None
        self.id: str | None = None
        self.prefix = 0
        """The request's `Body.prefix`."""
        self.size = 0
        """Grows with every real event, so it also shows progress."""
        self.ended = False
        self.paused = False
        """The server will carry on when it is asked to, so the reply may still be empty."""
        self.fingerprint: object = None
        self.verdict: ModelError | None = None
        self.complaint: Complaint | None = None

    @abstractmethod
    def read_event(self, event: Json) -> None: ...

    @abstractmethod
    def assemble(self, text: str, reasoning: str) -> tuple[list[ToolCall], Json]:
        """The reply's calls, and the fields that its origin wants back."""

    @abstractmethod
    def activity(self) -> Activity:
        """What the model was last seen doing. Only a silence makes anyone ask."""

    def feed(self, data: bytes) -> None:
        self.framer.feed(data, self.read_event)
        self._check_size()
        if self._think and self.text.fresh:
            self._move_thinking(last=False)
        if self.reasoning.fresh:
            self.reasoning.flush()
        if self.text.fresh:
            self.text.flush()

    def finish(self, cut: ModelError | None = None) -> Completion:
        """The body is over. `cut` says why, if it did not end properly."""
        try:
            self.framer.close(self.read_event, whole=self.ended)
        except TransientModelError as error:
            raise (cut if cut and not self.complaint else error) from None
        self._check_size()
        self._move_thinking(last=True)
        reasoning, text = self.reasoning.whole(), self.text.whole()
        if refusal := mend("".join(self.refusal)):
            raise RefusalError(f"The model refused: {refusal}", partial_text=text or refusal)
        if self.verdict:
            raise self.verdict
        if not (self.ended or self.framer.done):
            raise cut or TransientModelError("The stream ended before the answer did.")
        calls, echo = self.assemble(text, reasoning)
        if not all(call.name for call in calls):
            raise TransientModelError("The answer has a tool call with no name.")
        if not calls and not text.strip() and not self.paused:
            raise TransientModelError("The answer is empty.")
        cited = tuple(dict.fromkeys(filter(None, self.citations))) if self.citations else ()
        message = AssistantMessage(
            text, tuple(calls), reasoning, origin=self.origin, echo=echo or None, citations=cited
        )
        return Completion(message, self.usage, self.model, self.id)

    def abandon(self, error: ModelError) -> None:
        """Put on the error what had arrived before it."""
        self._move_thinking(last=True)
        self.reasoning.whole()
        error.partial_text = error.partial_text or self.text.whole()
        error.usage = self.usage

    def end(self, reason: str) -> None:
        self.ended = True
        self.verdict = self.verdict or ending_error(reason)

    def fail(self, body: object) -> ModelError:
        """The error for a complaint inside a successful response."""
        self.complaint = Complaint(body)
        if self.verdict and not isinstance(self.verdict, TransientModelError):
            return self.verdict
        return self.complaint.error(TransientModelError if self.framer.streamed else ModelError)

    def check_for_error(self, event: Json) -> None:
        """Raise if an event that is no part of an answer is a complaint, not a keep-alive or a note."""
        flagged = reported(event.get("error")) or "error" in as_text(event.get("object")) + as_text(event.get("type"))
        flat = as_text(event.get("message")) and (event.get("code") or Complaint(event).status)
        if flagged or flat or event.get("detail") or not self.framer.streamed:
            raise self.fail(event)

    def say(self, channel: list[str], text: object) -> None:
        if text and type(text) is str:
            channel.append(text)
            self.size += len(text)

    def keep(self, value: Json) -> Json:
        """Count an object that is held on to against the size limit."""
        self.size += len(serialise(value)) + 64
        return value

    def count(self, usage: object, read: str, written: str) -> None:
        """Take the latest counts. `read` and `written` are the format's words for input and output."""
        if report := as_object(usage):
            self.usage = read_usage(report, self.usage, read, written)

    def identify(self, response: Json) -> None:
        self.model = mend(as_text(response.get("model"))[:_MAX_ID]) or self.model
        self.id = mend(as_text(response.get("id"))[:_MAX_ID]) or self.id

    def _move_thinking(self, *, last: bool) -> None:
        if self._think:
            thought, answer = self._think.split("".join(self.text.fresh), last=last)
            self.reasoning.fresh.append(thought)
            self.text.fresh[:] = [answer]
            if self._think.place == "answer":
                self._think = None

    def _check_size(self) -> None:
        if self.size > MAX_ANSWER_CHARACTERS:
            raise ModelError(f"The answer is longer than the limit of {MAX_ANSWER_CHARACTERS:,} characters.")


def check_call_count(count: int) -> None:
    if count > MAX_CALLS:
        raise ModelError(f"The answer has more tool calls than the limit of {MAX_CALLS:,}.")


def arguments_text(arguments: object) -> str:
    """Arguments as JSON text, though some servers send the value itself."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else serialise(arguments).decode()


def tool_call(name: str, arguments: str, server_id: str, echo: Json | None = None) -> ToolCall:
    arguments = mend(arguments) if arguments.strip() else "{}"
    return ToolCall(mend(name).strip(), arguments, server_id=mend(server_id) or None, echo=storable(echo or None))
