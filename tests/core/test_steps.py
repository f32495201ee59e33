"""`next_step` as a table: a journal, and what its turn does next. No event loop is involved."""

import pytest
from pydantic import BaseModel

from agent_fsm import AssistantMessage, State, ToolCall, ToolResult, Transition, Workflow, tool
from agent_fsm import events as ev
from agent_fsm.core import decisions, lifecycle, steps
from agent_fsm.core.batch import Batch
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import Failure


class Data(BaseModel):
    ready: bool = False


def code(context):
    pass


SHOP = Workflow(
    [
        State("Open", instructions="Help.", on_exit=code),
        State("Pay", on_enter=code, run=code),
        State("Ship", run=tool(code, idempotent=True)),
        State("Ask", prompt="Well?"),
        State("Done", final=True),
    ],
    [
        Transition("ready", "Open", "Pay", by="auto", guard=lambda data: data.ready),
        Transition("rush", "Open", "Pay", after=30, guard=lambda data: data.ready),
        Transition("expire", "Open", "Done", after=60),
        Transition("close", ["Open", "Pay"], "Done", by="app"),
        Transition("paid", "Pay", "Ship", by="auto"),
        Transition("shipped", "Ship", "Ask", by="auto"),
        Transition("asked", "Ask", "Done", by="auto"),
    ],
    data=Data,
    renamed={"Browsing": "Open"},
)
CUT_OFF, RAISED = Failure("TurnCancelledError", "Stop."), Failure("CallbackError", "Oops.")


def send(id="m", text="Hi", **fields):
    return lambda now: decisions.accept(now, ev.MessageAccepted(text, message_id=id, **fields), None)


def fire(trigger, id="f", visit=None):
    return send(id, None, move=ev.MoveRequest(trigger, visit=visit), when_busy="steer")


def take(now):
    return decisions.take(now, now.current.message_id, "host", alone=False)


def cancel(now):
    return decisions.cancel(now, [now.current.message_id], "Stop.")


def fail(now):
    failure = Failure("TransientModelError", "Busy.")
    return [ev.ModelFailed(failure, "model", 1, retry_in=5), *lifecycle.fire(now.state, "fail")]


def says(text="", *calls):
    return ev.ModelResponded(AssistantMessage(text, tuple(ToolCall("f", id=id) for id in calls)), "model", 1, 0)


def result(id):
    return ev.ToolFinished(ToolResult(id, "f", "ok"))


def move(source, target):
    return ev.StateChanged(source, "go", target, chart="workflow")


def ran(action, error=None):
    return [ev.ActionStarted("", action), ev.ActionFinished(action, error=error)]


ASKED = [send(), take]
OPEN = [*ASKED, ev.WorkflowStarted("Open", {"ready": False})]
VISIT = 5
PAYING = [*OPEN, move("Open", "Pay"), *ran("on_exit")]
ENTERED = [*PAYING, *ran("on_enter")]
SHIPPING = [*OPEN, move("Pay", "Ship")]
ASKING = [*OPEN, move("Ship", "Ask")]
TIMED = [*OPEN, ev.DeadlineSet("expire", 40)]
EXPIRED = [*TIMED, says("Hello."), decisions.end, fire("expire", visit=VISIT), take]

WITHOUT_A_WORKFLOW = {
    "a message": (ASKED, "CallModel"),
    "an answer": ([*ASKED, says("Hello.")], "End"),
    "calls": ([*ASKED, says("", "a", "b")], "RunTools a b"),
    "one of two results": ([*ASKED, says("", "a", "b"), result("b")], "RunTools a"),
    "every result": ([*ASKED, says("", "a"), result("a")], "CallModel"),
    "a cancel among calls": ([*ASKED, says("", "a"), cancel], "End TurnCancelledError"),
    "a failed call": ([*ASKED, fail], "Wait 5"),
    "a cancel in backoff": ([*ASKED, fail, cancel], "End TurnCancelledError"),
    "a queued message": ([*ASKED, send("n")], "CallModel"),
    "a steering message": ([*ASKED, send("n", when_busy="steer")], "Admit n"),
    "steering among calls": ([*ASKED, says("", "a"), send("n", when_busy="steer")], "RunTools a"),
    "steering too late": ([*ASKED, says("Hello."), send("n", when_busy="steer")], "End"),
    "steering by another": ([*ASKED, send("n", when_busy="steer", metadata={"a": 1})], "CallModel"),
    "a correction": ([*ASKED, says("{"), ev.ModelPrompted("Again.", correction=True)], "CallModel"),
}
WITH_A_WORKFLOW = {
    "not started": (ASKED, "Append WorkflowStarted DeadlineSet"),
    "started": (OPEN, "CallModel"),
    "an old name": ([*ASKED, ev.WorkflowStarted("Browsing", {})], "Append StateRenamed"),
    "a lost name": ([*ASKED, ev.WorkflowStarted("Gone", {})], "End ChartError"),
    "a guard holds": ([*OPEN, ev.DataChanged((("set", ("ready",), True),))], "Move ready"),
    "calls before a move": ([*OPEN, says("", "a"), fire("close")], "RunTools a"),
    "a requested move": ([*OPEN, fire("close")], "Move close"),
    "an illegal request": ([*OPEN, fire("paid")], "Append TurnEnded"),
    "a deadline ahead": ([*OPEN, ev.DeadlineSet("expire", 41)], "CallModel"),
    "a deadline passed": ([*OPEN, ev.DeadlineSet("expire", 40)], "Append MessageAccepted"),
    "a deadline queued": ([*TIMED, fire("expire", visit=VISIT)], "Move expire"),
    "its guard fails": ([*OPEN, ev.DeadlineSet("rush", 30), fire("rush", visit=VISIT)], "Append DeadlineSet TurnEnded"),
    "it has lapsed": ([*OPEN, fire("expire", visit=1)], "Append TurnEnded"),
    "its own turn": (EXPIRED, "Move expire"),
    "its turn cancelled": ([*EXPIRED, cancel], "End TurnCancelledError DeadlineSet"),
    "exit first": ([*OPEN, move("Open", "Pay"), fire("close")], "RunAction Open on_exit"),
    "then entry": (PAYING, "RunAction Pay on_enter"),
    "a failed exit": ([*OPEN, move("Open", "Pay"), *ran("on_exit", RAISED)], "RunAction Pay on_enter"),
    "a failed entry": ([*PAYING, *ran("on_enter", RAISED)], "RunAction Pay on_enter"),
    "leaving after it": ([*PAYING, *ran("on_enter", RAISED), fire("close")], "Move close"),
    "then the work": (ENTERED, "RunAction Pay run"),
    "a crash in it": ([*ENTERED, ev.ActionStarted("Pay", "run")], "FailAction run"),
    "a cancel in it": ([*ENTERED, *ran("run", CUT_OFF)], "FailAction run"),
    "idempotent work": ([*SHIPPING, ev.ActionStarted("Ship", "run")], "RunAction Ship run again"),
    "the work is done": ([*ENTERED, *ran("run")], "Move paid"),
    "a prompt": (ASKING, "Prompt Ask"),
    "prompted": ([*ASKING, ev.ModelPrompted("Well?")], "CallModel"),
    "answered": ([*ASKING, ev.ModelPrompted("Well?"), says("Yes.")], "Move asked"),
    "into a final state": ([*OPEN, move("Ask", "Done")], "CallModel"),
    "after the end": ([*OPEN, move("Ask", "Done"), decisions.end, send("n"), take], "End WorkflowFinishedError"),
}


def fold(journal):
    conversation = Conversation()
    for item in journal:
        batch = Batch(conversation, 0)
        batch.add(item(conversation) if callable(item) else [item])
        conversation.apply_stored(batch.events, "The row")
    return conversation


def in_words(step):
    match step:
        case steps.RunTools():
            words = [call.call.id for call in step.calls]
        case steps.RunAction():
            words = [step.state, step.kind, *(["again"] if step.repeats else [])]
        case steps.FailAction():
            words = [step.kind]
        case steps.Prompt():
            words = [step.state.name]
        case steps.Admit():
            words = [step.message.message_id]
        case steps.Wait():
            words = [f"{step.until:g}"]
        case steps.Move():
            words = [step.transition.trigger]
        case steps.Append():
            words = [type(event).__name__ for event in step.events]
        case steps.End(error=error) if error:
            words = [type(thing).__name__ for thing in (error, *step.events)]
        case _:
            words = []
    return " ".join([type(step).__name__, *words])


@pytest.mark.parametrize(
    ("workflow", "journal", "expected"),
    [
        pytest.param(workflow, *row, id=name)
        for workflow, table in [(None, WITHOUT_A_WORKFLOW), (SHOP, WITH_A_WORKFLOW)]
        for name, row in table.items()
    ],
)
def test_the_next_step(workflow, journal, expected):
    conversation = fold(journal)
    before = repr(conversation)
    assert in_words(steps.next_step(conversation, workflow, 40)) == expected
    assert repr(conversation) == before


@pytest.mark.parametrize("name", WITH_A_WORKFLOW)
def test_a_preview_decides_as_the_stored_fold_would_and_leaves_that_alone(name):
    journal, expected = WITH_A_WORKFLOW[name]
    for saved in range(len(journal)):
        stored = fold(journal[:saved])
        before = repr(stored), list(stored.queue.waiting)
        batch = Batch(stored, 0)
        for item in journal[saved:]:
            batch.add(item(batch.conversation) if callable(item) else [item])
        assert in_words(steps.next_step(batch.conversation, SHOP, 40)) == expected
        assert (repr(stored), list(stored.queue.waiting)) == before
