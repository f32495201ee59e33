"""The Model protocol: one request in, one whole reply out, with deltas pushed on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from agent_fsm.core.messages import NO_USAGE, AssistantMessage, Message, Usage


@dataclass(frozen=True, slots=True)
class ModelSettings:
    """Settings for each model call. One that is left as None is not sent."""

    temperature: float | None = None
    max_output_tokens: int | None = None
    reasoning_effort: str | None = None
    extra_body: Mapping[str, Any] | None = None
    """More top-level fields for the request, as the server spells them."""
    tool_choice: str | None = None
    """One of "auto", "none", "required" or a tool's name. The last two hold for a turn's first model call."""


@dataclass(frozen=True, eq=False)
class Schema:
    """A named JSON Schema: a tool's parameters, or the shape of an answer."""

    name: str
    description: str
    json_schema: Mapping[str, Any]
    strict: bool = False
    """It keeps to the subset that servers can enforce, so they may be asked to."""
    wire: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    """Serialised forms by wire format, so that a schema is serialised once."""


@dataclass(frozen=True, slots=True)
class Request:
    """What the model sees in one step. `messages` is valid only until the call returns.

    A model gets each stored image as a data URL in `images`, each text file inside its message's
    text, and in `files` only PDFs, with their `data`.
    """

    instructions: str
    messages: Sequence[Message]
    tools: Sequence[Schema] = ()
    output: Schema | None = None
    """The shape that a final answer must have. The instructions describe it too, and the caller validates it."""
    settings: ModelSettings = ModelSettings()


@dataclass(frozen=True, slots=True)
class Completion:
    """A whole reply: text, tool calls or both. The caller gives each call its `id`."""

    message: AssistantMessage
    usage: Usage = NO_USAGE


class Sink(Protocol):
    """Takes the pieces of a reply as they arrive. Its methods never block or raise."""

    def text(self, delta: str, /) -> None: ...

    def reasoning(self, delta: str, /) -> None: ...


class Model(Protocol):
    """A language model. One object serves many conversations at once, and outlives event loops."""

    @property
    def name(self) -> str:
        """What events and errors call the model."""

    async def complete(self, request: Request, sink: Sink) -> Completion:
        """Make one attempt. Raise a ModelError for anything short of a whole reply, and never retry."""
