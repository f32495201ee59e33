"""`agent-fsm conversations request`: what a model was given in one call."""

import json
import sys

from agent_fsm.cli import wording
from agent_fsm.cli.loading import open_archive
from agent_fsm.cli.terminal import Screen, one_line
from agent_fsm.core.errors import InputError
from agent_fsm.core.messages import Message
from agent_fsm.core.units import count
from agent_fsm.models.base import Request
from agent_fsm.models.changes import settings_text
from agent_fsm.models.records import call_at

_INDENT = "  "


async def show_request(id: str, at: int | None, location: str | None, *, only_changes: bool, as_json: bool) -> None:
    async with open_archive(location, "read") as archive:
        call = call_at(await archive.model_calls(id), id, at)
    if call.request is None:
        raise InputError(f"The call at event {call.seq} was stored by an earlier release, which did not keep requests.")
    screen = Screen(sys.stdout)
    if as_json:
        shown = call.as_dict()
        screen.write(json.dumps(shown["changes"] if only_changes else shown, indent=2) + "\n")
        return
    screen.say((one_line(id), "bold"), f" · event {call.seq} · {one_line(call.model)}")
    if not only_changes:
        _say_request(screen, call.request)
    screen.say(("\nChanged since the call before" if call.changes else "\nNo change since a call before", "bold"))
    for change in call.changes:
        screen.say((one_line(change.what), "bold"), *wording.diff(change), lead=_INDENT)


def _say_request(screen: Screen, request: Request) -> None:
    schemas = [*request.tools, *filter(None, [request.output])]
    screen.say(("\nInstructions", "bold"))
    screen.say(request.instructions or ("none", "dim"), lead=_INDENT)
    screen.say((f"\n{count(len(request.tools), 'tool')}" + " and an output type" * bool(request.output), "bold"))
    for schema in schemas:
        facts = f" {schema.description}".rstrip(), (f"\n{wording.as_json(schema.json_schema)}", "dim")
        screen.say((one_line(schema.name), "bold blue"), *facts, lead=_INDENT)
    if settings := settings_text(request):
        screen.say(("\nSettings", "bold"))
        screen.say(settings, lead=_INDENT)
    screen.say((f"\n{count(len(request.messages), 'message')}", "bold"))
    for message in request.messages:
        _say_message(screen, message)


def _say_message(screen: Screen, message: Message) -> None:
    if message.role == "assistant":
        calls = [f"[calls {one_line(call.name)} {one_line(call.arguments)}]" for call in message.tool_calls]
        screen.say(("agent: ", "bold cyan"), " ".join(filter(None, [message.text, *calls])), lead=_INDENT)
        return
    speaker = ("user: ", "bold green") if message.role == "user" else (f"{one_line(message.name)}: ", "blue")
    screen.say(speaker, message.text, *wording.attachments(message.files, message.images), lead=_INDENT)
