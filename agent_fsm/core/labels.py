"""Labels: text by key, which says whose a conversation is, what it is called, and so on."""

import re
from collections.abc import Mapping

from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import is_storable_name

MAX_LABELS = 16
MAX_KEY_CHARS = 64
MAX_VALUE_CHARS = 512


def check_labels(labels: object) -> dict[str, str]:
    """A copy of some labels, if every store can hold them."""
    if not isinstance(labels, Mapping):
        raise InputError(
            f"Labels are a mapping, such as {{'owner': 'ada'}}, not a {type(labels).__name__}."
        )
    if len(labels) > MAX_LABELS:
        raise InputError(
            f"A conversation can have {MAX_LABELS} labels, and this would be {len(labels)}."
        )
    for key, value in labels.items():
        _check_key(key)
        if not isinstance(value, str):
            raise InputError(f"The label {key!r} must be text, not {type(value).__name__}.")
        if not is_storable_name(value) or not 0 < len(value) <= MAX_VALUE_CHARS:
            raise InputError(
                f"The label {key!r} must be 1 to {MAX_VALUE_CHARS} characters, with no NUL or lone surrogate."
            )
    # An enum's member is kept as its text, which is what a store gives back.
    return {str.__str__(key): str.__str__(value) for key, value in labels.items()}


def _check_key(key: object) -> None:
    if not (
        isinstance(key, str)
        and len(key) <= MAX_KEY_CHARS
        and re.fullmatch(r"[A-Za-z0-9_.:/-]+", key)
    ):
        raise InputError(
            f"A label's key must be 1 to {MAX_KEY_CHARS} ASCII letters, digits or any of _ . : / -"
        )


def relabel(conversation: Conversation, changes: Mapping[str, str | None]) -> list[ev.Event]:
    """The event that sets some labels, and removes those that are None. There is none if nothing changes."""
    if conversation.parent is not None:
        raise InputError(
            f"A child conversation goes by its parent's labels. Label {conversation.parent!r}."
        )
    for key in changes:
        _check_key(key)
    merged = {**conversation.labels, **changes}
    labels = check_labels({key: value for key, value in merged.items() if value is not None})
    return [] if labels == conversation.labels else [ev.LabelsChanged(labels)]
