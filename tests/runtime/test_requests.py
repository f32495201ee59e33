"""Every request to a model can be rebuilt from the journal."""

import asyncio
import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel

from agent_fsm import (
    Agent,
    AgentHost,
    Archive,
    File,
    Hooks,
    MemoryStore,
    ModelError,
    ModelSettings,
    RetryPolicy,
    SQLiteStore,
    State,
    Summary,
    TransientModelError,
    Transition,
    UserMessage,
    Window,
    Workflow,
    errors,
    events,
)
from agent_fsm.models.records import model_calls
from agent_fsm.stores import codec
from agent_fsm.testing import ScriptedModel, call
from tests.support import Gate, agent_for, echo, journal, machine_for

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 40
POLICY = "\n\n".join(f"Rule {number}: " + "be careful, " * 12 for number in range(40))


def read(path: str, lines: int = 10) -> str:
    """Read a file."""
    return f"{path}: " + "text " * 200


class Verdict(BaseModel):
    ok: bool


def parts(request):
    schemas = [each and each.as_json for each in (*request.tools, request.output)]
    return request.instructions, tuple(request.messages), schemas, request.settings


def steps(request):
    return call("read", path=str(len(request.messages))) if len(request.messages) % 7 else "Done."


def shout(_, request):
    messages = [replace(each, text=each.text.replace("secret", "***")) for each in request.messages]
    return replace(request, messages=[UserMessage("Context."), *messages], instructions="Other.", tools=())


def stored_bytes(journal):
    return sum(len(codec.encode(event, content=False)) for event in journal)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"instructions": lambda context: f"{POLICY}\n\nThere are {len(context.history)} messages.\n\n"},
        {"memory": Window(turns=1, old_tools=False)},
        {"memory": Window(tokens=700)},
        {
            "memory": lambda messages: (
                [UserMessage("Recap."), *messages[-1:]] if messages[-1].role == "user" else messages
            )
        },
        {"hooks": Hooks(before_model=shout)},
        {"settings": ModelSettings(0.5, 100, "low", {"seed": 1, "stop": ["é"]}, "auto")},
    ],
    ids=["plain", "instructions", "turns", "tokens", "function", "hook", "settings"],
)
async def test_each_request_is_rebuilt_as_it_was_sent(store, settings):
    agent = agent_for(steps, repeat=True, **{"instructions": POLICY, "tools": [read], "max_steps": 4, **settings})
    async with AgentHost(agent, store=store) as host:
        machine = await host.open("c")
        for number in range(6):
            with suppress(errors.LimitError):
                await machine.process_message(f"A secret, {number}.", message_id=f"m{number}")
            if number == 3:
                await machine.rewind("m2", force=True)
        calls = await host.archive.model_calls("c")
    assert [parts(each.request) for each in calls] == [parts(each) for each in agent.model.requests]


async def test_failed_attempts_fallbacks_trims_and_summaries_have_theirs():
    sent = []
    lines = iter(["One.", TransientModelError("busy"), ModelError("no"), "Two.", errors.ContextOverflowError("long")])

    def answer(request):
        sent.append(request)
        return "So far." if request.instructions.startswith("Summarise") else next(lines, '{"ok": true}')

    spare = ScriptedModel([answer], repeat=True, name="spare")
    retry = RetryPolicy(first_wait=0, fallbacks=[spare])
    machine = machine_for(answer, repeat=True, retry=retry, memory=Summary(after_tokens=300, keep_turns=1))
    for text in ("a " * 300, "b " * 300, "c " * 300):
        await machine.process_message(text)
    await machine.process_message("Judge.", output_type=Verdict)
    calls = await machine.model_calls()
    assert [parts(each.request) for each in calls] == [parts(each) for each in sent]
    assert {type(each.event) for each in calls} == {events.ModelResponded, events.ModelFailed, events.HistorySummarised}
    assert [str(change) for change in calls[3].changes] == ["model:\n-scripted\n+spare"]


async def test_a_reply_that_was_cut_off_has_its_request():
    gate = Gate()
    machine = machine_for(["Half", gate], instructions="Be brief.")
    await machine.submit("Hello")
    await gate.reached.wait()
    await machine.cancel()
    (made,) = await machine.model_calls()
    assert made.request.instructions == "Be brief."


async def test_changes_say_what_a_move_did_to_the_request():
    states = [State("A", instructions="Ask."), State("B", instructions="Read.", tools=[read])]
    workflow = Workflow(states, [Transition("go", "A", "B"), Transition("back", "B", "A", by="app")])
    machine = machine_for(call("go"), "Done.", instructions="Help.", workflow=workflow)
    await machine.process_message("Hello")
    first, second = await machine.model_calls()
    assert first.changes == ()
    assert {change.what: change.diff for change in second.changes} == {
        "instructions": " \n-Ask.\n+Read.",
        "tools": "-go\n+read",
        "messages": "+assistant: [calls go]\n+result of go: The conversation is now in the state 'B'.",
    }


@pytest.mark.parametrize("hooks", [(), Hooks(before_model=shout)])
async def test_attachments_are_named_and_not_stored_again(store, hooks):
    async with AgentHost(agent_for(echo, repeat=True, hooks=hooks), store=store) as host:
        machine = await host.open("c")
        await machine.process_message("A secret.", files=[PNG, File(b"notes", name="a.txt")])
        await machine.process_message("Again.")
        last = (await host.archive.model_calls("c"))[-1]
        assert await last.request.messages[-3].files[0].read() == PNG
        assert stored_bytes(await host.archive.events("c")) < len(PNG)


async def test_credentials_in_the_body_are_not_stored():
    body = {"tools": [{"type": "mcp", "headers": {"X": "hunter2"}}], "api_key": "hunter2", "prompt_cache_key": "k"}
    machine = machine_for("Hi.", settings=ModelSettings(extra_body=body))
    await machine.process_message("Hello")
    assert not any(b"hunter2" in codec.encode(event) for event in await journal(machine))
    assert (await machine.model_calls())[0].request.settings.extra_body["prompt_cache_key"] == "k"


@pytest.mark.parametrize("instructions", [POLICY, lambda context: f"{POLICY}\n\nTurn {len(context.history)}."])
async def test_200_turns_stay_under_450_kb(tmp_path, instructions):
    for _ in range(2):  # A restart does not store the texts again.
        agent = agent_for("b" * 200, repeat=True, instructions=instructions, tools=[read])
        async with AgentHost(agent, store=SQLiteStore(tmp_path / "s.db")) as host:
            machine = await host.open("c")
            for _ in range(100):
                await machine.process_message("a" * 200)
            stored = b"".join(map(codec.encode, await host.archive.events("c")))
    assert stored.count(b"Rule 17") == 1
    assert (tmp_path / "s.db").stat().st_size < 450_000


async def test_a_long_turn_under_a_window_is_stored_in_linear_space():
    async def records(count):
        script = [*[call("read", path="a")] * count, "Done."]
        machine = machine_for(*script, tools=[read], max_steps=None, memory=Window(tokens=8000))
        await machine.process_message("Go.")
        return sum(len(repr(event.request)) for event in await journal(machine, events.ModelResponded))

    assert await records(400) < 6 * await records(100)


async def test_a_fork_and_an_export_keep_the_requests(tmp_path):
    async with AgentHost(agent_for(echo, repeat=True, instructions=POLICY)) as host:
        await (await host.open("c")).process_message("One.")
        await host.archive.fork("c", "d")
        await (await host.open("d")).process_message("Two.")
        await host.archive.export("d", file := io.BytesIO())
    await asyncio.to_thread((tmp_path / "d.jsonl").write_bytes, file.getvalue())
    archive = Archive(MemoryStore())
    await archive.import_file(tmp_path / "d.jsonl")
    assert [each.request.instructions for each in await archive.model_calls("d")] == [POLICY, POLICY]


async def test_calls_in_format_1_have_no_request():
    archive = Archive(MemoryStore())
    id = await archive.import_file(Path(__file__).parents[1] / "stores/formats/1.jsonl")
    calls = await archive.model_calls(id)
    assert calls and {(each.request, each.changes) for each in calls} == {(None, ())}


async def test_a_damaged_record_is_named():
    machine = Agent(ScriptedModel(["Hi."]), instructions="Help.")
    async with AgentHost(machine) as host:
        await (await host.open("c")).process_message("Hello")
        stored = [
            replace(e, request=replace(e.request, instructions=((9, 10),))) if getattr(e, "request", None) else e
            for e in await host.archive.events("c")
        ]
    with pytest.raises(errors.StoreError, match="can't be rebuilt"):
        assert next(model_calls(stored)).request
