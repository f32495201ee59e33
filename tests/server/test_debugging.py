"""Requests and coverage, over HTTP and in the inspector."""

from contextlib import suppress

from playwright.async_api import expect

from agent_fsm import Agent, AgentHost, ModelError, Price, State, Transition, Workflow
from agent_fsm.testing import ScriptedModel, call
from tests.server.browser import button, marked, shows, visit
from tests.support import agent_for, echo

HELD = marked("Held")


def decide(request):
    last = request.messages[-1].text
    return {"hold": call("hold"), "fail": ModelError("No.")}.get(last, "Noted.")


async def desk(serve):
    """Of three conversations, two are held and one of those has failed."""
    states = [
        State("Open", instructions="Listen."),
        State(HELD, instructions=marked("Wait.")),
        State("Done", final=True),
    ]
    workflow = Workflow(states, [Transition("hold", "Open", HELD), Transition("close", HELD, "Done")])
    model = ScriptedModel([decide], repeat=True)
    client = await serve(Agent(model, workflow=workflow, prices={"scripted": Price(1e6, 0)}))
    for id, said in {"a": ["hello"], "b": ["hold", "fail"], "c": [marked("hi"), "hold"]}.items():
        for text in said:
            with suppress(ModelError):
                await (await client.host.open(id)).process_message(text)
    return client


async def test_the_routes_give_a_request_and_the_stores_totals(serve):
    client = await desk(serve)
    last = (await client.get("/conversations/b/request")).json()
    assert (last["request"]["messages"][-1]["text"], last["changes"][0]["what"]) == ("fail", "messages")
    assert (await client.get("/conversations/b/request?at=6")).json()["request"]["instructions"] == "Listen."
    for path, status in {
        "b/request?at=1": 400,
        "b/request?at=7": 400,
        "b/request?at=999": 400,
        "z/request": 404,
    }.items():
        assert (await client.get(f"/conversations/{path}")).status_code == status

    other = AgentHost(client.host.agent.replace(name="other"), store=client.host.store)
    await (await other.open("theirs")).process_message("hold")
    totals = (await client.get("/coverage")).json()
    counts = [(each["name"], each["visits"], each["failures"], each["resting"]) for each in totals["states"]]
    assert counts == [("Open", 3, 0, 1), (HELD, 2, 1, 2), ("Done", 0, 0, 0)]
    assert totals["moves"] == [{"source": "Open", "trigger": "hold", "target": HELD, "count": 2}]
    await (await client.host.open("a")).process_message("hold")
    newest = (await client.get("/coverage?limit=1")).json()
    assert (newest["conversations"], newest["stored"], newest["states"][1]["resting"]) == (1, 3, 1)


async def test_the_page_shows_a_request_and_what_had_changed(serve, page):
    await visit(page, await desk(serve), "c")
    await page.get_by_text("Noted.").last.click()
    await page.route("**/request?*", lambda route: route.abort(), times=1)
    await page.get_by_text("What the model was given").click()
    await button(page, "Retry").click()
    await expect(page.locator(".request .removed")).to_have_text(["-Listen.", "-hold"])
    await expect(page.locator(".request .added").first).to_have_text(f"+{marked('Wait.')}")
    await shows(page, rows="5 messages")


async def test_the_page_draws_coverage_and_lists_who_is_in_a_state(serve, page):
    await visit(page, await desk(serve), "a")
    await button(page, "Coverage").click()
    await shows(page, coverage="3 conversations")
    await expect(page.locator("#coverage .node.visited").last).to_contain_text("1 failed, 2 here now")
    await expect(page.locator("#coverage tbody tr").last).to_contain_text("never")
    await page.locator("#coverage tr", has_text=HELD).get_by_role("button").click()
    await expect(page.locator("#conversations b")).to_have_text(["c", "b"])


async def test_coverage_says_when_there_is_no_workflow(serve, page):
    await visit(page, await serve(agent_for(echo)), "a")
    await button(page, "Coverage").click()
    await shows(page, coverage="No conversation here has a workflow.")
