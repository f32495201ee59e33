"""From what a caller passes to what the journal takes. Whatever can't be stored is refused here."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, TypeVar, cast, get_args

from pydantic_core import ValidationError, to_json

from agent_fsm.agents.hooks import Hooks
from agent_fsm.agents.tools import Tool
from agent_fsm.core import events as ev
from agent_fsm.core.errors import InputError, StoreError
from agent_fsm.core.messages import (
    is_storable_name,
    well_formed,
)
from agent_fsm.core.workflow.data import describe, read_back
from agent_fsm.ids import new_id
from agent_fsm.stores import codec
from agent_fsm.turn import user_code

E = TypeVar("E", bound=ev.Event)
Image: TypeAlias = str | os.PathLike[str] | bytes

MAX_MESSAGE_CHARS = 16 * 2**20
MAX_IMAGE_BYTES = 20 * 2**20
MAX_JSON_BYTES = 2**20
MAX_ID_CHARS = 512

_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"WEBP": "webp"}


class MessageOptions(TypedDict, total=False):
    """What may be said with one message."""

    images: Sequence[Image]
    """Paths, bytes, or http, https and data URLs."""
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
    """The caller's id for the message. Sending it again gives the first outcome, and runs nothing."""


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
    if (not text or text.isspace()) and not options.get("images"):
        raise InputError("The message is empty.")
    if unknown := options.keys() - MessageOptions.__optional_keys__:
        raise InputError(
            f"Unknown option {unknown.pop()!r}. A message takes: {', '.join(MessageOptions.__annotations__)}."
        )
    when_busy = options.get("when_busy") or when_busy
    if when_busy is not None and when_busy not in get_args(ev.WhenBusy):
        raise InputError(f"when_busy must be one of {get_args(ev.WhenBusy)}, not {when_busy!r}.")
    images, metadata = options.get("images"), options.get("metadata")
    if not isinstance(images, list | tuple | None):
        raise InputError("images is a list: write images=[...] even for one.")
    message = ev.MessageAccepted(
        message_id=id,
        text=well_formed(text),
        images=tuple(map(_image_url, images)) if images else None,
        metadata=as_json(metadata, "metadata") if metadata else None,
        when_busy=None if when_busy == "queue" else when_busy,
        overrides=_overrides(options) if options else None,
        holder=holder,
    )
    return as_read_back(message, "The message's options") if message.overrides else message


def as_read_back(event: E, what: str) -> E:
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


def _overrides(options: MessageOptions) -> ev.Overrides | None:
    instructions, tools = options.get("instructions"), options.get("tools")
    counts = options.get("max_steps"), options.get("tool_concurrency")
    if not isinstance(instructions, str | None) or len(instructions or "") > MAX_MESSAGE_CHARS:
        raise InputError(
            f"A message's instructions must be text of at most {MAX_MESSAGE_CHARS:,} characters."
        )
    if not isinstance(tools, bool | None):
        raise InputError(
            "A message's tools option is True or False. To change the tools, change the agent."
        )
    if any(count is not None and (type(count) is not int or count < 1) for count in counts):
        raise InputError("max_steps and tool_concurrency must be whole numbers of at least 1.")
    overrides = ev.Overrides(
        instructions and well_formed(instructions), False if tools is False else None, *counts
    )
    return None if overrides == ev.Overrides() else overrides


def _image_url(image: Image) -> str:
    if isinstance(image, str) and image[:8].lower().startswith(("http://", "https://", "data:")):
        if len(image) > MAX_IMAGE_BYTES * 4 // 3 + 100:
            raise InputError(f"An image is larger than the limit of {MAX_IMAGE_BYTES:,} bytes.")
        return well_formed(image)
    name = "The image"
    if not isinstance(image, bytes):
        name = f"The image {str(image)[:200]!r}"
        try:
            with Path(image).expanduser().open("rb") as file:
                image = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"{name} can't be read: {getattr(error, 'strerror', error)}."
            ) from error
    if len(image) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_IMAGE_BYTES:,} bytes.")
    head = image[8:12] if image.startswith(b"RIFF") else image[:4]
    if (
        kind := next((kind for magic, kind in _IMAGE_TYPES.items() if head.startswith(magic)), None)
    ) is None:
        raise InputError(f"{name} is not a PNG, JPEG, GIF or WebP file.")
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
