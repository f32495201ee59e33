"""The routes for a conversation's history and labels, and those that need not wait."""

import asyncio

import pytest

from agent_fsm import ModelError, State, Transition, Workflow, events, tool
from agent_fsm.server import create_read_only_app
from agent_fsm.testing import call
from tests.server.bots import shop
from tests.server.serving import refused, say, serving
from tests.support import Gate, agent_for, echo


async def history(client):
    exchanges = (await client.get("/conversations/a/messages")).json()["exchanges"]
    return [(each["message_id"], each["status"], *(said["text"] for said in each["messages"])) for each in exchanges]


def post(client, command, **body):
    return client.post(f"/conversations/a/{command}", json=body)


async def test_a_message_is_edited_and_a_failed_answer_is_regenerated(serve, store):
    client = await serve(agent_for(echo, echo, ModelError("no"), "At last."), store=store)
    await say(client, "a", "one", message_id="1")
    await say(client, "a", "tow", message_id="2")
    refused(await say(client, "a", "two", message_id="2"), 409, "'2'")
    assert (await post(client, "rewind", message_id="2")).status_code == 204
    await say(client, "a", "two", message_id="3")
    assert await history(client) == [("1", "answered", "one", "re: one"), ("3", "failed", "two")]
    assert (await post(client, "regenerate")).json()["text"] == "At last."
    assert (await history(client))[1:] == [("3", "answered", "two", "At last.")]
    refused(await post(client, "rewind", message_id="4"), 400, "no message '4'")
    async with serving(create_read_only_app(store)) as reader:
        assert await history(reader) == await history(client)
        refused(await reader.delete("/conversations/a"), 405, "only reads")


async def test_a_rewind_past_a_side_effect_must_be_forced(serve):
    client = await serve(shop)
    (approval,) = (await say(client, "a", "refund", message_id="m")).json()["pending_approvals"]
    await post(client, "approve", id=approval["id"])
    refused(await post(client, "rewind", message_id="m"), 409, "refund")
    assert (await post(client, "rewind", message_id="m", force=True)).status_code == 204
    assert await history(client) == []


async def test_labels_are_set_removed_and_listed_newest_first(serve, store):
    client = await serve(agent_for(), store=store)
    for id, labels in [("a", {"team": "x=y"}), ("b", {"team": "x=y", "old": "1"}), ("c", {"team": "z"})]:
        await client.patch(f"/conversations/{id}/labels", json={"labels": labels})
    await client.patch("/conversations/b/labels", json={"labels": {"old": None}})
    assert (await client.get("/conversations/b/labels")).json() == {"labels": {"team": "x=y"}}
    query = {"label": "team=x=y", "newest_first": True, "limit": 1}
    first = (await client.get("/conversations", params=query)).json()
    second = (await client.get("/conversations", params=query | {"after": first["next"]})).json()
    assert [page["conversations"][0]["id"] for page in (first, second)] == ["b", "a"]
    assert second["next"] is None
    refused(await client.get("/conversations?label=team"), 400, "label")
    refused(await client.get("/conversations?label=team=a&label=team=b"), 400, "two values")
    refused(await client.get("/conversations?newest_first=true&after=a"), 400, "cursor")


async def test_deleting_a_running_conversation_ends_it(serve, store):
    client = await serve(agent_for(gate := Gate()), store=store)
    sender = asyncio.create_task(say(client, "a", "hi"))
    await gate.reached.wait()
    assert (await client.delete("/conversations/a")).status_code == 204
    assert (await sender).status_code == 404
    refused(await client.delete("/conversations/a"), 404, "no conversation")
    assert list(await store.list()) == []


@pytest.mark.parametrize("command", ["approve", "deny"])
async def test_a_decision_can_return_once_it_is_stored(serve, command):
    @tool(needs_approval=True)
    async def pay():
        return "Paid."

    client = await serve(agent_for(call("pay"), [gate := Gate(), "Done."], tools=[pay]))
    (approval,) = (await say(client, "a", "hi", message_id="m")).json()["pending_approvals"]
    accepted = await post(client, command, id=approval["id"], wait=False)
    assert (accepted.status_code, accepted.json()["message_id"]) == (202, "m")
    (decided,) = [each for each in await client.host.store.read("a") if type(each) is events.ApprovalDecided]
    assert decided.approved == (command == "approve")
    refused(await post(client, command, id=approval["id"], wait=False), 400, "already decided")
    gate.open()
    assert (await say(client, "a", "hi", message_id="m")).json()["text"] == "Done."


async def test_a_move_can_return_once_it_is_stored_and_a_cancel_can_name_its_message(serve):
    workflow = Workflow(
        [State("A"), State("B", prompt="Go.")],
        [Transition("go", "A", "B", by="app"), Transition("back", "B", "A", by="app")],
    )
    client = await serve(agent_for([gate := Gate(), "Gone."], workflow=workflow))
    refused(await post(client, "fire", trigger="stay", wait=False), 409, "stay")
    assert (await client.post("/conversations/a/fire?wait=false", json={"trigger": "go", "message_id": "f"})).is_success
    await gate.reached.wait()
    await say(client, "a", "later", message_id="m", wait=False)
    assert (await post(client, "cancel", message_id="unknown")).json() == {"cancelled": False}
    assert (await post(client, "cancel", message_id="m")).json() == {"cancelled": True}
    gate.open()
    assert (await post(client, "fire", trigger="go", message_id="f")).json()["text"] == "Gone."


async def test_start_redoes_an_action_that_was_cut_off_only_if_asked(serve):
    gate = Gate()

    async def pay(context):
        await gate()
        return "Paid."

    workflow = Workflow(
        [State("Pay", run=pay), State("Done", final=True)], [Transition("paid", "Pay", "Done", by="auto")]
    )
    client = await serve(agent_for(workflow=workflow))
    assert (await post(client, "start", wait=False)).status_code == 202
    await gate.reached.wait()
    await post(client, "cancel")
    gate.open()
    refused(await post(client, "start"), 500, "redo")
    assert (await post(client, "start", redo=True)).json()["text"] == "Paid."
