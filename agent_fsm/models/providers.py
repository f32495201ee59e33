"""Turns a model string such as "openai:gpt-5-mini" into a Model."""

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.models.base import Model
from agent_fsm.models.chat import OpenAIChat
from agent_fsm.models.claude import AnthropicMessages
from agent_fsm.models.responses import OpenAIResponses

# Prefix: base URL and key variable. A URL of None is left to the environment, and a server on this machine has no key.
PROVIDERS: dict[str, tuple[str | None, str | None]] = {
    "openai": (None, "OPENAI_API_KEY"),
    "anthropic": (None, "ANTHROPIC_API_KEY"),
    "gemini": ("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "deepseek": ("https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    "mistral": ("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "ollama": ("http://localhost:11434/v1", None),
    "lmstudio": ("http://localhost:1234/v1", None),
}


def resolve_model(model: str | Model) -> Model:
    """The Model that a string names, or the Model itself. Nothing is contacted, and no key is needed yet."""
    if not isinstance(model, str):
        if isinstance(model, type) or not callable(getattr(model, "complete", None)) or not hasattr(model, "name"):
            raise ConfigurationError(
                'A model is a string such as "openai:gpt-5-mini", or an object with `name` and `complete`, '
                f"not {type(model).__name__}."
            )
        return model
    prefix, _, name = (part.strip() for part in model.partition(":"))
    if prefix == "local":
        from agent_fsm.models.local import LocalModel

        return LocalModel(name) if name else LocalModel()
    if prefix not in PROVIDERS or not name:
        shown = prefix if name.startswith("//") else model  # A URL may hold a password.
        raise ConfigurationError(
            f'{shown!r} names no model. Write PREFIX:NAME, such as "openai:gpt-5-mini". '
            f"The prefixes are {', '.join(PROVIDERS)} and local."
        )
    base_url, key_variable = PROVIDERS[prefix]
    if prefix == "anthropic":
        claude = AnthropicMessages(name, base_url=base_url)
        claude.endpoint.key_variable = key_variable
        return claude
    chat = OpenAIChat(name, base_url=base_url)
    if chat.endpoint.is_openai:
        return OpenAIResponses(name)
    chat.endpoint.key_variable = key_variable
    chat.endpoint.direct = key_variable is None
    if prefix == "ollama":
        chat.ollama.enable()
    return chat
