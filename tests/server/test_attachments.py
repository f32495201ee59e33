"""Files, progress and withheld messages: over HTTP, and in the inspector."""

import base64
import struct
import zlib
from hashlib import sha256

import pytest
from playwright.async_api import expect

from agent_fsm import Cancel, Context, Hooks, MemoryStore, SQLiteStore
from agent_fsm.agents.content import Image, as_content
from agent_fsm.core.attachments import Attachment
from agent_fsm.server import create_read_only_app
from agent_fsm.server.attachments import attachment_response
from agent_fsm.testing import call
from tests.server.browser import button, marked, send, shows
from tests.server.serving import refused, say, serving, stream
from tests.support import Gate, agent_for, echo


def png(width, colour):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, 120, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + bytes(colour) * width) * 120)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))


PHOTO, SHOT, PDF = png(160, (230, 140, 60)), png(200, (60, 140, 230)), b"%PDF-1.4 a report"
PAGE = b"<html><script>document.title = 'ran'</script></html>"


def data_url(data, kind="application/octet-stream"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def address(id, data):
    return f"/conversations/{id}/attachments/{sha256(data).hexdigest()}"


async def screenshot(context: Context):
    context.progress("Looking")
    return ["The screen.", as_content(SHOT, "shot.png")]


@pytest.mark.parametrize("on_disk", [False, True])
async def test_files_go_in_and_come_back_only_by_their_hash(serve, stack, tmp_path, on_disk):
    store, id = SQLiteStore(tmp_path / "a.db") if on_disk else MemoryStore(), "a%2Fb"
    client = await serve(agent_for(call("screenshot"), "Seen.", tools=[screenshot]), store=store)
    async with stream(client, id) as reader:
        files = [data_url(PHOTO), {"url": data_url(PDF), "name": "résumé.pdf"}]
        reply = (await client.post(f"/conversations/{id}/messages", json={"files": files})).json()
        seen = await reader.until_ready()

    shot = {"media_type": "image/png", "hash": sha256(SHOT).hexdigest(), "size": len(SHOT), "name": "shot.png"}
    (result,) = reply["tool_results"]
    assert result["files"] == [shot]
    by_type = {event["type"]: event for event in seen}
    assert by_type["ToolFinished"]["result"]["files"] == [shot]
    assert [file.keys() for file in by_type["MessageAccepted"]["files"]] == [shot.keys()] * 2
    assert (by_type["ProgressDelta"]["text"], by_type["ProgressDelta"]["call_id"]) == ("Looking", result["call_id"])

    for server in (client, await stack.enter_async_context(serving(create_read_only_app(store)))):
        for data, kind in ((PHOTO, "image/png"), (SHOT, "image/png"), (PDF, "application/pdf")):
            response = await server.get(address(id, data))
            assert (response.content, response.headers["content-type"]) == (data, kind)
        assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''r%C3%A9sum%C3%A9.pdf"
        refused(await server.get(address("other", PDF)), 404, "no attachment")
    await client.host.archive.delete("a/b")
    refused(await client.get(address(id, PDF)), 404, "no attachment")


async def test_a_file_needs_the_token_and_is_never_a_page(serve):
    client, token = await serve(agent_for(echo), token="t"), {"authorization": "Bearer t"}
    body = {"files": [{"url": data_url(PAGE, "text/html"), "name": 'a";\r\nx-b: c.html'}]}
    assert (await client.post("/conversations/a/messages", json=body, headers=token)).status_code == 200
    refused(await client.get(address("a", PAGE)), 401, "token")
    headers = (await client.get(address("a", PAGE), headers=token)).headers
    assert headers["content-type"] == "text/plain; charset=utf-8"
    assert headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in headers.get_list("content-security-policy")
    assert headers["content-disposition"].startswith("attachment; filename*=UTF-8''a_")
    assert "x-b" not in headers
    imported = await attachment_response(Attachment.of(PAGE, "image/svg+xml"))
    assert imported.headers["content-type"] == "application/octet-stream"


async def test_a_bad_file_is_refused_with_its_cause(serve, tmp_path):
    client = await serve(agent_for())
    (path := tmp_path / "notes.txt").write_text("On the server.")
    for file in (str(path), {"url": str(path)}, path.as_uri(), f"{client.base_url}/health"):
        refused(await say(client, "a", "hi", files=[file]), 400, "must be a data URL")
    refused(await say(client, "a", "hi", files=[{"url": data_url(PDF), "name": "a" * 256}]), 400, "255")
    refused(await say(client, "a", "hi", files=[data_url(PDF)] * 101), 400, "at most 100")
    refused(await say(client, "a", "hi", files=["data:text/plain;base64,a"]), 400, "base64")
    refused(await say(client, "a", "hi", files=[{"url": data_url(b"PK\3\4\0\0\xff"), "name": "a.zip"}]), 400, "a.zip")
    refused(await say(client, "a", "hi", files=[data_url(b"a" * 2**20)]), 413, "limit")
    assert await client.host.store.list() == []


async def attach(page, **files):
    async with page.expect_file_chooser() as opening:
        await button(page, "Attach").click()
    await (await opening.value).set_files([{"name": n, "mimeType": "", "buffer": data} for n, data in files.items()])


async def test_the_page_attaches_shows_and_saves_files_with_a_token(serve, page):
    first, second, urls = Gate(), Gate(), []

    async def browse(context: Context):
        context.progress("Opening")
        await first()
        context.progress(marked("Scrolling"))
        await second()
        return ["The screen.", as_content(SHOT, marked("shot")), Image(f"{client.base_url}/remote.png")]

    client = await serve(agent_for(call("browse"), "Seen.", tools=[browse]), token="t")
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(str(client.base_url))
    await page.locator("#ask input").fill("t")
    await page.keyboard.press("Enter")

    await attach(page, **{"photo.png": PHOTO, "page.html": PAGE, "big.txt": b"a" * 2**22})
    await button(page, "Send").click()
    await shows(page, problem="larger than the limit", chosen="4.2 MB")
    await button(page, "Remove big.txt").click()
    await button(page, "Send").click()
    await expect(page.locator("#chosen")).to_be_empty()

    await expect(page.locator(".row.tool .progress")).to_have_text("Opening")
    first.open()
    await expect(page.locator(".row.tool .progress")).to_have_text(marked("Scrolling"))
    second.open()
    await shows(page, timeline="Seen.", rows="remote.png")
    await expect(page.locator(".progress")).to_have_count(0)
    await expect(page.locator(".user .file img")).to_have_js_property("naturalWidth", 160)
    await expect(page.locator(".tool .file img")).to_have_js_property("naturalWidth", 200)

    async with page.expect_download() as saving:
        await page.get_by_role("link", name="page.html").click()
    download = await saving.value
    assert (download.suggested_filename, (await download.path()).read_bytes()) == ("page.html", PAGE)
    assert not [url for url in urls if "remote" in url]


async def test_the_page_marks_what_a_hook_withheld(serve, page):
    def check(context, text):
        return Cancel("Not that.") if text == "bad question" else None

    hooks = Hooks(turn_start=check, after_model=lambda context, message: Cancel("Not that either."))
    client = await serve(agent_for(echo, hooks=hooks))
    await page.goto(str(client.base_url))
    await send(page, "bad question")
    await shows(page, timeline="Not that.")
    await send(page, "good question")
    await shows(page, timeline="Not that either.")
    await expect(page.locator(".row.user", has_text="withheld")).to_contain_text("bad question")
    await expect(page.locator(".row.failure .tag")).to_have_text("withheld")
    await expect(page.get_by_text("The hooks passed")).to_be_hidden()
    await page.get_by_label("Every event").check()
    await shows(page, timeline="The hooks passed the message")
