"""Separates a leading <think> block from the answer, for servers that leave it in the text."""

from typing import Literal

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkBlock:
    """Takes the start of a reply in pieces. It holds back only blanks, and what may be part of a tag."""

    def __init__(self) -> None:
        self.place: Literal["before", "inside", "after", "answer"] = "before"
        self._blanks: list[str] = []
        self._held = ""

    def split(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        thought, text, self._held = "", self._held + piece, ""
        if self.place == "before":
            start = text.lstrip()
            self._blanks.append(text[: len(text) - len(start)])
            if start.startswith(_OPEN):
                self.place, text = "inside", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start) and not last:
                self._held, text = start, ""
            else:
                self.place, text = "answer", "".join(self._blanks) + start
        if self.place == "inside":
            thought, closed, text = text.partition(_CLOSE)
            tag = thought.rfind("<")
            if closed:
                self.place = "after"
            elif tag >= 0 and _CLOSE.startswith(thought[tag:]) and not last:
                thought, self._held = thought[:tag], thought[tag:]
        if self.place == "after":
            text = text.lstrip()
            if text:
                self.place = "answer"
        return thought, text
