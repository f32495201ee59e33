"""A conversation's history, and the marks on it that decide what a model may be shown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from agent_fsm.core.messages import AssistantMessage, Message, ToolResult, UserMessage


@dataclass(slots=True)
class Transcript:
    """Messages, divided into exchanges. An exchange is a question and all that was done to answer it.

    History is only ever cut between exchanges, so no cut can part a call from its result.
    """

    messages: list[Message] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Where each exchange starts in `messages`."""
    server_ids: set[str] = field(default_factory=set)
    summary: UserMessage | None = None
    summarised: int = 0
    """How many exchanges the summary stands for."""
    floors: dict[str, int] = field(default_factory=dict)
    """For each model that has overflowed, the first exchange that it is shown."""
    abridged: set[int] = field(default_factory=set)
    """Exchanges that overflowed a context by themselves, or whose images a server may have refused."""
    has_withheld: bool = False
    has_files: bool = False
    """With `has_withheld`, this saves a look at every message in the usual case."""

    def add(self, message: Message, *, opens: bool = False) -> None:
        if opens or not self.messages:
            self.starts.append(len(self.messages))
        self.messages.append(message)
        if message.withheld:
            self.has_withheld = True
        if message.role != "assistant" and message.files:
            self.has_files = True
        if isinstance(message, AssistantMessage) and message.tool_calls:
            self.server_ids.update(call.server_id for call in message.tool_calls if call.server_id)

    def withhold(self, index: int) -> None:
        self.messages[index] = replace(self.messages[index], withheld=True)
        self.has_withheld = True

    def withhold_unanswered(self, start: int) -> None:
        """Withhold the messages after the last reply, but none before `start`."""
        for index in reversed(range(start, len(self.messages))):
            if self.messages[index].role == "assistant":
                return
            self.withhold(index)

    def shown(self, index: int) -> Sequence[Message]:
        """An exchange as a model may see it, without what a hook or a filter did not pass."""
        messages = self.exchange(index)
        return list(_without_withheld(messages)) if self.has_withheld else messages

    def exchange(self, index: int) -> Sequence[Message]:
        end = self.starts[index + 1] if index + 1 < len(self.starts) else len(self.messages)
        return self.messages[self.starts[index] : end]


def _without_withheld(messages: Iterable[Message]) -> Iterator[Message]:
    """A reply goes with its calls' results. A result can't go alone, so it leaves a marker."""
    reply_is_withheld = False
    for message in messages:
        if message.role != "tool":
            reply_is_withheld = bool(message.withheld)
            if not message.withheld:
                yield message
        elif not reply_is_withheld:
            yield withheld_result(message) if message.withheld else message


def opens_withheld(turn: Sequence[Message]) -> bool:
    """Whether the message that began a turn is withheld. That follows from how the turn ended."""
    return bool(turn and turn[0].role == "user" and turn[0].withheld)


def withheld_result(result: ToolResult) -> ToolResult:
    text = "The tool ran, but its result was withheld."
    return ToolResult(result.call_id, result.name, text, result.is_error, withheld=True)


def history_fault(messages: Iterable[Message]) -> str | None:
    """Say how a history breaks the rule that each call has one result, directly after it, in call order."""
    owed: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            if not owed or message.call_id != owed.pop():
                return f"message {index} is a tool result, but not for the call whose result is due"
        elif owed:
            return f"message {index} comes before the result of call {owed[-1]!r}"
        elif message.role == "assistant":
            owed = [call.id for call in reversed(message.tool_calls)]
    return f"call {owed[-1]!r} has no result" if owed else None
