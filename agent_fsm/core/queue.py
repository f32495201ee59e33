"""The fold of a conversation's waiting messages."""

from collections import OrderedDict
from itertools import takewhile

from agent_fsm.core.events import MessageAccepted


class Queue:
    """First in, first out, except that an interrupt goes before all but deadlines and interrupts."""

    __slots__ = ("steering", "waiting")

    def __init__(self) -> None:
        self.waiting: OrderedDict[str, MessageAccepted] = OrderedDict()
        self.steering: dict[str, MessageAccepted] = {}
        """Those of the waiting messages that a running turn may take up, requests for moves included."""

    def copy(self) -> Queue:
        copy = Queue()
        copy.waiting = self.waiting.copy()
        copy.steering = self.steering.copy()
        return copy

    def add(self, message: MessageAccepted) -> None:
        if message.when_busy == "interrupt":
            ahead = list(takewhile(_is_urgent, self.waiting.values()))
            self.waiting[message.message_id] = message
            for urgent in reversed([*ahead, message]):
                self.waiting.move_to_end(urgent.message_id, last=False)
            return
        self.waiting[message.message_id] = message
        if message.when_busy == "steer" and not (message.overrides or message.holder):
            self.steering[message.message_id] = message

    def take(self, message_id: str) -> MessageAccepted:
        self.steering.pop(message_id, None)
        return self.waiting.pop(message_id)


def _is_urgent(message: MessageAccepted) -> bool:
    return message.when_busy == "interrupt" or message.is_deadline
