"""Building what a model is asked in one step."""

from collections.abc import Sequence
from dataclasses import replace

from agent_fsm.agents.roles import output_instructions, output_schema
from agent_fsm.core.attachments import Attachment, data_url
from agent_fsm.core.errors import ConfigurationError
from agent_fsm.core.events import RequestRecord, RequestStopped
from agent_fsm.core.messages import Message, ToolResult, UserMessage, has_attachments, well_formed
from agent_fsm.core.view import View, clip
from agent_fsm.core.workflow.position import Position
from agent_fsm.models.base import ModelSettings, Request, Schema
from agent_fsm.models.records import record_of
from agent_fsm.turn.hooks import apply_hooks, apply_memory
from agent_fsm.turn.interrupts import Interrupted
from agent_fsm.turn.run import Run
from agent_fsm.turn.tools import offered_tools


class _Loader:
    """Gives messages their attachments' bytes, and remembers what each copy was made from."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sources: dict[int, tuple[Message, Message]] = {}
        self._images: dict[str, Attachment] = {}

    async def load(self, messages: Sequence[Message]) -> list[Message]:
        loaded = await with_content(self._run, messages)
        for new, old in zip(loaded, messages, strict=True):
            if new is not old and has_attachments(old) and new.role != "assistant":
                self._sources[id(new)] = new, self._source(old)
                urls = (url for url in new.images if url not in old.images)
                self._images.update(
                    zip(urls, (file for file in old.files if file.is_image), strict=False)
                )
        return loaded

    def unloaded(self, request: Request) -> Request:
        if not self._sources:
            return request
        return replace(request, messages=list(map(self._source, request.messages)))

    def _source(self, message: Message) -> Message:
        if id(message) in self._sources:
            return self._sources[id(message)][1]
        if not has_attachments(message):
            return message
        # A hook has changed it, and its images must not be stored again.
        stored = tuple(self._images[url] for url in message.images if url in self._images)
        urls = tuple(url for url in message.images if url not in self._images)
        return replace(message, images=urls, files=(*stored, *message.files)) if stored else message


async def build_request(run: Run, view: View, model: str) -> tuple[Request, RequestRecord | None]:
    """The request, and what the journal needs to rebuild it."""
    messages, loader = view.messages(), _Loader(run)
    role = run.role
    instructions = await _instructions(run)
    tools = await _tools(run)
    if run.tools and run.tools.sources:
        notes = [getattr(source, "instructions", "") for source in run.tools.sources]
        instructions += [note for note in notes if isinstance(note, str)]
    if role.output:
        instructions.append(output_instructions(role.output))
    text = well_formed("\n\n".join(filter(None, instructions)))
    settings = _settings(run, tools) if role.settings.tool_choice else role.settings
    if callable(memory := role.memory or run.agent.memory):
        messages = await loader.load(await apply_memory(run, memory, messages))
    elif run.conversation.transcript.has_files:
        messages = await loader.load(messages)
    request = Request(text, messages, tools, output_schema(role.output), settings)
    if run.hooks("before_model"):
        request = await _checked(run, request, loader)
    return request, record_of(run.conversation, model, loader.unloaded(request), view.places())


async def _checked(run: Run, request: Request, loader: _Loader) -> Request:
    given = replace(request, messages=tuple(request.messages))
    try:
        passed = await apply_hooks(run, "before_model", given)
    except Exception, Interrupted:
        run.record(RequestStopped(message_id=run.turn.id))
        raise
    run.withdrawn_tools = {each.name for each in given.tools} - {each.name for each in passed.tools}
    if passed.messages is given.messages:
        return passed
    return replace(passed, messages=await loader.load(passed.messages))


async def _instructions(run: Run) -> list[str]:
    role, replacement = run.role, run.turn.overrides.instructions
    sources = role.instructions if replacement is None else (replacement, *role.instructions[1:])
    return [await run.text("The instructions function", source) for source in sources]


async def _tools(run: Run) -> Sequence[Schema]:
    """The tools, then the workflow's legal moves."""
    tools = await offered_tools(run)
    corrections = run.turn.spent.corrections
    if corrections and corrections >= run.agent.limits.output_corrections:
        return ()  # It is the last try, and many servers enforce an output schema only with no tools.
    workflow, offers = run.agent.workflow, run.role.offers
    if not (workflow and offers) or run.turn.overrides.tools is False:
        return tools.schemas
    legal = Position(workflow, run.conversation).legal("model")
    return (*tools.schemas, *(offers[transition] for transition in legal))


def _settings(run: Run, tools: Sequence[Schema]) -> ModelSettings:
    """A choice that forces a call holds for a turn's first reply only, or the turn could never end."""
    settings = run.role.settings
    choice, offered = settings.tool_choice, [schema.name for schema in tools]
    if choice in ("auto", "none"):
        return settings
    if run.turn.spent.steps or run.turn.follows_reply or not tools:
        return replace(settings, tool_choice=None)
    if choice == "required" or choice in offered:
        return settings
    workflow = run.agent.workflow
    known = [getattr(code, "__name__", None) for code in run.agent.roles.code()]
    if workflow and (choice in known or choice in workflow.model_triggers):
        return replace(settings, tool_choice=None)  # It is for another state.
    raise ConfigurationError(
        f"tool_choice is {choice!r}, which names no tool. Tools: {', '.join(offered)}."
    )


async def with_content(run: Run, messages: Sequence[Message]) -> list[Message]:
    with run.interruptible():
        return [await _load(run, each) if has_attachments(each) else each for each in messages]


async def _load(run: Run, message: UserMessage | ToolResult) -> Message:
    """A copy of a message with its attachments' bytes, which lasts only as long as the request."""
    if not message.files:
        return message
    limit = run.agent.limits.result_chars if isinstance(message, ToolResult) else None
    texts, images, documents = [message.text], list(message.images), []
    stored_images = 0
    for file in message.files:
        data = await file.read()
        if file.is_image:
            images.insert(stored_images + (file.urls_before or 0), data_url(file.media_type, data))
            stored_images += 1
        elif file.media_type == "application/pdf":
            documents.append(replace(file, data=data))
        else:
            title = f"[File: {file.name}]" if file.name else "[File]"
            texts.append(f"{title}\n{clip(data.decode(), limit)}\n[End of file]")
    text = "\n\n".join(filter(None, texts))
    return replace(message, text=text, images=tuple(images), files=tuple(documents))
