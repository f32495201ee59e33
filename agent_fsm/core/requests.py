"""The fold of what models have been asked, so that each request is stored as a change to the last."""

from dataclasses import dataclass, field

from agent_fsm.core.values import Numbers, RequestRecord, Shown

WHOLE_HISTORY: tuple[Shown, ...] = ((0, None),)


@dataclass(slots=True)
class RequestLog:
    """The last request, in the terms of a `RequestRecord`."""

    numbers: dict[int, int] = field(default_factory=dict)
    """The number of each text, by its hash. The texts themselves need not stay in memory."""
    count: int = 0
    instructions: Numbers = ()
    tools: Numbers = ()
    options: int | None = None
    messages: tuple[Shown, ...] = WHOLE_HISTORY
    numbered_tools: tuple[object, Numbers] | None = field(default=None, compare=False)
    """A tuple of tools that are all stored, and their numbers. Most requests offer the same one."""

    def apply(self, record: RequestRecord) -> None:
        for text in record.texts or ():
            self.numbers[hash(text)] = self.count
            self.count += 1
        if record.instructions is not None:
            self.instructions = record.instructions
        if record.tools is not None:
            self.tools = record.tools
        if record.options is not None:
            self.options = record.options
        if record.messages is not None:
            self.messages = self.messages[: record.kept or 0] + record.messages
