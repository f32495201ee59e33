"""The Model protocol: one request in, one whole reply out, with deltas pushed on the way."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from pydantic_core import to_json

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.frozen import frozen
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, Message, Usage
from agent_fsm.core.workflow.checks import TOOL_NAME

_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True, slots=True)
class ModelSettings:
    """Settings for each model call. One that is left as None is not sent."""

    temperature: float | None = None
    max_output_tokens: int | None = None
    reasoning_effort: str | None = None
    extra_body: Mapping[str, Any] | None = None
    """More top-level fields for the request, as the server spells them. Its `tools` join the agent's."""
    tool_choice: str | None = None
    """One of "auto", "none", "required" or a tool's name. The last two hold for a turn's first model call."""

    def __post_init__(self) -> None:
        choice = self.tool_choice
        if choice is not None and not (isinstance(choice, str) and TOOL_NAME.fullmatch(choice)):
            raise ConfigurationError(f'tool_choice must be "auto", "none", "required" or a tool\'s name: {choice!r}.')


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

    @cached_property
    def as_json(self) -> str:
        """Its fields, as the journal keeps them."""
        fields = {"name": self.name, "description": self.description, "json_schema": dict(self.json_schema)}
        return to_json({**fields, "strict": self.strict}).decode()


@frozen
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
    check_budget: Callable[[Usage], Awaitable[None]] | None = field(default=None, compare=False, repr=False)
    """For a reply that takes several requests: await it between them, with their usage so far, and let it raise."""


def legal_name(name: str) -> str:
    """A name for a tool or a schema that every server accepts."""
    return _ILLEGAL_IN_NAME.sub("_", name)[:64] or "_"


def given_settings(settings: ModelSettings) -> dict[str, Any]:
    """Those that are set, by name."""
    return {name: value for name in settings.__slots__ if (value := getattr(settings, name)) is not None}


def named_tool(request: Request) -> Schema | None:
    """The one tool that `tool_choice` asks for."""
    choice = request.settings.tool_choice
    if choice in (None, "auto", "none", "required") or not request.tools:
        return None
    tools = {tool.name: tool for tool in request.tools}
    if choice not in tools:
        raise ConfigurationError(f"tool_choice names {choice!r}, but the tools on offer are {list(tools)}.")
    return tools[choice]


def require_named_tool(request: Request) -> Request:
    """For a server that can't be given a tool's name: offer that tool alone, and require a call."""
    tool = named_tool(request)
    if tool is None:
        return request
    return replace(request, tools=[tool], settings=replace(request.settings, tool_choice="required"))


@frozen
class Completion:
    """A whole reply: text, tool calls or both. The caller gives each call its `id`."""

    message: AssistantMessage
    usage: Usage = NO_USAGE
    model: str | None = None
    """What the server says answered, which may be a dated version of the model that was asked for."""
    id: str | None = None
    """The server's id for the response."""


def add_usage(cancel: BaseException, usage: Usage) -> None:
    """Have a cancellation, or a limit's error, carry what its call had used, as a ModelError does."""
    vars(cancel)["usage"] = vars(cancel).get("usage", NO_USAGE) + usage


def usage_before(cancel: BaseException) -> Usage:
    """What a cancelled call had used. The exception may also be one that replaced the cancellation."""
    usage: Usage = getattr(cancel, "usage", getattr(cancel.__context__, "usage", NO_USAGE))
    return usage


class Sink(Protocol):
    """Takes the pieces of a reply as they arrive. Its methods never block or raise."""

    def text(self, delta: str, /) -> None: ...

    def reasoning(self, delta: str, /) -> None: ...


class NoSink:
    """For a call whose pieces nobody is shown."""

    def text(self, delta: str, /) -> None:
        pass

    reasoning = text


class Model(Protocol):
    """A language model. One object serves many conversations at once, and outlives event loops."""

    @property
    def name(self) -> str:
        """What events and errors call the model."""

    async def complete(self, request: Request, sink: Sink) -> Completion:
        """Make one attempt. Raise a ModelError for anything short of a whole reply, and never retry."""
