"""A nested chart over HTTP, and in the inspector."""

from playwright.async_api import expect

from agent_fsm import History, State, Transition, Workflow
from agent_fsm.server import create_read_only_app
from tests.server.serving import serving
from tests.support import agent_for

WORKFLOW = Workflow(
    [State("Outer", states=[State("Inner", states=[State("A"), State("B")])]), State("Aside")],
    [
        Transition("on", "A", "B", by="app"),
        Transition("ask", "Outer", "Aside", by="app"),
        Transition("renew", "Inner", History("Inner"), by="app"),
        Transition("back", "Aside", History("Outer", deep=True), by="app"),
    ],
)


async def served(serve):
    client = await serve(agent_for("Hello.", workflow=WORKFLOW))
    machine = await client.host.open("c")
    for trigger in ("on", "renew", "ask"):
        await machine.fire(trigger)
    return client, machine


async def test_the_path_is_reported_with_or_without_the_workflow(serve):
    client, machine = await served(serve)
    assert [move["target"] for move in (await client.get("/conversations/c")).json()["legal_moves"]] == ["Outer"]
    await machine.fire("back")
    answers = [
        await client.post("/conversations/c/messages", json={"text": "Hi"}),
        await client.get("/conversations/c"),
    ]
    async with serving(create_read_only_app(client.host.store)) as reader:
        answers.append(await reader.get("/conversations/c"))
        assert (await reader.get("/conversations/c/diagram")).text.count("subgraph") == 2
    assert [answer.json()["workflow_path"] for answer in answers] == [["Outer", "Inner", "B"]] * 3


async def test_the_inspector_lights_the_whole_path(serve, page):
    client, machine = await served(serve)
    await page.goto(str(client.base_url))
    await page.locator("#conversations").get_by_text("Aside").click()
    await expect(page.locator("#workflow .current")).to_have_text(["Aside"])
    await machine.fire("back")
    await expect(page.locator("#workflow .current")).to_have_text(["Outer", "Inner", "B"])
    await expect(page.locator("#workflow .edge.taken").filter(has_text="renew")).to_contain_text("1")
    await expect(page.locator("#timeline")).to_contain_text("enters Outer, Inner")
