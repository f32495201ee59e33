"""Using the inspector in a test."""

import asyncio

from playwright.async_api import expect


def marked(name):
    return f'{name}</script>"><u>&lt;<img src=x onerror=a()>'


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def send(page, text):
    await page.get_by_label("Message", exact=True).fill(text)
    await page.keyboard.press("Enter")


async def shows(page, **texts):
    """Wait until each part of the page, named by its id, has a text in it, as text."""
    for part, text in texts.items():
        await expect(page.locator(f"#{part}")).to_contain_text(text, use_inner_text=part == "timeline")
    assert await page.locator("body :is(u, script, img[src=x])").count() == 0


async def lit(page, chart, state):
    await expect(page.locator(f"#{chart} .node.current")).to_contain_text(state)


async def visit(page, server, id=""):
    """Open the page, and wait until it is listening."""
    async with page.expect_response(lambda response: "/events" in response.url):
        await page.goto(f"{getattr(server, 'url', None) or server.base_url}#{id}")


async def settle(page):
    """Any request that the page has begun comes before this one."""
    async with page.expect_response("**/health?settled"):
        await page.evaluate("fetch('health?settled').then(() => {})")


async def hold(page, pattern):
    """Keep matching requests from the server until the event that this gives is set."""
    released = asyncio.Event()

    async def wait(route):
        await released.wait()
        await route.continue_()

    await page.route(pattern, wait)
    return released


async def lose_answer(page, pattern, meanwhile=None):
    """The next matching request reaches the server, and the page never gets its answer."""

    async def lose(route):
        assert (await route.fetch()).ok
        if meanwhile:
            await meanwhile()
        await route.abort()

    await page.route(pattern, lose, times=1)
