"""Reads the sources that a provider cites, which the three formats name differently."""

from agent_fsm.core.messages import Citation
from agent_fsm.models.data import Json, as_object, as_text, mend


def read_citation(note: Json, start: object = None, end: object = None) -> Citation | None:
    """A citation of Anthropic's, or an annotation of OpenAI's. None if it names no source."""
    url = _first(note, "url", "source")
    title = _first(note, "title", "document_title", "filename")
    quote = _first(note, "cited_text", "content")
    if not (url or title or quote):
        return None
    if type(start) is int and type(end) is int and 0 <= start < end:
        return Citation(url, title, quote, start, end)
    return Citation(url, title, quote)


def read_annotation(annotation: Json, text: str, offset: int = 0) -> Citation | None:
    """An annotation on `text`, which begins at `offset` in its message."""
    note = as_object(annotation.get("url_citation")) or annotation
    start, end = note.get("start_index"), note.get("end_index")
    if type(start) is int and type(end) is int and start >= 0 and end <= len(text):
        return read_citation(note, offset + start, offset + end)
    return read_citation(note)


def _first(note: Json, *keys: str) -> str:
    return next((mend(text) for key in keys if (text := as_text(note.get(key)))), "")
