from agent_fsm import AssistantMessage, ModelError, Usage
from agent_fsm.models.base import Completion
from tests.server.browser import send, shows
from tests.server.serving import say, stream
from tests.support import agent_for


def priced():
    script = Completion(AssistantMessage("Hi."), Usage(1000, 10)), ModelError("no", usage=Usage(10, 0))
    return agent_for(*script, AssistantMessage("No usage."), prices={"scripted": "openai:gpt-4o"})


async def test_replies_failures_states_and_events_have_a_cost_or_null(serve):
    client = await serve(priced())
    answers = [(await say(client, "a", text)).json() for text in "abc"]
    assert [answer["usage"]["cost"] for answer in answers] == [0.0026, 0.000025, None]
    async with stream(client, "a") as reader:
        events = await reader.until("ModelFailed")
    assert [event["usage"]["cost"] for event in events if "usage" in event] == [0.0026, 0.000025]
    then, now = [(await client.get("/conversations/a", params=at)).json() for at in ({"at": events[-1]["seq"]}, {})]
    assert (then["usage"]["cost"], now["usage"]["cost"]) == (0.002625, None)
    assert "bill" not in now["usage"]


async def test_the_inspector_shows_cost_until_it_is_unknown(serve, page):
    client = await serve(priced())
    await page.goto(f"{client.base_url}#a")
    await send(page, "one")
    await shows(page, summary="10 out · $0.0026", timeline="10 out · $0.0026")
    await send(page, "two")
    await shows(page, summary="$0.00263", timeline="$0.000025")
    await send(page, "three")
    await page.wait_for_function("() => !document.querySelector('#summary').textContent.includes('$')")
