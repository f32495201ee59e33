"""`agent-fsm conversations show`: a journal, line by line."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing

from agent_fsm.cli import wording
from agent_fsm.cli.loading import open_store
from agent_fsm.cli.terminal import Part, Screen, one_line
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.units import count, duration
from agent_fsm.runtime.archive import Archive
from agent_fsm.stores import reading


async def show(id: str, location: str | None, *, follow: bool) -> None:
    timeline = _Timeline(id, Screen(sys.stdout))
    async with aclosing(open_store(location, "read")) as store:
        timeline.add(events := await Archive(store).events(id))
        try:
            if follow:
                async with aclosing(reading.follow(store, id, events[-1])) as later:
                    async for event in later:
                        timeline.add([event] if event.seq else [])
        finally:
            timeline.sum_up()


class _Timeline:
    def __init__(self, id: str, screen: Screen) -> None:
        self.conversation = Conversation()
        self._id, self._screen, self._day = id, screen, ""
        self._spent: dict[str, dict[str, float]] = {"lifecycle": defaultdict(float), "workflow": defaultdict(float)}

    def add(self, events: Sequence[ev.Event]) -> None:
        conversation = self.conversation
        for event in events:
            elapsed = max(0.0, event.time - conversation.time) if conversation.seq else 0.0
            self._spent["lifecycle"][conversation.state] += elapsed
            if conversation.visit:
                self._spent["workflow"][conversation.visit.state] += elapsed
            conversation.apply_stored([event], f"Conversation {self._id!r}")
            if parts := _said(event) or [*wording.describe(event), *_billed(event)]:
                day, time = wording.moment(event.time).split()
                if day != self._day:
                    self._day = day
                    self._screen.say((one_line(self._id), "bold"), (f" · {day}", "dim"))
                self._screen.say(*parts, lead=(f"{event.seq:>5}  {time}  ", "dim"))
            if isinstance(event, ev.TurnEnded):
                self._mark_if_withheld(event.message_id)

    def _mark_if_withheld(self, id: str) -> None:
        outcome, history = self.conversation.outcomes[id], self.conversation.transcript.messages
        if outcome.turn == id and (parts := wording.withheld(history[outcome.start : outcome.end])):
            self._screen.say(*parts, lead=" " * len("    1  00:00:00  "))

    def sum_up(self) -> None:
        conversation, say = self.conversation, self._screen.say
        now = conversation.state + (f", in {one_line(conversation.visit.state)}" if conversation.visit else "")
        turns = count(len(conversation.outcomes) + len(conversation.unsettled), "message")
        say()
        say((now, "bold"), f" · {turns} · {wording.tokens(conversation.usage)}")
        for chart, states in self._spent.items():
            if states:
                say((f"Time in each {chart} state, up to the last event:", "dim"))
            width = max((len(one_line(state)) for state in states), default=0)
            for state, seconds in states.items():
                say(f"  {one_line(state):<{width}}  {duration(seconds):>8}")


def _billed(event: ev.Event) -> list[Part]:
    """What a model call that gave no reply still used."""
    if isinstance(event, ev.ModelFailed | ev.HistorySummarised | ev.SummaryFailed):
        usage = event.usage
        if usage and (usage.total_tokens or usage.cost):
            return [(f" · {wording.tokens(usage)}", "dim")]
    return []


def _said(event: ev.Event) -> list[Part]:
    """What a live chat has no need to tell, or tells in its own way."""
    match event:
        case ev.MessageAccepted(move=ev.MoveRequest() as move):
            payload = f" {wording.as_json(move.payload)}" if move.payload else ""
            who = "the application" if move.visit is None else "a deadline"
            return [(f"◆ {who} fires {one_line(move.trigger)}", "magenta"), payload]
        case ev.MessageAccepted(regenerate=True):
            return [("↻ asked to regenerate", "yellow")]
        case ev.MessageAccepted(role=str(role), text=str(text)):
            return [(f"{role} (added): ", "bold"), text, *wording.attachments(event.files, event.images)]
        case ev.MessageAccepted(text=None):
            return [("◆ the application starts the workflow", "magenta")]
        case ev.MessageAccepted(text=str(text)):
            return [("user: ", "bold green"), (text, "bold"), *wording.attachments(event.files, event.images)]
        case ev.ModelResponded(message=message):
            calls = [f"[calls {one_line(call.name)} {one_line(call.arguments)}]" for call in message.tool_calls]
            said = " ".join(filter(None, [message.text.strip(), *calls, "[unfinished]" * message.interrupted]))
            cost = f"\n{one_line(event.model)} · {duration(event.seconds)} · {wording.tokens(event.usage)}"
            speaker = ("withheld: ", "yellow") if message.withheld else ("agent: ", "bold cyan")
            return [speaker, said, *wording.sources(message.citations), (cost, "dim")]
        case ev.ActionFinished(text=str(text)):
            return [("agent: ", "bold cyan"), text]
        case ev.TurnEnded(error=error) if error:
            return [(f"✗ {event.status}: ", "red"), one_line(error.message)]
        case ev.DataChanged():
            return [("◆ data ", "magenta"), wording.as_json(event.patch)]
        case ev.CancelRequested():
            return [("· asked to cancel: ", "yellow"), one_line(event.reason)]
        case ev.TurnResumed():
            return [("· a process took up the turn", "dim")]
        case ev.MessageJoined():
            return [("· the message joined the running turn", "dim")]
        case ev.HistoryImported():
            return [(f"· began with a history of {count(len(event.messages), 'message')}", "dim")]
        case ev.ConversationLinked():
            return [(f"· works for {one_line(event.parent)}", "dim")]
        case ev.BranchesStarted():
            tasks = [f"\n{number}. {one_line(task.text, 200)}" for number, task in enumerate(event.tasks, 1)]
            return [*wording.describe(event), *tasks]
        case ev.BranchStarted():
            return [(f"▸ branch {event.index + 1} ", "blue"), (f"in the conversation …/{one_line(event.key)}", "dim")]
        case ev.AgentAssigned(agent=ev.Assignment(name=name)):
            return [(f"· now belongs to the agent {one_line(repr(name))}", "dim")]
        case ev.LabelsChanged():
            labels = ", ".join(f"{key}={value}" for key, value in event.labels.items())
            return [(f"· labels: {one_line(labels) or 'none'}", "dim")]
        case ev.JournalCopied():
            return [("· everything above was forked or imported", "dim")]
    return []
