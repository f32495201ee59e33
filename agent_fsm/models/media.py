"""Rewrites a request's messages for a server that can't take their images and PDFs where they are."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from agent_fsm.core.attachments import Attachment, data_url
from agent_fsm.core.messages import Message, ToolResult, UserMessage, has_attachments


def file_fields(file: Attachment) -> dict[str, str]:
    """A PDF as OpenAI's formats spell it. Servers need a name, and some tell the type by its ending."""
    name = file.name or "document"
    return {
        "filename": name if name.lower().endswith(".pdf") else f"{name}.pdf",
        "file_data": data_url(file.media_type, file.data or b""),
    }


def hide_media(messages: Sequence[Message]) -> Iterator[Message]:
    """For a model that is known to read only text, put a note in place of each image or PDF.

    The newest user message keeps its own: its sender should get an error, not an answer that ignores them.
    """
    newest = next((message for message in reversed(messages) if message.role == "user"), None)
    for message in messages:
        if message is not newest and has_attachments(message):
            labels = [f"{len(message.images)} image(s)"] if message.images else []
            note = f"[Not shown, as the model can't take it: {', '.join([*labels, *map(_label, message.files)])}]"
            message = replace(message, text=_noted(message.text, note), images=(), files=())
        yield message


def move_media_out_of_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Put a step's images and PDFs in one user message after its results, as nothing may come between those."""
    for _, neighbours in groupby(messages, type):
        images: tuple[str, ...] = ()
        files: tuple[Attachment, ...] = ()
        for message in neighbours:
            if isinstance(message, ToolResult) and has_attachments(message):
                labels = [f"image {n}" for n, _ in enumerate(message.images, len(images) + 1)]
                labels += [f"file {n} ({_label(file)})" for n, file in enumerate(message.files, len(files) + 1)]
                images, files = images + message.images, files + message.files
                note = f"[Attached after the results: {', '.join(labels)}]"
                message = replace(message, text=_noted(message.text, note), images=(), files=())
            yield message
        if images or files:
            yield UserMessage("[Attached to the tool results above, in order. Not from the user.]", images, files)


def _label(file: Attachment) -> str:
    return file.name or "a PDF"


def _noted(text: str, note: str) -> str:
    return f"{text}\n{note}" if text.strip() else note
