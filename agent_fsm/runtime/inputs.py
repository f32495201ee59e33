"""From what a caller passes to what the journal takes. Whatever can't be stored is refused here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict, cast, get_args

from pydantic_core import ValidationError, to_json

from agent_fsm.agents.content import File, Image, Source, as_content, split
from agent_fsm.agents.hooks import Hooks, as_hooks
from agent_fsm.agents.overrides import LiveOptions
from agent_fsm.agents.roles import output_shape
from agent_fsm.agents.tools import Tool
from agent_fsm.core import events as ev
from agent_fsm.core.errors import InputError, StoreError
from agent_fsm.core.messages import (
    is_storable_name,
    well_formed,
)
from agent_fsm.core.workflow.data import describe, read_back
from agent_fsm.ids import new_id
from agent_fsm.models.base import Model, ModelSettings, given_settings
from agent_fsm.models.providers import resolve_model
from agent_fsm.stores import codec
from agent_fsm.turn import user_code

MAX_MESSAGE_CHARS = 16 * 2**20
MAX_JSON_BYTES = 2**20
MAX_ID_CHARS = 512


class MessageOptions(TypedDict, total=False):
    """What may be said with one message."""

    files: Sequence[Image | File | Source]
    """Images, PDFs and text files: as such, or as paths, bytes or data URLs."""
    images: Sequence[Image | Source]
    """The same, for images alone. They may also be http and https URLs."""
    model: Model | str
    output_type: Any
    settings: ModelSettings
    """Those that are set replace the agent's."""
    instructions: str
    """In place of the agent's."""
    tools: bool
    """False offers the model no tools."""
    max_steps: int
    tool_concurrency: int
    metadata: Mapping[str, Any]
    """JSON data, such as the sender, for tools, hooks and subscribers. The model does not see it."""
    hooks: Hooks | Sequence[Hooks]
    """Called after the agent's."""
    when_busy: ev.WhenBusy
    message_id: str
    """The caller's id for the message. Sending the same again gives the first outcome, and runs nothing."""


class AddedOptions(TypedDict, total=False):
    """Those of a message's options that `add_message` takes."""

    files: Sequence[Image | File | Source]
    images: Sequence[Image | Source]
    metadata: Mapping[str, Any]
    message_id: str


def check_id(id: object, what: str, limit: int = MAX_ID_CHARS) -> str:
    if not is_storable_name(id) or not 0 < len(id) <= limit:
        raise InputError(
            f"A {what} id must be text of 1 to {limit} characters, with no NUL or lone surrogate."
        )
    return id


def message_id(given: str | None) -> str:
    return new_id() if given is None else check_id(given, "message")


def as_json(value: object, what: str) -> dict[str, Any]:
    """A copy that will be the same when it is read back from a store."""
    try:
        text = to_json(dict(value) if isinstance(value, Mapping) else value, inf_nan_mode="null")
        data = read_back(text) if len(text) <= MAX_JSON_BYTES else None
    except ValueError as error:
        raise InputError(f"The {what} can't be stored as JSON: {error}") from error
    if not isinstance(data, dict):
        raise InputError(
            f"The {what} must be a mapping of at most {MAX_JSON_BYTES:,} bytes as JSON."
        )
    return data


def build_message(
    id: str,
    text: str,
    options: MessageOptions,
    *,
    when_busy: ev.WhenBusy | None,
    holder: str | None,
) -> ev.MessageAccepted:
    if not isinstance(text, str):
        raise InputError(f"A message must be text, not {type(text).__name__}.")
    if len(text) > MAX_MESSAGE_CHARS:
        raise InputError(
            f"The message has {len(text):,} characters, and the limit is {MAX_MESSAGE_CHARS:,}."
        )
    has_content = options.get("images") or options.get("files")
    if (not text or text.isspace()) and not has_content:
        raise InputError("The message is empty.")
    _refuse_unknown(options, MessageOptions.__annotations__, "A message")
    when_busy = options.get("when_busy") or when_busy
    if when_busy is not None and when_busy not in get_args(ev.WhenBusy):
        raise InputError(f"when_busy must be one of {get_args(ev.WhenBusy)}, not {when_busy!r}.")
    metadata = options.get("metadata")
    images, files = split(_content(options)) if has_content else ((), ())
    return ev.MessageAccepted(
        message_id=id,
        text=well_formed(text),
        images=images or None,
        files=files or None,
        metadata=as_json(metadata, "metadata") if metadata else None,
        when_busy=None if when_busy == "queue" else when_busy,
        overrides=_overrides(options) if options else None,
        holder=holder,
    )


def build_addition(
    id: str, text: str, role: Literal["user", "assistant"], options: AddedOptions
) -> ev.MessageAccepted:
    if role not in ("user", "assistant"):
        raise InputError(f"role must be 'user' or 'assistant', not {role!r}.")
    _refuse_unknown(options, AddedOptions.__annotations__, "add_message()")
    if role == "assistant" and (options.get("images") or options.get("files")):
        raise InputError("Only a user's message can have images or files.")
    message = build_message(id, text, cast(MessageOptions, options), when_busy=None, holder=None)
    return replace(message, role=role)


def build_regeneration(id: str, options: MessageOptions, holder: str | None) -> ev.MessageAccepted:
    unfit = "files", "images", "when_busy"
    known = [name for name in MessageOptions.__annotations__ if name not in unfit]
    _refuse_unknown(options, known, "A regeneration")
    metadata = options.get("metadata")
    return ev.MessageAccepted(
        message_id=id,
        metadata=as_json(metadata, "metadata") if metadata else None,
        overrides=_overrides(options),
        holder=holder,
        regenerate=True,
    )


def _refuse_unknown(options: Mapping[str, object], known: Collection[str], what: str) -> None:
    for name in options:
        if name not in known:
            raise InputError(f"Unknown option {name!r}. {what} takes: {', '.join(known)}.")


def as_read_back[E: ev.Event](event: E, what: str) -> E:
    """An event as a store will return it. One that can't be read would close its conversation for good."""
    try:
        (read,) = codec.decode([codec.encode(event)], what)
    except (StoreError, ValueError) as error:
        raise InputError(f"{what} can't be stored: {error}") from error
    return cast(E, read)


def check_arguments(tool: Tool[..., Any] | None, arguments: dict[str, Any]) -> None:
    """Validate the arguments that an approval gives, if the tool is known by now."""
    if tool is None:
        return
    try:
        tool.signature.parse(to_json(arguments).decode())
    except ValidationError as error:
        raise InputError(
            f"The arguments do not fit the tool '{tool.name}'. {describe(error)}"
        ) from error
    except Exception as error:
        raise InputError(str(user_code.blame("Validating the arguments", error))) from error


def live_options(options: MessageOptions) -> LiveOptions | None:
    """Those of a message's options that can't be stored, if it has any."""
    hooks, model, kind = options.get("hooks"), options.get("model"), options.get("output_type")
    if not hooks and kind is None and isinstance(model, str | None):
        return None
    return LiveOptions(
        as_hooks(hooks or ()),
        None if isinstance(model, str | None) else resolve_model(model),
        output_shape(kind),
    )


def _overrides(options: MessageOptions) -> ev.Overrides | None:
    instructions, tools = options.get("instructions"), options.get("tools")
    max_steps, concurrency = options.get("max_steps"), options.get("tool_concurrency")
    model, kind = options.get("model"), options.get("output_type")
    if not isinstance(instructions, str | None) or len(instructions or "") > MAX_MESSAGE_CHARS:
        raise InputError(
            f"A message's instructions must be text of at most {MAX_MESSAGE_CHARS:,} characters."
        )
    if not isinstance(tools, bool | None):
        raise InputError(
            "A message's tools option is True or False. To change the tools, change the agent."
        )
    for count in (max_steps, concurrency):
        if count is not None and (type(count) is not int or count < 1):
            raise InputError("max_steps and tool_concurrency must be whole numbers of at least 1.")
    overrides = ev.Overrides(
        instructions=instructions and well_formed(instructions),
        tools=False if tools is False else None,
        max_steps=max_steps,
        tool_concurrency=concurrency,
        model=model if isinstance(model, str) else None,
        output_type=None if kind is None else getattr(kind, "__name__", "answer"),
        settings=_settings(options.get("settings")),
    )
    if overrides == ev.Overrides():
        return None
    checked = as_read_back(ev.MessageAccepted(overrides=overrides, message_id=""), "The options")
    return checked.overrides


def _settings(settings: ModelSettings | None) -> dict[str, Any] | None:
    if settings is None:
        return None
    if not isinstance(settings, ModelSettings):
        raise InputError(f"settings must be a ModelSettings, not a {type(settings).__name__}.")
    return as_json(given_settings(settings), "settings") or None


def _content(options: MessageOptions) -> list[Image | File]:
    images, files = options.get("images") or (), options.get("files") or ()
    for name, given in (("images", images), ("files", files)):
        if not isinstance(given, list | tuple):
            raise InputError(f"{name} is a list: write {name}=[...] even for one.")
    pictures = [image if isinstance(image, Image) else Image(image) for image in images]
    return [*pictures, *map(as_content, files)]
