"""Finding one's way in the inspector: links, search, the list, large charts and large values."""

import json
import re
from itertools import pairwise

from playwright.async_api import expect

from agent_fsm import MemoryStore, ModelError, RetryPolicy, State, TransientModelError, Transition, Workflow
from agent_fsm.testing import FakeClock, call
from tests.server.browser import button, lit, marked, shows, visit
from tests.support import agent_for, echo


async def talked(serve, count, agent=None):
    client = await serve(agent or agent_for(echo, repeat=True))
    machine = await client.host.open("a?at=1")
    for number in range(count):
        await machine.submit(f"number {number}.")
        await machine.wait_until_idle()
        machine.agent.model.requests.clear()
    return client, machine


async def test_the_url_links_to_the_event_and_the_past_is_marked(serve, page):
    client, _ = await talked(serve, 40)
    await visit(page, client)
    await shows(page, place="280 / 280")
    await expect(page.locator("#past")).to_be_hidden()
    await page.get_by_label("Event", exact=True).fill("22")
    await expect(page).to_have_url(re.compile(r"#a%3Fat%3D1\?at=22$"))
    link = page.url
    await page.goto("about:blank")
    await page.goto(link)
    await shows(page, place="22 / 280", lifecycle="finish \N{MULTIPLICATION SIGN}3")
    await expect(page.locator(".row.chosen", has_text="number 3.")).to_be_in_viewport()
    await expect(page.get_by_text("Looking at the past: event 22")).to_be_visible()
    await page.get_by_text("Event 22 as JSON").click()
    await shows(page, rows='type: "MessageAccepted"')
    await button(page, "Back to live").click()
    await expect(page).to_have_url(link.removesuffix("?at=22"))
    await expect(page.locator("#past")).to_be_hidden()
    await page.goto(link + "000")
    await shows(page, problem="no event 22000", place="280 / 280")


async def test_live_returns_to_the_end_after_scrolling_up(serve, page):
    client, _ = await talked(serve, 40)
    await visit(page, client)
    last = page.get_by_text("re: number 39.")
    for go_live in (button(page, "Live").click, lambda: page.keyboard.press("l")):
        await expect(last).to_be_in_viewport()
        await page.locator("#timeline").hover()
        await page.mouse.wheel(0, -100_000)
        await expect(page.get_by_text("re: number 0.")).to_be_in_viewport()
        await go_live()
    await expect(last).to_be_in_viewport()


async def test_failed_turns_are_found_among_a_thousand_with_retries(serve, page):
    retried = set()

    def answer(request):
        text = request.messages[-1].text
        if text in ("number 300.", "number 700."):
            raise ModelError(f"No answer to {text}")
        if text.endswith("5.") and text not in retried:
            retried.add(text)
            raise TransientModelError("busy")
        return echo(request)

    client, _ = await talked(serve, 1000, agent_for(answer, repeat=True, retry=RetryPolicy(first_wait=1e-6)))
    await visit(page, client)
    await expect(page.get_by_text("re: number 999.")).to_be_in_viewport()
    await shows(page, failures="2 failures")
    for key, number in [("n", 300), ("n", 700), ("n", 300), ("p", 700)]:
        await page.keyboard.press(key)
        await expect(page.locator(".row.chosen", has_text=f"No answer to number {number}.")).to_be_in_viewport()
    full_height_ticks = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, 1).data
        .filter((alpha, index, all) => index % 4 == 3 && alpha && !all[index - 4]).length"""
    assert await page.locator("#track canvas").evaluate(full_height_ticks) == 2

    await page.get_by_label("Filter by kind").select_option("Failures")
    await expect(page.locator("#rows .row")).to_have_text([re.compile("300"), re.compile("700")])
    await page.get_by_label("Filter by kind").select_option("All kinds")
    await page.get_by_label("Search events").press_sequentially("NUMBER 42.")
    await expect(page.locator("#rows .text")).to_have_text(["number 42.", "re: number 42."])
    await page.keyboard.press("Enter")
    await page.get_by_label("Search events").fill("")
    await expect(page.get_by_text("re: number 41.")).to_be_in_viewport()
    await page.get_by_label("Search events").fill("nowhere")
    await shows(page, timeline="No event matches", found="0 events")
    await button(page, "Next failure").click()
    await expect(page.locator(".row.chosen", has_text="number 300.")).to_be_in_viewport()


async def test_the_list_has_failures_labels_and_dates_with_the_newest_first(serve, page):
    clock = FakeClock(1_600_000_000)
    client = await serve(
        agent_for(lambda r: echo(r) if r.messages[-1].text == "hi" else 1 / 0, repeat=True), clock=clock
    )
    for id in ["broken", *(f"fine-{number}" for number in range(510)), "zed"]:
        await clock.advance(1)
        machine = await client.host.open(id)
        await machine.submit("fail" if id in ("broken", "zed") else "hi")
        await machine.wait_until_idle()
        if id == "broken":
            await machine.label(team=marked("red"))
    await visit(page, client)
    rows = page.locator("#conversations li")
    await expect(rows.first).to_have_text(re.compile("zed.*2020.*Failed"))
    await expect(rows.nth(1)).to_have_text(re.compile("fine-509.*Ready"))
    await page.get_by_label("Filter by state").select_option("Failed")
    await expect(rows.locator("b")).to_have_text(["zed", "broken"])
    await page.get_by_label("Filter by state").select_option("All states")
    await page.get_by_label("Find by id").fill(f"team={marked('red')}")
    await expect(rows.locator("b")).to_have_text(["broken"])
    await shows(page, conversations=f"team={marked('red')}")


async def test_the_list_works_on_a_store_that_has_no_order_but_by_id(serve, page):
    class OlderStore(MemoryStore):
        indexes_labels = False

    client = await serve(agent_for(echo, repeat=True), store=OlderStore())
    await (await client.host.open("a")).process_message("hi")
    await visit(page, client)
    await shows(page, conversations="Ready", rows="re: hi")


async def test_fifteen_states_are_legible_and_can_be_zoomed_and_panned(serve, page):
    names = [f"Stage {letter}" for letter in "ABCDEFGHIJKLMNO"]
    moves = [Transition("next", one, other, by="app") for one, other in pairwise(names)]
    client = await serve(agent_for(workflow=Workflow([State(name, final=name == names[-1]) for name in names], moves)))
    machine = await client.host.open("a")
    await page.set_viewport_size({"width": 1280, "height": 800})
    await visit(page, client, "a")
    first, last = (page.locator("#workflow .node", has_text=name) for name in (names[0], names[-1]))
    await lit(page, "workflow", names[0])

    async def smallest_text():
        size = "texts => Math.min(...texts.map(text => text.getAttribute('font-size') * text.getScreenCTM().a))"
        return await page.locator("#workflow text").evaluate_all(size)

    assert await smallest_text() >= 8.99
    for _ in moves:
        await machine.fire("next")
    await lit(page, "workflow", names[-1])
    await expect(last).to_be_in_viewport(ratio=0.9)
    await expect(first).not_to_be_in_viewport()

    before = await last.bounding_box()
    await page.locator("#workflow .stage").hover()
    await page.mouse.down()
    await page.mouse.move(1000, 700, steps=4)
    await page.mouse.up()
    assert (await last.bounding_box())["y"] > before["y"] + 200
    await button(page, "Zoom in to the workflow chart").click()
    assert await smallest_text() > 11
    await button(page, "Fit the workflow chart").click()
    for node in (first, last):
        await expect(node).to_be_in_viewport(ratio=0.9)


async def test_large_json_folds_and_is_copied_whole(serve, page):
    orders = {"total": 2**64 + 1, "orders": [{"id": number, "note": marked("n") * 2} for number in range(100)]}

    def find():
        return json.dumps(orders)

    client = await serve(agent_for(call("find"), "Found.", tools=[find]))
    await (await client.host.open("a")).process_message("hi")
    await page.context.grant_permissions(["clipboard-read"])
    await visit(page, client)
    result = page.locator(".row.tool .json")
    await expect(result).to_contain_text(f"total: {2**64 + 1}")
    await expect(result.locator("summary")).to_have_count(2)
    await result.get_by_text("[100 items]").click()
    await result.get_by_role("button", name="Show more of the other 88").click()
    await result.get_by_text("20:", exact=True).click()
    await shows(page, rows="id: 20")
    await button(result, "Copy").click()
    assert json.loads(await page.evaluate("navigator.clipboard.readText()")) == orders
