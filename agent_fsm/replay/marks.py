"""What counts as behaviour: the events that a replay must repeat, and how each reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from pydantic_core import from_json, to_json

from agent_fsm.core import events as ev
from agent_fsm.core.decisions import TURN_ENDED
from agent_fsm.core.messages import AssistantMessage, ToolCall

_CHARS = 200


class Kind(Enum):
    TURN = auto()
    JOIN = auto()
    REPLY = auto()
    CORRECTION = auto()
    CALL = auto()
    RESULT = auto()
    REFUSAL = auto()
    APPROVAL = auto()
    MOVE = auto()
    DEADLINE = auto()
    PROMPT = auto()
    ACTION = auto()
    BRANCH = auto()
    OUTCOME = auto()


@dataclass(frozen=True, slots=True)
class Mark:
    """One thing that an agent did."""

    kind: Kind
    event: ev.Event
    key: object
    """What must be the same in a replay."""
    line: str
    name: str = ""
    """The tool or the state that it concerns."""
    strand: str | int | None = None
    """Its call or its branch. The marks of different strands may come in any order."""
    words: str | None = None
    """Text that must be the same too, if both sides know it."""

    def repeats(self, recorded: Mark) -> bool:
        has_same_words = None in (self.words, recorded.words) or self.words == recorded.words
        return (self.kind, self.key) == (recorded.kind, recorded.key) and has_same_words

    @property
    def in_full(self) -> str:
        """Its line, with the arguments of a reply's calls."""
        if isinstance(self.event, ev.ModelResponded):
            return " ".join(
                [self.line, *(shown(call.arguments) for call in self.event.message.tool_calls)]
            )
        return self.line

    @property
    def is_aftermath(self) -> bool:
        """Whether it only tidies up after an error, which the next mark names."""
        event = self.event
        if isinstance(event, ev.ToolFinished):
            return self.key == "cut off" or event.result.text.startswith(TURN_ENDED)
        return isinstance(event, ev.ModelResponded) and event.message.interrupted

    @property
    def is_workflows(self) -> bool:
        is_deadlines = self.kind is Kind.OUTCOME and self.name == "deadline"
        return is_deadlines or self.kind in (Kind.MOVE, Kind.DEADLINE, Kind.PROMPT, Kind.ACTION)


def may_be_marked(event: ev.Event) -> bool:
    if type(event) is ev.StateChanged:
        return event.chart == "workflow"
    return type(event) in _MARKED


class Marker:
    """Finds the marks in one journal. `rename` gives a state's present name."""

    def __init__(self, rename: Callable[[str], str] = str) -> None:
        self._rename = rename
        self._turn: str | None = None
        self._joined: set[str] = set()
        self._deadlines: set[str] = set()
        self._running: set[str] = set()
        self._branches: dict[str, int] = {}
        self._previous: ev.Event | None = None

    def mark(self, event: ev.Event) -> Mark | None:
        mark = _MARKED[type(event)](self, event) if may_be_marked(event) else None
        self._previous = event
        return mark

    def _id(self, message_id: str | None) -> str | None:
        """A deadline's id depends on its place in the journal."""
        return "deadline" if message_id in self._deadlines else message_id

    def _accepted(self, event: ev.MessageAccepted) -> Mark | None:
        if not (event.move and event.is_deadline):
            return None
        self._deadlines.add(event.message_id)
        trigger = event.move.trigger
        return Mark(Kind.DEADLINE, event, trigger, f"the deadline {trigger!r} passes", trigger)

    def _turn_started(self, event: ev.TurnStarted) -> Mark:
        self._turn = event.message_id
        return Mark(Kind.TURN, event, self._id(event.message_id), "a turn starts")

    def _message_joined(self, event: ev.MessageJoined) -> Mark:
        self._joined.add(event.message_id)
        return Mark(Kind.JOIN, event, event.message_id, "the message joins the turn")

    def _turn_ended(self, event: ev.TurnEnded) -> Mark | None:
        id, error = self._id(event.message_id), event.error
        # A deadline that is withdrawn is set again. One that lapses or is dropped is the agent's doing.
        before = self._previous
        is_kept = type(before) is ev.DeadlineSet and before.message_id == event.message_id
        is_waiting = event.message_id != self._turn and (id != "deadline" or is_kept)
        if (is_waiting and event.status is ev.Status.CANCELLED) or id in self._joined:
            return None
        what = "the turn" if event.message_id == self._turn else "a request"
        line = f"{what} is answered" if error is None else f"{what} ends with {quote(str(error))}"
        name = "deadline" if id == "deadline" else error.kind if error else ""
        return Mark(Kind.OUTCOME, event, (id, error and error.kind), line, name)

    def _responded(self, event: ev.ModelResponded) -> Mark:
        message = event.message
        line = f"model: {_said(message)}" + " (stopped)" * message.interrupted
        key = message.interrupted or calls_of(message.tool_calls)
        return Mark(
            Kind.REPLY, event, key, line, words=None if message.interrupted else message.text
        )

    def _model_failed(self, event: ev.ModelFailed) -> Mark | None:
        line = f"the model fails with {quote(str(event.error))}"
        return Mark(Kind.REPLY, event, event.error.kind, line) if event.retry_in is None else None

    def _prompted(self, event: ev.ModelPrompted) -> Mark:
        if event.correction:
            return Mark(
                Kind.CORRECTION, event, None, f"the answer is sent back: {quote(event.text)}"
            )
        return Mark(Kind.PROMPT, event, None, f"prompt: {quote(event.text)}")

    def _tool_started(self, event: ev.ToolStarted) -> Mark:
        self._running.add(event.call_id)
        line = f"{shown(event.name)} runs with {shown(event.arguments)}"
        key = event.name, _value(event.arguments)
        return Mark(Kind.CALL, event, key, line, event.name, event.call_id)

    def _tool_finished(self, event: ev.ToolFinished) -> Mark:
        result = event.result
        name, text, id = shown(result.name), quote(result.text), result.call_id
        if id not in self._running:  # It was refused, or it asked for a move.
            line = f"{name} is {'refused' if result.is_error else 'accepted'}: {text}"
            kind = Kind.REFUSAL if result.is_error else Kind.RESULT
            return Mark(kind, event, None, line, result.name, id)
        if event.seconds is None:
            return Mark(Kind.RESULT, event, "cut off", f"{name} is cut off", result.name, id)
        words = None if result.withheld else result.text
        return Mark(Kind.RESULT, event, "ran", f"{name} returns {text}", result.name, id, words)

    def _approval(self, event: ev.ApprovalRequested) -> Mark:
        call, strand = event.approval, self._branches.get(event.call_id, event.call_id)
        line = f"{shown(call.name)} waits for approval"
        return Mark(Kind.APPROVAL, event, call.id, line, call.name, strand)

    def _workflow_started(self, event: ev.WorkflowStarted) -> Mark:
        state = self._rename(event.state)
        return Mark(Kind.MOVE, event, state, f"the workflow starts in {state!r}", state)

    def _moved(self, event: ev.StateChanged) -> Mark:
        source, target = self._rename(event.source), self._rename(event.target)
        line = shown(f"{source} --{event.trigger}--> {target}")
        return Mark(Kind.MOVE, event, target, line, target)

    def _action_started(self, event: ev.ActionStarted) -> Mark:
        state = self._rename(event.state)
        line = f"the {event.action} of {state!r} runs"
        return Mark(Kind.ACTION, event, (state, event.action), line, state)

    def _action_finished(self, event: ev.ActionFinished) -> Mark:
        error = event.error
        how = f"fails with {quote(str(error))}" if error else f"returns {quote(event.text or '')}"
        line = f"the {event.action} {how if error or event.text else 'is done'}"
        return Mark(Kind.ACTION, event, (event.action, error is None), line)

    def _branches_started(self, event: ev.BranchesStarted) -> Mark:
        state, tasks = self._rename(event.state), [task.branch for task in event.tasks]
        return Mark(Kind.BRANCH, event, tasks, f"{state!r} has {len(tasks)} tasks", state)

    def _branch_started(self, event: ev.BranchStarted) -> Mark:
        index = self._branches[event.key] = event.index
        return Mark(Kind.BRANCH, event, None, f"branch {index + 1} starts", strand=index)

    def _branch_finished(self, event: ev.BranchFinished) -> Mark | None:
        if event.status is ev.Status.CANCELLED:  # A fork cancels them without a word.
            return None
        how = f"fails with {quote(str(event.error))}" if event.error else "is answered"
        line = f"branch {event.index + 1} {how}"
        return Mark(Kind.BRANCH, event, event.status, line, strand=event.index)


_MARKED: dict[type[ev.Event], Callable[..., Mark | None]] = {
    ev.MessageAccepted: Marker._accepted,
    ev.TurnStarted: Marker._turn_started,
    ev.MessageJoined: Marker._message_joined,
    ev.TurnEnded: Marker._turn_ended,
    ev.ModelResponded: Marker._responded,
    ev.ModelFailed: Marker._model_failed,
    ev.ModelPrompted: Marker._prompted,
    ev.ToolStarted: Marker._tool_started,
    ev.ToolFinished: Marker._tool_finished,
    ev.ApprovalRequested: Marker._approval,
    ev.WorkflowStarted: Marker._workflow_started,
    ev.StateChanged: Marker._moved,
    ev.ActionStarted: Marker._action_started,
    ev.ActionFinished: Marker._action_finished,
    ev.BranchesStarted: Marker._branches_started,
    ev.BranchStarted: Marker._branch_started,
    ev.BranchFinished: Marker._branch_finished,
}


def calls_of(calls: Sequence[ToolCall]) -> list[tuple[str, object]]:
    return [(call.name, _value(call.arguments)) for call in calls]


def _value(arguments: str) -> object:
    try:
        return from_json(arguments, allow_inf_nan=False)
    except ValueError:
        return arguments


def _said(message: AssistantMessage) -> str:
    calls = [f"calls {shown(call.name)}" for call in message.tool_calls]
    return ", ".join([quote(message.text), *calls] if message.text or not calls else calls)


def input_line(event: ev.Event) -> str | None:
    match event:
        case ev.MessageAccepted(move=ev.MoveRequest() as move):
            payload = shown(to_json(move.payload).decode()) if move.payload else ""
            return f"the application fires {move.trigger!r} {payload}".rstrip()
        case ev.MessageAccepted(text=str(text)):
            return f"{event.role or 'user'}: {quote(text)}"
        case ev.MessageAccepted():
            return f"the application asks to {'regenerate' if event.regenerate else 'start'}"
        case ev.ApprovalDecided():
            return f"the call is {'approved' if event.approved else 'denied'}"
        case ev.CancelRequested() | ev.TurnEnded():
            return "the message is cancelled"
        case ev.TurnResumed():
            return "the process dies, and another takes the turn"
        case ev.Rewound():
            return "the conversation is rewound"
    return None


def quote(text: str) -> str:
    return repr(text[:_CHARS]) + "…" * (len(text) > _CHARS)


def shown(text: str, limit: int | None = _CHARS) -> str:
    """On one line, and with nothing in it that a terminal would obey."""
    safe = text[:limit]
    if not safe.isprintable():
        safe = "".join(each if each.isprintable() else repr(each)[1:-1] for each in safe)
    return safe + "…" * (len(text) > (limit or len(text)))
