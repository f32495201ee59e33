"""The JSON that the routes give. A field that is not required is left out for a user."""

from typing import Any, Literal, NotRequired, TypedDict

from agent_fsm.core.errors import Failure
from agent_fsm.core.events import Approval, Status
from agent_fsm.core.exchanges import Kind, Standing
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import Citation


class Usage(TypedDict):
    """What is unknown is null. The cost is in US dollars."""

    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    reasoning_tokens: int | None
    cache_write_tokens: int | None
    web_searches: int | None
    total_tokens: int | None
    cost: float | None


class ErrorBody(TypedDict):
    error: Failure
    message_id: NotRequired[str]
    status: NotRequired[Status]
    usage: NotRequired[Usage]


class Attachment(TypedDict):
    media_type: str
    hash: str
    size: int
    name: str


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: str


class UserMessage(TypedDict):
    role: Literal["user"]
    text: str
    images: tuple[str, ...]
    files: list[Attachment]
    source: Literal["prompt", "correction"] | None
    withheld: bool | None


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    citations: tuple[Citation, ...]
    interrupted: bool
    withheld: bool | None


class ToolResult(TypedDict):
    role: Literal["tool"]
    call_id: str
    name: str
    text: str
    is_error: bool
    images: tuple[str, ...]
    files: list[Attachment]
    withheld: bool | None


class Exchange(TypedDict):
    """A message, how it stands, and its part of the history."""

    message_id: str | None
    kind: Kind
    status: Standing
    error: Failure | None
    messages: list[UserMessage | AssistantMessage | ToolResult]
    pending_approvals: tuple[Approval, ...]
    metadata: NotRequired[dict[str, Any] | None]


class History(TypedDict):
    exchanges: list[Exchange]


class Reply(TypedDict):
    status: Status
    text: str
    output: Any
    message_id: str
    pending_approvals: tuple[Approval, ...]
    tool_results: list[ToolResult]
    reasoning: str
    citations: tuple[Citation, ...]
    workflow_state: NotRequired[str | None]
    workflow_path: NotRequired[tuple[str, ...]]
    usage: NotRequired[Usage]


class Accepted(TypedDict):
    status: Literal["accepted"]
    message_id: str


class Cancelled(TypedDict):
    cancelled: bool


class Forked(TypedDict):
    id: str


class Labels(TypedDict):
    labels: dict[str, str]


class Move(TypedDict):
    trigger: str
    by: str
    description: str
    payload: dict[str, Any] | None
    target: NotRequired[str]


class Deadline(TypedDict):
    trigger: str
    at: float


class State(Labels):
    id: str
    state: AgentState
    queue_size: int
    pending_approvals: tuple[Approval, ...]
    legal_moves: list[Move]
    legal_moves_error: NotRequired[Failure | None]
    seq: NotRequired[int]
    workflow_state: NotRequired[str | None]
    workflow_path: NotRequired[tuple[str, ...]]
    workflow_data: NotRequired[dict[str, Any] | None]
    deadline: NotRequired[Deadline | None]
    parent: NotRequired[str | None]
    withheld_messages: NotRequired[list[str]]
    usage: NotRequired[Usage]


WayOn = Literal["start", "redo", "regenerate"]


class Controls(TypedDict):
    """Why the server's agent takes no input, what a cancel would end, how to go on, and each approval's schema."""

    refusal: str | None
    current_message: str | None
    way_on: WayOn | None
    schemas: dict[str, dict[str, Any]]


class View(State):
    charts: dict[str, dict[str, Any]]
    controls: Controls


class Summary(Labels):
    id: str
    updated: float
    state: str
    seq: NotRequired[int]
    workflow_state: NotRequired[str | None]
    deadline: NotRequired[float | None]
    parent: NotRequired[str | None]
    agent: NotRequired[str | None]
    failure: NotRequired[str | None]


class Page(TypedDict):
    conversations: list[Summary]
    next: str | None


class ModelCall(TypedDict):
    """`request` has the instructions, tools, output, settings and messages. It is null in format 1."""

    seq: int
    model: str
    request: dict[str, Any] | None
    changes: list[dict[str, str]]


class StateTotals(TypedDict):
    name: str
    visits: int
    seconds: float
    tokens: int | None
    cost: float | None
    failures: int
    resting: int


class MoveTotal(TypedDict):
    source: str
    trigger: str
    target: str
    count: int


class Coverage(TypedDict):
    """`conversations` were counted, of `stored` that have entered the workflow."""

    conversations: int
    stored: int
    states: list[StateTotals]
    moves: list[MoveTotal]
    svg: str | None


class Health(TypedDict):
    status: Literal["ok"]
    read_only: bool
