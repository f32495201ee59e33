"""Ways to put one request to a model, over a socket or straight into its reader."""

from pathlib import Path

import pytest

from agent_fsm import OpenAIChat, OpenAIResponses, UserMessage
from agent_fsm.errors import ModelError
from agent_fsm.models.base import Request, Schema
from tests.wire_server import WireServer, answer, stream

SHARED = Path(__file__).parents[3] / "shared"
TOOLS = [Schema(name, "", {"type": "object"}) for name in ("find", "find_all", "now")]
HELLO = Request("", [UserMessage("Hello")], TOOLS)
BOTH_FORMATS = pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])


def hi(request):
    """A short answer in the format of the request."""
    if request.path.endswith("/responses"):
        return stream({"type": "response.output_text.delta", "delta": "Hi"}, {"type": "response.completed"})
    return answer("Hi")


class Deltas:
    def __init__(self):
        self.texts, self.thoughts = [], []
        self.text, self.reasoning = self.texts.append, self.thoughts.append


async def ask(model, request=HELLO):
    """The completion, once its deltas are seen to add up to it."""
    deltas = Deltas()
    completion = await model.complete(request, deltas)
    assert "".join(deltas.texts) == completion.message.text
    assert "".join(deltas.thoughts) == completion.message.reasoning
    return completion


async def served(*replies, kind=OpenAIChat, **options):
    """The completion or the error that a server's replies lead to."""
    with WireServer(*replies) as server:
        try:
            return await ask(kind("m", base_url=server.url, **options))
        except ModelError as error:
            return error


def read(reader_class, pieces):
    """All that a caller can see of a body that arrives in these pieces."""
    deltas = Deltas()
    reader = reader_class(HELLO, deltas, "origin")
    try:
        for piece in pieces:
            reader.feed(piece)
        outcome = reader.finish()
    except ModelError as error:
        reader.abandon(error)
        outcome = (type(error), str(error), error.partial_text, error.usage)
    return outcome, "".join(deltas.texts), "".join(deltas.thoughts)
