"""CPU for a turn over real HTTP, through the library and the command line, beside a bare loop on the OpenAI SDK.

    python benchmarks/turns.py

A turn is a tool call and then a streamed answer, from a loopback server in another process. Each figure is the CPU of
a whole process that takes many turns, less that of one that takes a single turn, and is the median of three.
"""

import asyncio
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from agent_fsm import Agent, AgentHost, SQLiteStore, TextDelta

SIZES = {40: 200, 4000: 20}
"""Tokens in an answer, and how many turns to take."""


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


agent = Agent("openai:scripted", tools=[add])


@cache
def streamed(tokens):
    call = {"index": 0, "id": "call", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    deltas = [{"content": " word"}] * tokens or [{"tool_calls": [call]}]
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop" if tokens else "tool_calls"})
    events = [json.dumps({"id": "c", "object": "chat.completion.chunk", "choices": [choice]}) for choice in choices]
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])


def serve(descriptor):
    """A user's message is the number of tokens to answer with, once the tool has given its result."""
    from aiohttp import web

    async def complete(request):
        messages = (await request.json())["messages"]
        tokens = int(messages[-3]["content"]) if messages[-1]["role"] == "tool" else 0
        return web.Response(text=streamed(tokens), content_type="text/event-stream")

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/chat/completions", complete)
    web.run_app(app, sock=socket.socket(fileno=int(descriptor)), print=None)


async def library(path=None):
    async with AgentHost(agent, store=SQLiteStore(path) if path else None) as host:
        machine = await host.open("c")
        for line in sys.stdin:
            async with machine.stream(line.strip()) as events:
                print("".join([event.text async for event in events if isinstance(event, TextDelta)]))


async def sdk_loop():
    """No states, validation or store."""
    from openai import AsyncOpenAI

    history, tools = [], [{"type": "function", "function": {"name": "add"}}]
    async with AsyncOpenAI() as client:
        for line in sys.stdin:
            history.append({"role": "user", "content": line.strip()})
            while history[-1]["role"] != "assistant":
                chunks = await client.chat.completions.create(model="m", messages=history, tools=tools, stream=True)
                deltas = [chunk.choices[0].delta async for chunk in chunks]
                history.append({"role": "assistant", "content": "".join(delta.content or "" for delta in deltas)})
                for call in deltas[0].tool_calls or ():
                    history[-1]["tool_calls"] = [call.to_dict()]
                    result = await add(**json.loads(call.function.arguments))
                    history.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
            print(history[-1]["content"])


WAYS = {
    "A bare loop on the SDK": [__file__, "sdk_loop"],
    "Library, in memory": [__file__, "library"],
    "Library, on SQLite": [__file__, "library", "chats.db"],
    "agent-fsm chat, in a pipe": ["-m", "agent_fsm.cli", "chat", f"{Path(__file__).resolve()}:agent"],
}


def cpu_ms(arguments, tokens, turns):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) * 1000

    with tempfile.TemporaryDirectory() as folder:
        before, lines = used(), f"{tokens}\n" * turns
        done = subprocess.run([sys.executable, *arguments], input=lines, cwd=folder, capture_output=True, text=True)
        assert done.stdout.count("word") == tokens * turns, done.stderr
        return used() - before


def main():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        os.environ.pop("AGENT_FSM_STORE", None)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="none", NO_PROXY="127.0.0.1")
        command = [sys.executable, __file__, "serve", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                for tokens, turns in SIZES.items():
                    print(f"{tokens:,} tokens: CPU ms a turn, over {turns} turns of one conversation")
                    for name, way in WAYS.items():
                        extra = [cpu_ms(way, tokens, turns + 1) - cpu_ms(way, tokens, 1) for _ in range(3)]
                        print(f"  {statistics.median(extra) / turns:6.1f}  {name}", flush=True)
            finally:
                server.terminate()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", descriptor]:
            serve(descriptor)
        case ["library", *path]:
            asyncio.run(library(*path))
        case ["sdk_loop"]:
            asyncio.run(sdk_loop())
        case _:
            main()
