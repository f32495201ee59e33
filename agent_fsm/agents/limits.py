"""What a turn may spend."""

from dataclasses import asdict, dataclass

from agent_fsm.core.errors import ConfigurationError


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Budgets, where None is no limit. Using one up is a LimitError, or a `by="limit"` move."""

    tokens: int | None = None
    """Input and output tokens in one turn. No model call starts once they are spent."""
    conversation_tokens: int | None = None
    cost: float | None = None
    """US dollars in one turn. If a call's cost is unknown, the turn fails with a ConfigurationError."""
    conversation_cost: float | None = None
    seconds: float | None = None
    """The length of one turn, not counting pauses for approval."""
    result_chars: int | None = 100_000
    """A longer tool result is cut, with a marker."""
    output_corrections: int = 2
    """How often invalid structured output goes back to the model."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise ConfigurationError(
                    f"Limits({name}={value!r}) must be a number, and can't be negative."
                )

    @property
    def bounds_tokens(self) -> bool:
        return self.tokens is not None or self.conversation_tokens is not None

    @property
    def bounds_cost(self) -> bool:
        return self.cost is not None or self.conversation_cost is not None
