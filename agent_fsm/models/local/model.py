"""The Model that callers see. It imports none of the `local` extra until its first call."""

import os
from dataclasses import replace
from typing import Any

from agent_fsm.core.errors import ConfigurationError, ModelError
from agent_fsm.core.messages import has_attachments
from agent_fsm.models.base import Completion, ModelSettings, Request, Sink, require_named_tool
from agent_fsm.models.local.guided import complete_guided
from agent_fsm.models.local.server import Server, shared_server
from agent_fsm.models.local.weights import DEFAULT_MODEL
from agent_fsm.models.media import hide_media


class LocalModel:
    """A model that llama.cpp runs in this process. It is downloaded and loaded at the first call.

    `spec` is `OWNER/REPO[:QUANT]` on Hugging Face, a .gguf file or a folder. `context_tokens` is the
    room for a request and its answer together.
    """

    is_free = True

    def __init__(self, spec: str | os.PathLike[str] | None = None, *, context_tokens: int = 8192) -> None:
        self.spec = DEFAULT_MODEL if spec is None else os.fspath(spec)
        if not self.spec.strip():
            raise ConfigurationError("A local model is OWNER/REPO[:QUANT], a .gguf file or a folder, not blank.")
        if not isinstance(context_tokens, int) or not 0 < context_tokens < 2**31:
            raise ConfigurationError(f"context_tokens must be a positive whole number, not {context_tokens!r}.")
        self.context_tokens = context_tokens
        self.name = f"local:{self.spec}"

    def __repr__(self) -> str:
        return f"LocalModel({self.spec!r})"

    async def complete(self, request: Request, sink: Sink) -> Completion:
        messages = list(hide_media(request.messages))
        if any(map(has_attachments, messages)):
            raise ModelError(f"{self.name} reads only text. Send the message without its images and PDFs.")
        request = require_named_tool(request)  # llama.cpp takes a tool's name for "auto".
        server = await shared_server(self.spec, self.context_tokens)
        request = replace(request, messages=messages, settings=_settings(request, server))
        if server.knows_tools:
            return await server.chat.complete(request, sink)
        return await complete_guided(server.chat, request, sink)


def _settings(request: Request, server: Server) -> ModelSettings:
    """The request's settings, over defaults that suit the model."""
    settings = request.settings
    # Thinking takes minutes on a CPU, so it waits to be asked for.
    thinking = settings.reasoning_effort not in (None, "none")
    defaults: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": thinking}}
    temperature, limit = 0.6, None
    if not server.knows_tools:
        temperature, limit = 0.2, 1024
        # Such models are mostly tiny, and left alone they repeat themselves for ever. But the cure also
        # makes them alter what they should copy, so it is kept from tool results and structured output.
        if not request.output and not (request.messages and request.messages[-1].role == "tool"):
            ending = [[token, 3] for token in server.end_tokens]
            defaults |= {"repeat_penalty": 1.1, "repeat_last_n": 256, "logit_bias": ending}
    return replace(
        settings,
        temperature=temperature if settings.temperature is None else settings.temperature,
        max_output_tokens=settings.max_output_tokens or limit,
        extra_body={**defaults, **(settings.extra_body or {})},
    )
