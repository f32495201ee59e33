"""One thing that a server refuses does not end every later turn."""

from contextlib import suppress

import pytest

from agent_fsm import (
    Agent,
    AgentHost,
    ChatAgentStateMachine,
    Image,
    ModelError,
    OpenAIChat,
    RetryPolicy,
    Summary,
    errors,
    events,
)
from agent_fsm.core.refusals import MAX_TRIES
from agent_fsm.core.view import estimate_tokens
from agent_fsm.testing import ScriptedModel, call
from tests.support import agent_for, assert_sound, journal, machine_for, requests, texts
from tests.wire_server import HANG, WireServer, answer, chunk, plain, stream, tool_calls

PNG = b"\x89PNG\r\n\x1a\n"
KINDS = pytest.mark.parametrize("kind", [ModelError, errors.ContentFilterError])


def fetch(page: str) -> str:
    return page[::-1]


def look():
    return ["The screen.", Image(PNG)]


class Server:
    """Refuses a request that has a banned word anywhere. "fetch a b" makes it fetch those pages."""

    def __init__(self, *banned, kind=ModelError, context=10**9):
        self.banned, self.kind, self.context = list(banned), kind, context

    def __call__(self, request):
        if estimate_tokens(request.messages) > self.context:
            raise errors.ContextOverflowError("too long")
        sent = str([(m.text, m.tool_calls if m.role == "assistant" else m.images) for m in request.messages])
        if any(word in sent for word in self.banned):
            raise self.kind("No, for a reason of my own.", status=400)
        command, *pages = request.messages[-1].text.split()
        if command == "fetch":
            return [call("fetch", page=page[::-1]) for page in " ".join(pages).swapcase().split()]
        return call("look") if command == "look" else "ok"


def served_by(server, **settings):
    return machine_for(server, repeat=True, tools=[fetch, look], **settings)


async def say(machine, *messages, **options):
    for text in messages:
        await machine.process_message(text, **options)


def last_seen(machine):
    return requests(machine)[-1].messages


@KINDS
async def test_a_refused_result_leaves_a_marker_and_costs_nothing_else(kind):
    machine = served_by(Server("NASTY", kind=kind))
    await say(machine, "long " * 3000, "fetch good nasty fine")
    first, *_, good, marker, fine = texts(last_seen(machine))
    assert (first, good, fine) == ("long " * 3000, "GOOD", "FINE") and "refused" in marker
    sent = len(requests(machine))
    await say(machine, "hello")
    assert len(requests(machine)) == sent + 1 and "NASTY" in texts(machine.history)
    assert_sound(await journal(machine))


async def test_only_the_image_that_has_expired_goes_and_stays_gone_after_a_restart(store):
    server = Server()
    agent = agent_for(server, repeat=True)
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        for name in "abc":
            await say(machine, name, images=[f"https://example.com/{name}.png"])
        server.banned.append("b.png")
        await say(machine, "hello", images=["https://example.com/d.png"])
    sent = len(agent.model.requests)
    async with AgentHost(agent, store=store) as host:
        await say(await host.open("c"), "again")
    (request,) = agent.model.requests[sent:]
    said = [message for message in request.messages if message.role == "user"]
    assert [len(message.images) for message in said] == [1, 0, 1, 1, 0]
    assert said[1].text.startswith("b\n[Not shown")


async def test_a_text_only_model_refuses_each_screenshot_once_and_another_model_still_sees_it():
    machine = served_by(Server("data:image"))
    await say(machine, "look", "hello", "look", "hello")
    assert len(await journal(machine, events.ModelFailed)) == 2
    assert last_seen(machine)[2].text.startswith("The screen.\n[Not shown")
    seeing = ScriptedModel(["ok"], name="seeing")
    await say(machine, "what was it?", model=seeing)
    assert seeing.requests[0].messages[2].images


@KINDS
@pytest.mark.parametrize("refused", [{"text": "NASTY"}, {"text": "this", "images": [PNG]}])
async def test_the_message_being_answered_is_never_left_out_so_its_turn_alone_fails(kind, refused):
    machine = served_by(Server("NASTY", "data:image", kind=kind))
    await say(machine, "one", "two")
    with pytest.raises(kind, match="reason of my own"):
        await machine.process_message(**refused)
    assert len(requests(machine)) == 3
    await say(machine, "three")
    assert texts(last_seen(machine))[:4] == ["one", "ok", "two", "ok"]


@KINDS
async def test_old_text_that_comes_to_be_refused_costs_one_turn(kind):
    server = Server(kind=kind)
    machine = served_by(server)
    await say(machine, "hello", "NASTY", *["fine"] * 10)
    server.banned.append("NASTY")
    with pytest.raises(kind):
        await say(machine, "first")
    await say(machine, "second", "third")
    assert "left out" in last_seen(machine)[0].text and "fine" in texts(last_seen(machine))


@KINDS
async def test_an_imported_history_that_is_refused_costs_no_turn(kind):
    machine = served_by(Server("NASTY", kind=kind))
    await machine.import_history([{"role": "user", "content": "NASTY"}, {"role": "assistant", "content": "ok"}])
    assert (await machine.process_message("hello")).text == "ok"


@KINDS
async def test_arguments_that_are_refused_go_with_their_result(kind):
    machine = served_by(Server("YTSAN", kind=kind))
    await say(machine, "hello", "fetch nasty")
    assert last_seen(machine)[0].text == "hello" and "left out" in last_seen(machine)[-2].tool_calls[0].arguments


async def test_an_overflow_in_unknown_words_drops_what_is_old_and_not_what_is_new():
    def server(request):
        if estimate_tokens(request.messages) > 4000:
            raise ModelError("Computer says no.", status=400)
        assert request.messages[-1].text in ("go", "x" * 2000)
        return call("fetch", page="x" * 2000) if len(requests(machine)) < 30 else "ok"

    machine = served_by(server, max_steps=None)
    assert (await machine.process_message("go")).text == "ok"


async def test_a_request_that_is_refused_for_its_size_and_then_its_content_is_cured_of_both():
    server = Server("NASTY")
    machine = served_by(server)
    await say(machine, *["word " * 200] * 8, "fetch " + "a" * 1500)
    server.context = estimate_tokens(machine.history) + 50
    await say(machine, "fetch nasty" + "b" * 60)
    refusals = [event.refusal for event in await journal(machine, events.ContextTrimmed)]
    assert (refusals[0], refusals[-1]) == ("ContextOverflowError", "ModelError")


async def test_a_fault_that_is_not_in_the_history_is_given_few_tries_and_takes_nothing_out_of_view():
    server = Server()
    machine = served_by(server)
    await say(machine, *["look", "fetch a b c", "word " * 500] * 5, images=["https://example.com/a.png"])
    whole = last_seen(machine)
    server.banned.append("")
    for _ in range(3):
        sent = len(requests(machine))
        with suppress(ModelError):
            await say(machine, "hello")
        assert 1 < len(requests(machine)) - sent <= MAX_TRIES + 1
    server.banned.clear()
    await say(machine, "again")
    assert last_seen(machine)[: len(whole)] == whole and texts(last_seen(machine)).count("hello") == 3


async def test_a_fallback_starts_from_the_whole_view():
    fallback = ScriptedModel(["ok"], name="second")
    machine = served_by(Server("hello"), retry=RetryPolicy(fallbacks=[fallback]))
    await say(machine, "look", "hello")
    assert fallback.requests[0].messages[2].images


@pytest.mark.parametrize("kind", [errors.ContentFilterError, errors.RefusalError])
async def test_results_whose_answer_was_stopped_before_a_word_are_left_out_of_later_turns(kind):
    machine = machine_for(call("fetch", page="YTSAN"), kind("no"), "ok", tools=[fetch])
    with pytest.raises(kind):
        await say(machine, "go")
    await say(machine, "hello")
    assert "refused" in last_seen(machine)[2].text


async def test_what_was_refused_is_kept_from_the_summariser_too():
    writer = ScriptedModel([Server("NASTY")], repeat=True)
    machine = served_by(Server("NASTY"), memory=Summary(after_tokens=0, keep_turns=0, model=writer))
    await say(machine, "fetch nasty", "hello")
    assert len(await journal(machine, events.HistorySummarised)) == 1


@pytest.mark.parametrize("status", [400, 404, 422, 500])
async def test_a_text_only_server_goes_on_after_a_screenshot_whatever_its_status(status):
    def reply(request):
        if "image_url" in str(request.json):
            return plain(status, {"error": {"message": "Image input is not supported."}})
        return answer("ok")

    with WireServer(tool_calls(("look", "{}")), reply) as server:
        machine = ChatAgentStateMachine(Agent(OpenAIChat("m", base_url=server.url), tools=[look]))
        await say(machine, "look", "hello")
    assert len(server.requests) == 4


async def test_a_model_that_was_cut_off_in_silence_is_not_paid_for_again():
    with WireServer(answer("ok"), stream(chunk(reasoning="Hm."), HANG)) as server:
        machine = ChatAgentStateMachine(Agent(OpenAIChat("m", base_url=server.url)))
        await say(machine, "this", images=[PNG])
        machine.agent.model.idle_timeout = 0.1
        with pytest.raises(ModelError, match="silence"):
            await say(machine, "think")
    assert len(server.requests) == 2


@pytest.mark.parametrize("earlier", [{"text": "long " * 3000}, {"text": "this", "images": [PNG]}])
async def test_a_stray_refusal_costs_nothing_that_the_model_had_taken(earlier):
    machine = machine_for("ok", "ok", ModelError("Bad JSON.", status=400), "ok", repeat=True)
    await machine.process_message(**earlier)
    await say(machine, "two", "three", "four")
    assert last_seen(machine)[0] == requests(machine)[0].messages[0]


@KINDS
async def test_a_summary_that_is_refused_is_left_out_and_the_next_starts_afresh(kind):
    writer = ScriptedModel(["NASTY", lambda request: str("NASTY" in request.messages[0].text)])
    machine = served_by(Server("NASTY", kind=kind), memory=Summary(after_tokens=0, keep_turns=0, model=writer))
    await say(machine, "one", "two", "three")
    assert last_seen(machine)[0].text.endswith("False")


@pytest.mark.parametrize("kind", [errors.ContentFilterError, errors.RefusalError])
async def test_the_summariser_passes_over_only_the_little_that_it_refuses(kind):
    seen = set()

    def write(request):
        if "NASTY" in request.messages[0].text:
            raise kind("No.")
        seen.update(request.messages[0].text.split())
        return "So far."

    words = [f"word{number}" for number in range(2000)]
    machine = machine_for(
        "ok", repeat=True, memory=Summary(after_tokens=0, keep_turns=0, model=ScriptedModel([write], repeat=True))
    )
    await say(machine, " ".join([*words[:700], "NASTY", *words[700:]]), "two")
    assert len(last_seen(machine)) == 2 and len(set(words) - seen) < 130


async def test_a_step_with_many_results_or_huge_arguments_is_cut_until_it_fits():
    for step in ([call("fetch", page="x" * 2000)] * 60, call("look", padding="x" * 50_000)):
        machine = machine_for(step, Server(context=4000), repeat=True, tools=[fetch, look])
        assert (await machine.process_message("go")).text == "ok"
