"""The bodies and query strings that the routes take."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from agent_fsm.agents.content import MAX_NAME_CHARS
from agent_fsm.core.events import WhenBusy
from agent_fsm.core.labels import MAX_KEY_CHARS, MAX_LABELS, MAX_VALUE_CHARS
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.runtime.inputs import MAX_ID_CHARS, check_id
from agent_fsm.server.wire import NO_NUL, Input

MAX_FILES = 100
MAX_PAGE = 1000

_KEY = f"[A-Za-z0-9_.:/-]{{1,{MAX_KEY_CHARS}}}"


def _whole(number: object) -> object:
    """To JSON, 7.0 is an integer."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _only_url(image: str) -> str:
    """The library would take anything else for the path of a file on the server."""
    if not image.startswith(("http://", "https://", "data:")):
        raise ValueError("an image must be an http, https or data URL")
    return image


def _only_data(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("a file must be a data URL, such as data:application/pdf;base64,JVBERi0x")
    return url


# The library's own check of an id has the better words, so these limits only describe it.
_ID_LIMITS = Field(json_schema_extra={"minLength": 1, "maxLength": MAX_ID_CHARS, "pattern": NO_NUL})
_MessageId = Annotated[str, AfterValidator(lambda id: check_id(id, "message")), _ID_LIMITS]
_ConversationId = Annotated[str, AfterValidator(lambda id: check_id(id, "conversation")), _ID_LIMITS]
_ImageUrl = Annotated[str, AfterValidator(_only_url), Field(json_schema_extra={"pattern": "^(https?://|data:)"})]
_DataUrl = Annotated[str, AfterValidator(_only_data), Field(json_schema_extra={"pattern": "^data:"})]
_LabelKey = Annotated[str, Field(pattern=f"^{_KEY}$")]
_LabelValue = Annotated[str, Field(min_length=1, max_length=MAX_VALUE_CHARS, pattern=NO_NUL)]
_LabelFilter = Annotated[str, Field(pattern=rf"^{_KEY}=[^\x00]+$")]


class NamedFile(Input):
    url: _DataUrl
    name: str = Field("", max_length=MAX_NAME_CHARS)


def _named(file: object) -> object:
    return {"url": file} if isinstance(file, str) else file


_File = Annotated[NamedFile, BeforeValidator(_named, json_schema_input_type=NamedFile | _DataUrl)]


class Waiting(Input):
    wait: bool = Field(True, description="With false, the answer is 202 as soon as the request is stored.")


class Sending(Waiting):
    message_id: _MessageId | None = Field(
        None, description="Sending it again runs nothing, and gives the first outcome."
    )


class NewMessage(Sending):
    model_config = ConfigDict(
        json_schema_extra={
            "anyOf": [
                {"required": ["text"], "properties": {"text": {"pattern": r"\S"}}},
                {"required": ["files"], "properties": {"files": {"type": "array", "minItems": 1}}},
                {"required": ["images"], "properties": {"images": {"type": "array", "minItems": 1}}},
            ]
        }
    )

    text: str = ""
    when_busy: WhenBusy | None = None
    metadata: dict[str, Any] | None = Field(None, description="For the operator alone.")
    images: list[_ImageUrl] | None = Field(None, max_length=MAX_FILES, description="A user may send only data URLs.")
    files: list[_File] | None = Field(None, max_length=MAX_FILES)

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if not (self.text.strip() or self.files or self.images):
            raise ValueError("the message is empty")
        return self


class Cancel(Input):
    reason: str = "Cancelled."
    message_id: _MessageId | None = Field(None, description="By default, the message that is being handled.")


class _Decision(Waiting):
    id: str = Field(validation_alias=AliasChoices("id", "approval_id"), description="The approval's id.")


class Approve(_Decision):
    arguments: dict[str, Any] | None = None


class Deny(_Decision):
    reason: str = ""


class Fire(Sending):
    trigger: str
    payload: dict[str, Any] | None = None


class Start(Sending):
    redo: bool = Field(False, description="Run again an action that was cut off. A user needs the right `force`.")


class Rewind(Input):
    message_id: _MessageId
    force: bool = Field(False, description="Go back even past side effects. A user needs the right `force`.")


class Fork(Input):
    id: _ConversationId | None = None
    at: Annotated[int, Field(ge=1), BeforeValidator(_whole)] | None = Field(None, description="The last event to copy.")


class LabelChanges(Input):
    labels: dict[_LabelKey, _LabelValue | None] = Field(
        max_length=MAX_LABELS,
        description="Null removes a label. Those that are not named stay.",
        json_schema_extra={"additionalProperties": False},
    )


class Listing(Input):
    state: AgentState | None = None
    workflow_state: str | None = Field(None, pattern=NO_NUL, description="For the operator alone.")
    parent: str | None = Field(None, pattern=NO_NUL, description="Only its children. For the operator alone.")
    failed: bool = Field(False, description="Only those whose last message failed. For the operator alone.")
    label: list[_LabelFilter] = Field([], max_length=MAX_LABELS, description="Each is KEY=VALUE, and all must match.")
    newest_first: bool = Field(False, description="By last change, and not by id.")
    after: str = Field("", pattern=NO_NUL, description="The last page's `next`.")
    limit: int = Field(100, ge=1, le=MAX_PAGE)


class Moment(Input):
    at: int | None = Field(None, ge=0, description="An event's number. For the operator alone.")


class Drawing(Moment):
    chart: Literal["lifecycle", "workflow"] | None = None
    format: Literal["mermaid", "dot", "svg"] = "mermaid"


class Sample(Input):
    limit: int = Field(10_000, ge=1, le=100_000, description="How many of the newest conversations to count.")


class Resumption(Input):
    after: int = Field(0, ge=0, lt=2**53, description="An event's number. A Last-Event-ID header comes first.")
    time: float | None = Field(None, description="The time of `after`. It tells a new conversation from a deleted one.")
