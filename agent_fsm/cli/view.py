"""A conversation as it happens."""

from dataclasses import replace

from agent_fsm.cli import wording
from agent_fsm.cli.terminal import Part, Screen
from agent_fsm.core import events as ev
from agent_fsm.core.bills import in_dollars
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.usage import Usage

_EXCERPT = 200


class View:
    """Give it each event. It streams the model's text to `text`, and tells `notes` what the machine does.

    Either may be None. Outcomes and questions are left to the caller, who knows what to do about them.
    """

    def __init__(self, text: Screen | None, notes: Screen | None) -> None:
        self._text, self._notes = text, notes
        self._streamed: list[str] = []
        self._open: Screen | None = None
        """The screen whose last line is unfinished."""
        self._moves: list[ev.StateChanged] = []
        self._branches: dict[str, int] = {}

    def show(self, event: ev.Event) -> None:
        match event:
            case ev.ReasoningDelta():
                if self._text and not self._streamed:
                    self._write(self._notes, event.text, "dim italic")
            case ev.TextDelta():
                if not self._streamed:
                    self._end_line()
                self._streamed.append(event.text)
                self._write(self._text, event.text)
            case ev.MessageAccepted() if attached := wording.attachments(event.files, event.images):
                self._note([("· sent with the message:", "dim"), *attached])
            case ev.ModelResponded(message=message) if message.withheld:
                self._disown(
                    f"[{'the text above' if self._streamed else 'the reply'} was withheld: a hook did not pass it]"
                )
            case ev.ModelResponded(message=message):
                self._finish(message.text)
                if message.citations:
                    self._note([("· sources:", "dim"), *wording.sources(message.citations)])
                if message.interrupted:
                    self._disown("[unfinished]")
            case ev.ActionFinished(text=str(text)):
                self._finish(text)
            case ev.ModelFailed():
                if self._streamed:
                    self._disown("[the text above was dropped: that attempt failed]")
                if event.retry_in is not None:
                    self._note(wording.describe(event))
            case ev.StateChanged(chart="lifecycle"):
                self._moves.append(event)
                if event.target != AgentState.PROCESSING_QUEUE:  # That lasts an instant, so it shares the next line.
                    changes, self._moves = self._moves, []
                    self._note(wording.moves(*changes))
            case ev.TurnEnded() | ev.TurnResumed():
                self._streamed.clear()
                self._end_line()
            case ev.ApprovalRequested():
                pass
            case ev.BranchStarted():
                self._branches[event.key] = event.index
            case ev.ProgressDelta() if event.call_id in self._branches:
                named = replace(event, text=f"branch {self._branches[event.call_id] + 1}: {event.text}")
                self._note(wording.describe(named, _EXCERPT))
            case _:
                self._note(wording.describe(event, _EXCERPT))

    def sum_up(self, turn: Usage, conversation: Usage) -> None:
        """A turn's last line: what it used, and what the conversation has cost."""
        if self._notes and (turn.total_tokens or turn.cost):
            total = conversation.cost
            so_far = f" · {in_dollars(total)} so far" if total and total != turn.cost else ""
            self._note([(f"· {wording.tokens(turn)}{so_far}", "dim")])

    def _finish(self, text: str) -> None:
        """Complete a reply. Its deltas are missing if another process made it, or if this reader fell behind."""
        streamed, text = "".join(self._streamed).lstrip(), text.strip()
        self._streamed.clear()
        if not streamed:
            self._end_line()
        elif not text.startswith(streamed[: len(text)]):
            self._disown("[in full:]")
            streamed = ""
        self._write(self._text, text[len(streamed) :])
        self._end_line()

    def _disown(self, remark: str) -> None:
        self._streamed.clear()
        self._end_line()
        if self._text:
            self._text.say((remark, "yellow"), lead="  ")

    def _write(self, screen: Screen | None, text: str, style: str = "") -> None:
        if screen and text:
            screen.write(text, style)
            self._open = None if text.endswith("\n") else screen

    def _note(self, parts: list[Part]) -> None:
        if parts and self._notes:
            self._end_line()
            self._notes.say(*parts, lead="  ")

    def _end_line(self) -> None:
        if self._open:
            self._write(self._open, "\n")
