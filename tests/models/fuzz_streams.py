"""Fuzz the stream readers: `python -m tests.models.fuzz_streams -max_total_time=60`, with atheris installed.

Any body must give a typed error or a reply that can be stored and sent back, the same wherever it is split.
"""

import json
import random
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["agent_fsm.models"]):
    from agent_fsm import AnthropicMessages, OpenAIChat, OpenAIResponses
    from agent_fsm.models.base import Completion, Request
    from agent_fsm.models.chat import ChatReader
    from agent_fsm.models.claude_reader import MessagesReader
    from agent_fsm.models.responses import ResponsesReader

from tests.models.asking import read
from tests.models.test_requests import THOUGHTFUL_CALL
from tests.models.test_splitting import OWN, body

MODELS = {ChatReader: OpenAIChat("m"), ResponsesReader: OpenAIResponses("m"), MessagesReader: AnthropicMessages("m")}
ODD_VALUES = [None, True, -1, 1e999, 10**30, "", "{}", "\ud83d", "error", [], [[]], [{}], {}, {"$span": [1, 2]}]


def check(data):
    cut = sum(data[:8]) * 31 % (len(data) + 1)
    for reader, model in MODELS.items():
        outcome, text, reasoning = whole = read(reader, [data])
        assert read(reader, [data[:cut], data[cut:]]) == whole
        (text + reasoning).encode()
        if isinstance(outcome, Completion):
            assert (outcome.message.text, outcome.message.reasoning) == (text, reasoning)
            json.dumps(asdict(outcome), ensure_ascii=False, allow_nan=False).encode()
            model.origin = outcome.message.origin
            json.loads(model._body(Request("", [outcome.message]), frozenset()).data)


def swap(value, choose):
    if isinstance(value, dict | list) and value and choose.random() < 0.85:
        key = choose.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = swap(value[key], choose)
        return value
    return choose.choice(ODD_VALUES)


def mutate(data, max_size, seed):
    """Half the time, change a value's type and leave the JSON valid, which changing bytes seldom does."""
    choose = random.Random(seed)
    lines = data.split(b"\n\n")
    at = choose.randrange(len(lines))
    try:
        event = json.loads(lines[at].removeprefix(b"data: ")) if seed % 2 else None
    except ValueError, RecursionError:
        event = None
    if not event:
        return atheris.Mutate(data, max_size)
    lines[at] = b"data: " + json.dumps(swap(event, choose)).encode()
    return b"\n\n".join(lines)[:max_size]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate([body(THOUGHTFUL_CALL.parts), *(data for _, data in OWN)]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], check, custom_mutator=mutate)
        atheris.Fuzz()
