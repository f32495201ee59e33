"""Tool calling for a model that was never taught it.

A step is two calls. In the first, a grammar leaves the model only `none` or one legal call, and worked
examples show it how to choose. After `none` the second call answers, from a prompt that has the tools'
results but not the tools. So an answer streams as plain text, and an output schema applies to it alone.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby, zip_longest
from typing import Any

from agent_fsm.core.errors import ModelError, TruncatedError
from agent_fsm.core.messages import NO_USAGE, AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from agent_fsm.models.base import Completion, Model, ModelSettings, NoSink, Request, Schema, Sink
from agent_fsm.models.data import as_object

_NONE = "none"
# Invented tools, which the grammar never allows. They show how arguments are taken from a message.
_EXAMPLE_TOOLS = [
    "translate(text, language): Translate a text.",
    "play_song(title): Play a song.",
    "book_table(people): Book a table at a restaurant.",
    "send_note(text): Send a note.",
]
_EXAMPLE_CALLS = [
    ("Can you play Yesterday?", 'play_song({"title": "Yesterday"})', "Now playing."),
    ("How do you say good night in German?", 'translate({"text": "good night", "language": "German"})', "Gute Nacht"),
    ("Please send a note saying running late today", 'send_note({"text": "running late today"})', ""),
    ("I need a table for 4.", 'book_table({"people": 4})', ""),
]
_EXAMPLE_CHAT = [
    "Hi, how are you?",
    "What is the tallest mountain in Africa?",
    "Write a sentence about the sea.",
    "Explain how vaccines work.",
]
_LAST_EXAMPLE = ("What is the capital of Italy?", _NONE, "")  # Ending on a call tips the model towards calls.
_PLACEHOLDER = "Xyz"
_QUESTION_CHARS = 200
# llguidance's options. Free whitespace lets a small model pad for ever, and `lenient` skips the
# keywords that it can't enforce, which the caller's validation still checks.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}


async def complete_guided(model: Model, request: Request, sink: Sink) -> Completion:
    """One step on a llama.cpp server whose chat template knows nothing of tools."""
    usage = NO_USAGE
    if request.tools and request.settings.tool_choice != "none":
        try:
            choice = await model.complete(_choice_request(request), NoSink())
        except TruncatedError as error:
            error.partial_text = ""  # Half a call is no part of an answer.
            raise
        call, usage = _parse_call(choice.message.text, request.tools), choice.usage
        if call and (request.settings.tool_choice == "required" or not _parroted(call, request.messages)):
            return Completion(AssistantMessage(tool_calls=(call,)), usage)
    settings = request.settings
    if request.output:
        settings = _with_grammar(settings, f"start: {_json_rule(request.output)}")
    messages = _alternating(_answer_view(request.messages))
    answer = await model.complete(Request(request.instructions, messages, settings=settings), sink)
    return Completion(answer.message, usage + answer.usage)


def _choice_request(request: Request) -> Request:
    tools = request.tools
    menu = [*_EXAMPLE_TOOLS, *(f"{tool.name}({', '.join(_parameters(tool))}): {tool.description}" for tool in tools)]
    task = "\n".join(["Choose the function for the user's message.", *menu, f"{_NONE}: Anything else."])
    calls = [*_EXAMPLE_CALLS, *map(_example_call, tools)]
    chats = [(said, _NONE, "") for said in _EXAMPLE_CHAT]
    messages: list[Message] = []
    for said, call, result in filter(None, chain(*zip_longest(chats, calls), [_LAST_EXAMPLE])):
        messages += [UserMessage(said), AssistantMessage(call)]
        if result:
            messages += [UserMessage(f"Result: {result}"), AssistantMessage(_NONE)]
    messages += _alternating(_choice_view(request.messages))

    choices = [] if request.settings.tool_choice == "required" else [f'"{_NONE}"']
    choices += [f'{json.dumps(tool.name + "(")} tool{index} ")"' for index, tool in enumerate(tools)]
    grammar = "start: " + " | ".join(choices)
    grammar += "".join(f"\ntool{index}: {_json_rule(_closed(tool))}" for index, tool in enumerate(tools))
    # The answer's sampling settings would stop it copying names and arguments faithfully.
    settings = ModelSettings(temperature=0, max_output_tokens=request.settings.max_output_tokens)
    return Request(f"{request.instructions}\n\n{task}".strip(), messages, settings=_with_grammar(settings, grammar))


def _example_call(tool: Schema) -> tuple[str, str, str]:
    """A message that asks for a tool in the words of its description, and the call that answers it."""
    required = tool.json_schema.get("required", ())
    parameters = [(name, schema) for name, schema in _parameters(tool).items() if name in required]
    arguments = {name: _example_value(schema, index) for index, (name, schema) in enumerate(parameters)}
    said = (tool.description.strip() or tool.name.replace("_", " ")).splitlines()[0].rstrip(".")
    if arguments:
        said += ": " + ", ".join(map(str, arguments.values()))
    return f"{said}.", f"{tool.name}({json.dumps(arguments, ensure_ascii=False)})", ""


def _example_value(schema: object, index: int) -> object:
    fields = as_object(schema)  # A schema may also be `true`.
    if options := fields.get("anyOf") or fields.get("oneOf"):
        return _example_value(next((one for one in options if one != {"type": "null"}), None), index)
    if "const" in fields or fields.get("enum"):
        return fields["const"] if "const" in fields else fields["enum"][0]
    values = {"integer": 7 + index, "number": 7 + index, "boolean": True, "array": [], "object": {}}
    # The type may be a list, such as ["integer", "null"].
    return next((value for kind, value in values.items() if kind in fields.get("type", ())), _PLACEHOLDER)


def _parameters(tool: Schema) -> Mapping[str, Any]:
    return tool.json_schema.get("properties") or {}


def _closed(tool: Schema) -> Schema:
    """A tool with only the parameters that it names. Left free, a model invents more."""
    if "properties" not in tool.json_schema:
        return tool
    return replace(tool, json_schema={"additionalProperties": False, **tool.json_schema})


def _json_rule(schema: Schema) -> str:
    enforceable = json.loads(json.dumps(dict(schema.json_schema)), object_hook=_without_lookaround)
    return "%json " + json.dumps({**enforceable, "x-guidance": _JSON_OPTIONS})


def _without_lookaround(schema: dict[str, Any]) -> dict[str, Any]:
    """One such pattern, as pydantic writes for a Decimal, would make llguidance drop the whole grammar."""
    if isinstance(pattern := schema.get("pattern"), str) and re.search(r"\(\?<?[=!]", pattern):
        del schema["pattern"]
    return schema


def _with_grammar(settings: ModelSettings, lark: str) -> ModelSettings:
    return replace(settings, extra_body={**(settings.extra_body or {}), "grammar": f"%llguidance {{}}\n{lark}\n"})


def _parse_call(text: str, tools: Sequence[Schema]) -> ToolCall | None:
    name, _, arguments = text.strip().removesuffix(")").partition("(")
    if arguments and any(tool.name == name for tool in tools):
        return ToolCall(name, arguments)
    if name == _NONE:
        return None
    raise ModelError("The local model chose neither a tool nor an answer: llama.cpp can't enforce a tool's schema.")


def _parroted(call: ToolCall, messages: Sequence[Message]) -> bool:
    """Whether a call only copies an example, or one made in this turn, which a small model would do for ever."""
    if _PLACEHOLDER in call.arguments and not any(_PLACEHOLDER in message.text for message in messages):
        return True
    for message in reversed(messages):
        if isinstance(message, UserMessage):
            break
        if isinstance(message, AssistantMessage) and _spelt(call) in map(_spelt, message.tool_calls):
            return True
    return False


def _spelt(call: ToolCall) -> str:
    return f"{call.name}({call.arguments})"


def _choice_view(messages: Sequence[Message]) -> Iterator[Message]:
    """History in the form of the examples, where the assistant only ever chooses.

    The model copies its earlier choices as it copies the examples. But a call may have moved the workflow, and a
    request that got `none` before it may have a tool now. So such a message is shown without its choice.
    """
    latest, last_result = _last_index(messages, UserMessage), _last_index(messages, ToolResult)
    for index, message in enumerate(messages):
        before = messages[index - 1] if index else None
        if isinstance(message, ToolResult):
            yield UserMessage(f"{'Error' if message.is_error else 'Result'}: {message.text}")
        elif isinstance(message, AssistantMessage):
            is_outdated = index < last_result and isinstance(before, UserMessage) and not message.tool_calls
            if not is_outdated:
                yield AssistantMessage("\n".join(map(_spelt, message.tool_calls)) or _NONE)
        elif isinstance(before, ToolResult):
            # A state's prompt follows a move's result. Joined to it, it would read as a result, which needs no call.
            yield from (AssistantMessage(_NONE), message)
        elif index == latest and isinstance(before, AssistantMessage) and "?" in before.text:
            yield UserMessage(f"You asked: {_last_question(before.text)}\nMy reply: {message.text}")
        else:
            yield message


def _last_index(messages: Sequence[Message], kind: type[Message]) -> int:
    return max((index for index, message in enumerate(messages) if isinstance(message, kind)), default=-1)


def _last_question(answer: str) -> str:
    """The part of an answer that gives "yes" its meaning. All of it would be slow to read, and would distract."""
    return answer[: answer.rindex("?") + 1].splitlines()[-1][-_QUESTION_CHARS:]


def _answer_view(messages: Sequence[Message]) -> Iterator[Message]:
    """History with no calls in it to imitate: results read as more of the message that led to them."""
    for message, following in zip_longest(messages, messages[1:]):
        if isinstance(message, ToolResult):
            lead = (
                f"There is no answer, as {message.name} failed"
                if message.is_error
                else f"The answer, from {message.name}, is"
            )
            yield UserMessage(f"{lead}: {message.text}")
            if following is None or _is_answer(following):
                yield UserMessage("Tell me this briefly.")
        elif isinstance(message, UserMessage) or _is_answer(message):
            yield message


def _is_answer(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and not message.tool_calls and bool(message.text.strip())


def _alternating(messages: Iterable[Message]) -> list[Message]:
    """Join neighbours from one speaker, as many chat templates insist that roles alternate."""
    joined: list[Message] = []
    for kind, group in groupby(messages, type):
        text = "\n\n".join(message.text for message in group)
        joined.append(UserMessage(text) if kind is UserMessage else AssistantMessage(text))
    return joined
