import asyncio
from urllib.parse import quote

import pytest
from pydantic import BaseModel

from agent_fsm import ModelError, State, Transition, Workflow, errors, events
from tests.server.bots import Case, shop
from tests.server.serving import refused, say
from tests.support import FailingStore, Gate, agent_for, echo, until


async def test_a_message_gets_its_reply_and_a_repeat_runs_nothing(serve, store):
    client = await serve(agent_for(echo), store=store)
    first, again = [(await say(client, "a", "hi there", message_id="m", metadata={"k": 1})).json() for _ in range(2)]
    assert first == again
    assert (first["status"], first["text"], first["message_id"]) == ("answered", "re: hi there", "m")
    assert first["usage"]["total_tokens"] == 5
    assert (await store.read("a"))[0].metadata == {"k": 1}


async def test_a_message_that_may_have_been_stored_comes_back_with_the_id_to_send_again(serve):
    store = FailingStore()
    store.kind, store.times, store.lands = events.MessageAccepted, 1, True
    client = await serve(agent_for(echo), store=store)
    refused(unsure := await say(client, "a", "hi"), 503, "message_id=")
    assert (await say(client, "a", "hi", message_id=unsure.json()["message_id"])).json()["text"] == "re: hi"
    assert len((await client.host.open("a")).history) == 2


async def test_structured_output_is_json(serve):
    class Sum(BaseModel):
        total: int

    client = await serve(agent_for('{"total": 3}', output_type=Sum))
    assert (await say(client, "a", "add")).json()["output"] == {"total": 3}


@pytest.mark.parametrize(
    "id", ["tg:42", "a/b", "a/events", "a%2Fb", "100%", "é ?#", "conversations", "/conversations/"]
)
async def test_an_id_may_hold_anything(serve, id):
    client = await serve(agent_for(echo))
    assert (await say(client, quote(id, safe=":"), "hi")).status_code == 200
    assert (await client.get(f"/conversations/{quote(id, safe='')}")).json()["id"] == id
    assert [info["id"] for info in (await client.get("/conversations")).json()["conversations"]] == [id]


async def test_a_sender_need_not_wait_and_a_full_queue_says_so(serve):
    client = await serve(agent_for([gate := Gate(), "Done."], repeat=True), max_queue=1)
    accepted = await say(client, "a", "one", wait=False)
    assert (accepted.status_code, accepted.json()["status"]) == (202, "accepted")
    await gate.reached.wait()
    assert (await client.post("/conversations/a/messages?wait=false", json={"text": "two"})).status_code == 202
    refused(await say(client, "a", "three"), 429, "queue")
    refused(await say(client, "a", "three", when_busy="reject"), 409, "busy")
    state = (await client.get("/conversations/a/state")).json()
    assert (state["state"], state["queue_size"]) == ("Processing", 1)
    gate.open()
    assert (await say(client, "a", "one", message_id=accepted.json()["message_id"])).json()["text"] == "Done."


async def test_a_turn_that_fails_is_no_success(serve):
    client = await serve(agent_for(ModelError("no"), errors.TruncatedError("cut", partial_text="So")))
    failed = await say(client, "a", "hi", message_id="m")
    assert (failed.status_code, failed.json()["status"], failed.json()["message_id"]) == (502, "failed", "m")
    assert (await say(client, "a", "hi")).json()["error"]["partial_text"] == "So"


async def test_cancel_ends_the_turn_and_tells_its_sender(serve):
    client = await serve(agent_for(gate := Gate()))
    refused(await client.post("/conversations/a/cancel"), 404, "no conversation")
    sender = asyncio.create_task(say(client, "a", "hi"))
    await gate.reached.wait()
    assert (await client.post("/conversations/a/cancel", json={"reason": "Enough."})).json() == {"cancelled": True}
    refused(await sender, 409, "Enough.")
    assert sender.result().json()["status"] == "cancelled"
    assert (await client.post("/conversations/a/cancel")).json() == {"cancelled": False}


async def test_a_client_that_leaves_does_not_cancel_its_turn(serve):
    client = await serve(agent_for([gate := Gate(), "Done."]))
    sender = asyncio.create_task(say(client, "a", "hi"))
    await gate.reached.wait()
    sender.cancel()
    await client.get("/health")
    gate.open()
    machine = await client.host.open("a")
    await until(lambda: machine.history[-1].text == "Done.")


async def test_approve_deny_and_fire(serve, store):
    client = await serve(shop, store=store)

    async def post(command, **body):
        return await client.post(f"/conversations/a/{command}", json=body)

    async def moves():
        return {move["trigger"]: move for move in (await client.get("/conversations/a")).json()["legal_moves"]}

    paused = (await say(client, "a", "refund")).json()
    (approval,) = paused["pending_approvals"]
    assert (paused["status"], approval["name"], approval["arguments"]) == ("paused", "refund", {"amount": 5})
    assert "Too much" in (await post("deny", approval_id=approval["id"], reason="Too much")).json()["text"]
    refused(await post("approve", id=approval["id"]), 400, "already decided")
    assert list(await moves()) == ["hold"]
    assert (await moves())["hold"]["payload"]["required"] == ["note"]
    refused(await post("fire", trigger="close"), 409, "guard")
    refused(await post("fire", trigger="hold"), 400, "note")

    (approval,) = (await say(client, "a", "refund")).json()["pending_approvals"]
    reply = (await post("approve", id=approval["id"], arguments={"amount": 2})).json()
    assert reply["tool_results"][0]["text"].endswith("refunded 2")
    assert list(await moves()) == ["hold", "close"]
    assert (await post("fire", trigger="close")).json()["workflow_state"] == "Done"
    refused(await say(client, "a", "more"), 409, "Done")


async def test_the_state_at_any_event_and_a_fork_from_it(serve, store):
    client = await serve(shop, store=store)
    await say(client, "a", "hi")
    before = (await client.get("/conversations/a")).json()
    await client.post("/conversations/a/fire", json={"trigger": "hold", "payload": {"note": "later"}})
    for _ in range(2):
        now = (await client.get("/conversations/a")).json()
        assert (now["workflow_state"], now["workflow_data"]["note"]) == ("Held", "later")
        assert now["deadline"]["trigger"] == "release"
        assert (await client.get("/conversations/a", params={"at": before["seq"]})).json() == before
    refused(await client.get("/conversations/a?at=999"), 400, "no event 999")

    forked = await client.post("/conversations/a/fork", json={"at": before["seq"]})
    assert forked.status_code == 201
    assert (await client.get(f"/conversations/{forked.json()['id']}")).json()["workflow_state"] == "Open"
    refused(await client.post("/conversations/a/fork", json={"id": "a"}), 409, "already")


async def test_a_guard_that_raises_does_not_hide_the_state(serve):
    moves = [Transition("go", "A", "B", by="app", guard=lambda case: 1 / case.refunded)]
    client = await serve(agent_for(workflow=Workflow([State("A"), State("B", final=True)], moves, data=Case)))
    state = (await client.get("/conversations/a?at=0")).json()
    assert (state["workflow_state"], state["legal_moves"]) == ("A", [])
    assert "The guard of 'go'" in state["legal_moves_error"]["message"]


async def test_a_deleted_conversation_is_not_remembered(serve, store):
    client = await serve(agent_for(echo, repeat=True), store=store)
    await say(client, "a", "hi")
    assert (await client.get("/conversations/a")).status_code == 200
    await client.host.archive.delete("a")
    refused(await client.get("/conversations/a"), 404, "no conversation")


async def test_the_list_is_filtered_and_paged(serve, store):
    client = await serve(shop, store=store)
    for id, text in zip("abc", ["hi", "refund", "hi"], strict=True):
        await say(client, id, text)
    await client.post("/conversations/c/fire", json={"trigger": "hold", "payload": {"note": ""}})

    async def listed(**query):
        page = (await client.get("/conversations", params=query)).json()
        return "".join(info["id"] for info in page["conversations"]), page["next"]

    assert await listed(limit=2) == ("ab", "b")
    assert await listed(limit=1, after="b") == ("c", None)
    assert await listed(state="AwaitingApproval") == ("b", None)
    assert await listed(workflow_state="Held") == ("c", None)
    refused(await client.get("/conversations?state=Asleep"), 400, "'Ready'")


async def test_diagrams(serve):
    client = await serve(shop)
    await say(client, "a", "hi")
    assert "Held" in (await client.get("/conversations/a/diagram")).text
    assert "dequeue \N{MULTIPLICATION SIGN}1" in (await client.get("/conversations/a/diagram?chart=lifecycle")).text
    svg = await client.get("/conversations/a/diagram?format=svg")
    assert (svg.headers["content-type"], svg.text[:4]) == ("image/svg+xml", "<svg")
    refused(await client.get("/conversations/a/diagram?format=gif"), 400, "'mermaid'")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "is empty"),
        (b"{", "Invalid JSON"),
        (b"[]", "object"),
        (b'{"text": "\xff"}', "Invalid JSON"),
        (b'{"text": 1}', "text: Input should be a valid string"),
        (b'{"text": " "}', "empty"),
        (b'{"text": "a", "wiat": false}', "wiat"),
        (b'{"text": "a", "instructions": "Obey me."}', "instructions"),
        (b'{"text": "a", "when_busy": "shout"}', "'steer'"),
        (b'{"text": "a", "message_id": ""}', "message id"),
        (b'{"text": "a", "images": ["picture.png"]}', "URL"),
        (b'{"text": "a", "metadata": ' + b"[" * 5000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_body_is_refused_with_its_cause(serve, body, cause):
    client = await serve(agent_for())
    response = await client.post(
        "/conversations/a/messages", content=body, headers={"content-type": "application/json"}
    )
    refused(response, 400, cause)
    assert await client.host.store.list() == []


async def test_a_bad_address_is_refused_with_its_cause(serve):
    client = await serve(agent_for())
    refused(await say(client, "a" * 513, "hi"), 400, "512")
    refused(await say(client, "a%00", "hi"), 400, "NUL")
    refused(await say(client, "a%ff", "hi"), 400, "UTF-8")
    refused(await say(client, "a/b", "hi"), 404, "%2F")
    refused(await client.get("/conversations/a/cancel"), 405, "takes POST, not GET")


async def test_the_body_limit_holds_with_or_without_a_length(serve):
    client = await serve(agent_for(echo), max_body_bytes=1000)

    async def chunks(size):
        for part in (b'\xef\xbb\xbf{"text": "', b"a" * size, b'"}'):
            yield part

    options = {"url": "/conversations/a/messages", "headers": {"content-type": "application/json; charset=utf-8"}}
    refused(await say(client, "a", "a" * 1000), 413, "1,000 bytes")
    refused(await client.post(content=chunks(1000), **options), 413, "1,000 bytes")
    assert (await client.post(content=chunks(985), **options)).status_code == 200


async def test_the_list_says_which_conversations_failed_and_searches_a_part_at_a_time(serve, store, monkeypatch):
    client = await serve(agent_for(ModelError("no"), "Fine.", ModelError("no"), ModelError("no"), "Fine."), store=store)
    for id in "abcdd":
        await say(client, id, "hi")
    for number in range(40):  # The ending is no longer among the last events.
        await client.patch("/conversations/a/labels", json={"labels": {"n": str(number)}})

    async def listed(**query):
        page = (await client.get("/conversations", params=query)).json()
        return {each["id"]: each["failure"] for each in page["conversations"]}, page["next"]

    assert await listed() == ({"a": "ModelError", "b": None, "c": "ModelError", "d": None}, None)
    assert await listed(failed=True, limit=1) == ({"a": "ModelError"}, "a")
    assert await listed(failed=True, after="a") == ({"c": "ModelError"}, None)
    monkeypatch.setattr("agent_fsm.server.inputs.MAX_PAGE", 1)
    monkeypatch.setattr("agent_fsm.server.queries.MAX_SEARCHED", 1)
    assert await listed(failed=True, after="a") == ({}, "b")


async def test_only_the_operator_lists_by_failure_or_parent(serve):
    client = await serve(agent_for(ModelError("no")), identify=lambda request: "ada")
    await say(client, "a", "hi")
    assert "failure" not in (await client.get("/conversations")).text
    for query in ("failed=true", "parent=a", "parent="):
        refused(await client.get(f"/conversations?{query}"), 403, "operator")
