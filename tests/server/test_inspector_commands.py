"""Acting on a conversation from the inspector, over a slow or broken connection."""

import asyncio
from contextlib import ExitStack
from typing import Literal

import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.routing import Mount

from agent_fsm import AgentHost, ModelError, State, Transition, Workflow, tool
from agent_fsm.server import create_app
from agent_fsm.testing import call
from tests.server.browser import button, hold, lit, lose_answer, marked, send, settle, shows, visit
from tests.server.serving import command, kept_port, serving
from tests.support import Gate, agent_for, echo, texts, until


@pytest.fixture
def start(shell):
    """Starts `agent-fsm serve`, always on the same port and store."""
    with ExitStack() as stack:
        port = stack.enter_context(kept_port())
        yield lambda agent: stack.enter_context(command(shell, "serve", agent, "--store", "store.db", port=port))


def lines(shell, name):
    path = shell.folder / name
    return path.read_text().splitlines() if path.exists() else []


def kill(server):
    server.kill()
    server.wait()


async def test_a_move_that_is_tried_again_after_a_kill_runs_once(shell, start, page):
    server = start("bots:till")
    await visit(page, server, "a")

    async def kill_while_it_runs():
        await until(lambda: lines(shell, "charges"))
        kill(server)

    await lose_answer(page, "**/fire", kill_while_it_runs)
    await page.locator("button.move").click()
    await page.get_by_label("note").fill("first")
    await button(page, "Fire").click()
    await shows(page, ask="then try again", connection="Reconnecting")
    (shell.folder / "go").touch()
    start("bots:till")
    await shows(page, connection="Connected", state="Ready", timeline="fires")
    await button(page, "Fire").click()
    await shows(page, problem="not run again")

    # The same move, once that one is confirmed, is a new one.
    await page.locator("button.move").click()
    await page.get_by_label("note").fill("first")
    await button(page, "Fire").click()
    await shows(page, workflow="charge \N{MULTIPLICATION SIGN}2", state="Ready")
    await expect(page.get_by_text("fires")).to_have_count(2)
    await until(lambda: len(lines(shell, "charges")) == 2)


async def test_an_unconfirmed_message_keeps_its_id_through_other_work_and_a_reload(serve, page):
    client = await serve(agent_for(echo, repeat=True))
    await visit(page, client, "a")
    await lose_answer(page, "**/messages")
    await send(page, "once")
    await shows(page, problem="can't be reached")
    await expect(page.locator("#message")).to_have_value("once")
    await visit(page, client, "b")
    await shows(page, title="b")
    await send(page, "once")
    await shows(page, rows="re: once")
    await visit(page, client, "a")
    await page.reload()
    await shows(page, rows="re: once")
    await send(page, "once")
    await send(page, "next")
    await shows(page, rows="re: next")
    assert texts((await client.host.open("a")).history[::2]) == ["once", "next"]


async def test_messages_that_are_typed_ahead_of_a_slow_server_stay_apart_and_in_order(serve, page):
    client = await serve(agent_for(echo, repeat=True))
    await visit(page, client, "a")
    released = await hold(page, "**/messages")
    await page.locator("#message").click()
    await page.keyboard.type("yes\nno\nno\nmayb")
    await expect(page.locator("#outbox .words")).to_have_text(["yes", "no", "no"])
    released.set()
    await expect(page.locator(".row.agent .text")).to_have_text(["re: yes", "re: no", "re: no"])
    await expect(page.locator("#message")).to_have_value("mayb")


async def test_messages_behind_one_that_fails_are_kept_and_do_not_overtake_it(serve, page):
    client, typed = await serve(agent_for(echo, repeat=True)), asyncio.Event()
    await visit(page, client, "a")
    await lose_answer(page, "**/messages", typed.wait)
    await page.locator("#message").click()
    await page.keyboard.type("yes\nno\n")
    typed.set()
    await expect(page.locator("#outbox .tag")).to_have_text(["not sent"] * 2)
    for left in (1, 0):
        await button(page, "Send again").first.click()
        await expect(page.locator("#outbox .words")).to_have_count(left)
    await expect(page.locator(".row.agent .text")).to_have_text(["re: yes", "re: no"])


async def test_a_double_click_cancels_one_turn_and_queued_messages_are_marked(serve, page):
    second = Gate()
    client = await serve(agent_for([Gate()], [second, "Second answer."], "Third answer."))
    machine = await client.host.open("a")
    for text in ("one", "two", "three", "four"):
        await machine.submit(text, message_id=text)
    await visit(page, client)
    await expect(page.locator(".row.user", has_text="queued").locator(".text")).to_have_text(["two", "three", "four"])
    await button(page, "Cancel turn").click()
    await shows(page, summary="2 queued")
    await expect(button(page, "Cancel turn")).to_be_enabled()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await settle(page)
    await machine.cancel(message_id="four")
    second.open()
    await shows(page, rows="Third answer.")
    assert [each.message_id for each in machine.exchanges if each.status == "cancelled"] == ["one", "four"]
    await expect(page.locator(".row.user .tag")).to_have_text(["withdrawn"])
    await expect(page.locator(".row .reply")).to_have_text(["to “one”", "to “four”", "to “two”", "to “three”"])
    await page.get_by_role("link", name="to “three”").click()
    await expect(page.locator(".row.chosen .text")).to_have_text("three")


async def test_a_cancel_that_arrives_late_leaves_the_next_turn_alone(serve, page):
    first, second = Gate(), Gate()
    client = await serve(agent_for([first, "One."], [second, "Two."]))
    machine = await client.host.open("a")
    await machine.submit("one")
    await machine.submit("two")
    await visit(page, client)
    released = await hold(page, "**/cancel")
    await button(page, "Cancel turn").click()
    first.open()
    await second.reached.wait()
    async with page.expect_response("**/cancel"):
        released.set()
    second.open()
    await shows(page, rows="Two.")


async def test_the_page_stays_live_while_many_approved_tools_run(serve, page):
    gate = Gate()

    @tool(needs_approval=True)
    async def work():
        await gate()

    client = await serve(
        agent_for(lambda r: "Done." if r.messages[-1].role == "tool" else call("work"), repeat=True, tools=[work])
    )
    ids = [f"c{number}" for number in range(7)]
    for id in ids:
        await (await client.host.open(id)).process_message("go")
    for id in ids:
        await visit(page, client, id)
        await shows(page, title=id)
        await button(page, "Approve").click()
        await shows(page, rows="running")
    await send(page, "Are you there?")
    await shows(page, rows="Are you there?", connection="Connected")
    gate.open()
    await shows(page, rows="Done.")


async def test_typed_text_outlasts_another_decision_a_look_elsewhere_and_a_new_token(stack, page):
    @tool(needs_approval=True)
    async def pay(amount: int): ...

    workflow = Workflow([State("Open")], [Transition("note", "Open", "Open", by="app", payload=Order)], data=Order)
    agent = agent_for([call("pay", amount=1), call("pay", amount=2)], "Done.", tools=[pay], workflow=workflow)
    host = await stack.enter_async_context(AgentHost(agent))
    await (machine := await host.open("a")).process_message("Pay both.")
    mount = Mount("", create_app(host, token="old"))
    client = await stack.enter_async_context(serving(Starlette(routes=[mount])))
    await page.goto(f"{client.base_url}#a")
    await page.get_by_label("bearer token").fill("old")
    await page.keyboard.press("Enter")
    reasons = page.get_by_label("Reason for denial")
    await reasons.first.fill("first reason")
    await reasons.last.fill("second reason")
    await button(page, "Deny").first.click()
    await expect(reasons).to_have_count(1)
    await page.locator("#message").fill("half a thought")
    for id in "ba":
        await visit(page, client, id)
        await shows(page, title=id)
    await page.locator("button.move").click()
    await page.get_by_label("item").fill("half a payload")

    mount.app = create_app(host, token="new")
    await shows(page, connection="Signed out")
    await page.get_by_label("bearer token").fill("new")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("item")).to_have_value("half a payload")
    await button(page, "Close").click()
    await expect(page.locator("#problem")).to_be_hidden()
    await expect(page.locator("#message")).to_have_value("half a thought")
    await button(page, "Deny").click()
    await shows(page, rows="Done.")
    assert [each.text.rpartition(". ")[2] for each in machine.history[2:4]] == ["first reason", "second reason"]


@pytest.mark.parametrize("agent", ["job", "desk"], ids=["with an automatic exit", "answering messages"])
async def test_a_run_that_a_kill_cut_off_can_be_redone(shell, start, page, agent):
    server = start(f"bots:{agent}")
    await visit(page, server, "a")
    await (button(page, "Start").click() if agent == "job" else send(page, "go"))
    await until(lambda: lines(shell, "runs"))
    kill(server)
    await shows(page, problem="can't be reached", connection="Reconnecting")
    (shell.folder / "go").touch()
    start(f"bots:{agent}")
    await shows(page, timeline="was cut off", controls="may have taken effect", conversations="Failed")
    await expect(page.locator("#problem")).to_be_hidden()
    assert len(lines(shell, "runs")) == 1
    await button(page, "Redo it").click()
    await shows(page, rows="Worked.", conversations="Ready")
    await expect(button(page, "Redo it")).to_be_hidden()
    assert len(lines(shell, "runs")) == 2


async def test_a_failed_turn_can_be_tried_again(serve, page):
    await visit(page, await serve(agent_for(ModelError("no"), "At last.")))
    await send(page, "hi")
    await button(page, "Try again").click()
    await shows(page, rows="At last.")
    await expect(button(page, "Try again")).to_be_hidden()


class Address(BaseModel):
    city: str = Field(description=marked("Where it goes"))
    floor: int | None = None


class Order(BaseModel):
    item: str = ""
    size: Literal["small", "large"] = "small"
    count: int = 1
    gift: bool = False
    tags: list[str] = []
    to: Address = Address(city="")


async def test_a_payload_form_comes_from_its_schema(serve, page):
    class Placing(Order):
        to: Address

    move = Transition("place", "Open", "Placed", by="app", payload=Placing)
    client = await serve(agent_for(workflow=Workflow([State("Open"), State("Placed", final=True)], [move], data=Order)))
    await visit(page, client, "a")
    await page.locator("button.move").click()
    await shows(page, ask=marked("Where it goes"))
    await page.get_by_label("size").select_option("large")
    await page.get_by_label("gift").select_option("true")
    await page.get_by_label("city").fill("Oslo")
    for name, wrong, words, right in [
        ("tags", "[a", "tags is not valid", '["a"]'),
        ("count", "1.5", "count: Input should be a valid integer", str(2**64 + 1)),
    ]:
        await page.get_by_label(name).fill(wrong)
        await button(page, "Fire").click()
        await shows(page, ask=words)
        await page.get_by_label(name).fill(right)
    await button(page, "Fire").click()
    await lit(page, "workflow", "Placed")
    expected = Order(size="large", count=2**64 + 1, gift=True, tags=["a"], to=Address(city="Oslo"))
    assert (await client.host.open("a")).workflow_data == expected


@pytest.mark.parametrize("asker", ["the agent", "a child"])
async def test_arguments_can_be_edited_before_they_are_approved(serve, page, asker):
    sent = []

    @tool(needs_approval=True)
    async def ship(to: Address, note: str, count: int, urgent: bool = False):
        sent.append((to.city, note, count, urgent))

    note = "one\r\ntwo\u202e"
    agent = agent_for(call("ship", to={"city": "Oslo"}, note=note, count=9), "Sent.", tools=[ship])
    is_own = asker == "the agent"
    if not is_own:
        agent = agent_for(call("ask", task="Ship."), "Sent.", tools=[agent.as_tool("ask", "Ask.")])
    client = await serve(agent)
    await (await client.host.open("a")).process_message("Ship.")
    await visit(page, client, "a")
    await button(page, "Edit arguments").click()
    await expect(page.get_by_label("note")).to_have_value(r'"one\r\ntwo\u202e"')
    await page.get_by_label("city").fill("Rome")
    if is_own:
        await page.get_by_label("urgent").select_option("true")
        await page.get_by_label("count").fill("2.5")
        await button(page, "Approve").click()
        await shows(page, problem="do not fit the tool")
    await page.get_by_label("count").fill("2")
    await button(page, "Approve").click()
    await shows(page, rows="Sent.")
    assert sent == [("Rome", note, 2, is_own)]
