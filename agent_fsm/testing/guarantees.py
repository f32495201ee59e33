"""The guarantees that can be read off a journal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.lifecycle import LIFECYCLE, AgentState
from agent_fsm.core.transcript import history_fault

_EDGES = {(edge.source, edge.trigger): edge.target for edge in LIFECYCLE.edges}


def broken_guarantees(journal: Sequence[ev.Event]) -> Iterator[str]:
    """Say what is wrong with the journal of a conversation that should have come to rest."""
    if [event.seq for event in journal] != list(range(1, len(journal) + 1)):
        yield "The events are not numbered from 1 without a gap."
    state: str = AgentState.READY
    outcomes: Counter[str] = Counter()
    in_line: dict[str, None] = {}
    finished: set[str] = set()
    for event in journal:
        match event:
            case ev.StateChanged(chart="lifecycle"):
                if (event.source, event.target) != (state, _EDGES.get((state, event.trigger))):
                    yield f"Event {event.seq}, {event}, is not a move out of {state}."
                state = event.target
            case ev.MessageAccepted():
                outcomes[event.message_id] = 0
                if event.when_busy != "interrupt":
                    in_line[event.message_id] = None
            case ev.TurnStarted() if event.message_id in in_line:
                if event.message_id != (first := next(iter(in_line))):
                    yield f"Message {event.message_id!r} was handled before {first!r}, which came first."
                del in_line[event.message_id]
            case ev.MessageJoined():
                in_line.pop(event.message_id, None)
            case ev.TurnEnded():
                outcomes[event.message_id] += 1
                in_line.pop(event.message_id, None)
            case ev.Rewound() if state != AgentState.READY:
                yield f"The conversation was rewound in {state}, at event {event.seq}."
            case ev.ToolStarted() if event.call_id in finished:
                yield f"The finished call of '{event.name}' ran again at event {event.seq}."
            case ev.BranchStarted() if event.key in finished:
                yield f"Branch {event.index + 1} had been answered, and ran again at event {event.seq}."
            case ev.BranchFinished(status=ev.Status.ANSWERED):
                finished.add(event.key)
            case ev.ToolFinished():
                finished.add(event.result.call_id)
    if state != AgentState.READY:
        yield f"The conversation is left in {state}."
    yield from (f"Message {id!r} has {count} outcomes." for id, count in outcomes.items() if count != 1)
    conversation = Conversation.replay(journal)
    if fault := history_fault(conversation.transcript.messages):
        yield f"The history is not valid: {fault}."
    for id, outcome in conversation.outcomes.items():
        messages = conversation.messages_of(outcome)
        last = messages[-1] if messages else None
        cut = last is not None and last.role == "assistant" and last.interrupted
        if cut and outcome.status is ev.Status.ANSWERED and outcome.workflow_state is None:
            yield f"Message {id!r} was answered with text that had been cut."
