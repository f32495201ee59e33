"""Where to ask Claude to cache a request. It caches only up to marked blocks, of which there may be four."""

from collections.abc import Sequence

from agent_fsm.models.data import Json

MARK: Json = {"cache_control": {"type": "ephemeral"}}


def breakpoints(roles: Sequence[str]) -> set[int]:
    """The messages to mark, up to three. The fourth mark is for the instructions and tools.

    The newest writes the cache. Where the last request ended reads it, as the server looks back only 20 blocks
    from a mark. The user's message before that is all that stays valid on models that forget a finished turn's
    thinking.
    """
    ends = [place for place, role in enumerate(roles) if role != "assistant"]
    ends = [place for place in ends if place + 1 == len(roles) or roles[place + 1] == "assistant"]
    openings = [place for place in ends[:-1] if roles[place] == "user"]
    return {*ends[-2:], *openings[-1:]}
