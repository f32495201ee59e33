"""The inspector, in real Chromium."""

import json

from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from agent_fsm import (
    AgentHost,
    AssistantMessage,
    Context,
    MemoryStore,
    SQLiteStore,
    State,
    TransientModelError,
    Transition,
    Workflow,
    tool,
)
from agent_fsm.server import create_app, create_read_only_app
from agent_fsm.testing import call
from tests.rich import play
from tests.server.bots import Case, Note, shop
from tests.server.browser import button, lit, marked, send, settle, shows
from tests.server.serving import command, serving
from tests.support import Gate, agent_for, echo


async def test_a_turn_a_retry_an_approval_a_scrub_and_a_fork_with_markup_everywhere(serve, page):
    @tool(needs_approval=True)
    async def save(context: Context, note: str, account: int):
        context.data.note = note
        return marked("result")

    first, second, trigger = marked("First"), marked("Second"), marked("go")
    workflow = Workflow(
        [State(first), State(second, final=True)],
        [Transition(trigger, first, second, by="app", payload=Note, description=marked("description"))],
        data=Case,
    )
    doomed, streaming, saving = Gate(), Gate(), call("save", note=marked("argument"), account=2**64 + 1)
    agent = agent_for(
        ["A false start", doomed, TransientModelError(marked("cause"))],
        [marked("answer"), streaming, " and the rest."],
        saving,
        saving,
        AssistantMessage("Saved.", reasoning=marked("reasoning")),
        "In the fork.",
        tools=[save],
        workflow=workflow,
    )
    agent.model.name = marked("model")
    client, id = await serve(agent), marked("id/%41+#")
    await page.goto(str(client.base_url))
    await button(page, "New").click()
    await page.locator("#ask input").fill(id)
    async with page.expect_response(lambda response: "/id" in response.url and "/events" in response.url):
        await button(page, "Open").click()
    await shows(page, title=id, moves=trigger)
    await lit(page, "workflow", "First</script>")

    # A turn, whose first attempt fails part way.
    await send(page, marked("question"))
    await shows(page, timeline=marked("question"), draft="A false start")
    await lit(page, "lifecycle", "Processing")
    doomed.open()
    await shows(page, timeline=marked("cause"), draft=marked("answer"), lifecycle="retry \N{MULTIPLICATION SIGN}1")
    assert "false start" not in await page.locator("#timeline").inner_text()
    streaming.open()
    await shows(page, rows=marked("answer") + " and the rest.", timeline=marked("model"), conversations=id)
    await lit(page, "lifecycle", "Ready")

    # A denial, then an approval.
    await send(page, "Save it.")
    await shows(page, approvals=json.dumps(marked("argument")), state="AwaitingApproval")
    await shows(page, approvals=str(2**64 + 1))
    await page.get_by_label("Reason for denial").fill(marked("reason"))
    await button(page, "Deny").click()
    await shows(page, timeline=marked("reason"), lifecycle="request_approval \N{MULTIPLICATION SIGN}2")
    await button(page, "Approve").click()
    await shows(page, timeline=marked("result"), rows=marked("reasoning"), data=json.dumps(marked("argument")))

    # A move with a payload.
    await page.locator("button.move").click()
    await page.get_by_label("note").fill(marked("payload"))
    await button(page, "Fire").click()
    await shows(page, timeline=second, data="payload</script>")
    await lit(page, "workflow", "Second</script>")
    await send(page, "Too late.")
    await shows(page, problem=second)
    await expect(page.locator("#message")).to_have_value("Too late.")

    # Back to the retry by mouse, then on by keyboard.
    await page.locator(".row.retry").click()
    await page.keyboard.press("ArrowRight")
    await lit(page, "lifecycle", "Error")
    await lit(page, "workflow", "First</script>")
    await expect(page.locator("#data")).not_to_contain_text("script")
    await page.keyboard.press("j")
    await page.keyboard.press("ArrowLeft")
    await lit(page, "lifecycle", "Ready")

    await page.keyboard.press("f")
    await page.keyboard.type(marked("fork"))
    await page.keyboard.press("Enter")
    await shows(page, title=marked("fork"), timeline="forked", conversations=marked("fork"))
    await send(page, "And now?")
    await shows(page, rows="In the fork.")
    history = (await client.host.open(marked("fork"))).history
    assert [message.text for message in history[::2]] == [marked("question"), "And now?"]

    await page.get_by_label("Filter by state").select_option(label=second)
    await expect(page.locator("#conversations b")).to_have_text([id])


async def test_cancel_and_themes_with_a_token_under_a_prefix(stack, page):
    host = await stack.enter_async_context(AgentHost(agent_for(["Let me see", Gate()])))
    client = await stack.enter_async_context(
        serving(Starlette(routes=[Mount("/x/y", create_app(host, token="t0ken"))]))
    )
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(f"{client.base_url}/x/y")
    await page.locator("#ask input").fill("wrong")
    await page.keyboard.press("Enter")
    await shows(page, ask="missing or wrong")
    await page.locator("#ask input").fill("t0ken")
    async with page.expect_response(lambda response: "/events" in response.url):
        await page.keyboard.press("Enter")
    await send(page, "hi")
    await shows(page, draft="Let me see")
    await page.reload()
    await button(page, "Cancel turn").click()
    await shows(page, timeline="Turn cancelled", state="Ready")
    assert all(url.startswith(f"{client.base_url}/x/y") and "t0ken" not in url for url in urls)

    await expect(page.locator("html")).to_have_css("background-color", "rgb(255, 255, 255)")
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("html")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    await button(page, "Theme").click()
    await expect(page.locator("html")).to_have_css("background-color", "rgb(255, 255, 255)")


async def test_a_double_click_decides_one_call_and_the_card_fits_a_phone(serve, page):
    paid = []

    @tool(needs_approval=True)
    async def pay(amount: int):
        paid.append(amount)

    client = await serve(agent_for([call("pay", amount=1), call("pay", amount=2)], "Done.", tools=[pay]))
    await (machine := await client.host.open("a")).process_message("Pay both.")
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto(str(client.base_url))
    await button(page, "Approve").last.scroll_into_view_if_needed()
    await expect(button(page, "Approve").last).to_be_in_viewport(ratio=0.95)
    await button(page, "Approve").last.click()
    await expect(button(page, "Approve")).to_have_count(1)
    await button(page, "Approve").hover()
    methods = []
    page.on("request", lambda request: methods.append(request.method))
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await settle(page)
    assert "POST" not in methods
    assert (paid, len(machine.pending_approvals)) == ([], 1)


async def test_an_exact_id_wins_and_a_draft_stays_with_its_conversation(serve, page):
    client = await serve(agent_for(echo, repeat=True))
    for id in ["bob", *(f"a-bob-{number}" for number in range(500))]:
        await (await client.host.open(id)).process_message("hi")
    await page.goto(f"{client.base_url}/#a-bob-7")
    await page.get_by_label("Message", exact=True).fill("For seven.")
    for typed, id, draft in [("bob", "bob", ""), ("ob-499", "a-bob-499", ""), ("a-bob-7", "a-bob-7", "For seven.")]:
        await page.get_by_label("Find by id").fill(typed)
        await page.keyboard.press("Enter")
        await expect(page.locator("#title")).to_have_text(id)
        await expect(page.locator("#message")).to_have_value(draft)


async def test_a_hidden_tab_holds_no_stream_and_catches_up_when_shown(serve, page):
    client = await serve(agent_for(echo, repeat=True))
    await (machine := await client.host.open("a")).process_message("one")
    await page.goto(str(client.base_url))
    await shows(page, timeline="re: one")
    hide = """value => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    async with page.expect_event("requestfailed", lambda request: "/events" in request.url):
        await page.evaluate(hide, True)
    await machine.process_message("two")
    await page.evaluate(hide, False)
    await shows(page, timeline="re: two", place="14 / 14")


async def test_inspect_follows_a_writer_and_offers_no_controls(shell, page):
    async with AgentHost(shop, store=SQLiteStore(shell.folder / "store.db")) as host:
        machine = await host.open("a")
        await machine.process_message("hi")
        with command(shell, "inspect", "--store", "store.db") as inspector:
            await page.goto(inspector.url)
            await shows(page, title="a", timeline="Noted.", connection="Read-only")
            await machine.fire("hold", {"note": "later"})
            await lit(page, "workflow", "Held")
            await shows(page, data="later")
            await button(page, "Enlarge the workflow chart").click()
            await expect(page.locator("#workflow:fullscreen svg")).to_be_visible()
            await expect(page.locator("#controls, #fork, #new").filter(visible=True)).to_have_count(0)


async def test_every_kind_of_event_has_a_row(stack, page):
    store = MemoryStore()
    await play(lambda agent: AgentHost(agent, store=store), [])
    client = await stack.enter_async_context(serving(create_read_only_app(store)))
    await page.set_viewport_size({"width": 1400, "height": 9000})
    for info in await store.list():
        await page.goto(f"{client.base_url}/#{info.id}")
        await shows(page, title=info.id)
        await expect(page.locator("#rows .row")).to_have_count(info.seq)
        text = await page.locator("#rows").text_content()
        unworded = {type(event).__name__ for event in await store.read(info.id)} | {"undefined", "NaN", "[object"}
        assert [word for word in unworded if word in text] == []


async def test_ten_thousand_events_make_few_rows(serve, page):
    client = await serve(agent_for(echo, repeat=True))
    machine = await client.host.open("long")
    for number in range(1430):
        await machine.process_message(f"number {number}.")
        machine.agent.model.requests.clear()
    await page.goto(str(client.base_url))
    await shows(page, place="10,010 / 10,010")
    await expect(page.get_by_text("re: number 1429.")).to_be_in_viewport()
    await page.get_by_label("Event", exact=True).fill("4999")
    await expect(page.get_by_text("number 714.", exact=True)).to_be_in_viewport()
    await shows(page, lifecycle="finish \N{MULTIPLICATION SIGN}714")
    await page.locator("#timeline").evaluate("timeline => timeline.scrollTop = 0")
    await expect(page.get_by_text("re: number 0.")).to_be_in_viewport()
    await page.keyboard.press("l")
    await machine.process_message("the last")
    await expect(page.get_by_text("re: the last")).to_be_in_viewport()
    assert await page.locator(".row").count() < 600


async def test_a_page_from_another_origin_can_not_post_read_or_frame(serve, stack, page):
    client = await serve(agent_for())
    other = await stack.enter_async_context(serving(HTMLResponse(f'<iframe src="{client.base_url}"></iframe>')))
    foreign = await page.context.browser.new_page()
    await foreign.goto(str(other.base_url))
    attempts = """async (url) => {
        await fetch(`${url}/conversations/a/messages`, {method: "POST", mode: "no-cors", body: '{"text": "hi"}'})
            .catch(() => {});
        return fetch(`${url}/conversations`).then(() => "read", () => "refused");
    }"""
    assert await foreign.evaluate(attempts, str(client.base_url)) == "refused"
    assert await foreign.frames[1].locator("#timeline").count() == 0
    assert await client.host.store.list() == []
