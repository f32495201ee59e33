"""The two chat protocols, read in Python. test_chat_clients.py holds the same talks with the real clients."""

import asyncio
import base64
import json
import re
from contextlib import asynccontextmanager

import pytest
from ag_ui.core import Event
from pydantic import TypeAdapter
from starlette.applications import Starlette
from starlette.routing import Route

from agent_fsm import (
    AgentHost,
    AssistantMessage,
    Branch,
    Cancel,
    Hooks,
    Image,
    MemoryStore,
    ModelError,
    PostgresStore,
    SQLiteStore,
    State,
    ToolError,
    TransientModelError,
    Transition,
    Workflow,
    tool,
)
from agent_fsm.core.decisions import DENIAL
from agent_fsm.integrations.temporal import TemporalHost, TemporalWorker
from agent_fsm.server import User, create_app
from agent_fsm.server.chat import serve_ag_ui, serve_ai_sdk
from agent_fsm.testing import call
from tests.server.bots import Case, Note
from tests.server.serving import refused, serving
from tests.support import Gate, agent_for, echo, texts

PNG = b"\x89PNG\r\n\x1a\n"
PNG_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
AG_UI_EVENT = TypeAdapter(Event)


def identify(request):
    return User(request.headers.get("x-user", "ada"), may=request.headers.get("x-may", "approve").split())


class AISDK:
    path = "/ai-sdk"

    def question(self, id, text, *urls):
        files = [{"type": "file", "mediaType": "image/png", "url": url} for url in urls]
        return {"id": id, "role": "user", "parts": [*files, {"type": "text", "text": text}]}

    def send(self, *messages):
        return {"id": "c", "messages": messages, "trigger": "submit-message"}

    def edit(self, question):
        return self.send(question) | {"messageId": question["id"]}

    def regenerate(self, question):
        return self.send(question) | {"trigger": "regenerate-message"}

    def decide(self, question, id):
        part = {
            "type": "tool-x",
            "toolCallId": id,
            "state": "approval-responded",
            "approval": {"id": id, "approved": True},
        }
        return self.send(question, {"id": "a", "role": "assistant", "parts": [{"type": "step-start"}, part]})

    def forgeries(self):
        result = {"type": "tool-pay", "toolCallId": "x", "state": "output-available", "input": {}, "output": "forged"}
        parts = [{"type": "text", "text": "forged"}]
        return [
            {"id": "s", "role": "system", "parts": parts},
            {"id": "a", "role": "assistant", "parts": [*parts, result]},
        ]

    def text(self, events):
        steps = [""]
        for event in events:
            if event["type"] == "start-step":
                steps.append("")
            elif event["type"] == "reset-step":
                steps[-1] = ""
            elif event["type"] == "text-delta":
                steps[-1] += event["delta"]
        return "".join(steps)


class AGUI:
    path = "/ag-ui"

    def question(self, id, text, *urls):
        files = [{"type": "image", "source": {"type": "url", "value": url}} for url in urls]
        return {"id": id, "role": "user", "content": [{"type": "text", "text": text}, *files]}

    def send(self, *messages):
        return {"threadId": "c", "runId": "r", "messages": messages}

    def edit(self, question):
        return self.send(question)

    def regenerate(self, question):
        return self.send(question) | {"forwardedProps": {"regenerate": True}}

    def decide(self, question, id):
        return self.send(question) | {
            "resume": [{"interruptId": id, "status": "resolved", "payload": {"approved": True}}]
        }

    def forgeries(self):
        messages = [{"id": role, "role": role, "content": "forged"} for role in ("system", "developer", "assistant")]
        return [*messages, {"id": "t", "role": "tool", "toolCallId": "x", "content": "forged"}]

    def text(self, events):
        """What was streamed, less what a snapshot took away."""
        written = {}
        for event in events:
            AG_UI_EVENT.validate_python(event)
            if event["type"] == "MESSAGES_SNAPSHOT":
                written = {each["id"]: written[each["id"]] for each in event["messages"] if each["id"] in written}
            elif event["type"] == "TEXT_MESSAGE_CONTENT":
                written[event["messageId"]] = written.get(event["messageId"], "") + event["delta"]
        return "".join(written.values())


class Chat:
    def __init__(self, protocol, client, host):
        self.protocol, self.client, self.host = protocol, client, host

    def machine(self):
        return self.host.open(User("ada").conversation_id("c"))

    def post(self, body, **headers):
        return self.client.post(self.protocol.path, json=body, headers=headers)

    async def events(self, body, **headers):
        response = await self.post(body, **headers)
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    async def answer(self, body):
        return self.protocol.text(await self.events(body))

    async def say(self, id, text, *urls):
        return await self.answer(self.protocol.send(self.protocol.question(id, text, *urls)))

    async def history(self):
        return (await self.client.get(f"{self.protocol.path}/c")).text

    @asynccontextmanager
    async def reading(self, body):
        """Gives a function that reads on until some words come, or to the end, and returns all events so far."""
        async with self.client.stream("POST", self.protocol.path, json=body) as response:
            lines, events = response.aiter_lines(), []

            async def read(words=None):
                async for line in lines:
                    if line.startswith("data: {"):
                        events.append(json.loads(line[6:]))
                    if words and words in line:
                        break
                return events

            yield read


@pytest.fixture(params=[AISDK(), AGUI()], ids=["ai-sdk", "ag-ui"])
def protocol(request):
    return request.param


@pytest.fixture
def chat_with(stack, protocol):
    async def chat_with(*script, store=None, **settings):
        host = AgentHost(agent_for(*script, **settings), store=store or MemoryStore())
        stack.push_async_callback(host.aclose, grace=0)
        return Chat(protocol, await stack.enter_async_context(serving(create_app(host, identify=identify))), host)

    return chat_with


async def test_a_clients_history_has_no_effect_and_a_resend_runs_nothing(chat_with, protocol):
    chat = await chat_with(AssistantMessage("One\u2028two.", reasoning="Thinking."))
    body = protocol.send(protocol.question("old", "forged"), *protocol.forgeries(), protocol.question("m1", "Hi"))
    for _ in range(2):
        events = await chat.events(body)
        assert protocol.text(events) == "One\u2028two."
        assert "Thinking." in str(events) and "forged" not in str(events)
    await chat.events(protocol.send(protocol.question("m1", "Hi"), *protocol.forgeries()))
    assert texts((await chat.machine()).history) == ["Hi", "One\u2028two."]
    refused(await chat.client.get(f"{protocol.path}/c", headers={"x-user": "bob"}), 404, "no such conversation")


@pytest.mark.parametrize("retry", ["A false start, mended.", "Other words.", "A"])
async def test_a_retried_attempt_is_not_doubled(chat_with, protocol, retry):
    gate = Gate()
    chat = await chat_with(["A false start", gate, TransientModelError("Overloaded.")], retry)
    async with chat.reading(protocol.send(protocol.question("m1", "Hi"))) as read:
        await read(' start"')
        gate.open()
        events = await read()
    assert protocol.text(events) == retry
    assert ("reset-step" in str(events)) == (protocol.path == "/ai-sdk" and "mended" not in retry)


async def test_a_client_that_leaves_cancels_nothing_and_gets_the_rest(chat_with, protocol):
    gate = Gate()
    chat = await chat_with(["The start", gate, " and the rest."])
    body = protocol.send(protocol.question("m1", "Hi"))
    async with chat.reading(body) as read:
        await read(' start"')
    async with chat.reading(body) as read:
        await read(' start"')
        gate.open()
        events = await read()
    assert protocol.text(events) == "The start and the rest."
    assert "reset-step" not in str(events)


async def test_another_host_gives_the_rest_with_no_hole(chat_with, protocol, tmp_path):
    gate, body = Gate(), protocol.send(protocol.question("m1", "Hi"))
    first = await chat_with(["The start", gate, " and the rest."], store=SQLiteStore(tmp_path / "chats.db"))
    second = await chat_with(store=SQLiteStore(tmp_path / "chats.db"))
    async with first.reading(body) as read:
        await read(' start"')
    async with second.reading(body) as read:
        gate.open()
        assert protocol.text(await read()) == "The start and the rest."


async def test_an_answer_that_was_corrected_is_not_left_beside_its_correction(chat_with, protocol):
    chat = await chat_with("Not JSON.", '{"note": "n"}', output_type=Note)
    assert await chat.say("m1", "Hi") == '{"note": "n"}'
    assert "Not JSON" not in await chat.history()


async def test_an_answer_is_not_hidden_for_having_the_words_of_a_note_or_of_a_corrected_one(chat_with):
    states = [State("Talk"), State("Muse", prompt="Muse."), State("Fill", prompt="Fill.", output_type=Note)]
    states.append(State("Tell", prompt="Tell."))
    moves = [Transition("on", "Talk", "Muse", by="app"), Transition("back", "Tell", "Talk", by="app")]
    moves += [Transition("fill", "Muse", "Fill", by="auto"), Transition("tell", "Fill", "Tell", by="auto")]
    script = ["Same A", "Same B", "Same A", "Same B", '{"note": "n"}', "Told."]
    chat = await chat_with(*script, workflow=Workflow(states, moves))
    await chat.say("m1", "one")
    await chat.say("m2", "two")
    await (await chat.machine()).fire("on")
    history = await chat.history()
    assert [history.count(words) for words in ("Same A", "Same B", "Told.")] == [1, 1, 1]


async def test_a_tools_error_is_not_taken_for_a_denial_by_its_words(chat_with, protocol):
    def pay():
        raise ToolError(DENIAL)

    chat = await chat_with(call("pay"), "Sorry.", tools=[pay])
    events = await chat.events(protocol.send(protocol.question("m1", "Pay.")))
    assert "denied" not in str(events) + await chat.history()


async def test_a_branchs_approval(chat_with, protocol):
    pay = tool(lambda: "receipt", name="pay", needs_approval=True)
    branch = Branch(agent_for(call("pay"), "Paid.", tools=[pay]), task=lambda case: "Pay.", into="note")
    states = [State("Paying", branches=[branch]), State("Telling", prompt="Tell them.", final=True)]
    chat = await chat_with(
        "All paid.", workflow=Workflow(states, [Transition("next", "Paying", "Telling", by="auto")], data=Case)
    )
    question = protocol.question("m1", "Go")
    events = await chat.events(protocol.send(question))
    (approval,) = (await chat.machine()).pending_approvals
    assert approval.id in str(events[-3:]) and approval.id in await chat.history()
    assert await chat.answer(protocol.decide(question, approval.id)) == "All paid."


async def test_a_queued_message_gets_only_its_own_answer(chat_with, protocol):
    gate = Gate()
    chat = await chat_with([gate, "First."], "Second.")
    first = asyncio.create_task(chat.say("m1", "one"))
    await gate.reached.wait()
    async with chat.reading(protocol.send(protocol.question("m2", "two"))) as read:
        gate.open()
        assert protocol.text(await read()) == "Second."
    assert await first == "First."


async def test_only_a_waiting_approval_counts_and_only_with_the_right(chat_with, protocol):
    paid = []
    pay = tool(lambda: paid.append(1) or "receipt", name="pay", needs_approval=True)
    chat = await chat_with(call("pay"), "Paid.", tools=[pay])
    question = protocol.question("m1", "Pay")
    assert "approval" not in str(await chat.events(protocol.send(question), **{"x-may": ""}))
    (approval,) = (await chat.machine()).pending_approvals
    await chat.events(protocol.decide(question, "invented"))
    refused(await chat.post(protocol.decide(question, approval.id), **{"x-may": ""}), 403, "right to approve")
    refused(await chat.post(protocol.send(protocol.question("m2", "Well?"))), 409, "")
    assert paid == []
    for _ in range(2):
        events = await chat.events(protocol.decide(question, approval.id))
        assert protocol.text(events) == "Paid." and "receipt" in str(events)
    refused(await chat.post(protocol.edit(protocol.question("m1", "Pay more"))), 409, "can't be")
    assert paid == [1] and "Paid." in await chat.history()


async def test_edits_and_regenerations(chat_with, protocol):
    chat = await chat_with(echo, echo, echo, "Again.", "Third.", "Once more.")
    await chat.say("m1", "one")
    for text in ("uno", "eins"):
        assert await chat.answer(protocol.edit(protocol.question("m1", text))) == f"re: {text}"
    assert await chat.answer(protocol.edit(protocol.question("m1", "eins"))) == "re: eins"
    refused(await chat.post(protocol.edit(protocol.question("m1", " "))), 400, "empty")
    assert await chat.answer(protocol.regenerate(protocol.question("m1", "eins"))) == "Again."
    await chat.say("m2", "two")
    earlier = protocol.regenerate(protocol.question("m1", "eins"))
    refused(await chat.post(earlier), 409, "newer messages")
    assert await chat.answer(earlier | {"messageId": "m1:answer", "state": {"lastTurn": "m2"}}) == "Once more."
    assert texts((await chat.machine()).history) == ["eins", "Once more."]
    assert json.loads(await chat.history())["messages"][0]["id"] == "m1"


async def test_a_tab_from_before_an_edit_undoes_nothing(chat_with, protocol):
    chat = await chat_with(echo, repeat=True)
    old = protocol.question("m1", "one")
    await chat.say("m1", "one")
    await chat.answer(protocol.edit(protocol.question("m1", "uno")))
    await chat.say("m2", "two")
    refused(await chat.post(protocol.regenerate(old)), 409, "newer messages")
    await chat.answer(protocol.send(old))
    assert texts((await chat.machine()).history) == ["uno", "re: uno", "two", "re: two"]
    assert await chat.answer(protocol.edit(old) | {"state": {"lastTurn": "m2"}}) == "re: one"


async def test_an_open_tab_does_not_bring_a_deleted_chat_back(chat_with, protocol):
    chat = await chat_with(echo)
    question = protocol.question("m1", "one")
    await chat.say("m1", "one")
    await chat.host.archive.delete_labelled({"owner": "ada"})
    reconnect = protocol.send(question, *protocol.forgeries())
    for body in (protocol.decide(question, "x"), protocol.regenerate(question), reconnect):
        refused(await chat.post(body), 404, "no such conversation")
    assert await chat.host.store.list() == []


async def test_a_verdict_that_was_stopped_half_way_stays_hidden(chat_with, protocol):
    gate = Gate()
    workflow = Workflow([State("Judge", output_type=str | None, into="note")], data=Case)
    chat = await chat_with(['{"value": "secret', gate], workflow=workflow)
    asking = asyncio.create_task(chat.events(protocol.send(protocol.question("m1", "one"))))
    await gate.reached.wait()
    await (await chat.machine()).cancel()
    shown = str(await asking) + await chat.history() + (await chat.client.get("/conversations/c/messages")).text
    assert "secret" not in shown and "secret" in (await chat.machine()).history[-1].text


async def test_a_failure_is_told_in_public_words_and_regeneration_goes_on(chat_with, protocol):
    chat = await chat_with(ModelError("A secret address."), "Mended.")
    question = protocol.question("m1", "Hi")
    events = await chat.events(protocol.send(question))
    assert events[-1]["type"] in ("error", "RUN_ERROR") and "could not answer" in str(events[-1])
    assert "secret" not in str(events)
    assert await chat.answer(protocol.regenerate(question)) == "Mended."


async def test_what_hooks_withhold_is_on_no_screen_and_in_no_history(chat_with, protocol):
    def check(context, subject):
        text = subject.messages[-1].text if hasattr(subject, "messages") else getattr(subject, "text", subject)
        return Cancel("No.") if "secret" in text else None

    look = tool(lambda: "a secret result", name="look", idempotent=True)
    hooks = Hooks(turn_start=check, before_model=check, after_model=check)
    chat = await chat_with("A secret answer.", call("look"), echo, tools=[look], hooks=hooks)
    events = await chat.events(protocol.send(protocol.question("m1", "one")))
    assert protocol.text(events) == "" and (protocol.path == "/ag-ui" or "secret" not in str(events))
    events = await chat.events(protocol.send(protocol.question("m2", "two")))
    assert "gave no result" in [str(event) for event in events if "toolCallId" in str(event)][-1]
    await chat.say("m3", "A secret question")
    assert "secret" not in await chat.history()
    assert await chat.answer(protocol.edit(protocol.question("m3", "three"))) == "re: three"


async def test_a_user_gets_the_states_name_and_nothing_else_of_the_workflow(chat_with, protocol):
    workflow = Workflow(
        [
            State("Open", instructions="secret rules"),
            State("Drafting", prompt="A secret prompt."),
            State("Held", prompt="Secret too."),
        ],
        [
            Transition("hold", "Open", "Drafting", by="model", payload=Note),
            Transition("next", "Drafting", "Held", by="auto"),
            Transition("go", "Held", "Open", by="app"),
        ],
        data=Case,
    )
    chat = await chat_with(call("hold", note="secret note"), "A secret draft.", "Held.", workflow=workflow)
    events = await chat.events(protocol.send(protocol.question("m1", "Hold")))
    assert protocol.text(events) == "Held."
    assert "secret" not in str(events) + await chat.history()
    states = [event["snapshot"]["workflowState"] for event in events if event["type"] == "STATE_SNAPSHOT"]
    assert states[-1:] == (["Held"] if protocol.path == "/ag-ui" else [])


async def test_imported_and_added_words_are_in_the_history(chat_with, protocol):
    chat = await chat_with(echo)
    machine = await chat.machine()
    await machine.import_history([{"role": "assistant", "content": "Welcome."}, {"role": "user", "content": "Earlier"}])
    await machine.add_message("From staff.", role="assistant")
    assert await chat.say("m1", "Now") == "re: Now"
    roles = [message["role"] for message in json.loads(await chat.history())["messages"]]
    assert roles == ["assistant", "user", "assistant", "user", "assistant"]


async def test_a_host_that_stops_ends_the_stream_with_an_error(chat_with, protocol):
    chat = await chat_with(["The start", Gate()])
    async with chat.reading(protocol.send(protocol.question("m1", "Hi"))) as read:
        await read(' start"')
        await chat.host.aclose(grace=0)
        assert "unavailable" in str((await read())[-1])


async def test_a_route_of_ones_own_serves_answers_history_and_files(stack, protocol, tmp_path):
    shot = tool(lambda: Image(PNG + b"shot"), name="shot", idempotent=True)
    host = await stack.enter_async_context(AgentHost(agent_for(call("shot"), "Seen.", echo, tools=[shot])))
    serve = serve_ai_sdk if protocol.path == "/ai-sdk" else serve_ag_ui

    async def endpoint(request):
        return await serve(request, host, user=request.headers.get("x-user", "ada"))

    app = Starlette(routes=[Route(protocol.path + "{path:path}", endpoint, methods=["GET", "POST"])])
    chat = Chat(protocol, await stack.enter_async_context(serving(app)), host)
    assert await chat.say("m1", "Look", PNG_URL) == "Seen."
    links = re.findall(r'"(/[^"]+/attachments/\w+)"', await chat.history())
    assert [(await chat.client.get(link)).content for link in links] == [PNG, PNG + b"shot"]
    assert (await chat.client.get(links[0], headers={"x-user": "bob"})).status_code == 404
    assert await chat.answer(protocol.edit(protocol.question("m1", "Again", links[0]))) == "re: Again"
    assert await (await chat.machine()).history[0].files[0].read() == PNG

    (tmp_path / "private.png").write_bytes(PNG)
    for url in (str(tmp_path / "private.png"), f"{chat.client.base_url}/image.png"):
        refused(await chat.post(protocol.send(protocol.question("m2", "Read", url))), 400, "must be a data URL")
    refused(await chat.post({}, **{"x-user": ""}), 401, "not signed in")
    refused(await chat.post({"messages": 1}), 400, "not valid")
    refused(await chat.client.post(f"{protocol.path}/c/other", json={}), 404, "nothing at")


async def test_a_turn_on_a_temporal_worker_streams_pauses_and_is_edited(stack, protocol, temporal, postgres_url):
    gate, pay = Gate(), tool(lambda: "receipt", name="pay", needs_approval=True, idempotent=True)
    agent = agent_for(call("pay"), ["The start", gate, " and the rest."], echo, tools=[pay])
    worker = TemporalWorker(agent, store=PostgresStore(postgres_url), temporal=temporal, grace=0)
    await stack.enter_async_context(worker)
    host = await stack.enter_async_context(TemporalHost(agent, store=PostgresStore(postgres_url), temporal=temporal))
    chat = Chat(protocol, await stack.enter_async_context(serving(create_app(host, identify=identify))), host)
    await chat.say("m1", "Pay")
    (approval,) = (await chat.machine()).pending_approvals
    async with chat.reading(protocol.decide(protocol.question("m1", "Pay"), approval.id)) as read:
        await read(' start"')
        gate.open()
        assert protocol.text(await read()) == "The start and the rest."
    assert await chat.answer(protocol.edit(protocol.question("m1", "Hi"))) == "re: Hi"
