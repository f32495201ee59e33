"""The inspector shows what is so now, or says that it can't."""

from playwright.async_api import expect

from agent_fsm import AgentHost, Branch, PostgresStore, SQLiteStore, State, Workflow
from agent_fsm.testing import call
from tests.server.bots import shop
from tests.server.browser import button, hold, lit, shows, visit
from tests.server.serving import command
from tests.support import Gate, agent_for, echo

echoing = agent_for(echo, repeat=True)


async def talk(host, *messages):
    machine = await host.open("a")
    for text in messages:
        await machine.process_message(text)


async def has_messages(page, *messages):
    await expect(page.locator(".row.user .text")).to_have_text(list(messages))


async def test_a_conversation_that_is_deleted_and_begun_again_is_not_spliced(serve, page):
    client = await serve(echoing)
    await talk(client.host, "old")
    await visit(page, client)
    await has_messages(page, "old")
    # By the time that the page is back, the new journal is longer than the old.
    released = await hold(page, "**/events?*")
    await client.host.archive.delete("a")
    await talk(client.host, "new", "newer")
    released.set()
    await has_messages(page, "new", "newer")
    await client.host.archive.delete("a")
    await shows(page, timeline="No events yet")
    await expect(page.locator("#problem")).to_be_hidden()


async def test_inspect_lets_go_of_a_deleted_file_and_follows_the_next(shell, page):
    path = shell.folder / "store.db"

    async def run(*messages):
        async with AgentHost(echoing, store=(store := SQLiteStore(path))) as host:
            await talk(host, *messages)
        await store.aclose()

    await run("old")
    with command(shell, "inspect", "--store", "store.db") as inspector:
        await visit(page, inspector)
        await has_messages(page, "old")
        for file in shell.folder.glob("store.db*"):
            if file.is_file():
                file.unlink()
        await shows(page, problem="no store", connection="Reconnecting")
        await run("new", "newer")
        await has_messages(page, "new", "newer")
        await shows(page, connection="Read-only")
        await expect(page.locator("#problem")).to_be_hidden()


async def test_inspect_follows_postgres_with_its_deltas_failures_and_deletions(shell, postgres_url, stack, page):
    gate, store = Gate(), PostgresStore(postgres_url)
    stack.push_async_callback(store.aclose)
    agent = agent_for("Noted.", ["Half", gate, " and half."], RuntimeError("no"), "Anew.", workflow=shop.workflow)
    host = await stack.enter_async_context(AgentHost(agent, store=store))
    await talk(host, "hi")
    machine = await host.open("a")
    with command(shell, "inspect", "--store", postgres_url) as inspector:
        await visit(page, inspector)
        await shows(page, title="a", rows="Noted.", connection="Read-only")
        await machine.label(team="red")
        await shows(page, rows="red", conversations="team=red")
        await machine.submit("more")
        await shows(page, draft="Half")
        gate.open()
        await machine.submit("fail")
        await shows(page, rows="Half and half.", failures="1 failure", conversations="Failed")
        await machine.fire("hold", {"note": "later"})
        await lit(page, "workflow", "Held")
        await host.archive.delete("a")
        await talk(host, "again")
        await has_messages(page, "again")


async def test_charts_that_can_not_be_loaded_are_marked_and_tried_again(serve, page):
    client = await serve(shop)
    await (await client.host.open("a")).fire("hold", {"note": "n"})
    await visit(page, client)
    await lit(page, "workflow", "Held")
    await page.route("**/view?*", lambda route: route.abort())
    await page.get_by_label("Event", exact=True).fill("1")
    await expect(page.get_by_text("Waiting for the charts and data of event 1")).to_be_visible()
    await expect(page.locator("#workflow")).to_have_css("opacity", "0.2")
    await shows(page, problem="can't be reached")
    await page.unroute("**/view?*")
    await lit(page, "workflow", "Open")
    await expect(page.locator("#stale, #problem").filter(visible=True)).to_have_count(0)


async def test_a_server_that_stops_answering_is_not_called_connected(serve, page):
    # The page's own patience is cut short, for those requests that the test holds up.
    await page.add_init_script("""const timeout = AbortSignal.timeout.bind(AbortSignal);
        AbortSignal.timeout = (ms) => timeout(window.isHurried ? 50 : ms);""")
    await visit(page, await serve(echoing))
    await shows(page, connection="Connected")
    await page.evaluate("window.isHurried = true")
    await page.route("**/health", lambda route: None)
    await shows(page, connection="Reconnecting")
    await page.unroute("**/health")
    await page.evaluate("window.isHurried = false")
    await shows(page, connection="Connected")


async def test_opening_in_mid_answer_says_that_the_start_is_missing(serve, page):
    first, second, third = Gate(), Gate(), Gate()
    client = await serve(agent_for(["The start", first, " and the tail", second], ["A whole one", third]))
    machine = await client.host.open("a")
    await machine.submit("one")
    await first.reached.wait()
    await visit(page, client)
    await shows(page, rows="one")
    first.open()
    await shows(page, draft="and the tail")
    await shows(page, draft="The start was written before")
    second.open()
    await machine.submit("two")
    await shows(page, rows="The start and the tail", draft="A whole one")
    await expect(page.locator("#draft")).not_to_contain_text("written before")


async def test_a_call_links_to_its_child_and_back_and_a_fork_of_the_child_is_refused(serve, page):
    gate = Gate()
    child = agent_for([gate, "From the child."])
    calls = [call("ask", task="Find out."), call("plain")]
    client = await serve(agent_for(calls, "From the parent.", "Wrong.", tools=[child.as_tool("ask", "Ask."), plain]))
    await (await client.host.open("a")).submit("hi")
    await visit(page, client, "a")
    to_child = page.get_by_role("link", name="Open its conversation")
    await expect(page.locator(".row", has=to_child)).to_contain_text("running")
    gate.open()
    await shows(page, rows="From the parent.")
    await to_child.click()
    await shows(page, title="a/", rows="Find out.", owner="child of a")
    await page.locator("#owner a").click()
    await expect(page.locator(".row.chosen")).to_contain_text("Find out.")

    await to_child.first.click()
    await shows(page, owner="child of a", rows="From the child.")
    await button(page, "Fork here").click()
    await page.keyboard.type("copy\n")
    await shows(page, title="copy", owner="belongs to the agent 'unnamed child'")
    await expect(page.locator("#composer")).to_be_hidden()
    assert (await client.post("/conversations/copy/messages", json={"text": "hi"})).status_code == 409


def plain():
    return "No child."


async def test_a_branch_links_to_its_child_and_back(serve, page):
    branches = [Branch(echoing, task="left"), Branch(echoing, task="right")]
    client = await serve(agent_for(workflow=Workflow([State("Fan", branches=branches)], [])))
    await (await client.host.open("a")).start()
    await visit(page, client, "a")
    await page.get_by_role("link", name="Branch 2").click()
    await shows(page, rows="re: right")
    await page.locator("#owner a").click()
    await expect(page.locator(".row.chosen")).to_contain_text("Branch 2")
