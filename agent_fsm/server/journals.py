"""A conversation as it was at any event. The page asks for this, so the fold is written only in the core."""

from collections import OrderedDict

from agent_fsm.core import events as ev
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.chart import Edge
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import InputError, UnknownConversationError
from agent_fsm.stores.base import Store
from agent_fsm.stores.content import attachments_in
from agent_fsm.stores.reading import PAGE, read_on

_KEPT = 8


class KeptJournal:
    """A journal, and a fold that moves along it."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.events: list[ev.Event] = []
        self.states: dict[str, None] = {}
        self.edges: dict[Edge, None] = {}
        """With `states`, as much of the workflow as the whole journal shows, in order of first sight."""
        self.attachments: dict[str, Attachment] = {}
        self._conversation = Conversation()

    def extend(self, events: list[ev.Event]) -> None:
        self.events += events
        self.attachments.update((file.hash, file) for file in attachments_in(events))
        for event in events:
            if isinstance(event, ev.WorkflowStarted | ev.StateRenamed):
                self.states[event.state] = None
            elif isinstance(event, ev.StateChanged) and event.chart == "workflow":
                self.states |= {event.source: None, event.target: None}
                self.edges[Edge(event.source, event.trigger, event.target)] = None

    def at(self, seq: int | None) -> Conversation:
        """The fold up to an event, or to the last. It is good until the caller next awaits."""
        if not self.events and seq != 0:
            raise UnknownConversationError(f"There is no conversation {self.id!r} in the store.")
        if seq is not None and seq > len(self.events):
            raise InputError(f"There is no event {seq}: the events of {self.id!r} are 1 to {len(self.events)}.")
        conversation, self._conversation = self._conversation, Conversation()  # A fold that fails is not kept.
        if seq is not None and seq < conversation.seq:
            conversation = Conversation()
        conversation.apply_stored(self.events[conversation.seq : seq], f"Conversation {self.id!r}")
        self._conversation = conversation
        return conversation


class Journals:
    """Keeps the few conversations that are being looked at, so that following one reads only what is new."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: OrderedDict[str, KeptJournal] = OrderedDict()

    async def get(self, id: str) -> KeptJournal:
        journal = self._kept.get(id) or KeptJournal(id)
        try:
            while True:
                seq, time = (journal.events[-1].seq, journal.events[-1].time) if journal.events else (0, 0.0)
                page = await read_on(self._store, id, seq, time)
                journal.extend([event for event in page if event.seq > len(journal.events)])
                if len(page) < PAGE:
                    break
        except UnknownConversationError:  # It may have begun again.
            self._kept.pop(id, None)
            return await self.get(id)
        self._kept[id] = journal
        self._kept.move_to_end(id)
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
        return journal
