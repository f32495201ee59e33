"""The web chat example, started by its one command, in real Chromium."""

import threading

from playwright.async_api import expect

from tests.cli.shell import Shell, example
from tests.server.conftest import page as page
from tests.server.serving import client_for, command
from tests.wire_server import DONE, WireServer, answer, chunk, stream, tool_calls

MARKUP = "<img src=x onerror=alert(1)><u>tea</u>"


async def click(page, name):
    await page.get_by_role("button", name=name, exact=True).last.click()


async def send(page, text):
    await page.get_by_label("Message", exact=True).fill(text)
    await click(page, "Send")


async def shows(page, *texts):
    await expect(page.locator("#messages p")).to_have_text(list(texts))
    assert await page.locator("body :is(u, img)").count() == 0


async def test_two_accounts_stream_edit_regenerate_and_approve(page, tmp_path):
    shell, may_finish = Shell(tmp_path, example("web_chat/app")), threading.Event()
    replies = [
        stream(chunk("The start"), lambda: may_finish.wait(60), chunk(f" {MARKUP}"), chunk(finish="stop"), DONE),
        answer("An edited answer."),
        answer("Another answer."),
        tool_calls(("save_note", f'{{"text": "{MARKUP}"}}')),
        answer("It is saved."),
        tool_calls(("read_notes", "{}")),
        answer("None yet."),
    ]
    with shell.use(WireServer(*replies)), command(shell) as server:
        await page.goto(server.url)
        await click(page, "sample-1")
        await send(page, MARKUP)
        await shows(page, MARKUP, "The start")
        await expect(page.locator("nav a")).to_have_text([MARKUP])
        await page.reload()
        await shows(page, MARKUP, "The start")
        may_finish.set()
        await shows(page, MARKUP, f"The start {MARKUP}")

        await click(page, "Edit")
        await page.get_by_label("Edited message").fill("Hello")
        await click(page, "Save")
        await shows(page, "Hello", "An edited answer.")
        await click(page, "Regenerate")
        await shows(page, "Hello", "Another answer.")

        await send(page, "Save a note")
        await expect(page.get_by_role("button", name="Approve")).to_be_visible()
        await page.reload()
        await click(page, "Approve")
        saved = "Hello", "Another answer.", "Save a note", "Saved.", "It is saved."
        await shows(page, *saved)
        assert (tmp_path / "out/web_chat/sample-1.txt").read_text() == f"{MARKUP}\n"
        await click(page, "Edit")
        await page.get_by_label("Edited message").fill("Save another")
        await click(page, "Save")
        await expect(page.get_by_role("alert")).to_contain_text("can't be changed now")
        await shows(page, *saved)

        first_chat = page.url
        await click(page, "New chat")
        await shows(page)
        await page.locator("nav a").click()
        await shows(page, *saved)

        await click(page, "Sign out")
        await click(page, "sample-2")
        await expect(page.locator("#account")).to_have_text("sample-2")
        await page.goto(first_chat)
        await send(page, "My notes?")
        await shows(page, "My notes?", "There are no notes.", "None yet.")
        await expect(page.locator("nav a")).to_have_text(["My notes?"])


async def test_nobody_reaches_a_chat_without_signing_in(tmp_path):
    shell = Shell(tmp_path, example("web_chat/app"))
    with shell.use(WireServer(answer("Hello."))), command(shell) as server:
        async with client_for(server.url) as client:
            run = {"threadId": "c", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Hi"}]}
            assert (await client.post("/agent/ag-ui", json=run)).status_code == 401
            assert (await client.post("/session", json={"account": "../other"})).status_code == 422
            await client.post("/session", json={"account": "sample-1"})
            assert "Hello." in (await client.post("/agent/ag-ui", json=run)).text
